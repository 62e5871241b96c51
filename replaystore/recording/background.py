"""The caller's side of `Recorder(background=True)`: it checks and copies each step, and queues it for the spooler."""

import atexit
import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from replaystore._caller import warn
from replaystore._interrupts import refuse_reentry
from replaystore._messages import counted
from replaystore.dataset import WriterCore
from replaystore.dataset.takes import cut_metadata, how_to_recover
from replaystore.errors import AccessDeniedError, InvalidValueError
from replaystore.recording.outbox import add_note_once, register_early
from replaystore.recording.spooler import DISCARD, LEAVE, Ending, Item, Spooler, Take
from replaystore.recording.step_schema import Row, State, StepSchema, import_encoders, with_fields
from replaystore.storage.spool.files import spool_path
from replaystore.storage.store import translating_errors
from replaystore.storage.system import disk
from replaystore.views.view import encode_metadata

_MAX_BACKLOG_BYTES = 128 << 20
_MAX_BACKLOG_SECONDS = 0.6  # the backlog is what a kill loses
_VALUE_BYTES = 100  # what Python needs for a value, besides its data
_WAIT_SECONDS = 0.001

NO_EPISODE = "No episode is in progress. Call reset() first, and again after each episode ends."
NOTHING_TO_DISCARD = "No episode is in progress. To remove one that has ended, pass its id to writer.delete."
NOTHING_TO_FINISH = "No episode is in progress. To label one that has ended, pass its id to writer.update."
NO_STEPS = "finish() needs a step since the last reset or flush. To end the episode without one, call discard()."


def merged_metadata(first: Mapping[str, Any], second: Mapping[str, Any] | None) -> dict[str, Any]:
    """A checked copy of `first`, with the keys of `second` over it."""
    merged = {**first, **json.loads(encode_metadata(second) or "{}")}
    encode_metadata(merged)
    return merged


