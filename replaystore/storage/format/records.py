"""The rows of the episode table, the deletions and the amendments, and the checksums in them."""

import operator
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

# Columns of the episode table. One checksum per field follows, in the order of the root's fields.
CHECK, ID, FIRST_STEP, STEPS, FLAGS, SPLIT, COMMIT, FIRST_BYTE, BYTES, METADATA_CHECKSUM, FIELD_CHECKSUMS = range(11)
TERMINATED, RESUMED, NO_LAST_OBSERVATION = 1, 2, 4

# Columns of a deletion, after CHECK and ID.
DELETED_ROW, DELETED_COMMIT, DELETION_COLUMNS = 2, 3, 4

AMENDED_ROW = 1  # in both tables of amendments, after CHECK: the episode's row of the episode table
FLAG_BITS = 3
AS_WRITTEN = -1
UNTRIMMED = 0  # in place of STEPS, so that opening a store need not look such an episode up
CHANGED_METADATA, CHANGED_SPLIT, CHANGED_ENDING, CHANGED_STEPS, CHANGED_CHECKSUMS = 1, 2, 4, 8, 16


class KeptChecksums(NamedTuple):
    """Of a trimmed episode's rows of one field. They differ only for video, whose clips a copy cuts."""

    stored: int
    copied: int


class Amendment:
    """The further columns of an amendment. LABELS is the split's code, shifted left by FLAG_BITS, plus the flags."""

    FIRST_T, STEPS, LABELS, COLUMNS = 2, 3, 4, 5


class Detail:
    """The further columns of its details. METADATA and CHECKSUMS are each a first byte, a size and a checksum.

    The first byte may be AS_WRITTEN. END_BYTE is how many bytes this amendment and those before it have taken.
    """

    COMMIT, CHANGED, METADATA, CHECKSUMS, END_BYTE, COLUMNS = 2, 3, 4, 7, 10, 11


# Columns of an encoded field's index, after CHECK. FRAME is the frame of a clip, or one of the two marks.
START, SIZE, FRAME, INDEX_COLUMNS = 1, 2, 3, 4
NOT_A_CLIP = -1
SWAPPED = -2  # a picture whose file has red and blue swapped


def signed(digest: int) -> int:
    """A uint64 as the int64 with the same bits."""
    return digest - (digest >> 63 << 64)


def checksum(blocks: Iterable[Any]) -> int:
    """XXH3 of the blocks' bytes end to end, as the int64 that the table holds."""
    hasher = xxhash.xxh3_64()
    for block in blocks:
        hasher.update(block)
    return signed(hasher.intdigest())


@cache
def _weights(count: int) -> list[int]:
    return [signed(pow(0x9E3779B97F4A7C15, k + 1, 1 << 64)) for k in range(count)]


@cache
def _powers(count: int) -> NDArray[np.int64]:
    return np.array(_weights(count), np.int64)


def row_check(row: Sequence[int], number: int) -> int:
    """`row_checks` for one row."""
    return signed(sum(map(operator.mul, [number + 1, *row[1:]], _weights(len(row)))) % (1 << 64))


def row_checks(rows: NDArray[np.int64], numbers: NDArray[np.int64] | int) -> NDArray[np.int64]:
    """What belongs in the CHECK column: a polynomial in the row's number and its other columns, modulo 2^64.

    The weights are odd, so any change to one column shows, as does a row of zeros or one in the wrong place. Unlike a
    general hash, it can be computed for millions of rows at once. `numbers` are the rows' numbers, or the first one.
    """
    weights = _powers(rows.shape[1])
    if isinstance(numbers, int):
        numbers = np.arange(numbers, numbers + len(rows))
    checks: NDArray[np.int64] = (numbers + 1) * weights[0] + np.einsum("ij,j->i", rows[:, 1:], weights[1:])
    return checks
