"""A column turns row numbers into an array. Every field is read this way, however it is stored."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.schema import has_channels_last
from replaystore.storage.media.resizing import resize
from replaystore.storage.system.threads import core_count, on_all_cores

BLOCK_BYTES = 8 << 20  # how much of a column is in memory at a time when it is streamed
MIN_RUN = 8  # fewer consecutive rows are quicker to copy one by one than as a run


class Affine(Protocol):
    """A normalizer's map for one field, which a column may apply while it copies."""

    @property
    def shift(self) -> Array: ...
    @property
    def gain(self) -> Array: ...
    @property
    def clip_raw(self) -> float: ...
    @property
    def clip(self) -> float: ...
    def __call__(self, values: Array, /) -> Array: ...


def run_rows(starts: Ints, counts: Ints) -> Ints:
    """The row numbers in runs of consecutive rows.

    >>> run_rows(np.array([10, 5]), np.array([2, 3]))
    array([10, 11,  5,  6,  7])
    """
    rows: Ints = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return rows


class Runs:
    """The rows of a batch, as runs of consecutive rows. A run may be empty, and one that starts at -1 has one row."""

    def __init__(self, starts: Ints, counts: Ints, shape: tuple[int, int]) -> None:
        self.starts = starts
        self.counts = counts
        self.shape = shape  # [batch, length]
        self._rows: Ints | None = None

    @property
    def rows(self) -> Ints:
        """[1, batch, length], as `Column.gather` takes them."""
        if self._rows is None:
            from replaystore.storage.columns import kernels

            self._rows = kernels.rows_of_runs(self.starts, self.counts).reshape(1, *self.shape)
        return self._rows


class ColumnPart(NamedTuple):
    """Those of some rows that one store holds: their `places` among the rows, and their numbers in its `column`."""

    column: "Column"
    places: Ints
    rows: Ints


class PageTable(NamedTuple):
    """Where all rows of a column lie in memory, in the form that the gather kernels take."""

    bounds: Ints
    pages: Ints
    owner: object  # keeps the addresses valid


