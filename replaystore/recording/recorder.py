"""`Recorder`, which builds episodes one step at a time."""

import json
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

import numpy as np

from replaystore._arguments import flag, integer
from replaystore._interrupts import deferred, refuse_reentry
from replaystore._messages import counted
from replaystore._nesting import is_under
from replaystore.dataset import Writer, core_of
from replaystore.dataset.runs import Receipt, Run
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.recording.background import (
    NO_EPISODE,
    NO_STEPS,
    NOTHING_TO_DISCARD,
    NOTHING_TO_FINISH,
    BackgroundRecording,
    merged_metadata,
)
from replaystore.recording.lane_calls import SingleCalls, VectorCalls
from replaystore.recording.live import LiveEpisodes
from replaystore.recording.outbox import LEFT_OUT, FinishedEpisode, Outbox, add_note_once, register_early
from replaystore.recording.step_schema import Row, State, StepSchema, flat_copies, with_fields
from replaystore.storage.format.root import check_label
from replaystore.views.view import encode_metadata

_BOOLS = frozenset({bool, np.bool_})
_NO_BACKGROUND = "{} keeps episodes in memory, and background=True spools them to the disk. Use only one."
_NO_FLUSH = "In the background, steps are on the disk within a second and an episode is never cut. Leave out {}."


