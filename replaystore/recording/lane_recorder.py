"""`LaneRecorder`: the recorder behind `num_envs`, vector environments and `live`. It has no loop over environments."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._arguments import integer
from replaystore._arrays import Array, Ints
from replaystore._caller import warn
from replaystore._interrupts import deferred, reentry_error, refuse_reentry
from replaystore.dataset import Writer
from replaystore.errors import InvalidValueError
from replaystore.recording.group_commit import GroupCommitter
from replaystore.recording.lane_schema import LaneSchema
from replaystore.recording.lanes import FLAGS, ID, SPLIT, Lanes
from replaystore.recording.live import LiveEpisodes, LiveTable
from replaystore.recording.outbox import LEFT_OUT, NOT_STORED, add_note_once, checked_core, register_early
from replaystore.storage.columns.copying import MANY
from replaystore.storage.format.records import NO_LAST_OBSERVATION, RESUMED, TERMINATED

NO_ENVS = np.empty(0, np.int64)
_UNNAMED = np.array([[0], [-1], [-1]])  # FLAGS, ID and SPLIT
_AS_GIVEN: Mapping[str, Array] = {}


@cache
def _compiled_restart() -> Callable[..., None]:
    """Imported at its first use, so that a few environments that nobody samples never wait for Numba."""
    from replaystore.recording.restarting import step_and_restart

    return step_and_restart


class LaneRecorder:
    """Call the methods that change episodes within `with recorder.changing():`.

    Episodes get their ids when they are committed, or when they open once `live` was called.

    Attributes:
        commits_at_once: whether `settle` commits finished episodes, and does not leave them for a group.
    """

    def __init__(self, writer: Writer, num_envs: int, flush_every: int | None) -> None:
        self._core = checked_core(writer)
        self._flush_every = None if flush_every is None else integer("flush_every", flush_every)
        self._steps_to_cut = 0  # no episode reaches `flush_every` in fewer steps
        self.all_envs = np.arange(num_envs)
        self.commits_at_once = False
        self.lanes = Lanes(num_envs)
        self.committer = GroupCommitter(writer, self.lanes)
        self._lock = threading.RLock()  # held while the episodes change, and while a live sampler reads them
        self._table: LiveTable | None = None
        self._finished_episodes = self._finished_steps = 0
        self._process = os.getpid()
        store = self._core.open_store()
        self._checks_ring = num_envs > 1 and store.root.options.is_ring
        self.schema = LaneSchema(self._core, self.lanes)
        if not self.schema.is_final:
            register_early(self, store.root.id, self._waiting_values)

    def changing(self) -> threading.RLock:
        if self._lock._is_owned():  # type: ignore[attr-defined]  # `refuse_reentry`, without the cost of its calls
            raise reentry_error("The recorder")
        if self.committer.error is not None:
            self.committer.raise_error()
        return self._lock

    def _waiting_values(self) -> Iterator[tuple[str, Any]]:
        yield from self.lanes.arrays.items()

    def make_room(self) -> None:
        """Call this once before a `step` and the `begin` that follows it, or before a `begin` alone.

        It may change the lanes' dtypes, so check values afterwards.
        """
        while not self.lanes.claim_room():
            if self._table is not None:
                self._table.compact()
                continue
            self.committer.commit()
            with self.committer.lock:
                self.lanes.log.first = self.lanes.log.count
                self.lanes.compact()

    def begin(
        self, envs: Ints, states: Mapping[str, Array], metadata: Any, splits: Ints | int | None, flags: int = 0
    ) -> None:
        """Open episodes in idle lanes. `metadata` is encoded, or None to keep the last episode's.

        `splits` are from `committer.split_code`, or -1 or None for the one that the id decides.
        """
        lanes = self.lanes
        self._core.open_store()
        self._core.on_close[self.close] = None
        self._core.on_failed_close[self.close] = None
        self._core.before_edit[self.committer.commit] = None
        lanes.open[FLAGS : SPLIT + 1, envs] = _UNNAMED if self._table is None else self.committer.take_ids(len(envs))
        if flags:
            lanes.open[FLAGS, envs] = flags
        if splits is not None:
            lanes.open[SPLIT, envs] = np.where(splits < 0, lanes.open[SPLIT, envs], splits)
        if metadata is not None:
            lanes.metadata[envs] = metadata
        lanes.begin(envs, states)

    def _name(self, envs: Ints, reserved: Ints) -> None:
        given = self.lanes.open[SPLIT].take(envs)
        self.lanes.open[SPLIT, envs] = np.where(given < 0, reserved[2], given)
        self.lanes.open[ID, envs] = reserved[1]

    def step(
        self,
        envs: Ints | None,
        values: Mapping[str, Array],
        ended: Ints,
        flags: Ints | int,
        finals: Mapping[str, Array] | None = _AS_GIVEN,
    ) -> None:
        """Add a step to the open episodes of `envs`, or of all lanes, and finish those of `ended` with `flags`.

        `finals` replace the last states of `ended`. None means that those were never seen.
        """
        lanes = self.lanes
        may_cut = self._flush_every is not None and self._may_cut(self._flush_every)
        if len(self.all_envs) == 1 and not len(ended) and not may_cut:
            lanes.append(values)
            return
        if len(self.all_envs) == 1 and len(ended) and finals is _AS_GIVEN and isinstance(flags, int):
            lanes.append(values, flags)
            return
        heads = lanes.write(envs, values)
        if finals is None:
            flags = flags | NO_LAST_OBSERVATION
            finals = self._states_at(lanes.heads.take(ended))
        for name, rows in finals.items():
            lanes.arrays[name][heads.take(ended)] = rows
        if may_cut:
            due = lanes.steps() + (heads - lanes.heads) >= self._flush_every
            due[ended] = False
            if due.any():
                self._cut(heads, np.flatnonzero(due), ended, flags)
                return
        if len(ended):
            self._finish(heads, ended, flags)
        else:
            lanes.advance(heads)

    def _may_cut(self, flush_every: int) -> bool:
        """Whether an episode reaches `flush_every` with the next step. Call it at least once for each step."""
        if self._steps_to_cut < 2:
            self._steps_to_cut = flush_every - max(int(self.lanes.steps().max()), 0)
        self._steps_to_cut -= 1
        return self._steps_to_cut < 1

    def step_and_restart(
        self,
        values: Mapping[str, Array],
        ended: Ints,
        terminated: NDArray[np.bool_],
        finals: Mapping[str, Array] | None,
        splits: Ints,
    ) -> None:
        """`step` for all lanes, and `begin` for `ended` at the step's states. `splits` has one for each lane."""
        lanes = self.lanes
        has_kernels = self._table is not None or len(self.all_envs) >= MANY
        if not has_kernels or (self._flush_every is not None and self._may_cut(self._flush_every)):
            starts = {name: values[name].take(ended, axis=0) for name in lanes.states}
            self.step(None, values, ended, terminated * TERMINATED, finals)
            self.begin(ended, starts, None, splits.take(ended))
            return
        names = _UNNAMED.repeat(len(ended), axis=1) if self._table is None else self.committer.take_ids(len(ended))
        before = lanes.log.end_step
        _compiled_restart()(lanes, values, ended, terminated, finals, names, splits)
        self._finished_episodes += len(ended)
        self._finished_steps += lanes.log.end_step - before

    def _states_at(self, rows: Ints) -> dict[str, Array]:
        lanes = self.lanes
        return {name: lanes.arrays[name].take(rows, axis=0) for name in lanes.states}

    def _finish(self, heads: Ints, envs: Ints, flags: Ints | int) -> None:
        before = self.lanes.log.end_step
        self.lanes.finish(heads, envs, flags)
        self._finished_episodes += len(envs)
        self._finished_steps += self.lanes.log.end_step - before

    def _cut(self, heads: Ints, envs: Ints, ended: Ints, flags: Ints | int) -> None:
        """Finish the episodes of `ended`, and those of `envs` as truncated pieces that new episodes resume."""
        lanes = self.lanes
        all_flags = np.zeros(len(heads), np.int64)
        all_flags[ended] = flags
        both = np.union1d(envs, ended)
        if self._table is None and (lanes.open[SPLIT, envs] < 0).any():  # the next piece needs this one's split now
            self.committer.commit()
            self._name(both, self.committer.reserve(len(both)))
        states = self._states_at(heads[envs])
        with deferred():
            self._finish(heads, both, all_flags[both])
            self.begin(envs, states, None, lanes.open[SPLIT, envs], RESUMED)

    def end(self, envs: Ints, flags: int = 0) -> None:
        """Finish the open episodes of these lanes, which leaves them idle. An episode with no step is dropped."""
        lanes = self.lanes
        if lanes.idle < len(self.all_envs):
            steps = lanes.steps().take(envs)
            lanes.discard(envs[steps == 0])
            if steps.max(initial=0) > 0:
                self._finish(lanes.heads, envs[steps > 0], flags)

    def flush(self) -> None:
        """Cut every open episode that has steps, and commit."""
        envs = np.flatnonzero(self.lanes.steps() > 0)
        if len(envs):
            self.make_room()
            self._cut(self.lanes.heads, envs, NO_ENVS, 0)
        self.committer.commit()
        self.settle()

    def settle(self) -> None:
        """Call this at the end of a change, to commit what has finished, now or soon."""
        if self.committer.is_waiting:
            if self.commits_at_once or not self.schema.is_final:  # the first episode fixes the dtypes
                self.committer.commit()
                self.schema.adopt()
            else:
                self.committer.schedule()
        if self._checks_ring and self._finished_episodes >= len(self.all_envs):
            self._warn_of_small_ring()

    def _warn_of_small_ring(self) -> None:
        options = self._core.store.root.options
        episodes = len(self.all_envs)
        steps = self._finished_steps * episodes // self._finished_episodes
        for name, kept, needed in (
            ("keep_episodes", options.keep_episodes, episodes),
            ("keep_steps", options.keep_steps, steps),
        ):
            if kept is not None and kept < needed:
                self._checks_ring = False
                warn(
                    f"The ring buffer has {name}={kept}, too few for one episode of each of {episodes} environments. "
                    f"It evicts episodes almost as soon as they finish. Make {name} at least {needed}."
                )

    def close(self, error: BaseException | None = None) -> None:
        """Store the open episodes as truncated, and commit. `error` is what ended a `with` block, as in `Recorder`."""
        if self._process != os.getpid():  # the episodes are the parent's, and a thread of it may have held the locks
            return
        refuse_reentry(self._lock, "The recorder")
        with self._lock:
            self._core.keep_id(int(self.committer.last_taken[1].max(initial=-1)))
            steps = self.lanes.steps()
            if error is not None and not isinstance(error, InvalidValueError) and steps.max() > 0:
                self.lanes.discard(np.flatnonzero(steps >= 0))
                add_note_once(error, LEFT_OUT)
            self.end(self.all_envs)
            try:
                self._commit_last(error)
            finally:
                if not self.committer.is_waiting or not self._core.store.usable:
                    self._core.on_close.pop(self.close, None)
                    self._core.on_failed_close.pop(self.close, None)
                    self._core.before_edit.pop(self.committer.commit, None)

    def _commit_last(self, error: BaseException | None) -> None:
        committer = self.committer
        refuse_reentry(committer.lock, "The recorder")
        with committer.lock:
            if self._core.store.usable:
                committer.commit_locked()
            elif error is not None:
                if committer.is_waiting:
                    add_note_once(error, NOT_STORED)
                return
            committer.raise_error()
            committer.commit_locked()  # raises if episodes wait for a writer that has stopped

    def live(self, split: str | None) -> LiveEpisodes:
        with self.changing():
            if self._table is None:
                self.committer.commit()
                envs = np.flatnonzero((self.lanes.steps() >= 0) & (self.lanes.open[ID] < 0))
                self._name(envs, self.committer.take_ids(len(envs)))
                self._table = LiveTable(self.lanes, self.schema, self.committer, self._lock)
                self.commits_at_once = False
            return LiveEpisodes(self._table, split)
