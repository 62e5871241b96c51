"""`Steps`: the sampler of single steps, each with the rows of chosen fields at offsets from it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _arguments as check
from replaystore._arrays import Array, Ints
from replaystore._jit import kernel
from replaystore._nesting import expand, flatten, is_under
from replaystore.dataset import Dataset
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.recording.live import LiveEpisodes
from replaystore.sampling.arguments import Normalize, Resize, check_data, listed, resolve_paths
from replaystore.sampling.batch.deriving import Derive
from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.index import ItemLocations
from replaystore.sampling.batch.metadata import Metadata
from replaystore.sampling.batch.plan import Items, OpenRule, Plan, RewardTransform
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.sampler import Sampler
from replaystore.schema import Field
from replaystore.views.spans import Spans
from replaystore.views.statistics import numeric_paths

_MAX_OFFSET = 1 << 30


class Steps(Sampler):
    """One item for each step t, the last included. A batch of B of them holds:

        a field named in `offsets`   at each t + offset                     [B, len(offsets), ...]
        any other field              at t                                   [B, ...]
        valid[name]                  whether each of those rows is real     [B, len(offsets)] bool
        terminations, truncations    whether step t ends the episode so     [B] bool
        index, episode_id, t         which item it is                       [B] int64

    Beyond the episode, or the piece of it, a field's edge row repeats and is not `valid`. That holds for rewards too.

    Args:
        data: a dataset, or `recorder.live()`. An open episode has the items whose every offset has been recorded.
        offsets: a dict from fields or groups to whole numbers of steps: `{"observations": [-1, 0], "actions":
            range(16)}`. `valid` has a mask for each of these names, nested as the fields are.
        hindsight: refused. `goals` work.

    The other arguments are as in `Transitions`.
    """

    def __init__(
        self,
        data: Dataset | LiveEpisodes,
        *,
        offsets: Mapping[str, Any] | None = None,
        fields: Iterable[str] | None = None,
        normalize: Normalize = False,
        reward_transform: RewardTransform | None = None,
        hindsight: Hindsight | None = None,
        goals: Mapping[str, Goals] | None = None,
        resize: Resize = None,
        metadata: Metadata = None,
        derive: Derive = None,
        seed: int | None = None,
    ) -> None:
        check_data(data)
        if isinstance(fields, Mapping):
            raise InvalidValueError("Positions in fields= are for Windows. Give Steps a list of names, and offsets=.")
        if hindsight is not None:
            raise refusal("Steps", "hindsight")
        items = StepItems(_checked_offsets(offsets))
        select = partial(_select, listed(fields), list(items.offsets))
        super().__init__(data, items, select, normalize, reward_transform, None, goals, seed, resize, metadata, derive)


def _checked_offsets(offsets: Any) -> dict[str, list[int]]:
    if not isinstance(offsets, Mapping | None):
        raise InvalidTypeError(f'offsets must be a dict such as {{"actions": range(16)}}, not {offsets!r:.80}.')
    given = flatten(offsets or {})
    checked = {}
    for name in sorted(given):
        if not isinstance(given[name], Iterable) or getattr(given[name], "ndim", 1) != 1:
            raise InvalidTypeError(f"The offsets of {name!r} must be a list, such as [-1, 0], not {given[name]!r:.80}.")
        label = f"An offset of {name!r}, which counts steps and not seconds,"
        checked[name] = [check.integer(label, offset, -_MAX_OFFSET, _MAX_OFFSET) for offset in given[name]]
        if not checked[name]:
            raise InvalidValueError(f"{name!r} has no offsets. Give some, or leave it out of offsets=.")
        if inner := [other for other in given if other != name and is_under(other, name)]:
            raise InvalidValueError(
                f"offsets= names both {inner[0]!r} and its group {name!r}, but a group has one mask in valid. "
                "Name each part of the group instead."
            )
    return checked


def _select(fields: Any, names: list[str], known: Mapping[str, Field]) -> tuple[list[str], Callable[[Any], Items]]:
    if fields is None and expand(names, known):
        fields = [*numeric_paths(None, known), *names]  # so that a text field is read if it has offsets
    paths = resolve_paths(fields, known)
    groups = {}
    for name in names:
        members = [path for path in expand(name, known) if path in paths]
        if not members:
            raise InvalidValueError(f"offsets= names {name!r}, which this sampler does not read. Add it to fields=.")
        kinds = {known[path].kind for path in members}
        if len(kinds) > 1:
            raise InvalidValueError(
                f"{name!r} has both state and step fields, which end at different offsets. Name each in offsets=."
            )
        groups[name] = (kinds.pop() == "state", members)
    return paths, partial(replace, groups=groups)


@dataclass
class StepItems(Items):
    noun = "step"
    offsets: dict[str, list[int]]
    groups: dict[str, tuple[bool, list[str]]] = field(default_factory=dict)  # by name: are they states, and the paths

    def __post_init__(self) -> None:
        self._arrays = {name: np.array(offsets, np.int64) for name, offsets in self.offsets.items()}
        reaches = [max(self.offsets[name]) + (not is_state) for name, (is_state, _) in self.groups.items()]
        self.horizon = max([1, *reaches])
        self.lookback = -min([0, *map(min, self.offsets.values())])
        self.open_rule = OpenRule(self.horizon)

    def counts(self, spans: Spans) -> Ints:
        return spans.steps

    def set_times(self, locs: ItemLocations) -> None:
        """An item's number within its span is its time."""

    def plan(self, locs: ItemLocations) -> Plan:
        states, steps, terminations, truncations = _plan(locs.state, locs.step, locs.t, locs.end, locs.terminated)
        flags = {"terminations": terminations, "truncations": truncations}
        own_rows = {}
        for name, (is_state, paths) in self.groups.items():
            first, last = (locs.state, locs.last) if is_state else (locs.step, locs.end - 1)
            rows, flags["valid/" + name] = _at_offsets(first, locs.t, last, self._arrays[name])
            for path in paths:
                own_rows[path] = rows[..., None] if path == "rewards" else rows  # each reward is a sum of one term
        return Plan(states, steps, steps.reshape(-1, 1), np.ones(1), flags, own_rows)

    def _name_of(self, path: str) -> str | None:
        return next((name for name in self.offsets if is_under(path, name)), None)

    def valid_rows(self, path: str, is_state: bool, rows: Ints, plan: Plan, locs: ItemLocations) -> Array:
        name = self._name_of(path)
        return rows >= 0 if name is None else plan.flags["valid/" + name]

    def position_of_t(self, path: str) -> int | None:
        offsets = self.offsets.get(self._name_of(path) or "", [])
        return offsets.index(0) if 0 in offsets else None

    def short_episode_advice(self) -> str:
        return "An episode needs one step."

    def __repr__(self) -> str:
        return f"offsets={self.offsets}"


