"""Quantiles of pooled rows, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from replaystore import _arguments, _progress
from replaystore.stats.features import by_feature
from replaystore.stats.moments import Moments

# In a sample of n rows a quantile's rank has a standard error of at most 0.5 / sqrt(n): 0.1% is 5.8 of those.
_SAMPLE = 1 << 23
_HELD_BYTES = 1 << 28  # of values or histograms; more features than fit take further passes
_BLOCK_BYTES = 1 << 23  # read at a time

Read = Callable[[NDArray[np.int64]], NDArray[Any]]


def sample_rows(total_rows: int, row_shape: Sequence[int], dtype: DTypeLike) -> NDArray[np.int64]:
    """The sorted row numbers that `quantiles_of` reads."""
    return np.concatenate([np.empty(0, np.int64), *_blocks(total_rows, row_shape, np.dtype(dtype))])


def _blocks(total: int, row_shape: Sequence[int], dtype: np.dtype[Any]) -> Iterator[NDArray[np.int64]]:
    """All rows, or one at random from each of `_SAMPLE` equal stretches, which no period in the data can fool.

    Images need as many rows as anything else, since the pixels of a frame may all be alike.
    """
    size = min(total, _SAMPLE)
    step = max(1, _BLOCK_BYTES // max(8, math.prod(row_shape) * dtype.itemsize))
    bits = np.random.PCG64(0)  # unlike a Generator's methods, its raw stream is the same in every NumPy
    for start in range(0, size, step):
        edges = np.arange(start, min(start + step, size) + 1)
        if size == total:
            yield edges[:-1]
        else:
            edges = edges * (total // size) + edges * (total % size) // size
            yield edges[:-1] + (bits.random_raw(len(edges) - 1) >> np.uint64(1)).astype(np.int64) % np.diff(edges)


def quantiles_of(
    read: Read, total_rows: int, row_shape: Sequence[int], dtype: DTypeLike, qs: Iterable[float], moments: Moments
) -> dict[float, NDArray[np.float64]]:
    """Each feature's quantiles over its finite values, interpolated as `numpy.quantile` does; NaN if it has none.

    `read(row_numbers)` returns those rows, and `moments` are of all `total_rows`. Up to 8,388,608 rows the result is
    exact. Beyond, it comes from a sample of that size, the same on every run.

    >>> rows = np.repeat([0.0, 100.0], [900, 100])
    >>> quantiles_of(rows.__getitem__, 1000, (), float, [0.5, 0.99], Moments.of(rows))
    {0.5: array(0.), 0.99: array(100.)}
    """
    levels = np.array(sorted({_arguments.real("A quantile", q, 0, 1) for q in qs}))
    dtype, features = np.dtype(dtype), moments.count.size
    found = np.full((len(levels), features), np.nan)
    if len(levels) and total_rows and features:
        size = min(total_rows, _SAMPLE)
        lines = size * (math.prod(row_shape) // features)
        value_bytes, histogram_bytes = lines * dtype.itemsize, 8 * 256**dtype.itemsize
        counted = dtype.kind == "u" and histogram_bytes < value_bytes and dtype.itemsize <= 2
        width = max(1, _HELD_BYTES // (histogram_bytes if counted else value_bytes))
        with _progress.task("Quantiles", size * math.ceil(features / width)) as advance:

            def tables(columns: slice) -> Iterator[NDArray[Any]]:
                for rows in _blocks(total_rows, row_shape, dtype):
                    yield by_feature(np.asarray(read(rows), dtype))[:, columns]
                    advance(len(rows))

            for left in range(0, features, width):
                columns = slice(left, min(left + width, features))
                method = _by_counting if counted else _by_sorting
                found[:, columns] = method(tables(columns), (columns.stop - left, lines), dtype, levels)
        # What is known of all rows beats the sample, which may have missed the extremes or every finite value.
        found = np.where(np.isnan(found), moments.mean.ravel(), found)
        found[levels == 0], found[levels == 1] = moments.min.ravel(), moments.max.ravel()
        found[:, moments.count.ravel() == 0] = np.nan
    return {float(q): values.reshape(moments.shape) for q, values in zip(levels, found, strict=True)}


def _by_sorting(
    tables: Iterable[NDArray[Any]], shape: tuple[int, int], dtype: np.dtype[Any], levels: NDArray[np.float64]
) -> NDArray[np.float64]:
    values, counts, filled = np.empty(shape, dtype), np.zeros(shape[0], np.int64), 0
    for table in tables:
        part = values[:, filled : filled + len(table)]
        part[...] = table.T
        finite = np.isfinite(part)
        if not finite.all():
            part[~finite] = np.inf  # sorts behind the values that count
        counts += np.count_nonzero(finite, axis=1)
        filled += len(table)
    values.sort(axis=1)
    return _interpolate(lambda ranks: values[np.arange(len(values)), ranks], counts, levels)


def _by_counting(
    tables: Iterable[NDArray[Any]], shape: tuple[int, int], dtype: np.dtype[Any], levels: NDArray[np.float64]
) -> NDArray[np.float64]:
    from replaystore.stats import _kernels

    counts = np.zeros((shape[0], 256**dtype.itemsize), np.int64)
    for table in tables:
        _kernels.tally(table.astype(dtype.newbyteorder("="), order="C"), counts)
    np.cumsum(counts, axis=1, out=counts)

    def at(ranks: NDArray[np.int64]) -> NDArray[Any]:
        return np.stack([np.searchsorted(upto, ranks[:, f], side="right") for f, upto in enumerate(counts)], axis=1)

    return _interpolate(at, counts[:, -1], levels)


def _interpolate(
    at: Callable[[NDArray[np.int64]], NDArray[Any]], counts: NDArray[np.int64], levels: NDArray[np.float64]
) -> NDArray[np.float64]:
    """[levels, features], where `at(ranks)` gives each feature's values at those places in its sorted order."""
    position = levels[:, None] * np.maximum(counts - 1, 0)
    below, above = (at(whole(position).astype(np.int64)).astype(np.float64) for whole in (np.floor, np.ceil))
    share = position % 1
    with np.errstate(invalid="ignore"):
        between = np.clip(below * (1 - share) + above * share, below, above)
    return np.where(counts > 0, between, np.nan)
