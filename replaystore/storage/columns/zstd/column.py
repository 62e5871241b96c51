"""Reading zstd chunks. Each chunk that a batch needs is decoded once, on all cores."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from replaystore._arrays import Array, Bytes, Ints
from replaystore.storage.columns.chunk_reuse import read_chunks
from replaystore.storage.columns.stored import MappedPages, Page, StoredColumn
from replaystore.storage.columns.zstd import codec
from replaystore.storage.columns.zstd.scattering import Scatter, verified_table
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.layout import ENTRY_BYTES
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.system import buffers
from replaystore.storage.system.memory import will_need
from replaystore.storage.system.threads import on_all_cores

T = TypeVar("T")
_TASK_BYTES = 1 << 20  # decoded per task: large enough to hide the task's overhead, and small enough for the cache
_MAX_READ_BYTES = 64 << 20


class ZstdColumn(StoredColumn):
    def __init__(self, source: ByteSource, root: Root, array: str) -> None:
        super().__init__(source, root, array)
        self.rows_coded_together = self.layout.chunk_rows
        self._indexes: dict[int, Ints] = {}
        self._verified: Ints | None = None  # made for the first batch
        self._task_chunks = max(_TASK_BYTES // self.layout.chunk_bytes, 1)

    def _move(self, first: int, end: int) -> None:
        """The index entries of full chunks never change, so they are kept too."""
        layout = self.layout
        full_rows = self.end - self.end % layout.chunk_rows
        indexes = self._indexes.copy().items()
        self._indexes = {shard: index[: layout.chunks_in(shard, full_rows)] for shard, index in indexes}
        super()._move(first, end)

    def _index(self, shard: int) -> Ints:
        index = self._indexes.get(shard, codec.NO_ENTRIES)
        chunks = self.layout.chunks_in(shard, self.end)
        if len(index) < chunks:
            index = codec.read_index(self.source, self.layout, shard, chunks, index)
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

    def _decode(self, frames: list[Bytes], first_chunk: int) -> list[Bytes]:
        size = self.layout.chunk_bytes
        decoded = codec.decompress(frames, size)
        if decoded is None:
            bad = next((i for i, frame in enumerate(frames) if codec.decompress([frame], size) is None), 0)
            raise self._damaged(first_chunk + bad)
        return decoded

    def _damaged(self, chunk: int) -> DamagedFileError:
        row = chunk * self.layout.chunk_rows
        key = self.layout.key(row // self.layout.shard_rows)
        return self.source.damaged(key, f"holds a damaged chunk, at row {row}")

    def _read_shard(self, shard: int, start: int, out: Array) -> None:
        layout, flat = self.layout, out.reshape(-1).view(np.uint8)
        low, high = start // layout.chunk_rows, -(-(start + len(out)) // layout.chunk_rows)
        reusable = read_chunks.get()

        def task(first: int) -> None:
            entries = self._index(shard)[first : min(first + self._task_chunks, high)].tolist()
            origin = entries[0][0]
            size = sum(entries[-1]) - origin
            if size <= _MAX_READ_BYTES:
                data = self.source.read(layout.key(shard), origin, size)
                frames = [data[offset - origin : offset - origin + length] for offset, length in entries]
            else:  # superseded copies of chunks lie between them
                frames = [self.source.read(layout.key(shard), *entry) for entry in entries]
            chunks = self._decode(frames, shard * (layout.shard_rows // layout.chunk_rows) + first)
            for number, chunk in enumerate(chunks, first):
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
            indexes.append(entries)
        return [Page(view, entries) for view, entries in zip(self.source.views(extents), indexes, strict=True)]

    def _frames(self, chunks: Ints) -> tuple[Ints, MappedPages]:
        """The address, the stored size and the number of these chunks, which are sorted, and their pages."""
        pages, within = np.divmod(chunks, self.page_rows // self.layout.chunk_rows)
        edges = _edges_of_equals(pages)
        numbers = pages[edges[:-1]].tolist()
        mapped = self._map_pages(numbers)
        frames = np.empty((len(chunks), 3), np.int64)
        frames[:, 2] = chunks
        origins = []
        for number, (low, high) in zip(numbers, itertools.pairwise(edges.tolist()), strict=True):
            entries = mapped.pages[number].entries
            assert entries is not None
            frames[low:high, :2] = entries.take(within[low:high], axis=0)
            origins.append(entries.item(0))
        frames[:, 0] += mapped.addresses[pages - self.all_pages.start] - np.repeat(origins, edges[1:] - edges[:-1])
        return frames, mapped

    def _chunks_of(self, rows: Ints) -> tuple[Ints, Ints]:
        """The chunks of these rows, which are sorted, and where the rows of each chunk start and stop."""
        if not self.first <= rows[0] <= rows[-1] < self.end:
            raise self._range_error()
        chunks = rows // self.layout.chunk_rows
        edges = _edges_of_equals(chunks)
        return chunks[edges[:-1]], edges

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
        if not len(rows):
            return []
        layout = self.layout
        order = rows.argsort()
        rows = rows[order]
        chunks, edges = self._chunks_of(rows)
        frames, mapped = self._frames(chunks)
        verified = self._verified = verified_table((self.end - self.first) // layout.chunk_rows, self._verified)
        scatter = Scatter(layout, frames, mapped, verified, edges, rows, out, places[order])

        def task(low: int) -> None:
            high = min(low + self._task_chunks, len(chunks))
            if not scatter.run(low, high):
                bad = next((k for k in range(low, high) if not scatter.run(k, k + 1)), low)
                raise self._damaged(int(chunks[bad]))

        return [partial(task, low) for low in range(0, len(chunks), self._task_chunks)]

    def prefetch(self, rows: Ints) -> None:
        rows = np.sort(rows[rows != -1])
        if len(rows):
            frames, _mapped = self._frames(self._chunks_of(rows)[0])
            for address, size, _ in frames.tolist():
                will_need(address, size)

    def _bytes_of(self, page: Page, start: int, stop: int) -> Bytes:
        assert page.entries is not None
        chunks = page.entries[start // self.layout.chunk_rows : -(-stop // self.layout.chunk_rows)]
        origin = page.entries[0, 0]
        return page.view[chunks[0, 0] - origin : chunks[-1].sum() - origin]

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


def _edges_of_equals(values: Ints) -> Ints:
    """Where each run of equal values starts, and where the last one stops.

    >>> _edges_of_equals(np.array([4, 4, 7, 9, 9]))
    array([0, 2, 3, 5])
    """
    is_edge = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_edge[1:-1])
    return is_edge.nonzero()[0]
