"""The split that a new episode gets, and the receipt that tells its id and whether it was committed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from replaystore.storage.commit import Commit
from replaystore.storage.format.options import StoreOptions
from replaystore.views.splits import split_of

MAX_OPEN_RUNS = 4096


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


class OpenRuns:
    """The newest runs that end in a truncated episode, and so can be resumed, by a hash of their last observation."""

    def __init__(self) -> None:
        self._runs: dict[int | None, Run] = {}

    def find(self, first_observation: int | None) -> Run:
        """The run that a resumed episode continues. Pass None for any other episode, which starts a new run."""
        return self._runs.get(first_observation) or Run()

    def leave_open(self, last_observation: int | None, run: Run) -> None:
        if last_observation is None:  # the episode terminated
            return
        runs = self._runs
        runs.pop(last_observation, None)  # so that it counts as the newest
        runs[last_observation] = run
        if len(runs) > 2 * MAX_OPEN_RUNS:
            self._runs = dict(list(runs.items())[-MAX_OPEN_RUNS:])

    def leave_new_runs_open(self, last_observations: list[int], splits: Iterable[str]) -> None:
        """`leave_open` for many episodes that each started a run."""
        runs = map(Run, splits)
        if len(last_observations) >= MAX_OPEN_RUNS:  # they replace all the others
            self._runs = dict(zip(last_observations, runs, strict=True))
            return
        for last_observation, run in zip(last_observations, runs, strict=True):
            self.leave_open(last_observation, run)


def choose_split(run: Run, given: str | None, resumed: bool, episode_id: int, options: StoreOptions) -> str:
    inherited = run.split if resumed else None
    run.split = given or inherited or split_of(episode_id, options.val_fraction, options.split_seed)
    return run.split
