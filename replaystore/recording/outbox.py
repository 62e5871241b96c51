"""Finished episodes on their way into the store. Each is committed exactly once, however often that is interrupted."""

import os
import threading
from dataclasses import dataclass
from typing import Any

from replaystore._interrupts import refuse_reentry
from replaystore._nesting import nest
from replaystore.dataset import Writer
from replaystore.dataset.opening import building
from replaystore.dataset.runs import Receipt
from replaystore.dataset.validation import EpisodeInput
from replaystore.errors import ReplayStoreError
from replaystore.recording.first_dtypes import widened
from replaystore.recording.step_schema import Row, State, StepSchema

_NOT_STORED = "A finished episode of the recording could not be stored."


@dataclass(eq=False)
class Finished:
    layout: StepSchema
    start: State
    rows: list[Row]
    labels: dict[str, Any]
    receipt: Receipt
    refusal: ReplayStoreError | None = None
    aside: str = ""  # the store that holds it instead, if it was refused

    def columns(self) -> dict[str, Any]:
        return self.layout.columns(self.start, self.rows)


class Outbox:
    """Several recorders may share one. While it is `holding`, their episodes gather for a single commit."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.waiting: list[Finished] = []
        self.holding = False
        self.lock = threading.RLock()  # held while an episode is ended or committed

    def expect(self) -> None:
        """Call this before adding to `waiting`, so that closing the writer commits it."""
        self.writer._unfinished[self.finish] = None

    def finish(self, error: BaseException | None) -> None:
        """Commit, at the end of a `with` block that `error` may have ended."""
        refuse_reentry(self.lock, "The recorder")
        if error is None or self.writer._store.usable:
            self.commit()
        elif any(episode.receipt.id is None for episode in self.waiting) and _NOT_STORED not in getattr(
            error, "__notes__", ()
        ):
            error.add_note(_NOT_STORED)
        if not self.waiting:
            self.writer._unfinished.pop(self.finish, None)

    def _uncommitted(self) -> list[Finished]:
        return [episode for episode in self.waiting if episode.receipt.id is None and episode.refusal is None]

    def commit(self) -> None:
        """Empty the outbox. An episode that is refused goes into a store of its own, and the error says where."""
        if self.holding or not self.waiting:
            return
        with self.lock:
            while todo := self._uncommitted():
                try:
                    self._add(todo)
                except ReplayStoreError as error:
                    culprit = next((episode for episode in todo if episode.receipt.refused), None)
                    if culprit is None:
                        raise
                    culprit.aside = f"{self.writer.path}.refused-{os.urandom(4).hex()}"
                    culprit.refusal = error
            if stored := [episode for episode in self.waiting if episode.refusal is None]:
                self._committed(stored)
            refusal = self._set_aside()
            self.waiting = []
            self.writer._unfinished.pop(self.finish, None)
        if refusal is not None:
            raise refusal

    def _committed(self, episodes: list[Finished]) -> None:
        """For subclasses. After an interrupt it may be called again with the same episodes."""

    def _add(self, episodes: list[Finished]) -> None:
        columns = [episode.columns() for episode in episodes]
        if not self.writer._open_store().root.fields:
            columns[0] = widened(self.writer, columns)
        offers = []
        for episode, arrays in zip(episodes, columns, strict=True):
            episode.receipt.refused = False
            offers.append(EpisodeInput(nest(arrays) | episode.labels, copy=False, receipt=episode.receipt))
        self.writer._add(offers)

    def _set_aside(self) -> ReplayStoreError | None:
        """Write each refused episode to its own store, and return the error that says so."""
        refused = [episode for episode in self.waiting if episode.refusal is not None]
        if not refused:
            return None
        for episode in refused:
            if not os.path.exists(episode.aside):  # else an earlier, interrupted call wrote it
                run = episode.receipt.run
                split = run.split if run and episode.labels.get("resumed") else episode.labels["split"]
                with building(episode.aside) as writer:
                    writer.add_episodes([nest(episode.columns()) | episode.labels | {"split": split}])
        first = refused[0].refusal
        assert first is not None
        places = ", ".join(episode.aside for episode in refused)
        error = type(first)(f"{first} What was refused is not lost: open it with rs.open, at {places}.")
        error.__cause__ = first
        return error
