"""Reading zstd chunks. Each chunk that a batch needs is decoded once, on all cores."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from replaystore._arrays import Array, Bytes, Ints
from replaystore.storage.columns.chunk_reuse import read_chunks
from replaystore.storage.columns.stored import MappedPages, Page, StoredColumn, load_kernels
from replaystore.storage.columns.zstd import codec
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.layout import ENTRY_BYTES
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.system import buffers
from replaystore.storage.system.memory import address_of, will_need
from replaystore.storage.system.threads import on_all_cores

T = TypeVar("T")
_TASK_BYTES = 1 << 20  # decoded per task: large enough to hide the task's overhead, and small enough for the cache


class ZstdColumn(StoredColumn):
    def __init__(self, source: ByteSource, root: Root, array: str) -> None:
        super().__init__(source, root, array)
        self.rows_coded_together = self.layout.chunk_rows
        self._indexes: dict[int, Ints] = {}
        self._task_chunks = max(_TASK_BYTES // self.layout.chunk_bytes, 1)

    def _index(self, shard: int) -> Ints:
        index = self._indexes.get(shard)
        if index is None:
            index = codec.read_index(self.source, self.layout, shard, self.layout.chunks_in(shard, self.end))
            if len(self._indexes) >= 64:
                self._indexes = {}
            self._indexes[shard] = index
        return index

    def check_shard(self, shard: int) -> None:
        self._retry_once(lambda: self._index(shard))

    def _retry_once(self, attempt: Callable[[], T], *, uses_pages: bool = False) -> T:
        """Retry with a fresh index: a writer that extends the last chunk changes its entry, perhaps in mid-read."""
        try:
            return attempt()
        except DamagedFileError:
            if self.source.remote:  # the cache has dropped the file, so drop the old copies here too
                self._indexes = {}
                self._set_pages({})
            if not self.source.live:
                raise
        self._indexes = {}
        if uses_pages:
            self._reload_last_page()
        return attempt()

    def _reload_last_page(self) -> None:
        """If reloading fails, the old mapping stays. It may be the only copy of rows that a ring buffer freed."""
        last = self.all_pages[-1]
        if last in self._resident.pages:
            with self._detecting_staleness():
                (page,) = self._load([last])
                self.source.confirm(self._root.id)
            self._set_pages(self._resident.pages | {last: page})

    def _decode(self, frames: list[Bytes], chunks: Ints) -> list[Bytes]:
        size = self.layout.chunk_bytes
        decoded = codec.decompress(frames, size)
        if decoded is None:
            bad = next((i for i, frame in enumerate(frames) if codec.decompress([frame], size) is None), 0)
            row = int(chunks[bad]) * self.layout.chunk_rows
            key = self.layout.key(row // self.layout.shard_rows)
            raise self.source.damaged(key, f"holds a damaged chunk, at row {row}")
        return decoded

    def _read_shard(self, shard: int, start: int, out: Array) -> None:
        layout, flat = self.layout, out.reshape(-1).view(np.uint8)
        low, high = start // layout.chunk_rows, -(-(start + len(out)) // layout.chunk_rows)
        reusable = read_chunks.get()

        def task(first: int) -> None:
            entries = self._index(shard)[first : min(first + self._task_chunks, high)].tolist()
            origin = entries[0][0]
            size = sum(entries[-1]) - origin
            if size <= 64 * _TASK_BYTES:
                data = self.source.read(layout.key(shard), origin, size)
                frames = [data[offset - origin : offset - origin + length] for offset, length in entries]
            else:  # superseded copies of chunks lie between them
                frames = [self.source.read(layout.key(shard), *entry) for entry in entries]
            numbers = shard * (layout.shard_rows // layout.chunk_rows) + first + np.arange(len(frames))
            for number, chunk in enumerate(self._decode(frames, numbers), first):
                if reusable is not None:
                    reusable.add(chunk, frames[number - first])
                at = number * layout.chunk_bytes - start * self.row_bytes
                flat[max(at, 0) : at + len(chunk)] = chunk[max(-at, 0) : len(flat) - at]

        self.check_shard(shard)
        self._retry_once(lambda: on_all_cores(task, range(low, high, self._task_chunks)))

    def _load(self, pages: list[int]) -> list[Page]:
        extents, indexes = [], []
        for page in pages:
            shard, row = divmod(page * self.page_rows, self.layout.shard_rows)
            self.check_shard(shard)
            entries = self._index(shard)[row // self.layout.chunk_rows :][: self.page_rows // self.layout.chunk_rows]
            origin = int(entries[0, 0])
            extents.append(Extent(self.layout.key(shard), origin, int(entries[-1].sum()) - origin))
            indexes.append(entries - (origin, 0))
        return [Page(view, entries) for view, entries in zip(self.source.views(extents), indexes, strict=True)]

    def _frames(self, chunks: Ints, mapped: MappedPages) -> list[Bytes]:
        """The stored bytes of these chunks, which are sorted."""
        pages, within = np.divmod(chunks, self.page_rows // self.layout.chunk_rows)
        frames = []
        for part in np.split(np.arange(len(chunks)), np.flatnonzero(np.diff(pages)) + 1):
            view, entries = mapped.pages[int(pages[part[0]])]
            assert entries is not None
            frames += [view[offset : offset + size] for offset, size in entries[within[part]].tolist()]
        return frames

    def take(self, rows: Ints) -> Array:
        out = buffers.empty(rows.shape + self.shape, self.dtype)
        out[rows == -1] = 0
        places = np.flatnonzero(rows != -1)
        wanted = rows.ravel()[places]

        def attempt() -> None:
            on_all_cores(lambda task: task(), self.take_tasks(wanted, out, places))

        self._retry_once(attempt, uses_pages=True)
        return out

    def take_tasks(self, rows: Ints, out: Array, places: Ints) -> list[Callable[[], None]]:
        pages = self._pages_of(rows)
        if not pages:
            return []
        order = np.argsort(rows)
        chunk_of, within = np.divmod(rows[order], self.layout.chunk_rows)
        chunks, starts, slots = np.unique(chunk_of, return_index=True, return_inverse=True)
        starts = np.append(starts, len(order))
        offsets = slots * self.layout.chunk_bytes + within * self.row_bytes  # in the decoded chunks, end to end
        targets = address_of(out) + places[order] * self.row_bytes
        frames = self._frames(chunks, self._map_pages(pages))

        def task(low: int) -> None:
            high = min(low + self._task_chunks, len(chunks))
            decoded = codec.decompress_together(frames[low:high], self.layout.chunk_bytes)
            if decoded is None:  # the slow path finds the damaged chunk, and names it
                decoded = np.concatenate(self._decode(frames[low:high], chunks[low:high]))
            part = slice(starts[low], starts[high])
            sources = offsets[part] + (address_of(decoded) - low * self.layout.chunk_bytes)
            load_kernels().scatter(sources, targets[part], self.row_bytes)
            codec.recycle(decoded)
            assert out is not None  # this reference keeps `out` alive if the task outlives an interrupted batch

        return [partial(task, low) for low in range(0, len(chunks), self._task_chunks)]

    def prefetch(self, rows: Ints) -> None:
        if pages := self._pages_of(rows.ravel()):
            chunks = np.unique(rows[rows != -1] // self.layout.chunk_rows)
            for frame in self._frames(chunks, self._map_pages(pages)):
                will_need(address_of(frame), len(frame))

    def _bytes_of(self, page: Page, start: int, stop: int) -> Bytes:
        assert page.entries is not None
        chunks = page.entries[start // self.layout.chunk_rows : -(-stop // self.layout.chunk_rows)]
        return page.view[chunks[0, 0] : chunks[-1].sum()]

    def salvage(self, key: str, start: int, stop: int) -> Bytes:
        chunk_rows = self.layout.chunk_rows
        chunks = range(start // chunk_rows, -(-stop // chunk_rows))
        data = np.concatenate([self._salvage_chunk(key, chunk) for chunk in chunks])
        return data[start % chunk_rows * self.row_bytes :][: (stop - start) * self.row_bytes]

    def _salvage_chunk(self, key: str, chunk: int) -> Bytes:
        entry = self.source.read(key, chunk * ENTRY_BYTES, ENTRY_BYTES).view(np.int64).reshape(1, 2)
        decoded = None
        if codec.are_valid_entries(self.layout, entry):
            decoded = codec.decompress([self.source.read(key, *entry[0].tolist())], self.layout.chunk_bytes)
        if decoded is None:
            raise self.source.damaged(key, f"has lost its chunk {chunk}")
        return decoded[0]
