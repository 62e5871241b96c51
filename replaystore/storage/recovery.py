"""Clearing away what unfinished commits left, and bringing each array's own `zarr.json` up to date.

Correctness does not depend on this. It frees space, and serves other Zarr tools. The caller holds the lock.
"""

import os
import re
import shutil
from collections.abc import Iterable

import numpy as np

from replaystore.storage.columns.encoding import open_column
from replaystore.storage.format import documents
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.layout import ABSENT, ENTRY_BYTES, ArrayLayout
from replaystore.storage.format.root import (
    AMENDMENT_BYTES,
    AMENDMENT_DETAILS,
    AMENDMENTS,
    CHECKSUMS_SUFFIX,
    KEY,
    MAX_BYTES,
    Root,
)
from replaystore.storage.sources.folder import Folder
from replaystore.storage.system import disk
from replaystore.storage.system.locks import try_lock

SHARD = re.compile(r"c\.([0-9]+)(\.0)*")
STAGING = ".adding-"  # starts the name of a folder in which a new field is written


def tidy(folder: Folder, root: Root, durable: bool) -> None:
    """Remove uncommitted shards and index entries. A writer calls this when it opens and closes a store."""
    if durable:
        disk.sync_path(folder.location)  # a killed writer may have renamed this root without syncing that
    disk.remove(folder.path(KEY + ".new"))
    if not root.fields:
        remove_unlisted_arrays(folder)
    remove_unfinished_edits(folder, root)
    for array, layout in root.layouts.items():
        end = root.extent(array)[1]
        remove_other_shards(folder, root, array)
        if end % layout.shard_rows:
            open_column(folder, root, array).check_shard(end // layout.shard_rows)  # never append to a damaged shard
            _reset_entries(folder, layout, end)
    publish_arrays(folder, root, root.layouts, durable)


def remove_other_shards(folder: Folder, root: Root, array: str) -> None:
    """Remove the shards of an array that lie wholly outside its extent."""
    layout = root.layouts[array]
    first, end = root.extent(array)
    kept = range(first // layout.shard_rows, -(-end // layout.shard_rows))
    directory = os.path.dirname(folder.path(layout.key(0)))
    disk.make_folder(directory)  # copying tools drop folders that they take for empty
    for name in os.listdir(directory):
        if name == KEY + ".new" or ((match := SHARD.fullmatch(name)) and int(match[1]) not in kept):
            disk.remove(os.path.join(directory, name))


def publish_arrays(folder: Folder, root: Root, arrays: Iterable[str], durable: bool) -> None:
    """Write the own `zarr.json` of each of these arrays, if it is out of date."""
    for array in arrays:
        key, data = f"{root.layouts[array].name}/{KEY}", documents.seal(root.zarr_metadata(array))
        try:
            current = folder.document(key, MAX_BYTES)
        except DamagedFileError:
            current = None
        if current != data:
            disk.replace(folder.path(key), data, durable)


def remove_freed_shards(folder: Folder, root: Root, older: Root) -> None:
    for array, layout in root.layouts.items():
        start = older.extent(array)[0] if array in older.layouts else 0
        for shard in range(start // layout.shard_rows, root.extent(array)[0] // layout.shard_rows):
            disk.remove(folder.path(layout.key(shard)))


def remove_unlisted_arrays(folder: Folder) -> None:
    """Remove the arrays of a first commit that never finished. A folder that holds anything else is not ours."""
    for name in _folders_in(folder):
        _remove_array(folder, name)


def remove_unfinished_edits(folder: Folder, root: Root) -> None:
    """Remove the arrays of a first amendment or of a new field that never finished, unless they are still written."""
    unlisted = _folders_in(folder) - {layout.name for layout in root.layouts.values()}
    doomed = [array[1:] for array in (AMENDMENTS, AMENDMENT_DETAILS, AMENDMENT_BYTES)]
    for name in unlisted:
        if name.startswith(STAGING):
            _remove_if_abandoned(folder.path(name))
        elif name.endswith(CHECKSUMS_SUFFIX):
            base = name.removesuffix(CHECKSUMS_SUFFIX)
            doomed += [base, f"{base}=index", f"{base}=bytes", name]
    for name in filter(unlisted.__contains__, doomed):
        _remove_array(folder, name)
        disk.sync_path(folder.location)  # the checksums must be the last to go, since they mark the others as ours


def _folders_in(folder: Folder) -> set[str]:
    return {entry.name for entry in list(os.scandir(folder.location)) if entry.is_dir(follow_symlinks=False)}


def _remove_if_abandoned(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if try_lock(descriptor):
            shutil.rmtree(path)
    finally:
        os.close(descriptor)


def _remove_array(folder: Folder, name: str) -> None:
    path = folder.path(name)
    files = os.listdir(path)
    if all(file in (KEY, KEY + ".new") or SHARD.fullmatch(file) for file in files) and _is_ours(folder, name):
        for file in files:
            disk.remove(os.path.join(path, file))
        os.rmdir(path)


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
