"""The one gather that turns planned rows into arrays, and knows whether they have to come from the disk."""

import resource
from collections.abc import Sequence
from typing import NamedTuple

from replaystore._arrays import Array, Ints
from replaystore.storage.columns.base import Affine, Column

_ROWS_PER_MISS = 200  # asking for a row that is in memory costs about this much less than waiting for one that is not


class Read(NamedTuple):
    column: Column
    rows: Ints  # [groups, batch, ...]
    affine: Affine | None = None


class Reader:
    """While the process is reading from the disk, all rows of a batch are requested before the first is copied.

    The disk then works on hundreds of reads at once. When the data is in memory, this costs one system call a batch.
    """

    def __init__(self, watch: bool = True) -> None:
        self._watch, self.cold = watch, watch
        self._misses, self._rows = 0, 0

    def begin(self) -> None:
        """Judge from the disk reads since the last batch began."""
        if self._watch:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            misses = usage.ru_majflt + usage.ru_inblock // 8
            if self._rows:
                self.cold = (misses - self._misses) * _ROWS_PER_MISS > self._rows
            self._misses, self._rows = misses, 0

    def gather(self, reads: Sequence[Read]) -> list[Array]:
        for column, rows, _ in reads:
            self._rows += rows.size
            if self.cold:
                column.prefetch(rows)
        return [column.gather(rows, affine) for column, rows, affine in reads]
