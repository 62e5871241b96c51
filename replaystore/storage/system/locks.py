"""Advisory locks between processes, for the download cache and temporary stores. The writers' lock is in `disk`.

The system frees such a lock when its descriptor is closed in every process that has it, however those processes end.
"""

import errno
import fcntl
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from replaystore._interrupts import contextmanager
from replaystore.storage.system import disk
from replaystore.storage.system.threads import pause

_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF}


def try_lock(descriptor: int) -> bool:
    """Lock an open file or folder until it is closed. Return False at once if there is another holder."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
