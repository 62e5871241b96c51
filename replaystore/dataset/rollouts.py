"""Checks the arguments of `add_rollouts`, and converts them to `EpisodeArrays`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._nesting import flatten
from replaystore.dataset.bulk import EpisodeArrays
from replaystore.dataset.validation import EpisodeInput, as_array, check_field_names, episode_length, refuse_masked
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.schema import Field
from replaystore.storage.format import records
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import check_label
from replaystore.views.view import encode_metadata


class RolloutInput:
    """The arguments of `add_rollouts`. The constructor makes the checks that do not depend on the store."""

    def __init__(
        self, fields: Mapping[str, Any], lengths: Any, terminated: Any, resumed: Any, split: Any, metadata: Any
    ) -> None:
        values = flatten({name: value for name, value in fields.items() if value is not None})
        self._arrays = {name: _padded_array(name, values[name]) for name in sorted(values)}
        counts = {len(array) for array in self._arrays.values()}
        if len(counts) != 1:
            found = ", ".join(f"{name} has {len(array)}" for name, array in self._arrays.items()) or "there is none"
            raise InvalidValueError(f"Every field needs the same number of rollouts on its first axis, but {found}.")
        self.count = count = counts.pop()
        self._lengths = None if lengths is None else _for_each("lengths", lengths, count)
        self._flags = records.TERMINATED * _flags("terminated", terminated, count)
        self._flags |= records.RESUMED * _flags("resumed", resumed, count)
        self._splits, self._split_names = _splits(split, count)
        self._metadata = _metadata(metadata, count)
        self.paths = self._arrays.keys()

    def episodes(self, fields: dict[str, Field], options: StoreOptions, declared: StoreOptions) -> EpisodeArrays:
        """The rollouts without their padding. `fields` is empty if they are a store's first episodes."""
        if not fields:
            first = EpisodeInput({name: array[0] for name, array in self._arrays.items()}, copy=False)
            fields = first.fields(options, declared)
        check_field_names(self._arrays.keys(), fields)
        horizon, lacks_last = episode_length({name: array.shape[1] for name, array in self._arrays.items()}, fields)
        lengths = self._checked_lengths(horizon)
        rows = {}
        for name, array in self._arrays.items():
            is_state = fields[name].kind == "state"
            if is_state and lacks_last:
                array = np.concatenate([array, array[:, -1:]], axis=1)
            if lengths.min() == horizon:
                rows[name] = array.reshape(len(array) * array.shape[1], *array.shape[2:])
            else:
                rows[name] = array[np.arange(array.shape[1]) < lengths[:, None] + is_state]
        flags = self._flags | records.NO_LAST_OBSERVATION * lacks_last
        return EpisodeArrays(rows, lengths, flags, self._splits, self._split_names, metadata=self._metadata)

    def _checked_lengths(self, horizon: int) -> Ints:
        lengths = self._lengths
        if lengths is None:
            return np.full(self.count, horizon)
        if lengths.dtype.kind not in "iu":
            raise InvalidTypeError(f"lengths must be whole numbers, not {lengths.dtype}.")
        if len(wrong := np.flatnonzero((lengths < 1) | (lengths > horizon))):
            raise InvalidValueError(
                f"lengths must be between 1 and {horizon}, the steps that the fields have, "
                f"but rollout {wrong[0]} has {lengths[wrong[0]]}."
            )
        return lengths.astype(np.int64)


def _padded_array(name: str, value: Any) -> Array:
    refuse_masked(name, value)
    array = as_array(name, value)
    if array.ndim < 2:
        raise InvalidValueError(
            f"Field {name!r} needs the shape [rollouts, time, ...], not {list(array.shape)}. "
            "For rollouts of one step, add the time axis with values[:, None]."
        )
    return array


def _for_each(name: str, value: Any, count: int) -> Array:
    refuse_masked(name, value)
    array = as_array(name, value)
    if array.shape not in ((), (count,)):
        raise InvalidValueError(
            f"{name} must be one value, or one for each of {count} rollouts, but has the shape {list(array.shape)}."
        )
    return np.broadcast_to(array, count)


def _flags(name: str, value: Any, count: int) -> Ints:
    array = _for_each(name, value, count)
    if array.dtype.kind not in "biuf" or not ((array == 0) | (array == 1)).all():
        raise InvalidTypeError(f"{name} must be True or False for each rollout, not {value!r:.80}.")
    return array.astype(np.int64)


def _listed(name: str, values: Any, count: int) -> list[Any]:
    if not isinstance(values, list | tuple | np.ndarray) or getattr(values, "ndim", 1) != 1 or len(values) != count:
        raise InvalidValueError(
            f"{name} must be one value, or a list with one for each of {count} rollouts, not {values!r:.80}."
        )
    return list(values)


def _splits(split: Any, count: int) -> tuple[Ints | None, list[str]]:
    """`splits` and `split_names`, for `EpisodeArrays`."""
    if split is None:
        return None, []
    if isinstance(split, str):
        return np.zeros(count, np.int64), [check_label("split", split)]
    indices: dict[str, int] = {}
    splits = [
        -1 if name is None else indices.setdefault(check_label("split", name), len(indices))
        for name in _listed("split", split, count)
    ]
    return np.array(splits, np.int64), list(indices)


def _metadata(metadata: Any, count: int) -> list[bytes] | None:
    if metadata is None:
        return None
    if isinstance(metadata, Mapping):
        return [encode_metadata(metadata)] * count
    return list(map(encode_metadata, _listed("metadata", metadata, count)))
