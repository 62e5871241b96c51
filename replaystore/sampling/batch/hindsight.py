"""Hindsight relabelling (Andrychowicz et al. 2017). It is part of the plan: a new goal can end a row early."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore import _arguments as check
from replaystore._arrays import Array, Ints
from replaystore._attributes import Guarded
from replaystore._jit import kernel
from replaystore._nesting import is_under, nest
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.sampling import rng
from replaystore.sampling.batch.gather import Read, Reader
from replaystore.sampling.batch.goal_strategies import Strategy
from replaystore.sampling.batch.index import ItemIndex, ItemLocations
from replaystore.schema import Field
from replaystore.storage.columns.base import Affine
from replaystore.views.view import View

GoalFunction = Callable[[Any, Any, Any], Any]
_STREAM = rng.stream("hindsight")


class Relabelled(NamedTuple):
    """The relabelled rows of a batch. From `achieved` on, there is an entry for each of their steps."""

    reward_fn: GoalFunction
    rows: NDArray[np.bool_]  # [batch]
    firsts: Ints  # [batch + 1]: where each row's steps start
    achieved: Array
    goals: Array
    infos: dict[str, Array]

    def write_goals(self, desired: Array, rows: Ints, dtype: np.dtype[Any], affine: Affine | None) -> None:
        """Put the new goals into `desired`, which was gathered from `rows`. Row -1 stays zero."""
        if len(self.goals):
            new, rows = self.goals.astype(dtype, copy=False), rows.reshape(*rows.shape[:2], -1)
            new = (new if affine is None else affine(new)).reshape(len(new), -1)
            words = f"u{new.itemsize}"  # so that one kernel serves every dtype of that size
            _overwrite(desired.reshape(*rows.shape, -1).view(words), rows, self.firsts, new.view(words))

    def write_rewards(self, start: int, stop: int, terms: NDArray[np.float64]) -> None:
        """Recompute the rewards of rows [start, stop), whose steps' stored ones are `terms`."""
        part = slice(self.firsts[start], self.firsts[stop])
        if part.stop > part.start:
            info = nest({name: values[part] for name, values in self.infos.items()}) if self.infos else {}
            rewards = _call("reward_fn", self.reward_fn, self.achieved[part], self.goals[part], info)
            _place(terms, self.firsts, start, rewards.astype(np.float64))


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
            stored flags stand.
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
        self._strategy, self._k = Strategy(strategy, rng.STRATEGIES[:4]), check.real("k", k, 0)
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
        if achieved.shape != desired.shape or not (
            desired.dtype.kind == "f" or np.can_cast(achieved.dtype, desired.dtype)
        ):
            raise InvalidValueError(
                f"An achieved goal must fit in a desired one, but {achieved} does not in {desired}."
            )
        if "rewards" not in fields:
            raise InvalidValueError(
                "Hindsight needs stored rewards, for the rows that it leaves. Add data.assign(rewards=...)."
            )

    def _paths(self, fields: Mapping[str, Field]) -> list[str]:
        """All that it may read."""
        return [self._achieved, self._desired, *(name for name in fields if is_under(name, "infos"))]

    def _relabel(
        self, view: View, reader: Reader, places: ItemLocations, keys: Ints, horizon: int, states: ItemIndex | None
    ) -> Relabelled:
        """Draw goals, and move `places.end` and `places.terminated` to where each row now ends."""
        goal_rows = self._strategy.choose(_STREAM, keys, places, states, self._chance)
        chosen, firsts, steps = _steps_of(
            goal_rows, places.state, places.t, places.end, places.last, places.terminated, horizon
        )
        owners, offsets = steps[0], steps[1]
        (achieved, goals), infos = self._arguments(view, reader, places, owners, steps[2:])
        if self._terminated_fn is not None and len(owners):
            done = _call("terminated_fn", self._terminated_fn, achieved.copy(), goals.copy(), nest(infos)).astype(bool)
            self._forget_own_goals(view, reader, places, np.flatnonzero(chosen & (places.t + horizon >= places.end)))
            _end_at_first(done, owners, offsets, places.t, places.end, places.terminated)
        return Relabelled(self._reward_fn, chosen, firsts, achieved, goals, infos)

    def _forget_own_goals(self, view: View, reader: Reader, places: ItemLocations, at_end: Ints) -> None:
        """Lift the terminations that came from reaching the stored goal. Others, such as a fall, stand."""
        rows = at_end[places.terminated[at_end] == 1]
        if len(rows) and self._terminated_fn is not None:
            final = (places.state[rows] + places.end[rows])[None]
            (achieved,), infos = self._arguments(view, reader, places, rows, final)
            explained = _call(
                "terminated_fn", self._terminated_fn, achieved, view.column(self._desired).take(final[0]), nest(infos)
            )
            places.terminated[rows[explained.astype(bool)]] = 0

    def _arguments(
        self, view: View, reader: Reader, places: ItemLocations, owners: Ints, rows: Ints
    ) -> tuple[Array, Any]:
        """The achieved goals at `rows`, and the infos of the steps that landed in `rows[0]`."""
        reads, names = [Read(view.column(self._achieved), rows)], self._paths(view.fields)[2:]
        steps = rows[:1] - 1 - (places.state - places.step)[owners] if names else rows
        reads += [Read(view.column(name), rows[:1] if view.fields[name].kind == "state" else steps) for name in names]
        achieved, *infos = reader.gather(reads)
        return achieved, {name.removeprefix("infos/"): values[0] for name, values in zip(names, infos, strict=True)}

    def __repr__(self) -> str:
        return (
            f"Hindsight(strategy={self._strategy!r}, k={self._k:g}, achieved={self._achieved!r}, "
            f"desired={self._desired!r}, {'without' if self._terminated_fn is None else 'with'} terminated_fn)"
        )


