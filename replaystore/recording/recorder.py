"""Episodes, a step at a time."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

import numpy as np

from replaystore._arguments import flag, integer
from replaystore._interrupts import refuse_reentry
from replaystore._nesting import is_under
from replaystore.dataset import Writer
from replaystore.dataset.runs import Receipt, Run
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.recording import first_dtypes
from replaystore.recording.outbox import Finished, Outbox
from replaystore.recording.step_schema import Row, State, StepSchema, copied, joined
from replaystore.storage.format.root import check_label
from replaystore.views.view import encode_metadata

_BOOLS = frozenset({bool, np.bool_})
_LEFT_OUT = "The recording's finished episodes are stored. Its unfinished steps were left out."


class Recorder:
    """Gathers steps in memory, and commits each episode to `writer` when it ends.

    Values are checked and copied when they are given. A call that is refused changes nothing.

    `reset`, `close` and closing the writer store an unfinished episode as truncated. So does the end of a `with` block,
    the recorder's or the writer's, unless an exception other than a refusal ends it: then that episode is left out.
    A finished episode whose commit was interrupted waits, and each of those calls commits it.

    Args:
        flush_every: `flush` whenever this many steps are waiting.
    """

    def __init__(self, writer: Writer, *, flush_every: int | None = None) -> None:
        if not isinstance(writer, Writer):
            raise InvalidTypeError(f"Recording needs a writer, from rs.create or rs.append, not {writer!r:.80}.")
        self._writer = writer
        self._flush_every = math.inf if flush_every is None else integer("flush_every", flush_every)
        self._layout = StepSchema.of_store(writer)
        self._start: State | None = None  # the state before the waiting steps; None between episodes
        self._rows: list[Row] = []
        self._labels: dict[str, Any] = {}
        self._run = Run()
        self._outbox = Outbox(writer)
        if self._layout is None:
            first_dtypes.register(self)

    def reset(
        self,
        observation: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        split: str | None = None,
        **state_fields: Any,
    ) -> None:
        """Start an episode. Each of `state_fields` describes `observation`, and must be given to every `step` too."""
        self._writer._open_store()
        labels = {
            "metadata": json.loads(encode_metadata(metadata) or "{}"),
            "split": None if split is None else check_label("split", split),
        }
        start = copied(joined({"observations": observation}, state_fields))
        if not any(is_under(name, "observations") for name in start):
            raise InvalidValueError(f"reset() needs an observation, not {observation!r:.80}.")
        if self._layout and (self._layout.settled or self._rows) and self._start:
            self._layout.start(start)  # refuse it before the episode in progress is ended
        self.close()
        layout = self._layout if self._layout and self._layout.settled else StepSchema.of_store(self._writer)
        start = layout.start(start) if layout else start
        run = Run()
        self._writer._unfinished[self._finish] = None
        self._layout = layout
        self._labels = labels
        self._run = run
        self._start = start

    def step(
        self,
        action: Any,
        reward: Any,
        observation: Any,
        terminated: bool = False,
        truncated: bool = False,
        **fields: Any,
    ) -> int | None:
        """Add the step that took `action`, earned `reward` and led to `observation`. If that commits, return the id.

        A field that `reset` was given describes the new observation; any other describes the step. A step that is both
        terminated and truncated terminated.
        """
        start = self._start
        if start is None:
            self._writer._open_store()
            raise InvalidValueError("No episode is in progress. Call reset() first, and again after each episode ends.")
        if type(terminated) not in _BOOLS or type(truncated) not in _BOOLS:
            terminated, truncated = flag("terminated", terminated), flag("truncated", truncated)
        if self._layout:
            row = self._layout.row(action, reward, observation, fields)
        else:
            step = joined({"actions": action, "rewards": reward, "observations": observation}, fields)
            layout = StepSchema.of_store(self._writer) or StepSchema.of_first_step(self._writer, start, step)
            row = layout.row(action, reward, observation, fields)
            checked = layout.start(start)
            if self._start is start:
                self._start = start = checked
                self._layout = layout
        if terminated or truncated:
            refuse_reentry(self._outbox.lock, "The recorder")
            with self._outbox.lock:
                if self._start is start:
                    receipt = self._hand_over([row], terminated, go_on=False)
                    self._outbox.commit()
                    return receipt.id
        elif self._start is start:
            self._rows.append(row)
            return self.flush() if len(self._rows) >= self._flush_every else None
        # A signal handler has flushed or closed the recorder meanwhile, so `row` may not fit any more.
        return self.step(action, reward, observation, terminated, truncated, **fields)

    def flush(self) -> int | None:
        """Commit the steps so far, if any, as a truncated episode, and return its id.

        The rest is a resumed episode, in the same split.
        """
        return self._end(go_on=True)

    def close(self) -> None:
        """Commit an unfinished episode as truncated. The writer stays open."""
        self._end()

    def _finish(self, error: BaseException | None) -> None:
        """Close, at the end of a `with` block that `error` may have ended."""
        refuse_reentry(self._outbox.lock, "The recorder")
        if error is not None and self._rows and not isinstance(error, InvalidValueError):
            self._start = None
            self._rows = []
            if _LEFT_OUT not in getattr(error, "__notes__", ()):
                error.add_note(_LEFT_OUT)
        with self._outbox.lock:
            self._hand_over([], terminated=False, go_on=False)
        self._outbox.finish(error)

    def _end(self, *, go_on: bool = False) -> int | None:
        refuse_reentry(self._outbox.lock, "The recorder")
        with self._outbox.lock:
            receipt = self._hand_over([], terminated=False, go_on=go_on)
            self._outbox.commit()
            if go_on:
                self._adopt_fields_of_store()
        return receipt.id

    def _hand_over(self, last: list[Row], terminated: bool, go_on: bool) -> Receipt:
        """Move the waiting steps and `last` to the outbox, as one episode. The caller holds the outbox's lock."""
        receipt = Receipt(self._run)
        rows = self._rows + last
        if self._start and self._layout and rows:
            episode = Finished(self._layout, self._start, rows, self._labels | {"terminated": terminated}, receipt)
            reached = self._layout.state_after(rows[-1]) if go_on else None
            self._outbox.expect()
            self._outbox.waiting += [episode]  # no call from here on: the steps are in one place, whatever interrupts
            self._rows = []
            self._start = reached
            self._labels = self._labels | {"resumed": True}
        if not go_on:
            self._start = None
            self._writer._unfinished.pop(self._finish, None)
        return receipt

    def _adopt_fields_of_store(self) -> None:
        """After a flush, check further steps against the fields that the store has by now."""
        if self._start and self._layout and not self._layout.settled and (layout := StepSchema.of_store(self._writer)):
            with suppress(InvalidValueError, InvalidTypeError):  # the next commit refuses it, and keeps its steps
                self._start = layout.start(self._start)
                self._layout = layout

    def _waiting_values(self) -> Iterator[tuple[str, Any]]:
        layout, rows = self._layout, self._rows.copy()
        yield from (self._start or {}).items()
        if layout:
            for row in rows:
                yield from layout.named(row)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._finish(error)

    def __repr__(self) -> str:
        state = "no episode in progress" if self._start is None else f"{len(self._rows):,} steps waiting"
        return f"<Recorder into {self._writer.path!r}, {state}>"
