"""One commit of a store, opened for reading. It takes no lock, and later commits never change what it shows."""

from dataclasses import replace
from typing import Any

import numpy as np

from replaystore._arrays import Ints
from replaystore.errors import StaleSnapshotError, UnknownNameError
from replaystore.storage.amendments import AMENDED_METADATA, Amendments, amend_records
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.encoded.column import EncodedColumn
from replaystore.storage.columns.encoded.episode import copied_checksum, stream_episode
from replaystore.storage.columns.encoding import open_column
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.episode_table import EpisodeTable, checked_rows, require_good_rows, written_records
from replaystore.storage.format import descriptions, records
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.documents import parse_object
from replaystore.storage.format.records import KeptChecksums
from replaystore.storage.format.root import (
    AMENDMENT_BYTES,
    DELETED,
    EPISODES,
    KEY,
    METADATA,
    STATISTICS,
    Root,
    bytes_array,
)
from replaystore.storage.format.root_file import RootFile
from replaystore.storage.history import History, Mark, follows, replaced_error
from replaystore.storage.sources.base import ByteSource
from replaystore.storage.sources.locations import read_root, read_root_bytes
from replaystore.storage.versions import before_field_edits

_MAX_CHECKED_BYTES = 4 << 20  # of the last episode, per field, when a store is opened
_MAX_UNCHECKED_STEPS = 1 << 22
ATTEMPTS = 100  # a ring buffer may free rows between the reading of its root and of those rows


