"""One episode's part of an encoded field: appending it, and its checksum."""

from collections.abc import Callable, Iterable

import numpy as np
import xxhash

from replaystore._arrays import Bytes, Ints
from replaystore.storage.columns.appender import Appender
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.storage.format import records
from replaystore.storage.media.index import pack
from replaystore.storage.media.rows import EncodedRows


def append_episode(blocks: Iterable[EncodedRows], index: Appender, data: Appender) -> int:
    """Append the files and the index rows, and return the episode's checksum."""
    first_byte = data.end
    rows, checksum = stream_episode(blocks, data.add)
    digests = rows[:, records.CHECK].copy()
    rows[:, records.START] += first_byte
    rows[:, records.CHECK] = digests + records.row_checks(rows, index.end)
    index.add(rows)
    return checksum


def stream_episode(blocks: Iterable[EncodedRows], write: Callable[[Bytes], object] = len) -> tuple[Ints, int]:
    """Pass an episode's files to `write`. Return its index, with offsets from its first byte, and its checksum.

    The checksum covers the files and then that index, so it is the same wherever the episode is stored.
    """
    hasher = xxhash.xxh3_64()
    parts = []
    checks = []
    written = 0
    for block in filter(len, blocks):
        packed, ranges = pack(block.index)
        packed[:, records.START] += written
        parts.append(packed)
        checks.append(block.verify)
        for start, stop in ranges:
            for at in range(start, stop, BLOCK_BYTES):
                piece = block.data.read(at, min(at + BLOCK_BYTES, stop))
                hasher.update(piece.data)
                write(piece)
            written += stop - start
    index = np.concatenate(parts)
    hasher.update(index.data)
    checksum = records.signed(hasher.intdigest())
    if len(checks) == 1 and checks[0] is not None:
        checks[0](checksum)
    return index, checksum
