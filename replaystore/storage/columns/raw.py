"""Columns of uncompressed rows. After its index, a shard is one contiguous array that kernels read in place."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from replaystore._arrays import Array, Bytes, Ints
from replaystore.storage.columns.base import Affine
from replaystore.storage.columns.stored import Page, StoredColumn, compiled
from replaystore.storage.format.layout import ENTRY_BYTES
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.system import buffers

_FUSED = {np.dtype(dtype): np.empty(0, dtype) for dtype in (np.float32, np.float64)}


class RawColumn(StoredColumn):
    def __init__(self, source: ByteSource, root: Root, array: str) -> None:
        super().__init__(source, root, array)
        self._bounds = np.array([self.page_rows.bit_length() - 1, self.first, self.end, self.row_bytes])
        self._checked: dict[int, int] = {}  # how many index entries of each shard were found right

    def inherit(self, older: Self) -> None:
        super().inherit(older)
        kept = self.first // self.layout.shard_rows
        self._checked = {shard: count for shard, count in older._checked.copy().items() if shard >= kept}

    def check_shard(self, shard: int) -> None:
        layout = self.layout
        done, chunks, key = self._checked.get(shard, 0), layout.chunks_in(shard, self.end), layout.key(shard)
        if done < chunks:
            entries = self.source.read(key, done * ENTRY_BYTES, (chunks - done) * ENTRY_BYTES)
            if entries.tobytes() != layout.raw_entries(done, chunks).tobytes():
                raise self.source.damaged(key, "has a wrong index: it is damaged, or another program rewrote it")
            self.source.require(key, layout.raw_size(chunks))
            self._checked[shard] = chunks

    def _read_shard(self, shard: int, start: int, out: Array) -> None:
        self.check_shard(shard)
        offset = self.layout.index_bytes + start * self.row_bytes
        self.source.read_into(self.layout.key(shard), offset, out.reshape(-1).view(np.uint8))

    def _load(self, pages: list[int]) -> list[Page]:
        extents = []
        for page in pages:
            shard, start = divmod(page * self.page_rows, self.layout.shard_rows)
            self.check_shard(shard)
            rows = min(self.page_rows, self.end - page * self.page_rows)
            offset = self.layout.index_bytes + start * self.row_bytes
            extents.append(Extent(self.layout.key(shard), offset, rows * self.row_bytes))
        return [Page(view) for view in self.source.views(extents)]

    def _run(self, kernel: Callable[..., bool], rows: Ints, *arguments: Any) -> None:
        """Call a kernel that gives up where a row's page is not in view, and again once it is."""
        resident = self._resident
        while not (len(resident.addresses) and kernel(rows, resident.addresses, self._bounds, *arguments)):
            resident = self._view(self._pages_of(rows))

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
            steps = np.empty((2, *self.shape))
            steps[0], steps[1] = affine.shift, affine.gain
            limits = affine.clip_raw, affine.clip
            arguments = (len(rows), _FUSED[self.dtype], steps.reshape(2, -1), limits, out.ravel())
            self._run(compiled().gather_normalized, rows.ravel(), *arguments)
        elif (length := rows.size // (len(rows) * rows.shape[1])) >= 8:
            self._run(compiled().gather_runs, rows.ravel(), length, out.ravel().view(np.uint8))
        else:
            self._run(compiled().gather, rows.ravel(), len(rows), out.ravel().view(np.uint8))
        return out

    def prefetch(self, rows: Ints) -> None:
        if rows.size:
            self._run(compiled().request_from_disk, np.sort(rows, axis=None))

    def _bytes_of(self, page: Page, start: int, stop: int) -> Bytes:
        return page.view[start * self.row_bytes : stop * self.row_bytes]
