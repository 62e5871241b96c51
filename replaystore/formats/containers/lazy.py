"""Arrays that are read on demand, some rows at a time, so that a source of any size needs little memory."""

import math
import tempfile
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from replaystore.errors import InvalidValueError
from replaystore.storage.media.rows import EncodedRows

BLOCK_BYTES = 4 << 20


class ArrayLike(Protocol):
    """What NumPy, h5py and Zarr arrays have in common. The elements may be text."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> Any: ...


class LazyArray:
    """An array whose rows `start` to `stop` are `read(start, stop)`.

    >>> LazyArray((5,), "int64", np.arange)[-2:]
    array([3, 4])
    """

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, read: Callable[[int, int], Any]) -> None:
        self.shape = tuple(int(size) for size in shape)
        given = np.dtype(dtype)
        self.dtype = given if given.kind == "T" else given.newbyteorder("=")  # StringDType has no byte order
        self._read = read

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice, /) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        if stop <= start:
            return np.empty((0, *self.shape[1:]), self.dtype)
        return np.asarray(self._read(start, stop), self.dtype).reshape(stop - start, *self.shape[1:])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)


class DerivedArray(LazyArray, ABC):
    """Each row is computed from the same row of `source`. So selecting or joining rows need not compute any."""

    source: ArrayLike

    @abstractmethod
    def rearranged(self, arrange: Callable[[ArrayLike], ArrayLike]) -> "DerivedArray":
        """The same kind of array, with `arrange(source)` for its source."""


def is_text(array: ArrayLike) -> bool:
    return array.dtype.kind in "OSUT"


def is_numeric(array: ArrayLike) -> bool:
    return array.dtype.kind in "biuf"


def row_bytes(array: ArrayLike) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def block_rows(*arrays: ArrayLike) -> int:
    """How many rows of these arrays to hold at once."""
    return max(1, BLOCK_BYTES // max(1, sum(map(row_bytes, arrays))))


def blocks(array: ArrayLike) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield the array in blocks of rows, each with the number of its first row."""
    size = block_rows(array)
    for start in range(0, array.shape[0], size):
        yield start, np.asarray(array[start : start + size])


def compare_with_previous(array: ArrayLike, compare: Callable[..., Any], *others: ArrayLike) -> NDArray[np.int64]:
    """The rows `i` for which any element of `compare(array[i], array[i - 1], other[i - 1], ...)` is true.

    Each row is read once, because going back in a compressed file means reading it again from the start.
    """
    found = [np.empty(0, np.int64)]
    previous = array[:0]
    for start, block in blocks(array):
        rows = np.concatenate([previous, block])
        before = slice(start - len(previous), start + len(block) - 1)
        is_true = compare(rows[1:], rows[:-1], *(np.asarray(other[before]) for other in others))
        found.append(before.start + 1 + np.flatnonzero(is_true.any(axis=tuple(range(1, rows.ndim)))))
        previous = block[-1:]
    return np.concatenate(found)


