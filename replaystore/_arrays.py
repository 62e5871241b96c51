"""Array types, and an array that grows without being copied."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bytes = NDArray[np.uint8]


class AppendOnlyArray:
    """An immutable array. `drop_and_append` returns a longer one, which shares the buffer if there is spare space."""

    __slots__ = ("_buffer", "_spare_space", "_start", "_stop", "values")

    def __init__(self, buffer: Array, start: int = 0, stop: int | None = None) -> None:
        self._buffer = buffer
        self._start = start
        self._stop = len(buffer) if stop is None else stop
        self.values = buffer[start:stop]
        self._spare_space = {"free": True}  # whoever pops this owns the buffer past `_stop`

    @classmethod
    def empty(cls, size: int, dtype: Any) -> "AppendOnlyArray":
        """`size` values for the caller to fill, with spare space after them that takes no memory until it is used."""
        return cls(np.empty(size + size // 4 + 64, dtype), 0, size)

    def drop_and_append(self, drop: int, new: Array | Sequence[int]) -> "AppendOnlyArray":
        """This array without its first `drop` values, and with `new` after the rest."""
        buffer, stop, count = self._buffer, self._stop, len(new)
        if not count and not drop:
            return self
        if stop + count > len(buffer) or not self._spare_space.pop("free", False):
            kept = self.values[drop:]
            result = self.empty(len(kept) + count, kept.dtype)
            result.values[: len(kept)] = kept
            result.values[len(kept) :] = new
            return result
        if count == 1:  # which is usual, and several times as quick
            buffer[stop] = new[0]
        else:
            buffer[stop : stop + count] = new
        return AppendOnlyArray(buffer, min(self._start + drop, stop), stop + count)
