"""The folder of fetched bytes, which all processes of a user share.

A *segment* is a sparse file that mirrors a stretch of one remote file, with a flag for each block that has arrived.
A flag is set once its bytes are on the disk, and neither ever changes. A segment leaves only by being unlinked, so a
map of it stays valid whatever other processes do.
"""

import errno
import fcntl
import glob
import hashlib
import itertools
import os
import re
import tempfile
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import NDArray

from replaystore._interrupts import contextmanager
from replaystore.errors import InvalidValueError, ReplayStoreError, StorageError
from replaystore.storage.system import disk
from replaystore.storage.system.threads import pause

BLOCK = 16 << 10
DATA = 1 << 20  # where the bytes start; before them lie the remote file's size and the flags
_FLAGS = 8
MOST_SEGMENT_BYTES = (DATA - _FLAGS) * BLOCK
DEFAULT_BYTES = 20 * 10**9
TEMPORARY = "temporary-"  # starts the names of segments that only one reader uses; they are evicted first
_OURS = re.compile(rf"({TEMPORARY})?[0-9a-f]{{32,}}\.segment")
_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF}


def digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@contextmanager
def locked_if_supported(folder: str) -> Iterator[bool]:
    """Lock a folder, and yield whether that was possible. Some network file systems have no `flock`."""
    locked = False
    try:
        with disk.locked(folder):
            locked = True
            yield True
    except OSError as error:
        if locked or error.errno not in _NO_LOCKS:
            raise
    if not locked:
        yield False


class Segment:
    """Its descriptor stays open while anything refers to it, so an abandoned request cannot write to another file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.utime(self.descriptor)

    @property
    def remote_size(self) -> int:
        """Of the whole remote file; 0 until a block has arrived."""
        return int.from_bytes(os.pread(self.descriptor, _FLAGS, 0), "little")

    @property
    def disk_bytes(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    def is_shorter(self, length: int) -> bool:
        return os.fstat(self.descriptor).st_size < DATA + length

    def present(self, blocks: int) -> NDArray[np.bool_]:
        return np.frombuffer(os.pread(self.descriptor, blocks, _FLAGS).ljust(blocks, b"\0"), np.uint8).astype(np.bool_)

    def read_into(self, start: int, out: NDArray[np.uint8]) -> None:
        while len(out):
            count = os.preadv(self.descriptor, [out.data], DATA + start)
            if not count:
                disk.remove(self.path)
                raise StorageError(f"The cache file {self.path} was cut short while it was read. Try again.")
            out = out[count:]
            start += count

    def write(self, start: int, data: Any) -> None:
        disk.write(self.descriptor, data, DATA + start)

    def publish(self, remote_size: int, length: int, runs: list[tuple[int, int]]) -> None:
        """Declare runs of its `length` bytes present. Each starts at a block, and ends at one or with the last byte."""
        os.ftruncate(self.descriptor, DATA + length)
        disk.write(self.descriptor, remote_size.to_bytes(_FLAGS, "little"), 0)
        os.fsync(self.descriptor)
        for start, stop in runs:
            disk.write(self.descriptor, b"\1" * -(-(stop - start) // BLOCK), _FLAGS + start // BLOCK)

    def contradicts(self, other: "Segment", start: int, stop: int) -> bool:
        """Whether a block in [start, stop) is present here with other bytes than in `other`, which has them all."""
        if self.remote_size not in (0, other.remote_size):
            return True
        first = start // BLOCK
        blocks = first + np.flatnonzero(self.present(-(-stop // BLOCK))[first:])
        offsets = (DATA + BLOCK * blocks).tolist()
        return any(os.pread(self.descriptor, BLOCK, at) != os.pread(other.descriptor, BLOCK, at) for at in offsets)

    def try_lock(self) -> bool:
        """False if another reader has the lock. Where there are no locks, there is nobody to wait for."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True


@contextmanager
def filling(segments: Sequence[Segment], deadline: float) -> Iterator[None]:
    """Let whoever is filling these segments finish. It only saves a second fetch, so nobody waits for ever."""
    unlocks = map(fcntl.flock, [segment.descriptor for segment in segments], itertools.repeat(fcntl.LOCK_UN))
    try:
        for segment in segments:
            while not segment.try_lock() and time.monotonic() < deadline:
                pause(0.01)
        yield
    finally:
        try:  # noqa: SIM105
            list(unlocks)  # one C call, so no interrupt can come before or between the unlocks
        except OSError:  # a file system without locks
            pass


