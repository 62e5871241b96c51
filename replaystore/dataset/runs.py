"""The split that a new episode gets, and the receipt that tells its id and whether it was committed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Ints
from replaystore.storage.commit import Commit
from replaystore.storage.format.options import StoreOptions
from replaystore.views.splits import split_of

MIN_OPEN_RUNS = 4096
_MAX_UNLISTED_COMMITS = 64


@dataclass(eq=False, slots=True)
class Run:
    """Episodes that each resume the one before. They share the first one's split, or val would overlap train."""

    split: str | None = None


@dataclass(eq=False)
class Receipt:
    """Whether an episode was committed or refused. It stays correct if an interrupt keeps the writer from returning."""

    run: Run | None = None  # if the caller knows it
    refused: bool = False
    planned_id: int = -1
    count: int = 1  # of episodes with consecutive ids, if the receipt is for several
    published: list[None] = field(default_factory=list)  # `Commit.published` of the latest attempt to add it
    claim: Callable[[Commit], None] | None = None  # called under the lock, before the episode is added

    @property
    def id(self) -> int | None:
        """None unless the episode is in the store."""
        return self.planned_id if self.published else None


class NewRuns(NamedTuple):
    """Runs of one episode each: the hash of its last observation, and its split as an index into `split_names`."""

    last_observations: NDArray[np.uint64]
    splits: Ints
    split_names: Sequence[str]


class OpenRuns:
    """The newest runs that end in a truncated episode, and so can be resumed, by a hash of their last observation."""

    def __init__(self) -> None:
        self._runs: dict[int | None, Run] = {}
        self._unlisted: list[NewRuns] = []  # newer than `_runs`. Most rollouts are never resumed, so they wait here
        self._kept = MIN_OPEN_RUNS

    def make_room(self, episodes: int) -> None:
        """Remember enough runs for a commit of this many episodes to resume those of the one before, in any order."""
        self._kept = max(self._kept, 2 * episodes)

    def find(self, first_observation: int | None) -> Run:
        """The run that a resumed episode continues. Pass None for any other episode, which starts a new run."""
        if first_observation is None:
            return Run()
        self._list()
        return self._runs.get(first_observation) or Run()

    def leave_open(self, last_observation: int | None, run: Run) -> None:
        if last_observation is not None:  # otherwise the episode terminated
            self._list()
            self._add(last_observation, run)

    def leave_new_runs_open(self, new: NewRuns) -> None:
        """`leave_open` for many episodes that each started a run."""
        unlisted = [*self._unlisted, new]
        while sum(len(runs.splits) for runs in unlisted[1:]) >= self._kept:
            del unlisted[0]
            self._runs = {}
        self._unlisted = unlisted
        if len(unlisted) > _MAX_UNLISTED_COMMITS:
            self._list()

    def _list(self) -> None:
        for last_observations, splits, names in self._unlisted:
            for last_observation, split in zip(last_observations.tolist(), splits.tolist(), strict=True):
                self._add(last_observation, Run(names[split]))
        self._unlisted = []

    def _add(self, last_observation: int, run: Run) -> None:
        runs = self._runs
        runs.pop(last_observation, None)  # so that it counts as the newest
        runs[last_observation] = run
        if len(runs) > 2 * self._kept:
            self._runs = dict(list(runs.items())[-self._kept :])


def choose_split(run: Run, given: str | None, resumed: bool, episode_id: int, options: StoreOptions) -> str:
    inherited = run.split if resumed else None
    run.split = given or inherited or split_of(episode_id, options.val_fraction, options.split_seed)
    return run.split
