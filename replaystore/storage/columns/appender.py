"""The base class for adding rows to an array. Readers do not see the rows until a new root counts them.

An appender never overwrites a committed byte and never shortens a file. `ZstdAppender` explains the one exception.
"""

import os
from abc import ABC, abstractmethod

import numpy as np

from replaystore._arrays import Array, Bytes
from replaystore.storage.format.layout import ABSENT, ArrayLayout
from replaystore.storage.sources.folder import Folder
from replaystore.storage.system import disk

_BUFFER_BYTES = 1 << 20


class Appender(ABC):
    """Appends for one commit. It keeps no file open between calls, so a store may have any number of fields."""

    def __init__(self, folder: Folder, layout: ArrayLayout, end: int, durable: bool) -> None:
        self._folder = folder
        self._layout = layout
        self._durable = durable
        self._committed = end  # rows that readers can already see
        self._written = end  # rows that are in the files
        self.end = end  # rows that were added, including those in `_pending`
        self._pending: list[Bytes] = []
        self.touched: dict[str, None] = {}  # files, and folders with new files, that the commit has to sync

    @abstractmethod
    def _flush(self, last: bool) -> None:
        """Write the pending rows. Unless this is the `last` call, rows that do not fill a chunk may stay pending."""

    def add(self, rows: Array) -> None:
        """`rows` is contiguous, of the array's dtype, and stays unchanged until `finish`."""
        self._pending.append(rows.reshape(-1).view(np.uint8))
        self.end += len(rows)
        if (self.end - self._written) * self._layout.row_bytes >= _BUFFER_BYTES:
            self._flush(last=False)

    def finish(self) -> None:
        if self.end > self._committed:
            self._flush(last=True)

    def _take_pending(self) -> Bytes:
        parts, self._pending = self._pending, []
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])

    def _open(self, shard: int, is_new: bool, min_size: int) -> int:
        """Open a shard for writing, and return the descriptor. A new shard replaces any file of that name.

        An existing shard must have `min_size` bytes: writing past the end of a truncated file would hide the damage.
        """
        key = self._layout.key(shard)
        path = self._folder.path(key)
        try:
            descriptor = disk.create(path) if is_new else disk.reopen(path)
        except OSError as error:
            raise self._folder.translate_error(key, error, "write") from error
        try:
            if is_new:
                disk.write(descriptor, bytes([ABSENT]) * self._layout.index_bytes, 0)
                self.touched[os.path.dirname(path)] = None
            else:
                self._folder.check_file(key, os.fstat(descriptor), min_size)
        except BaseException:
            os.close(descriptor)
            raise
        self.touched[path] = None
        return descriptor
