"""`LaneSchema` checks the values of a step of many environments, and keeps the lanes in the store's dtypes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore._nesting import is_under
from replaystore.dataset import WriterCore
from replaystore.dataset.validation import EpisodeInput, cast, may_round
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.recording.lanes import Lanes
from replaystore.recording.slots import TextSlot, numbers_or_text
from replaystore.recording.step_schema import StepSchema, wrong_start_fields, wrong_step_fields
from replaystore.schema import TEXT, Field, check_names
from replaystore.stats.features import as_numeric_array

Batch = tuple[int, ...]  # the leading axes of values: (environments,), or () for a single environment
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def same_rows(ours: Mapping[str, Field], theirs: Mapping[str, Field]) -> bool:
    """Whether two sets of fields differ in nothing but their compression."""
    return ours.keys() == theirs.keys() and all(
        (field.kind, field.shape, field.dtype) == (theirs[name].kind, theirs[name].shape, theirs[name].dtype)
        for name, field in ours.items()
    )


class LaneSchema:
    """Until the store has fields, they are inferred from the values, and dtypes widen to hold all that was given.

    Attributes:
        is_complete: whether the step fields are known, as well as the state fields.
        is_final: whether the fields are the store's.
    """

    def __init__(self, core: WriterCore, lanes: Lanes) -> None:
        self._core = core
        self._lanes = lanes
        self.is_complete = self.is_final = False
        self.adopt()

    def adopt(self) -> None:
        """Change to the store's fields, if it has some and the lanes' values fit them."""
        fields, lanes = self._core.store.root.fields, self._lanes
        if self.is_final or not fields:
            return
        is_empty = lanes.idle == len(lanes.heads) and lanes.log.count == lanes.log.stored
        theirs = {name: (f.kind, f.shape) for name, f in fields.items() if self.is_complete or f.kind == "state"}
        if is_empty or theirs == {name: (field.kind, field.shape) for name, field in lanes.fields.items()}:
            with suppress(InvalidTypeError):  # the commit refuses the episode, and backs it up
                self._set_fields(fields)
                self.is_complete = self.is_final = True

    def _may_round(self, name: str) -> bool:
        return may_round(name, self._core.options())

    def _set_fields(self, fields: dict[str, Field]) -> None:
        StepSchema(self._core, fields, is_final=False)  # refuses fields whose encoder is not installed
        self._lanes.set_fields(fields, self._may_round)

    def states(self, values: Mapping[str, Any], batch: Batch, is_all: bool) -> dict[str, Array]:
        """The checked first states of episodes. `is_all` says whether they replace every open episode."""
        self.adopt()
        lanes = self._lanes
        if not self.is_complete and (is_all or not lanes.fields):
            if not any(is_under(name, "observations") for name in values):
                raise InvalidValueError("reset() needs an observation.")
            arrays = {name: _with_batch(name, value, batch) for name, value in values.items()}
            lanes.discard(np.flatnonzero(lanes.steps() == 0))
            self._set_fields(
                {name: Field(name, "state", a.shape[len(batch) :], a.dtype, "") for name, a in arrays.items()}
            )
        if values.keys() != lanes.states.keys():
            raise wrong_start_fields(values.keys(), lanes.states.keys())
        return self.checked(values, batch)

    def step(self, values: Mapping[str, Any], batch: Batch) -> dict[str, Array]:
        """The checked values of a step, which are not copied."""
        if not self.is_final:
            self.adopt()
            if not self.is_complete:
                self._infer(values, batch)
        if values.keys() != self._lanes.fields.keys():
            raise wrong_step_fields(values.keys(), self._lanes.fields.keys())
        return self.checked(values, batch)

    def _infer(self, values: Mapping[str, Any], batch: Batch) -> None:
        """Take the fields that the store would get from an episode of this one step."""
        lanes = self._lanes
        check_names(values)
        if missing := lanes.fields.keys() - values.keys():
            raise InvalidValueError(f"reset() was given {', '.join(sorted(missing))}, so every step must be too.")
        self.checked({name: values[name] for name in lanes.fields}, batch)
        episode = {}
        for name, value in values.items():
            array = _with_batch(name, value, batch)
            row = array[0, ...] if batch else array
            episode[name] = np.stack([row, row]).astype(lanes.fields[name].dtype) if name in lanes.fields else row[None]
        self._set_fields(EpisodeInput(episode, copy=False).fields(self._core.store.root.options, self._core.declared))
        self.is_complete = True

    def checked(self, values: Mapping[str, Any], batch: Batch) -> dict[str, Array]:
        """Values of known fields, as arrays that the lanes hold without loss."""
        fields = self._lanes.fields
        arrays = {}
        wider: dict[str, Field] = {}
        for name, value in values.items():
            field = fields[name]
            if type(value) is float and field.dtype == _FLOAT64 and not (batch or field.shape):
                value = np.array(value)
            elif type(value) is not np.ndarray or value.dtype != field.dtype or value.shape != batch + field.shape:
                value = self._converted(field, value, batch, wider)
            elif field.dtype.kind == "T":
                _check_texts(name, value)
            arrays[name] = value
        if wider:
            self._set_fields(fields | wider)
        return arrays

    def _converted(self, field: Field, value: Any, batch: Batch, wider: dict[str, Field]) -> Array:
        name, dtype = field.name, field.dtype
        array = _check_texts(name, numbers_or_text(name, value)) if dtype == TEXT else as_numeric_array(name, value)
        shape = batch + field.shape
        if array.shape != shape:
            if name != "rewards" or array.shape != (*batch, 1):
                rows = f", one row for each of {batch[0]} environments," if batch else ""
                raise InvalidValueError(f"{name} must have the shape {shape}{rows} at every step, not {array.shape}.")
            array = array.reshape(shape)
        if array.dtype == dtype or (array.dtype == _FLOAT32 and dtype == _FLOAT64):
            return array
        rounding = self._may_round(name)
        if not (self.is_final or (rounding and self.is_complete) or dtype == TEXT):
            dtype = np.result_type(dtype, array.dtype)
            if dtype != field.dtype:
                wider[name] = replace(field, dtype=dtype)
        return cast(name, array.ravel(), dtype, rounding).reshape(shape)


def _with_batch(name: str, value: Any, batch: Batch) -> Array:
    array = numbers_or_text(name, value)
    if array.shape[: len(batch)] != batch:
        raise InvalidValueError(
            f"{name} must have one row for each of {batch[0]} environments, but has the shape {array.shape}."
        )
    return array


def _check_texts(name: str, texts: Array) -> Array:
    slot = TextSlot(name, ())
    for text in texts.ravel().tolist():
        slot.take(text)
    return texts
