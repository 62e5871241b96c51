"""Appending zstd chunks."""

import itertools
import os

import numpy as np

from replaystore._arrays import Bytes
from replaystore.storage.columns.appender import Appender
from replaystore.storage.columns.chunk_reuse import read_chunks
from replaystore.storage.columns.zstd import codec
from replaystore.storage.format.layout import ENTRY_BYTES, ArrayLayout
from replaystore.storage.sources.folder import Folder
from replaystore.storage.system import disk
from replaystore.storage.system.threads import on_all_cores


class ZstdAppender(Appender):
    """To add rows to a partly filled chunk, it writes a longer copy, syncs that, and then changes the index entry."""

    def __init__(self, folder: Folder, layout: ArrayLayout, end: int, durable: bool) -> None:
        super().__init__(folder, layout, end, durable)
        self._reusable = read_chunks.get()
        self._cursor = layout.index_bytes  # where the next chunk goes in the last shard
        shard, row = divmod(end, layout.shard_rows)
        if row:
            offset, size = codec.read_index(folder, layout, shard, layout.chunks_in(shard, end))[-1].tolist()
            self._cursor = offset + size
            if filled := row % layout.chunk_rows:
                chunk = codec.decompress([folder.read(layout.key(shard), offset, size)], layout.chunk_bytes)
                if chunk is None:
                    raise folder.damaged(layout.key(shard), f"holds a damaged chunk, at row {end - filled}")
                self._pending = [chunk[0][: filled * layout.row_bytes]]
                self._written = end - filled

    def _flush(self, last: bool) -> None:
        layout, data = self._layout, self._take_pending()
        full_bytes = len(data) - len(data) % layout.chunk_bytes
        chunks = list(data[:full_bytes].reshape(-1, layout.chunk_bytes))
        if last and full_bytes < len(data):
            chunks.append(np.pad(data[full_bytes:], (0, full_bytes + layout.chunk_bytes - len(data))))
        elif not last:
            self._pending = [data[full_bytes:].copy()]  # the caller may reuse its buffer for the next block
        step = max((256 << 10) // layout.chunk_bytes, 1)
        groups = [chunks[at : at + step] for at in range(0, len(chunks), step)]
        frames = list(itertools.chain(*on_all_cores(lambda group: list(map(self._compress, group)), groups)))
        while frames:
            shard, row = divmod(self._written, layout.shard_rows)
            room = (layout.shard_rows - row) // layout.chunk_rows
            self._write(shard, row // layout.chunk_rows, frames[:room])
            frames = frames[room:]

    def _compress(self, chunk: Bytes) -> bytes:
        return (self._reusable and self._reusable.find(chunk)) or codec.compress(chunk)

    def _write(self, shard: int, chunk: int, frames: list[bytes]) -> None:
        rewrites = self._written < self._committed
        is_new = chunk == 0 and not rewrites
        if is_new:
            self._cursor = self._layout.index_bytes
        sizes = np.array([len(frame) for frame in frames], np.int64)
        ends = self._cursor + np.cumsum(sizes)
        descriptor = self._open(shard, is_new, self._cursor)
        try:
            disk.write(descriptor, b"".join(frames), self._cursor)
            if rewrites and self._durable:
                disk.sync(descriptor)  # the copy holds committed rows, so sync it before the entry points to it
            disk.write(descriptor, np.stack([ends - sizes, sizes], axis=1), chunk * ENTRY_BYTES)
        finally:
            os.close(descriptor)
        self._cursor = int(ends[-1])
        self._written += len(frames) * self._layout.chunk_rows
