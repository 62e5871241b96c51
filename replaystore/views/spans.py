"""`Spans` lists the episodes, or pieces of episodes, that a dataset holds. Every selection maps spans to spans."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Ints
from replaystore.storage.episode_table import EpisodeTable
from replaystore.storage.format.records import NO_LAST_OBSERVATION, RESUMED, TERMINATED


class Spans:
    """Span `k` is row `rows[k]` of the episode table. If episodes are cut into pieces, `cuts[k]` is (first t, steps).

    Everything else is computed on demand, so ten million episodes cost one array.
    """

    def __init__(self, table: EpisodeTable, rows: Ints, cuts: Ints | None = None) -> None:
        self.table, self.rows, self.cuts = table, rows, cuts

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | NDArray[Any]) -> "Spans":
        cuts = None if self.cuts is None else np.ascontiguousarray(self.cuts[index])
        return Spans(self.table, np.ascontiguousarray(self.rows[index]), cuts)

    def blocks(self, size: int = 1 << 16) -> Iterator["Spans"]:
        return (self[at : at + size] for at in range(0, len(self), size))

    def _take(self, column: NDArray[Any]) -> NDArray[Any]:
        return column.take(self.rows - self.table.first)

    @property
    def ids(self) -> Ints:
        return self._take(self.table.ids)

    @property
    def splits(self) -> NDArray[np.uint16]:
        return self._take(self.table.splits)

    @property
    def first_t(self) -> Ints:
        return np.zeros(len(self), np.int64) if self.cuts is None else self.cuts[:, 0].copy()

    @property
    def episode_steps(self) -> Ints:
        """The length of the whole episode, even for a piece."""
        steps: Ints = self._take(self.table.step_stops) - self._take(self.table.step_starts)
        return steps

    @property
    def steps(self) -> Ints:
        return self.episode_steps if self.cuts is None else self.cuts[:, 1].copy()

    @property
    def total_steps(self) -> int:
        return sum(int(block.steps.sum()) for block in self.blocks())

    @property
    def flags(self) -> NDArray[np.uint8]:
        """A piece that starts late is resumed, and one that ends early is truncated at a real observation."""
        flags = self._take(self.table.flags)
        if self.cuts is not None:
            flags[self.cuts[:, 0] > 0] |= RESUMED
            flags[self.cuts.sum(axis=1) < self.episode_steps] &= RESUMED
        return flags

    @property
    def terminated(self) -> NDArray[np.bool_]:
        return (self.flags & TERMINATED).astype(bool)

    @property
    def resumed(self) -> NDArray[np.bool_]:
        return (self.flags & RESUMED).astype(bool)

    @property
    def lacks_last(self) -> NDArray[np.bool_]:
        """Whether the last stored state is only a copy of the one before."""
        return (self.flags & NO_LAST_OBSERVATION).astype(bool)

    def starts(self, kind: str) -> Ints:
        """Each span's first row in a "step" or "state" field. Each earlier episode has one more state than steps."""
        starts = self._take(self.table.step_starts)
        if self.cuts is not None:
            starts += self.cuts[:, 0]
        return starts + self.rows if kind == "state" else starts

    def counts(self, kind: str, *, with_copy: bool = False) -> Ints:
        """Each span's number of rows. `with_copy` also counts the copy that replaces a missing last observation."""
        if kind == "step":
            return self.steps
        return self.steps + 1 if with_copy else self.steps + ~self.lacks_last


class RowIndex:
    """Numbers the step rows, or the state rows, of some spans from 0, and maps those numbers to stored rows."""

    def __init__(self, spans: Spans, kind: str) -> None:
        self._starts = spans.starts(kind)
        self.offsets = np.concatenate([[0], np.cumsum(spans.counts(kind))])
        self.total = int(self.offsets[-1])

    def runs(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """Where rows [start, stop) are stored, as starts and counts."""
        low = np.searchsorted(self.offsets, start, side="right") - 1
        high = np.searchsorted(self.offsets, stop)
        edges = self.offsets[low : high + 1].clip(start, stop)
        return self._starts[low:high] + edges[:-1] - self.offsets[low:high], np.diff(edges)

    def spans_of(self, numbers: Ints) -> Ints:
        return np.searchsorted(self.offsets, numbers, side="right") - 1

    def stored_rows(self, numbers: Ints) -> Ints:
        spans = self.spans_of(numbers)
        rows: Ints = self._starts[spans] + numbers - self.offsets[spans]
        return rows
