"""One field of several stores as one column. Each store has its own range of the row numbers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.errors import OutOfRangeError
from replaystore.storage.columns.base import Column, ColumnPart, PageTable, run_rows
from replaystore.storage.columns.raw import InPlaceColumn, RawColumn
from replaystore.storage.columns.stored import MappedPages, load_kernels
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.system import buffers
from replaystore.storage.system.threads import on_all_cores

_NO_SUCH_ROW = "A row that is in none of the concatenated stores was asked for."


class ConcatColumn(Column):
    """Row r is in part k = r >> `bits`, where it is row r - `shifts[k]`. The parts may differ in encoding."""

    def __init__(self, parts: Sequence[Column], shifts: Ints, bits: int) -> None:
        super().__init__(parts[0].dtype, parts[0].shape)
        self._parts = parts
        self._shifts = shifts
        self._bits = bits

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._parts, self._shifts, self._bits)

    @property
    def parts(self) -> Sequence[Column]:
        return self._parts

    def by_part(self, rows: Ints) -> Iterator[ColumnPart]:
        numbers = rows >> self._bits
        if len(rows) and (rows.min() < -1 or numbers.max() >= len(self._parts)):
            raise OutOfRangeError(_NO_SUCH_ROW)
        order = np.argsort(numbers, kind="stable")
        edges = np.searchsorted(numbers, np.arange(len(self._parts) + 1), sorter=order)
        for number in np.flatnonzero(np.diff(edges)).tolist():
            places = order[edges[number] : edges[number + 1]]
            own = rows[places] - self._shifts[number]
            if own.min() < 0:  # a part would take -1 for a row of zeros
                raise OutOfRangeError(_NO_SUCH_ROW)
            yield ColumnPart(self._parts[number], places, own)

    def take(self, rows: Ints) -> Array:
        """All parts decode in one set of tasks, since each may have too few rows to keep the cores busy."""
        flat = rows.ravel()
        out = buffers.empty((len(flat), *self.shape), self.dtype)
        out[flat == -1] = np.zeros((), self.dtype)
        parts = list(self.by_part(flat))
        try:
            tasks = [task for column, places, own in parts for task in column.take_tasks(own, out, places)]
            on_all_cores(lambda task: task(), tasks)
        except DamagedFileError:  # a part's own `take` can tell damage from a write that is under way
            for column, places, own in parts:
                out[places] = column.take(own)
        return out.reshape(rows.shape + self.shape)

    def read(self, start: int, stop: int) -> Array:
        return self.read_runs(np.array([start]), np.array([stop - start]))

    def read_runs(self, starts: Ints, counts: Ints) -> Array:
        parts = list(self.by_part(starts))
        if len(parts) == 1:
            return parts[0].column.read_runs(parts[0].rows, counts)
        offsets = np.cumsum(counts) - counts
        out = np.empty((counts.sum(), *self.shape), self.dtype)
        for column, places, own in parts:
            out[run_rows(offsets[places], counts[places])] = column.read_runs(own, counts[places])
        return out

    def resized(self, size: tuple[int, int]) -> Column:
        return ConcatColumn([part.resized(size) for part in self._parts], self._shifts, self._bits)

    def prefetch(self, rows: Ints) -> None:
        for column, _, own in self.by_part(rows.ravel()):
            column.prefetch(own)

    def prefetch_runs(self, starts: Ints, stops: Ints) -> None:
        for column, places, own in self.by_part(starts):
            column.prefetch_runs(own, own + (stops - starts)[places])

    def prepare(self) -> None:
        for part in self._parts:
            part.prepare()


class _JoinedPages(NamedTuple):
    parts: list[MappedPages]  # these keep the addresses valid
    addresses: Ints


class RawConcatColumn(InPlaceColumn, ConcatColumn):
    """Raw parts have their page tables joined, so that one call of a gather kernel serves them all."""

    def __init__(self, parts: Sequence[RawColumn], shifts: Ints, bits: int) -> None:
        super().__init__(parts, shifts, bits)
        self._raw_parts = parts
        bounds = [-bits, 0, 0, self.row_bytes]
        pages = 0
        for part, shift in zip(parts, shifts.tolist(), strict=True):
            bounds += [shift, part.first, part.end, part.page_rows.bit_length() - 1, pages - part.all_pages.start]
            pages += len(part.all_pages)
        self._bounds = np.array(bounds, np.int64)
        self._joined = _JoinedPages([], np.zeros(0, np.int64))

    def _run(self, kernel: Callable[..., bool], rows: Ints, *arguments: Any) -> None:
        joined = self._joined
        while not (len(joined.addresses) and kernel(rows, joined.addresses, self._bounds, *arguments)):
            joined = self._joined = self._map_rows(rows)

    def prefetch(self, rows: Ints) -> None:
        if rows.size:
            self._run(load_kernels().request_from_disk, np.sort(rows, axis=None))

    def page_table(self) -> PageTable | None:
        tables = [table for part in self._raw_parts if (table := part.page_table()) is not None]
        if len(tables) < len(self._raw_parts):
            return None
        return PageTable(self._bounds, np.concatenate([table.pages for table in tables]), tables)

    def _map_rows(self, rows: Ints) -> _JoinedPages:
        wanted = {column: own for column, _, own in self.by_part(rows)}
        mapped = [part.map_rows(wanted.get(part, rows[:0])) for part in self._raw_parts]
        return _JoinedPages(mapped, np.concatenate([pages.addresses for pages in mapped]))


def concat_columns(parts: Sequence[Column], shifts: Ints, bits: int) -> ConcatColumn:
    if all(isinstance(part, RawColumn) for part in parts):
        return RawConcatColumn(cast(Sequence[RawColumn], parts), shifts, bits)
    return ConcatColumn(parts, shifts, bits)
