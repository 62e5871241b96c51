"""The part of the episode table that stays in memory, checked row by row before any kernel sees it."""

import copy
import itertools
import operator
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import AppendOnlyArray, Ints
from replaystore.errors import StorageError
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.format import records
from replaystore.storage.format.documents import MAX_JSON_BYTES
from replaystore.storage.format.root import EPISODES, Root, checksums_array

_KEPT = ((records.ID, np.int64), (records.FIRST_STEP, np.int64), (records.FLAGS, np.uint8), (records.SPLIT, np.uint16))
_FEW_ROWS = 32


class EpisodeTable:
    """Entry k describes table row `first + k`. Its steps are the rows from `step_starts` up to `step_stops`."""

    def __init__(self, first: int, arrays: list[AppendOnlyArray], ascending: bool, metadata_end: int) -> None:
        self.first = first
        self._arrays = arrays
        self._metadata_end = metadata_end
        self.ascending = ascending  # whether ids rise with the rows, as they do unless a selection was saved
        self.ids: Ints = arrays[0].values
        self.step_starts: Ints = arrays[1].values[:-1]
        self.step_stops: Ints = arrays[1].values[1:]
        self.flags: NDArray[np.uint8] = arrays[2].values
        self.splits: NDArray[np.uint16] = arrays[3].values
        self._amended: dict[str, AppendOnlyArray] = {}  # the attributes that amendments have changed

    def amended_like(self, older: "EpisodeTable") -> "EpisodeTable":
        """This table with the changes of the `older` one, which must be all that there are. Nothing is copied."""
        kept = max(older.first + len(older.ids) - self.first, 0)
        drop = len(older.ids) - kept
        return self.with_amended(
            {name: old.drop_and_append(drop, getattr(self, name)[kept:]) for name, old in older._amended.items()}
        )

    def with_amended(self, arrays: dict[str, AppendOnlyArray]) -> "EpisodeTable":
        """A copy in which the attributes of these names have other values."""
        table = copy.copy(self)
        table._amended = arrays
        vars(table).update((name, array.values) for name, array in arrays.items())
        return table

    def rows_of(self, ids: Ints) -> Ints:
        """The table row of each id, or -1."""
        if not len(self.ids):
            return np.full(len(ids), -1)
        if self.ascending:
            entries = np.searchsorted(self.ids, ids).clip(max=len(self.ids) - 1)
        else:
            found = np.append(np.flatnonzero(np.isin(self.ids, ids)), 0)
            found = found[np.argsort(self.ids[found])]
            entries = found.take(np.searchsorted(self.ids[found], ids), mode="clip")
        return np.where(self.ids[entries] == ids, entries + self.first, -1)

    @classmethod
    def read(
        cls, root: Root, column: StoredColumn | None, older: "EpisodeTable | None" = None, newest: bytes = b""
    ) -> "EpisodeTable":
        """The table at `root`. Only the rows that `older` lacks are read. `newest` are its last rows, unchecked."""
        if older is None or older.first + len(older.ids) <= root.first.episodes:
            arrays = _read_rows(root, column, root.first.episodes, root.first.steps, root.first.metadata)
            ids = arrays[0].values
            ascending = bool((ids[1:] > ids[:-1]).all())
            if column is not None and not ascending and (np.diff(np.sort(ids)) == 0).any():
                raise column.source.damaged(column.layout.name, "lists an episode id twice")
            return cls(root.first.episodes, arrays, ascending, root.end.metadata)
        start = older.first + len(older.ids)
        ends = older._arrays[1].values.item(-1), older._metadata_end
        count = root.end.episodes - start
        parts: Sequence[Any] | None = None
        if column is not None and 0 < count <= _FEW_ROWS and count * column.row_bytes <= len(newest):
            rows = struct.iter_unpack(f"<{column.shape[0]}q", newest[-count * column.row_bytes :])
            parts = _columns_of_few(root, rows, start, *ends)
        if parts is not None:
            ascending = all(map(operator.lt, (older.ids.item(-1), *parts[0]), parts[0]))
        else:
            ids, steps, flags, splits = (array.values for array in _read_rows(root, column, start, *ends))
            parts = ids, steps[1:], flags, splits
            ascending = bool((ids > np.append(older.ids[-1], ids[:-1])).all())
        drops = itertools.repeat(root.first.episodes - older.first)
        arrays = list(map(AppendOnlyArray.drop_and_append, older._arrays, drops, parts))
        return cls(root.first.episodes, arrays, ascending and older.ascending, root.end.metadata)


