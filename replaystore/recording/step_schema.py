"""`StepSchema`: the fields that every step of a recording must have, and the checks on each step."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from replaystore._extras import require
from replaystore._nesting import flatten
from replaystore.dataset import WriterCore
from replaystore.dataset.validation import EpisodeInput, how_names_differ, may_round
from replaystore.errors import InvalidValueError
from replaystore.recording.slots import Slot, TextSlot, UntypedSlot, numbers_or_text
from replaystore.schema import Field, check_names, is_encoded, is_text
from replaystore.storage.format.options import StoreOptions

State = dict[str, Any]  # a value for each path
Row = tuple[Any, ...]  # one step: the result of each slot's `take`

_STANDARD_FIELDS = ("actions", "rewards", "observations")
_ENCODERS = {"video": "av", "jpeg": "PIL.Image", "png": "PIL.Image"}


class StepSchema:
    """A slot for each field.

    Attributes:
        is_final: whether the fields are the store's, and not inferred from a first step.
        field_edits: how often the store's fields had been edited when it had these.
    """

    def __init__(self, core: WriterCore, fields: Mapping[str, Field], is_final: bool, field_edits: int = 0) -> None:
        self.is_final = is_final
        self.field_edits = field_edits
        self.fields = dict(fields)
        self._states = {name for name, field in fields.items() if field.kind == "state"}
        self.slots: dict[str, UntypedSlot] = {}
        is_standard = fields.keys() == set(_STANDARD_FIELDS)
        for name in _STANDARD_FIELDS if is_standard else fields:
            field = fields[name]
            rounding = may_round(name, core.options())
            if is_text(field):
                self.slots[name] = TextSlot(name, field.shape)
            elif is_final or rounding or is_encoded(field):
                self.slots[name] = Slot(name, field.shape, field.dtype, rounding)
            else:
                self.slots[name] = UntypedSlot(name, field.shape)
        for package in {_ENCODERS[field.compression] for field in fields.values() if field.compression in _ENCODERS}:
            require(package, "video")  # now, and not when a finished episode would be lost
        # A fast path for steps that have just an action, a reward and an observation.
        self._standard_takes = tuple(slot.take for slot in self.slots.values()) if is_standard else None

    @classmethod
    def of_store(cls, core: WriterCore) -> "StepSchema | None":
        """None until the store's first episode has fixed its fields."""
        root = core.open_store().root
        return cls(core, root.fields, is_final=True, field_edits=len(root.field_edits)) if root.fields else None

    @classmethod
    def of_first_step(cls, core: WriterCore, start: State, step: Mapping[str, Any]) -> "StepSchema":
        """The fields that the store would get from an episode of this one step."""
        values = flat_copies(step)
        check_names(values)
        episode = {name: np.stack([value, value] if name in start else [value]) for name, value in values.items()}
        fields = EpisodeInput(episode, copy=False).fields(core.store.root.options, core.declared)
        return cls(core, fields, is_final=False)

    def check_start(self, values: State) -> State:
        """A checked copy of an episode's first state."""
        if values.keys() != self._states:
            raise wrong_start_fields(values.keys(), self._states)
        return {name: self.slots[name].checked(value) for name, value in values.items()}

    def row(self, action: Any, reward: Any, observation: Any, fields: Mapping[str, Any]) -> Row:
        """A step's values, checked and copied."""
        if self._standard_takes and not fields:
            actions, rewards, observations = self._standard_takes
            return actions(action), rewards(reward), observations(observation)
        step = with_fields({"actions": action, "rewards": reward, "observations": observation}, fields)
        taken: State = {}
        if not self._fill(taken, step, "") or len(taken) != len(self.slots):
            given = {name for name, value in flatten(step).items() if value is not None}
            raise wrong_step_fields(given, self.slots.keys())
        return tuple(map(taken.get, self.slots))

    def _fill(self, taken: State, values: Mapping[str, Any], prefix: str) -> bool:
        """Put `values` into `taken`. False if one has no slot."""
        for key, value in values.items():
            name = f"{prefix}{key}" if prefix else key
            slot = self.slots.get(name)
            if slot is not None and name not in taken:
                taken[name] = slot.take(value)
            elif value is not None and not (isinstance(value, Mapping) and self._fill(taken, value, name + "/")):
                return False
        return True

    def state_after(self, row: Row) -> State:
        pairs = zip(self.slots.items(), row, strict=True)
        return {name: slot.stack([taken])[0] for (name, slot), taken in pairs if name in self._states}

    def columns(self, start: State, rows: Sequence[Row]) -> dict[str, Any]:
        """An episode's arrays, by path."""
        return {
            name: slot.stack((slot.take(start[name]), *taken) if name in start else taken)
            for (name, slot), taken in zip(self.slots.items(), zip(*rows, strict=True), strict=True)
        }


def wrong_start_fields(names: Set[str], expected: Set[str]) -> InvalidValueError:
    return InvalidValueError(
        f"reset() must be given just the fields that describe a state, but it {how_names_differ(names, expected)}."
    )


def wrong_step_fields(names: Set[str], expected: Set[str]) -> InvalidValueError:
    return InvalidValueError(f"Every step must have the same fields, but this one {how_names_differ(names, expected)}.")


def import_encoders(options: StoreOptions) -> None:
    """Import the packages that fields made with these options may need."""
    choices = [options.compression] if isinstance(options.compression, str) else options.compression.values()
    for name in {choice.partition(":")[0] for choice in choices} & _ENCODERS.keys():
        require(_ENCODERS[name], "video")


def with_fields(values: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a call's positional `values` with its keyword `fields`, whose names must not clash."""
    both = {**values, **fields}
    if len(both) < len(values) + len(fields):
        raise InvalidValueError(f"A further field cannot be called {min(values.keys() & fields.keys())!r}. Rename it.")
    return both


def flat_copies(values: Mapping[str, Any]) -> State:
    """Nested values as flat copies, without those that are None."""
    return {name: numbers_or_text(name, value) for name, value in flatten(values).items() if value is not None}