class Recorder:
    """Gathers steps in memory, and commits each episode to `writer` when it ends.

    Values are checked and copied when they are given. A call that is refused changes nothing.

    `reset`, `close` and closing the writer store an unfinished episode as truncated. So does the end of the recorder's
    or the writer's `with` block. But if the block raises anything other than an invalid-value error of this library,
    the unfinished episode is left out. If a finished episode's commit was interrupted, each of those calls retries it.

    A finished episode that the store refuses, as when another process has fixed other dtypes first, is written to a
    store of its own, `STORE.refused-*`, which the error names. To avoid that, declare `dtypes=` for the store.

    Args:
        flush_every: `flush` whenever this many steps are waiting.
        background: for a loop that must keep time, as a robot's does. Threads encode the steps, spool them beside the
            store and commit each episode, and the call that ends one returns a `Future` of its id. `close` waits for
            all commits. An episode that an exception or a kill cuts short is kept for `writer.recover`. If the threads
            are 0.6 s or 128 MiB behind, `step` warns and waits. A failure raises at the next call, and in the `Future`.
            Video is encoded with no look-ahead, so it is somewhat larger than that of `add_episode`.
            It plays at the right speed only if the store has `attrs["fps"]`.
        num_envs: record this many environments at once, with a row for each in every value. `reset` then also takes
            a list of `metadata` and a `reset_mask`. Where `step` ends an episode, its `observation` starts the next,
            and `final_observations=` ends this one. Without that, the episode lacks its last observation.
            A further state field, such as `battery=`, has its `final_battery=`. The metadata and the split hold until
            an environment's next `reset`. Finished episodes are committed in groups: within a second, and at `flush`
            and `close`. So `step` returns no ids, and a failed commit is raised by the next call.
    """

    def __init__(
        self, writer: Writer, *, flush_every: int | None = None, background: bool = False, num_envs: int | None = None
    ) -> None:
        self._outbox = Outbox(writer)
        self._core = core_of(writer)
        self._flush_every = math.inf if flush_every is None else integer("flush_every", flush_every)
        self._schema = StepSchema.of_store(self._core)
        self._start: State | None = None  # the state before the waiting steps; None between episodes
        self._rows: list[Row] = []
        self._labels: dict[str, Any] = {}
        self._run = Run()
        if flag("background", background) and flush_every is not None:
            raise InvalidValueError(_NO_FLUSH.format("flush_every"))
        if background and num_envs is not None:
            raise InvalidValueError(_NO_BACKGROUND.format("num_envs"))
        self._lanes: VectorCalls | SingleCalls | None = None
        if num_envs is not None:
            self._lanes = VectorCalls(writer, integer("num_envs", num_envs, 1, 1 << 24), flush_every)
        self._background = BackgroundRecording(self._core) if background else None
        if self._schema is None:
            register_early(self, self._core.store.root.id, self._waiting_values)

    def reset(
        self,
        observation: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        split: str | None = None,
        **state_fields: Any,
    ) -> None:
        """Start an episode. Each of `state_fields` describes `observation`, and must be given to every `step` too."""
        if self._lanes:
            self._lanes.reset(observation, metadata, split, state_fields)
            return
        self._core.open_store()
        labels = {
            "metadata": json.loads(encode_metadata(metadata) or "{}"),
            "split": None if split is None else check_label("split", split),
        }
        start = flat_copies(with_fields({"observations": observation}, state_fields))
        if not any(is_under(name, "observations") for name in start):
            raise InvalidValueError(f"reset() needs an observation, not {observation!r:.80}.")
        if self._background:
            self._background.reset(start, labels)
            return
        if self._start and (known := self._schema_of_store() or (self._schema if self._rows else None)):
            known.check_start(start)  # refuse it before the episode in progress is ended
        self.close()
        schema = self._schema_of_store()
        start = schema.check_start(start) if schema else start
        run = Run()
        self._core.on_close[self._finish] = None
        self._schema = schema
        self._labels = labels
        self._run = run
        self._start = start

    def _schema_of_store(self) -> StepSchema | None:
        """`StepSchema.of_store`, which is made anew only if the store's fields have changed."""
        schema = self._schema
        if schema and schema.is_final and schema.field_edits == len(self._core.store.root.field_edits):
            return schema
        return StepSchema.of_store(self._core)

    def step(
        self,
        action: Any,
        reward: Any,
        observation: Any,
        terminated: bool = False,
        truncated: bool = False,
        **fields: Any,
    ) -> int | Future[int] | None:
        """Add the step that took `action`, earned `reward` and led to `observation`. If that commits, return the id.

        A field that `reset` was given describes the new observation; any other describes the step. A string makes a
        text field, and a value of None counts as absent, so `action` or `reward` may be None throughout.
        If `terminated` and `truncated` are both true, the episode counts as terminated.
        """
        if self._lanes:
            return self._lanes.step(action, reward, observation, terminated, truncated, fields)
        start = self._start
        if type(terminated) not in _BOOLS or type(truncated) not in _BOOLS:
            terminated, truncated = flag("terminated", terminated), flag("truncated", truncated)
        if start is None:
            if self._background:
                return self._background.step(action, reward, observation, terminated, truncated, fields)
            self._core.open_store()
            raise InvalidValueError(NO_EPISODE)
        if self._schema:
            row = self._schema.row(action, reward, observation, fields)
        else:
            step = with_fields({"actions": action, "rewards": reward, "observations": observation}, fields)
            schema = StepSchema.of_store(self._core) or StepSchema.of_first_step(self._core, start, step)
            row = schema.row(action, reward, observation, fields)
            checked = schema.check_start(start)
            if self._start is start:  # here and below: false if a signal handler has ended the episode
                self._start = start = checked
                self._schema = schema
        if terminated or truncated:
            refuse_reentry(self._outbox.lock, "The recorder")
            with self._outbox.lock:
                if self._start is start:
                    receipt = self._move_to_outbox([row], terminated, resume=False)
                    self._outbox.commit()
                    return receipt.id
        elif self._start is start:
            self._rows.append(row)
            return self.flush() if len(self._rows) >= self._flush_every else None
        # A signal handler has flushed or closed the recorder meanwhile, so `row` may not fit any more.
        return self.step(action, reward, observation, terminated, truncated, **fields)

    def finish(self, *, terminated: bool = False, metadata: Mapping[str, Any] | None = None) -> int | Future[int]:
        """End the episode after its last step, and return its id. `metadata` is merged over that of `reset`."""
        terminated = flag("terminated", terminated)
        if self._lanes:
            return self._lanes.finish(terminated, metadata)
        if self._background:
            return self._background.finish(terminated, metadata)
        refuse_reentry(self._outbox.lock, "The recorder")
        with self._outbox.lock:
            if not self._rows:
                raise InvalidValueError(NOTHING_TO_FINISH if self._start is None else NO_STEPS)
            self._labels = self._labels | {"metadata": merged_metadata(self._labels["metadata"], metadata)}
            receipt = self._move_to_outbox([], terminated, resume=False)
            self._outbox.commit()
        return receipt.planned_id

    def discard(self) -> None:
        """Drop the episode in progress. What `flush` has committed of it stays."""
        if self._lanes:
            self._lanes.discard()
            return
        if self._background:
            self._background.discard()
            return
        refuse_reentry(self._outbox.lock, "The recorder")
        with self._outbox.lock:
            if self._start is None:
                raise InvalidValueError(NOTHING_TO_DISCARD)
            self._start = None
            self._rows = []
            self._core.on_close.pop(self._finish, None)

    def flush(self) -> int | None:
        """Commit the steps so far, if any, as a truncated episode, and return its id.

        The steps that follow form a resumed episode, in the same split.
        """
        if self._background:
            raise InvalidValueError(_NO_FLUSH.format("flush()"))
        return self._lanes.flush() if self._lanes else self._end(resume=True)

    def live(self, split: str | None = None) -> LiveEpisodes:
        """The store's episodes and the open ones, or those of a split. A sampler of these sees each step at once.

        From now on an episode gets its id and its split when it starts, so ids may have gaps. Finished episodes are
        committed in groups: within a second, at `flush` and `close`, and before an edit through the same writer.

        An open episode has a transition once `n_step` steps have followed it, and a window once it is whole. Windows
        with `per_episode` wait for its end. Goals come from its steps so far. An item never changes, except that it
        gains `truncations` if its episode is cut off there, and that a lossy field is exact until it leaves memory.
        The same seed and calls give the same batches whenever commits happen, if nothing else writes to the store.
        """
        if self._background:
            raise InvalidValueError(_NO_BACKGROUND.format("live()"))
        if not self._lanes:
            self._move_to_lanes()
        assert self._lanes
        return self._lanes.recorder.live(split)

    def _move_to_lanes(self) -> None:
        refuse_reentry(self._outbox.lock, "The recorder")
        with self._outbox.lock:
            self._outbox.commit()
            lanes = SingleCalls(self._outbox.writer, None if self._flush_every == math.inf else int(self._flush_every))
            with deferred():
                if self._start:
                    columns = self._schema.columns(self._start, self._rows) if self._schema and self._rows else {}
                    split = self._run.split if self._labels.get("resumed") else self._labels["split"]
                    lanes.take_over(self._start, columns, self._labels | {"split": split})
                self._lanes = lanes
                self._start = None
                self._rows = []
                self._core.on_close.pop(self._finish, None)

    def close(self) -> None:
        """Commit an unfinished episode as truncated. The writer stays open."""
        if self._lanes:
            self._lanes.recorder.close()
        if self._background:
            self._background.close(None)
        self._end()

    def _finish(self, error: BaseException | None) -> None:
        """Close, at the end of a `with` block that `error` may have ended."""
        if self._lanes:
            self._lanes.recorder.close(error)
        if self._background:
            self._background.close(error)
        refuse_reentry(self._outbox.lock, "The recorder")
        if error is not None and self._rows and not isinstance(error, InvalidValueError):
            self._start = None
            self._rows = []
            add_note_once(error, LEFT_OUT)
        with self._outbox.lock:
            self._move_to_outbox([], terminated=False, resume=False)
        self._outbox.finish(error)

    def _end(self, *, resume: bool = False) -> int | None:
        refuse_reentry(self._outbox.lock, "The recorder")
        with self._outbox.lock:
            receipt = self._move_to_outbox([], terminated=False, resume=resume)
            self._outbox.commit()
            if resume:
                self._adopt_fields_of_store()
        return receipt.id

    def _move_to_outbox(self, last: list[Row], terminated: bool, resume: bool) -> Receipt:
        """Move the waiting steps and `last` to the outbox, as one episode. The caller holds the outbox's lock."""
        receipt = Receipt(self._run)
        rows = self._rows + last
        if self._start and self._schema and rows:
            labels = self._labels | {"terminated": terminated}
            episode = FinishedEpisode(self._schema, self._start, rows, labels, receipt)
            reached = self._schema.state_after(rows[-1]) if resume else None
            self._core.on_close[self._outbox.finish] = None  # first, so that closing the writer commits all that waits
            self._outbox.waiting += [episode]  # no calls in these assignments, so an interrupt cannot duplicate steps
            self._rows = []
            self._start = reached
            self._labels = self._labels | {"resumed": True}
        if not resume:
            self._start = None
            self._core.on_close.pop(self._finish, None)
        return receipt

    def _adopt_fields_of_store(self) -> None:
        """After a flush, check further steps against the fields that the store has by now."""
        if self._start and self._schema and not self._schema.is_final and (schema := StepSchema.of_store(self._core)):
            with suppress(InvalidValueError, InvalidTypeError):  # the next commit refuses the episode, and backs it up
                self._start = schema.check_start(self._start)
                self._schema = schema

    def _waiting_values(self) -> Iterator[tuple[str, Any]]:
        schema, rows = self._schema, self._rows.copy()
        yield from (self._start or {}).items()
        if schema:
            for row in rows:
                yield from zip(schema.slots, row, strict=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._finish(error)

    def __repr__(self) -> str:
        if self._background:
            return repr(self._background)
        state = "no episode in progress" if self._start is None else f"{counted(len(self._rows), 'step')} waiting"
        return f"<Recorder into {self._outbox.writer.path!r}, {self._lanes.describe() if self._lanes else state}>"