def checked_rows(column: StoredColumn | None, start: int, stop: int) -> Iterator[tuple[int, Ints]]:
    """Yield (first row number, rows) in blocks, from a table with a CHECK column. An empty store has no `column`."""
    if column is None:
        return
    size = max((1 << 20) // column.row_bytes, 1)
    for at in range(start, stop, size):
        rows = column.read(at, min(at + size, stop))
        require_good_rows(column, at, rows[:, records.CHECK] == records.row_checks(rows, at))
        yield at, rows


def rows_at(column: StoredColumn, numbers: Ints) -> Ints:
    """These rows, in any order, of a table with a CHECK column."""
    order = np.argsort(numbers)
    rows = np.empty((len(numbers), *column.shape), np.int64)
    rows[order] = column.read_runs(numbers[order], np.ones_like(numbers))
    require_good_rows(column, numbers, rows[:, records.CHECK] == records.row_checks(rows, numbers))
    return rows


def written_records(root: Root, arrays: Mapping[str, StoredColumn], numbers: Ints) -> Ints:
    """These rows of the episode table as they were written, but with the checksums of today's fields."""
    rows = arrays[EPISODES].read_runs(numbers, np.ones_like(numbers))
    if not root.field_edits:
        return rows
    columns = [rows[:, : records.FIELD_CHECKSUMS]]
    for name in root.fields:
        if root.stored[name].is_added:
            columns.append(rows_at(arrays[checksums_array(name)], numbers)[:, 1])
        else:
            columns.append(rows[:, records.FIELD_CHECKSUMS + root.stored[name].number])
    return np.ascontiguousarray(np.column_stack(columns))


def require_good_rows(column: StoredColumn, numbers: Ints | int, good: NDArray[np.bool_]) -> None:
    """Raise an error that names the first bad row, if any. `numbers` are the rows' numbers, or the first one."""
    if not good.all():
        row = numbers + int(good.argmin()) if isinstance(numbers, int) else int(numbers[good.argmin()])
        raise column.source.damaged(column.layout.key(row // column.layout.shard_rows), f"is damaged at row {row}")


def rows_in_bounds(root: Root, columns: Ints) -> NDArray[np.bool_]:
    """Which rows of the episode table, given transposed, stay inside the store."""
    limits = (
        (records.ID, 0, root.next_id - 1),
        (records.FIRST_STEP, root.first.steps, root.end.steps),
        (records.STEPS, 1, root.end.steps),
        (records.FLAGS, 0, 7),
        (records.SPLIT, 0, len(root.splits) - 1),
        (records.COMMIT, 0, root.commit),
        (records.FIRST_BYTE, root.first.metadata, root.end.metadata),
        (records.BYTES, 0, MAX_JSON_BYTES),
    )
    good: NDArray[np.bool_] = columns[records.FIRST_STEP] + columns[records.STEPS] <= root.end.steps
    good &= columns[records.FIRST_BYTE] + columns[records.BYTES] <= root.end.metadata
    for index, low, high in limits:
        good &= (columns[index] >= low) & (columns[index] <= high)
    return good


def _columns_of_few(root: Root, rows: Iterable[tuple[int, ...]], start: int, step: int, byte: int) -> list[Any] | None:
    """The ids, step stops, flags and splits of rows that `_read_rows` would accept, or None. Quicker for a few."""
    kept = []
    for number, row in enumerate(rows, start):
        check, episode, first_step, steps, flags, split, commit, first_byte, size = row[: records.METADATA_CHECKSUM]
        if not (
            check == records.row_check(row, number)
            and 0 <= episode < root.next_id
            and first_step == step >= root.first.steps
            and steps >= 1
            and 0 <= flags <= 7
            and 0 <= split < len(root.splits)
            and 0 <= commit <= root.commit
            and first_byte == byte >= root.first.metadata
            and 0 <= size <= MAX_JSON_BYTES
        ):
            return None
        step += steps
        byte += size
        kept.append((episode, step, flags, split))
    return list(zip(*kept, strict=True)) if step == root.end.steps and byte == root.end.metadata else None


def _read_rows(root: Root, column: StoredColumn | None, start: int, step: int, byte: int) -> list[AppendOnlyArray]:
    """Rows from `start` on, whose steps and metadata must run without a gap from `step` and `byte` to the end."""
    count = root.end.episodes - start
    if column is not None:
        for shard in column.layout.shards(start, root.end.episodes):
            column.check_shard(shard)  # before allocating memory for a count that only the root states
    try:
        arrays = [AppendOnlyArray.empty(count + (index == records.FIRST_STEP), dtype) for index, dtype in _KEPT]
    except MemoryError as error:
        raise StorageError(f"The store lists {count:,} episodes, more than fit in memory at 19 bytes each.") from error
    if column is not None:
        for at, rows in checked_rows(column, start, root.end.episodes):
            columns = np.ascontiguousarray(rows[:, : records.METADATA_CHECKSUM].T)
            ends = columns[records.FIRST_STEP] + columns[records.STEPS]
            byte_ends = columns[records.FIRST_BYTE] + columns[records.BYTES]
            good = rows_in_bounds(root, columns) & (columns[records.FIRST_STEP] == np.append(step, ends[:-1]))
            require_good_rows(column, at, good & (columns[records.FIRST_BYTE] == np.append(byte, byte_ends[:-1])))
            step, byte = int(ends[-1]), int(byte_ends[-1])
            for array, (index, _) in zip(arrays, _KEPT, strict=True):
                array.values[at - start : at - start + len(rows)] = columns[index]
        if (step, byte) != (root.end.steps, root.end.metadata):
            raise column.source.damaged(column.layout.name, "lists fewer steps, or less metadata, than the root has")
    arrays[1].values[-1] = step
    return arrays
