"""The threads of a background recorder: one encodes and spools steps, one syncs the spools, and one commits them."""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from replaystore._interrupts import start_thread
from replaystore._messages import counted
from replaystore.dataset import WriterCore
from replaystore.dataset.takes import SetAsideError, commit_take, how_to_recover
from replaystore.errors import InvalidValueError, ReplayStoreError, StorageError
from replaystore.recording.outbox import early_dtypes
from replaystore.recording.step_schema import Row, State, StepSchema
from replaystore.storage.sources.folder import os_error
from replaystore.storage.spool.files import SpoolFile, new_take_id, spool_path
from replaystore.storage.spool.reading import SpooledTake
from replaystore.storage.spool.writing import SpoolWriter
from replaystore.storage.system import disk
from replaystore.storage.system.threads import Pool, core_count

_POLL_SECONDS = 0.05  # steps gather for this long, so that a step need not wake a thread
_SYNC_SECONDS = 0.5
_BATCH_BYTES = 4 << 20
_BATCH_STEPS = 1024
_MAX_UNCOMMITTED_TAKES = 32  # each keeps a file open


@dataclass(eq=False)
class Take:
    """One episode. The recorder changes it until its first step is queued, and then only the last three."""

    start: State
    labels: dict[str, Any]  # its `split` and `metadata`
    schema: StepSchema | None
    future: "Future[int]" = field(default_factory=Future)
    id: str = field(default_factory=new_take_id)
    steps: int = 0
    has_failed: bool = False
    is_discarded: bool = False


class Ending(NamedTuple):
    terminated: bool
    metadata: dict[str, Any]


DISCARD = "discard"  # remove the spool
LEAVE = "leave"  # keep the spool, for `recover`


class Item(NamedTuple):
    """A step, the end of a take, or both. `first_byte` and `end_byte` count on from the item before."""

    take: Take
    row: Row | None
    end: Ending | str | None
    time: float
    first_byte: int
    end_byte: int


