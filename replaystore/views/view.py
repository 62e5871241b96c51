"""`View`: the internal interface of a dataset, which reads the selected episodes of a snapshot."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from replaystore import _progress
from replaystore._arrays import Array, Ints
from replaystore._nesting import nest
from replaystore.errors import ReplayStoreError
from replaystore.schema import TEXT, Field, dtype_name, is_encoded
from replaystore.storage.columns.base import BLOCK_BYTES, Column, run_rows
from replaystore.storage.columns.encoded.column import EncodedColumn
from replaystore.storage.columns.encoded.episode import ReadBudget, checked, stream_episode
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.concat import AnySnapshot, ConcatSnapshot
from replaystore.storage.format import records
from replaystore.storage.format.documents import encode_user_json, parse_object
from replaystore.storage.format.field_edits import FieldEdit
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Counts
from replaystore.storage.media.clips import frame_rate
from replaystore.storage.media.encoding import encode
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.sources.locations import read_root
from replaystore.views.spans import Spans

EpisodeEntry = tuple[StoredEpisode, int, str]  # the arguments of `Commit.add`: an episode, its id and its split


@dataclass(frozen=True)
class View:
    """Get one from `view_of(data)`. Code above `dataset/` uses the accessors, and never `snapshot`."""

    snapshot: AnySnapshot
    spans: Spans
    assigned: Mapping[str, tuple[Field, Column]] = field(default_factory=dict)  # in memory, from `Dataset.assign`

    @classmethod
    def of_snapshot(cls, snapshot: AnySnapshot) -> "View":
        """Every episode that is neither deleted nor evicted."""
        return cls(snapshot, Spans(snapshot.table, snapshot.live_rows()))

    @cached_property
    def fields(self) -> dict[str, Field]:
        assigned = {name: assigned_field for name, (assigned_field, _) in self.assigned.items()}
        return dict(sorted((self.stored_fields | assigned).items()))

    @property
    def has_stored_checksums(self) -> bool:
        """Whether the store's checksums cover all the data, which they do not for pieces or assigned fields."""
        return self.spans.cuts is None and not self.assigned

    @property
    def attrs(self) -> dict[str, Any]:
        """The store's own dict. Do not change it."""
        return self.snapshot.root.attrs

    @property
    def split_names(self) -> tuple[str, ...]:
        """Indexed by the codes in `spans.splits`."""
        return self.snapshot.root.splits

    @property
    def stored_fields(self) -> dict[str, Field]:
        """`fields` without the assigned ones."""
        return self.snapshot.root.fields

    @property
    def options(self) -> StoreOptions:
        return self.snapshot.root.options

    @property
    def store_id(self) -> str:
        return self.snapshot.root.id

    @property
    def version(self) -> int:
        return self.snapshot.root.commit

    @property
    def next_id(self) -> int:
        return self.snapshot.root.next_id

    @property
    def totals(self) -> Counts:
        """How many episodes, steps and deletions were ever committed to the store."""
        return self.snapshot.root.end

    @property
    def edits(self) -> tuple[int, ...]:
        """Equal between two snapshots of a store only if nothing but appends and evictions came in between."""
        return self.snapshot.root.edits

    @property
    def field_edits(self) -> tuple[FieldEdit, ...]:
        """The commits that added, dropped or renamed fields."""
        return self.snapshot.root.field_edits

    @property
    def statistics_names(self) -> list[str]:
        return list(self.snapshot.root.statistics)

    @property
    def is_concat(self) -> bool:
        """Whether this reads several stores, so that its ids and its version are not those of any store."""
        return isinstance(self.snapshot, ConcatSnapshot)

    @property
    def store_ids(self) -> frozenset[str]:
        return frozenset(store.root.id for store in self.snapshot.stores)

    @property
    def locations(self) -> list[str]:
        return [store.source.location for store in self.snapshot.stores]

    @property
    def location(self) -> str:
        """The store's address. For a concat it is only a description."""
        return describe_stores(self.locations)

    @property
    def is_remote(self) -> bool:
        return any(store.source.remote for store in self.snapshot.stores)

    @property
    def is_live(self) -> bool:
        """Whether a store is a local folder, to which writers can add."""
        return any(store.source.live for store in self.snapshot.stores)

    @property
    def has_ring(self) -> bool:
        return any(store.root.options.is_ring for store in self.snapshot.stores)

    @property
    def is_editable(self) -> bool:
        """Whether every store is a local folder, and these are its whole episodes, as they are stored."""
        return self.has_stored_checksums and all(store.source.live for store in self.snapshot.stores)

    def origins(self, ids: Ints) -> tuple[Ints, Ints]:
        """For each episode id, its store as an index of `locations`, and its id in that store."""
        return self.snapshot.origins(ids) if isinstance(self.snapshot, ConcatSnapshot) else (np.zeros_like(ids), ids)

    def written_start(self, row: int) -> int:
        """The first step row that the episode in this table row had before any trim. Not for a concat."""
        table = self.snapshot.stores[0].written
        return int(table.step_starts[row - table.first])

    def trimmed_starts(self) -> dict[int, int]:
        """By id, for the episodes that have lost steps at their start: how many."""
        counts = self.snapshot.trimmed_off(self.spans.rows)[0]
        return dict(zip(self.spans.ids[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True))

    def whole_store(self) -> "View":
        """Every episode of the same snapshot."""
        return View.of_snapshot(self.snapshot)

    def has_grown(self) -> bool:
        """Whether episodes were added to the store after this snapshot. False if the store cannot be read any more."""
        try:
            live = (store for store in self.snapshot.stores if store.source.live)
            return any(read_root(store.source).end.episodes > store.root.end.episodes for store in live)
        except ReplayStoreError:
            return False

    def map_episode_table(self) -> None:
        """Memory-map what `fingerprint` needs, so that it stays readable after a ring buffer has freed the files."""
        for store in self.snapshot.stores:
            for array in store.root.record_arrays if self.has_stored_checksums else store.columns:
                store.columns[array].prepare()

    def field_checksums(self, names: Sequence[str]) -> Iterator[Ints]:
        """Blocks of shape [spans, len(names)]: each span's checksum of each of these fields, as in a saved copy."""
        if self.has_stored_checksums:
            stored = list(self.stored_fields)
            for block in self.spans.blocks():  # none in an empty store, which has no fields either
                rows = self.snapshot.records(block.rows, as_copied=True)
                yield rows[:, [records.FIELD_CHECKSUMS + stored.index(name) for name in names]]
            return
        for episode, _, _ in self.stored_episodes():
            sums = [self._checksum(name, episode.blocks[name]) for name in names]
            yield np.array([sums], np.int64)

    def _checksum(self, name: str, blocks: Iterable[Any]) -> int:
        """The checksum that a span's blocks would get in a saved copy."""
        if is_encoded(self.fields[name]):
            return stream_episode(encode(self.fields[name], blocks, None, frame_rate(self.attrs.get("fps"))))[1]
        return records.checksum(block.data for block in blocks)

    def column(self, name: str) -> Column:
        return self.assigned[name][1] if name in self.assigned else self.snapshot.columns[name]

    def metadata(self) -> list[dict[str, Any]]:
        snapshot = self.snapshot
        return [item for block in self.spans.blocks() for item in snapshot.metadata(snapshot.records(block.rows))]

    def groups(self, row_bytes: int) -> Iterator[Spans]:
        """Group the spans by about `BLOCK_BYTES`, at `row_bytes` per state. A larger span is a group of its own."""
        for block in self.spans.blocks(4096):
            sizes = (block.steps + 1) * float(row_bytes)
            large = sizes > BLOCK_BYTES
            edges = np.flatnonzero((np.diff(np.cumsum(sizes) // BLOCK_BYTES) > 0) | large[1:] | large[:-1]) + 1
            yield from (block[part] for part in np.split(np.arange(len(block)), edges))

    def stored_episodes(self, names: Sequence[str] | None = None) -> Iterator[EpisodeEntry]:
        """Each span in the form that `Commit.add` takes, read in bounded memory. Every copy of episodes uses this.

        An encoded field gives one block of `EncodedRows`, which `np.asarray` decodes. Once the blocks of a field of an
        uncut episode are all read, they are compared with the stored checksum. `names` are the fields to read.
        """
        stored_names = list(self.stored_fields)
        budgets: dict[Column, ReadBudget] = {}
        fields = self.fields if names is None else {name: self.fields[name] for name in names}
        row_bytes = sum(max(map(_grouped_row_bytes, self.column(name).parts)) for name in fields)
        for group in self.groups(row_bytes):
            rows = self.snapshot.records(group.rows)
            ids = group.ids.tolist()
            uncut = np.flatnonzero(group.steps == rows[:, records.STEPS]).tolist()
            is_trimmed = (self.snapshot.trimmed_off(group.rows).sum(axis=0) > 0).tolist()
            blocks: dict[str, list[Iterator[Any]]] = {}  # by field, an iterator for each span
            for name, known in fields.items():
                starts, counts = group.starts(known.kind), group.counts(known.kind, with_copy=True)
                blocks[name] = _stored_blocks(self.column(name), starts, counts, ids, budgets)
                if name in self.assigned:
                    continue
                checksums = rows[:, records.FIELD_CHECKSUMS + stored_names.index(name)].tolist()
                for k in uncut:
                    check = partial(self._compare_checksum, checksums[k], name, int(starts[k]), ids[k])
                    blocks[name][k] = verified(blocks[name][k], check, is_trimmed[k])
            described = zip(group.steps.tolist(), group.flags.tolist(), self.snapshot.metadata(rows), strict=True)
            for k, (steps, flags, metadata) in enumerate(described):
                own_blocks = {name: blocks[name][k] for name in blocks}
                episode = StoredEpisode(own_blocks, steps, flags, encode_metadata(metadata))
                yield episode, ids[k], self.split_names[rows[k, records.SPLIT]]

    def _compare_checksum(self, expected: int, name: str, row: int, episode: int, found: int) -> None:
        if found != expected:
            raise self.snapshot.mismatch(name, row, episode)

    def episodes(self, names: Sequence[str] | None = None, *, decode: bool = True) -> Iterator[dict[str, Any]]:
        """Each span as a dict that `add_episode` accepts, or with only the fields in `names`.

        Without `decode`, a field of video or pictures is `EncodedRows`.
        """
        for episode, _, split in self.stored_episodes(names):
            count = episode.steps if episode.flags & records.NO_LAST_OBSERVATION else episode.steps + 1
            arrays = {name: _joined(list(blocks), count, decode) for name, blocks in episode.blocks.items()}
            yield nest(arrays) | {
                "terminated": bool(episode.flags & records.TERMINATED),
                "resumed": bool(episode.flags & records.RESUMED),
                "split": split,
                "metadata": parse_metadata(episode.metadata),
            }

    def returns(self) -> Array:
        """Each span's sum of rewards; NaN if there are none."""
        if "rewards" not in self.fields:
            return np.full(len(self.spans), np.nan)
        column = self.column("rewards")
        sums = [np.empty(0)]
        with _progress.task("Summing rewards", len(self.spans)) as advance, np.errstate(invalid="ignore"):
            for group in self.groups(column.row_bytes):
                starts, counts = group.starts("step"), group.steps
                if len(group) == 1:
                    sums.append(np.array([sum(block.sum() for block in _blocks(column, starts, counts)[0])]))
                else:
                    sums.append(np.add.reduceat(column.read_runs(starts, counts), np.cumsum(counts) - counts))
                advance(len(group))
        return np.concatenate(sums)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the episodes' own checksums. Only pieces and assigned fields have to be read for it."""
        hasher = xxhash.xxh3_128(
            repr([(f.name, f.kind, f.shape, dtype_name(f.dtype)) for f in self.fields.values()]).encode()
        )
        splits = {name: records.checksum([ascii(name).encode()]) for name in self.split_names}
        if not self.has_stored_checksums:
            for episode, _, split in self.stored_episodes():
                sums = [self._checksum(name, blocks) for name, blocks in episode.blocks.items()]
                row = [episode.steps, episode.flags, splits[split], records.checksum([episode.metadata]), *sums]
                hasher.update(np.array(row, np.int64).tobytes())
            return hasher.hexdigest()
        for block in self.spans.blocks():
            rows = self.snapshot.records(block.rows, as_copied=True)
            rows[:, records.SPLIT] = np.array(list(splits.values()))[block.splits]
            described = rows[:, [records.STEPS, records.FLAGS, records.SPLIT]]
            hasher.update(np.hstack([described, rows[:, records.METADATA_CHECKSUM :]]).tobytes())
        return hasher.hexdigest()


def checked_attrs(attrs: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of a user's attrs as plain JSON values."""
    given = dict(attrs) if isinstance(attrs, Mapping) else attrs
    plain: dict[str, Any] = json.loads(encode_user_json("attrs", {} if given is None else given, finite=True))
    return plain


def encode_metadata(metadata: Any) -> bytes:
    """An episode's metadata as it is stored. Empty metadata takes no bytes."""
    data = b"{}" if metadata is None else encode_user_json("metadata", metadata, finite=False)
    return b"" if data == b"{}" else data


def parse_metadata(data: bytes) -> dict[str, Any]:
    return parse_object(data) or {}


def metadata_value(metadata: dict[str, Any], name: str, default: Any = None) -> Any:
    """A name with slashes is a key as it stands, or else a path through nested dicts."""
    value: Any = metadata
    for part in [name] if name in metadata else name.split("/"):
        value = value.get(part, default) if isinstance(value, dict) else default
    return value


def describe_stores(names: list[str]) -> str:
    """
    >>> describe_stores(["a"]), describe_stores(["a", "b"]), describe_stores(list("abcde"))
    ('a', 'a + b', 'a + b + 3 more')
    """
    return " + ".join(names if len(names) <= 3 else [*names[:2], f"{len(names) - 2:,} more"])


def _grouped_row_bytes(column: Column) -> int:
    """A group of episodes reads an encoded field's index, and not its files."""
    return (column.index if isinstance(column, EncodedColumn) else column).row_bytes


def _stored_blocks(
    column: Column, starts: Ints, counts: Ints, ids: list[int], budgets: dict[Column, ReadBudget]
) -> list[Iterator[Any]]:
    """For each row range, an iterator over its blocks, in the form that its own store has them in."""
    found: dict[int, Iterator[Any]] = {}
    for part, places, own_starts in column.by_part(starts):
        if isinstance(part, EncodedColumn):
            budget = budgets.setdefault(part, ReadBudget(part.data))
            blocks = _encoded_blocks(part, own_starts, counts[places], [ids[k] for k in places], budget)
        else:
            blocks = _blocks(part, own_starts, counts[places])
        found.update(zip(places.tolist(), blocks, strict=True))
    return [found[k] for k in range(len(starts))]


def _joined(blocks: list[Any], count: int, decode: bool) -> Array | EncodedRows:
    """An episode's blocks of one field as one array, with up to `count` rows."""
    rows = blocks[0]
    if isinstance(rows, EncodedRows) and not decode and rows.dtype != TEXT:
        return rows if len(rows) <= count else checked(rows)[:count]
    array = np.asarray(rows) if isinstance(rows, EncodedRows) else np.concatenate(blocks)
    return array if len(array) <= count else array[:count]


def _blocks(column: Column, starts: Ints, counts: Ints) -> list[Iterator[Array]]:
    """For each row range, an iterator over its blocks. Several ranges are small enough to read in one call."""
    if len(starts) == 1:
        return [column.blocks(int(starts[0]), int(starts[0] + counts[0]))]
    return [iter([rows]) for rows in np.split(column.read_runs(starts, counts), np.cumsum(counts)[:-1])]


def _encoded_blocks(
    column: EncodedColumn, starts: Ints, counts: Ints, ids: list[int], budget: ReadBudget
) -> list[Iterator[Any]]:
    """As `_blocks`, for an `EncodedColumn`. Each range is one block of `EncodedRows`, which reads its files lazily."""
    rows = column.encoded(run_rows(starts, counts), column.index.read_runs(starts, counts))
    stops = np.cumsum(counts).tolist()

    def block(episode: int, start: int, stop: int) -> Iterator[EncodedRows]:
        own = rows[start:stop]
        budget.charge(episode, own.stored_size())
        yield own

    return [block(episode, *edges) for episode, edges in zip(ids, itertools.pairwise([0, *stops]), strict=True)]


def verified(blocks: Iterable[Any], check: Callable[[int], None], is_trimmed: bool = False) -> Iterator[Any]:
    """Yield the blocks of one stored episode, and call `check` with their checksum once they have been copied."""
    hasher = xxhash.xxh3_64()
    for block in blocks:
        if isinstance(block, EncodedRows):
            yield replace(block, verify=check, is_trimmed=is_trimmed)
            return
        hasher.update(block.data)
        yield block
    check(records.signed(hasher.intdigest()))
