"""`Sequences`: the sampler of runs of states that go on from one episode into the next, as in Dreamer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _arguments as check
from replaystore._arrays import Array, Ints
from replaystore._jit import kernel
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.recording.live import LiveEpisodes
from replaystore.sampling.arguments import Normalize, Resize, check_data, listed, resolve_paths
from replaystore.sampling.batch.deriving import Derive
from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.index import ItemLocations
from replaystore.sampling.batch.metadata import Metadata
from replaystore.sampling.batch.plan import Items, OpenRule, Plan, RewardTransform, RunPlan
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.sampler import Sampler
from replaystore.schema import SEQUENCE_KEYS, Field
from replaystore.storage.columns.base import Runs
from replaystore.views.spans import Spans

_LABELS = (*SEQUENCE_KEYS, "valid_states", "episode_id", "t")


class Sequences(Sampler):
    """Runs of `steps` rows through the episodes, laid end to end. Every start that fits is an item.

    A row is a state, so an episode of T steps has T + 1. A batch of B sequences holds:

        observations, other state fields   state t                                      [B, steps, ...]
        actions, other step fields         step t, taken from it; zeros on a last row   [B, steps, ...]
        rewards                            of step t - 1, which led to it; 0 if first   [B, steps] float32
        is_first, is_last, is_terminal     of an episode, or of a piece of one          [B, steps] bool
        valid_states                       false for a state that was never observed    [B, steps] bool
        episode_id, t, metadata            of each row                                  [B, steps]
        index                              which item it is                             [B] int64

    An episode without its last observation ends a row earlier, unless it terminated. Its last row then repeats the
    state before, so that the last reward and `is_terminal` are not lost.

    Args:
        data: a dataset, or `recorder.live()`. Finished episodes then lie in the order in which they ended, and an open
            episode has the sequences that lie within its steps so far.
        hindsight, goals: refused, since a sequence has no single episode.

    The other arguments are as in `Transitions`.
    """

    def __init__(
        self,
        data: Dataset | LiveEpisodes,
        *,
        steps: int,
        fields: Iterable[str] | None = None,
        normalize: Normalize = False,
        reward_transform: RewardTransform | None = None,
        hindsight: Hindsight | None = None,
        goals: Mapping[str, Goals] | None = None,
        resize: Resize = None,
        metadata: Metadata = None,
        derive: Derive = None,
        seed: int | None = None,
    ) -> None:
        check_data(data)
        if isinstance(fields, Mapping):
            raise InvalidValueError("Positions in fields= are for Windows. Give Sequences a list of names.")
        if hindsight is not None or goals:
            raise refusal("Sequences", "goals" if goals else "hindsight")
        items = SequenceItems(check.integer("steps", steps, 1, 1 << 30))
        select = partial(_select, listed(fields))
        super().__init__(data, items, select, normalize, reward_transform, None, None, seed, resize, metadata, derive)


def _select(fields: Any, known: Mapping[str, Field]) -> tuple[list[str], Callable[[Any], Items]]:
    paths = resolve_paths(fields, known)
    if taken := [path for path in paths if path.partition("/")[0] in SEQUENCE_KEYS]:
        raise InvalidValueError(
            f"The field {taken[0]!r} has the name of a flag that Sequences adds. Name the other fields in fields=."
        )
    return paths, lambda items: items


@dataclass
class SequenceItems(Items):
    noun = "sequence"
    lookback = 1  # for the reward
    steps: int

    def __post_init__(self) -> None:
        self.horizon = self.steps
        self.overhang = self.steps - 1
        self.open_rule = OpenRule(self.steps)

    def counts(self, spans: Spans) -> Ints:
        return spans.steps + (spans.terminated | ~spans.lacks_last)

    def set_times(self, locs: ItemLocations) -> None:
        """An item's number within its span is the time of its first row."""

    def plan(self, locs: ItemLocations) -> Plan:
        states, steps, rewards, flags, lengths = self.plan_runs(locs)
        return Plan(states.rows, steps.rows, rewards.rows[0, ..., None], np.ones(1), flags, lengths=lengths)

    def plan_runs(self, locs: ItemLocations) -> RunPlan:
        lengths, runs, marks, ids = _plan(
            locs.step, locs.t, locs.end, locs.last, locs.terminated, locs.episode_id, locs.first_t, self.steps
        )
        flags: dict[str, Array] = dict(zip(_LABELS, (*marks, *ids), strict=True))
        shape = ids.shape[1], self.steps
        states = Runs(locs.state + locs.t, lengths, shape)
        return RunPlan(states, Runs(runs[0], runs[1], shape), Runs(runs[2], runs[3], shape), flags, lengths)

    def valid_rows(self, path: str, is_state: bool, rows: Ints, plan: Plan, locs: ItemLocations) -> Array:
        return plan.flags["valid_states"] if is_state else rows >= 0

    def why_no_items(self, spans: Spans) -> str:
        rows = self.counts(spans).sum()
        return f"All episodes together have {rows} rows, which is too few for a sequence of {self.steps}. Lower steps=."

    def short_episode_advice(self) -> str:
        return "Lower steps=."

    def __repr__(self) -> str:
        return f"steps={self.steps}"


@kernel
def _plan(
    step: Ints, t: Ints, end: Ints, last: Ints, terminated: Ints, episode_id: Ints, first_t: Ints, steps: int
) -> tuple[Ints, Ints, NDArray[np.bool_], Ints]:
    """A part goes on to the end of its span, or of its sequence.

    Returns the rows in each part; the starts and counts of two runs of steps for each, and then those of rewards; and
    the flags and the ids of `_LABELS`.
    """
    lengths = np.empty(len(t), np.int64)
    left = steps
    for i in range(len(t)):
        lengths[i] = min((end[i] if terminated[i] else last[i]) + 1 - t[i], left)
        left = left - lengths[i] or steps
    runs = np.empty((4, 2 * len(t)), np.int64)
    step_starts, step_counts, reward_starts, reward_counts = runs[0], runs[1], runs[2], runs[3]
    marks = np.zeros((4, lengths.sum()), np.bool_)
    is_first, is_last, is_terminal, valid_states = marks[0], marks[1], marks[2], marks[3]
    valid_states[:] = True
    ids = np.empty((2, marks.shape[1]), np.int64)
    stop = 0
    for i in range(len(t)):
        start, stop = stop, stop + lengths[i]
        final = end[i] if terminated[i] else last[i]
        opens, closes = t[i] == 0, t[i] + lengths[i] - 1 == final
        step_starts[2 * i], step_counts[2 * i] = step[i] + t[i], lengths[i] - closes
        step_starts[2 * i + 1], step_counts[2 * i + 1] = -1, closes
        reward_starts[2 * i], reward_counts[2 * i] = -1, opens
        reward_starts[2 * i + 1], reward_counts[2 * i + 1] = step[i] + t[i] - 1 + opens, lengths[i] - opens
        is_first[start] = opens
        if closes:
            is_last[stop - 1] = True
            is_terminal[stop - 1] = terminated[i] == 1
            valid_states[stop - 1] = final == last[i]
        own_id, own_t = episode_id[i], first_t[i] + t[i]
        episode_ids, times = ids[0, start:stop], ids[1, start:stop]  # loops over these 1-D views vectorise
        for j in range(len(times)):
            episode_ids[j] = own_id
            times[j] = own_t + j
    return lengths, runs, marks.reshape(4, -1, steps), ids.reshape(2, -1, steps)
