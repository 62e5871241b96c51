"""The index of an encoded field: for each row, the file that holds it, as a range of bytes.

In memory, a row of the index is (digest, START, SIZE, FRAME). The digest is the checksum of a picture or a text, or of
a clip's packet table. On disk, the row's own check is added to it.
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np

from replaystore._arrays import Bytes, Ints
from replaystore.errors import InvalidValueError
from replaystore.storage.format.records import FRAME, SIZE, START


class File(NamedTuple):
    """The first three columns of a row of the index."""

    digest: int
    start: int
    size: int


class FileBytes(Protocol):
    """The bytes that an index points into."""

    owner: Hashable  # only bytes with the same owner share cached tables and decoders, since a checksum can be forged

    def read(self, start: int, stop: int) -> Bytes:
        """For streaming: nothing stays mapped."""

    def view(self, start: int, stop: int) -> Bytes:
        """For random access."""

    def prefetch(self, ranges: list[tuple[int, int]]) -> None:
        """Start fetching these ranges, each (start, stop), because they are about to be viewed."""

    def error(self, row: int, start: int, reason: str) -> Exception:
        """What to raise if the file at byte `start`, which holds `row`, is invalid."""


class MemoryBytes:
    """Files that are not in a store yet. `name` says in errors where they came from."""

    def __init__(self, data: bytes | bytearray | memoryview, name: str) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self._name = name
        self.owner: Hashable = object()

    def read(self, start: int, stop: int) -> Bytes:
        return self._data[start:stop]

    view = read

    def prefetch(self, ranges: list[tuple[int, int]]) -> None:
        pass

    def error(self, row: int, start: int, reason: str) -> Exception:
        return InvalidValueError(f"Row {row} of {self._name} cannot be read: {reason}.")


def stored_size(index: Ints) -> int | None:
    """The bytes of the distinct files of `index`. None if two of them overlap, which no writer's files do.

    >>> [stored_size(np.array([[7, 50, 10, 0], [7, 50, 10, 1], [8, start, 5, 0]])) for start in (60, 59)]
    [15, None]
    """
    if _is_one_file(index):
        return int(index[0, SIZE])
    files = index[np.lexsort((index[:, SIZE], index[:, START])), :FRAME]
    files = np.concatenate([files[:1], files[1:][(files[1:] != files[:-1]).any(axis=1)]])
    starts, sizes = files[:, START], files[:, SIZE]
    return None if (starts[1:] < (starts + sizes)[:-1]).any() else int(sizes.sum())


def pack(index: Ints) -> tuple[Ints, list[tuple[int, int]]]:
    """Lay the files of `index` end to end from byte 0, each once, in the order of first use.

    Returns the new index, and the ranges of the old bytes to copy.

    >>> new, ranges = pack(np.array([[7, 50, 10, -1], [8, 60, 5, -1], [7, 50, 10, -1], [9, 20, 3, -1]]))
    >>> new[:, START].tolist(), ranges
    ([0, 10, 0, 15], [(50, 65), (20, 23)])
    """
    packed = index.copy()
    if _is_one_file(index):
        start, size = index[0, START : SIZE + 1].tolist()
        packed[:, START] = 0
        return packed, [(start, start + size)]
    order = np.lexsort((index[:, SIZE], index[:, START]))  # stable, so each file's first use comes first
    is_first = np.append(True, np.diff(index[order, START : SIZE + 1], axis=0).any(axis=1))
    first_use = np.empty(len(index), np.int64)
    first_use[order] = order[is_first][np.cumsum(is_first) - 1]
    firsts = np.sort(order[is_first])
    starts, sizes = index[firsts, START], index[firsts, SIZE]
    packed[:, START] = (np.cumsum(sizes) - sizes)[np.searchsorted(firsts, first_use)]
    is_apart = starts[1:] != (starts + sizes)[:-1]
    lows, highs = starts[np.append(True, is_apart)], (starts + sizes)[np.append(is_apart, True)]
    return packed, list(zip(lows.tolist(), highs.tolist(), strict=True))


def _is_one_file(index: Ints) -> bool:
    """It is for most episodes of video, which then need no sorting."""
    return bool(len(index) and (index[:, :FRAME] == index[0, :FRAME]).all())
