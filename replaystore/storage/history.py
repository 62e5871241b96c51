"""Noticing that a store no longer holds a snapshot's commits, although it has the same id.

That happens when a backup is put in the store's place, and is then written to.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from xxhash import xxh3_64_intdigest

from replaystore.errors import StaleSnapshotError
from replaystore.storage.columns.raw import RawColumn
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.episode_table import checked_rows
from replaystore.storage.format import records
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.root import AMENDMENT_DETAILS, DELETED, EPISODES, Root, checksums_array
from replaystore.storage.sources.base import ByteSource
from replaystore.storage.sources.locations import read_root

NEWEST_ROWS = 256  # comparing all rows would make a refresh cost as much as opening the store
_SPARE_ROWS = 16  # read before those, so that the marks of a snapshot a few episodes ago need no read of their own
_TABLES = (EPISODES, DELETED, AMENDMENT_DETAILS)


class Mark(NamedTuple):
    """The checksum of some rows in one shard of one of the tables."""

    array: str
    start: int
    stop: int
    checksum: int


class History:
    """Checksums of a snapshot's newest table rows. Each row covers its episode's place, commit number and data."""

    def __init__(self, source: ByteSource, root: Root, marks: Sequence[Mark] = ()) -> None:
        self._source = source
        self._root = root
        self.marks = list(marks)
        self._columns: dict[str, RawColumn] = {}  # its own, since reading the snapshot's would call `confirm_at` again
        self._confirmed: object = None  # the revision of the root file at which the marks last matched

    def take_marks(self, arrays: Mapping[str, StoredColumn], revision: object, older: "History | None") -> bytes:
        """Mark the newest rows, and confirm `older` from the same reads. Return some last rows of the episode table.

        `revision` is one that the root file had before this call.
        """
        root = self._root
        tables = _TABLES + tuple(map(checksums_array, root.fields)) if root.field_edits else _TABLES
        known = older.marks if older else []
        marks: list[Mark] = []
        found: list[Mark] = []  # those of `known` that the same reads show to be unchanged
        episodes = b""
        for array in tables if self._source.live else ():
            column = arrays.get(array)
            if column is not None and column.first < column.end:
                rows = _mark_newest(array, cast(RawColumn, column), known, marks, found)
                episodes = rows if array == EPISODES else episodes
        if len(found) < len(marks):  # otherwise every read has shown that it was of the same store
            self._source.confirm(root.id)
        if older and found != known and not all(older._still_matches(mark) for mark in known if mark not in found):
            raise replaced_error(self._source)
        self.marks = marks
        self._confirmed = revision
        return episodes

    def confirm(self) -> None:
        """Raise `StaleSnapshotError` unless the store still has these commits."""
        self.confirm_at(self._source.confirm(self._root.id))

    def confirm_at(self, revision: object) -> None:
        """`confirm`, given what the source's own `confirm` returned. Rows are read only if the root file changed."""
        if revision != self._confirmed:
            if not all(map(self._still_matches, self.marks)):
                raise replaced_error(self._source)
            self._confirmed = revision

    def _still_matches(self, mark: Mark) -> bool:
        if mark.array not in self._columns:
            self._columns[mark.array] = RawColumn(self._source, self._root, mark.array)
        column = self._columns[mark.array]
        try:
            if records.checksum([column.read(mark.start, mark.stop)]) == mark.checksum:
                return True
            list(checked_rows(column, mark.start, mark.stop))  # raises if the cause is damage
            return False
        except StaleSnapshotError:  # a ring buffer freed these rows
            return follows(read_root(self._source), self._root)
        except DamagedFileError:
            if follows(read_root(self._source), self._root):
                raise
            return False


def _mark_newest(array: str, column: RawColumn, known: list[Mark], marks: list[Mark], found: list[Mark]) -> bytes:
    """Add to `marks` for the last two shards, and to `found` those `known` that match. Return the last read."""
    size, width = column.layout.shard_rows, column.row_bytes
    start = max(column.first, column.end - NEWEST_ROWS, ((column.end - 1) // size - 1) * size)
    while start < column.end:
        base = start - start % size
        low, stop = max(start - _SPARE_ROWS, base, column.first), min(column.end, base + size)
        data = column.unconfirmed_bytes(low, stop)
        rows = memoryview(data)
        marks.append(Mark(array, start, stop, records.signed(xxh3_64_intdigest(rows[(start - low) * width :]))))
        for old in known:
            if old.array == array and low <= old.start and old.stop <= stop:
                digest = xxh3_64_intdigest(rows[(old.start - low) * width : (old.stop - low) * width])
                if records.signed(digest) == old.checksum:
                    found.append(old)
        start = stop
    return data


def follows(root: Root, older: Root) -> bool:
    """Whether `root` can be a later commit of the same store, as far as the two roots show."""
    grown = all(map(operator.ge, root.first + root.end, older.first + older.end))
    if root.first.episodes >= older.end.episodes:  # a ring buffer evicted all the older episodes
        grown = grown and root.first.steps >= older.end.steps and root.first.metadata >= older.end.metadata
    if root.field_edits[: len(older.field_edits)] != older.field_edits:
        return False
    if older.byte_extents:
        byte_ends = {root.stored[name].number: end for name, (_, end) in root.byte_extents.items()}
        grown = grown and all(
            byte_ends.get(older.stored[name].number, 0) >= end for name, (_, end) in older.byte_extents.items()
        )
    same_splits = root.splits[: len(older.splits)] == older.splits
    same_arrays = root.layouts == older.layouts or set(older.layouts.values()) <= set(root.layouts.values())
    return root.id == older.id and grown and same_splits and same_arrays


def replaced_error(source: ByteSource) -> StaleSnapshotError:
    return StaleSnapshotError(
        f"The store at {source.location} was replaced by another, or restored from a backup. Open it again."
    )
