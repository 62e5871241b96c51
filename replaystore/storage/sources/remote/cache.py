"""The on-disk cache of downloaded bytes, which all processes of a user share.

A *segment* is a sparse file that holds one range of a remote file, with a flag for each block that has arrived. A flag
is set once its bytes are on the disk, and neither changes afterwards. A segment is only ever removed by unlinking it,
so a memory map of it stays valid whatever other processes do. A *note* is a small named file beside the segments.

On a file system without `flock`, processes may fetch the same bytes twice.
"""

import glob
import hashlib
import os
import re
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs
from numpy.typing import NDArray

from replaystore._interrupts import contextmanager
from replaystore.errors import InvalidValueError, ReplayStoreError, StorageError
from replaystore.storage.sources.folder import read_fully
from replaystore.storage.system import disk
from replaystore.storage.system.locks import locked_if_supported

BLOCK = 16 << 10
DATA_OFFSET = 1 << 20  # a segment holds the remote file's size, then the flags, and from here the bytes
_FLAGS_OFFSET = 8
MAX_SEGMENT_BYTES = (DATA_OFFSET - _FLAGS_OFFSET) * BLOCK
_DEFAULT_LIMIT = 20 * 10**9
_TEMPORARY = "temporary-"  # starts the names of segments that only one reader uses; they are evicted first
_SEGMENT_NAME = re.compile(rf"({_TEMPORARY})?[0-9a-f]{{32,}}\.segment")


def digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def new_namespace() -> str:
    """A prefix for the names of segments that one reader keeps apart from the shared cache."""
    return _TEMPORARY + uuid.uuid4().hex


class Usage(NamedTuple):
    used_bytes: int
    eviction_id: int  # changes whenever segments are evicted


