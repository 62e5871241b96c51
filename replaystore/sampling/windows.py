"""`Windows`: the sampler of fixed-length windows. A window is like a small episode, with one more state than steps."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _arguments as check
from replaystore._arrays import Array, Ints
from replaystore._caller import warn
from replaystore._jit import kernel
from replaystore._nesting import is_under, stored_name
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError, OutOfRangeError
from replaystore.recording.live import LiveEpisodes
from replaystore.sampling.arguments import Normalize, Resize, check_data, listed, resolve_paths
from replaystore.sampling.batch.deriving import Derive
from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.index import ItemLocations
from replaystore.sampling.batch.metadata import Metadata
from replaystore.sampling.batch.plan import Items, OpenRule, Plan, RewardTransform, RunPlan
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.sampler import Sampler
from replaystore.schema import Field
from replaystore.storage.columns.base import MIN_RUN, Runs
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

    def __init__(
        self,
        data: Dataset | LiveEpisodes,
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
        resize: Resize = None,
        metadata: Metadata = None,
        derive: Derive = None,
        seed: int | None = None,
    ) -> None:
        check_data(data)
        steps = check.integer("steps", steps, 1, 1 << 30)
        if not isinstance(pad, tuple | list | np.ndarray) or len(np.atleast_1d(np.array(pad, object))) != 2:
            raise InvalidValueError(f"pad must be a pair (before, after), not {pad!r}.")
        items = WindowItems(
            steps,
            check.integer("stride", stride),
            0 if per_episode is None else check.integer("per_episode", per_episode, 1, 1 << 30),
            check.integer("frameskip", frameskip, 1, 1 << 30),
            (check.integer("pad[0]", pad[0], 0, steps - 1), check.integer("pad[1]", pad[1], 0, steps - 1)),
            {},
        )
        if items.per_episode and items.stride != 1:
            raise InvalidValueError("stride and per_episode each choose the starts. Give only one.")
        if hindsight is not None and (frameskip > 1 or any(pad)):
            raise refusal("hindsight", "frameskip" if frameskip > 1 else "pad")
        select = partial(_select, listed(fields), steps, hindsight)
        super().__init__(
            data, items, select, normalize, reward_transform, hindsight, goals, seed, resize, metadata, derive
        )


def _select(
    fields: Any, steps: int, hindsight: Hindsight | None, known: Mapping[str, Field]
) -> tuple[list[str], Callable[[Any], Items]]:
    positions = _positions(fields, known, steps) if isinstance(fields, Mapping) else {}
    if hindsight is not None and positions:
        raise refusal("hindsight", "positions in fields")
    return resolve_paths(fields, known), partial(replace, positions=positions)


def _positions(fields: Mapping[str, Any], known: Mapping[str, Field], steps: int) -> dict[str, list[int]]:
    """The wanted window positions of each stored field. A field's own entry overrides its group's."""
    positions: dict[str, list[int]] = {}
    paths = resolve_paths(fields, known)
    for name in sorted(fields, key=lambda name: len(str(name))):
        for path in (path for path in paths if is_under(path, stored_name(name))):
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
            "For the previous and the current row, use [0, 1] with pad=(1, 0), or rs.Steps with offsets [-1, 0]."
        )
    return positions


@dataclass
class WindowItems(Items):
    noun = "window"
    steps: int
    stride: int
    per_episode: int  # 0 for none
    frameskip: int
    pad: tuple[int, int]
    positions: dict[str, list[int]]

    def __post_init__(self) -> None:
        self.horizon = self.steps * self.frameskip
        self._pad_before, self._pad_after = (size * self.frameskip for size in self.pad)
        if not self.per_episode:  # whose starts depend on the episode's length
            self.open_rule = OpenRule(self.horizon - self._pad_before, self.stride)

    def counts(self, spans: Spans) -> Ints:
        usable = spans.steps - (spans.lacks_last & ~spans.terminated & (not self._pad_after))
        slack = usable - self.horizon + self._pad_before + self._pad_after
        return np.maximum(np.minimum(slack + 1, self.per_episode) if self.per_episode else slack // self.stride + 1, 0)

    def set_times(self, locs: ItemLocations) -> None:
        if not self._pad_after:  # without end padding, a truncated episode ends at its last observed state
            np.copyto(locs.end, locs.last, where=locs.terminated == 0)
        if self.per_episode:
            slack = locs.end - self.horizon + self._pad_before + self._pad_after
            locs.t[:] = locs.t * slack // np.clip(slack, 1, max(self.per_episode - 1, 1)) - self._pad_before
        else:
            locs.t[:] = locs.t * self.stride - self._pad_before

    def plan(self, locs: ItemLocations) -> Plan:
        states, steps, terms, (terminations, truncations, valid), valid_states = _plan(
            locs.state, locs.step, locs.t, locs.end, locs.last, locs.terminated, self.steps, self.frameskip
        )
        flags = {"terminations": terminations, "truncations": truncations, "valid": valid, "valid_states": valid_states}
        steps = steps if self.frameskip > 1 else steps[..., 0]
        return Plan(states[None], steps[None], terms, np.ones(self.frameskip), flags)

    def plan_runs(self, locs: ItemLocations) -> RunPlan | None:
        if self.steps < MIN_RUN or self.frameskip > 1 or any(self.pad) or self.positions:
            return None
        count, steps = len(locs.t), self.steps
        runs = np.empty((4, count), np.int64)
        marks, valid_states = np.zeros((3, count, steps), np.bool_), np.empty((count, steps + 1), np.bool_)
        _plan_runs(locs.state, locs.step, locs.t, locs.end, locs.last, locs.terminated, runs, marks, valid_states)
        flags = {"terminations": marks[0], "truncations": marks[1], "valid": marks[2], "valid_states": valid_states}
        step_runs = Runs(runs[2], runs[3], (count, steps))
        return RunPlan(Runs(runs[0], runs[1], (count, steps + 1)), step_runs, step_runs, flags)

    def select_positions(self, name: str, rows: Array) -> Array:
        return rows.take(self.positions[name], axis=2) if name in self.positions else rows

    def valid_rows(self, path: str, is_state: bool, rows: Ints, plan: Plan, locs: ItemLocations) -> Array:
        valid: Array = self.select_positions(path, plan.flags["valid_states" if is_state else "valid"][None])[0]
        return valid

    def position_of_t(self, path: str) -> int | None:
        positions = self.positions.get(path, [0])
        return positions.index(0) if 0 in positions else None

    def short_episode_advice(self) -> str:
        return (
            f"A window takes {self.horizon} steps, and one more in an episode that is truncated without its last "
            f"observation. Lower steps=, or allow padding with pad=(0, {self.steps - 1})."
        )

    def __repr__(self) -> str:
        starts = f"per_episode={self.per_episode}" if self.per_episode else f"stride={self.stride}"
        positions = f", positions={self.positions}" if self.positions else ""
        return f"steps={self.steps}, {starts}, frameskip={self.frameskip}, pad={self.pad}{positions}"


@kernel
def _plan(
    state: Ints, step: Ints, t: Ints, end: Ints, last: Ints, terminated: Ints, length: int, skip: int
) -> tuple[Ints, Ints, Ints, tuple[Array, Array, Array], NDArray[np.bool_]]:
    count = len(t)
    states, valid_states = np.empty((count, length + 1), np.int64), np.empty((count, length + 1), np.bool_)
    steps = np.empty((count, length * skip), np.int64)
    is_padded = (t < 0).any() or (t + length * skip > end).any()
    terms = np.empty_like(steps) if is_padded else steps  # the same rows as `steps`, but -1 in the padding
    terminations, truncations = np.zeros((count, length), np.bool_), np.zeros((count, length), np.bool_)
    valid = np.ones((count, length), np.bool_)
    for i in range(count):
        start, stop, last_observed = t[i], end[i], min(end[i], last[i])
        first_state, first_step = state[i], step[i]
        state_row, valid_state_row = states[i], valid_states[i]  # loops over these 1-D views vectorise
        step_row, term_row = steps[i], terms[i]
        for j in range(length + 1):
            time = start + j * skip
            state_row[j] = first_state + min(max(time, 0), stop)
            valid_state_row[j] = (time >= 0) & (time <= last_observed)
        for j in range(length * skip):
            step_row[j] = term_row[j] = first_step + min(max(start + j, 0), stop - 1)
        if start < 0 or start + length * skip > stop:
            for j in range(length):
                if start + j * skip < 0 or start + (j + 1) * skip > stop:
                    valid[i, j] = False
                    term_row[j * skip : (j + 1) * skip] = -1
        final, rest = divmod(stop - start, skip)
        if rest == 0 and 1 <= final <= length:  # a step of the window ends exactly where the episode does
            terminations[i, final - 1] = valid[i, final - 1] & (terminated[i] == 1)
            truncations[i, final - 1] = valid[i, final - 1] & (terminated[i] == 0)
    shape = count, length, skip
    return states, steps.reshape(shape), terms.reshape(shape), (terminations, truncations, valid), valid_states


@kernel
def _plan_runs(
    state: Ints,
    step: Ints,
    t: Ints,
    end: Ints,
    last: Ints,
    terminated: Ints,
    runs: Ints,
    marks: NDArray[np.bool_],
    valid_states: NDArray[np.bool_],
) -> None:
    """`_plan` without padding or frameskip, so that no window reaches past its `end`.

    `runs` gets the starts and counts of states, and then those of steps.
    """
    length = marks.shape[2]
    terminations, truncations, valid = marks[0], marks[1], marks[2]
    valid.reshape(-1)[:] = True
    valid_states.reshape(-1)[:] = True
    for i in range(len(t)):
        runs[0, i], runs[1, i], runs[2, i], runs[3, i] = state[i] + t[i], length + 1, step[i] + t[i], length
        if t[i] + length == end[i]:
            terminations[i, -1], truncations[i, -1] = terminated[i] == 1, terminated[i] == 0
            valid_states[i, -1] = end[i] <= last[i]
