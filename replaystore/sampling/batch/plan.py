"""`Items`, the interface of a kind of item: how many a span has, and which rows each needs. It does no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, NamedTuple

from replaystore._arrays import Array, Floats, Ints
from replaystore._attributes import FixedAttributeError
from replaystore.sampling.batch.index import ItemLocations
from replaystore.storage.columns.base import Runs
from replaystore.views.spans import Spans


class Plan(NamedTuple):
    states: Ints  # [groups, batch, ...]: the rows of state fields. A second group is for next_observations.
    steps: Ints  # [1, batch, ...]: the rows of step fields
    terms: Ints  # [batch, ..., n]: the step rows that each reward sums, with -1 for those that do not count
    weights: Floats  # [n]: what each term is multiplied by
    flags: dict[str, Array]  # the keys of the batch that need no reading
    own_rows: Mapping[str, Ints] = {}  # [1, batch, ...], for the fields that read other rows than the above
    lengths: Ints | None = None  # if `locs` are parts of sequences: the rows in each. `flags` then has each row's ids.


class RunPlan(NamedTuple):
    """A `Plan` that does not list each row. A reward is that of one step."""

    states: Runs
    steps: Runs
    rewards: Runs
    flags: dict[str, Array]
    lengths: Ints | None = None


class OpenRule(NamedTuple):
    """An open episode has its first item at `needed` steps, plus `if_resumed`, and one more every `stride` steps.

    These must be its first items, with the same values, however the episode ends.
    """

    needed: int
    stride: int = 1
    if_resumed: int = 0


class TransitionShape(NamedTuple):
    n_step: int
    gamma: float
    history: int


class Items(ABC):
    """A plan stays inside its span, unless the items have an `overhang`.

    Hindsight works only if an item's rewards are those of steps t, t+1 and so on. Otherwise `conflicts` must refuse it.
    """

    noun: ClassVar[str]  # what messages call an item
    horizon: int  # the most steps that an item reaches ahead
    lookback: int = 0  # the most steps that an item reaches back
    overhang: int = 0  # how many of the next items' starts an item covers, in its own span or in later ones
    has_next: ClassVar[bool] = False  # whether batches have next_observations
    summed: Collection[str] = ()  # the fields other than rewards that are summed over an item's steps
    time: str | None = None  # the field of seconds from which batches get "dt"
    open_rule = OpenRule(needed=1 << 61)  # by default, an episode has items only once it has ended

    @abstractmethod
    def counts(self, spans: Spans) -> Ints:
        """How many items each span has. It is never negative, and depends only on the span's `steps` and flags.

        For a single span, those may be scalars. `spans.lacks_last` marks a last state that was never observed.
        """

    @abstractmethod
    def set_times(self, locs: ItemLocations) -> None:
        """In place, turn each item's number within its span into its time `t`, and set the `end` that it may reach."""

    @abstractmethod
    def plan(self, locs: ItemLocations) -> Plan:
        """With an `overhang`, `locs` has an entry for each span that an item reaches into, without `set_times`."""

    def plan_runs(self, locs: ItemLocations) -> RunPlan | None:
        """The same rows as `plan`, if the items can give them as runs, which are quicker to plan and to read.

        Items with `has_next`, `summed` fields or a `time` must give None.
        """
        return None

    @abstractmethod
    def short_episode_advice(self) -> str:
        """How long an episode must be to give an item, and which argument to change. For errors and warnings."""

    @abstractmethod
    def __repr__(self) -> str:
        """The arguments as text. It is written into saved states and compared on loading, so it must stay stable."""

    def why_no_items(self, spans: Spans) -> str:
        problem = f"No episode is long enough for a {self.noun}: the longest has {spans.steps.max()} steps."
        return f"{problem} {self.short_episode_advice()}"

    def transition_shape(self) -> TransitionShape | None:
        """Set if the items are plain transitions, for which `fused.py` has a faster way than `plan`."""
        return None

    def settings(self) -> dict[str, Any]:
        """The arguments that can be changed later. None of them may affect `counts` or `set_times`."""
        return {}

    def with_settings(self, settings: Mapping[str, Any]) -> "Items":
        """A copy in which these settings are checked and changed."""
        if settings:
            raise FixedAttributeError(f"Only Transitions have {' and '.join(settings)}, and this is not one.")
        return self

    def select_positions(self, name: str, rows: Array) -> Array:
        """The part of `rows`, of shape [groups, batch, ...], that the user asked for from this field."""
        return rows

    def valid_rows(self, path: str, is_state: bool, rows: Ints, plan: Plan, locs: ItemLocations) -> Array:
        """Which of a field's `rows`, [batch, ...], are not padding. The last axes may be left out. Row -1 never is."""
        return rows >= 0

    def position_of_t(self, path: str) -> int | None:
        """Which of the rows that an item has of this field is the one at t, if any."""
        return None


RewardTransform = Callable[[Array], Array]