class Snapshot:
    def __init__(
        self, source: ByteSource, root: Root, older: "Snapshot | None" = None, revision: object = None
    ) -> None:
        """`revision` is that of the file which `root` was just read from, if it is known."""
        self.source, self.root = source, root
        self._file = RootFile(root, b"")  # `open` puts in the one that it read
        self._history: History = History(source, root)
        revision = revision or source.confirm(root.id)
        confirming = source.also_confirming(self._history.confirm_at)  # columns confirm after each read from disk
        self.arrays: dict[str, StoredColumn] = _open_arrays(confirming, root, older)
        newest = self._history.take_marks(self.arrays, revision, older._history if older else None)
        self.columns: dict[str, Column] = dict(self.arrays)  # the same, except that encoded fields are decoded
        for name in root.byte_extents:
            self.columns[name] = EncodedColumn(root, name, self.arrays[name], self.arrays[bytes_array(name)])
        episodes = self.arrays.get(EPISODES)
        self.written: EpisodeTable = EpisodeTable.read(root, episodes, older.written if older else None, newest)
        self.amendments: Amendments = Amendments(root, self.arrays, older.amendments if older else None)
        self._table: EpisodeTable | None = None if len(self.amendments) else self.written
        if self._table is None and older and older._table and older.amendments.end == self.amendments.end:
            self._table = self.written.amended_like(older._table)
        unchanged = older is not None and older.root.end.deleted == root.end.deleted
        self.deletions: Ints = older.deletions if older and unchanged else self._read_deletions()

    @property
    def table(self) -> EpisodeTable:
        """`written`, with the amendments applied. That copies it, so it waits until it is needed."""
        if self._table is None:
            self._table = self.amendments.applied_to(self.written)
        return self._table

    @classmethod
    def open(cls, source: ByteSource, older: "Snapshot | None" = None) -> "Snapshot":
        """The newest commit. What `older` has already read is not read again."""
        attempts = ATTEMPTS
        while True:
            if older is None:
                file, revision = RootFile.parse(read_root_bytes(source), source.location), None
            else:
                data, revision = source.confirmed_root(older.root.id)
                file = older._file.parse_next(data, source.location)
                if file.root.commit == older.root.commit and file.root == older.root:
                    older._history.confirm_at(revision)
                    return older
                if not follows(file.root, older.root):
                    raise replaced_error(source)
            root = file.root
            try:
                snapshot = cls(source, root, older, revision)
                snapshot._file = file
                if older is None:
                    snapshot._check_size()
                if older is None and not source.remote:
                    snapshot._check_last_episode()
                return snapshot
            except (StaleSnapshotError, DamagedFileError):
                attempts -= 1
                if not attempts or not source.live or read_root(source).first == root.first:
                    raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.source, self.root, self._history.marks)

    @property
    def stores(self) -> tuple["Snapshot", ...]:
        """The snapshot of each store, of which only a concat has several."""
        return (self,)

    def at_version(self, version: int) -> "Snapshot":
        """The episodes and fields that the store held at an earlier commit."""
        root = self.root
        self._history.confirm()
        if version > root.commit:
            raise UnknownNameError(f"{self.source.location} has versions 0 to {root.commit}, not {version}.")
        if version < root.last_eviction:
            raise StaleSnapshotError(
                f"The ring buffer has evicted episodes of version {version}. "
                f"Versions {root.last_eviction} to {root.commit} are still complete."
            )
        end = root.first._replace(statistics=root.end.statistics, amendment_bytes=root.end.amendment_bytes)
        end = end._replace(amendments=self.amendments.end_at(version))
        for at, rows in checked_rows(self.arrays.get(EPISODES), end.episodes, root.end.episodes):
            if count := int(np.searchsorted(rows[:, records.COMMIT], version, side="right")):
                last = rows[count - 1].tolist()
                steps = last[records.FIRST_STEP] + last[records.STEPS]
                metadata = last[records.FIRST_BYTE] + last[records.BYTES]
                end = end._replace(episodes=at + count, steps=steps, metadata=metadata)
        later = int(np.count_nonzero(self.deletions[:, records.DELETED_COMMIT] > version))
        try:
            root = before_field_edits(root, version)
        except ValueError as error:
            raise self.source.damaged(KEY, f"has invalid fields at version {version}: {error!s:.300}") from error
        return Snapshot(self.source, replace(root, commit=version, end=end._replace(deleted=root.end.deleted - later)))

    def live_rows(self, start: int = 0, split: int | None = None) -> Ints:
        """The table rows, from `start` on, of the episodes that are not deleted, and have the split of this code."""
        first = self.root.first.episodes
        start = max(start, first)
        if split is None and not len(self.deletions):
            return np.arange(start, self.root.end.episodes)
        count = self.root.end.episodes - start
        keep = np.ones(count, bool) if split is None else self.table.splits[start - first :] == split
        if len(self.deletions):
            deleted = self.deletions[:, records.DELETED_ROW]
            keep[deleted[deleted >= start] - start] = False
        rows: Ints = keep.nonzero()[0]
        rows += start
        return rows

    def trimmed_off(self, rows: Ints) -> Ints:
        """[2, len(rows)]: how many steps each of these episodes has lost at its start, and at its end."""
        table, written, entries = self.table, self.written, rows - self.written.first
        before = table.step_starts[entries] - written.step_starts[entries]
        return np.stack([before, written.step_stops[entries] - table.step_stops[entries]])

    def records(self, rows: Ints, *, as_copied: bool = False) -> Ints:
        """Whole rows of the episode table as they are now: amended, and with the checksums of `root.fields`.

        With `as_copied`, trimmed video has the checksum that it gets in a saved copy.
        """
        if not self.root.fields:
            return np.empty((0, records.FIELD_CHECKSUMS), np.int64)
        found = written_records(self.root, self.arrays, rows)
        if len(self.amendments):
            latest = self.amendments.latest(rows)
            amended = latest >= 0
            amendments, details = self.amendments.read(latest[amended])
            checksums = self.amendments.checksums
            found[amended] = amend_records(self.root, found[amended], amendments, details, checksums, as_copied)
        return found

    def checksum(self, name: str, start: int, stop: int) -> int:
        """The checksum that an episode with these rows of a field has. Nothing is decoded."""
        column = self.columns[name]
        if isinstance(column, EncodedColumn):
            return stream_episode([column.read_encoded(start, stop)])[1]
        return records.checksum(column.blocks(start, stop))

    def kept_checksums(self, name: str, start: int, stop: int) -> KeptChecksums:
        """Those of an episode that is trimmed to these rows of a field. Nothing is decoded."""
        column = self.columns[name]
        stored = self.checksum(name, start, stop)
        if isinstance(column, EncodedColumn) and column.shape:
            return KeptChecksums(stored, copied_checksum([column.read_encoded(start, stop)]))
        return KeptChecksums(stored, stored)

    def metadata(self, episodes: Ints) -> list[dict[str, Any]]:
        """The metadata of episodes, given as their `records`."""
        is_amended = episodes[:, records.FIRST_BYTE] >= AMENDED_METADATA
        if not is_amended.any():
            return self._metadata_in(METADATA, episodes)
        amended = np.flatnonzero(is_amended)
        amended = amended[np.argsort(episodes[amended, records.FIRST_BYTE])]
        moved = episodes[amended]
        moved[:, records.FIRST_BYTE] -= AMENDED_METADATA
        found = self._metadata_in(AMENDMENT_BYTES, moved) + self._metadata_in(METADATA, episodes[~is_amended])
        return [found[k] for k in np.argsort(np.append(amended, np.flatnonzero(~is_amended))).tolist()]

    def _metadata_in(self, array: str, episodes: Ints) -> list[dict[str, Any]]:
        """Neighbours are read together."""
        column = self.arrays.get(array)
        result = []
        data, origin = b"", 0  # the bytes read last, and their offset in the array
        ends = episodes[:, records.FIRST_BYTE] + episodes[:, records.BYTES]
        wanted = episodes[:, [records.ID, records.FIRST_BYTE, records.BYTES, records.METADATA_CHECKSUM]].tolist()
        for k, (episode, start, size, checksum) in enumerate(wanted):
            value: dict[str, Any] | None = {}
            if size and column is not None:
                if not origin <= start <= origin + len(data) - size:
                    near = ends[k : k + 4096]
                    data, origin = column.read(start, int(near[near <= start + (1 << 20)].max())).tobytes(), start
                text = data[start - origin : start - origin + size]
                value = parse_object(text) if records.checksum([text]) == checksum else None
            if value is None:
                raise self.mismatch(array, start, episode)
            result.append(value)
        return result

    def saved_statistics(self, name: str) -> bytes:
        start, size, checksum = self.root.statistics[name]
        data = self.arrays[STATISTICS].read(start, start + size).tobytes()
        if records.checksum([data]) != checksum:
            layout = self.root.layouts[STATISTICS]
            raise self.source.damaged(layout.key(start // layout.shard_rows), f"holds damaged statistics {name!r}")
        return descriptions.statistics_after(data, start, self.root.field_edits)

    def mismatch(self, array: str, row: int, episode: int) -> DamagedFileError:
        layout = self.root.layouts[array]
        if array in self.root.byte_extents:  # the fault may be in either of its arrays
            return self.source.damaged(
                self.root.layouts[bytes_array(array)].name, f"does not match the checksum of episode {episode}"
            )
        return self.source.damaged(
            layout.key(row // layout.shard_rows), f"does not match the checksum of episode {episode}"
        )

    def _read_deletions(self) -> Ints:
        root = self.root
        blocks = [np.empty((0, records.DELETION_COLUMNS), np.int64)]
        for at, rows in checked_rows(self.arrays.get(DELETED), *root.extent(DELETED)):
            targets = rows[:, records.DELETED_ROW]
            require_good_rows(self.arrays[DELETED], at, (targets >= 0) & (targets < root.end.episodes))
            blocks.append(rows)
        return np.concatenate(blocks)

    def _check_size(self) -> None:
        """Some code allocates memory per step. So check a large step count against one field's files first."""
        if self.root.end.steps - self.root.first.steps > _MAX_UNCHECKED_STEPS:
            fields = [self.arrays[name] for name in self.root.fields]
            column = max(fields, key=lambda column: (column.layout.is_raw, column.layout.shard_rows))
            for shard in column.layout.shards(column.first, column.end):
                column.check_shard(shard)

    def _check_last_episode(self) -> None:
        """A copy made during a write can lack the newest rows, with zeros in their place."""
        row = self.root.end.episodes - 1
        if row < self.root.first.episodes:
            return
        record = written_records(self.root, self.arrays, np.array([row]))[0].tolist()
        deleted = row in self.deletions[:, records.DELETED_ROW]
        for checksum, field in zip(record[records.FIELD_CHECKSUMS :], self.root.fields.values(), strict=True):
            start = record[records.FIRST_STEP] + (row if field.kind == "state" else 0)
            if self._checksum_from(field.name, start, skip=deleted) not in (None, checksum):
                raise self.mismatch(field.name, start, record[records.ID])

    def _checksum_from(self, name: str, start: int, skip: bool) -> int | None:
        """The checksum of a field from row `start` on. If that is large, only the last chunk must exist."""
        array, column = self.arrays[name], self.columns[name]
        if skip or (array.end - start) * array.row_bytes > _MAX_CHECKED_BYTES:
            array.read(array.end - 1, array.end)
            return None
        if not isinstance(column, EncodedColumn):
            return records.checksum([array.read(start, array.end)])
        rows = column.read_encoded(start, array.end)
        if rows.stored_size() > _MAX_CHECKED_BYTES:
            column.data.read(column.data.end - 1, column.data.end)
            return None
        return stream_episode([rows])[1]


def _open_arrays(source: ByteSource, root: Root, older: Snapshot | None) -> dict[str, StoredColumn]:
    """Each column keeps what the same array had mapped and checked in `older`, perhaps under another key."""
    if older is not None and older.root.layouts is root.layouts:
        return {array: column.at(source, root, array) for array, column in older.arrays.items()}
    known = {column.layout.name: column for column in older.arrays.values()} if older else {}
    return {
        array: known[layout.name].at(source, root, array) if layout.name in known else open_column(source, root, array)
        for array, layout in root.layouts.items()
    }


def _reopen(source: ByteSource, root: Root, marks: list[Mark] | None = None) -> Snapshot:
    History(source, root, marks or []).confirm()
    try:
        return Snapshot(source, root)
    except DamagedFileError as error:
        if source.live and read_root(source).first != root.first:
            raise StaleSnapshotError(
                f"The ring buffer at {source.location} has freed rows of the snapshot that was pickled. "
                "Call refresh() just before pickling, or open the store again."
            ) from error
        raise
