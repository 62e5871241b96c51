"""Rows and files that wait in the temporary folder. Their space is freed when the last array that reads them is."""

import math
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from replaystore._arrays import Array, Bytes, Ints
from replaystore.errors import InvalidValueError

_BLOCK_ROWS = 1024
_MAX_SKIPPED_BYTES = 4096  # between two wanted rows that are read in one call


class ScratchBytes:
    """Bytes that are all appended before any is read. `EncodedRows` can point into them."""

    def __init__(self, name: str = "") -> None:
        self.size = 0
        self.owner: Hashable = object()
        self._name = name
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        """Returns where `data` starts."""
        self.size += self._file.write(data)
        return self.size - len(data)

    def read(self, start: int, stop: int) -> Bytes:
        with self._lock:
            self._file.seek(start)
            return np.frombuffer(self._file.read(stop - start), np.uint8)

    view = read

    def prefetch(self, ranges: list[tuple[int, int]]) -> None:
        pass

    def error(self, row: int, start: int, reason: str) -> Exception:
        return InvalidValueError(f"Row {row} of {self._name} cannot be read: {reason}.")


class ScratchRows:
    """An array whose rows are all appended before any is read.

    >>> rows = ScratchRows((), "int64")
    >>> rows.append(5), rows.append(6), rows.take(np.array([1, 0, 1]))
    (None, None, array([6, 5, 6]))
    """

    def __init__(self, row_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.row_shape = row_shape
        self.dtype = np.dtype(dtype)
        self.count = 0
        self._row_bytes = math.prod(row_shape) * self.dtype.itemsize
        self._bytes = ScratchBytes()

    def append(self, row: object) -> None:
        self._bytes.append(np.asarray(row, self.dtype).tobytes())
        self.count += 1

    def read(self, start: int, stop: int) -> Array:
        data = self._bytes.read(start * self._row_bytes, min(stop, self.count) * self._row_bytes)
        return data.view(self.dtype).reshape(-1, *self.row_shape)

    def blocks(self, start: int, stop: int) -> Iterator[Array]:
        return (self.read(at, min(at + _BLOCK_ROWS, stop)) for at in range(start, stop, _BLOCK_ROWS))

    def take(self, rows: Ints) -> Array:
        needed, places = np.unique(rows, return_inverse=True)
        is_apart = (np.diff(needed) - 1) * self._row_bytes > _MAX_SKIPPED_BYTES
        runs = np.split(needed, np.flatnonzero(is_apart | (np.diff(needed // _BLOCK_ROWS) > 0)) + 1)
        return np.concatenate([self.read(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs])[places]
