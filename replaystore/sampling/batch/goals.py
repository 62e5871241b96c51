"""Goals that are whole observations, as in goal-conditioned offline RL (Park et al. 2024)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore._attributes import Guarded
from replaystore._nesting import expand
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.sampling import rng
from replaystore.sampling.batch.goal_strategies import Strategy
from replaystore.sampling.batch.index import ItemLocations
from replaystore.schema import RESERVED, Field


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

    def _paths(self, name: str, fields: Mapping[str, Field]) -> dict[str, str]:
        """The stored path for each of the batch's."""
        paths = expand(self._field, fields)
        if any(fields[path].kind != "state" for path in paths):
            raise InvalidValueError(f"Goals are states, but {self._field!r} has a row per step. Name a state field.")
        return {name + path[len(self._field) :]: path for path in paths}

    def __repr__(self) -> str:
        return f"Goals({self._strategy!r}, field={self._field!r}, discount={self._strategy.discount})"


def checked_goals(goals: Any, fields: Mapping[str, Field]) -> dict[str, Goals]:
    if goals is None:
        return {}
    if not isinstance(goals, Mapping) or not all(isinstance(item, Goals) for item in goals.values()):
        raise InvalidTypeError(f'goals must be a dict such as {{"goals": rs.Goals("future")}}, not {goals!r}.')
    taken = {*RESERVED, *(path.partition("/")[0] for path in fields)}
    for name, item in goals.items():
        if not isinstance(name, str) or not name or "/" in name or not taken.isdisjoint([name, name + "_offset"]):
            raise InvalidValueError(f"A goal needs a plain name that no other key of the batch has, not {name!r}.")
        taken |= {name, name + "_offset"}
        item._paths(name, fields)
    return dict(goals)


def offsets(rows: Ints, places: ItemLocations) -> Ints:
    times = rows - places.state
    return np.where(
        (times >= np.clip(places.t, 0, places.last)) & (times <= places.last), np.maximum(times - places.t, 0), -1
    )