class Segment:
    """An open segment. It is closed only when dropped, so an abandoned request cannot write to a reused descriptor."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.utime(self.descriptor)  # eviction goes by this time

    @property
    def remote_size(self) -> int:
        """The size of the whole remote file; 0 until a block has arrived."""
        return int.from_bytes(os.pread(self.descriptor, _FLAGS_OFFSET, 0), "little")

    @property
    def disk_bytes(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    def is_truncated(self, length: int) -> bool:
        return os.fstat(self.descriptor).st_size < DATA_OFFSET + length

    def present(self, blocks: int) -> NDArray[np.bool_]:
        """Whether each of the first `blocks` blocks has arrived."""
        flags = os.pread(self.descriptor, blocks, _FLAGS_OFFSET).ljust(blocks, b"\0")
        return np.frombuffer(flags, np.uint8).astype(np.bool_)

    def read_into(self, start: int, out: NDArray[np.uint8]) -> None:
        if not read_fully(self.descriptor, DATA_OFFSET + start, out):
            disk.remove(self.path)
            raise StorageError(f"The cache file {self.path} was cut short while it was read. Try again.")

    def write(self, start: int, data: Any) -> None:
        disk.write(self.descriptor, data, DATA_OFFSET + start)

    def mark_present(self, remote_size: int, length: int, runs: list[tuple[int, int]]) -> None:
        """Sync written runs, then set their flags. Each covers whole blocks, or ends at the segment's `length`."""
        os.ftruncate(self.descriptor, DATA_OFFSET + length)
        disk.write(self.descriptor, remote_size.to_bytes(_FLAGS_OFFSET, "little"), 0)
        os.fsync(self.descriptor)
        for start, stop in runs:
            disk.write(self.descriptor, b"\1" * -(-(stop - start) // BLOCK), _FLAGS_OFFSET + start // BLOCK)

    def contradicts(self, other: "Segment", start: int, stop: int) -> bool:
        """Whether a block in [start, stop) is present here with other bytes than in `other`, which has them all."""
        if self.remote_size not in (0, other.remote_size):
            return True
        first = start // BLOCK
        blocks = first + np.flatnonzero(self.present(-(-stop // BLOCK))[first:])
        offsets = (DATA_OFFSET + BLOCK * blocks).tolist()
        return any(os.pread(self.descriptor, BLOCK, at) != os.pread(other.descriptor, BLOCK, at) for at in offsets)


class Cache:
    """The cache folder and its size limit, as the environment sets them."""

    def __init__(self) -> None:
        folder = os.environ.get("REPLAYSTORE_CACHE") or platformdirs.user_cache_dir("replaystore")
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self.limit = _size_limit()
        self._segment_folder = os.path.join(self.folder, "segments")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn an `OSError` inside the block into an error that names the cache and its settings."""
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
        os.makedirs(path, 0o700, exist_ok=True)  # private, since the data may have needed a password
        return path

    def segment(self, name: str) -> Segment:
        path = f"{self._segment_folder}/{name}.segment"
        try:
            return Segment(path)
        except FileNotFoundError:
            self.subfolder("segments")
            return Segment(path)

    def existing_segment(self, name: str) -> Segment | None:
        return self.segment(name) if os.path.exists(f"{self._segment_folder}/{name}.segment") else None

    def discard(self, prefix: str) -> None:
        """Remove the segments whose names start with `prefix`."""
        freed = 0
        with self.translate_errors():
            for path in glob.glob(f"{glob.escape(self._segment_folder)}/{prefix}*.segment"):
                with suppress(FileNotFoundError):
                    size = os.stat(path).st_blocks * 512
                    freed += size if disk.remove(path) else 0
            if freed:
                self.add_usage(-freed)

    def read_note(self, name: str) -> bytes:
        """A note's contents, which are empty if it does not exist."""
        with suppress(FileNotFoundError), open(f"{self.folder}/notes/{name}", "rb") as file:
            return file.read()
        return b""

    def write_note(self, name: str, data: bytes) -> None:
        """A rename replaces the note atomically, so this needs no lock."""
        folder = self.subfolder("notes")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, name).write_bytes(data)
            Path(scratch, name).rename(f"{folder}/{name}")

    def usage(self) -> Usage | None:
        match = re.fullmatch(rb"(\d+) (\d+)", self.read_note("usage"))
        return None if match is None else Usage(int(match[1]), int(match[2]))

    def add_usage(self, size: int) -> None:
        """Count new bytes. Past the limit, evict the least recently opened segments, down to 90% of the limit."""
        with locked_if_supported(self.subfolder("segments")) as locked:
            usage = self.usage()
            if usage is None or not locked or usage.used_bytes + size > self.limit:  # with no lock, a total drifts
                usage = Usage(self._evict(), time.time_ns())
            else:
                usage = Usage(max(usage.used_bytes + size, 0), usage.eviction_id)
            self.write_note("usage", b"%d %d" % usage)

    def _evict(self) -> int:
        """Return the bytes still in use afterwards."""
        files = []
        for entry in os.scandir(self._segment_folder):
            with suppress(FileNotFoundError):
                if _SEGMENT_NAME.fullmatch(entry.name):
                    status = entry.stat()
                    shared = not entry.name.startswith(_TEMPORARY)
                    files.append((shared, status.st_mtime_ns, status.st_blocks * 512, entry.path))
        used = sum(size for _, _, size, _ in files)
        for _, _, size, path in sorted(files):
            if used <= 0.9 * self.limit:
                break
            disk.remove(path)
            used -= size
        return used


def _size_limit() -> int:
    text = os.environ.get("REPLAYSTORE_CACHE_SIZE")
    if not text:
        return _DEFAULT_LIMIT
    from dask.utils import parse_bytes

    with suppress(ValueError, OverflowError):
        if (limit := parse_bytes(text)) >= 10**6:
            return limit
    raise InvalidValueError(f"REPLAYSTORE_CACHE_SIZE must be a size of 1MB or more, such as 50GB, not {text!r:.40}.")
