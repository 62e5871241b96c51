"""One change to a store, made under the writers' lock: rows first, then the root that points to them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from replaystore._arrays import Array, Ints
from replaystore.errors import InvalidValueError
from replaystore.schema import Field, is_encoded
from replaystore.storage import recovery
from replaystore.storage.columns.appender import Appender
from replaystore.storage.columns.encoded.episode import append_episode
from replaystore.storage.columns.encoding import open_appender
from replaystore.storage.format import records
from replaystore.storage.format import root as roots
from replaystore.storage.format.root import DELETED, EPISODES, METADATA, STATISTICS, Counts, Root, bytes_array
from replaystore.storage.media.clips import frame_rate
from replaystore.storage.media.encoding import encode, encode_repeating_last
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.ring import evict
from replaystore.storage.sources.folder import Folder
from replaystore.storage.system import disk

_MAX_AHEAD_BYTES = 256 << 20


class StoredEpisode(NamedTuple):
    """An episode as it is stored: each field as contiguous blocks in its dtype, `steps + 1` rows of a state field.

    A block may be encoded. An encoded field then takes its files as they are, and any other field decodes them.
    """

    blocks: Mapping[str, Iterable[Array | EncodedRows]]
    steps: int
    flags: int
    metadata: bytes


def encoded_ahead(episode: StoredEpisode, fields: Mapping[str, Field], root: Root) -> StoredEpisode:
    """The same episode with its encoded fields encoded, so that other writers need not wait for that.

    The files are held in memory. So past a limit, the rest is left for `Commit.add` to encode, under the lock.
    """
    blocks = dict(episode.blocks)
    room = _MAX_AHEAD_BYTES
    for field in filter(is_encoded, fields.values()):
        done = []
        rest = _encode(root, field, episode)
        while room > 0 and (rows := next(rest, None)) is not None:
            done.append(rows)
            room -= rows.stored_size()
        blocks[field.name] = itertools.chain(done, rest)
    return episode._replace(blocks=blocks)


def _encode(root: Root, field: Field, episode: StoredEpisode) -> Iterator[EncodedRows]:
    has_copy = field.kind == "state" and episode.flags & records.NO_LAST_OBSERVATION
    coder = encode_repeating_last if has_copy else encode
    return coder(
        field, episode.blocks[field.name], root.options.lossy_settings(field), frame_rate(root.attrs.get("fps"))
    )


class Commit:
    """Collects changes to a store. Rows are written as they arrive, and `finish` makes them all visible at once."""

    def __init__(self, folder: Folder, root: Root, durable: bool) -> None:
        self._folder = folder
        self._base = root
        self._durable = durable
        self.root = root  # includes the changes so far, except for the row counts
        self.next_id = root.next_id
        self.published: list[None] = []  # not empty once readers can see the change, even if `finish` then raises
        self._appenders: dict[str, Appender] = {}
        self._episodes: list[list[int]] = []  # new rows of the episode table
        self._steps = root.end.steps
        self._bytes = root.end.metadata

    def set_fields(self, fields: list[Field]) -> None:
        recovery.remove_unlisted_arrays(self._folder)
        self.root = self.root.with_fields(fields)
        for layout in self.root.layouts.values():
            disk.make_folder(self._folder.path(layout.name))

    def set_attrs(self, attrs: dict[str, Any]) -> None:
        self.root = replace(self.root, attrs=attrs)

    def add(self, episode: StoredEpisode, episode_id: int, split: str) -> None:
        if split not in self.root.splits:
            if len(self.root.splits) == roots.MAX_SPLITS:
                raise InvalidValueError(f"A store has up to {roots.MAX_SPLITS} splits. Put labels in metadata instead.")
            self.root = replace(self.root, splits=(*self.root.splits, split))
        size = len(episode.metadata)
        code = self.root.splits.index(split)
        row = [0, episode_id, self._steps, episode.steps, episode.flags, code, self.root.commit + 1, self._bytes, size]
        row.append(records.checksum([episode.metadata]))
        row += [self._append(field, episode) for field in self.root.fields.values()]
        if size:
            self._appender(METADATA).add(np.frombuffer(episode.metadata, np.uint8))
        self._episodes.append(row)
        self._steps += episode.steps
        self._bytes += size
        self.next_id = max(self.next_id, episode_id + 1)

    def _append(self, field: Field, episode: StoredEpisode) -> int:
        """Append an episode's rows of one field, and return their checksum."""
        appender = self._appender(field.name)
        if is_encoded(field):
            return append_episode(_encode(self.root, field, episode), appender, self._appender(bytes_array(field.name)))
        hasher = xxhash.xxh3_64()
        for block in episode.blocks[field.name]:
            for rows in block.decoded_blocks() if isinstance(block, EncodedRows) else (block,):
                hasher.update(rows.data)
                appender.add(rows)
        return records.signed(hasher.intdigest())

    def delete(self, rows: Ints, ids: Ints) -> None:
        commits = np.full_like(rows, self.root.commit + 1)
        self._add_records(DELETED, np.stack([np.zeros_like(rows), ids, rows, commits], axis=1))

    def save_statistics(self, name: str, data: bytes) -> None:
        if len(self.root.statistics) == roots.MAX_SAVED_STATISTICS or len(data) > roots.MAX_STATISTICS_BYTES:
            raise InvalidValueError(f"A store holds up to {roots.MAX_SAVED_STATISTICS} saved statistics of 1 GiB each.")
        appender = self._appender(STATISTICS)
        entry = (appender.end, len(data), records.checksum([data]))
        appender.add(np.frombuffer(data, np.uint8))
        self.root = replace(self.root, statistics=self.root.statistics | {name: entry})

    def finish(self) -> tuple[Root, bytes] | None:
        """Replace the root, syncing first if durable. Return the new root and its bytes, or None if nothing changed."""
        if self._episodes:
            self._add_records(EPISODES, np.array(self._episodes, np.int64))
        if not self._appenders and self.root == self._base and self.next_id == self._base.next_id:
            return None
        for appender in self._appenders.values():
            appender.finish()
        episodes, deleted, statistics = (self._end_of(array) for array in (EPISODES, DELETED, STATISTICS))
        end = Counts(episodes, self._steps, self._bytes, deleted, statistics)
        root = replace(self.root, commit=self.root.commit + 1, synced=self._durable, next_id=self.next_id, end=end)
        if root.byte_extents:
            extents = {name: (first, self._end_of(bytes_array(name))) for name, (first, _) in root.byte_extents.items()}
            root = replace(root, byte_extents=extents)
        if root.options.is_ring and self._episodes:
            root = evict(self._folder, root)
        new_arrays = root.layouts is not self._base.layouts
        if new_arrays:
            recovery.publish_arrays(self._folder, root, durable=False)
        if self._durable and (new_arrays or not self._base.synced):
            disk.sync_tree(self._folder.location)  # the new folders, or the rows that an unsynced writer left
        data = root.encode()
        touched = [path for appender in self._appenders.values() for path in appender.touched]
        disk.replace(self._folder.path(roots.KEY), data, self._durable, after=touched, done=self.published)
        if root.first != self._base.first:
            recovery.remove_freed_shards(self._folder, root, self._base)
        return root, data

    def _end_of(self, array: str) -> int:
        return self._appenders[array].end if array in self._appenders else self.root.extent(array)[1]

    def _add_records(self, array: str, rows: Ints) -> None:
        appender = self._appender(array)
        rows[:, records.CHECK] = records.row_checks(rows, appender.end)
        appender.add(rows)

    def _appender(self, array: str) -> Appender:
        if array not in self._appenders:
            self._appenders[array] = open_appender(self._folder, self.root, array, self._durable)
        return self._appenders[array]
