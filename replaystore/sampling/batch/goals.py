"""Choosing goals among the recorded states, for hindsight and for goal-conditioned offline RL (Park et al. 2024)."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore._attributes import Guarded
from replaystore._nesting import expand
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.batch.index import ItemLocations, Locator
from replaystore.schema import RESERVED, Field, is_text


class Strategy:
    """A rule for choosing goals, or a weighted mixture of rules. `Goals` describes the rules."""

    def __init__(self, given: Any, allowed: Collection[str], discount: float = 0.0) -> None:
        weights = given if isinstance(given, Mapping) else {check.one_of("strategy", given, allowed): 1.0}
        weights = {
            check.one_of("strategy", name, allowed): check.real(f"The weight of {name!r}", weight, 0, 1e300)
            for name, weight in weights.items()
        }
        if not sum(weights.values()):
            raise InvalidValueError(f"A dict of strategies needs a weight above zero, not {given!r}.")
        self.weights = {name: weights[name] for name in rng.STRATEGIES if weights.get(name)}
        totals = np.cumsum([weights.get(name, 0.0) for name in rng.STRATEGIES])
        self._cumulative = totals / totals[-1]
        self.discount = discount

    def choose(
        self, stream_id: int, keys: Ints, locs: ItemLocations, state_index: Locator | None, chance: float = 1.0
    ) -> Ints:
        """The state row of each goal, or -1 for a row that gets none. Only "random" needs `state_index`."""
        count = 0 if state_index is None else state_index.size
        rows = rng.goal_rows(
            stream_id, keys, locs.state, locs.t, locs.last, chance, self._cumulative, self.discount, count
        )
        if state_index is not None and len(random_rows := np.flatnonzero(rows < rng.NO_GOAL)):
            found = ItemLocations(*state_index.find(-2 - rows[random_rows]))
            rows[random_rows] = found.state + found.t
        return rows

    def __repr__(self) -> str:
        return repr(self.weights if len(self.weights) > 1 else next(iter(self.weights)))


class Goals(Guarded):
    """How to draw one goal for each row. `goals={name: Goals(...)}` adds two keys to a sampler's batches.

    `batch[name]` is the state `field` at the goal, normalised like that field. `batch[name + "_offset"]` is the number
    of steps from t to it, or -1 if it is not at or ahead of t in this episode. For a row at t in an episode of T steps:

    - "current": state t.
    - "future": uniform on t+1..T.
    - "geometric": min(t + d, T), where P(d) = (1 - discount) discount^(d-1) for d >= 1.
    - "final": state T.
    - "episode": uniform on 1..T.
    - "random": uniform over all states of the dataset.

    A dict of these with weights mixes them.
    """

    def __init__(
        self, strategy: str | Mapping[str, float], *, field: str = "observations", discount: float = 0.99
    ) -> None:
        if check.real("discount", discount, 0, 1) == 1:
            raise InvalidValueError('discount must be below 1. For the last state, use the strategy "final".')
        if not isinstance(field, str):
            raise InvalidTypeError(f"field must be the name of a field or a group, not {field!r}.")
        self._strategy, self._field = Strategy(strategy, rng.STRATEGIES, float(discount)), field

    def _paths(self, name: str, fields: Mapping[str, Field], named: Collection[str]) -> dict[str, str]:
        """The stored field behind each batch key that this goal adds. Of a group's text, only what is `named`."""
        paths = [p for p in expand(self._field, fields) if not is_text(fields[p]) or p == self._field or p in named]
        if not paths:
            raise InvalidValueError(f"{self._field!r} holds only text. Name a text field itself, in field= or fields=.")
        if any(fields[path].kind != "state" for path in paths):
            raise InvalidValueError(f"Goals are states, but {self._field!r} has a row per step. Name a state field.")
        return {name + path[len(self._field) :]: path for path in paths}

    def __repr__(self) -> str:
        return f"Goals({self._strategy!r}, field={self._field!r}, discount={self._strategy.discount})"


def checked_goals(goals: Any, fields: Mapping[str, Field]) -> dict[str, Goals]:
    if goals is None:
        return {}
    if not isinstance(goals, Mapping) or not all(isinstance(goal, Goals) for goal in goals.values()):
        raise InvalidTypeError(f'goals must be a dict such as {{"goals": rs.Goals("future")}}, not {goals!r}.')
    taken = {*RESERVED, *(path.partition("/")[0] for path in fields)}
    for name in goals:
        if not isinstance(name, str) or not name or "/" in name or not taken.isdisjoint([name, name + "_offset"]):
            raise InvalidValueError(f"A goal needs a plain name that no other key of the batch has, not {name!r}.")
        taken |= {name, name + "_offset"}
    return dict(goals)


def offsets(rows: Ints, locs: ItemLocations) -> Ints:
    """The steps from each item to its goal, which is at a state row in `rows`. It is -1 if the goal is not ahead."""
    times = rows - locs.state
    is_ahead = (times >= np.clip(locs.t, 0, locs.last)) & (times <= locs.last)
    return np.where(is_ahead, np.maximum(times - locs.t, 0), -1)