class Column(ABC):
    """`dtype`, `shape` and `row_bytes` describe a decoded row."""

    rows_coded_together = 1  # a copy can move stored bytes only in runs of this many rows

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape
        self.row_bytes = math.prod(shape) * dtype.itemsize

    @abstractmethod
    def take(self, rows: Ints) -> Array:
        """A new array of shape `rows.shape + self.shape`. Row -1 reads as zeros."""

    def take_tasks(self, rows: Ints, out: Array, places: Ints) -> list[Callable[[], None]]:
        """Start to put `rows[i]` in `out[places[i]]`. Return what is left to do, as tasks for `on_all_cores`."""
        out[places] = self.take(rows)
        return []

    @property
    def parts(self) -> Sequence["Column"]:
        """The column of each store, of which only a concat has several."""
        return (self,)

    def by_part(self, rows: Ints) -> Iterator[ColumnPart]:
        """Divide a flat list of rows among `parts`. Row -1 may be left out."""
        yield ColumnPart(self, np.arange(len(rows)), rows)

    def read(self, start: int, stop: int) -> Array:
        """Rows [start, stop), for streaming: a stored column reads them without mapping or caching anything."""
        return self.take(np.arange(start, stop))

    def read_runs(self, starts: Ints, counts: Ints) -> Array:
        """`read` of many runs of rows, end to end. Runs that lie close together are read in one go."""
        starts, counts = starts[counts > 0], counts[counts > 0]
        stops = starts + counts
        offsets = np.concatenate([[0], np.cumsum(counts)])
        gaps = starts[1:] - stops[:-1]
        if len(starts) and not gaps.any():
            return self.read(int(starts[0]), int(stops[-1]))
        apart = (gaps < 0) | (gaps * self.row_bytes > 64 << 10) | (np.diff(starts * self.row_bytes // BLOCK_BYTES) > 0)
        edges = [0, *(np.flatnonzero(apart) + 1).tolist(), len(starts)] if len(starts) else []
        out = np.empty((offsets[-1], *self.shape), self.dtype)
        for low, high in itertools.pairwise(edges):
            rows = self.read(int(starts[low]), int(stops[high - 1]))
            if len(rows) > offsets[high] - offsets[low]:
                rows = rows.take(run_rows(starts[low:high] - starts[low], counts[low:high]), axis=0)
            out[offsets[low] : offsets[high]] = rows
        return out

    def gather(self, rows: Ints, affine: Affine | None = None) -> Array:
        """`take` for a batch, normalised if `affine` is given; row -1 is zeros after that too.

        `rows` is [groups, batch, ...]. `rows[:, i]` should be close together, like an observation and the next one.
        """
        values = self.take(rows)
        if affine is not None:
            values = affine(values)
            values[rows < 0] = 0
        return values

    def gather_runs(self, runs: Runs, affine: Affine | None = None) -> Array:
        """`gather` of one group, without that axis. A column that can copy whole runs need not list their rows."""
        values: Array = self.gather(runs.rows, affine)[0]
        return values

    def page_table(self) -> PageTable | None:
        """None unless the rows can be read where they lie, and `prepare` has mapped them all."""
        return None

    def resized(self, size: tuple[int, int]) -> "Column":
        """This column of pictures, scaled to (height, width)."""
        return ResizedColumn(self, size)

    def prefetch(self, rows: Ints) -> None:  # noqa: B027
        """Start fetching these rows, because they will soon be taken."""

    def prefetch_runs(self, starts: Ints, stops: Ints) -> None:  # noqa: B027
        """Start fetching each run of rows [start, stop), in large reads."""

    def prepare(self) -> None:  # noqa: B027
        """Map the files now, if that is cheap. Damage then shows early, and rows that a ring frees stay readable."""

    def blocks(self, start: int, stop: int) -> Iterator[Array]:
        """Rows [start, stop) in bounded pieces."""
        size = max(BLOCK_BYTES // self.row_bytes, 1)
        for at in range(start, stop, size):
            yield self.read(at, min(at + size, stop))


class MemoryColumn(Column):
    """Values for some runs of a store's rows: run k starts at row `starts[k]` and at `values[offsets[k]]`."""

    def __init__(self, values: Array, starts: Ints, offsets: Ints) -> None:
        super().__init__(values.dtype, values.shape[1:])
        order = np.argsort(starts)
        self._values = values
        self._starts = starts[order]
        self._shifts = (offsets - starts)[order]

    def take(self, rows: Ints) -> Array:
        runs = np.searchsorted(self._starts, rows, side="right") - 1
        values = self._values.take(rows + self._shifts[runs], axis=0, mode="clip")  # rows between runs are undefined
        values[rows < 0] = np.zeros((), self.dtype)
        return values


class ResizedColumn(Column):
    """Reads pictures from another column, and then scales them. Channels may be first or last, and frames stacked."""

    def __init__(self, column: Column, size: tuple[int, int]) -> None:
        self._axes = 3 if has_channels_last(column.shape) else 2  # of one picture
        leading, picture = column.shape[: -self._axes], column.shape[-self._axes :]
        super().__init__(column.dtype, leading + size + picture[2:])
        self._column = column
        self._size = size

    def take(self, rows: Ints) -> Array:
        """Each row is scaled once, and only a block of rows is in memory at its stored size."""
        distinct, places = np.unique(rows.ravel(), return_inverse=True)
        resized = np.empty((len(distinct), *self.shape), self.dtype)
        step = max(BLOCK_BYTES // self._column.row_bytes, core_count())
        for at in range(0, len(distinct), step):
            resized[at : at + step] = self._resize(self._column.take(distinct[at : at + step]))
        return resized.take(places.reshape(rows.shape), axis=0)

    def read(self, start: int, stop: int) -> Array:
        return np.concatenate(
            [self._resize(block) for block in self._column.blocks(start, stop)] or [self.take(np.arange(0))]
        )

    def _resize(self, values: Array) -> Array:
        pictures = list(values.reshape(-1, *values.shape[-self._axes :]))
        resized = on_all_cores(lambda picture: resize(picture, self._size), pictures)
        return np.array(resized, self.dtype).reshape(values.shape[: -len(self.shape)] + self.shape)

    def prefetch(self, rows: Ints) -> None:
        self._column.prefetch(rows)

    def prefetch_runs(self, starts: Ints, stops: Ints) -> None:
        self._column.prefetch_runs(starts, stops)

    def prepare(self) -> None:
        self._column.prepare()
