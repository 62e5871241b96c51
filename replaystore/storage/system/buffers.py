"""Memory for large batches. The system would zero fresh pages for each, which costs as much as filling them."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from replaystore._arrays import Array, Bytes

_SIZES = range(30 << 20, 128 << 20)  # malloc reuses smaller blocks by itself, and larger ones are too much to keep
_spare: deque[Bytes] = deque(maxlen=2)


class _Loan:
    """The base of a batch's array, and so alive for as long as any view of it is."""

    def __init__(self, memory: Bytes) -> None:
        self.__array_interface__ = memory.__array_interface__
        weakref.finalize(self, _spare.append, memory).atexit = False


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """`np.empty`, perhaps in the memory of an array that nothing refers to any more."""
    size = math.prod(shape) * dtype.itemsize
    if size not in _SIZES:
        return np.empty(shape, dtype)
    try:
        memory = _spare.pop()
    except IndexError:
        memory = np.empty(0, np.uint8)
    return np.asarray(_Loan(memory if len(memory) == size else np.empty(size, np.uint8))).view(dtype).reshape(shape)
