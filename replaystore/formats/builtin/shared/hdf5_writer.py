"""A new HDF5 file that survives a full disk and Ctrl-C.

After one failed write, the HDF5 library cannot close its file, and crashes the process when it tries again. So HDF5
writes through a file object that never fails, and the error is raised between calls into HDF5.
"""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaystore._extras import require
from replaystore._interrupts import contextmanager, deferred
from replaystore.formats.containers import lost_interrupts


class Hdf5File:
    """Use h5py only inside `with file.writing() as root:`, for a block of rows at a time, and keep no object."""

    def __init__(self, stream: "_ErrorDeferringFile") -> None:
        self._stream = stream
        self.root: Any = None

    @contextmanager
    def writing(self) -> Iterator[Any]:
        lost_interrupts.check()
        with deferred():  # an exception inside the file object would be a failed write too
            yield self.root
        if self._stream.error is not None:
            raise self._stream.error


@contextmanager
def create(path: Path, **options: Any) -> Iterator[Hdf5File]:
    h5py = require("h5py", "convert")
    with lost_interrupts.watched(), _ErrorDeferringFile(path) as stream:
        file = Hdf5File(stream)
        try:
            with file.writing():
                file.root = h5py.File(stream, "w", **options)
            yield file
        finally:
            with deferred():
                if file.root is not None:
                    file.root.close()
                file.root = None
        if stream.error is not None:
            raise stream.error


def stored_dtype(dtype: Any) -> Any:
    """The dtype to give `create_dataset`. Objects are text."""
    return require("h5py", "convert").string_dtype() if dtype.kind == "O" else dtype


def compressed(chunk_rows: int, row_shape: tuple[int, ...]) -> dict[str, Any]:
    """The options of `create_dataset` for light compression."""
    return {"chunks": (chunk_rows, *row_shape), "compression": "gzip", "compression_opts": 1}


class _ErrorDeferringFile(io.FileIO):
    """A file that saves its first `error` instead of raising it. Later writes stay in memory for HDF5 to read back."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "x+")
        self.error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any, /) -> int:
        view = memoryview(data).cast("B")
        done = 0
        while done < len(view) and self.error is None:
            try:
                done += super().write(view[done:])
            except OSError as error:
                self.error = error.with_traceback(None)
        if done < len(view):
            self._unwritten.append((self.tell(), bytes(view[done:])))
            self.seek(len(view) - done, os.SEEK_CUR)
        return len(view)

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        start = self.tell()
        count = super().readinto(view) or 0
        view[count:] = bytes(len(view) - count)  # HDF5 expects zeros past the end
        for position, data in self._unwritten:
            low = max(position, start)
            high = min(position + len(data), start + len(view))
            if low < high:
                view[low - start : high - start] = data[low - position : high - position]
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0
