"""Gathering the planned rows into arrays, with prefetching while the data is not in the page cache."""

from collections.abc import Collection, Mapping, Sequence
from time import monotonic
from typing import NamedTuple, Protocol

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.schema import Field
from replaystore.storage.columns.base import Affine, Column, Runs
from replaystore.storage.system.memory import major_page_faults

_ROWS_PER_MISS = 200  # one wait for the disk costs about as much as prefetching this many cached rows
_SECONDS_PER_CHECK = 1e-3  # counting page faults is a system call, which would add a tenth to a small warm batch


class FieldReader(Protocol):
    """A `View`, or the table of a live sampler."""

    @property
    def fields(self) -> Mapping[str, Field]: ...
    def column(self, name: str) -> Column: ...


class ColumnRead(NamedTuple):
    column: Column
    rows: Ints  # [groups, batch, ...]
    affine: Affine | None = None


class Gatherer:
    """While the process is reading from the disk, all rows of a batch are requested before the first is copied.

    The disk then works on hundreds of reads at once.
    """

    def __init__(self, prefetch: bool = True) -> None:
        self._may_prefetch = self._cold = prefetch
        self._misses, self._rows = 0, 0
        self._checked_at = 0.0  # in a pickled copy, by the clock of another machine, which may be ahead

    def begin_batch(self) -> None:
        """Start a batch. The data counts as cold if the rows since the last check needed enough disk reads."""
        if self._may_prefetch and (self._cold or abs(monotonic() - self._checked_at) >= _SECONDS_PER_CHECK):
            misses = major_page_faults()
            if self._rows:
                self._cold = (misses - self._misses) * _ROWS_PER_MISS > self._rows
            self._misses, self._rows, self._checked_at = misses, 0, monotonic()

    def skips(self, rows: int) -> bool:
        """Whether the data is warm, so that the caller may read this many rows by itself."""
        if self._cold:
            return False
        self._rows += rows
        return True

    def read(self, column: Column, rows: Ints) -> Array:
        """`gather` of one column."""
        self._rows += rows.size
        if self._cold:
            column.prefetch(rows)
        return column.gather(rows)

    def gather(self, reads: Sequence[ColumnRead]) -> list[Array]:
        for column, rows, _ in reads:
            self._rows += rows.size
            if self._cold:
                column.prefetch(rows)
        return [column.gather(rows, affine) for column, rows, affine in reads]

    def gather_runs(self, reads: Sequence[tuple[Column, Runs, Affine | None]]) -> list[Array]:
        for column, runs, _ in reads:
            self._rows += runs.shape[0] * runs.shape[1]
            if self._cold:
                column.prefetch(runs.rows)
        return [column.gather_runs(runs, affine) for column, runs, affine in reads]

    def gather_once(self, reads: Sequence[ColumnRead], shared: Collection[Column]) -> list[Array]:
        """As `gather`, but all reads of a `shared` column are made as one, so that it decodes no row twice."""
        joined = []
        for column in shared:
            own = [read for read in reads if read.column is column]
            joined.append(own[0]._replace(rows=np.concatenate([read.rows.ravel() for read in own])[None]))
        unused = {read.column: values[0] for read, values in zip(joined, self.gather(joined), strict=True)}
        others = iter(self.gather([read for read in reads if read.column not in unused]))
        results = []
        for column, rows, _ in reads:
            if column in unused:
                values, unused[column] = np.split(unused[column], [rows.size])
                results.append(values.reshape(rows.shape + column.shape))
            else:
                results.append(next(others))
        return results
