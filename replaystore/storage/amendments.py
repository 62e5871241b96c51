"""Reading amendments. Each gives the whole new state of one episode, so the last one for an episode wins.

An amendment is a row of two tables. The narrow one is read when a store is opened, and the details only on demand.
"""

import bisect
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import AppendOnlyArray, Ints
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.episode_table import EpisodeTable, checked_rows, require_good_rows, rows_at
from replaystore.storage.format import records
from replaystore.storage.format.documents import MAX_JSON_BYTES
from replaystore.storage.format.records import AMENDED_ROW, Amendment, Detail
from replaystore.storage.format.root import AMENDMENT_BYTES, AMENDMENT_DETAILS, AMENDMENTS, Root

AMENDED_METADATA = 1 << 60  # added to FIRST_BYTE in an amended record, if the metadata is in `_amendment_bytes`
_BLOCK_ROWS = 1 << 14


class Amendments:
    """A snapshot's amendments. Amendment `first + k` is for row `rows[k]` of the episode table."""

    def __init__(self, root: Root, arrays: Mapping[str, StoredColumn], older: "Amendments | None" = None) -> None:
        self._root = root
        self._columns = arrays
        self.first, self.end = root.extent(AMENDMENTS)
        self._moved: dict[int, bool] = {}
        self._index: tuple[int, Ints] | None = None
        self._steps_dtype = np.uint32 if root.end.steps < 1 << 32 else np.int64
        if older is not None and (older.first, older.end, older._steps_dtype) == (
            self.first,
            self.end,
            self._steps_dtype,
        ):
            self._arrays: list[AppendOnlyArray] = older._arrays
            self._index = older._index
        elif older is None or older.end <= self.first or older._steps_dtype != self._steps_dtype:
            self._arrays = self._read(self.first)
        else:
            parts = zip(older._arrays, self._read(older.end), strict=True)
            self._arrays = [old.drop_and_append(self.first - older.first, new.values) for old, new in parts]
        self.rows: Ints = self._arrays[0].values

    def __len__(self) -> int:
        return self.end - self.first

    def _read(self, start: int) -> list[AppendOnlyArray]:
        """The columns after CHECK, from amendment `start` on."""
        dtypes = (np.int64, self._steps_dtype, self._steps_dtype, np.uint16)
        if start == self.end:
            return [AppendOnlyArray(np.empty(0, dtype)) for dtype in dtypes]
        column = self._columns[AMENDMENTS]
        for shard in column.layout.shards(start, self.end):
            column.check_shard(shard)  # before allocating memory for a count that only the root states
        arrays = [AppendOnlyArray.empty(self.end - start, dtype) for dtype in dtypes]
        for at in range(start, self.end, _BLOCK_ROWS):
            block = np.asfortranarray(column.read(at, min(at + _BLOCK_ROWS, self.end)))  # all below goes by column
            require_good_rows(column, at, block[:, records.CHECK] == records.row_checks(block, at))
            require_good_rows(column, at, amendments_in_bounds(self._root, block))
            for array, values in zip(arrays, block.T[1:], strict=True):
                array.values[at - start : at - start + len(block)] = values
        return arrays

    def applied_to(self, written: EpisodeTable) -> EpisodeTable:
        entries, first_t, steps, labels = (array.values for array in self._arrays)
        if written.first:
            kept = entries >= written.first
            entries, first_t, steps, labels = entries[kept] - written.first, first_t[kept], steps[kept], labels[kept]
        flags, splits = (AppendOnlyArray.empty(len(written.ids), dtype) for dtype in (np.uint8, np.uint16))
        merged = written.splits << records.FLAG_BITS | written.flags
        merged[entries] = labels
        np.bitwise_and(merged, (1 << records.FLAG_BITS) - 1, out=flags.values, casting="unsafe")
        np.right_shift(merged, records.FLAG_BITS, out=splits.values)
        arrays = {"flags": flags, "splits": splits}
        if count := np.count_nonzero(steps):  # UNTRIMMED is 0
            if count < len(steps):
                trimmed = np.flatnonzero(steps)
                entries, first_t, steps = entries[trimmed], first_t[trimmed], steps[trimmed]
            arrays["step_starts"], arrays["step_stops"] = self._kept_steps(written, entries, first_t, steps)
        return written.with_amended(arrays)

    def _kept_steps(self, written: EpisodeTable, entries: Ints, first_t: Ints, steps: Ints) -> list[AppendOnlyArray]:
        """Every episode's first step row and stop, after these trims. The table is never read out of order."""
        arrays = [AppendOnlyArray.empty(len(written.ids), np.int64) for _ in range(2)]
        starts, stops = (array.values for array in arrays)
        starts[:] = 0
        starts[entries] = first_t
        starts += written.step_starts
        np.subtract(written.step_stops, starts, out=stops)
        stops[entries] = steps
        stops += starts
        if (outside := np.flatnonzero(stops > written.step_stops)).size:
            require_good_rows(self._columns[AMENDMENTS], self.latest(outside[:1] + written.first), np.zeros(1, bool))
        return arrays

    def latest(self, rows: Ints) -> Ints:
        """The number of the last amendment of each of these table rows, or -1."""
        if not len(self):
            return np.full(len(rows), -1)
        if len(rows) == 1 and self._index is None:  # a writer that edits one episode after another needs no index
            found = np.flatnonzero(self.rows == rows[0])
            return found[-1:] + self.first if len(found) else np.full(1, -1)
        if self._index is None:
            base = max(int(self.rows.min()), self._root.first.episodes) - 1
            numbers = np.full(max(int(self.rows.max()) - base, 0) + 2, -1)  # both ends stand for all other rows
            numbers[np.maximum(self.rows - base, 0)] = np.arange(self.first, self.end)
            numbers[0] = -1
            self._index = base, numbers
        base, numbers = self._index
        return numbers.take(rows - base, mode="clip")

    def read(self, numbers: Ints) -> tuple[Ints, Ints]:
        """These amendments' rows of both tables."""
        column = self._columns[AMENDMENT_DETAILS]
        details = rows_at(column, numbers)
        good = details_in_bounds(self._root, details) & (details[:, AMENDED_ROW] == self.rows[numbers - self.first])
        require_good_rows(column, numbers, good)
        return rows_at(self._columns[AMENDMENTS], numbers), details

    def checksums(self, details: Ints) -> list[bytes]:
        """The checksums of the fields of trimmed episodes, for `amend_records`."""
        column = self._columns[AMENDMENT_BYTES]
        found = pieces(column, details[:, Detail.CHECKSUMS : Detail.END_BYTE])
        for start, piece in zip(details[:, Detail.CHECKSUMS].tolist(), found, strict=True):
            if piece is None:
                raise column.source.damaged(column.layout.key(start // column.layout.shard_rows), "is damaged")
        return [piece or b"" for piece in found]

    def details_from(self, start: int) -> Iterator[Ints]:
        return (rows for _, rows in checked_rows(self._columns.get(AMENDMENT_DETAILS), start, self.end))

    def moved_rows_since(self, start: int) -> bool:
        """Whether any amendment from `start` on trimmed an episode, or gave it to another split."""
        moved = records.CHANGED_STEPS | records.CHANGED_SPLIT
        if start not in self._moved:
            self._moved[start] = any((rows[:, Detail.CHANGED] & moved).any() for rows in self.details_from(start))
        return self._moved[start]

    def end_at(self, version: int) -> int:
        """How many amendments had been made at that version."""

        def commit_of(number: int) -> int:
            return int(rows_at(self._columns[AMENDMENT_DETAILS], np.array([number]))[0, Detail.COMMIT])

        return bisect.bisect(range(self.end), version, self.first, key=commit_of)


def amendments_in_bounds(root: Root, rows: Ints) -> NDArray[np.bool_]:
    """Which amendments stay inside the store. Whether each stays inside its episode is left to the caller."""
    unsigned = rows.view(np.uint64)  # so that a negative number is too large
    good: NDArray[np.bool_] = unsigned[:, AMENDED_ROW] < root.end.episodes
    good &= unsigned[:, Amendment.FIRST_T] < root.end.steps
    good &= unsigned[:, Amendment.STEPS] <= root.end.steps
    good &= unsigned[:, Amendment.LABELS] < len(root.splits) << records.FLAG_BITS
    return good


def details_in_bounds(root: Root, details: Ints) -> NDArray[np.bool_]:
    first, end = root.extent(AMENDMENT_BYTES)

    def inside(column: int) -> NDArray[np.bool_]:
        start, size = details[:, column], details[:, column + 1]
        fits: NDArray[np.bool_] = (size >= 0) & (size <= MAX_JSON_BYTES) & (start >= first) & (start <= end - size)
        fits |= start == records.AS_WRITTEN
        return fits

    good: NDArray[np.bool_] = (details[:, Detail.COMMIT] >= 0) & (details[:, Detail.COMMIT] <= root.commit)
    good &= (details[:, Detail.END_BYTE] >= first) & (details[:, Detail.END_BYTE] <= end)
    return good & inside(Detail.METADATA) & inside(Detail.CHECKSUMS)


def pieces(column: Column, places: Ints) -> list[bytes | None]:
    """The bytes at each (start, size, checksum), or None where they do not match it."""
    order = np.argsort(places[:, 0])
    starts, sizes, checksums = places[order].T
    data = column.read_runs(starts, sizes).tobytes()
    found: list[bytes | None] = [None] * len(places)
    at = 0
    for k, size, checksum in zip(order.tolist(), sizes.tolist(), checksums.tolist(), strict=True):
        piece = data[at : at + size]
        found[k] = piece if records.checksum([piece]) == checksum else None
        at += size
    return found


def amend_records(
    root: Root,
    rows: Ints,
    amendments: Ints,
    details: Ints,
    checksums: Callable[[Ints], list[bytes]],
    as_copied: bool = False,
) -> Ints:
    """Records as they were written, changed by one amendment each. `checksums` takes some rows of `details`."""
    rows = rows.copy()
    is_cut = amendments[:, Amendment.STEPS] != records.UNTRIMMED
    rows[is_cut, records.FIRST_STEP] += amendments[is_cut, Amendment.FIRST_T]
    rows[is_cut, records.STEPS] = amendments[is_cut, Amendment.STEPS]
    rows[:, records.SPLIT], rows[:, records.FLAGS] = np.divmod(amendments[:, Amendment.LABELS], 1 << records.FLAG_BITS)
    relabelled = details[:, Detail.METADATA] != records.AS_WRITTEN
    metadata = details[relabelled, Detail.METADATA : Detail.CHECKSUMS] + (AMENDED_METADATA, 0, 0)
    rows[relabelled, records.FIRST_BYTE : records.FIELD_CHECKSUMS] = metadata
    trimmed = details[:, Detail.CHECKSUMS] != records.AS_WRITTEN
    if trimmed.any():
        size = 16 * len(root.stored)  # an episode that was deleted has none for the fields added since
        data = b"".join(piece[:size].ljust(size, b"\0") for piece in checksums(details[trimmed]))
        by_number = np.frombuffer(data, np.int64).reshape(-1, len(root.stored), 2)[:, :, int(as_copied)]
        rows[trimmed, records.FIELD_CHECKSUMS :] = by_number[:, [root.stored[name].number for name in root.fields]]
    return rows
