"""Locking, writing and syncing the files of a store."""

import ctypes
import errno
import fcntl
import itertools
import math
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from replaystore._interrupts import contextmanager, reentry_error
from replaystore.storage.system.threads import map_io

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL, errno.ENOSYS)
_SYNC_FILE_RANGE_WRITE = 2
_MAX_SYNCED_IN_TURN = 8
_FAST_SYNC_SECONDS = 250e-6
_libc = ctypes.CDLL(None)
if sys.platform == "linux":
    _libc.sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)

_last_sync_seconds = math.inf  # of a folder after a rename, which shows how long the disk makes a sync wait
_locks: dict[tuple[str, int, int], int] = {}  # the descriptor, by folder, process and thread
forking = threading.RLock()  # held while a descriptor is opened that a forked child must close


def _drop_locks() -> None:
    """Close the locks that a forked child inherited. Otherwise it would hold them after its parent was killed."""
    while _locks:
        os.close(_locks.popitem()[1])


os.register_at_fork(before=forking.acquire, after_in_parent=forking.release, after_in_child=forking.release)
os.register_at_fork(after_in_child=_drop_locks)


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """The writers' lock. It is on the folder itself, and the system releases it if the process dies."""
    holder = (folder, os.getpid(), threading.get_ident())
    if holder in _locks:
        raise reentry_error(f"A writer of {folder}")
    try:
        with forking:
            descriptor = _locks[holder] = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:  # only C functions are called here, so no interrupt can come before them
        if holder in _locks:
            try:
                # A child forked by C code skips `_drop_locks`, and its copy of the descriptor would keep the lock.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            except OSError:  # locking failed too
                pass
            finally:
                del _locks[holder]
                os.close(descriptor)


def create(path: str) -> int:
    """Create an empty file, replacing any that an unfinished commit left, and return its descriptor."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return os.open(path, flags, 0o666)
    except FileExistsError:
        remove(path)
    return os.open(path, flags, 0o666)


def reopen(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)


def write(descriptor: int, data: Any, offset: int) -> None:
    view = memoryview(data)
    while view.nbytes and (written := os.pwrite(descriptor, view, offset)) < view.nbytes:
        view, offset = view.cast("B")[written:], offset + written


def start_writeback(descriptor: int, start: int = 0, stop: int = 0) -> None:
    """Have Linux start writing these bytes, or all, so that a later `sync` waits less. That sync reports any error."""
    if sys.platform == "linux":
        _libc.sync_file_range(descriptor, start, stop - start, _SYNC_FILE_RANGE_WRITE)


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # fsync stops at the drive's cache there
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # a second try after a real failure could report a false success
                raise
            os.fsync(descriptor)  # SMB and some other file systems offer no more
    elif stat.S_ISDIR(os.fstat(descriptor).st_mode):
        os.fsync(descriptor)
    else:
        os.fdatasync(descriptor)


def sync_path(path: str) -> None:
    """Sync a closed file, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def sync_paths(paths: Sequence[str]) -> None:
    """Sync files and folders so that their waits overlap.

    Linux can write them all at once. On a fast disk, a few syncs in turn then take less time than waking threads does.
    """
    if sys.platform != "linux" or len(paths) > _MAX_SYNCED_IN_TURN or _last_sync_seconds > _FAST_SYNC_SECONDS:
        map_io(sync_path, paths)
        return
    descriptors: list[int] = []
    closes = map(os.close, descriptors)
    try:
        descriptors.extend(map(os.open, paths, itertools.repeat(os.O_RDONLY | os.O_NONBLOCK)))
        for descriptor in descriptors:
            start_writeback(descriptor)
        for descriptor in descriptors:
            sync(descriptor)
    finally:
        list(closes)  # one C call, so no interrupt can come before or between them


def sync_tree(folder: str) -> None:
    for parent, _, files in os.walk(folder, topdown=False):
        for name in files:
            if stat.S_ISREG(os.lstat(path := os.path.join(parent, name)).st_mode):
                sync_path(path)
        sync_path(parent)


def make_folder(path: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(path)


def remove(path: str) -> bool:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    return True


def replace(path: str, data: bytes, durable: bool, after: Sequence[str] = (), done: list[None] | None = None) -> None:
    """Replace a file's contents atomically. The caller holds the lock.

    If `durable`, the files and folders in `after` are synced first.
    An item is appended to `done` at the moment when the new contents become visible, even if this then raises.
    """
    global _last_sync_seconds
    descriptor = create(path + ".new")
    try:
        write(descriptor, data, 0)
    finally:
        os.close(descriptor)
    if durable:
        sync_paths([*after, path + ".new"])
    done = [] if done is None else done
    done.extend(map(os.rename, [path + ".new"], [path]))  # one C call, so no interrupt can separate the two
    if durable:
        start = time.perf_counter()
        sync_path(os.path.dirname(path))
        _last_sync_seconds = time.perf_counter() - start
