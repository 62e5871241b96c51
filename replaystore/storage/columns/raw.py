"""The "raw" encoding. After its index, a shard is one contiguous array of rows, which kernels read in place."""

import os
import struct
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from replaystore._arrays import Array, Bytes, Ints
from replaystore.storage.columns.appender import Appender
from replaystore.storage.columns.base import MIN_RUN, Affine, Column, PageTable, Runs
from replaystore.storage.columns.encoding import Encoding
from replaystore.storage.columns.stored import Page, StoredColumn, load_kernels
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.layout import ENTRY_BYTES, ArrayLayout
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.system import buffers, disk

# Rows of these dtypes are normalised inside the gather. The empty array tells the kernel the dtype.
_FUSED = {np.dtype(dtype): np.empty(0, dtype) for dtype in (np.float32, np.float64)}
_JOIN_BELOW_BYTES = 256 << 10  # smaller pieces, on average, are quicker to copy than to write one by one
_WRITEBACK_BYTES = 4 << 20
_MAX_FILLED_BYTES = 64 << 10
_FEW_ENTRIES = 32  # of an index, which Python makes sooner than NumPy does


class InPlaceColumn(Column):
    """Rows that the gather kernels read where they lie."""

    @abstractmethod
    def _run(self, kernel: Callable[..., bool], rows: Ints, *arguments: Any) -> None:
        """Call a gather kernel with the addresses of the rows."""

    def take(self, rows: Ints) -> Array:
        taken: Array = self.gather(rows.reshape(1, -1)).reshape(rows.shape + self.shape)
        return taken

    def gather(self, rows: Ints, affine: Affine | None = None) -> Array:
        if affine is not None and self.dtype not in _FUSED:
            return super().gather(rows, affine)
        out = buffers.empty(rows.shape + self.shape, self.dtype if affine is None else np.dtype(np.float32))
        if not rows.size:
            return out
        if affine is not None:
            shift_gain = np.empty((2, *self.shape))
            shift_gain[0], shift_gain[1] = affine.shift, affine.gain
            limits = affine.clip_raw, affine.clip
            arguments = (len(rows), _FUSED[self.dtype], shift_gain.reshape(2, -1), limits, out.ravel())
            self._run(load_kernels().gather_normalized, rows.ravel(), *arguments)
        elif (length := rows.size // (len(rows) * rows.shape[1])) >= MIN_RUN:  # windows
            self._run(load_kernels().gather_runs, rows.ravel(), length, out.ravel().view(np.uint8))
        else:
            self._run(load_kernels().gather, rows.ravel(), len(rows), out.ravel().view(np.uint8))
        return out


class RawColumn(StoredColumn, InPlaceColumn):
    def __init__(self, source: ByteSource, root: Root, array: str) -> None:
        super().__init__(source, root, array)
        self._bounds = np.array([self.page_rows.bit_length() - 1, self.first, self.end, self.row_bytes])
        self._checked: dict[int, int] = {}  # for each shard, how many index entries have been checked

    def _move(self, first: int, end: int) -> None:
        layout = self.layout
        self._bounds = bounds = self._bounds.copy()
        bounds[1] = first
        bounds[2] = end
        kept = first // layout.shard_rows
        if kept != self.first // layout.shard_rows:
            self._checked = {shard: count for shard, count in self._checked.copy().items() if shard >= kept}
        elif (end - 1) // layout.chunk_rows == (self.end - 1) // layout.chunk_rows:  # the pages have these rows already
            shard = (end - 1) // layout.shard_rows
            last = self._resident.pages.get(shard)
            if last is None or self.source.is_current(
                last.view, layout.key(shard), layout.index_bytes + len(last.view)
            ):
                self.first = first
                self.end = end
                return
        super()._move(first, end)

    def _longer_page(self, number: int, page: Page) -> Page | None:
        try:
            self.check_shard(number)
        except DamagedFileError:  # reported if the page is needed
            return None
        view = self.source.longer_view(page.view, self._extent(number))
        return None if view is None else Page(view)

    def check_shard(self, shard: int) -> None:
        layout = self.layout
        done = self._checked.get(shard, 0)
        chunks = layout.chunks_in(shard, self.end)
        if done < chunks:
            key = layout.key(shard)
            entries = self.source.read_bytes(key, done * ENTRY_BYTES, (chunks - done) * ENTRY_BYTES)
            if entries != _index_entries(layout, done, chunks):
                raise self.source.damaged(key, "has a wrong index: it is damaged, or another program rewrote it")
            self.source.require(key, _file_size(layout, chunks))
            self._checked[shard] = chunks

    def unconfirmed_bytes(self, start: int, stop: int) -> bytes:
        """Rows of one shard. Unlike `read`, this leaves it to the caller to notice that the store was replaced."""
        layout = self.layout
        shard, row = divmod(start, layout.shard_rows)
        offset = layout.index_bytes + row * self.row_bytes
        try:
            self.check_shard(shard)
            return self.source.read_bytes(layout.key(shard), offset, (stop - start) * self.row_bytes)
        except DamagedFileError as error:
            self._raise_if_stale(error)
            raise

    def _read_shard(self, shard: int, start: int, out: Array) -> None:
        self.check_shard(shard)
        offset = self.layout.index_bytes + start * self.row_bytes
        self.source.read_into(self.layout.key(shard), offset, out.reshape(-1).view(np.uint8))

    def _load(self, pages: list[int]) -> list[Page]:
        for page in pages:
            self.check_shard(page * self.page_rows // self.layout.shard_rows)
        return [Page(view) for view in self.source.views(list(map(self._extent, pages)))]

    def _extent(self, page: int) -> Extent:
        """In a store that can grow, a page is a shard, and goes on to the end of its last chunk."""
        shard, start = divmod(page * self.page_rows, self.layout.shard_rows)
        rows = min(self.page_rows, self.end - page * self.page_rows)
        if self.source.live:
            rows += -rows % self.layout.chunk_rows
        return Extent(self.layout.key(shard), self.layout.index_bytes + start * self.row_bytes, rows * self.row_bytes)

    def _run(self, kernel: Callable[..., bool], rows: Ints, *arguments: Any) -> None:
        """Call a gather kernel. If it reports that a page is not mapped, map the pages and call it again."""
        mapped = self._resident
        while not (len(mapped.addresses) and kernel(rows, mapped.addresses, self._bounds, *arguments)):
            mapped = self.map_rows(rows)

    def page_table(self) -> PageTable | None:
        mapped = self._resident
        if self.source.remote or not 0 < len(self.all_pages) == len(mapped.pages) <= self._max_pages:
            return None
        return PageTable(self._bounds, mapped.addresses, mapped)

    def gather_runs(self, runs: Runs, affine: Affine | None = None) -> Array:
        mapped = self._resident
        if affine is None and len(mapped.addresses):
            out = buffers.empty(runs.shape + self.shape, self.dtype)
            target = out.ravel().view(np.uint8)
            if load_kernels().gather_known_runs(runs.starts, runs.counts, mapped.addresses, self._bounds, target):
                return out
        return super().gather_runs(runs, affine)  # which also maps the pages that are missing

    def prefetch(self, rows: Ints) -> None:
        if rows.size:
            self._run(load_kernels().request_from_disk, np.sort(rows, axis=None))

    def _bytes_of(self, page: Page, start: int, stop: int) -> Bytes:
        return page.view[start * self.row_bytes : stop * self.row_bytes]

    def salvage(self, key: str, start: int, stop: int) -> Bytes:
        return self.source.read(key, self.layout.index_bytes + start * self.row_bytes, (stop - start) * self.row_bytes)


class RawAppender(Appender):
    def _flush(self, last: bool) -> None:
        if len(self._pending) > 1 and sum(map(len, self._pending)) < _JOIN_BELOW_BYTES * len(self._pending):
            self._write(self._take_pending())
        while self._pending:
            self._write(self._pending.pop(0))

    def _write(self, data: Bytes) -> None:
        layout = self._layout
        while len(data):
            shard, row = divmod(self._written, layout.shard_rows)
            count = min(len(data) // layout.row_bytes, layout.shard_rows - row)
            size = count * layout.row_bytes
            old_chunks = -(-row // layout.chunk_rows)
            chunks = -(-(row + count) // layout.chunk_rows)
            offset = layout.index_bytes + row * layout.row_bytes
            descriptor = self._open(shard, row == 0, _file_size(layout, old_chunks))
            try:
                disk.write(descriptor, data[:size], offset)
                if chunks > old_chunks:
                    self._fill_chunk(descriptor, offset + size, _file_size(layout, chunks))
                    disk.write(descriptor, _index_entries(layout, old_chunks, chunks), old_chunks * ENTRY_BYTES)
                low = offset - offset % _WRITEBACK_BYTES
                high = offset + size - (offset + size) % _WRITEBACK_BYTES
                if low < high and (self._durable or self._folder.syncs_later):
                    disk.start_writeback(descriptor, low, high)
            finally:
                os.close(descriptor)
            data, self._written = data[size:], self._written + count

    def _fill_chunk(self, descriptor: int, start: int, stop: int) -> None:
        """Zarr needs the last chunk at full size. With zeros in place of a hole, later syncs allocate no blocks."""
        if start < stop:
            size = min(stop - start, _MAX_FILLED_BYTES) if self._durable else 1
            disk.write(descriptor, bytes(size), stop - size)


def _file_size(layout: ArrayLayout, chunks: int) -> int:
    return layout.index_bytes + chunks * layout.chunk_bytes


def _index_entries(layout: ArrayLayout, start: int, stop: int) -> bytes:
    """The offset and size of chunks [start, stop) of a shard."""
    size = layout.chunk_bytes
    offsets = range(_file_size(layout, start), _file_size(layout, stop), size)
    if len(offsets) <= _FEW_ENTRIES:
        return b"".join([struct.pack("<qq", offset, size) for offset in offsets])
    entries = np.full((len(offsets), 2), size, np.int64)
    entries[:, 0] = np.arange(offsets.start, offsets.stop, size)
    return entries.tobytes()


def _choose_rows(row_bytes: int) -> tuple[float, float]:
    """Even a small shard has a full index and a full last chunk. These sizes keep the sum of the two small."""
    return (64 << 10) / row_bytes, (128 << 20) / row_bytes


ENCODING = Encoding("raw", [], _choose_rows, RawColumn, RawAppender)
