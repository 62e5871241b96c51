"""Reuses the memory of large batches. The system zeroes new pages, which costs as much as filling them."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from replaystore._arrays import Array, Bytes

_SIZES = range(30 << 20, 128 << 20)  # malloc reuses smaller blocks by itself, and larger ones are too much to keep
_spare: deque[Bytes] = deque(maxlen=2)


class _Loan:
    """The base object of a batch's array. When the last view of the array is dropped, the memory becomes spare."""

    def __init__(self, memory: Bytes) -> None:
        self.__array_interface__ = memory.__array_interface__
        weakref.finalize(self, _spare.append, memory).atexit = False


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`, but it may reuse the memory of an array that was dropped."""
    size = math.prod(shape) * dtype.itemsize
    if size not in _SIZES or dtype.kind == "T":  # text cannot lie in borrowed memory
        return np.empty(shape, dtype)
    try:
        memory = _spare.pop()
    except IndexError:
        memory = np.empty(0, np.uint8)
    return np.asarray(_Loan(memory if len(memory) == size else np.empty(size, np.uint8))).view(dtype).reshape(shape)
