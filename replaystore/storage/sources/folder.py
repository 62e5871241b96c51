"""A store in a local folder, as a source of bytes."""

import errno
import os
import stat
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from replaystore._arrays import Bytes
from replaystore._interrupts import contextmanager
from replaystore.errors import AccessDeniedError, DamagedStoreError, NotFoundError, StaleSnapshotError, StorageError
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.system.memory import map_file


class StoreGoneError(StaleSnapshotError, NotFoundError):
    """The folder of an open store was moved or deleted."""


def os_error(error: OSError, doing: str) -> StorageError:
    """The system's error as one of ours, with its `errno`."""
    kind = AccessDeniedError if isinstance(error, PermissionError) else StorageError
    return kind(error.errno, f"Could not {doing}: {error.strerror or error}.")


class Folder(ByteSource):
    live = True
    _check: Callable[[object], None] | None = None
    _original: "Folder | None" = None  # a copy keeps it alive, since a temporary store is removed with it

    def __init__(self, path: str) -> None:
        self.location = os.path.realpath(path)
        self._maps: weakref.WeakValueDictionary[tuple[str, int], Bytes] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.location,)

    def path(self, key: str) -> str:
        """Where a file is. Its folder is no link; open it with O_NOFOLLOW so that it is none either."""
        parent = key.rpartition("/")[0]
        if parent and os.path.islink(f"{self.location}/{parent}"):
            raise self.linked(parent)
        return f"{self.location}/{key}"

    def linked(self, key: str) -> DamagedStoreError:
        return self.damaged(
            key,
            "is a symbolic link, which could lead out of the store. If you trust it, copy the store with `cp -RL`",
        )

    @contextmanager
    def _opened(self, key: str, least: int) -> Iterator[tuple[int, os.stat_result]]:
        try:
            descriptor = os.open(self.path(key), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)  # a pipe would block
            try:
                status = os.fstat(descriptor)
                self.check_file(key, status, least)
                yield descriptor, status
            finally:
                os.close(descriptor)
        except StorageError:
            raise
        except OSError as error:
            raise self.translate(key, error, "read") from error

    def check_file(self, key: str, status: os.stat_result, least: int) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise self.damaged(key, "is not a regular file")
        if status.st_size < least:
            raise self.damaged(key, f"is cut short: it has {status.st_size:,} bytes, and needs {least:,}")

    def translate(self, key: str, error: OSError, verb: str) -> StorageError:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            if self._is_gone():
                return StoreGoneError(
                    f"The store at {self.location} is gone: it was moved or deleted. "
                    "If it was moved, open it at its new path."
                )
            return self.damaged(key, "is missing")
        if error.errno == errno.ELOOP:
            return self.linked(key)
        if error.errno == errno.EIO and verb == "read":  # a bad sector, which a rescue has to get past
            return self.damaged(key, f"cannot be read: {error.strerror}")
        return os_error(error, f"{verb} {self.location}/{key}")

    def _is_gone(self) -> bool:
        try:
            return not os.listdir(self.location)
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR)

    def document(self, key: str, limit: int) -> bytes | None:
        try:
            with self._opened(key, 0) as (descriptor, status):
                if status.st_size > limit:
                    raise self.damaged(key, f"has {status.st_size:,} bytes, past the limit of {limit:,}")
                return os.pread(descriptor, status.st_size, 0)
        except (DamagedStoreError, StoreGoneError) as error:
            if isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
                return None
            raise

    def read_into(self, key: str, start: int, out: Bytes) -> None:
        with self._opened(key, start + len(out)) as (descriptor, _):
            done = 0
            while done < len(out):
                count = os.preadv(descriptor, [out[done:].data], start + done)
                if count == 0:
                    raise self.damaged(key, "was cut short while it was read")
                done += count

    def views(self, extents: Sequence[Extent]) -> list[Bytes]:
        return [self._view(*extent) for extent in extents]

    def _view(self, key: str, start: int, size: int) -> Bytes:
        # Snapshots share maps that have room to grow into, so that a refresh keeps the pages already faulted in.
        with self._opened(key, start + size) as (descriptor, status):
            whole = self._maps.get((key, status.st_ino))
            if whole is None or len(whole) < start + size:
                room = max(2 * (start + size), 1 << 20)
                whole = self._maps[key, status.st_ino] = map_file(descriptor, 0, min(room, start + size + (32 << 20)))
        return whole[start : start + size]

    def require(self, key: str, size: int) -> None:
        with self._opened(key, size):
            pass

    def confirm(self, store_id: str) -> object:
        with self._opened("zarr.json", 0) as (descriptor, status):
            head = os.pread(descriptor, 256, 0)
        if store_id.encode() not in head:
            raise StaleSnapshotError(f"The store at {self.location} was replaced by another. Open it again.")
        revision = head, status.st_ino, status.st_ctime_ns
        if self._check is not None:
            self._check(revision)
        return revision

    def also_confirming(self, check: Callable[[object], None]) -> "Folder":
        folder = object.__new__(type(self))
        vars(folder).update(vars(self), _check=check, _original=self)
        return folder


temporary_folders: weakref.WeakValueDictionary[str, Folder] = weakref.WeakValueDictionary()


def _restore(path: str) -> Folder:
    """A copy made in the same process keeps a temporary store alive too."""
    return temporary_folders.get(path) or Folder(path)
