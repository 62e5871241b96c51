"""Quantiles of pooled rows, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from replaystore import _arguments, _progress
from replaystore._arrays import Array, Floats, Ints
from replaystore.stats.features import feature_table
from replaystore.stats.moments import Moments

# In a sample of n rows, a quantile's rank has a standard error of at most 0.5 / sqrt(n). Here 0.1% is 5.8 such errors.
# Images need as many rows as anything else, since the pixels of a frame may all be alike.
_SAMPLE_ROWS = 1 << 23
_MEMORY_BYTES = 1 << 28  # of values or histograms; more features than fit take further passes
_BLOCK_BYTES = 1 << 23  # read at a time

Read = Callable[[Ints], Array]


def sample_blocks(total: int, size: int, row_shape: Sequence[int], dtype: np.dtype[Any]) -> Iterator[Ints]:
    """Yield `size` of `total` row numbers, in blocks: all, or a stratified sample, which periodic data cannot bias."""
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
) -> dict[float, Floats]:
    """Each feature's quantiles over its finite values, interpolated as `numpy.quantile` does; NaN if it has none.

    `read(row_numbers)` returns those rows, and `moments` are of all `total_rows`. Up to 8,388,608 rows the result is
    exact. Beyond, it comes from a sample of that size, the same on every run.

    >>> rows = np.repeat([0.0, 100.0], [900, 100])
    >>> quantiles_of(rows.__getitem__, 1000, (), float, [0.5, 0.99], Moments.of(rows))
    {0.5: array(0.), 0.99: array(100.)}
    """
    levels = np.array(sorted({_arguments.real("A quantile", q, 0, 1) for q in qs}))
    dtype = np.dtype(dtype)
    features = moments.count.size
    found = np.full((len(levels), features), np.nan)
    if len(levels) and total_rows and features:
        size = min(total_rows, _SAMPLE_ROWS)
        per_feature = size * (math.prod(row_shape) // features)
        value_bytes = per_feature * dtype.itemsize
        histogram_bytes = 8 * 256**dtype.itemsize
        use_histogram = dtype.kind == "u" and histogram_bytes < value_bytes and dtype.itemsize <= 2
        width = max(1, _MEMORY_BYTES // (histogram_bytes if use_histogram else value_bytes))
        with _progress.task("Quantiles", size * math.ceil(features / width)) as advance:

            def tables(columns: slice) -> Iterator[Array]:
                for rows in sample_blocks(total_rows, size, row_shape, dtype):
                    yield feature_table(np.asarray(read(rows), dtype))[:, columns]
                    advance(len(rows))

            for left in range(0, features, width):
                columns = slice(left, min(left + width, features))
                method = _by_counting if use_histogram else _by_sorting
                found[:, columns] = method(tables(columns), (columns.stop - left, per_feature), dtype, levels)
        # The sample may miss the extremes, or every finite value. The moments cover all rows, so use them there.
        found = np.where(np.isnan(found), moments.mean.ravel(), found)
        found[levels == 0], found[levels == 1] = moments.min.ravel(), moments.max.ravel()
        found[:, moments.count.ravel() == 0] = np.nan
    return {float(q): values.reshape(moments.shape) for q, values in zip(levels, found, strict=True)}


def _by_sorting(tables: Iterable[Array], shape: tuple[int, int], dtype: np.dtype[Any], levels: Floats) -> Floats:
    values = np.empty(shape, dtype)  # [features, values per feature]
    counts = np.zeros(shape[0], np.int64)
    filled = 0
    for table in tables:
        part = values[:, filled : filled + len(table)]
        part[...] = table.T
        finite = np.isfinite(part)
        if not finite.all():
            part[~finite] = np.inf  # sorts after the finite values
        counts += np.count_nonzero(finite, axis=1)
        filled += len(table)
    values.sort(axis=1)
    return _interpolate(lambda ranks: values[np.arange(len(values)), ranks], counts, levels)


def _by_counting(tables: Iterable[Array], shape: tuple[int, int], dtype: np.dtype[Any], levels: Floats) -> Floats:
    from replaystore.stats import _kernels

    counts = np.zeros((shape[0], 256**dtype.itemsize), np.int64)
    for table in tables:
        _kernels.count_values(table.astype(dtype.newbyteorder("="), order="C"), counts)
    np.cumsum(counts, axis=1, out=counts)

    def values_at(ranks: Ints) -> Array:
        return np.stack([np.searchsorted(upto, ranks[:, f], side="right") for f, upto in enumerate(counts)], axis=1)

    return _interpolate(values_at, counts[:, -1], levels)


def _interpolate(values_at: Callable[[Ints], Array], counts: Ints, levels: Floats) -> Floats:
    """Return quantiles as [levels, features]. `values_at(ranks)` gives each feature's sorted values at those ranks."""
    position = levels[:, None] * np.maximum(counts - 1, 0)
    below = values_at(np.floor(position).astype(np.int64)).astype(np.float64)
    above = values_at(np.ceil(position).astype(np.int64)).astype(np.float64)
    share = position % 1
    with np.errstate(invalid="ignore"):
        between = np.clip(below * (1 - share) + above * share, below, above)
    return np.where(counts > 0, between, np.nan)
