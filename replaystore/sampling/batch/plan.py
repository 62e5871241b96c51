"""What a kind of item has to say: how many a span has, and which rows make one. It never touches the disk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array, Ints
from replaystore._attributes import FixedAttributeError
from replaystore.sampling.batch.index import ItemLocations
from replaystore.schema import Field
from replaystore.views.spans import Spans


class Plan(NamedTuple):
    states: Ints  # [groups, batch, ...]: the rows of state fields. A second group is for next_observations.
    steps: Ints  # [1, batch, ...]: the rows of step fields
    terms: Ints  # [batch, ..., n]: the step rows that each reward sums, with -1 for those that do not count
    weights: NDArray[np.float64]  # [n]: what each term is multiplied by
    flags: dict[str, Array]  # the keys of the batch that need no reading


class Items(ABC):
    horizon: int  # the most steps that an item reaches ahead
    behind: int = 0  # and back

    @abstractmethod
    def counts(self, spans: Spans) -> Ints:
        """How many items each span has."""

    @abstractmethod
    def start(self, places: ItemLocations) -> None:
        """Turn each item's number within its span into its time `t`, and settle the `end` that it may reach."""

    @abstractmethod
    def plan(self, places: ItemLocations) -> Plan: ...

    @abstractmethod
    def why_none(self, longest: int) -> str:
        """Why spans of up to `longest` steps gave no item."""

    @abstractmethod
    def how_to_use_more(self) -> str:
        """Advice for when most steps lie in spans that gave no item."""

    def settings(self) -> dict[str, Any]:
        """The arguments that can be changed later. None of them may affect `counts` or `start`."""
        return {}

    def with_settings(self, settings: Mapping[str, Any]) -> "Items":
        """A copy in which these settings are checked and changed."""
        if settings:
            raise FixedAttributeError(f"Only Transitions have {' and '.join(settings)}, and this is not one.")
        return self

    def is_summed(self, field: Field) -> bool:
        return field.name == "rewards"

    def narrow(self, name: str, rows: Array, axis: int) -> Array:
        """The part of `rows` that is wanted for this field. `axis` is the one after the batch's."""
        return rows


RewardTransform = Callable[[Array], Array]
