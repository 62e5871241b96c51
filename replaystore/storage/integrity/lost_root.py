"""Rebuilding a lost root from each array's own `zarr.json` and from the episode table.

The result is used to verify and rescue, and is never written. It lacks what only the root held: attrs, options, saved
statistics and the names of extra splits. The end of the last commit is unknown too, so a complete episode that a
killed writer had not yet committed is included.
"""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from replaystore.schema import is_encoded
from replaystore.storage.columns.encoding import open_column
from replaystore.storage.format import documents, records
from replaystore.storage.format import root as roots
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.layout import ENCODINGS, ArrayLayout
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import DELETED, EPISODES, Counts, Root, bytes_array
from replaystore.storage.integrity.salvage import Faults, intact_rows
from replaystore.storage.recovery import SHARD
from replaystore.storage.sources.folder import Folder

LOSSES = "attrs, saved statistics and the names of splits other than train and val are lost with it"


class Rootless(Folder):
    """A folder that is read without ever consulting its root. No writer can open it."""

    live = False

    def confirm(self, store_id: str) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return Rootless, (self.location,)


def rebuilt_root(folder: Rootless) -> Root | None:
    """The rebuilt root, or None if the files that it is built from are damaged too."""
    try:
        arrays = _array_documents(folder)
        root = _with_arrays(arrays)
        root = replace(root, byte_extents={name: _byte_extent(folder, root, name) for name in root.byte_extents})
        root = _with_episodes(folder, root, arrays[EPISODES[1:]]["shape"][0])
        root = _with_deletions(folder, root, arrays[DELETED[1:]]["shape"][0])
        return roots.decode(root.encode(), folder.location)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):  # all of it is untrusted
        return None


def _array_documents(folder: Folder) -> dict[str, Any]:
    arrays = {}
    for name in os.listdir(folder.location):
        with suppress(DamagedFileError):
            data = folder.document(f"{name}/{roots.KEY}", 1 << 16) or b""
            if documents.is_sealed(data) and "shape" in (document := documents.parse_object(data) or {}):
                arrays[name] = document
    return arrays


def _with_arrays(arrays: dict[str, Any]) -> Root:
    entries, rows = [], {}
    for name, array in arrays.items():
        sharding = array["codecs"][0]["configuration"]
        rows[name] = [sharding["chunk_shape"][0], array["chunk_grid"]["configuration"]["chunk_shape"][0]]
        if "field" in array["attributes"]:
            entries.append(array["attributes"]["field"])
        elif not name.startswith("_") and not name.endswith("=bytes"):
            entry = {"name": array["attributes"]["name"], "kind": array["dimension_names"][0]}
            [encoding] = [spec.name for spec in ENCODINGS.values() if spec.codecs == sharding["codecs"][1:]]
            entries.append(entry | {"shape": array["shape"][1:], "dtype": array["data_type"], "compression": encoding})
    fields, layouts = roots.parse_arrays(sorted(entries, key=lambda entry: entry["name"]), rows)
    if list(layouts[EPISODES].shape) != arrays[EPISODES[1:]]["shape"][1:]:
        raise ValueError("a field is missing, so the table's checksums cannot be matched to the others")
    extents = {name: (0, 0) for name, field in fields.items() if is_encoded(field)}
    return Root(StoreOptions(), {}, fields=fields, layouts=layouts, byte_extents=extents)


def _shard_extent(folder: Folder, layout: ArrayLayout) -> tuple[int, int]:
    """The rows that an array's shard files cover."""
    names = os.listdir(os.path.dirname(folder.path(layout.key(0))))
    shards = [int(match[1]) for name in names if (match := SHARD.fullmatch(name))]
    if max(shards, default=0) - min(shards, default=0) > 2 * len(shards) + 1000:
        raise ValueError("hardly any of the shards are there")
    return min(shards, default=0) * layout.shard_rows, (max(shards, default=-1) + 1) * layout.shard_rows


def _byte_extent(folder: Folder, root: Root, name: str) -> tuple[int, int]:
    """The bytes that an encoded field's files hold, committed or not."""
    layout = root.layouts[bytes_array(name)]
    first, end = _shard_extent(folder, layout)
    if end > first:
        size = os.lstat(folder.path(layout.key(end // layout.shard_rows - 1))).st_size
        end -= layout.shard_rows - min(max(size - layout.index_bytes, 0), layout.shard_rows)
    return first, end


def _all_rows(folder: Folder, root: Root, array: str) -> Root:
    """`root`, with the extent of a table widened to cover all its shard files."""
    first, end = _shard_extent(folder, root.layouts[array])
    return replace(root, first=root.first._replace(**{array[2:]: first}), end=root.end._replace(**{array[2:]: end}))


def _with_episodes(folder: Folder, root: Root, at_least: int) -> Root:
    everything = _all_rows(folder, root, EPISODES)
    first, end = None, Counts()
    largest = np.zeros(records.FIELD_CHECKSUMS, np.int64)
    for numbers, rows in intact_rows(open_column(folder, everything, EPISODES), Faults()):
        if len(rows):
            starts = rows[:, [records.FIRST_STEP, records.FIRST_BYTE]]
            ends = (starts + rows[:, [records.STEPS, records.BYTES]]).max(axis=0).tolist()
            first = first or Counts(everything.first.episodes, *starts[0].tolist())
            end = Counts(max(int(numbers[-1]) + 1, at_least), max(end.steps, ends[0]), max(end.metadata, ends[1]))
            largest = np.maximum(largest, rows[:, : records.FIELD_CHECKSUMS].max(axis=0))
    if first is None:
        raise ValueError("no episode is listed")
    extra_splits = (f"split {code}" for code in range(2, min(int(largest[records.SPLIT]) + 1, roots.MAX_SPLITS)))
    next_id = max(int(largest[records.ID]) + 1, end.episodes)
    commit = int(largest[records.COMMIT])
    return replace(root, first=first, end=end, next_id=next_id, commit=commit, splits=(*root.splits, *extra_splits))


def _with_deletions(folder: Folder, root: Root, at_least: int) -> Root:
    everything = _all_rows(folder, root, DELETED)
    blocks = intact_rows(open_column(folder, everything, DELETED), Faults())
    end = max([at_least, *(int(numbers[-1]) + 1 for numbers, _ in blocks if len(numbers))])
    first = min(everything.first.deleted, end) if root.first.episodes else 0  # only a ring frees deletions
    return replace(root, first=root.first._replace(deleted=first), end=root.end._replace(deleted=end))
