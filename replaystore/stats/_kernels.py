"""The loops behind moments and histograms. Importing this module imports Numba."""

import math

import numpy as np

from replaystore._arrays import Array, Floats, Ints
from replaystore._jit import kernel

_LANES = 256  # values summed in parallel: enough to fill the vector units, few enough for the L1 cache
_DEPTH = 128  # values in each lane before it is merged
_COUNT, _MEAN, _M2, _MIN, _MAX = range(5)  # the columns of `totals`


@kernel
def _merge(totals: Floats, f: int, n: float, mean: float, m2: float, low: float, high: float) -> None:
    """Merge the moments of `n` more values into those of feature `f`."""
    count = totals[f, _COUNT]
    if count == 0:
        totals[f, _MEAN], totals[f, _M2] = mean, m2
    else:
        share = n / (count + n)
        delta = mean - totals[f, _MEAN]
        totals[f, _MEAN] += delta * share if math.isfinite(delta) else mean * share - totals[f, _MEAN] * share
        totals[f, _M2] += m2 + delta * delta * (count * share)
    totals[f, _COUNT] = count + n
    totals[f, _MIN] = min(totals[f, _MIN], low)
    totals[f, _MAX] = max(totals[f, _MAX], high)


@kernel
def accumulate(values: Array, totals: Floats) -> None:
    """Merge the finite `values`, a flattened [N, features] table, into each feature's count, mean, m2, min, max.

    Narrow rows are joined and wide rows are split, to make tiles of at most `_DEPTH` by `_LANES`. Each lane of
    a tile sums its distances from its own first value, which preserves a small variance around a large mean.
    """
    features = len(totals)
    first, sums, squares = np.empty(_LANES), np.empty(_LANES), np.empty(_LANES)
    lows, highs = np.empty(_LANES), np.empty(_LANES)
    start = 0
    while start < len(values):
        stride = features * max(1, _LANES // features)
        if len(values) - start < stride:
            stride = features
        depth = min(_DEPTH, (len(values) - start) // stride)
        for left in range(0, stride, _LANES):
            corner, width = start + left, min(_LANES, stride - left)
            for j in range(width):
                first[j] = lows[j] = highs[j] = np.float64(values[corner + j])
                sums[j] = squares[j] = 0.0
            for i in range(depth):
                line = values[corner + i * stride : corner + i * stride + width]
                for j in range(width):
                    x = np.float64(line[j])
                    distance = x - first[j]
                    sums[j] += distance
                    squares[j] += distance * distance
                    # Without the + 0.0 these compile to conditional stores, and the loop is not vectorised.
                    lows[j] = min(lows[j], x) + 0.0
                    highs[j] = max(highs[j], x) + 0.0
            for j in range(width):
                f = (left + j) % features
                if math.isfinite(squares[j]):
                    offset = sums[j] / depth
                    m2 = max(squares[j] - sums[j] * offset, 0.0)
                    _merge(totals, f, float(depth), first[j] + offset, m2, lows[j], highs[j])
                else:
                    for i in range(depth):
                        x = np.float64(values[corner + i * stride + j])
                        if math.isfinite(x):
                            _merge(totals, f, 1.0, x, 0.0, x, x)
        start += depth * stride


@kernel
def count_values(table: Array, counts: Ints) -> None:
    """Count each column's values. `counts` is [columns, every value of the unsigned dtype]."""
    for i in range(table.shape[0]):
        for f in range(table.shape[1]):
            counts[f, table[i, f]] += 1
