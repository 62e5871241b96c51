"""One episode's part of an encoded field: appending it, and its checksum."""

from collections.abc import Callable, Iterable

import numpy as np
import xxhash

from replaystore._arrays import Bytes, Ints
from replaystore.errors import DamagedStoreError
from replaystore.storage.columns.appender import Appender
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.format import records
from replaystore.storage.media.index import pack
from replaystore.storage.media.rows import EncodedRows


class ReadBudget:
    """Stops a pass over an encoded field whose episodes claim the same bytes. It could otherwise read terabytes."""

    def __init__(self, data: StoredColumn) -> None:
        self._data = data
        self._left = 4 * (data.end - data.first)  # with room for a few sizes that were damaged by accident
        self._charged: dict[int, int] = {}

    def charge(self, episode: int, size: int) -> None:
        """Count the bytes of an episode's files. Pieces of an episode may share a clip, so only the largest counts."""
        more = max(size - self._charged.get(episode, 0), 0)
        self._charged[episode] = self._charged.get(episode, 0) + more
        self._left -= more
        if self._left < 0:
            raise DamagedStoreError(
                f"The episodes of {self._data.source.location}, up to episode {episode}, claim far more bytes than "
                f"{self._data.layout.name} holds. No writer makes such a store."
            )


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
        block.stored_size()  # raises if files overlap, which would have the same bytes read again and again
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


def copied_checksum(blocks: Iterable[EncodedRows]) -> int:
    """The checksum of an episode with these rows in a saved copy, where its clips have lost their unused frames."""
    return stream_episode(cut for rows in blocks for cut in rows.without_unused_frames())[1]


def checked(rows: EncodedRows) -> EncodedRows:
    """`rows`, compared with their episode's checksum if they have one. Slicing and decoding do not compare it."""
    if rows.verify is not None:
        stream_episode([rows])
    return rows
