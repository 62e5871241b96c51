"""The statistics of a store's train split. The store caches them, and a missing or outdated cache is recomputed.

Those of video and pictures need decoding, so they are not in the store's cache, and are taken when they are asked for.
"""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from replaystore import _arguments as check
from replaystore.errors import DamagedStoreError, InvalidValueError, StaleSnapshotError
from replaystore.schema import is_encoded
from replaystore.stats import FieldStats, Moments, Stats, feature_shape
from replaystore.storage.concat import AnySnapshot
from replaystore.storage.format import documents, records
from replaystore.storage.format.root import (
    AMENDMENT_DETAILS,
    CACHE_KEY,
    EPISODES,
    MAX_CACHE_BYTES,
    Root,
    checksums_array,
)
from replaystore.storage.history import NEWEST_ROWS
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.sources.base import ByteSource
from replaystore.storage.store import Store
from replaystore.views.selections import InSplit
from replaystore.views.statistics import Tally, summarize, tally
from replaystore.views.view import View


class _Entry(NamedTuple):
    """A tally of the train episodes in table rows [first, end) of store `id`, after so many edits."""

    id: str
    first: int
    deleted: int
    end: int
    amendments: int
    tally: Tally

    def is_prefix_of(self, snapshot: Snapshot) -> bool:
        """Whether the train split has only gained episodes since. Moments cannot be subtracted safely."""
        root = snapshot.root
        same_start = (self.id, self.first, self.deleted) == (root.id, root.first.episodes, root.end.deleted)
        is_earlier = self.end <= root.end.episodes and root.first.amendments <= self.amendments <= root.end.amendments
        return same_start and is_earlier and not snapshot.amendments.moved_rows_since(self.amendments)


_entries_by_source: weakref.WeakKeyDictionary[ByteSource, dict[str, _Entry]] = weakref.WeakKeyDictionary()
_decoded_by_snapshot: weakref.WeakKeyDictionary[AnySnapshot, dict[str, FieldStats]] = weakref.WeakKeyDictionary()


def train_statistics(view: View, names: Iterable[str]) -> Stats:
    """The statistics of the whole snapshot's train split, whatever `view` selects. A concat pools its stores'."""
    snapshot = view.snapshot
    fields = {name: view.stored_fields[name] for name in names}
    exact = [name for name, field in fields.items() if not is_encoded(field)]
    by_store = [entries for store in snapshot.stores if (entries := _current_entries(store, exact)) is not None]
    if not by_store:
        raise _no_train_episodes(snapshot)
    found = {}
    for name in exact:
        first, *others = (entries[name].tally.total for entries in by_store)
        found[name] = FieldStats(sum(others, first), fields[name].dtype)
    return Stats({name: found[name] if name in found else _decoded_statistics(snapshot, name) for name in fields})


def _decoded_statistics(snapshot: AnySnapshot, name: str) -> FieldStats:
    known = _decoded_by_snapshot.setdefault(snapshot, {})
    if name not in known:
        train = _train_view(snapshot)
        if not len(train.spans):
            raise _no_train_episodes(snapshot)
        known[name] = summarize(train, [name], ())[name]
    return known[name]


def _train_view(snapshot: AnySnapshot) -> View:
    whole = View.of_snapshot(snapshot)
    return replace(whole, spans=InSplit(0)(whole.spans))


def _no_train_episodes(snapshot: AnySnapshot) -> InvalidValueError:
    return InvalidValueError(
        f"{View.of_snapshot(snapshot).location} has no episodes in its train split, and so no train statistics. "
        "Use data.stats() for those of the episodes at hand."
    )


def update_cache(store: Store, snapshot: Snapshot) -> None:
    names = [name for name, field in snapshot.root.fields.items() if not is_encoded(field)]  # nothing is decoded
    entries = _current_entries(snapshot, names)
    if entries and entries != _read_cache(snapshot):
        plain = {
            _key(snapshot.root, name): _to_json(entry) | {"history": _history_checksum(snapshot, name, entry)}
            for name, entry in entries.items()
        }
        data = documents.seal({"attributes": {"train": plain}, "zarr_format": 3, "node_type": "group"})
        if len(data) <= MAX_CACHE_BYTES:
            store.write_document(CACHE_KEY, data)


