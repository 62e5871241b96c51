"""What raw and compressed columns share: the committed rows of one Zarr array, viewed a page at a time."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from replaystore._arrays import Array, Bytes, Ints
from replaystore._messages import advice
from replaystore.errors import OutOfRangeError, StaleSnapshotError
from replaystore.storage.columns.base import Column
from replaystore.storage.format.layout import ENTRY_BYTES, power_of_two_within
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource, DamagedFileError, Extent
from replaystore.storage.sources.locations import read_root
from replaystore.storage.system.memory import address_of, will_need

_CHECK_BEFORE_ALLOCATING = 64 << 20


@cache
def compiled() -> Any:
    """The kernels, imported at the first gather: writing and streaming do without Numba's start-up time."""
    from replaystore.storage.columns import kernels

    return kernels


class Page(NamedTuple):
    view: Bytes
    entries: Ints | None = None  # of a compressed page: the offset in `view`, and the size, of each chunk


class Resident(NamedTuple):
    """The pages in view. It is replaced, never changed, so whoever holds one may use its addresses."""

    pages: dict[int, Page]
    addresses: Ints  # of each page from the column's first; 0 where it is not in view


class StoredColumn(Column):
    """A page is a shard of a local store, and a part of one where bytes have to be fetched."""

    def __init__(self, source: ByteSource, root: Root, array: str) -> None:
        self.layout = layout = root.layouts[array]
        super().__init__(layout.dtype, layout.shape)
        self.source, self._root, self._array = source, root, array
        self.first, self.end = root.extent(array)
        self.page_rows = layout.shard_rows
        page_bytes, self._most_pages = source.paging(root, array)
        if page_bytes is not None:
            wanted = power_of_two_within(page_bytes / self.row_bytes)
            self.page_rows = min(max(wanted, layout.chunk_rows), layout.shard_rows)
        self._all_pages = self._pages_between(self.first, self.end)
        self._fetched_indexes: set[int] = set()
        self._resident = Resident({}, np.zeros(0, np.int64))
        self._outgrown: Page | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self._root, self._array)

    @abstractmethod
    def _load(self, pages: list[int]) -> list[Page]:
        """View these pages, having checked all that could make reading them unsafe."""

    @abstractmethod
    def _read_shard(self, shard: int, start: int, out: Array) -> None:
        """Fill `out` from row `start` of a shard on."""

    @abstractmethod
    def _bytes_of(self, page: Page, start: int, stop: int) -> Bytes:
        """The stored bytes of rows [start, stop) of a page. `stop` may lie past its end."""

    @abstractmethod
    def check_shard(self, shard: int) -> None:
        """Check a shard's index and size."""

    def inherit(self, older: Self) -> None:
        """Take over from the same column in an earlier snapshot all that has not changed."""
        pages = older._resident.pages
        changed = older.end // self.page_rows if self.end > older.end else -1
        self._outgrown = pages.get(changed, older._outgrown)  # keeps the map that the longer page will share
        if pages:
            self._publish({n: page for n, page in pages.items() if n != changed and n in self._all_pages})

    def prepare(self) -> None:
        if not self.source.remote and len(self._all_pages) <= self._most_pages:
            self._view(list(self._all_pages))

    def read(self, start: int, stop: int) -> Array:
        try:
            return self._read(start, stop)
        except StaleSnapshotError:  # freed rows are still there for a snapshot that has them in view
            if not all(page in self._resident.pages for page in self._pages_between(start, stop)):
                raise
        return super().read(start, stop)

    def _read(self, start: int, stop: int) -> Array:
        layout = self.layout
        with self._explained():
            if not self.first <= start <= stop <= self.end:
                raise self._outside()
            if (stop - start) * self.row_bytes > _CHECK_BEFORE_ALLOCATING:
                for shard in layout.shards(start, stop):
                    self.check_shard(shard)
            out = np.empty((stop - start, *self.shape), self.dtype)
            for shard in layout.shards(start, stop):
                base = shard * layout.shard_rows
                low, high = max(start, base), min(stop, base + layout.shard_rows)
                self._read_shard(shard, low - base, out[low - start : high - start])
            self.source.confirm(self._root.id)
        return out

    def _pages_of(self, rows: Ints) -> list[int]:
        rows = rows[rows != -1]
        if len(rows) and not self.first <= rows.min() <= rows.max() < self.end:
            raise self._outside()
        pages: list[int] = np.unique(rows // self.page_rows).tolist()
        return pages

    def _pages_between(self, start: int, stop: int) -> range:
        return range(start // self.page_rows, -(-stop // self.page_rows))

    def prefetch_runs(self, starts: Ints, stops: Ints) -> None:
        runs = zip(starts.tolist(), stops.tolist(), strict=True)
        parts = [(page, start, stop) for start, stop in runs for page in self._pages_between(start, stop)]
        resident = self._view(list(dict.fromkeys(page for page, _, _ in parts)))
        for page, start, stop in parts:
            base = page * self.page_rows
            stored = self._bytes_of(resident.pages[page], max(start - base, 0), stop - base)
            will_need(address_of(stored), len(stored))

    def _view(self, wanted: list[int]) -> Resident:
        """Bring these pages into view. Past the limit, the others that came first make room."""
        resident = self._resident
        missing = [page for page in wanted if page not in resident.pages]
        if not missing and len(resident.addresses):
            return resident
        with self._explained():
            if self.source.remote:
                self._fetch_indexes(missing)
            loaded = dict(zip(missing, self._load(missing), strict=True))
            self.source.confirm(self._root.id)
        older = self._resident  # another thread may have replaced it meanwhile
        pages = older.pages | {n: resident.pages.get(n) or loaded[n] for n in wanted if n not in older.pages}
        if released := self.source.to_release(page.view for page in pages.values()):
            numbers = list(pages)
            for page in {numbers[position] for position in released}.difference(wanted):
                del pages[page]
        if len(pages) > self._most_pages:
            needed = set(wanted)
            for page in [page for page in pages if page not in needed][: len(pages) - self._most_pages]:
                del pages[page]
        return self._publish(pages, older)

    def _fetch_indexes(self, pages: list[int]) -> None:
        """All at once, where checking shard after shard would wait for a request each."""
        layout = self.layout
        shards = {page * self.page_rows // layout.shard_rows for page in pages} - self._fetched_indexes
        self.source.prefetch([Extent(layout.key(n), 0, layout.chunks_in(n, self.end) * ENTRY_BYTES) for n in shards])
        self._fetched_indexes |= shards

    def _publish(self, pages: dict[int, Page], older: Resident | None = None) -> Resident:
        """Any page of `older` that is among `pages` is the very same, and so keeps its address."""
        first, known = self._all_pages.start, older.pages if older else {}
        addresses = np.zeros(len(self._all_pages), np.int64)
        if older and known:
            places = np.fromiter(pages, np.int64, len(pages)) - first
            addresses[places] = older.addresses[places]
        for number in pages.keys() - known.keys():
            addresses[number - first] = address_of(pages[number].view)
        resident = self._resident = Resident(pages, addresses)
        return resident

    def _outside(self) -> OutOfRangeError:
        return OutOfRangeError(f"A row of {self.layout.name} outside {self.first} to {self.end - 1} was asked for.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """A file that is gone is no damage if a ring buffer freed it, or the whole store was replaced."""
        try:
            yield
        except DamagedFileError as error:
            if self.source.live:
                self.source.confirm(self._root.id)
                freed = read_root(self.source).extent(self._array)[0] // self.layout.shard_rows
                name, _, file = error.key.partition("/c.")
                if name == self.layout.name and file and int(file.partition(".")[0]) < freed:
                    raise StaleSnapshotError(
                        f"The ring buffer at {self.source.location} has freed rows that this snapshot still lists. "
                        + advice(
                            python="Call refresh() to see what it holds now.",
                            command="Pause its writers, and run the command again.",
                        )
                    ) from error
            raise
