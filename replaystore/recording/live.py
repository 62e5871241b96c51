"""What a live sampler reads: the store's episodes, then a recorder's finished ones, then its open ones."""

import threading
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from replaystore._interrupts import reentry_error
from replaystore._messages import counted
from replaystore.dataset import Dataset, core_of, view_of
from replaystore.errors import InvalidTypeError, InvalidValueError, StaleSnapshotError, UnknownNameError
from replaystore.recording.group_commit import GroupCommitter
from replaystore.recording.lane_schema import LaneSchema, same_rows
from replaystore.recording.lanes import COLUMNS, ENV, FIRST_STEP, FLAGS, ID, PLACE, ROW, SPLIT, STEPS, EpisodeLog, Lanes
from replaystore.schema import Field
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.joined import joined
from replaystore.storage.format.root import Root
from replaystore.storage.snapshot import ATTEMPTS
from replaystore.views.spans import Spans
from replaystore.views.view import View, parse_metadata


class LiveTable:
    """Keeps the lanes' log a list of all finished episodes, stored or not, and evicts from it as the ring will.

    A commit changes nothing here: rows are read from the lanes until `compact` moves on to a newer snapshot. So what a
    sampler sees does not depend on when commits happen. Use all but `lock` within `with table.reading():`.
    """

    def __init__(self, lanes: Lanes, schema: LaneSchema, committer: GroupCommitter, lock: threading.RLock) -> None:
        self.lanes = lanes
        self.committer = committer
        self._schema = schema
        self._lock = lock
        self._core = core_of(committer.writer)
        self._view: View | None = None
        self._columns: dict[str, tuple[int, Column | None]] = {}
        self._backups = 0
        self._is_edited = False
        self._root: Root | None = None  # the writer's root when `catch_up` last compared it with the log
        self._evicted_at = -1  # the log's `end_row` when it was last evicted from
        self.compact()

    def reading(self) -> threading.RLock:
        if self._lock._is_owned():  # type: ignore[attr-defined]  # `refuse_reentry`, without the cost of its calls
            raise reentry_error("A live sampler or its recorder")
        return self._lock

    @property
    def fields(self) -> dict[str, Field]:
        """Empty until the store's first episode or the recorder's first step."""
        return self.lanes.fields if self._schema.is_complete else {}

    def column(self, name: str) -> Column:
        """It is valid until `lanes.layouts` changes."""
        assert self._view is not None
        layouts, column = self._columns.get(name, (-1, None))
        if column is None or layouts != self.lanes.layouts:
            column = joined(self._view.column(name) if self._view.fields else None, self.lanes.arrays[name])
            self._columns[name] = self.lanes.layouts, column
        return column

    def catch_up(self) -> None:
        """Evict, and take in any other change to the store that the writer has seen."""
        if self._core.store.root is not self._root:
            with self.committer.lock:
                root = self._core.store.root
                log = self.lanes.log
                expected = log.end_row - (log.count - log.committed)
                is_foreseen = root.end.episodes == expected and self._has_same_rules(root.edits, root.options)
            if not is_foreseen:
                self.compact()
            self._root = root
        if self.lanes.log.end_row != self._evicted_at:
            self._evict()

    def _has_same_rules(self, edits: tuple[int, ...], options: Any) -> bool:
        view = self._view
        if view is None or self._backups != self.committer.backups or edits != view.edits:
            return False
        return (options.keep_episodes, options.keep_steps) == (view.options.keep_episodes, view.options.keep_steps)

    def _evict(self) -> None:
        """The rule of `storage.ring.evict`."""
        assert self._view is not None
        log, options = self.lanes.log, self._view.options
        first = log.first
        if log.count > log.stored:
            if options.keep_episodes is not None:
                first = max(first, int(log.table[ROW, : log.count].searchsorted(log.end_row - options.keep_episodes)))
            if options.keep_steps is not None:
                oldest = log.end_step - options.keep_steps
                first = max(first, int(log.table[FIRST_STEP, : log.count].searchsorted(oldest)))
                may_be_trimmed = first < log.stored and self._is_edited
                if may_be_trimmed and self._view.written_start(log.table.item(ROW, first)) < oldest:
                    first += 1  # a ring counts the steps that were trimmed off, too
            log.first = min(first, log.count - 1)
        self._evicted_at = log.end_row

    def compact(self) -> None:
        """Commit, read finished episodes from the store from now on, and free their rows in the lanes."""
        lanes = self.lanes
        self.committer.commit()
        with self.committer.lock:
            view = self._newest_view()
            log = lanes.log
            is_foreseen = (view.totals.episodes, view.totals.steps) == (log.end_row, log.end_step)
            if is_foreseen and self._has_same_rules(view.edits, view.options):
                self._evict()
            else:
                log = self._log_of(view)
            self._schema.adopt()
            if view.fields and not same_rows(view.fields, lanes.fields):
                if edits := view.field_edits:
                    raise InvalidValueError(
                        f"What is being recorded does not have the store's fields: version {edits[-1].commit} "
                        f"{edits[-1].describe()}. Close the recorder, and make a new one and new samplers."
                    )
                raise InvalidValueError(
                    f"Another writer gave the store the fields {list(view.fields.values())!s:.300}, which do not hold "
                    "what is being recorded, so the two cannot be sampled together. Declare dtypes= for the store."
                )
            self._is_edited = any(view.edits)
            self._view = view
            self._backups = self.committer.backups
            lanes.log = log
            lanes.layouts += 1
            lanes.compact()

    def _newest_view(self) -> View:
        """Its files are mapped at once, since the ring may free some before a sampler reads the others."""
        attempts = ATTEMPTS
        while True:
            view = view_of(self.committer.writer.dataset())
            try:
                for name in view.fields:
                    view.column(name).prepare()
                return view
            except StaleSnapshotError:
                attempts -= 1
                if not attempts:
                    raise

    def _log_of(self, view: View) -> EpisodeLog:
        spans = view.spans
        codes = np.array([self.committer.split_code(name) for name in view.split_names])
        table = np.empty((COLUMNS, len(spans)), np.int64)
        table[PLACE] = table[ENV] = -1
        table[STEPS] = spans.steps
        table[FLAGS] = spans.flags
        table[ID] = spans.ids
        table[SPLIT] = codes[spans.splits]
        table[FIRST_STEP] = spans.starts("step")
        table[ROW] = spans.rows
        return EpisodeLog(table, view.totals.episodes, view.totals.steps)

    def metadata(self, entries: Any) -> list[dict[str, Any]]:
        """The metadata of these entries of the log, which are in ascending order."""
        assert self._view is not None
        log = self.lanes.log
        stored = Spans(self._view.spans.table, log.table[ROW, entries[entries < log.stored]])
        in_memory = (log.metadata[entry - log.stored] for entry in entries[entries >= log.stored].tolist())
        return [*replace(self._view, spans=stored).metadata(), *map(parse_metadata, in_memory)]


class LiveEpisodes:
    """A store's episodes together with those that a recorder has open. Give it to a sampler.

    Get one from `recorder.live()` or `env.live()`.
    """

    def __init__(self, table: LiveTable, split: str | None) -> None:
        known = table.committer.split_names
        if split is not None and (not isinstance(split, str) or split not in known):
            raise UnknownNameError(f"There is no split {split!r}. Choose from: {', '.join(known)}.")
        self.table = table
        self.split = split
        self.split_code = -1 if split is None else known.index(split)

    def dataset(self) -> Dataset:
        """Commit the finished episodes, and return those of the store."""
        self.table.committer.commit()
        data = self.table.committer.writer.dataset()
        if self.split is None:
            return data
        return data.split(self.split) if self.split in view_of(data).split_names else data[:0]

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(
            "Open episodes stay with their recorder, so a live sampler cannot be pickled or copied. Save its "
            "state_dict(), or sample rs.open(path) in the other process."
        )

    def __repr__(self) -> str:
        split = "" if self.split is None else f", split {self.split!r}"
        envs = counted(len(self.table.lanes.heads), "environment")
        return f"<live episodes of {self.table.committer.writer.path!r}, {envs}{split}>"