def _current_entries(snapshot: Snapshot, names: list[str]) -> dict[str, _Entry] | None:
    """Extend the newest entries, from memory or from the cache, to the snapshot. None if the train split is empty."""
    root = snapshot.root
    if not root.fields:
        return None
    known = _entries_by_source.setdefault(snapshot.source, {})

    def valid_until(entry: _Entry | None) -> int:
        return entry.end if entry is not None and entry.is_prefix_of(snapshot) else -1

    entries = {name: known.get(_key(root, name)) for name in names}
    if any(valid_until(entry) < root.end.episodes for entry in entries.values()):
        cached = _read_cache(snapshot)
        entries = {name: max(entry, cached.get(name), key=valid_until) for name, entry in entries.items()}
    result, train = {}, None
    for name, entry in entries.items():
        if entry is None or valid_until(entry) < root.end.episodes:
            train = train or _train_view(snapshot)
            if not len(train.spans):
                return None
            new = tally(train, name, entry.tally if entry is not None and entry.is_prefix_of(snapshot) else None)
            entry = _Entry(root.id, root.first.episodes, root.end.deleted, root.end.episodes, root.end.amendments, new)
        result[name] = known[_key(root, name)] = entry._replace(amendments=root.end.amendments)
    return result


def _key(root: Root, name: str) -> str:
    """A field's name in the cache, which it keeps when it is renamed, and which no other field ever gets."""
    stored = root.stored[name]
    return f"{stored.first_name}//{stored.number}" if stored.is_added else stored.first_name


def _history_checksum(snapshot: Snapshot, name: str, entry: _Entry) -> int:
    """A checksum of the deletions and the tables' last rows. It detects a stale cache after a backup was restored."""
    ends = {EPISODES: entry.end, checksums_array(name): entry.end, AMENDMENT_DETAILS: entry.amendments}
    columns = [(snapshot.arrays[array], end) for array, end in ends.items() if array in snapshot.arrays]
    newest = [column.read(max(column.first, end - NEWEST_ROWS), end) for column, end in columns]
    return records.checksum([*newest, snapshot.deletions.tobytes()])


def _to_json(entry: _Entry) -> dict[str, Any]:
    moments = {part: getattr(entry.tally, part).to_dict() for part in ("closed", "open", "total")}
    extent = {"id": entry.id, "first": entry.first, "deleted": entry.deleted, "end": entry.end}
    extent |= {"amendments": entry.amendments} if entry.amendments else {}
    return {**extent, "pieces": entry.tally.pieces, **moments}


def _read_cache(snapshot: Snapshot) -> dict[str, _Entry]:
    """What the store has cached, or nothing if that is missing or damaged in any way."""
    entries = {}
    names = {_key(snapshot.root, name): name for name in snapshot.root.fields}
    try:
        data = snapshot.source.document(CACHE_KEY, MAX_CACHE_BYTES) or b""
        document = documents.parse_object(data) if documents.is_sealed(data) else None
        for key, plain in document["attributes"]["train"].items() if document else ():
            if (name := names.get(key)) is None:
                continue
            field = snapshot.root.fields[name]
            moments = [Moments.from_dict(plain[part]) for part in ("closed", "open", "total")]
            if any(part.shape != feature_shape(field.shape, field.dtype) for part in moments):
                return {}
            keys = ("first", "deleted", "end", "pieces")
            first, deleted, end, pieces = (check.integer(key, plain[key], 0) for key in keys)
            amendments = check.integer("amendments", plain.get("amendments", 0), 0)
            entry = _Entry(plain["id"], first, deleted, end, amendments, Tally(pieces, *moments))
            can_check = "history" in plain and entry.is_prefix_of(snapshot)
            if can_check and (end <= first or plain["history"] != _history_checksum(snapshot, name, entry)):
                return {}
            entries[name] = entry
    except (DamagedStoreError, StaleSnapshotError, InvalidValueError, KeyError, TypeError, AttributeError):
        return {}
    return entries
