"""The tasks of a scan. Each checks a part of one array, and may run in another process."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array, Ints
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.storage.columns.encoded.column import EncodedColumn
from replaystore.storage.columns.encoded.episode import ReadBudget, stream_episode
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.format import records
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.integrity.salvage import Faults, SalvageColumn, is_metadata
from replaystore.storage.media.index import stored_size

_ELSEWHERE = ", unless the fault is in another file of that episode"


class Runs(NamedTuple):
    """Where some episodes lie in one array, and what each should hash to."""

    ids: Ints
    starts: Ints
    counts: Ints
    checksums: Ints

    def part(self, index: slice | NDArray[np.bool_]) -> "Runs":
        return Runs(*(values[index] for values in self))


class Findings(NamedTuple):
    """What one task found in one array."""

    good: NDArray[np.bool_]  # which episodes match their checksums
    faults: Faults
    claims: Sequence[tuple[int, int]] = ()  # in an encoded field: each episode's id, and the bytes read for it


def group_by_size(sizes: Array, limit: int) -> Iterator[tuple[int, int]]:
    """Split into ranges whose sizes sum to at most twice the limit. An item above the limit gets its own range."""
    large = sizes > limit
    edges = np.flatnonzero((np.diff(np.cumsum(sizes) // limit) > 0) | large[1:] | large[:-1]) + 1
    return itertools.pairwise([0, *edges.tolist(), len(sizes)])


def check_shards(column: StoredColumn, shards: range) -> Faults:
    faults = Faults()
    for shard in shards:
        with faults.catching():
            column.check_shard(shard)
    return faults


def check_runs(column: StoredColumn, runs: Runs, is_json: bool) -> Findings:
    """Return which episodes match their checksums in this array, and the faults found in the others."""
    good = np.zeros(len(runs.ids), bool)
    faults = Faults()
    salvaged = SalvageColumn(column)
    for low, high in group_by_size(runs.counts * float(column.row_bytes), BLOCK_BYTES):
        together = None
        if high - low > 1:
            with suppress(DamagedFileError):
                together = salvaged.read_runs(runs.starts[low:high], runs.counts[low:high])
        offset = 0
        for k, (episode, start, count, checksum) in enumerate(np.transpose(runs.part(slice(low, high))).tolist(), low):
            blocks = salvaged.blocks(start, start + count) if together is None else [together[offset : offset + count]]
            offset += count
            try:
                if is_json:
                    text = b"".join(block.data for block in blocks)
                    good[k] = not text or (records.checksum([text]) == checksum and is_metadata(text))
                else:
                    good[k] = records.checksum(blocks) == checksum
            except DamagedFileError as error:
                faults.add(error.key, error.fault)
                continue
            shards = range(0) if good[k] else column.layout.shards(start, start + count)
            caveat = _ELSEWHERE if len(shards) > 1 else ""
            for shard in shards:
                faults.add(column.layout.key(shard), f"does not match the checksum of episode {episode}{caveat}")
    return Findings(good, faults)


def check_encoded(column: EncodedColumn, runs: Runs) -> Findings:
    """`check_runs` for an encoded field. Checksums cover the stored bytes, so nothing is decoded."""
    good = np.zeros(len(runs.ids), bool)
    faults = Faults()
    budget = ReadBudget(column.data)
    claims = []
    for k, (episode, start, count, checksum) in enumerate(np.transpose(runs).tolist()):
        with faults.catching():
            rows = column.read_encoded(start, start + count)
            if (size := stored_size(rows.index)) is not None:
                budget.charge(episode, size)
                claims.append((episode, size))
                good[k] = stream_episode([rows])[1] == checksum
            if not good[k]:
                starts, sizes = rows.index[:, records.START], rows.index[:, records.SIZE]
                files = (0, 0) if size is None else (int(starts.min()), int((starts + sizes).max()))
                for array, span in ((column.index, (start, start + count)), (column.data, files)):
                    for shard in array.layout.shards(*span):
                        fault = f"does not match the checksum of episode {episode}{_ELSEWHERE}"
                        faults.add(array.layout.key(shard), fault)
    return Findings(good, faults, claims)
