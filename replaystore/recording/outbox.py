"""The queue of finished episodes that wait to be committed. Each is committed exactly once, despite interrupts."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaystore._interrupts import refuse_reentry
from replaystore._nesting import nest
from replaystore.dataset import Writer, WriterCore, core_of, staged_writer
from replaystore.dataset.runs import Receipt
from replaystore.dataset.validation import EpisodeInput, cast
from replaystore.errors import InvalidTypeError, ReplayStoreError
from replaystore.recording.step_schema import Row, State, StepSchema
from replaystore.schema import TEXT

NOT_STORED = "A finished episode of the recording could not be stored."
LEFT_OUT = "The recording's finished episodes are stored. Its unfinished steps were left out."

_WaitingValues = Callable[[], Iterator[tuple[str, Any]]]  # a recorder's uncommitted values, with their field names
_early_recorders: dict[int, tuple[str, weakref.WeakMethod[_WaitingValues]]] = {}  # each with its store's id


def add_note_once(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


@dataclass(eq=False)
class FinishedEpisode:
    schema: StepSchema
    start: State
    rows: list[Row]
    labels: dict[str, Any]  # the arguments of `add_episode` that are not fields
    receipt: Receipt
    refusal: ReplayStoreError | None = None
    backup_path: str = ""  # if the episode was refused, the separate store that holds it

    def columns(self) -> dict[str, Any]:
        return self.schema.columns(self.start, self.rows)


def checked_core(writer: Writer) -> WriterCore:
    if not isinstance(writer, Writer):
        raise InvalidTypeError(f"Recording needs a writer, from rs.create or rs.append, not {writer!r:.80}.")
    return core_of(writer)


class Outbox:
    """`on_commit` is called with the ids of committed episodes. After an interrupt it may get the same ones again."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._core = checked_core(writer)
        self.on_commit: Callable[[list[int]], None] = lambda ids: None
        self.waiting: list[FinishedEpisode] = []
        self.lock = threading.RLock()  # held while an episode is ended or committed

    def finish(self, error: BaseException | None) -> None:
        """Commit, at the end of a `with` block that `error` may have ended."""
        refuse_reentry(self.lock, "The recorder")
        if error is None or self._core.store.usable:
            self.commit()
        elif any(episode.receipt.id is None for episode in self.waiting):
            add_note_once(error, NOT_STORED)
        if not self.waiting:
            self._core.on_close.pop(self.finish, None)

    def _uncommitted(self) -> list[FinishedEpisode]:
        return [episode for episode in self.waiting if episode.receipt.id is None and episode.refusal is None]

    def commit(self) -> None:
        """Empty the outbox. An episode that is refused goes into a store of its own, and the error says where."""
        if not self.waiting:
            return
        with self.lock:
            while uncommitted := self._uncommitted():
                try:
                    self._add(uncommitted)
                except ReplayStoreError as error:
                    refused = next((episode for episode in uncommitted if episode.receipt.refused), None)
                    if refused is None:
                        raise
                    refused.backup_path = f"{self.writer.path}.refused-{os.urandom(4).hex()}"
                    refused.refusal = error
            if ids := [episode.receipt.planned_id for episode in self.waiting if episode.refusal is None]:
                self.on_commit(ids)
            refusal = self._back_up_refused()
            self.waiting = []
            self._core.on_close.pop(self.finish, None)
        if refusal is not None:
            raise refusal

    def _add(self, episodes: list[FinishedEpisode]) -> None:
        columns = [episode.columns() for episode in episodes]
        if not self._core.open_store().root.fields:
            columns[0] = widen_first_episode(self._core, columns)
        inputs = []
        for episode, arrays in zip(episodes, columns, strict=True):
            episode.receipt.refused = False
            inputs.append(EpisodeInput(nest(arrays) | episode.labels, copy=False, receipt=episode.receipt))
        self._core.add(inputs)

    def _back_up_refused(self) -> ReplayStoreError | None:
        """Write each refused episode to its own store, and return the error that says so."""
        refused = [episode for episode in self.waiting if episode.refusal is not None]
        if not refused:
            return None
        for episode in refused:
            if not os.path.exists(episode.backup_path):  # otherwise an earlier, interrupted call wrote it
                run = episode.receipt.run
                split = run.split if run and episode.labels.get("resumed") else episode.labels["split"]
                with staged_writer(episode.backup_path) as writer:
                    writer.add_episodes([nest(episode.columns()) | episode.labels | {"split": split}])
        first = refused[0].refusal
        assert first is not None
        paths = ", ".join(episode.backup_path for episode in refused)
        error = type(first)(f"{first} What was refused is not lost: open it with rs.open, at {paths}.")
        error.__cause__ = first
        return error


def register_early(recorder: object, store_id: str, waiting_values: _WaitingValues) -> None:
    """Note a recorder whose store is empty. The first episode fixes the dtypes, and they must fit its steps too."""
    _early_recorders[id(recorder)] = store_id, weakref.WeakMethod(waiting_values)
    weakref.finalize(recorder, _early_recorders.pop, id(recorder), None)


def early_dtypes(core: WriterCore) -> set[tuple[str, np.dtype[Any]]]:
    """The dtypes of all recorders' uncommitted numbers, with their field names, while the store is empty."""
    seen = set()
    for store_id, reference in list(_early_recorders.values()):
        if store_id == core.store.root.id and not core.store.root.fields and (waiting_values := reference()):
            seen |= {(name, value.dtype) for name, value in waiting_values() if isinstance(value, np.ndarray)}
    return {(name, dtype) for name, dtype in seen if dtype != TEXT}


def widen_first_episode(core: WriterCore, episodes: list[dict[str, Any]]) -> dict[str, Any]:
    """The first of `episodes`, in dtypes that also hold the other episodes and all recorders' uncommitted steps."""
    seen = {(name, values.dtype) for episode in episodes for name, values in episode.items()}
    seen |= early_dtypes(core)
    first = dict(episodes[0])
    for name, values in first.items():
        if core.options().declared_dtype(name) is None and values.dtype != TEXT:
            dtype = np.result_type(*(dtype for other, dtype in seen if other == name and dtype != TEXT))
            with suppress(InvalidTypeError):  # integers too large for a float stay as they are
                first[name] = cast(name, values, dtype, rounding=False)
    return first
