"""Gathering from several columns in one compiled call."""

import struct
from collections.abc import Iterable, Mapping

import numpy as np

from replaystore._arrays import Bytes, Ints
from replaystore.errors import OutOfRangeError
from replaystore.storage.columns import kernels
from replaystore.storage.columns.base import Column, PageTable

_LENGTHS = struct.Struct("2q")


class JointGather:
    """Of the `wanted` columns, it serves those that have a page table. Their `names` are in the same order."""

    def __init__(self, columns: Mapping[str, Column], wanted: Iterable[str]) -> None:
        self.names: list[str] = []
        self._tables: list[PageTable] = []  # these keep the addresses valid
        packed = bytearray()
        for name in wanted:
            if (table := columns[name].page_table()) is not None:
                self.names.append(name)
                self._tables.append(table)
                bounds, pages, _ = table
                packed += _LENGTHS.pack(len(bounds), len(pages)) + bounds.tobytes() + pages.tobytes()
        self._packed: Ints = np.frombuffer(packed, np.int64)  # a refresh waits for this, and `concatenate` is slower

    def gather(self, rows: Ints, reads: Ints, out: Bytes) -> None:
        """`reads` has (first, groups, count, offset) for each name.

        The `groups * count` of `rows` from `first` on are copied to that offset of `out`.
        """
        if not kernels.gather_many(rows, reads, self._packed, out):
            raise OutOfRangeError(f"A row that {' or '.join(self.names)} does not have was asked for.")
