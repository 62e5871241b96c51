"""Adding rows to one array, past its committed end. Nothing here is seen until the root says so.

No committed byte is ever overwritten and no file is ever shortened, with one exception: the index entry of a partly
filled compressed chunk, which moves to a new copy once that copy is on the disk.
"""

import os
from abc import ABC, abstractmethod

import numpy as np

from replaystore._arrays import Array, Bytes
from replaystore.storage.columns import zstd_codec
from replaystore.storage.format.layout import ABSENT, ENTRY_BYTES, ArrayLayout
from replaystore.storage.sources.folder import Folder
from replaystore.storage.system import disk
from replaystore.storage.system.threads import on_all_cores

_BUFFER_BYTES = 1 << 20


class Appender(ABC):
    """Holds no descriptor between calls, so that a store may have more fields than a process has open files."""

    def __init__(self, folder: Folder, layout: ArrayLayout, end: int, durable: bool) -> None:
        self._folder, self._layout, self._durable = folder, layout, durable
        self._committed = self._written = self.end = end
        self._pending: list[Bytes] = []
        self.touched: dict[str, None] = {}  # files, and folders with new files, that the commit has to sync

    @abstractmethod
    def _flush(self, last: bool) -> None:
        """Write what is pending, or as much of it as cannot change any more."""

    def add(self, rows: Array) -> None:
        """`rows` is contiguous, of the array's dtype, and stays unchanged until `finish`."""
        self._pending.append(rows.reshape(-1).view(np.uint8))
        self.end += len(rows)
        if (self.end - self._written) * self._layout.row_bytes >= _BUFFER_BYTES:
            self._flush(last=False)

    def finish(self) -> None:
        if self.end > self._committed:
            self._flush(last=True)

    def _take_pending(self) -> Bytes:
        parts, self._pending = self._pending, []
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])

    def _open(self, shard: int, fresh: bool, least: int) -> int:
        """A shard with no committed row starts afresh. Any other must hold `least` bytes, or a hole would hide that."""
        key = self._layout.key(shard)
        path = self._folder.path(key)
        try:
            descriptor = disk.create(path) if fresh else disk.reopen(path)
        except OSError as error:
            raise self._folder.translate(key, error, "write") from error
        try:
            if fresh:
                disk.write(descriptor, bytes([ABSENT]) * self._layout.index_bytes, 0)
                self.touched[os.path.dirname(path)] = None
            else:
                self._folder.check_file(key, os.fstat(descriptor), least)
        except BaseException:
            os.close(descriptor)
            raise
        self.touched[path] = None
        return descriptor


class RawAppender(Appender):
    def _flush(self, last: bool) -> None:
        layout, data = self._layout, self._take_pending()
        while len(data):
            shard, row = divmod(self._written, layout.shard_rows)
            size = min(len(data), (layout.shard_rows - row) * layout.row_bytes)
            stop = self._written + size // layout.row_bytes
            had, has = layout.chunks_in(shard, self._written), layout.chunks_in(shard, stop)
            offset = layout.index_bytes + row * layout.row_bytes
            descriptor = self._open(shard, row == 0, layout.raw_size(had))
            try:
                disk.write(descriptor, data[:size], offset)
                if has > had:
                    if offset + size < layout.raw_size(has):  # Zarr wants the last chunk whole too
                        disk.write(descriptor, b"\0", layout.raw_size(has) - 1)
                    disk.write(descriptor, layout.raw_entries(had, has), had * ENTRY_BYTES)
            finally:
                os.close(descriptor)
            data, self._written = data[size:], stop


class ZstdAppender(Appender):
    def __init__(self, folder: Folder, layout: ArrayLayout, end: int, durable: bool) -> None:
        super().__init__(folder, layout, end, durable)
        self._cursor = layout.index_bytes  # where the next chunk goes in the last shard
        shard, row = divmod(end, layout.shard_rows)
        if row:
            offset, size = zstd_codec.read_index(folder, layout, shard, layout.chunks_in(shard, end))[-1].tolist()
            self._cursor = offset + size
            if filled := row % layout.chunk_rows:
                chunk = zstd_codec.decompress([folder.read(layout.key(shard), offset, size)], layout.chunk_bytes)
                if chunk is None:
                    raise folder.damaged(layout.key(shard), f"holds a damaged chunk, at row {end - filled}")
                self._pending, self._written = [chunk[0][: filled * layout.row_bytes]], end - filled

    def _flush(self, last: bool) -> None:
        layout, data = self._layout, self._take_pending()
        whole = len(data) - len(data) % layout.chunk_bytes
        chunks = list(data[:whole].reshape(-1, layout.chunk_bytes))
        if last and whole < len(data):
            chunks.append(np.pad(data[whole:], (0, whole + layout.chunk_bytes - len(data))))
        elif not last:
            self._pending = [data[whole:].copy()]  # its source may fill the same buffer with the next block
        step = max((256 << 10) // layout.chunk_bytes, 1)
        groups = [chunks[at : at + step] for at in range(0, len(chunks), step)]
        frames = [
            frame
            for group in on_all_cores(lambda group: list(map(zstd_codec.compress, group)), groups)
            for frame in group
        ]
        while frames:
            shard, row = divmod(self._written, layout.shard_rows)
            room = (layout.shard_rows - row) // layout.chunk_rows
            self._write(shard, row // layout.chunk_rows, frames[:room])
            frames = frames[room:]

    def _write(self, shard: int, chunk: int, frames: list[bytes]) -> None:
        rewrites = self._written < self._committed
        fresh = chunk == 0 and not rewrites
        if fresh:
            self._cursor = self._layout.index_bytes
        sizes = np.array([len(frame) for frame in frames], np.int64)
        ends = self._cursor + np.cumsum(sizes)
        descriptor = self._open(shard, fresh, self._cursor)
        try:
            disk.write(descriptor, b"".join(frames), self._cursor)
            if rewrites and self._durable:
                disk.sync(descriptor)  # the copy holds committed rows: it must be safe before the entry points to it
            disk.write(descriptor, np.stack([ends - sizes, sizes], axis=1), chunk * ENTRY_BYTES)
        finally:
            os.close(descriptor)
        self._cursor = int(ends[-1])
        self._written += len(frames) * self._layout.chunk_rows