def gather(array: ArrayLike, positions: NDArray[np.int64]) -> NDArray[Any]:
    """`array[positions]`, reading only the blocks that contain them."""
    size = block_rows(array)
    found = np.empty((len(positions), *array.shape[1:]), array.dtype)
    for block in np.unique(positions // size).tolist():
        here = positions // size == block
        found[here] = np.asarray(array[block * size : (block + 1) * size])[positions[here] - block * size]
    return found


def slice_rows(array: ArrayLike, start: int, stop: int) -> ArrayLike:
    """Rows `start` to `stop`: in memory if they are few, otherwise on demand. Encoded rows stay encoded."""
    if isinstance(array, EncodedRows):
        return array[start:stop]
    if isinstance(array, DerivedArray):
        return array.rearranged(lambda source: slice_rows(source, start, stop))
    if (stop - start) * row_bytes(array) <= BLOCK_BYTES:
        return np.asarray(array[start:stop])
    return lazy_slice(array, start, stop)


def lazy_slice(array: ArrayLike, start: int, stop: int) -> ArrayLike:
    return LazyArray((stop - start, *array.shape[1:]), array.dtype, lambda a, b: array[start + a : start + b])


def concatenate(first: ArrayLike, second: ArrayLike) -> ArrayLike:
    """The rows of `first`, then those of `second`."""
    count = first.shape[0]
    if isinstance(first, DerivedArray) and isinstance(second, DerivedArray):
        return first.rearranged(lambda source: concatenate(_as_files(source), _as_files(second.source)))

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.concatenate([first[min(start, count) : stop], second[max(start - count, 0) : max(stop - count, 0)]])

    joined = LazyArray((count + second.shape[0], *first.shape[1:]), np.result_type(first.dtype, second.dtype), read)
    return slice_rows(joined, 0, len(joined))


def join(arrays: Sequence[ArrayLike]) -> ArrayLike:
    """A lazy `np.concatenate`.

    >>> join([np.arange(2), np.arange(0), np.arange(3)])[1:4]
    array([1, 0, 1])
    """
    starts = [0, *accumulate(array.shape[0] for array in arrays)]

    def read(start: int, stop: int) -> NDArray[Any]:
        needed = range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        return np.concatenate([arrays[n][max(start - starts[n], 0) : stop - starts[n]] for n in needed])

    return LazyArray((starts[-1], *arrays[0].shape[1:]), np.result_type(*(array.dtype for array in arrays)), read)


def spooled(array: ArrayLike) -> NDArray[Any]:
    """`array`, to be read in any order: in memory if it is small, and otherwise mapped from a temporary file."""
    if isinstance(array, np.ndarray) or not is_numeric(array) or array.shape[0] <= block_rows(array):
        return np.asarray(array[:])
    with tempfile.TemporaryFile(prefix="replaystore-") as file:
        for _, block in blocks(array):
            file.write(block.tobytes())
        file.flush()
        return np.memmap(file, array.dtype, "r", shape=array.shape)


def _as_files(array: ArrayLike) -> ArrayLike:
    """Each row as one object, so that arrays whose files are padded to different lengths can be joined."""
    return LazyArray(array.shape[:1], object, lambda start, stop: np.fromiter(array[start:stop], object, stop - start))


def in_order(array: ArrayLike, order: NDArray[np.int64]) -> ArrayLike:
    """A lazy `array[order]`."""
    if isinstance(array, DerivedArray):
        return array.rearranged(lambda source: in_order(source, order))
    return LazyArray((len(order), *array.shape[1:]), array.dtype, lambda start, stop: gather(array, order[start:stop]))


def column_stack(arrays: Sequence[ArrayLike]) -> ArrayLike:
    """A lazy `np.column_stack`, which refuses values that the common dtype would change."""
    width = sum(math.prod(array.shape[1:]) for array in arrays)
    dtype = np.result_type(*(array.dtype for array in arrays))

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.column_stack([_cast_exactly(np.asarray(array[start:stop]), dtype) for array in arrays])

    return LazyArray((arrays[0].shape[0], width), dtype, read)


def _cast_exactly(values: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Cast `values` to `dtype`, or raise if that changes a value, such as a fraction or a very large integer."""
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore"):
        converted = values.astype(dtype)
        stays_nan = (values != values) & (converted != converted)  # only NaN differs from itself
        changed = (converted.astype(values.dtype) != values) & ~stays_nan
    if changed.any():
        raise InvalidValueError(
            f"The value {values[changed][0]} cannot be stored exactly as {converted.dtype}, the type of its field. "
            "Give its key a field of its own with --column NAME=KEY."
        )
    return converted


def reshape_rows(array: ArrayLike, row_shape: Sequence[int], dtype: DTypeLike | None = None) -> ArrayLike:
    def read(start: int, stop: int) -> Any:
        return array[start:stop] if dtype is None else _cast_exactly(np.asarray(array[start:stop]), dtype)

    return LazyArray((array.shape[0], *row_shape), dtype or array.dtype, read)


def with_nan(array: ArrayLike, rows: NDArray[np.int64]) -> ArrayLike:
    """`array` with NaN in its blank `rows`. An array of floats has NaN there already."""

    def read(start: int, stop: int) -> NDArray[np.float64]:
        values = _cast_exactly(np.asarray(array[start:stop]), np.float64)
        values[rows[(rows >= start) & (rows < stop)] - start] = np.nan
        return values

    return array if array.dtype.kind == "f" or not len(rows) else LazyArray(array.shape, np.float64, read)


def squeeze(array: ArrayLike, dtype: DTypeLike | None = None) -> ArrayLike:
    """`array` without its last axis, if it has the shape (rows, 1)."""
    return reshape_rows(array, () if array.shape[1:] == (1,) else array.shape[1:], dtype)


def read_ahead(array: ArrayLike, size: int | None = None) -> ArrayLike:
    """`array`, fetched in blocks of `size` rows. Reads that move forward never fetch a row twice."""
    if isinstance(array, EncodedRows):
        return array
    size = size or block_rows(array)  # of decoded rows, since those bound the size of their files
    if isinstance(array, DerivedArray):
        return array.rearranged(lambda source: read_ahead(source, size))
    buffer = np.empty((0, *array.shape[1:]), array.dtype)
    buffer_start = 0

    def read(start: int, stop: int) -> NDArray[Any]:
        nonlocal buffer, buffer_start
        buffer_stop = buffer_start + len(buffer)
        if not buffer_start <= start <= buffer_stop:
            buffer = np.asarray(array[start : max(stop, start + size)])
            buffer_start = start
        elif stop > buffer_stop:
            more = array[buffer_stop : max(stop, buffer_stop + size)]
            buffer = np.concatenate([buffer[start - buffer_start :], more])
            buffer_start = start
        return buffer[start - buffer_start : stop - buffer_start]

    return LazyArray(array.shape, array.dtype, read)
