"""Where spools lie, who may touch them, and the checksummed records that they are made of.

A recorder holds an exclusive lock on its spool. Everyone else asks for a shared one, and leaves the spool alone if
that is refused.
"""

import enum
import errno
import os
import re
import stat
import struct
import time
from collections.abc import Iterator
from io import FileIO
from typing import Any, NamedTuple

import xxhash

from replaystore._interrupts import contextmanager
from replaystore.storage.format.root import TAKE_ID
from replaystore.storage.system import disk, locks

MAX_RECORD_BYTES = 1 << 30
FILE_ENTRY = [("size", "<u4"), ("is_key", "u1")]  # a FILES record starts with one of these for each row
_HEAD = struct.Struct("<BBHIQQ")  # kind, dtype, field, rows, and the size and checksum of the body
_CHECK = struct.Struct("<Q")
_HEAD_BYTES = _HEAD.size + _CHECK.size
_INFIX = ".take-"


class Kind(enum.IntEnum):
    START = 1
    ROWS = 2
    STREAM = 3
    FILES = 4
    END = 5


class Record(NamedTuple):
    """`field` is a position in the START record's list, and `dtype` one in `schema.DTYPES`."""

    kind: int
    body: bytes
    field: int = 0
    rows: int = 0
    dtype: int = 0


class DamagedRecordError(ValueError):
    """A record is all there, and does not match its checksum."""


def new_take_id() -> str:
    """Ids sort in the order in which their takes began."""
    return f"{time.time_ns():016x}{os.urandom(8).hex()}"


def spool_path(location: str, take: str) -> str:
    return f"{location}{_INFIX}{take}"


def list_takes(location: str) -> list[str]:
    """The ids of all spools beside the store at `location`, oldest first."""
    parent, name = os.path.split(location)
    pattern = re.compile(f"{re.escape(name + _INFIX)}({TAKE_ID})")
    if not os.access(parent, os.R_OK):  # a recorder cannot start there either
        return []
    return sorted(match[1] for match in map(pattern.fullmatch, os.listdir(parent)) if match)


class SpoolFile:
    """An open, locked spool."""

    def __init__(self, location: str, take: str, file: FileIO) -> None:
        self.take = take
        self.path = spool_path(location, take)
        self.file = file
        self._seed = int(take, 16) % 2**63
        self._end = 0

    @classmethod
    def create(cls, location: str, take: str) -> "SpoolFile":
        while True:
            file = locks.open_uninherited(spool_path(location, take), "x+b")
            locks.lock(file.fileno())
            if os.fstat(file.fileno()).st_nlink:
                return cls(location, take, file)
            file.close()  # a recovery came before the lock, found the file empty, and removed it

    def append(self, records: list[Record]) -> None:
        parts: list[Any] = []
        end = self._end
        for kind, body, field, rows, dtype in records:
            head = _HEAD.pack(kind, dtype, field, rows, len(body), xxhash.xxh3_64_intdigest(body))
            parts += [head, self._check(head, end), body]
            end += _HEAD_BYTES + len(body)
        disk.write(self.file.fileno(), b"".join(parts), self._end)
        self._end = end

    def records(self) -> Iterator[tuple[Record, int]]:
        """Each whole record, with the offset of its body. A last record that is cut short is left out."""
        size = os.fstat(self.file.fileno()).st_size
        at = 0
        while at + _HEAD_BYTES <= size:
            head = self.read(at, _HEAD_BYTES)
            kind, dtype, field, rows, body_bytes, checksum = _HEAD.unpack_from(head)
            if head[_HEAD.size :] != self._check(head[: _HEAD.size], at) or body_bytes > MAX_RECORD_BYTES:
                raise DamagedRecordError(f"the record at byte {at:,} does not match its checksum")
            start = at + _HEAD_BYTES
            if start + body_bytes > size:
                return
            body = self.read(start, body_bytes)
            if xxhash.xxh3_64_intdigest(body) != checksum:
                raise DamagedRecordError(f"the record at byte {at:,} does not match its checksum")
            yield Record(kind, body, field, rows, dtype), start
            at = start + body_bytes

    def read(self, start: int, size: int) -> bytes:
        data = os.pread(self.file.fileno(), size, start)
        if len(data) != size:
            raise OSError(f"{self.path} was cut short while it was read")
        return data

    def _check(self, head: bytes, offset: int) -> bytes:
        """It depends on the take and the place, so that stale blocks, which a power cut can expose, never match."""
        return _CHECK.pack(xxhash.xxh3_64_intdigest(head, seed=self._seed + offset))


@contextmanager
def open_if_abandoned(location: str, take: str) -> Iterator[SpoolFile | None]:
    """Yield the spool, or None if it is gone or its recorder is alive."""
    try:
        file = locks.open_uninherited(spool_path(location, take), "rb")
    except FileNotFoundError:
        yield None
        return
    with file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(errno.EINVAL, "It is not a regular file")
        is_free = locks.try_lock(file.fileno(), shared=True)
        # If it was removed before the lock, its name may now be that of a recorder's second try: see `create`.
        yield SpoolFile(location, take, file) if is_free and os.fstat(file.fileno()).st_nlink else None
