"""Hindsight relabelling (Andrychowicz et al. 2017). It runs before planning, as a new goal can end an item early."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore import _arguments as check
from replaystore._arrays import Array, Floats, Ints
from replaystore._attributes import Guarded
from replaystore._jit import kernel
from replaystore._nesting import is_under, nest
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.sampling import rng
from replaystore.sampling.batch.gather import FieldReader, Gatherer
from replaystore.sampling.batch.goals import Strategy
from replaystore.sampling.batch.index import ItemLocations, Locator
from replaystore.schema import TEXT, Field, is_text
from replaystore.storage.columns.base import Affine

GoalFunction = Callable[[Any, Any, Any], Any]
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}  # so that one kernel serves every dtype of a size
_STREAM = rng.stream("hindsight")


class Relabelled(NamedTuple):
    """The relabelled rows of a batch. `achieved`, `goals` and `infos` have an entry for each step of those rows."""

    reward_fn: GoalFunction
    mask: NDArray[np.bool_]  # [batch]: whether each row is relabelled
    first_steps: Ints  # [batch + 1]: where each row's steps start
    achieved: Array
    goals: Array
    infos: dict[str, Array]
    rows: Ints  # [3, steps]: the stored rows of `achieved`, of `goals` and of the steps

    def write_goals(self, desired: Array, rows: Ints, dtype: np.dtype[Any], affine: Affine | None) -> None:
        """Put the new goals into `desired`, the contiguous array gathered from `rows`. Row -1 stays zero."""
        if dtype == TEXT:  # which no kernel takes
            for row in np.flatnonzero(self.mask):
                desired[:, row][rows[:, row] >= 0] = self.goals[self.first_steps[row]]
        elif len(self.goals):
            new = self.goals.astype(dtype, copy=False)
            new = new if affine is None else affine(new)
            words = _WORDS[new.itemsize]
            _write_goals(
                desired.ravel().view(words), rows.ravel(), len(rows), self.first_steps, new.ravel().view(words)
            )

    def info(self, steps: slice | Ints) -> dict[str, Any]:
        info = {}
        for name, values in self.infos.items():
            info[name] = values[steps]
        return nest(info)

    def write_rewards(self, start: int, stop: int, terms: Floats) -> None:
        """Overwrite `terms`, the stored step rewards of batch rows [start, stop), with those for the new goals."""
        part = slice(self.first_steps.item(start), self.first_steps.item(stop))
        if part.stop > part.start:
            rewards = _call_checked("reward_fn", self.reward_fn, self.achieved[part], self.goals[part], self.info(part))
            _write_rewards(terms, self.first_steps, start, rewards.astype(np.float64))


class Hindsight(Guarded):
    """Pretend that a goal which was reached had been the one desired. Give it to a sampler as `hindsight=`.

    Each row is relabelled with probability k / (k + 1). The new goal replaces `desired` in all its observations, and
    step t earns `reward_fn(achieved[t + 1], goal, info)`. That is one call per batch, on raw stored values, where
    `info` is a dict of the `infos` that each step returned: the signature of Gymnasium-Robotics' `compute_reward`.

    Args:
        strategy: the goal is the `achieved` of a state that is uniform on t+1..T ("future"), T ("final"), uniform on
            1..T ("episode") or uniform over the dataset ("random"). A dict of these with weights mixes them.
        k: `math.inf` relabels every row.
        terminated_fn: like `reward_fn`, but says whether the step ends the task. A relabelled row then stops at the
            first such step, and bootstraps where the episode had ended only by reaching its own goal. Without it, the
            stored flags are kept.
    """

    def __init__(
        self,
        reward_fn: GoalFunction,
        *,
        strategy: str | Mapping[str, float] = "future",
        k: float = 4,
        terminated_fn: GoalFunction | None = None,
        achieved: str = "observations/achieved_goal",
        desired: str = "observations/desired_goal",
    ) -> None:
        if not callable(reward_fn) or not (terminated_fn is None or callable(terminated_fn)):
            raise InvalidTypeError(
                "reward_fn and terminated_fn must be functions of (achieved, goal, info), such as "
                f"env.unwrapped.compute_reward, not {terminated_fn if callable(reward_fn) else reward_fn!r}."
            )
        self._reward_fn, self._terminated_fn = reward_fn, terminated_fn
        self._strategy = Strategy(strategy, ("future", "final", "episode", "random"))
        self._k = check.real("k", k, 0)
        self._chance = 1.0 if self._k == math.inf else self._k / (self._k + 1)
        self._achieved, self._desired = achieved, desired

    def _check(self, fields: Mapping[str, Field]) -> None:
        states = [name for name, field in fields.items() if field.kind == "state"]
        for role, name in (("achieved", self._achieved), ("desired", self._desired)):
            if name not in states:
                raise UnknownNameError(
                    f"Hindsight needs a state field {name!r}. Set {role}= to one of: {', '.join(states)}."
                )
        achieved, desired = fields[self._achieved], fields[self._desired]
        castable = desired.dtype.kind == "f" or np.can_cast(achieved.dtype, desired.dtype)
        if achieved.shape != desired.shape or not castable or is_text(achieved) != is_text(desired):
            raise InvalidValueError(f"An achieved goal must fit in a desired goal: {achieved} does not in {desired}.")
        if "rewards" not in fields:
            raise InvalidValueError(
                "Hindsight needs stored rewards, for rows that are not relabelled. Add data.assign(rewards=...)."
            )

    def _paths(self, fields: Mapping[str, Field]) -> list[str]:
        """Every field that relabelling may read."""
        return [self._achieved, self._desired, *_info_paths(fields)]

    def __repr__(self) -> str:
        return (
            f"Hindsight(strategy={self._strategy!r}, k={self._k:g}, achieved={self._achieved!r}, "
            f"desired={self._desired!r}, {'without' if self._terminated_fn is None else 'with'} terminated_fn)"
        )


class Relabeller:
    """A `Hindsight` with the columns that it reads. Only the strategy "random" needs `states`."""

    def __init__(self, hindsight: Hindsight, reader: FieldReader, states: Locator | None) -> None:
        self._hindsight = hindsight
        self._states = states
        self._achieved = reader.column(hindsight._achieved)
        self._desired = reader.column(hindsight._desired)
        self._infos = [
            (path.removeprefix("infos/"), reader.column(path), reader.fields[path].kind == "state")
            for path in _info_paths(reader.fields)
        ]

    def relabel(
        self, gatherer: Gatherer, locs: ItemLocations, keys: Ints, horizon: int, terminates: bool = True
    ) -> Relabelled:
        """Draw goals, and update `locs.end` and `locs.terminated` to where each row now ends.

        Without `terminates`, the `terminated_fn` is left to `terminate_planned`.
        """
        hindsight = self._hindsight
        goal_rows = hindsight._strategy.choose(_STREAM, keys, locs, self._states, hindsight._chance)
        chosen, first_steps, rows, terminal = _relabelled_steps(
            goal_rows, locs.state, locs.step, locs.t, locs.end, locs.last, locs.terminated, horizon
        )
        states, infos = self._read_arguments(gatherer, rows[:2], rows[2:])
        achieved, goals = states[0], states[1]
        if terminates and (terminated_fn := hindsight._terminated_fn) is not None and len(goals):
            done = _call_checked("terminated_fn", terminated_fn, achieved.copy(), goals.copy(), nest(infos))
            if terminal:
                self._clear_goal_terminations(gatherer, terminated_fn, locs, chosen & (locs.t + horizon >= locs.end))
            _terminate_early(done.astype(np.bool_), first_steps, locs.t, locs.end, locs.terminated)
        return Relabelled(hindsight._reward_fn, chosen, first_steps, achieved, goals, infos, rows)

    def terminate_planned(
        self, relabelled: Relabelled, flags: Mapping[str, Array], gamma: float, start: int, stop: int
    ) -> None:
        """Apply the `terminated_fn` to the `flags` of rows [start, stop), which are transitions of one step."""
        terminated_fn, first_steps = self._hindsight._terminated_fn, relabelled.first_steps
        part = slice(first_steps.item(start), first_steps.item(stop))
        if terminated_fn is None or part.stop == part.start:
            return
        achieved, goals = relabelled.achieved[part].copy(), relabelled.goals[part].copy()
        done = _call_checked("terminated_fn", terminated_fn, achieved, goals, relabelled.info(part)).astype(np.bool_)
        discounts, terminations, truncations = flags["discounts"], flags["terminations"], flags["truncations"]
        if _terminate_planned(done, first_steps, start, stop, discounts, terminations, truncations):
            rows = start + np.flatnonzero(relabelled.mask[start:stop])
            rows = rows[terminations[rows] & ~done]  # as in `_clear_goal_terminations`
            steps = first_steps[rows]
            arguments = (
                relabelled.achieved[steps],
                self._desired.take(relabelled.rows[0, steps]),
                relabelled.info(steps),
            )
            rows = rows[_call_checked("terminated_fn", terminated_fn, *arguments).astype(np.bool_)]
            discounts[rows], terminations[rows], truncations[rows] = gamma, False, True

    def _clear_goal_terminations(
        self, gatherer: Gatherer, terminated_fn: GoalFunction, locs: ItemLocations, at_end: NDArray[np.bool_]
    ) -> None:
        """Clear the terminations that came from reaching the stored goal. Others, such as a fall, stay."""
        rows = np.flatnonzero(at_end & (locs.terminated == 1))
        final = (locs.state + locs.end)[None, rows]
        achieved, infos = self._read_arguments(gatherer, final, (locs.step + locs.end - 1)[None, rows])
        reached = _call_checked("terminated_fn", terminated_fn, achieved[0], self._desired.take(final[0]), nest(infos))
        locs.terminated[rows[reached.astype(bool)]] = 0

    def _read_arguments(self, gatherer: Gatherer, states: Ints, steps: Ints) -> tuple[Array, dict[str, Array]]:
        """The achieved goals at the rows `states`, and the infos of the `steps` that led to `states[0]`."""
        achieved = gatherer.read(self._achieved, states)
        infos = {}
        for name, column, is_state in self._infos:
            infos[name] = gatherer.read(column, states[:1] if is_state else steps)[0]
        return achieved, infos


def _info_paths(fields: Mapping[str, Field]) -> list[str]:
    return [name for name in fields if is_under(name, "infos")]


def _call_checked(name: str, function: GoalFunction, achieved: Array, goals: Array, info: Any) -> Array:
    values = np.asarray(function(achieved, goals, info))
    if values.shape not in ((len(goals),), (len(goals), 1)) or values.dtype.kind not in "biuf":
        raise InvalidValueError(
            f"{name} was given goals of shape {goals.shape} and must return one number for each, not {values.dtype} "
            f"of shape {values.shape}. Make it work on whole batches, for instance with axis=-1."
        )
    return values.ravel()


@kernel
def _relabelled_steps(
    goal_rows: Ints, state: Ints, step: Ints, t: Ints, end: Ints, last: Ints, terminated: Ints, horizon: int
) -> tuple[NDArray[np.bool_], Ints, Ints, int]:
    """`Relabelled.mask` and `first_steps`; each step's rows; and how many relabelled items reach a stored termination.

    The rows are [3, steps]: those of the next state, of the goal and of the step itself.
    A step whose next state was never observed has no reward for a new goal, so the row is truncated before that step.
    """
    chosen = (goal_rows >= 0) & (t < last)
    first_steps = np.zeros(len(t) + 1, np.int64)
    terminal = 0
    for i in range(len(t)):
        if chosen[i] & (last[i] < end[i]):
            end[i], terminated[i] = last[i], 0
        first_steps[i + 1] = first_steps[i] + chosen[i] * min(horizon, end[i] - t[i])
        terminal += chosen[i] & (end[i] - t[i] <= horizon) & (terminated[i] == 1)
    rows = np.empty((3, first_steps[-1]), np.int64)
    next_states, goals, steps = rows[0], rows[1], rows[2]
    for i in range(len(t)):
        start, now = first_steps[i], t[i]
        if start == len(steps):
            break
        at = np.uint64(start)  # a row without steps writes one too, which the next overwrites: that saves a branch
        next_states[at], goals[at], steps[at] = state[i] + now + 1, goal_rows[i], step[i] + now
        for j in range(1, first_steps[i + 1] - start):
            next_states[start + j], goals[start + j], steps[start + j] = next_states[at] + j, goals[at], steps[at] + j
    return chosen, first_steps, rows, terminal


@kernel
def _terminate_early(done: NDArray[np.bool_], first_steps: Ints, t: Ints, end: Ints, terminated: Ints) -> None:
    """Terminate each batch row at its first step that is `done`."""
    for i in range(len(t)):
        for step in range(first_steps[i], first_steps[i + 1]):
            if done[step]:
                end[i], terminated[i] = t[i] + step - first_steps[i] + 1, 1
                break


@kernel
def _terminate_planned(
    done: NDArray[np.bool_],
    first_steps: Ints,
    start: int,
    stop: int,
    discounts: Array,
    terminations: Array,
    truncations: Array,
) -> bool:
    """Terminate the batch rows whose one step is `done`. True if another relabelled row has a stored termination."""
    has_stored = False
    for i in range(start, stop):
        is_relabelled = first_steps[i + 1] > first_steps[i]
        if is_relabelled & done[min(first_steps[i] - first_steps[start], len(done) - 1)]:
            discounts[i], terminations[i], truncations[i] = 0.0, True, False
        else:
            has_stored |= is_relabelled & terminations[i]
    return has_stored


@kernel
def _write_goals(desired: Array, rows: Ints, groups: int, first_steps: Ints, goals: Array) -> None:
    """Write each relabelled row's goal over its entries in `desired`, but not where `rows` is -1. All are flat."""
    count, width = len(first_steps) - 1, len(desired) // len(rows)
    entries = len(rows) // (groups * count)
    chosen, found = np.empty(count, np.int64), 0
    for i in range(count):  # without a branch, since which rows are relabelled cannot be predicted
        chosen[found] = i
        found += first_steps[i + 1] > first_steps[i]
    for group in range(groups):
        for j in range(entries):
            for i in chosen[:found]:
                row = (group * count + i) * entries + j
                if rows[np.uint64(row)] >= 0:
                    target, source = np.uint64(row * width), np.uint64(first_steps[np.uint64(i)] * width)
                    for word in range(np.uint64(width)):
                        desired[target + word] = goals[source + word]


@kernel
def _write_rewards(terms: Floats, first_steps: Ints, start: int, rewards: Floats) -> None:
    """Copy the flat `rewards` into `terms`, which holds the batch rows from `start` on."""
    if terms.shape[1] == 1:  # without a branch, since which rows are relabelled cannot be predicted
        for i in range(len(terms)):
            first, stored = first_steps[np.uint64(start + i)], terms[i, 0]
            new = rewards[np.uint64(min(first - first_steps[start], len(rewards) - 1))]
            terms[i, 0] = new if first_steps[np.uint64(start + i + 1)] > first else stored
        return
    for i in range(len(terms)):
        first = first_steps[start + i]
        for j in range(min(first_steps[start + i + 1] - first, terms.shape[1])):  # `terms` may end earlier
            terms[i, j] = rewards[first - first_steps[start] + j]
