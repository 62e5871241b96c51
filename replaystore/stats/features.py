"""Group the values of a row into features, each of which has its own statistics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from replaystore.errors import InvalidTypeError

_SHORTEST_POOLED_SIDE = 8  # in a smaller two-dimensional row, every value has statistics of its own


def feature_shape(row_shape: Sequence[int], dtype: DTypeLike) -> tuple[int, ...]:
    """The shape of a field's statistics, which broadcasts against one of its rows.

    Every value of a row is a feature of its own, except in grids of uint8 or uint16, whose cells are pooled by channel.
    Saved statistics and normalisers depend on this rule, so it does not follow `is_image`.

    >>> feature_shape((96, 96, 3), "uint8")  # channels last: at most 4, or no more than the height and the width
    (3,)
    >>> feature_shape((84, 84), "uint8")  # grey: one channel
    (1,)
    >>> feature_shape((2, 64, 64), "uint8")  # a stack, or channels first: one per plane
    (2, 1, 1)
    >>> feature_shape((128,), "uint8"), feature_shape((3, 3), "uint8"), feature_shape((96, 96, 3), "float32")
    ((128,), (3, 3), (96, 96, 3))
    """
    shape = tuple(map(int, row_shape))
    dtype = np.dtype(dtype)
    if dtype.kind != "u" or dtype.itemsize > 2 or len(shape) < 2 or 0 in shape:
        return shape
    if len(shape) == 2:
        return (1,) if min(shape) >= _SHORTEST_POOLED_SIDE else shape
    if shape[-1] <= max(4, min(shape[-3:-1])):
        return shape[-1:]
    return (*shape[:-2], 1, 1)


def is_planar(row_shape: Sequence[int], dtype: DTypeLike) -> bool:
    """Whether a row is a stack of pictures, each of them one feature."""
    shape = feature_shape(row_shape, dtype)
    return len(shape) > 1 and shape != tuple(row_shape)


def feature_table(rows: NDArray[Any]) -> NDArray[Any]:
    """`rows` as a table with a column for each feature, and a row for each step or pixel."""
    features = math.prod(feature_shape(rows.shape[1:], rows.dtype))
    if is_planar(rows.shape[1:], rows.dtype):  # a transposed view of a copy, so that each column is contiguous
        return rows.reshape(len(rows), features, math.prod(rows.shape[-2:])).swapaxes(0, 1).reshape(features, -1).T
    return rows.reshape(rows.size // max(features, 1), features)


def as_numeric_array(name: str, value: Any) -> NDArray[Any]:
    """`value` as an array of bools, integers or floats."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidTypeError(f"{name} must be an array of numbers, but NumPy cannot read it: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InvalidTypeError(f"{name} must be an array of bools, integers or floats, not {value!r:.80}.")
    return array
