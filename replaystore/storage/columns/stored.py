"""The base class for reading one Zarr array of a store. It memory-maps the array's files, a page at a time."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from replaystore._arrays import Array, Bytes, Ints
from replaystore._messages import advice
from replaystore.errors import OutOfRangeError, StaleSnapshotError
from replaystore.storage.columns.base import Column
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.layout import ENTRY_BYTES, power_of_two_within
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.sources.locations import read_root
from replaystore.storage.system.memory import address_of, will_need

_CHECK_BEFORE_ALLOCATING = 64 << 20


@cache
def load_kernels() -> Any:
    """The kernels. They are imported at the first gather, so code that does not sample never waits for Numba."""
    from replaystore.storage.columns import kernels

    return kernels


class Page(NamedTuple):
    view: Bytes
    entries: Ints | None = None  # of a compressed page: each chunk's offset in the file, and its size


class MappedPages(NamedTuple):
    """The mapped pages. This is immutable, so its addresses stay valid for as long as a thread refers to it."""

    pages: dict[int, Page]
    addresses: Ints  # of every page of the column, in order; 0 for a page that is not mapped


_NO_PAGES = MappedPages({}, np.zeros(0, np.int64))


class StoredColumn(Column):
    """The committed rows [first, end) of an array. A page is a shard, or part of a shard if the store is remote."""

    def __init__(self, source: ByteSource, root: Root, array: str) -> None:
        self.layout = layout = root.layouts[array]
        super().__init__(layout.dtype, layout.shape)
        self.source = source
        self._root = root
        self._array = array
        self.first, self.end = root.extent(array)
        self.page_rows = layout.shard_rows
        page_bytes, self._max_pages = source.paging(root, array)
        if page_bytes is not None:
            wanted = power_of_two_within(page_bytes / self.row_bytes)
            self.page_rows = min(max(wanted, layout.chunk_rows), layout.shard_rows)
        self.all_pages = self._pages_between(self.first, self.end)
        self._fetched_indexes: set[int] = set()
        self._resident = _NO_PAGES
        self._old_last_page: Page | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self._root, self._array)

    @abstractmethod
    def _load(self, pages: list[int]) -> list[Page]:
        """Map these pages, after checking everything that could make reading them unsafe."""

    @abstractmethod
    def _read_shard(self, shard: int, start: int, out: Array) -> None:
        """Fill `out` from row `start` of a shard on."""

    @abstractmethod
    def _bytes_of(self, page: Page, start: int, stop: int) -> Bytes:
        """The stored bytes of rows [start, stop) of a page. `stop` may lie past its end."""

    @abstractmethod
    def check_shard(self, shard: int) -> None:
        """Check a shard's index and size."""

    @abstractmethod
    def salvage(self, key: str, start: int, stop: int) -> Bytes:
        """The decoded bytes of rows [start, stop) of one shard, even if other parts of the shard are damaged."""

    def at(self, source: ByteSource, root: Root, array: str) -> Self:
        """The same array at a later commit, where its key may differ. It keeps what this one has mapped and checked."""
        first, end = root.extent(array)
        if not end and array == self._array:  # nothing can be read from it
            return self
        column = object.__new__(type(self))
        column.__dict__ = self.__dict__ | {"source": source, "_root": root, "_array": array}
        if end != self.end or first != self.first:
            column._move(first, end)
        return column

    def _move(self, first: int, end: int) -> None:
        """Make a new copy hold these rows. A subclass replaces whatever it has worked out from `first` and `end`."""
        pages, addresses = self._resident
        older_pages = self.all_pages
        changed = self.end // self.page_rows if end > self.end else -1
        self.first = first
        self.end = end
        self.all_pages = self._pages_between(first, end)
        if self.all_pages != older_pages:
            _, self._max_pages = self.source.paging(self._root, self._array)  # undoes `share_mappings`
        if not pages:
            self._resident = _NO_PAGES
            return
        last = pages.get(changed)
        longer = last and changed in self.all_pages and self._longer_page(changed, last)
        if longer and self.all_pages == older_pages:
            self._resident = MappedPages(pages | {changed: longer}, addresses)
            return
        self._old_last_page = last or self._old_last_page  # keeps its mapping alive for reuse
        kept = {n: page for n, page in pages.items() if n != changed and n in self.all_pages}
        self._set_pages(kept | {changed: longer} if longer else kept)

    def _longer_page(self, number: int, page: Page) -> Page | None:
        """A mapped page with the rows that were added to it, at the same address. None has it loaded when needed."""
        return None

    def prepare(self) -> None:
        count = len(self.all_pages)
        if not self.source.remote and len(self._resident.pages) < count <= self._max_pages:
            self._map_pages(list(self.all_pages))

    def read(self, start: int, stop: int) -> Array:
        try:
            return self._read(start, stop)
        except StaleSnapshotError:  # a ring buffer freed these rows, but pages that are mapped can still be read
            if not all(page in self._resident.pages for page in self._pages_between(start, stop)):
                raise
        return super().read(start, stop)

    def _read(self, start: int, stop: int) -> Array:
        layout = self.layout
        if not self.first <= start <= stop <= self.end:
            raise self._range_error()
        try:
            if (stop - start) * self.row_bytes > _CHECK_BEFORE_ALLOCATING:
                for shard in layout.shards(start, stop):
                    self.check_shard(shard)
            out = np.empty((stop - start, *self.shape), self.dtype)
            for shard in layout.shards(start, stop):
                base = shard * layout.shard_rows
                low = max(start, base)
                self._read_shard(shard, low - base, out[low - start : base + layout.shard_rows - start])
            self.source.confirm(self._root.id)
        except DamagedFileError as error:
            self._raise_if_stale(error)
            raise
        return out

    def _pages_of(self, rows: Ints) -> list[int]:
        rows = rows[rows != -1]
        if len(rows) and not self.first <= rows.min() <= rows.max() < self.end:
            raise self._range_error()
        pages: list[int] = np.unique(rows // self.page_rows).tolist()
        return pages

    def _pages_between(self, start: int, stop: int) -> range:
        return range(start // self.page_rows, -(-stop // self.page_rows))

    def prefetch_runs(self, starts: Ints, stops: Ints) -> None:
        for part in self.mapped_bytes(zip(starts.tolist(), stops.tolist(), strict=True)):
            will_need(address_of(part), len(part))

    def mapped_bytes(self, runs: Iterable[tuple[int, int]]) -> list[Bytes]:
        """The stored bytes of each run of rows (start, stop), in a piece for each page. Nothing is copied."""
        parts = [
            (page, start, stop) for start, stop in runs if stop > start for page in self._pages_between(start, stop)
        ]
        pages = self._map_pages(list(dict.fromkeys(page for page, _, _ in parts))).pages
        rows = self.page_rows
        return [
            self._bytes_of(pages[page], max(start - page * rows, 0), stop - page * rows) for page, start, stop in parts
        ]

    def map_rows(self, rows: Ints) -> MappedPages:
        """The mapped pages, among which are those of `rows`."""
        return self._map_pages(self._pages_of(rows) if len(rows) else [])

    def _map_pages(self, wanted: list[int]) -> MappedPages:
        """Map these pages. If that exceeds the limit, unmap the oldest other pages."""
        mapped = self._resident
        missing = [page for page in wanted if page not in mapped.pages]
        if not missing and len(mapped.addresses):
            return mapped
        with self._detecting_staleness():
            if self.source.remote:
                self.fetch_indexes(page * self.page_rows // self.layout.shard_rows for page in missing)
            loaded = dict(zip(missing, self._load(missing), strict=True))
            self.source.confirm(self._root.id)
        older = self._resident  # another thread may have replaced it meanwhile
        pages = older.pages | {n: mapped.pages.get(n) or loaded[n] for n in wanted if n not in older.pages}
        if released := self.source.to_release(page.view for page in pages.values()):
            numbers = list(pages)
            for page in {numbers[position] for position in released}.difference(wanted):
                del pages[page]
        if len(pages) > self._max_pages:
            needed = set(wanted)
            for page in [page for page in pages if page not in needed][: len(pages) - self._max_pages]:
                del pages[page]
        return self._set_pages(pages, older)

    def fetch_indexes(self, wanted: Iterable[int]) -> None:
        """Fetch the indexes of these shards in parallel, before they are read one by one."""
        layout = self.layout
        shards = set(wanted) - self._fetched_indexes
        self.source.prefetch([Extent(layout.key(n), 0, layout.chunks_in(n, self.end) * ENTRY_BYTES) for n in shards])
        self._fetched_indexes |= shards

    def _set_pages(self, pages: dict[int, Page], older: MappedPages | None = None) -> MappedPages:
        """Make `pages` the mapped pages. Those that `older` has too must be the same objects."""
        first = self.all_pages.start
        known = older.pages if older else {}
        addresses = np.zeros(len(self.all_pages), np.int64)
        if older and known:
            places = np.fromiter(pages, np.int64, len(pages)) - first
            addresses[places] = older.addresses[places]
        for number in pages.keys() - known.keys():
            addresses[number - first] = address_of(pages[number].view)
        mapped = self._resident = MappedPages(pages, addresses)
        return mapped

    def _range_error(self) -> OutOfRangeError:
        return OutOfRangeError(f"A row of {self.layout.name} outside {self.first} to {self.end - 1} was asked for.")

    @contextmanager
    def _detecting_staleness(self) -> Iterator[None]:
        try:
            yield
        except DamagedFileError as error:
            self._raise_if_stale(error)
            raise

    def _raise_if_stale(self, error: DamagedFileError) -> None:
        """Report a missing file as a stale snapshot, not as damage, if a ring freed it or the store was replaced."""
        if not self.source.live:
            return
        self.source.confirm(self._root.id)
        root = read_root(self.source)  # in which the field may have another name
        firsts = {layout.name: root.extent(array)[0] for array, layout in root.layouts.items()}
        freed = firsts.get(self.layout.name, 0) // self.layout.shard_rows
        name, _, file = error.key.partition("/c.")
        if name == self.layout.name and file and int(file.partition(".")[0]) < freed:
            raise StaleSnapshotError(
                f"The ring buffer at {self.source.location} has freed rows that this snapshot still lists. "
                + advice(
                    python="Call refresh() to see what it holds now.",
                    command="Pause its writers, and run the command again.",
                )
            ) from error


def share_mappings(columns: Sequence[StoredColumn]) -> None:
    """Have the columns of several stores keep no more pages mapped than one store may, each in proportion to its size.

    A remote source maps its cache files, not single pages, and limits those itself.
    """
    local = [column for column in columns if not column.source.remote]
    total = sum(len(column.all_pages) for column in local)
    if total > ByteSource.max_views:
        for column in local:
            share = max(len(column.all_pages) * ByteSource.max_views // total, 1)
            column._max_pages = min(column._max_pages, share)
