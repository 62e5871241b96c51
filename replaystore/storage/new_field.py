"""The arrays of a field that is being added. They are written in a hidden folder of the store, without its lock."""

import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore._interrupts import contextmanager
from replaystore.schema import Field, is_encoded, row_bytes
from replaystore.storage import amending, recovery
from replaystore.storage.columns.appender import Appender
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.storage.columns.encoded.episode import append_episode, copied_checksum, stream_episode
from replaystore.storage.columns.encoding import appender_from
from replaystore.storage.commit import Commit
from replaystore.storage.format import records
from replaystore.storage.format.records import KeptChecksums
from replaystore.storage.format.root import Root, bytes_array, checksums_array
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.sources.folder import Folder
from replaystore.storage.store import Store, translating_errors
from replaystore.storage.system import disk
from replaystore.storage.system.locks import try_lock

Blocks = Sequence[Array | EncodedRows]


class NewField:
    """Takes the rows of every episode as it was written, in the order of the table. `end` is the next table row."""

    def __init__(self, folder: Folder, root: Root, field: Field, choice: str) -> None:
        self._folder = folder
        self.field = field
        self._choice = choice
        self._is_state = field.kind == "state"
        edited = root.with_field_edit(added=field)
        arrays = [checksums_array(field.name), field.name, bytes_array(field.name)]
        self._layouts = {array: edited.layouts[array] for array in arrays if array in edited.layouts}
        self._appenders: dict[str, Appender] = {}
        self._kept: dict[int, tuple[int, int, KeptChecksums]] = {}  # for a trimmed episode, after its first t and steps
        self.end = -1

    def catch_up_with(self, root: Root) -> None:
        """Start at the first episode. If a ring buffer has evicted all that were written since, start again."""
        if self.end >= root.first.episodes:
            return
        name = self.field.name
        starts = {checksums_array(name): root.first.episodes, bytes_array(name): 0}
        starts[name] = root.first.steps + self._is_state * root.first.episodes
        with translating_errors(self._folder.location):
            for array, layout in self._layouts.items():
                disk.make_folder(self._folder.path(layout.name))
                self._appenders[array] = appender_from(self._folder, layout, starts[array])
        self.end = root.first.episodes

    def add(self, steps: int, first_t: int, blocks: Blocks) -> None:
        """Add an episode that was written with `steps` steps. `blocks` are its rows from `first_t` on, if any.

        Rows that were trimmed off, and all those of a deleted episode, are filler.
        """
        count = sum(map(len, blocks))
        after = steps + self._is_state - first_t - count
        if count and (first_t or after):
            self._kept[self.end] = first_t, count - self._is_state, self._checksums(blocks)
        padded: Iterable[Any] = itertools.chain(self._filler(first_t), blocks, self._filler(after))
        appender = self._appenders[self.field.name]
        checksums = self._appenders[checksums_array(self.field.name)]
        with translating_errors(self._folder.location):
            if is_encoded(self.field):
                checksum = append_episode(padded, appender, self._appenders[bytes_array(self.field.name)])
            else:
                checksum = records.checksum(_adding(appender, padded))
            row = np.array([[0, checksum]], np.int64)
            row[:, records.CHECK] = records.row_checks(row, self.end)
            checksums.add(row)
        self.end += 1

    def _checksums(self, blocks: Sequence[Any]) -> KeptChecksums:
        if is_encoded(self.field):
            return KeptChecksums(stream_episode(blocks)[1], copied_checksum(blocks))
        checksum = records.checksum(blocks)
        return KeptChecksums(checksum, checksum)

    def _filler(self, count: int) -> Iterator[Array | EncodedRows]:
        """Zeros, or in an encoded field an empty file."""
        field = self.field
        size = max(BLOCK_BYTES // row_bytes(field), 1)
        for part in (min(size, count - at) for at in range(0, count, size)):
            if is_encoded(field):
                yield EncodedRows.from_files(field.compression, [b""] * part, field.shape, field.dtype, field.name)
            else:
                yield np.zeros((part, *field.shape), field.dtype)

    def sync(self) -> None:
        """Sync what is written so far, so that other writers need not wait for that."""
        with translating_errors(self._folder.location):
            disk.sync_tree(self._folder.location)

    def add_to(self, commit: Commit, snapshot: Snapshot) -> None:
        """Move the arrays into the store. They must cover all the episodes of `snapshot`, which is the newest."""
        name = self.field.name
        for appender in self._appenders.values():
            appender.finish()
        commit.edit_fields(added=self.field, choice=self._choice)
        root = commit.root
        layouts = {array: replace(layout, name=root.layouts[array].name) for array, layout in self._layouts.items()}
        extents = {name: (0, self._appenders[bytes_array(name)].end)} if is_encoded(self.field) else {}
        root = commit.root = replace(root, layouts=root.layouts | layouts, byte_extents=root.byte_extents | extents)
        store = snapshot.source
        assert isinstance(store, Folder)
        recovery.remove_unfinished_edits(store, snapshot.root)
        for array, layout in self._layouts.items():  # the checksums first, since they mark the others as ours
            os.rename(self._folder.path(layout.name), store.path(layouts[array].name))
            disk.sync_path(store.location)
            recovery.remove_other_shards(store, root, array)
        amending.add_checksums(commit, snapshot, name, self._trimmed_checksums(Snapshot(store, root, snapshot)))

    def _trimmed_checksums(self, snapshot: Snapshot) -> dict[int, KeptChecksums]:
        """By table row. The rows are read only for an episode that was trimmed after they were written."""
        table = snapshot.table
        rows = snapshot.live_rows()
        trimmed_off = snapshot.trimmed_off(rows)
        is_trimmed = trimmed_off.any(axis=0)
        checksums = {}
        for row, first_t in zip(rows[is_trimmed].tolist(), trimmed_off[0, is_trimmed].tolist(), strict=True):
            start, stop = int(table.step_starts[row - table.first]), int(table.step_stops[row - table.first])
            if row in self._kept and self._kept[row][:2] == (first_t, stop - start):
                checksums[row] = self._kept[row][2]
            else:
                shift = self._is_state * row
                checksums[row] = snapshot.kept_checksums(self.field.name, start + shift, stop + shift + self._is_state)
        return checksums


def _adding(appender: Appender, blocks: Iterable[Array]) -> Iterator[Array]:
    for block in blocks:
        appender.add(block)
        yield block


@contextmanager
def staging_folder(store: Store) -> Iterator[Folder]:
    """A folder that is removed at the end. It is locked until then, so a writer can tell if its owner was killed."""
    location = store.folder.location
    path = os.path.join(location, recovery.STAGING + uuid.uuid4().hex)
    descriptors: list[int] = []
    try:
        with store.commit():  # for the lock, so that no writer finds the folder before it is locked
            disk.make_folder(path)
            descriptors.extend(map(os.open, [path], [os.O_RDONLY | os.O_DIRECTORY]))
            try_lock(descriptors[0])
        yield Folder(path)
    finally:
        try:
            with translating_errors(location), disk.locked(location):  # another writer may be syncing every file
                shutil.rmtree(path, ignore_errors=True)
        finally:
            list(map(os.close, descriptors))
