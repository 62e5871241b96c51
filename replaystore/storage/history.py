"""Noticing that a store no longer holds a snapshot's commits, although it has the same id.

That happens when a backup is put in the store's place, and is then written to.
"""

from collections.abc import Mapping
from typing import NamedTuple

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


class Mark(NamedTuple):
    """The checksum of some rows in one shard of one of the tables."""

    array: str
    start: int
    stop: int
    checksum: int


class History:
    """Checksums of a snapshot's newest table rows. Each row covers its episode's place, commit number and data."""

    def __init__(
        self, source: ByteSource, root: Root, marks: list[Mark] | None = None, older: "History | None" = None
    ) -> None:
        self._source = source
        self._root = root
        tables = [EPISODES, DELETED, AMENDMENT_DETAILS, *map(checksums_array, root.fields if root.field_edits else ())]
        arrays = [array for array in tables if source.live and array in root.layouts and root.extent(array)[1]]
        self._columns = {array: RawColumn(source, root, array) for array in arrays}
        if older is not None:
            inherit_columns(self._columns, older._columns)
        self._confirmed: object = None  # the revision of the root file at which the marks last matched
        if marks is None:
            self._confirmed = source.confirm(root.id)
            marks = [mark for array in self._columns for mark in self._newest_marks(array)]
        self.marks = marks

    def _newest_marks(self, array: str) -> list[Mark]:
        column = self._columns[array]
        first = max(column.first, column.end - NEWEST_ROWS)
        size = column.layout.shard_rows
        shards = column.layout.shards(first, column.end)[-2:] if first < column.end else ()
        return [self._mark(array, max(first, shard * size), min(column.end, (shard + 1) * size)) for shard in shards]

    def _mark(self, array: str, start: int, stop: int) -> Mark:
        return Mark(array, start, stop, records.checksum([self._columns[array].read(start, stop)]))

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
        try:
            if self._mark(mark.array, mark.start, mark.stop) == mark:
                return True
            list(checked_rows(self._columns[mark.array], mark.start, mark.stop))  # raises if the cause is damage
            return False
        except StaleSnapshotError:  # a ring buffer freed these rows
            return follows(read_root(self._source), self._root)
        except DamagedFileError:
            if follows(read_root(self._source), self._root):
                raise
            return False


def inherit_columns(columns: Mapping[str, StoredColumn], older: Mapping[str, StoredColumn]) -> None:
    """Let each column reuse what the same array had mapped in an earlier snapshot, perhaps under another key."""
    by_name = {column.layout.name: column for column in older.values()}
    for column in columns.values():
        if column.layout.name in by_name:
            column.inherit(by_name[column.layout.name])


def follows(root: Root, older: Root) -> bool:
    """Whether `root` can be a later commit of the same store, as far as the two roots show."""
    grown = all(a >= b for a, b in zip(root.first + root.end, older.first + older.end, strict=True))
    if root.first.episodes >= older.end.episodes:  # a ring buffer evicted all the older episodes
        grown = grown and root.first.steps >= older.end.steps and root.first.metadata >= older.end.metadata
    if root.field_edits[: len(older.field_edits)] != older.field_edits:
        return False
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