class BackgroundRecording:
    def __init__(self, core: WriterCore) -> None:
        self._core = core
        self._location = core.open_store().folder.location
        parent = os.path.dirname(self._location)
        if not os.access(parent, os.R_OK | os.W_OK):
            raise AccessDeniedError(f"Recording in the background needs to write beside the store, in {parent}.")
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._spooler: Spooler | None = None
        self._take: Take | None = None
        self._failures: list[BaseException] = []
        self._warned: Take | None = None
        self._schema = StepSchema.of_store(core)
        self._dtypes: set[tuple[str, np.dtype[Any]]] = set()  # those of the first take, if the store is empty
        if self._schema is None:
            import_encoders(core.store.root.options)  # or the first step would
            register_early(self, core.store.root.id, self._waiting_values)

    def reset(self, start: State, labels: dict[str, Any]) -> None:
        encode_metadata(cut_metadata(labels["metadata"]))  # recovering it must not take it past the limit
        self._check_caller()
        with self._lock:
            self._raise_failure()
            old = self._take
            schema = StepSchema.of_store(self._core) or self._schema
            if schema is None and old is not None and old.steps:
                schema = self._schema_after(old)
            take = Take(schema.check_start(start) if schema else start, labels, schema)
            take.future.set_running_or_notify_cancel()  # so that it cannot be cancelled
            self._end_as_truncated()
            self._start_spooler()
            self._schema = schema
            self._take = take

    def step(
        self, action: Any, reward: Any, observation: Any, terminated: bool, truncated: bool, fields: dict[str, Any]
    ) -> "Future[int] | None":
        self._check_caller()
        with self._lock:
            take = self._current(NO_EPISODE)
            schema = take.schema
            if schema is None:
                step = with_fields({"actions": action, "rewards": reward, "observations": observation}, fields)
                schema = StepSchema.of_store(self._core) or StepSchema.of_first_step(self._core, take.start, step)
            row = schema.row(action, reward, observation, fields)
            self._wait_for_room(take)
            if take.schema is None:
                take.start = schema.check_start(take.start)
                take.schema = schema
            if not schema.is_final:
                values = [*take.start.items(), *zip(schema.slots, row, strict=True)]
                self._dtypes |= {(name, value.dtype) for name, value in values if isinstance(value, np.ndarray)}
            ending = Ending(bool(terminated), take.labels["metadata"]) if terminated or truncated else None
            self._put(take, row, ending)
            return None if ending is None else take.future

    def finish(self, terminated: bool, metadata: Mapping[str, Any] | None) -> "Future[int]":
        self._check_caller()
        with self._lock:
            take = self._current(NOTHING_TO_FINISH)
            if not take.steps:
                raise InvalidValueError(NO_STEPS)
            self._put(take, None, Ending(terminated, merged_metadata(take.labels["metadata"], metadata)))
            return take.future

    def discard(self) -> None:
        self._check_caller()
        with self._lock:
            take = self._current(NOTHING_TO_DISCARD)
            self._put(take, None, DISCARD)
            take.is_discarded = True
            self._dtypes = set()
            with translating_errors(self._location):
                disk.remove(spool_path(self._location, take.id))  # now, or a kill would leave it to be recovered

    def close(self, error: BaseException | None) -> None:
        """Wait for all commits, at the end of a `with` block that `error` may have ended."""
        if self._process != os.getpid():
            return
        refuse_reentry(self._lock, "The recorder")
        with self._lock:
            take = self._take
            if error is not None and not isinstance(error, InvalidValueError) and take and take.steps:
                self._put(take, None, LEAVE)
                add_note_once(error, self._left_message())
            self._end_as_truncated()
            self._stop_spooler()
            if error is None:
                self._raise_failure()
            else:
                for failure in self._failures:
                    add_note_once(error, str(failure))
                self._failures.clear()

    def _at_exit(self) -> None:
        """Python is exiting, perhaps because of an error, so an unfinished take is left for the user to judge."""
        if self._process != os.getpid():
            return
        with self._lock:
            messages = []
            if self._take and self._take.steps:
                self._put(self._take, None, LEAVE)
                messages.append(self._left_message())
            self._take = None
            self._stop_spooler()
        for message in [*messages, *map(str, self._failures)]:
            warn(message)

    def _left_message(self) -> str:
        return f"The unfinished take is kept beside the store. {how_to_recover(self._location)}"

    def _check_caller(self) -> None:
        if self._process != os.getpid():
            raise InvalidValueError("This recorder belongs to the parent process. Make one here, on rs.append(path).")
        refuse_reentry(self._lock, "The recorder")

    def _current(self, otherwise: str) -> Take:
        take = self._take
        self._raise_failure()
        if take is None or take.has_failed:
            self._core.open_store()
            raise InvalidValueError(otherwise)
        return take

    def _raise_failure(self) -> None:
        if failures := self._failures[:]:
            for later in failures[1:]:
                add_note_once(failures[0], str(later))
            del self._failures[: len(failures)]
            raise failures[0]

    def _end_as_truncated(self) -> None:
        take = self._take
        if take is not None and take.steps:
            self._put(take, None, Ending(False, take.labels["metadata"]))
        self._take = None

    def _wait_for_room(self, take: Take) -> None:
        spooler = self._spooler
        assert spooler is not None
        while _is_full(spooler.backlog):
            if self._warned is not take:
                self._warned = take
                warn(
                    "Encoding or the disk is slower than the recording, so step() waits for it. No frame is dropped. "
                    "To keep up, record smaller frames, or choose a faster compression such as rs.Jpeg()."
                )
            spooler.wake()
            time.sleep(_WAIT_SECONDS)
            self._current(NO_EPISODE)  # the take may have failed meanwhile

    def _put(self, take: Take, row: Row | None, end: Ending | str | None) -> None:
        spooler = self._spooler
        assert spooler is not None
        size = sum(_VALUE_BYTES + (v.nbytes if isinstance(v, np.ndarray) else len(v)) for v in row or ())
        first_byte = sum(last.end_byte for last in spooler.backlog[-1:])
        item = Item(take, row, end, time.monotonic(), first_byte, first_byte + size)
        schema = self._schema
        if schema is None and isinstance(end, Ending):
            schema = self._schema_after(take)
        spooler.backlog += [item]  # no calls in these assignments, so an interrupt cannot part them
        take.steps += row is not None
        self._take = take if end is None else None
        self._schema = schema
        if end is not None:
            spooler.wake()

    def _schema_after(self, take: Take) -> StepSchema:
        """The fields that an empty store will get from this take. The next take need not wait to be checked."""
        assert take.schema is not None
        fields = dict(take.schema.fields)
        for name, dtype in self._dtypes:
            if name in fields and not self._core.options().declared_dtype(name) and dtype.kind != "T":
                fields[name] = replace(fields[name], dtype=np.promote_types(fields[name].dtype, dtype))
        return StepSchema(self._core, fields, is_final=True)

    def _waiting_values(self) -> Iterator[tuple[str, Any]]:
        return ((name, np.empty(0, dtype)) for name, dtype in self._dtypes.copy())

    def _start_spooler(self) -> None:
        if self._spooler is not None and self._spooler.is_stopping:  # an interrupt ended the wait for it
            self._stop_spooler()
        if self._spooler is None:
            self._core.on_close[self.close] = None
            self._core.on_failed_close[self.close] = None
            atexit.register(self._at_exit)  # after the writer's own handlers, so it runs before them
            self._spooler = Spooler(self._core, self._failures)
        self._spooler.start()

    def _stop_spooler(self) -> None:
        if self._spooler is not None:
            self._spooler.stop()
        self._spooler = None
        atexit.unregister(self._at_exit)
        self._core.on_failed_close.pop(self.close, None)
        self._core.on_close.pop(self.close, None)

    def __repr__(self) -> str:
        take = self._take
        state = "no episode in progress" if take is None or take.has_failed else counted(take.steps, "step")
        return f"<Recorder into {self._location!r}, in the background, {state}>"


def _is_full(backlog: list[Item]) -> bool:
    oldest = backlog[:1]  # slices, since the spooler may empty the list at any moment
    newest = backlog[-1:]
    if not oldest or not newest:
        return False
    is_large = newest[0].end_byte - oldest[0].first_byte > _MAX_BACKLOG_BYTES
    return is_large or time.monotonic() - oldest[0].time > _MAX_BACKLOG_SECONDS
