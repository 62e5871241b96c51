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
from replaystore.storage.format.field_edits import current_fields
from replaystore.storage.format.layout import ENCODINGS, ArrayLayout
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import (
    AMENDMENT_BYTES,
    AMENDMENT_DETAILS,
    AMENDMENTS,
    DELETED,
    EPISODES,
    Counts,
    Root,
    bytes_array,
    count_name,
)
from replaystore.storage.format.root_file import RootFile
from replaystore.storage.format.root_parsing import decode, parse_arrays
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
        root = replace(
            root, byte_extents={name: _byte_extent(folder, root, bytes_array(name)) for name in root.byte_extents}
        )
        root = _with_episodes(folder, root, arrays[EPISODES[1:]]["shape"][0])
        root = _with_deletions(folder, root, arrays[DELETED[1:]]["shape"][0])
        root = _with_amendments(folder, root, arrays)
        root = replace(root, commit=max([root.commit, *(edit.commit for edit in root.field_edits)]))
        return decode(RootFile.of(root).data, folder.location)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):  # all of it is untrusted
        return None


def _array_documents(folder: Folder) -> dict[str, Any]:
    arrays = {}
    for name in os.listdir(folder.location):
        with suppress(DamagedFileError):
            data = folder.document(f"{name}/{roots.KEY}", roots.MAX_BYTES) or b""
            if documents.is_sealed(data) and "shape" in (document := documents.parse_object(data) or {}):
                arrays[name] = document
    return arrays


def _with_arrays(arrays: dict[str, Any]) -> Root:
    entries, rows = [], {}
    for name, array in arrays.items():
        sharding = array["codecs"][0]["configuration"]
        rows[name] = [sharding["chunk_shape"][0], array["chunk_grid"]["configuration"]["chunk_shape"][0]]
        if "added" in array["attributes"]:
            continue
        if "field" in array["attributes"]:
            entries.append(array["attributes"]["field"])
        elif not name.startswith("_") and not name.endswith("=bytes"):
            entry = {"name": array["attributes"]["name"], "kind": array["dimension_names"][0]}
            [encoding] = [spec.name for spec in ENCODINGS.values() if spec.codecs == sharding["codecs"][1:]]
            entries.append(entry | {"shape": array["shape"][1:], "dtype": array["data_type"], "compression": encoding})
    edit_entries = arrays[EPISODES[1:]]["attributes"].get("field_edits", [])
    stored, layouts, edits = parse_arrays(sorted(entries, key=lambda entry: entry["name"]), rows, edit_entries)
    if list(layouts[EPISODES].shape) != arrays[EPISODES[1:]]["shape"][1:]:
        raise ValueError("a field is missing, so the table's checksums cannot be matched to the others")
    extents = {name: (0, 0) for name, each in stored.items() if is_encoded(each.field)}
    fields = current_fields(stored)
    return Root(
        StoreOptions(), {}, fields=fields, layouts=layouts, byte_extents=extents, stored=stored, field_edits=edits
    )


def _shard_extent(folder: Folder, layout: ArrayLayout) -> tuple[int, int]:
    """The rows that an array's shard files cover."""
    names = os.listdir(os.path.dirname(folder.path(layout.key(0))))
    shards = [int(match[1]) for name in names if (match := SHARD.fullmatch(name))]
    if max(shards, default=0) - min(shards, default=0) > 2 * len(shards) + 1000:
        raise ValueError("hardly any of the shards are there")
    return min(shards, default=0) * layout.shard_rows, (max(shards, default=-1) + 1) * layout.shard_rows


def _byte_extent(folder: Folder, root: Root, array: str) -> tuple[int, int]:
    """The bytes that an array's files hold, committed or not."""
    layout = root.layouts[array]
    first, end = _shard_extent(folder, layout)
    if end > first:
        size = os.lstat(folder.path(layout.key(end // layout.shard_rows - 1))).st_size
        end -= layout.shard_rows - min(max(size - layout.index_bytes, 0), layout.shard_rows)
    return first, end


def _all_rows(folder: Folder, root: Root, array: str) -> Root:
    """`root`, with the extent of a table widened to cover all its shard files."""
    first, end = _shard_extent(folder, root.layouts[array])
    return _with_extent(root, array, first, end)


def _with_extent(root: Root, array: str, first: int, end: int) -> Root:
    name = count_name(array)
    return replace(root, first=root.first._replace(**{name: first}), end=root.end._replace(**{name: end}))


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
    next_id = max(int(largest[records.ID]) + 1, end.episodes)
    commit = int(largest[records.COMMIT])
    return _with_split(replace(root, first=first, end=end, next_id=next_id, commit=commit), int(largest[records.SPLIT]))


def _with_split(root: Root, code: int) -> Root:
    """`root`, with a name for every split up to this code."""
    extra = (f"split {new}" for new in range(len(root.splits), min(code + 1, roots.MAX_SPLITS)))
    return replace(root, splits=(*root.splits, *extra))


def _with_amendments(folder: Folder, root: Root, arrays: dict[str, Any]) -> Root:
    if AMENDMENTS not in root.layouts:
        if os.path.lexists(folder.path(AMENDMENTS[1:])) or AMENDMENT_DETAILS[1:] in arrays:
            raise ValueError("there are amendments, but they cannot be read")
        return root
    end = arrays[AMENDMENTS[1:]]["shape"][0]
    firsts = []
    for array in (AMENDMENTS, AMENDMENT_DETAILS):
        everything = _all_rows(folder, root, array)
        firsts.append(everything.first.amendments)
        for numbers, rows in intact_rows(open_column(folder, everything, array), Faults()):
            end = max(end, int(numbers.max(initial=-1)) + 1)
            if array == AMENDMENTS:
                root = _with_split(root, int(rows[:, records.Amendment.LABELS].max(initial=0)) >> records.FLAG_BITS)
            else:
                root = replace(root, commit=int(rows[:, records.Detail.COMMIT].max(initial=root.commit)))
    first = min(max(firsts), end) if root.first.episodes else 0  # only a ring frees amendments
    root = _with_extent(root, AMENDMENTS, first, end)
    first_byte, end_byte = _byte_extent(folder, root, AMENDMENT_BYTES)
    end_byte = max(end_byte, arrays[AMENDMENT_BYTES[1:]]["shape"][0])
    return _with_extent(root, AMENDMENT_BYTES, first_byte if root.first.episodes else 0, end_byte)


def _with_deletions(folder: Folder, root: Root, at_least: int) -> Root:
    everything = _all_rows(folder, root, DELETED)
    blocks = intact_rows(open_column(folder, everything, DELETED), Faults())
    end = max([at_least, *(int(numbers[-1]) + 1 for numbers, _ in blocks if len(numbers))])
    first = min(everything.first.deleted, end) if root.first.episodes else 0  # only a ring frees deletions
    return replace(root, first=root.first._replace(deleted=first), end=root.end._replace(deleted=end))
