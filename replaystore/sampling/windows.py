"""Windows of a fixed length. A window is a small episode: `steps` steps, and one state more."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _arguments as check
from replaystore._arrays import Array, Ints
from replaystore._caller import warn
from replaystore._jit import kernel
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError, OutOfRangeError
from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.index import ItemLocations
from replaystore.sampling.batch.plan import Items, Plan, RewardTransform
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.sampler import Normalize, Sampler, fields_of, paths_named
from replaystore.schema import Field
from replaystore.views.selections import checked_positions
from replaystore.views.spans import Spans


class Windows(Sampler):
    """Windows that start at t = 0, stride, 2 stride, ... up to and including T - steps. A batch of B of them holds:

        observations, other state fields   [B, steps + 1, ...]
        actions, other step fields         [B, steps, ...]
        rewards                            [B, steps] float32
        terminations, truncations, valid   [B, steps] bool
        valid_states                       [B, steps + 1] bool
        index, episode_id, t               [B] int64, of the window's start

    Args:
        per_episode: instead of a stride, this many evenly spread starts: floor(j (T - steps) / (per_episode - 1)).
        frameskip: one step of the window spans this many stored ones. Step fields become [B, steps, frameskip, ...],
            and rewards are summed over each group.
        pad: (a, b) lets a window start a of its steps early, and end b late. Padding repeats the edge row, has reward 0
            and no flag, and is not `valid`.
        fields: the fields or groups to read, or a dict from those to the positions in the window that are wanted
            (None for all). Position 0 is the window's first row and -1 its last, not the one before it.

    The other arguments are as in `Transitions`.
    """

    _ITEM = "window"

    def __init__(
        self,
        data: Dataset,
        *,
        steps: int,
        stride: int = 1,
        per_episode: int | None = None,
        frameskip: int = 1,
        pad: tuple[int, int] = (0, 0),
        fields: Iterable[str] | Mapping[str, Iterable[int] | None] | None = None,
        normalize: Normalize = False,
        reward_transform: RewardTransform | None = None,
        hindsight: Hindsight | None = None,
        goals: Mapping[str, Goals] | None = None,
        seed: int | None = None,
    ) -> None:
        known, steps = fields_of(data), check.integer("steps", steps, 1, 1 << 30)
        if not isinstance(pad, tuple | list | np.ndarray) or len(np.atleast_1d(np.array(pad, object))) != 2:
            raise InvalidValueError(f"pad must be a pair (before, after), not {pad!r}.")
        items = WindowItems(
            steps,
            check.integer("stride", stride),
            0 if per_episode is None else check.integer("per_episode", per_episode, 1, 1 << 30),
            check.integer("frameskip", frameskip, 1, 1 << 30),
            (check.integer("pad[0]", pad[0], 0, steps - 1), check.integer("pad[1]", pad[1], 0, steps - 1)),
            _positions(fields, known, steps) if isinstance(fields, Mapping) else {},
        )
        if items.per_episode and items.stride != 1:
            raise InvalidValueError("stride and per_episode each choose the starts. Give only one.")
        for other, used in {
            "frameskip": frameskip > 1,
            "pad": any(pad),
            "positions in fields": items.positions,
        }.items():
            if hindsight is not None and used:
                raise refusal("hindsight", other)
        super().__init__(data, items, paths_named(fields, known), normalize, reward_transform, hindsight, goals, seed)


def _positions(fields: Mapping[str, Any], known: Mapping[str, Field], steps: int) -> dict[str, list[int]]:
    """By path. A field's own entry beats its group's."""
    positions: dict[str, list[int]] = {}
    for name in sorted(fields, key=lambda name: len(str(name))):
        for path in paths_named(name, known):
            positions.pop(path, None)
            if fields[name] is not None:
                count = steps + (known[path].kind == "state")
                positions[path] = checked_positions(f"{path!r} row", fields[name], count, negative=True).tolist()
                if not positions[path]:
                    raise OutOfRangeError(f"{name!r} has no positions. Give some, or leave it out of fields.")
    if backwards := [path for path, rows in positions.items() if rows != sorted(rows)]:
        warn(
            f"The positions of {backwards[0]!r} are rows {positions[backwards[0]]} of the window, which is not in time "
            "order. Position 0 is the window's first row, and -1 is its last, not the row before the window. "
            "For the previous and the current row, use [0, 1] with pad=(1, 0)."
        )
    return positions


@dataclass
class WindowItems(Items):
    steps: int
    stride: int
    per_episode: int  # 0 for none
    frameskip: int
    pad: tuple[int, int]
    positions: dict[str, list[int]]

    def __post_init__(self) -> None:
        self.horizon = self.steps * self.frameskip
        self._before, self._after = (size * self.frameskip for size in self.pad)

    def counts(self, spans: Spans) -> Ints:
        usable = spans.steps - (spans.lacks_last & ~spans.terminated & (not self._after))
        room = usable - self.horizon + self._before + self._after
        return np.maximum(np.minimum(room + 1, self.per_episode) if self.per_episode else room // self.stride + 1, 0)

    def start(self, places: ItemLocations) -> None:
        if not self._after:  # only end padding can hold a truncated episode's last step, if its last state is a copy
            np.copyto(places.end, places.last, where=places.terminated == 0)
        if self.per_episode:
            room = places.end - self.horizon + self._before + self._after
            places.t[:] = places.t * room // np.clip(room, 1, max(self.per_episode - 1, 1)) - self._before
        else:
            places.t[:] = places.t * self.stride - self._before

    def plan(self, places: ItemLocations) -> Plan:
        states, steps, terms, flags, valid_states = _plan(
            places.state, places.step, places.t, places.end, places.last, places.terminated, self.steps, self.frameskip
        )
        return Plan(
            states[None],
            steps[None] if self.frameskip > 1 else steps[None, ..., 0],
            terms,
            np.ones(self.frameskip),
            {"terminations": flags[0], "truncations": flags[1], "valid": flags[2], "valid_states": valid_states},
        )

    def narrow(self, name: str, rows: Array, axis: int) -> Array:
        return rows.take(self.positions[name], axis) if name in self.positions else rows

    def why_none(self, longest: int) -> str:
        return (
            f"No episode is long enough for a window of {self.horizon} steps: the longest has {longest} (one less if "
            "it is truncated without its last observation). Lower steps=, or allow padding with pad=."
        )

    def how_to_use_more(self) -> str:
        return f"A window takes {self.horizon} steps. Lower steps=, or allow padding with pad=(0, {self.steps - 1})."

    def __repr__(self) -> str:
        starts = f"per_episode={self.per_episode}" if self.per_episode else f"stride={self.stride}"
        positions = f", positions={self.positions}" if self.positions else ""
        return f"steps={self.steps}, {starts}, frameskip={self.frameskip}, pad={self.pad}{positions}"


@kernel
def _plan(
    state: Ints, step: Ints, t: Ints, end: Ints, last: Ints, terminated: Ints, length: int, skip: int
) -> tuple[Ints, Ints, Ints, NDArray[np.bool_], NDArray[np.bool_]]:
    count = len(t)
    states, valid_states = np.empty((count, length + 1), np.int64), np.empty((count, length + 1), np.bool_)
    steps = np.empty((count, length * skip), np.int64)
    terms = np.empty_like(steps) if (t < 0).any() or (t + length * skip > end).any() else steps
    flags = np.zeros((3, count, length), np.bool_)
    for i in range(count):
        start, stop, real, first_state, first_step = t[i], end[i], min(end[i], last[i]), state[i], step[i]
        window, are_real, are_valid = states[i], valid_states[i], flags[2, i]  # loops over these vectorise
        grouped, counted = steps[i], terms[i]
        for j in range(length + 1):
            time = start + j * skip
            window[j], are_real[j] = first_state + min(max(time, 0), stop), (time >= 0) & (time <= real)
        for j in range(length * skip):
            grouped[j] = counted[j] = first_step + min(max(start + j, 0), stop - 1)
        are_valid[:] = True
        for j in range(length if start < 0 or start + length * skip > stop else 0):
            if start + j * skip < 0 or start + (j + 1) * skip > stop:
                are_valid[j], counted[j * skip : (j + 1) * skip] = False, -1
        final, rest = divmod(stop - start, skip)
        if rest == 0 and 1 <= final <= length:
            flags[1 - terminated[i], i, final - 1] = flags[2, i, final - 1]
    return states, steps.reshape(count, length, skip), terms.reshape(count, length, skip), flags, valid_states
