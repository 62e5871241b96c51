"""Clearing away what unfinished commits left, and bringing each array's own `zarr.json` up to date.

Correctness does not depend on this. It frees space, and serves other Zarr tools. The caller holds the lock.
"""

import os
import re

import numpy as np

from replaystore.storage.columns.encoding import open_column
from replaystore.storage.format import documents
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.layout import ABSENT, ENTRY_BYTES, ArrayLayout
from replaystore.storage.format.root import KEY, MAX_BYTES, Root
from replaystore.storage.sources.folder import Folder
from replaystore.storage.system import disk

SHARD = re.compile(r"c\.([0-9]+)(\.0)*")


def tidy(folder: Folder, root: Root, durable: bool) -> None:
    """Remove uncommitted shards and index entries. A writer calls this when it opens and closes a store."""
    if durable:
        disk.sync_path(folder.location)  # a killed writer may have renamed this root without syncing that
    disk.remove(folder.path(KEY + ".new"))
    if not root.fields:
        remove_unlisted_arrays(folder)
    for array, layout in root.layouts.items():
        first, end = root.extent(array)
        kept = range(first // layout.shard_rows, -(-end // layout.shard_rows))
        directory = os.path.dirname(folder.path(layout.key(0)))
        disk.make_folder(directory)  # copying tools drop folders that they take for empty
        for name in os.listdir(directory):
            if name == KEY + ".new" or ((match := SHARD.fullmatch(name)) and int(match[1]) not in kept):
                disk.remove(os.path.join(directory, name))
        if end % layout.shard_rows:
            open_column(folder, root, array).check_shard(end // layout.shard_rows)  # never append to a damaged shard
            _reset_entries(folder, layout, end)
    publish_arrays(folder, root, durable)


def publish_arrays(folder: Folder, root: Root, durable: bool) -> None:
    """Write each array's own `zarr.json`, if it is out of date."""
    for array, layout in root.layouts.items():
        key, data = f"{layout.name}/{KEY}", documents.seal(root.zarr_metadata(array))
        try:
            current = folder.document(key, MAX_BYTES)
        except DamagedFileError:
            current = None
        if current != data:
            disk.replace(folder.path(key), data, durable)


def remove_freed_shards(folder: Folder, root: Root, older: Root) -> None:
    for array, layout in root.layouts.items():
        start = older.extent(array)[0] if older.fields else 0
        for shard in range(start // layout.shard_rows, root.extent(array)[0] // layout.shard_rows):
            disk.remove(folder.path(layout.key(shard)))


def remove_unlisted_arrays(folder: Folder) -> None:
    """Remove the arrays of a first commit that never finished. A folder that holds anything else is not ours."""
    for entry in list(os.scandir(folder.location)):
        if entry.is_dir(follow_symlinks=False):
            names = os.listdir(entry.path)
            only_array_files = all(name in (KEY, KEY + ".new") or SHARD.fullmatch(name) for name in names)
            if only_array_files and _is_ours(folder, entry.name):
                for name in names:
                    disk.remove(os.path.join(entry.path, name))
                os.rmdir(entry.path)


def _is_ours(folder: Folder, name: str) -> bool:
    """False if the folder is a nested store, or an array that another program wrote."""
    data = folder.document(f"{name}/{KEY}", MAX_BYTES) or b""
    document = documents.parse_object(data)
    return document is None or (documents.is_sealed(data) and document.get("node_type") == "array")


def _reset_entries(folder: Folder, layout: ArrayLayout, end: int) -> None:
    """Mark as absent the chunks of the last shard that lie wholly past the committed rows."""
    shard = end // layout.shard_rows
    start = layout.chunks_in(shard, end) * ENTRY_BYTES
    stale = np.flatnonzero(folder.read(layout.key(shard), start, layout.index_bytes - start) != ABSENT)
    if len(stale):
        descriptor = disk.reopen(folder.path(layout.key(shard)))
        try:
            disk.write(descriptor, bytes([ABSENT]) * (int(stale[-1]) + 1), start)
        finally:
            os.close(descriptor)