class Spooler:
    """Works through `backlog`, from which it removes an item only when that is written.

    The recorder's thread uses only plain lists, a `SimpleQueue` and `with` on a lock: see `_interrupts`.

    Args:
        failures: receives the errors that the recorder has yet to raise.
    """

    def __init__(self, core: WriterCore, failures: list[BaseException]) -> None:
        self.backlog: list[Item] = []
        self._core = core
        self._location = core.store.folder.location
        self._failures = failures
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.is_stopping = False
        self._has_thread = threading.Lock()  # never released
        self._running = threading.Lock()
        self._open: dict[Take, tuple[SpoolFile, SpoolWriter | None]] = {}
        self._finished: queue.Queue[tuple[Take, SpoolFile] | None] = queue.Queue(_MAX_UNCOMMITTED_TAKES)
        self._unsynced: set[Take] = set()
        self._sync_errors: dict[Take, OSError] = {}
        self._stopped = threading.Event()
        self._committer: threading.Thread | None = None
        self._syncer: threading.Thread | None = None
        self._encoders = Pool("take", core_count())
        self._running.acquire()

    def start(self) -> None:
        """Start the threads, unless they are running. An interrupt may have come between the two steps of that."""
        if not self._has_thread.locked():
            start_thread(self._run, "replaystore-spool")

    def wake(self) -> None:
        self._wake.put(None)

    def stop(self) -> None:
        """Wait until all that is queued is written, and every finished take is committed."""
        self.is_stopping = True
        self.start()
        self.wake()
        with self._running:
            pass

    def _run(self) -> None:
        if not self._has_thread.acquire(blocking=False):
            return
        try:
            self._spool_backlog()
        except BaseException as error:
            self._failures.append(error)
        finally:
            self._running.release()

    def _spool_backlog(self) -> None:
        while not self.is_stopping or self.backlog:
            with suppress(queue.Empty):
                self._wake.get(timeout=0 if self.is_stopping else _POLL_SECONDS)
            while not self._wake.empty():
                self._wake.get()
            waiting = len(self.backlog)
            while waiting > 0:
                batch = self._next_batch()
                self._write(batch)
                del self.backlog[: len(batch)]
                waiting -= len(batch)
        self._finished.put(None)
        if self._committer is not None:
            self._committer.join()
        self._stopped.set()
        if self._syncer is not None:
            self._syncer.join()

    def _next_batch(self) -> list[Item]:
        """The oldest items, all of one take."""
        items = self.backlog[:_BATCH_STEPS]
        for count, item in enumerate(items, 1):
            if item.end is not None or item.end_byte - items[0].first_byte >= _BATCH_BYTES:
                return items[:count]
        return [item for item in items if item.take is items[0].take]

    def _write(self, batch: list[Item]) -> None:
        take = batch[0].take
        end = batch[-1].end
        try:
            if end == DISCARD:
                disk.remove(spool_path(self._location, take.id))
            elif not (take.has_failed or take.is_discarded):
                self._append(take, [item.row for item in batch if item.row is not None], end)
        except BaseException as error:
            spool, writer = self._open.pop(take, (None, None))
            if spool is not None:
                spool.file.close()
            self._fail(
                take, error, f"Recording the take stopped after {counted(writer.steps if writer else 0, 'step')}."
            )
        if end is not None and take in self._open:
            spool, _ = self._open.pop(take)
            if isinstance(end, Ending):
                self._finished.put((take, spool))
            else:
                spool.file.close()

    def _append(self, take: Take, rows: list[Row], end: Ending | str | None) -> None:
        if take in self._sync_errors:
            raise self._sync_errors.pop(take)
        if not rows and take not in self._open:
            return
        assert take.schema is not None
        if take not in self._open:
            # If the system has no more threads, that fails this take like any other error, and the next tries again.
            self._committer = self._committer or _started(self._commit_takes, "replaystore-commit")
            self._syncer = self._syncer or _started(self._sync_spools, "replaystore-sync")
            spool = SpoolFile.create(self._location, take.id)
            self._open[take] = spool, None
            if take.is_discarded:  # `discard` may have come too early to remove the file, so it stays empty
                return
            start = {"field_edits": take.schema.field_edits, **take.labels}
            new = SpoolWriter(spool, self._core.store.root, take.schema.fields, start, self._encoders)
            self._open[take] = spool, new
        _, writer = self._open[take]
        assert writer is not None
        columns = take.schema.columns({} if writer.steps else take.start, rows) if rows else {}
        writer.write(columns, len(rows), end._asdict() if isinstance(end, Ending) else None)
        if self._core.store.durable:
            self._unsynced.add(take)

    def _sync_spools(self) -> None:
        """This has a thread of its own, so that a slow disk holds up nothing else."""
        newest = None  # the take whose name is synced
        is_last_round = False
        while not is_last_round:
            is_last_round = self._stopped.wait(_SYNC_SECONDS)
            for take in self._unsynced.copy():
                self._unsynced.discard(take)
                try:
                    disk.sync_path(spool_path(self._location, take.id))
                    if take is not newest:
                        disk.sync_path(os.path.dirname(self._location))
                    newest = take
                except FileNotFoundError:  # it was committed or discarded
                    pass
                except OSError as error:
                    self._sync_errors[take] = error  # the commit of a finished take checks and syncs it anyway

    def _commit_takes(self) -> None:
        while (finished := self._finished.get()) is not None:
            take, spool = finished
            try:
                with spool.file:
                    episode_id = self._commit(spool)
            except BaseException as error:
                self._fail(take, error, "A finished take could not be committed.")
            else:
                take.future.set_result(episode_id)

    def _commit(self, spool: SpoolFile) -> int:
        take = SpooledTake(spool)
        if not take.is_finished:
            raise StorageError(f"{spool.path} is not as it was written: {take.damage or 'it is cut short'}.")
        try:
            episode_id = commit_take(self._core, spool, take, is_own=True, others=early_dtypes(self._core))
        except SetAsideError:
            disk.remove(spool.path)
            raise
        disk.remove(spool.path)
        assert episode_id is not None  # nobody else can commit a spool that is locked
        return episode_id

    def _fail(self, take: Take, cause: BaseException, what: str) -> None:
        path = spool_path(self._location, take.id)
        if isinstance(cause, OSError) and not isinstance(cause, ReplayStoreError):
            reason = os_error(cause, f"write to {path}").strerror
        else:
            reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
        message = f"{what} {reason}" + (f" {how_to_recover(self._location)}" if os.path.exists(path) else "")
        error: ReplayStoreError = InvalidValueError(message)
        if not isinstance(cause, InvalidValueError):
            number = getattr(cause, "errno", None)
            error = StorageError(message) if number is None else StorageError(number, message)
        error.__cause__ = cause
        self._failures.append(error)
        take.has_failed = True
        if not take.future.done():
            take.future.set_exception(error)


def _started(function: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=function, name=name, daemon=True)
    thread.start()
    return thread
