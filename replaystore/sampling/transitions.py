"""n-step transitions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore._attributes import setting
from replaystore._jit import kernel
from replaystore._nesting import expand
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.index import ItemLocations
from replaystore.sampling.batch.plan import Items, Plan, RewardTransform
from replaystore.sampling.sampler import Normalize, Sampler, fields_of, paths_named
from replaystore.schema import Field
from replaystore.views.spans import Spans


class Transitions(Sampler):
    """One item for each step t. With m = min(n_step, T - t), a batch of B of them holds:

        observations, other state fields   state t                            [B, ...] or [B, history, ...]
        next_observations                  state t + m                        likewise
        actions, other step fields         step t                             [B, ...]
        rewards, other `summed` fields     sum of gamma^i r[t + i] for i < m  [B] float32
        discounts                          gamma^m, or 0 after termination    [B] float32
        terminations, truncations          of state t + m                     [B] bool
        index, episode_id, t               which item it is                   [B] int64

    so that the learning target is always `rewards + discounts * V(next_observations)`.

    Args:
        history: stacks states t - history + 1 to t, with zeros before the episode's start. The first steps of a
            resumed episode have no true history, and are no items.
        fields: the fields or groups to read; all by default.
        normalize: True for floating-point observations, or a list of fields, by the store's train statistics; or a
            `Stats` or a `Normalizer`.
        reward_transform: a function of an array of single steps' rewards, applied before they are summed.
        hindsight: see `Hindsight`. It adds `relabeled`.
        goals: see `Goals`.
        seed: the same seed gives the same batches of the same episodes, anywhere.
    """

    def __init__(
        self,
        data: Dataset,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        history: int = 1,
        summed: Iterable[str] = ("rewards",),
        fields: Iterable[str] | None = None,
        normalize: Normalize = False,
        reward_transform: RewardTransform | None = None,
        hindsight: Hindsight | None = None,
        goals: Mapping[str, Goals] | None = None,
        seed: int | None = None,
    ) -> None:
        known = fields_of(data)
        if isinstance(fields, Mapping):
            raise InvalidValueError("Positions in fields= are for Windows. Give Transitions a list of names.")
        sums = [path for path in expand(summed, {"rewards": None, **known}) if path != "rewards"]
        if states := [path for path in sums if known[path].kind == "state"]:
            raise InvalidValueError(f"Only step fields can be summed, and {states[0]!r} is a state field.")
        items = TransitionItems(
            check.integer("n_step", n_step),
            check.real("gamma", gamma, 0, 1),
            check.integer("history", history, 1, 1 << 20) - 1,
            sums,
        )
        super().__init__(data, items, paths_named(fields, known), normalize, reward_transform, hindsight, goals, seed)

    @setting
    def gamma(self) -> float:
        """Setting it takes effect with the next batch, also in a running iterator."""
        return float(self._setting("gamma"))

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self._set({"gamma": gamma})

    @setting
    def n_step(self) -> int:
        """Setting it takes effect with the next batch, also in a running iterator."""
        return int(self._setting("n_step"))

    @n_step.setter
    def n_step(self, n_step: int) -> None:
        self._set({"n_step": n_step})


@dataclass
class TransitionItems(Items):
    horizon: int
    gamma: float
    behind: int = 0
    summed: Iterable[str] = ()

    def counts(self, spans: Spans) -> Ints:
        usable = spans.steps - (spans.lacks_last & ~spans.terminated)
        return np.maximum(usable - self.behind * spans.resumed, 0)

    def start(self, places: ItemLocations) -> None:
        _start(places.t, places.end, places.last, places.terminated, places.resumed, self.behind)

    def plan(self, places: ItemLocations) -> Plan:
        terms = self.horizon if self.horizon <= 16 else min(self.horizon, int((places.end - places.t).max()))
        states, steps, weights, discounts, flags = _plan(
            places.state, places.step, places.t, places.end, places.terminated, terms, self.behind + 1, self.gamma
        )
        return Plan(
            states if self.behind else states[..., 0],
            steps[None, :, 0],
            steps,
            weights,
            {"discounts": discounts, "terminations": flags[0], "truncations": flags[1]},
        )

    def settings(self) -> dict[str, Any]:
        return {"n_step": self.horizon, "gamma": self.gamma}

    def with_settings(self, settings: Mapping[str, Any]) -> Items:
        new = self.settings() | dict(settings)
        return replace(
            self, horizon=check.integer("n_step", new["n_step"]), gamma=check.real("gamma", new["gamma"], 0, 1)
        )

    def is_summed(self, field: Field) -> bool:
        return field.name == "rewards" or field.name in self.summed

    def why_none(self, longest: int) -> str:
        return (
            f"No episode gives a transition: the longest has {longest} steps, less {self.behind} of history if it is "
            "resumed, and less one if it is truncated without its last observation."
        )

    def how_to_use_more(self) -> str:
        return (
            f"An episode needs more than {self.behind} steps of history if it is resumed, and one more step if it is "
            "truncated without its last observation." + " Lower history=." * bool(self.behind)
        )

    def __repr__(self) -> str:
        summed = f", summed={self.summed}" if self.summed else ""
        return f"n_step={self.horizon}, gamma={self.gamma}, history={self.behind + 1}{summed}"


@kernel
def _start(t: Ints, end: Ints, last: Ints, terminated: Ints, resumed: Ints, behind: int) -> None:
    for i in range(len(t)):
        t[i] += behind * resumed[i]
        end[i] = end[i] if terminated[i] else last[i]  # a copied last state is harmless only under a discount of 0


@kernel
def _plan(
    state: Ints, step: Ints, t: Ints, end: Ints, terminated: Ints, n: int, history: int, gamma: float
) -> tuple[Ints, Ints, NDArray[np.float64], NDArray[np.float32], NDArray[np.bool_]]:
    count = len(t)
    states, steps = np.empty((2, count, history), np.int64), np.empty((count, n), np.int64)
    discounts, flags, powers = np.empty(count, np.float32), np.empty((2, count), np.bool_), np.ones(n + 1)
    for j in range(n):
        powers[j + 1] = powers[j] * gamma
    for i in range(count):
        m = min(n, end[i] - t[i])
        over = t[i] + m == end[i]
        flags[0, i], flags[1, i] = over & (terminated[i] == 1), over & (terminated[i] == 0)
        discounts[i] = 0.0 if flags[0, i] else powers[m]
        for j in range(n):
            steps[i, j] = step[i] + t[i] + j if j < m else -1
        for j in range(history):
            time = t[i] - history + 1 + j
            states[0, i, j] = state[i] + time if time >= 0 else -1
            states[1, i, j] = state[i] + time + m if time + m >= 0 else -1
    return states, steps, powers, discounts, flags
