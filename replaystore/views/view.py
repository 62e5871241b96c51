"""Columns and spans: all that a dataset is, for the code that reads one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from replaystore import _progress
from replaystore._arrays import Array, Ints
from replaystore._nesting import nest
from replaystore.errors import ReplayStoreError
from replaystore.schema import Field
from replaystore.storage.columns.base import BLOCK_BYTES, Column
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.format import records
from replaystore.storage.format.documents import encode_user_json, parse_object
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Counts
from replaystore.storage.snapshot import EPISODES, METADATA, Snapshot
from replaystore.storage.sources.locations import read_root
from replaystore.views.spans import Spans


@dataclass(frozen=True)
class View:
    """What code above `dataset/` may know of a dataset. Get one from `view_of`, and do not use its `snapshot`."""

    snapshot: Snapshot
    spans: Spans
    assigned: Mapping[str, tuple[Field, Column]] = field(default_factory=dict)

    @cached_property
    def fields(self) -> dict[str, Field]:
        return dict(sorted((self.stored_fields | {name: f for name, (f, _) in self.assigned.items()}).items()))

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
    def statistics_names(self) -> list[str]:
        return list(self.snapshot.root.statistics)

    @property
    def location(self) -> str:
        return self.snapshot.source.location

    @property
    def is_remote(self) -> bool:
        return self.snapshot.source.remote

    @property
    def is_live(self) -> bool:
        """Whether the store is a local folder, to which writers can add."""
        return self.snapshot.source.live

    def whole_store(self) -> "View":
        """Every episode of the same snapshot."""
        return View(self.snapshot, Spans(self.snapshot.table, self.snapshot.live_rows()))

    def has_grown(self) -> bool:
        """Whether episodes were added to the store after this snapshot. False if the store cannot be read any more."""
        try:
            return self.is_live and read_root(self.snapshot.source).end.episodes > self.totals.episodes
        except ReplayStoreError:
            return False

    def map_episode_table(self) -> None:
        """Map what `fingerprint` and `episodes` read, so that it stays readable after a ring has freed it."""
        columns = self.snapshot.columns
        reads_every_field = self.spans.cuts is not None or self.assigned
        for array in columns if reads_every_field else (EPISODES, METADATA):
            columns[array].prepare()

    def field_checksums(self, spans: Spans, names: Iterable[str]) -> Ints:
        """[len(spans), len(names)]: the stored checksum of each of these fields, for whole episodes."""
        stored = list(self.stored_fields)
        return self.snapshot.records(spans.rows)[:, [records.FIELD_CHECKSUMS + stored.index(name) for name in names]]

    def column(self, name: str) -> Column:
        return self.assigned[name][1] if name in self.assigned else self.snapshot.columns[name]

    def metadata(self) -> list[dict[str, Any]]:
        snapshot = self.snapshot
        return [item for block in self.spans.blocks() for item in snapshot.metadata(snapshot.records(block.rows))]

    def groups(self, row_bytes: int) -> Iterator[Spans]:
        """The spans in groups of about a block's size at `row_bytes` a state. A larger span comes alone."""
        for block in self.spans.blocks(4096):
            sizes = (block.steps + 1) * float(row_bytes)
            large = sizes > BLOCK_BYTES
            edges = np.flatnonzero((np.diff(np.cumsum(sizes) // BLOCK_BYTES) > 0) | large[1:] | large[:-1]) + 1
            yield from (block[part] for part in np.split(np.arange(len(block)), edges))

    def stored_episodes(self) -> Iterator[tuple[StoredEpisode, int, str]]:
        """Each span as a store would hold it, with its id and split, in bounded memory.

        Reading the last block of a field of a whole episode compares it with the episode's checksum.
        """
        snapshot, stored = self.snapshot, list(self.stored_fields)
        for group in self.groups(sum(self.column(name).row_bytes for name in self.fields)):
            rows, blocks = snapshot.records(group.rows), {}
            whole, ids = (group.steps == rows[:, records.STEPS]).tolist(), group.ids.tolist()
            for name, known in self.fields.items():
                starts = group.starts(known.kind)
                blocks[name] = _blocks(self.column(name), starts, group.counts(known.kind, with_copy=True))
                if name in stored:
                    sums = rows[:, records.FIELD_CHECKSUMS + stored.index(name)].tolist()
                    blocks[name] = [
                        self._verified(part, sums[k], name, int(starts[k]), ids[k]) if whole[k] else part
                        for k, part in enumerate(blocks[name])
                    ]
            described = zip(group.steps.tolist(), group.flags.tolist(), snapshot.metadata(rows), strict=True)
            for k, (steps, flags, metadata) in enumerate(described):
                episode = StoredEpisode(
                    {name: blocks[name][k] for name in blocks}, steps, flags, encode_metadata(metadata)
                )
                yield episode, ids[k], snapshot.root.splits[rows[k, records.SPLIT]]

    def _verified(self, blocks: Iterator[Array], expected: int, name: str, row: int, episode: int) -> Iterator[Array]:
        hasher = xxhash.xxh3_64()
        for block in blocks:
            hasher.update(block.data)
            yield block
        if records.signed(hasher.intdigest()) != expected:
            raise self.snapshot.mismatch(name, row, episode)

    def episodes(self) -> Iterator[dict[str, Any]]:
        """Each span as a dict that `add_episode` accepts."""
        for episode, _, split in self.stored_episodes():
            arrays = {name: np.concatenate(list(blocks)) for name, blocks in episode.blocks.items()}
            if episode.flags & records.NO_LAST_OBSERVATION:
                arrays = {name: rows[: episode.steps] for name, rows in arrays.items()}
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
        column, sums = self.column("rewards"), [np.empty(0)]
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
        hasher = xxhash.xxh3_128(repr([(f.name, f.kind, f.shape, f.dtype.name) for f in self.fields.values()]).encode())
        splits = {name: records.checksum([ascii(name).encode()]) for name in self.split_names}
        if self.spans.cuts is not None or self.assigned:
            for episode, _, split in self.stored_episodes():
                sums = [records.checksum(block.data for block in blocks) for blocks in episode.blocks.values()]
                row = [episode.steps, episode.flags, splits[split], records.checksum([episode.metadata]), *sums]
                hasher.update(np.array(row, np.int64).tobytes())
            return hasher.hexdigest()
        for block in self.spans.blocks():
            rows = self.snapshot.records(block.rows)
            rows[:, records.SPLIT] = np.array(list(splits.values()))[block.splits]
            described = rows[:, [records.STEPS, records.FLAGS, records.SPLIT]]
            hasher.update(np.hstack([described, rows[:, records.METADATA_CHECKSUM :]]).tobytes())
        return hasher.hexdigest()


def encode_metadata(metadata: Any) -> bytes:
    data = b"{}" if metadata is None else encode_user_json("metadata", metadata, finite=False)
    return b"" if data == b"{}" else data


def parse_metadata(data: bytes) -> dict[str, Any]:
    return parse_object(data) or {}


def _blocks(column: Column, starts: Ints, counts: Ints) -> list[Iterator[Array]]:
    """For each run of a group, its rows in blocks."""
    if len(starts) == 1:
        return [column.blocks(int(starts[0]), int(starts[0] + counts[0]))]
    return [iter([rows]) for rows in np.split(column.read_runs(starts, counts), np.cumsum(counts)[:-1])]
