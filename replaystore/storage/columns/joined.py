"""A stored column joined to an array in memory, so that one batch can read rows of both."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.errors import OutOfRangeError
from replaystore.schema import TEXT
from replaystore.storage.columns.base import Column, MemoryColumn, PageTable
from replaystore.storage.columns.raw import InPlaceColumn, RawColumn
from replaystore.storage.system.memory import address_of

IN_MEMORY = 1 << 60  # row `IN_MEMORY + k` is row k of the array. No store has so many rows
_NO_PAGES = np.zeros(1, np.int64)


def joined(stored: Column | None, memory: Array) -> Column:
    """`memory` is contiguous, and has the rows of `stored`, which is None for an empty store. It is not copied."""
    if isinstance(stored, RawColumn | None) and memory.dtype != TEXT:
        return JoinedRawColumn(stored, memory)
    in_memory = MemoryColumn(memory, np.array([IN_MEMORY]), np.array([0]))
    return in_memory if stored is None else JoinedColumn(stored, in_memory)


class JoinedColumn(Column):
    def __init__(self, stored: Column, in_memory: Column) -> None:
        super().__init__(stored.dtype, stored.shape)
        self._stored = stored
        self._in_memory = in_memory

    def take(self, rows: Ints) -> Array:
        is_in_memory = rows >= IN_MEMORY
        values = self._stored.take(np.where(is_in_memory, -1, rows))
        values[is_in_memory] = self._in_memory.take(rows[is_in_memory])
        return values

    def resized(self, size: tuple[int, int]) -> Column:
        return JoinedColumn(self._stored.resized(size), self._in_memory.resized(size))

    def prefetch(self, rows: Ints) -> None:
        self._stored.prefetch(rows[rows < IN_MEMORY])


class JoinedRawColumn(InPlaceColumn):
    """The kernels read both parts in one call."""

    def __init__(self, stored: RawColumn | None, memory: Array) -> None:
        super().__init__(memory.dtype, memory.shape[1:])
        self._stored = stored
        self._memory = memory
        bounds = [0, 0, 0, self.row_bytes] if stored is None else stored._bounds
        self._bounds = np.array([*bounds, IN_MEMORY, IN_MEMORY + len(memory), address_of(memory)])

    def _run(self, kernel: Callable[..., bool], rows: Ints, *arguments: Any) -> None:
        stored = self._stored
        mapped = None if stored is None else stored._resident
        pages = _NO_PAGES if mapped is None else mapped.addresses
        if len(pages) and kernel(rows, pages, self._bounds, *arguments):
            return
        if stored is not None:
            mapped = stored.map_rows(rows[rows < IN_MEMORY])
            if kernel(rows, mapped.addresses, self._bounds, *arguments):
                return
        raise OutOfRangeError("A row was asked for that is neither stored nor in memory.")

    def prefetch(self, rows: Ints) -> None:
        if self._stored is not None:
            self._stored.prefetch(rows[rows < IN_MEMORY])

    def page_table(self) -> PageTable | None:
        if self._stored is None:
            return PageTable(self._bounds, _NO_PAGES, self)
        table = self._stored.page_table()
        return None if table is None else PageTable(self._bounds, table.pages, (self, table))
