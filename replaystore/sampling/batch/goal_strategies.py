"""Choosing a goal among the recorded states, for hindsight and for `Goals`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore.errors import InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.batch.index import ItemIndex, ItemLocations


class Strategy:
    """One way to choose, or a mixture of several by weight."""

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
        self._cumulative, self.discount = totals / totals[-1], discount

    def choose(
        self, name: int, keys: Ints, places: ItemLocations, states: ItemIndex | None, chance: float = 1.0
    ) -> Ints:
        """The state row of each goal, or -1 for a row that gets none. `states` is needed for "random" only."""
        count = len(states) if states is not None else 0
        times = rng.goal_states(name, keys, places.t, places.last, chance, self._cumulative, self.discount, count)
        rows = np.where(times < 0, -1, places.state + times)
        if states is not None and len(anywhere := np.flatnonzero(times < rng.NO_GOAL)):
            found = states.locate(-2 - times[anywhere])
            rows[anywhere] = found.state + found.t
        return rows

    def __repr__(self) -> str:
        return repr(self.weights if len(self.weights) > 1 else next(iter(self.weights)))
