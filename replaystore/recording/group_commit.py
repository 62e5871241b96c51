"""Committing the finished episodes of lanes in groups. Each is committed exactly once, despite interrupts."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from replaystore._arrays import Ints
from replaystore._caller import warn
from replaystore._interrupts import refuse_reentry, start_thread
from replaystore.dataset import Writer, core_of, staged_writer
from replaystore.dataset.bulk import EpisodeArrays
from replaystore.errors import InvalidValueError
from replaystore.recording.lanes import FLAGS, ID, SPLIT, STEPS, Lanes
from replaystore.recording.outbox import widen_first_episode
from replaystore.storage.system.threads import after_fork
from replaystore.views.splits import are_val

_DELAY_SECONDS = 0.5
_MAX_RESERVED_IDS = 1 << 16
_committers: "weakref.WeakSet[GroupCommitter]" = weakref.WeakSet()
after_fork(_committers.clear)


@atexit.register
def _commit_at_exit() -> None:
    messages = [message for committer in list(_committers) for message in committer.commit_at_exit()]
    for message in messages:
        warn(message)


class GroupCommitter:
    """`commit` only reads the lanes and the log, so a thread can run it while steps are added.

    Attributes:
        lock: held during a commit. Hold it to move rows in the lanes, or entries in the log.
        split_names: indexed by an entry's SPLIT.
        on_commit: called after a commit with its ids, which an interrupt may have lost.
        error: of the last commit in the background, until `raise_error` has raised it.
        backups: how many stores were made for episodes that this one refused.
        last_taken: [3, n]: what `take_ids` returned last, and so the largest ids that episodes were given.
    """

    def __init__(self, writer: Writer, lanes: Lanes) -> None:
        self.writer = writer
        self._core = core_of(writer)
        self._lanes = lanes
        self.lock = threading.RLock()
        self.split_names = ["train", "val"]
        self.on_commit: Callable[[Ints], None] = lambda ids: None
        self.error: Exception | None = None
        self.backups = 0
        self._attempt: tuple[int, list[None]] = 0, []  # the entry that the latest commit ends before, and if it is done
        self._reserved = np.empty((3, 0), np.int64)
        self.last_taken = self._reserved
        self._next_reservation = 64
        self._is_scheduled = False
        _committers.add(self)

    def split_code(self, name: str) -> int:
        if name not in self.split_names:
            self.split_names.append(name)
        return self.split_names.index(name)

    def reserve(self, count: int) -> Ints:
        """[3, count]: the FLAGS, ID and SPLIT of new episodes, if nothing else is given."""
        reserved = self._core.reserve_ids(count)
        options = self._core.store.root.options
        ids = np.arange(reserved.start, reserved.stop)
        return np.stack([np.zeros_like(ids), ids, are_val(ids, options.val_fraction, options.split_seed)])

    def take_ids(self, count: int) -> Ints:
        """As `reserve`, from ever larger blocks, since each reservation is a commit."""
        if count > self._reserved.shape[1]:
            self._next_reservation = min(2 * self._next_reservation, _MAX_RESERVED_IDS)
            self._reserved = np.hstack([self._reserved, self.reserve(max(self._next_reservation, 2 * count))])
        taken = self._reserved[:, :count]
        self._reserved = self._reserved[:, count:]
        if count:
            self.last_taken = taken
        return taken

    def schedule(self) -> None:
        """Commit soon, even if no further call comes."""
        if not self._is_scheduled:
            try:
                self._is_scheduled = True
                start_thread(self._commit_later, "replaystore-commit")
            except BaseException:
                self._is_scheduled = False
                raise

    def _commit_later(self) -> None:
        time.sleep(_DELAY_SECONDS)
        with self.lock:
            try:
                self.commit_locked()
            except Exception as error:
                self.error = error
            self._is_scheduled = False
            if self.is_waiting and self.error is None:  # episodes have finished meanwhile
                self.schedule()

    def commit_at_exit(self) -> list[str]:
        """Commit, and return the errors as messages, since no further call will raise them."""
        with self.lock:
            errors = [] if self.error is None else [self.error]
            if self._core.store.usable and os.path.isdir(self.writer.path):  # a temporary store may be gone
                try:
                    self.commit_locked()
                except Exception as error:
                    errors.append(error)
        return [f"Finished episodes could not be committed to {self.writer.path}. {error}" for error in errors]

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    @property
    def is_waiting(self) -> bool:
        log = self._lanes.log
        return bool(log.committed < log.count)

    def commit(self) -> None:
        refuse_reentry(self.lock, "The recorder")
        with self.lock:
            self.raise_error()
            self.commit_locked()

    def commit_locked(self) -> None:
        """Commit every finished episode. One that is refused goes into a store of its own, and the error says where."""
        log = self._lanes.log
        self._settle(np.empty(0, np.int64))
        if log.committed < log.count:
            self._core.open_store()
            try:
                self._add(log.count)
            except InvalidValueError:
                with self._core.open_store().commit():  # raises if no commit is possible now, whatever its episodes
                    pass
                self._add_singly(log.count)

    def _settle(self, ids: Ints) -> None:
        stop, published = self._attempt
        if published:
            self._lanes.log.committed = stop
            self.on_commit(ids)
            self._attempt = 0, []

    def _arrays(self, stop: int) -> EpisodeArrays:
        log = self._lanes.log
        entries = np.ascontiguousarray(log.table[:, log.committed : stop])
        metadata = log.metadata[log.committed - log.stored : stop - log.stored]
        ids = entries[ID] if entries[ID, 0] >= 0 else None
        rows = self._lanes.rows(entries)
        return EpisodeArrays(rows, entries[STEPS], entries[FLAGS], entries[SPLIT], self.split_names, ids, metadata)

    def _add(self, stop: int) -> None:
        log = self._lanes.log
        while log.committed < stop:  # a commit takes episodes that all have an id, or all have none
            has_id = log.table[ID, log.committed : stop] >= 0
            others = np.flatnonzero(has_id != has_id[0])
            end = log.committed + int(others[0]) if len(others) else stop
            episodes = self._arrays(end)
            if not self._core.store.root.fields:
                episodes.rows = widen_first_episode(self._core, [episodes.rows])
            self._attempt = end, episodes.published
            self._settle(self._core.add_arrays(episodes))

    def _add_singly(self, stop: int) -> None:
        log = self._lanes.log
        refusals = []
        paths = []
        while log.committed < stop:
            end = log.committed + 1
            try:
                self._add(end)
            except InvalidValueError as error:
                if log.committed == end:
                    raise
                fields = self._core.store.root.fields
                if fields and fields.keys() != self._lanes.fields.keys():  # so none of the episodes fits
                    end = stop
                refusals.append(error)
                paths.append(f"{self.writer.path}.refused-{os.urandom(4).hex()}")
                episodes = self._arrays(end)
                episodes.ids = None
                with staged_writer(paths[-1]) as backup:
                    core_of(backup).add_arrays(episodes)
                self.backups += 1
                log.committed = end
        if refusals:
            first = refusals[0]
            message = f"{first} What was refused is not lost: open it with rs.open, at {', '.join(paths)}."
            raise type(first)(message) from first