def _call(name: str, function: GoalFunction, achieved: Array, goals: Array, info: Any) -> Array:
    values = np.asarray(function(achieved, goals, info))
    if values.shape not in ((len(goals),), (len(goals), 1)) or values.dtype.kind not in "biuf":
        raise InvalidValueError(
            f"{name} was given goals of shape {goals.shape} and must return one number for each, not {values.dtype} "
            f"of shape {values.shape}. Make it work on whole batches, for instance with axis=-1."
        )
    return values.reshape(-1)


@kernel
def _steps_of(
    goal_rows: Ints, state: Ints, t: Ints, end: Ints, last: Ints, terminated: Ints, horizon: int
) -> tuple[NDArray[np.bool_], Ints, Ints]:
    """Which rows are relabelled, where their steps start, and each step's row, place, landing state and goal.

    A step that lands in a state never seen cannot be judged, so a relabelled row is truncated before it.
    """
    chosen, firsts = (goal_rows >= 0) & (t < last), np.zeros(len(t) + 1, np.int64)
    for i in range(len(t)):
        if chosen[i] & (last[i] < end[i]):
            end[i], terminated[i] = last[i], 0
        firsts[i + 1] = firsts[i] + chosen[i] * min(horizon, end[i] - t[i])
    out = np.empty((4, firsts[-1]), np.int64)
    for i in range(len(t)):
        for at in range(firsts[i], firsts[i + 1]):
            j = at - firsts[i]
            out[0, at], out[1, at], out[2, at], out[3, at] = i, j, state[i] + t[i] + j + 1, goal_rows[i]
    return chosen, firsts, out


@kernel
def _end_at_first(done: NDArray[np.bool_], owners: Ints, offsets: Ints, t: Ints, end: Ints, terminated: Ints) -> None:
    for at in range(len(done) - 1, -1, -1):
        if done[at]:
            end[owners[at]], terminated[owners[at]] = t[owners[at]] + offsets[at] + 1, 1


@kernel
def _overwrite(desired: Array, rows: Ints, firsts: Ints, goals: Array) -> None:
    for i in range(rows.shape[1]):
        for group in range(len(rows) if firsts[i + 1] > firsts[i] else 0):
            for j in range(rows.shape[2]):
                for word in range(goals.shape[1] if rows[group, i, j] >= 0 else 0):
                    desired[group, i, j, word] = goals[np.uint64(firsts[i]), word]


@kernel
def _place(terms: NDArray[np.float64], firsts: Ints, start: int, rewards: NDArray[np.float64]) -> None:
    for i in range(len(terms)):
        first = firsts[start + i]
        for j in range(min(firsts[start + i + 1] - first, terms.shape[1])):  # terminations may have shortened every row
            terms[i, j] = rewards[first - firsts[start] + j]
