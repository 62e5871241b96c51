"""`Transitions`: the sampler of n-step transitions, then how its items are counted and planned."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _arguments as check
from replaystore._arrays import Array, Floats, Ints
from replaystore._jit import kernel
from replaystore._nesting import expand
from replaystore.dataset import Dataset
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.recording.live import LiveEpisodes
from replaystore.sampling.arguments import Normalize, Resize, check_data, listed, resolve_paths
from replaystore.sampling.base import TransitionSettings
from replaystore.sampling.batch import durations
from replaystore.sampling.batch.deriving import Derive
from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.index import ItemLocations
from replaystore.sampling.batch.metadata import Metadata
from replaystore.sampling.batch.plan import Items, OpenRule, Plan, RewardTransform, TransitionShape
from replaystore.sampling.sampler import Sampler
from replaystore.schema import Field, is_text
from replaystore.storage.format.records import NO_LAST_OBSERVATION, TERMINATED
from replaystore.times import TIME_FIELD_ATTRIBUTE
from replaystore.views.spans import Spans


class Transitions(Sampler, TransitionSettings):
    """One item for each step t. With m = min(n_step, T - t), a batch of B of them holds:

        observations, other state fields   state t                            [B, ...] or [B, history, ...]
        next_observations                  state t + m                        likewise
        actions, other step fields         step t                             [B, ...]
        rewards, other `summed` fields     sum of gamma^i r[t + i] for i < m  [B] float32
        discounts                          gamma^m, or 0 after termination    [B] float32
        terminations, truncations          of state t + m                     [B] bool
        dt                                 time[t + m] - time[t], see `time`  [B] float32
        index, episode_id, t               which item it is                   [B] int64

    so that the learning target is always `rewards + discounts * V(next_observations)`.

    Args:
        data: a dataset, or `recorder.live()`. An open episode has the items that `n_step` steps have followed.
        history: stacks states t - history + 1 to t, with zeros before the episode's start. The first steps of a
            resumed episode have no true history, so they are skipped.
        fields: the fields or groups to read; all by default. Text is read only if its own field is named.
        normalize: True for floating-point observations, or a list of fields, by the store's train statistics; or a
            `Stats` or a `Normalizer`.
        reward_transform: a function of an array of single steps' rewards, applied before they are summed.
        hindsight: see `Hindsight`. It adds `relabeled`.
        goals: see `Goals`.
        resize: a (height, width) for all pictures, or a dict of those by field or group.
        metadata: keys of the episodes' metadata, for `batch["metadata"][key]`. An episode that lacks one is refused,
            unless this is a dict from each key to the value for such episodes.
        derive: a function, or a list of them, from a batch that is not yet normalised to a dict of the keys to add or
            replace, such as `rs.deltas("observations")`. `stats()` and `normalize` cover those keys. In `batches`,
            `epoch` and loaders, it and the reward functions may run in several threads at once.
        time: the field of seconds from which batches get `dt`. By default it is the one that `convert(time=)` made,
            which `attrs["time_field"]` names, if `fields` has it or "dt". Otherwise batches have no `dt`.
        seed: the same seed gives the same batches of the same episodes, anywhere.
    """

    def __init__(
        self,
        data: Dataset | LiveEpisodes,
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
        resize: Resize = None,
        metadata: Metadata = None,
        derive: Derive = None,
        time: str | None = None,
        seed: int | None = None,
    ) -> None:
        check_data(data)
        if isinstance(fields, Mapping):
            raise InvalidValueError("Positions in fields= are for Windows. Give Transitions a list of names.")
        items = TransitionItems(n_step, gamma, check.integer("history", history, 1, 1 << 20) - 1)
        if not isinstance(time, str | None):
            raise InvalidTypeError(f"time must be the name of a field of seconds, not {time!r:.80}.")
        marked = (data if isinstance(data, Dataset) else data.dataset()).attrs.get(TIME_FIELD_ATTRIBUTE)
        select = partial(_select, listed(fields), listed(summed), time, marked)
        super().__init__(
            data, items, select, normalize, reward_transform, hindsight, goals, seed, resize, metadata, derive
        )


def _select(
    fields: Any, summed: Any, time: str | None, marked: Any, known: Mapping[str, Field]
) -> tuple[list[str], Callable[[Any], Items]]:
    sums = [path for path in expand(summed, {"rewards": None, **known}) if path != "rewards"]
    if states := [path for path in sums if known[path].kind == "state"]:
        raise InvalidValueError(f"Only step fields can be summed, and {states[0]!r} is a state field.")
    if texts := [path for path in sums if is_text(known[path])]:
        raise InvalidValueError(f"{texts[0]!r} is text, which cannot be summed. Leave it out of summed=.")
    marked = marked if isinstance(marked, str) and marked in known else None
    names = [fields] if isinstance(fields, str) else fields
    if (time or marked) and isinstance(names, Iterable) and durations.KEY in names and not durations.is_taken([*known]):
        fields = [name for name in names if name != durations.KEY]
        time = time or marked
    paths = resolve_paths(fields, known)
    if time is None and marked in paths and not durations.is_taken(paths):
        time = marked
    if time is not None:
        durations.check_field(time, known)
        if durations.is_taken(paths):
            raise InvalidValueError("time= adds 'dt' to batches, which is a field too. Leave that out with fields=.")
    return paths, partial(replace, summed=sums, time=time)


@dataclass
class TransitionItems(Items):
    noun = "transition"
    has_next = True
    horizon: int
    gamma: float
    lookback: int = 0
    summed: Collection[str] = ()
    time: str | None = None

    def __post_init__(self) -> None:
        self.horizon = check.integer("n_step", self.horizon)
        self.gamma = check.real("gamma", self.gamma, 0, 1)
        self.open_rule = OpenRule(self.horizon, if_resumed=self.lookback)

    def counts(self, spans: Spans) -> Ints:
        usable: Ints = spans.steps - (spans.flags & (NO_LAST_OBSERVATION | TERMINATED) == NO_LAST_OBSERVATION)
        return np.maximum(usable - self.lookback * spans.resumed, 0) if self.lookback else usable

    def set_times(self, locs: ItemLocations) -> None:
        _set_times(locs.t, locs.end, locs.last, locs.terminated, locs.resumed, self.lookback)

    def plan(self, locs: ItemLocations) -> Plan:
        # A large n_step is cut to the longest rest of an episode in the batch, which bounds the memory.
        terms = self.horizon if self.horizon <= 16 else min(self.horizon, int((locs.end - locs.t).max()))
        states, steps, weights, discounts, terminations, truncations = _plan(
            locs.state, locs.step, locs.t, locs.end, locs.terminated, terms, self.lookback + 1, self.gamma
        )
        flags = {"discounts": discounts, "terminations": terminations, "truncations": truncations}
        return Plan(states if self.lookback else states[..., 0], steps[None, :, 0], steps, weights, flags)

    def transition_shape(self) -> TransitionShape:
        return TransitionShape(self.horizon, self.gamma, self.lookback + 1)

    def valid_rows(self, path: str, is_state: bool, rows: Ints, plan: Plan, locs: ItemLocations) -> Array:
        return np.asarray((locs.state + locs.last >= rows.T).T if is_state else rows >= 0)

    def position_of_t(self, path: str) -> int | None:
        return -1

    def settings(self) -> dict[str, Any]:
        return {"n_step": self.horizon, "gamma": self.gamma}

    def with_settings(self, settings: Mapping[str, Any]) -> Items:
        new = self.settings() | dict(settings)
        return replace(self, horizon=new["n_step"], gamma=new["gamma"])

    def short_episode_advice(self) -> str:
        return (
            f"An episode needs more than {self.lookback} steps of history if it is resumed, and one more step if it is "
            "truncated without its last observation." + " Lower history=." * bool(self.lookback)
        )

    def __repr__(self) -> str:
        summed = f", summed={self.summed}" if self.summed else ""
        time = f", time={self.time!r}" if self.time else ""
        return f"n_step={self.horizon}, gamma={self.gamma}, history={self.lookback + 1}{summed}{time}"


@kernel
def _set_times(t: Ints, end: Ints, last: Ints, terminated: Ints, resumed: Ints, lookback: int) -> None:
    for i in range(len(t)):
        t[i] += lookback * resumed[i]
        end[i] = end[i] if terminated[i] else last[i]  # a missing last observation is harmless only at discount 0


@kernel
def _plan(
    state: Ints, step: Ints, t: Ints, end: Ints, terminated: Ints, n: int, history: int, gamma: float
) -> tuple[Ints, Ints, Floats, NDArray[np.float32], NDArray[np.bool_], NDArray[np.bool_]]:
    count = len(t)
    states = np.empty((2, count, history), np.int64)  # the rows of observations, and of next_observations
    steps = np.empty((count, n), np.int64)
    discounts = np.empty(count, np.float32)
    terminations, truncations = np.empty(count, np.bool_), np.empty(count, np.bool_)
    powers = np.ones(n + 1)
    for j in range(n):
        powers[j + 1] = powers[j] * gamma
    for i in range(count):
        m = min(n, end[i] - t[i])
        at_end = t[i] + m == end[i]
        terminations[i], truncations[i] = at_end & (terminated[i] == 1), at_end & (terminated[i] == 0)
        discounts[i] = 0.0 if terminations[i] else powers[m]
        for j in range(n):
            steps[i, j] = step[i] + t[i] + j if j < m else -1
        for j in range(history):
            time = t[i] - history + 1 + j
            states[0, i, j] = state[i] + time if time >= 0 else -1
            states[1, i, j] = state[i] + time + m if time + m >= 0 else -1
    return states, steps, powers, discounts, terminations, truncations
