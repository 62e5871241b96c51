"""One change to a store, made under the writers' lock: rows first, then the root that points to them."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from replaystore.storage.format import checksums, records
from replaystore.storage.format import root as roots
from replaystore.storage.format.root import (
    AMENDMENT_BYTES,
    AMENDMENT_DETAILS,
    AMENDMENTS,
    DELETED,
    EPISODES,
    METADATA,
    STATISTICS,
    Counts,
    Root,
    bytes_array,
    checksums_array,
)
from replaystore.storage.format.root_file import RootFile
from replaystore.storage.media.clips import frame_rate
from replaystore.storage.media.encoding import encode, encode_repeating_last
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.ring import check_capacity, evict
from replaystore.storage.sources.folder import Folder
from replaystore.storage.system import disk

_MAX_AHEAD_BYTES = 256 << 20
_BLOCK_EPISODES = 1 << 14  # rows of the episode table that are made at a time
_COUNTED = (EPISODES, DELETED, STATISTICS, AMENDMENTS, AMENDMENT_BYTES)


class StoredEpisode(NamedTuple):
    """An episode as it is stored: each field as contiguous blocks in its dtype, `steps + 1` rows of a state field.

    A block may be encoded. An encoded field then takes its files as they are, and any other field decodes them.
    """

    blocks: Mapping[str, Iterable[Array | EncodedRows]]
    steps: int
    flags: int
    metadata: bytes


class StoredEpisodes(NamedTuple):
    """Many episodes as they are stored: each field's rows end to end, contiguous and in its dtype."""

    rows: Mapping[str, Array]
    steps: Ints
    flags: Ints
    metadata: Sequence[bytes] | None

    def encoded(self, fields: Mapping[str, Field], root: Root) -> list[StoredEpisode]:
        """Each episode with its encoded fields alone, from `encoded_ahead`. Empty if there are no such fields."""
        coded = {name: field for name, field in fields.items() if is_encoded(field)}
        if not coded:
            return []
        episodes = []
        start = 0
        for k, (steps, flags) in enumerate(zip(self.steps.tolist(), self.flags.tolist(), strict=True)):
            rows = {"step": slice(start, start + steps), "state": slice(start + k, start + k + steps + 1)}
            blocks = {name: [self.rows[name][rows[field.kind]]] for name, field in coded.items()}
            episodes.append(encoded_ahead(StoredEpisode(blocks, steps, flags, b""), coded, root))
            start += steps
        return episodes


class _EncodedAhead:
    """Blocks that have been through `_encode`, and so go into the store as they are."""

    def __init__(self, blocks: Iterator[EncodedRows]) -> None:
        self._blocks = blocks

    def __iter__(self) -> Iterator[EncodedRows]:
        return self._blocks


def encoded_ahead(episode: StoredEpisode, fields: Mapping[str, Field], root: Root) -> StoredEpisode:
    """The same episode with its encoded fields encoded, so that other writers need not wait for that.

    The files are held in memory. So past a limit, the rest is left for `Commit.add` to encode, under the lock.
    """
    coded = list(filter(is_encoded, fields.values()))
    if not coded:
        return episode
    blocks = dict(episode.blocks)
    room = _MAX_AHEAD_BYTES
    for field in coded:
        done = []
        rest = _encode(root, field, episode)
        while room > 0 and (rows := next(rest, None)) is not None:
            done.append(rows)
            room -= rows.stored_size()
        blocks[field.name] = _EncodedAhead(itertools.chain(done, rest))
    return episode._replace(blocks=blocks)


def _encode(root: Root, field: Field, episode: StoredEpisode) -> Iterator[EncodedRows]:
    if isinstance(blocks := episode.blocks[field.name], _EncodedAhead):
        return iter(blocks)
    has_copy = field.kind == "state" and episode.flags & records.NO_LAST_OBSERVATION
    coder = encode_repeating_last if has_copy else encode
    return coder(field, blocks, root.options.lossy_settings(field), frame_rate(root.attrs.get("fps")))


def _are_alike(root: Root, other: Root) -> bool:
    """Python takes 1, 1.0 and True for equal, so the attrs are compared as JSON too."""
    return root == other and json.dumps(root.attrs, sort_keys=True) == json.dumps(other.attrs, sort_keys=True)