@kernel
def _plan(
    state: Ints, step: Ints, t: Ints, end: Ints, terminated: Ints
) -> tuple[Ints, Ints, NDArray[np.bool_], NDArray[np.bool_]]:
    count = len(t)
    states, steps = np.empty((1, count), np.int64), np.empty((1, count), np.int64)
    terminations, truncations = np.empty(count, np.bool_), np.empty(count, np.bool_)
    for i in range(count):
        states[0, i], steps[0, i] = state[i] + t[i], step[i] + t[i]
        at_end = t[i] + 1 == end[i]
        terminations[i], truncations[i] = at_end & (terminated[i] == 1), at_end & (terminated[i] == 0)
    return states, steps, terminations, truncations


@kernel
def _at_offsets(first: Ints, t: Ints, last: Ints, offsets: Ints) -> tuple[Ints, NDArray[np.bool_]]:
    """The rows at times `t + offsets` of spans that begin at row `first`, and whether those are in 0 to `last`."""
    rows = np.empty((1, len(t), len(offsets)), np.int64)
    valid = np.empty((len(t), len(offsets)), np.bool_)
    for i in range(len(t)):
        base, now, limit = first[i], t[i], last[i]
        row, valid_row = rows[0, i], valid[i]  # a loop over these 1-D views vectorises
        for j in range(len(offsets)):
            time = now + offsets[j]
            row[j] = base + min(max(time, 0), limit)
            valid_row[j] = (time >= 0) & (time <= limit)
    return rows, valid
