"""Reading what is left of a damaged store. Only checksums decide which rows are good."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array, Ints
from replaystore.errors import DamagedStoreError, InvalidValueError
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.format import documents, records
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.layout import ArrayLayout

MAX_DAMAGED_FILES = 10_000
_TABLE_BLOCK_BYTES = 1 << 20


class Faults(dict[str, str]):
    """The first fault found in each damaged file."""

    def add(self, key: str, fault: str) -> None:
        self.setdefault(key, fault)
        if len(self) > MAX_DAMAGED_FILES:
            first, why = next(iter(self.items()))
            raise DamagedStoreError(
                f"More than {MAX_DAMAGED_FILES:,} files of the store are missing or damaged, the first being {first}, "
                f"which {why}. Fetch or copy the store again."
            )

    def keep_consistent(
        self, layout: ArrayLayout, numbers: Ints, rows: Ints, good: NDArray[np.bool_]
    ) -> tuple[Ints, Ints]:
        """The `good` ones of these rows of a table, after their numbers. Each other row is a fault of its shard."""
        for number in numbers[~good].tolist():
            self.add(layout.key(number // layout.shard_rows), f"contradicts the rest of the store at row {number}")
        return numbers[good], rows[good]

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except DamagedFileError as error:
            self.add(error.key, error.fault)


class SalvageColumn(Column):
    """Wraps a stored column so that a read fails only if its own rows are lost, not if its shard has any damage."""

    def __init__(self, column: StoredColumn) -> None:
        super().__init__(column.dtype, column.shape)
        self.layout = column.layout
        self.source = column.source
        self.first, self.end = column.first, column.end
        self._column = column

    def take(self, rows: Ints) -> Array:
        raise NotImplementedError("a damaged store is streamed, never sampled")

    def read(self, start: int, stop: int) -> Array:
        try:
            return self._column.read(start, stop)
        except DamagedFileError:
            pass
        layout, parts = self.layout, []
        for shard in layout.shards(start, stop):
            base = shard * layout.shard_rows
            low, high = max(start - base, 0), min(stop - base, layout.shard_rows)
            parts.append(self._column.salvage(layout.key(shard), low, high))
        return np.concatenate(parts).view(self.dtype).reshape(-1, *self.shape)


def intact_rows(column: StoredColumn, faults: Faults) -> Iterator[tuple[Ints, Ints]]:
    """Yield (row numbers, rows) in blocks, for the rows of a table that can be read and pass their check."""
    layout = column.layout
    size = max(_TABLE_BLOCK_BYTES // column.row_bytes, 1)
    for shard in layout.shards(column.first, column.end):
        start, stop = max(column.first, shard * layout.shard_rows), _end_of_file(column, shard)
        for at in range(start, stop, size):
            try:
                rows = SalvageColumn(column).read(at, min(at + size, stop))
            except DamagedFileError as error:
                faults.add(error.key, error.fault)
                continue
            good = rows[:, records.CHECK] == records.row_checks(rows, at)
            if not good.all():
                faults.add(layout.key(shard), f"is damaged at row {at + good.argmin()}")
            yield at + np.flatnonzero(good), rows[good]


def is_metadata(text: bytes) -> bool:
    try:
        documents.encode_user_json("metadata", documents.parse_object(text), finite=False)
    except InvalidValueError:
        return False
    return True


def _end_of_file(column: StoredColumn, shard: int) -> int:
    """The row after the last committed one that a raw shard's file is long enough to hold."""
    layout = column.layout
    base = shard * layout.shard_rows

    def too_short(rows: int) -> bool:
        try:
            column.source.require(layout.key(shard), layout.index_bytes + rows * layout.row_bytes)
        except DamagedFileError:
            return True
        return False

    rows = min(column.end - base, layout.shard_rows)
    if too_short(rows):
        rows = 0 if too_short(1) else bisect.bisect(range(1, rows), False, key=too_short)
    return base + rows