class Commit:
    """Collects changes to a store. Rows are written as they arrive, and `finish` makes them all visible at once."""

    def __init__(self, folder: Folder, file: RootFile, durable: bool) -> None:
        root = file.root
        self._folder = folder
        self._file = file
        self._base = root
        self._durable = durable
        self.root = root  # includes the changes so far, except for the row counts
        self.next_id = root.next_id
        self.published: list[None] = []  # not empty once readers can see the change, even if `finish` then raises
        self._appenders: dict[str, Appender] = {}
        self._episodes: list[list[int]] = []  # new rows of the episode table
        self._steps = root.end.steps
        self._bytes = root.end.metadata

    def set_fields(self, fields: list[Field], episode_steps: int | None = None) -> None:
        recovery.remove_unlisted_arrays(self._folder)
        self.root = self.root.with_fields(fields, episode_steps)
        for layout in self.root.layouts.values():
            disk.make_folder(self._folder.path(layout.name))

    def set_attrs(self, attrs: dict[str, Any]) -> None:
        self.root = replace(self.root, attrs=attrs)

    def set_capacity(self, keep_episodes: int | None, keep_steps: int | None) -> int:
        """Change a ring buffer's capacity, and return how many episodes `finish` will evict for it."""
        options = replace(self.root.options, keep_episodes=keep_episodes, keep_steps=keep_steps)
        check_capacity(self.root, options)
        self.root = replace(self.root, options=options)
        return evict(self._folder, self.root).first.episodes - self.root.first.episodes

    def split_code(self, split: str) -> int:
        """The index of a split in the root's list. A new one is added to it."""
        if split not in self.root.splits:
            if len(self.root.splits) == roots.MAX_SPLITS:
                raise InvalidValueError(f"A store has up to {roots.MAX_SPLITS} splits. Put labels in metadata instead.")
            self.root = replace(self.root, splits=(*self.root.splits, split))
        return self.root.splits.index(split)

    def add(self, episode: StoredEpisode, episode_id: int, split: str) -> None:
        code = self.split_code(split)
        size = len(episode.metadata)
        row = [0, episode_id, self._steps, episode.steps, episode.flags, code, self.root.commit + 1, self._bytes, size]
        row.append(records.signed(xxhash.xxh3_64_intdigest(episode.metadata)))
        row += [self._append(field, episode) for field in self.root.fields.values()]
        if size:
            self._appender(METADATA).add(np.frombuffer(episode.metadata, np.uint8))
        self._episodes.append(row)
        self._steps += episode.steps
        self._bytes += size
        self.next_id = max(self.next_id, episode_id + 1)

    def add_many(self, episodes: StoredEpisodes, encoded: list[StoredEpisode], ids: Ints, codes: Ints) -> None:
        """As `add` for each episode. `encoded` is from `episodes.encoded`, and `codes` are from `split_code`."""
        self._add_episode_records()
        first_step = self._steps
        compiled = checksums.is_worth_compiling(len(ids))
        for start in range(0, len(ids), _BLOCK_EPISODES):
            block = slice(start, start + _BLOCK_EPISODES)
            steps = episodes.steps[block]
            table = np.empty((len(steps), records.FIELD_CHECKSUMS + len(self.root.fields)), np.int64, order="F")
            table[:, records.ID] = ids[block]
            table[:, records.FIRST_STEP] = np.cumsum(steps) - steps + self._steps
            table[:, records.STEPS] = steps
            table[:, records.FLAGS] = episodes.flags[block]
            table[:, records.SPLIT] = codes[block]
            table[:, records.COMMIT] = self.root.commit + 1
            self._append_metadata(episodes.metadata and episodes.metadata[block], table)
            for column, field in enumerate(self.root.fields.values(), records.FIELD_CHECKSUMS):
                if is_encoded(field):
                    table[:, column] = [self._append(field, episode) for episode in encoded[block]]
                    continue
                is_state = field.kind == "state"
                counts = steps + is_state
                rows = episodes.rows[field.name][self._steps - first_step + start * is_state :][: counts.sum()]
                data = rows.reshape(-1).view(np.uint8)
                table[:, column] = checksums.of_pieces(data, counts * rows[:1].nbytes, compiled)
                self._appender(field.name).add(rows)
            self._add_episode_rows(table)
            self._steps += int(steps.sum())
        self.next_id = max(self.next_id, int(ids.max()) + 1)

    def _append_metadata(self, metadata: Sequence[bytes] | None, table: Ints) -> None:
        """Append the metadata of many episodes, and fill in its columns of their table rows."""
        if not metadata or not any(metadata):
            table[:, records.FIRST_BYTE : records.FIELD_CHECKSUMS] = self._bytes, 0, records.checksum([])
            return
        data = np.frombuffer(b"".join(metadata), np.uint8)
        sizes = np.fromiter(map(len, metadata), np.int64, len(metadata))
        table[:, records.FIRST_BYTE] = np.cumsum(sizes) - sizes + self._bytes
        table[:, records.BYTES] = sizes
        table[:, records.METADATA_CHECKSUM] = checksums.of_pieces(data, sizes)
        self._appender(METADATA).add(data)
        self._bytes += len(data)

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

    def add_amendment_bytes(self, data: bytes) -> int:
        """Append bytes for the details of an amendment to point to, and return where they end."""
        if AMENDMENTS not in self.root.layouts:
            self.root = self.root.with_amendment_arrays()
            for array in (AMENDMENTS, AMENDMENT_DETAILS, AMENDMENT_BYTES):
                disk.make_folder(self._folder.path(self.root.layouts[array].name))
        appender = self._appender(AMENDMENT_BYTES)
        if data:
            appender.add(np.frombuffer(data, np.uint8))
        return appender.end

    def amend(self, amendments: Ints, details: Ints) -> None:
        """Call `add_amendment_bytes` first."""
        details[:, records.Detail.COMMIT] = self.root.commit + 1
        self._add_records(AMENDMENTS, amendments)
        self._add_records(AMENDMENT_DETAILS, details)

    def edit_fields(
        self, added: Field | None = None, choice: str = "auto", names: Mapping[str, str | None] | None = None
    ) -> None:
        """As `Root.with_field_edit`. A commit has one such edit at most, and then adds no episode."""
        self.root = self.root.with_field_edit(added, choice, names)

    def save_statistics(self, name: str, data: bytes) -> None:
        if len(self.root.statistics) == roots.MAX_SAVED_STATISTICS or len(data) > roots.MAX_STATISTICS_BYTES:
            raise InvalidValueError(f"A store holds up to {roots.MAX_SAVED_STATISTICS} saved statistics of 1 GiB each.")
        appender = self._appender(STATISTICS)
        entry = (appender.end, len(data), records.checksum([data]))
        appender.add(np.frombuffer(data, np.uint8))
        self.root = replace(self.root, statistics=self.root.statistics | {name: entry})

    def finish(self) -> RootFile:
        """Replace the root, syncing first if durable. Return the new one, or the old one if nothing changed."""
        self._add_episode_records()
        if not self._appenders and self.next_id == self._base.next_id and _are_alike(self.root, self._base):
            return self._file
        for appender in self._appenders.values():
            appender.finish()
        episodes, deleted, statistics, *amended = map(self._end_of, _COUNTED)
        end = Counts(episodes, self._steps, self._bytes, deleted, statistics, *amended)
        root = self.root.with_counts(commit=self.root.commit + 1, synced=self._durable, next_id=self.next_id, end=end)
        if root.byte_extents:
            extents = {name: (first, self._end_of(bytes_array(name))) for name, (first, _) in root.byte_extents.items()}
            root = root.with_counts(byte_extents=extents)
        if root.options.is_ring:
            root = evict(self._folder, root)
        file = self._file.of_next(root)
        if root.layouts is not self._base.layouts:
            self._publish_new_arrays(root)
        if self._durable and not self._base.synced:
            disk.sync_tree(self._folder.location)  # the rows that an unsynced writer left
        touched = [path for appender in self._appenders.values() for path in appender.touched]
        disk.replace(self._folder.path(roots.KEY), file.data, self._durable, after=touched, done=self.published)
        if root.first != self._base.first:
            recovery.remove_freed_shards(self._folder, root, self._base)
        if root.field_edits is not self._base.field_edits:
            recovery.publish_arrays(self._folder, root, [EPISODES], self._durable)  # their copy, for a lost root
        return file

    def _publish_new_arrays(self, root: Root) -> None:
        known = {layout.name for layout in self._base.layouts.values()}
        new = {array: layout.name for array, layout in root.layouts.items() if layout.name not in known}
        recovery.publish_arrays(self._folder, root, new, durable=False)
        if self._durable and new:
            for name in new.values():
                disk.sync_tree(self._folder.path(name))
            disk.sync_path(self._folder.location)

    def _end_of(self, array: str) -> int:
        return self._appenders[array].end if array in self._appenders else self.root.extent(array)[1]

    def _add_episode_records(self) -> None:
        rows, self._episodes = self._episodes, []
        if len(rows) == 1 and not self.root.field_edits:  # which is usual, and quicker without NumPy's arithmetic
            appender = self._appender(EPISODES)
            rows[0][records.CHECK] = records.row_check(rows[0], appender.end)
            appender.add(np.array(rows, np.int64))
        elif rows:
            self._add_episode_rows(np.array(rows, np.int64))

    def _add_episode_rows(self, rows: Ints) -> None:
        """`rows` have the checksums of today's fields. The table has those of the first fields, 0 if one is dropped."""
        if self.root.field_edits:
            given = rows
            rows = np.zeros((len(given), *self.root.layouts[EPISODES].shape), np.int64)
            rows[:, : records.FIELD_CHECKSUMS] = given[:, : records.FIELD_CHECKSUMS]
            for name, column in zip(self.root.fields, given[:, records.FIELD_CHECKSUMS :].T, strict=True):
                if self.root.stored[name].is_added:
                    self._add_records(checksums_array(name), np.stack([np.zeros_like(column), column], axis=1))
                else:
                    rows[:, records.FIELD_CHECKSUMS + self.root.stored[name].number] = column
        self._add_records(EPISODES, rows)

    def _add_records(self, array: str, rows: Ints) -> None:
        appender = self._appender(array)
        rows[:, records.CHECK] = records.row_checks(rows, appender.end)
        appender.add(np.ascontiguousarray(rows))

    def _appender(self, array: str) -> Appender:
        if array not in self._appenders:
            self._appenders[array] = open_appender(self._folder, self.root, array, self._durable)
        return self._appenders[array]
