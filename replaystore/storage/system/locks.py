"""Advisory locks between processes, for the download cache, temporary stores and spools.

The system frees such a lock when its descriptor is closed in every process that has it, however those processes end.
The writers' lock is in `disk`.
"""

import errno
import fcntl
import itertools
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO

from replaystore._interrupts import contextmanager
from replaystore.storage.system import disk
from replaystore.storage.system.threads import after_fork, pause

_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF}

_uninherited: weakref.WeakSet[FileIO] = weakref.WeakSet()


def open_uninherited(path: str, mode: str) -> FileIO:
    """Open a file that a forked child closes, so that its lock ends with this process. No link is followed."""
    with disk.forking:
        file = FileIO(
            path, mode, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        )
        _uninherited.add(file)
    return file


def _close_uninherited() -> None:
    for file in list(_uninherited):
        file.close()


after_fork(_close_uninherited)


def lock(descriptor: int) -> None:
    """Lock an open file until it is closed, and wait for other holders."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file or folder until it is closed. Return False at once if another holder is in the way."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked_if_supported(folder: str) -> Iterator[bool]:
    """Lock a folder, and yield whether that was possible. Some network file systems have no `flock`."""
    locked = False
    try:
        with disk.locked(folder):
            locked = True
            yield True
    except OSError as error:
        if locked or error.errno not in _UNSUPPORTED:
            raise
    if not locked:
        yield False


@contextmanager
def locked_best_effort(descriptors: Sequence[int], timeout: float) -> Iterator[None]:
    """Lock open files in order. Go on without a lock after `timeout` seconds, or if the file system has no locks."""
    deadline = time.monotonic() + timeout
    unlocks = map(fcntl.flock, descriptors, itertools.repeat(fcntl.LOCK_UN))
    try:
        for descriptor in descriptors:
            while _must_wait(descriptor) and time.monotonic() < deadline:
                pause(0.01)
        yield
    finally:
        try:  # noqa: SIM105
            list(unlocks)  # one C call, so no interrupt can come before or between the unlocks
        except OSError:  # a file system without locks
            pass


def _must_wait(descriptor: int) -> bool:
    with suppress(OSError):
        return not try_lock(descriptor)
    return False
