"""Count, mean, spread and range of each feature, in a form that can be merged."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaystore.errors import InvalidValueError
from replaystore.stats import _json
from replaystore.stats.features import as_numeric_array, feature_shape, feature_table, is_planar

_BLOCK_VALUES = 1 << 21  # values converted or copied at a time
_DTYPES = {"count": np.int64, "nonfinite": np.int64, "mean": float, "m2": float, "min": float, "max": float}


@dataclass(frozen=True, eq=False)
class Moments:
    """Read-only arrays of one shape. `m2` is the sum of squared distances from the mean.

    `count` counts the finite values. The others are only counted, in `nonfinite`. A feature without any finite value
    has mean 0, m2 0, min inf and max -inf.

    >>> both = Moments.of([1.0, 2.0]) + Moments.of([6.0, np.nan])
    >>> int(both.count), int(both.nonfinite), float(both.mean), float(both.m2)
    (3, 1, 3.0, 14.0)
    """

    count: NDArray[np.int64]
    nonfinite: NDArray[np.int64]
    mean: NDArray[np.float64]
    m2: NDArray[np.float64]
    min: NDArray[np.float64]
    max: NDArray[np.float64]

    def __post_init__(self) -> None:
        for name, dtype in _DTYPES.items():
            object.__setattr__(self, name, _json.read_only_copy(getattr(self, name), dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return Moments, tuple(getattr(self, name) for name in _DTYPES)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count.shape

    @classmethod
    def of(cls, rows: ArrayLike) -> "Moments":
        """Compute the moments of an array [N, *row_shape]. The result does not depend on its memory layout."""
        rows = as_numeric_array("rows", rows)
        if rows.ndim == 0:
            raise InvalidValueError(f"Statistics need an array with a row per step, not the single value {rows}.")
        shape = feature_shape(rows.shape[1:], rows.dtype)
        features = math.prod(shape)
        totals = np.tile([0, 0, 0, np.inf, -np.inf], (features, 1))  # count, mean, m2, min, max
        if rows.size:
            from replaystore.stats import _kernels

            step = max(1, _BLOCK_VALUES // (rows.size // len(rows)))
            for start in range(0, len(rows), step):
                table = feature_table(rows[start : start + step])
                width = 1 if is_planar(rows.shape[1:], rows.dtype) else features
                for left in range(0, features, width):
                    _kernels.accumulate(_kernel_input(table[:, left : left + width]), totals[left : left + width])
        count, mean, m2, low, high = totals.T.reshape(5, *shape)
        return cls(count, rows.size // max(features, 1) - count, mean, m2, low, high)

    def __add__(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows together (Chan, Golub and LeVeque)."""
        if not isinstance(other, Moments):
            return NotImplemented
        if self.shape != other.shape:
            raise InvalidValueError(f"Statistics of shapes {self.shape} and {other.shape} cannot be pooled.")
        count = self.count + other.count
        share = other.count / np.maximum(count, 1)
        with np.errstate(over="ignore", invalid="ignore"):  # values beyond 1e154 have an infinite m2
            delta = other.mean - self.mean
            mean = self.mean + np.where(np.isfinite(delta), delta * share, other.mean * share - self.mean * share)
            between = np.where((self.count > 0) & (other.count > 0), delta * delta * (self.count * share), 0.0)
            m2 = self.m2 + other.m2 + between
        low, high = np.minimum(self.min, other.min), np.maximum(self.max, other.max)
        return Moments(count, self.nonfinite + other.nonfinite, mean, m2, low, high)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Moments):
            return NotImplemented
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in _DTYPES)

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON: the shape, and flat lists with null for an infinity."""
        return {"shape": list(self.shape), **{name: _json.to_list(getattr(self, name)) for name in _DTYPES}}

    @classmethod
    def from_dict(cls, plain: Any) -> "Moments":
        """The exact inverse of `to_dict`."""
        shape = _json.read_shape(plain)
        count, nonfinite = (_json.read_counts(plain, key, shape) for key in ("count", "nonfinite"))
        nulls = {"mean": None, "m2": math.inf, "min": math.inf, "max": -math.inf}
        mean, m2, low, high = (_json.read_floats(plain, key, shape, null) for key, null in nulls.items())
        empty = (mean == 0) & (m2 == 0) & (low == math.inf) & (high == -math.inf)
        if not np.where(count > 0, (m2 >= 0) & (low <= high), empty).all():
            raise _json.malformed_error("moments", "count, m2, min and max that agree", plain)
        return cls(count, nonfinite, mean, m2, low, high)


def _kernel_input(table: NDArray[Any]) -> NDArray[Any]:
    """Flatten to a dtype that Numba supports. The result is read-only, so that kernels compile once per dtype."""
    dtype = table.dtype.newbyteorder("=")
    if dtype.kind == "f":
        dtype = np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    flat = np.require(table, np.uint8 if dtype.kind == "b" else dtype, ["C", "A", "E"]).reshape(-1)
    flat.flags.writeable = False
    return flat
