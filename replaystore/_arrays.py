"""Array types, and an array that grows without being copied."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bytes = NDArray[np.uint8]


class AppendOnlyArray:
    """An immutable array. `drop_and_append` returns a longer one, which shares the buffer if there is spare space."""

    def __init__(self, buffer: Array, start: int = 0, stop: int | None = None) -> None:
        self._buffer = buffer
        self._stop = len(buffer) if stop is None else stop
        self.values = buffer[start:stop]
        self._spare_space = threading.Lock()  # never released: whoever takes it owns the buffer past `_stop`

    @classmethod
    def empty(cls, size: int, dtype: Any) -> "AppendOnlyArray":
        """`size` values for the caller to fill, with spare space after them that takes no memory until it is used."""
        return cls(np.empty(size + size // 4 + 64, dtype), 0, size)

    def drop_and_append(self, drop: int, new: Array) -> "AppendOnlyArray":
        """This array without its first `drop` values, and with `new` after the rest."""
        kept = self.values[drop:]
        if not len(new) and not drop:
            return self
        if self._stop + len(new) <= len(self._buffer) and self._spare_space.acquire(blocking=False):
            result = AppendOnlyArray(self._buffer, self._stop - len(kept), self._stop + len(new))
        else:
            result = self.empty(len(kept) + len(new), kept.dtype)
            result.values[: len(kept)] = kept
        result.values[len(kept) :] = new
        return result
