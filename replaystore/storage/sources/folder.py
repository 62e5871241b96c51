"""A store in a local folder, as a source of bytes."""

import errno
import os
import stat
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from replaystore._arrays import Bytes
from replaystore.errors import AccessDeniedError, DamagedStoreError, NotFoundError, StaleSnapshotError, StorageError
from replaystore.storage.format.root import KEY, MAX_BYTES
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.system.memory import map_file

T = TypeVar("T")
_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # a pipe would block
_HEAD_BYTES = 256  # of the root, which hold its checksum and the store's id


class StoreGoneError(StaleSnapshotError, NotFoundError):
    """The folder of an open store was moved or deleted."""


def os_error(error: OSError, action: str) -> StorageError:
    """Convert an `OSError` to the package's error type, keeping its `errno`."""
    kind = AccessDeniedError if isinstance(error, PermissionError) else StorageError
    return kind(error.errno, f"Could not {action}: {error.strerror or error}.")


def read_fully(descriptor: int, start: int, out: Bytes) -> bool:
    """Fill `out` from byte `start` of an open file. Return False if the file ends first."""
    while len(out):
        count = os.preadv(descriptor, [out.data], start)
        if count in (0, len(out)):
            return count > 0
        out = out[count:]
        start += count
    return True


def _read_head(descriptor: int, status: os.stat_result) -> tuple[bytes, os.stat_result]:
    return os.pread(descriptor, _HEAD_BYTES, 0), status


class Folder(ByteSource):
    live = True
    _check: Callable[[object], None] | None = None
    _original: "Folder | None" = None  # kept alive by a copy, since dropping it removes a temporary store

    def __init__(self, path: str, *, syncs_later: bool = False) -> None:
        """`syncs_later` says that all its files will be synced when it is complete, so writing back can start early."""
        self.location = os.path.realpath(path)
        self.syncs_later = syncs_later
        self._maps: weakref.WeakValueDictionary[tuple[str, int, int], Bytes] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.location,)

    def path(self, key: str) -> str:
        """A file's path. This refuses a symbolic link as the parent; open with O_NOFOLLOW to refuse one as the file."""
        parent = key.rpartition("/")[0]
        if parent and os.path.islink(f"{self.location}/{parent}"):
            raise self.symlink_error(parent)
        return f"{self.location}/{key}"

    def symlink_error(self, key: str) -> DamagedStoreError:
        return self.damaged(
            key,
            "is a symbolic link, which could lead out of the store. If you trust it, copy the store with `cp -RL`",
        )

    def _with_file(self, key: str, min_size: int, use: Callable[[int, os.stat_result], T]) -> T:
        """Open a file, and call `use` with its descriptor and its status."""
        try:
            descriptor = os.open(self.path(key), _READ_FLAGS)
            try:
                status = os.fstat(descriptor)
                self.check_file(key, status, min_size)
                return use(descriptor, status)
            finally:
                os.close(descriptor)
        except StorageError:
            raise
        except OSError as error:
            raise self.translate_error(key, error, "read") from error

    def check_file(self, key: str, status: os.stat_result, min_size: int) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise self.damaged(key, "is not a regular file")
        if status.st_size < min_size:
            raise self.damaged(key, f"is cut short: it has {status.st_size:,} bytes, and needs {min_size:,}")

    def translate_error(self, key: str, error: OSError, verb: str) -> StorageError:
        """The error to raise when `verb`, such as "read", failed on a file of the store."""
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            if self._is_gone():
                return StoreGoneError(
                    f"The store at {self.location} is gone: it was moved or deleted. "
                    "If it was moved, open it at its new path."
                )
            return self.damaged(key, "is missing")
        if error.errno == errno.ELOOP:
            return self.symlink_error(key)
        if error.errno == errno.EIO and verb == "read":  # a bad sector, which a rescue must be able to skip
            return self.damaged(key, f"cannot be read: {error.strerror}")
        return os_error(error, f"{verb} {self.location}/{key}")

    def _is_gone(self) -> bool:
        try:
            return not os.listdir(self.location)
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR)

    def document(self, key: str, limit: int) -> bytes | None:
        try:
            return self._read_whole(key, limit)[0]
        except (DamagedStoreError, StoreGoneError) as error:
            if isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
                return None
            raise

    def _read_whole(self, key: str, limit: int) -> tuple[bytes, os.stat_result]:
        def read(descriptor: int, status: os.stat_result) -> tuple[bytes, os.stat_result]:
            if status.st_size > limit:
                raise self.damaged(key, f"has {status.st_size:,} bytes, past the limit of {limit:,}")
            return os.pread(descriptor, status.st_size, 0), status

        return self._with_file(key, 0, read)

    def read_into(self, key: str, start: int, out: Bytes) -> None:
        if not self._with_file(key, start + len(out), lambda descriptor, _: read_fully(descriptor, start, out)):
            raise self.damaged(key, "was cut short while it was read")

    def read_bytes(self, key: str, start: int, size: int) -> bytes:
        data = self._with_file(key, start + size, lambda descriptor, _: os.pread(descriptor, size, start))
        return data if len(data) == size else super().read_bytes(key, start, size)

    def views(self, extents: Sequence[Extent]) -> list[Bytes]:
        return [self._view(*extent) for extent in extents]

    def _view(self, key: str, start: int, size: int) -> Bytes:
        end = start + size

        def view(descriptor: int, status: os.stat_result) -> Bytes:
            # Snapshots share maps that have room to grow into, so that a refresh keeps the pages already faulted in.
            file = key, status.st_dev, status.st_ino
            mapping = self._maps.get(file)
            if mapping is None or len(mapping) < end:
                capacity = min(max(2 * end, 1 << 20), end + (32 << 20))
                mapping = self._maps[file] = map_file(descriptor, 0, capacity)
            return mapping[start:end]

        return self._with_file(key, end, view)

    def is_current(self, view: Bytes, key: str, size: int) -> bool:
        try:
            status = os.lstat(f"{self.location}/{key}")  # it counts only if it is the mapped file, by whatever path
        except OSError:
            return False
        return status.st_size >= size and self._maps.get((key, status.st_dev, status.st_ino)) is view.base

    def longer_view(self, view: Bytes, extent: Extent) -> Bytes | None:
        key, start, size = extent
        mapping = cast(Bytes, view.base)
        fits = start + size <= len(mapping) and self.is_current(view, key, start + size)
        return mapping[start : start + size] if fits else None

    def require(self, key: str, size: int) -> None:
        self._with_file(key, size, lambda *_: None)

    def confirm(self, store_id: str) -> object:
        return self._revision(store_id, *self._with_file(KEY, 0, _read_head))

    def confirmed_root(self, store_id: str) -> tuple[bytes, object]:
        data, status = self._read_whole(KEY, MAX_BYTES)
        return data, self._revision(store_id, data[:_HEAD_BYTES], status)

    def _revision(self, store_id: str, head: bytes, status: os.stat_result) -> object:
        if store_id.encode() not in head:
            raise StaleSnapshotError(f"The store at {self.location} was replaced by another. Open it again.")
        revision = head, status.st_ino, status.st_ctime_ns
        if self._check is not None:
            self._check(revision)
        return revision

    def also_confirming(self, check: Callable[[object], None]) -> "Folder":
        folder = object.__new__(type(self))
        folder.__dict__ = self.__dict__ | {"_check": check, "_original": self}
        return folder


temporary_folders: weakref.WeakValueDictionary[str, Folder] = weakref.WeakValueDictionary()


def _unpickle(path: str) -> Folder:
    """A copy made in the same process keeps a temporary store alive too."""
    return temporary_folders.get(path) or Folder(path)
