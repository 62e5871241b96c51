"""The fields that every step of a recording must have."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replaystore._nesting import flatten
from replaystore.dataset import Writer
from replaystore.dataset.validation import EpisodeInput
from replaystore.errors import InvalidValueError
from replaystore.recording.slots import LooseSlot, Slot, numbers
from replaystore.schema import Field, check_names

State = dict[str, Any]  # a value for each path
Row = tuple[Any, ...]  # what each slot took from one step

_USUAL = ("actions", "rewards", "observations")


class StepSchema:
    """A slot for each field. It is `settled` if the fields are the store's, and not a guess from a first step."""

    def __init__(self, writer: Writer, fields: Mapping[str, Field], settled: bool) -> None:
        self.settled = settled
        self._states = {name for name, field in fields.items() if field.kind == "state"}
        self._slots: dict[str, LooseSlot] = {}
        is_usual = fields.keys() == set(_USUAL)
        for name in _USUAL if is_usual else fields:
            field = fields[name]
            rounding = name == "rewards" or writer._rounded().declared_dtype(name) is not None
            is_fixed = settled or rounding
            self._slots[name] = (
                Slot(name, field.shape, field.dtype, rounding) if is_fixed else LooseSlot(name, field.shape)
            )
        self._usual = tuple(slot.take for slot in self._slots.values()) if is_usual else None

    @classmethod
    def of_store(cls, writer: Writer) -> "StepSchema | None":
        """None until the store's first episode has fixed its fields."""
        fields = writer._open_store().root.fields
        return cls(writer, fields, settled=True) if fields else None

    @classmethod
    def of_first_step(cls, writer: Writer, start: State, step: Mapping[str, Any]) -> "StepSchema":
        """The fields that the store would get from an episode of this one step."""
        values = copied(step)
        check_names(values)
        episode = {name: np.stack([value] * (1 + (name in start))) for name, value in values.items()}
        return cls(
            writer, EpisodeInput(episode, copy=False).fields(writer._store.root.options, writer._declared), False
        )

    def start(self, values: State) -> State:
        """An episode's first state, checked."""
        if values.keys() != self._states:
            raise InvalidValueError(
                f"reset() must be given just the fields that describe a state, here {', '.join(sorted(self._states))}, "
                f"but was given {', '.join(sorted(values))}."
            )
        return {name: self._slots[name].checked(value) for name, value in values.items()}

    def row(self, action: Any, reward: Any, observation: Any, fields: Mapping[str, Any]) -> Row:
        """A step's values, checked and copied."""
        if self._usual and not fields:
            actions, rewards, observations = self._usual
            return actions(action), rewards(reward), observations(observation)
        step = joined({"actions": action, "rewards": reward, "observations": observation}, fields)
        taken: State = {}
        if not self._fill(taken, step, "") or len(taken) != len(self._slots):
            raise InvalidValueError(
                f"Every step must have the fields {', '.join(sorted(self._slots))}, but this one has "
                f"{', '.join(sorted(name for name, value in flatten(step).items() if value is not None)) or 'none'}."
            )
        return tuple(map(taken.get, self._slots))

    def _fill(self, taken: State, values: Mapping[str, Any], prefix: str) -> bool:
        """Put `values` into `taken`. False if one has no slot."""
        for key, value in values.items():
            name = f"{prefix}{key}" if prefix else key
            slot = self._slots.get(name)
            if slot is not None and name not in taken:
                taken[name] = slot.take(value)
            elif value is not None and not (isinstance(value, Mapping) and self._fill(taken, value, name + "/")):
                return False
        return True

    def named(self, row: Row) -> Iterator[tuple[str, Any]]:
        return zip(self._slots, row, strict=True)

    def state_after(self, row: Row) -> State:
        pairs = zip(self._slots.items(), row, strict=True)
        return {name: slot.stack([taken])[0] for (name, slot), taken in pairs if name in self._states}

    def columns(self, start: State, rows: Sequence[Row]) -> dict[str, Any]:
        """An episode's arrays, by path."""
        return {
            name: slot.stack((slot.take(start[name]), *taken) if name in start else taken)
            for (name, slot), taken in zip(self._slots.items(), zip(*rows, strict=True), strict=True)
        }


def joined(values: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are given by position, and the further `fields`."""
    both = {**values, **fields}
    if len(both) < len(values) + len(fields):
        raise InvalidValueError(f"A further field cannot be called {min(values.keys() & fields.keys())!r}. Rename it.")
    return both


def copied(values: Mapping[str, Any]) -> State:
    """Nested values as flat copies, without those that are None."""
    return {name: numbers(name, value) for name, value in flatten(values).items() if value is not None}