class Cache:
    def __init__(self) -> None:
        folder = os.environ.get("REPLAYSTORE_CACHE") or platformdirs.user_cache_dir("replaystore")
        self.folder, self.limit = os.path.abspath(os.path.expanduser(folder)), _limit()
        self._segments = os.path.join(self.folder, "segments")

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except ReplayStoreError:
            raise
        except OSError as error:
            raise StorageError(
                error.errno,
                f"Could not use the cache at {self.folder}: {error.strerror}. "
                "REPLAYSTORE_CACHE moves it, and REPLAYSTORE_CACHE_SIZE limits it.",
            ) from error

    def subfolder(self, name: str) -> str:
        path = os.path.join(self.folder, name)
        os.makedirs(path, 0o700, exist_ok=True)  # what is in it may have needed a password
        return path

    def segment(self, name: str) -> Segment:
        path = f"{self._segments}/{name}.segment"
        try:
            return Segment(path)
        except FileNotFoundError:
            self.subfolder("segments")
            return Segment(path)

    def existing_segment(self, name: str) -> Segment | None:
        return self.segment(name) if os.path.exists(f"{self._segments}/{name}.segment") else None

    def discard(self, prefix: str) -> None:
        """Remove the segments whose names start with `prefix`."""
        freed = 0
        for path in glob.glob(f"{glob.escape(self._segments)}/{prefix}*.segment"):
            with suppress(FileNotFoundError):
                size = os.stat(path).st_blocks * 512
                freed += size if disk.remove(path) else 0
        if freed:
            self.grew(-freed)

    def note(self, name: str) -> bytes:
        """A few bytes kept under a name; none if there are none."""
        with suppress(FileNotFoundError), open(f"{self.folder}/notes/{name}", "rb") as file:
            return file.read()
        return b""

    def set_note(self, name: str, data: bytes) -> None:
        """A rename replaces the note whole, so this needs no lock."""
        folder = self.subfolder("notes")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with open(f"{scratch}/note", "wb") as file:
                file.write(data)
            os.rename(file.name, f"{folder}/{name}")

    def usage(self) -> tuple[int, int] | None:
        """The bytes in use, and a number that changes whenever segments are evicted."""
        match = re.fullmatch(rb"(\d+) (\d+)", self.note("usage"))
        return None if match is None else (int(match[1]), int(match[2]))

    def grew(self, size: int) -> None:
        """Count new bytes. Past the limit, the segments that were opened longest ago go, down to nine tenths of it."""
        with locked_if_supported(self.subfolder("segments")) as locked:
            usage = self.usage()
            if usage is None or not locked or usage[0] + size > self.limit:  # with no lock, a running total drifts
                used, epoch = self._evict(), time.time_ns()
            else:
                used, epoch = max(usage[0] + size, 0), usage[1]
            self.set_note("usage", b"%d %d" % (used, epoch))

    def _evict(self) -> int:
        files = []
        for entry in os.scandir(self._segments):
            with suppress(FileNotFoundError):
                if _OURS.fullmatch(entry.name):
                    status = entry.stat()
                    shared = not entry.name.startswith(TEMPORARY)
                    files.append((shared, status.st_mtime_ns, status.st_blocks * 512, entry.path))
        used = sum(size for _, _, size, _ in files)
        for _, _, size, path in sorted(files):
            if used <= 0.9 * self.limit:
                break
            disk.remove(path)
            used -= size
        return used


def _limit() -> int:
    text = os.environ.get("REPLAYSTORE_CACHE_SIZE")
    if not text:
        return DEFAULT_BYTES
    from dask.utils import parse_bytes

    with suppress(ValueError, OverflowError):
        if (limit := parse_bytes(text)) >= 10**6:
            return limit
    raise InvalidValueError(f"REPLAYSTORE_CACHE_SIZE must be a size of 1MB or more, such as 50GB, not {text!r:.40}.")
