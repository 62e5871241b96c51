"""Reading what is left of a damaged store. Checksums decide what is right here, not indexes or file sizes."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from replaystore._arrays import Array, Bytes, Ints
from replaystore.errors import DamagedStoreError
from replaystore.storage.columns import zstd_codec
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.format import records
from replaystore.storage.format.layout import ENTRY_BYTES
from replaystore.storage.sources.base import DamagedFileError

MAX_DAMAGED_FILES = 10_000
_TABLE_BLOCK_BYTES = 1 << 20


class Faults(dict[str, str]):
    """The first fault found in each damaged file."""

    def note(self, key: str, fault: str) -> None:
        self.setdefault(key, fault)
        if len(self) > MAX_DAMAGED_FILES:
            first, why = next(iter(self.items()))
            raise DamagedStoreError(
                f"More than {MAX_DAMAGED_FILES:,} files of the store are missing or damaged, the first being {first}, "
                f"which {why}. Fetch or copy the store again."
            )

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except DamagedFileError as error:
            self.note(error.key, error.fault)


class SalvageColumn(Column):
    """A stored column that refuses only the very rows it cannot get, rather than every row of a damaged shard."""

    def __init__(self, column: StoredColumn) -> None:
        super().__init__(column.dtype, column.shape)
        self.layout, self._column, self._source = column.layout, column, column.source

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
            parts.append(self._rows(layout.key(shard), max(start - base, 0), min(stop - base, layout.shard_rows)))
        return np.concatenate(parts).view(self.dtype).reshape(-1, *self.shape)

    def _rows(self, key: str, start: int, stop: int) -> Bytes:
        layout = self.layout
        if not layout.compressed:
            return self._source.read(key, layout.index_bytes + start * self.row_bytes, (stop - start) * self.row_bytes)
        chunks = range(start // layout.chunk_rows, -(-stop // layout.chunk_rows))
        data = np.concatenate([self._chunk(key, chunk) for chunk in chunks])
        return data[start % layout.chunk_rows * self.row_bytes :][: (stop - start) * self.row_bytes]

    def _chunk(self, key: str, chunk: int) -> Bytes:
        entry = self._source.read(key, chunk * ENTRY_BYTES, ENTRY_BYTES).view(np.int64).reshape(1, 2)
        decoded = None
        if zstd_codec.plausible_entries(self.layout, entry):
            decoded = zstd_codec.decompress([self._source.read(key, *entry[0].tolist())], self.layout.chunk_bytes)
        if decoded is None:
            raise self._source.damaged(key, f"has lost its chunk {chunk}")
        return decoded[0]


def intact_rows(column: StoredColumn, faults: Faults) -> Iterator[tuple[Ints, Ints]]:
    """The rows of a self-checking array that are there and pass their check, in blocks: their numbers, and them."""
    layout, size = column.layout, max(_TABLE_BLOCK_BYTES // column.row_bytes, 1)
    for shard in layout.shards(column.first, column.end):
        start, stop = max(column.first, shard * layout.shard_rows), _end_of_file(column, shard)
        for at in range(start, stop, size):
            try:
                rows = SalvageColumn(column).read(at, min(at + size, stop))
            except DamagedFileError as error:
                faults.note(error.key, error.fault)
                continue
            good = rows[:, records.CHECK] == records.row_checks(rows, at)
            if not good.all():
                faults.note(layout.key(shard), f"is damaged at row {at + good.argmin()}")
            yield at + np.flatnonzero(good), rows[good]


def _end_of_file(column: StoredColumn, shard: int) -> int:
    """The row after the last committed one that a raw shard's file is long enough to hold."""
    layout, base = column.layout, shard * column.layout.shard_rows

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
