"""A store in one zip file. Its members are not compressed, so they are read and mapped in place."""

import io
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from replaystore import _progress
from replaystore._arrays import Bytes
from replaystore.errors import DamagedStoreError, InvalidValueError, NotFoundError, ReplayStoreError, StaleSnapshotError
from replaystore.storage.format import documents
from replaystore.storage.format import root as roots
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.sources.folder import os_error, read_fully
from replaystore.storage.system.memory import map_file

if TYPE_CHECKING:
    from replaystore.storage.sources.remote.source import RemoteSource

_HEADER = struct.Struct("<4s22xHH")  # before each member: a signature, and the lengths of its name and its extra field
_ALIGNMENT = 64
_PADDING_FIELD = 0xD935  # as Android's zipalign writes it: the alignment, then zeros
_ZIP64_FIELD_BYTES = 20
_ENCRYPTED = 1  # among a member's flag bits


def write_zip(folder: Path, path: str) -> None:
    """Pack a finished store. The root goes first: a remote reader identifies the store by the zip's first bytes."""
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    total = sum(file.stat().st_size for file in files.values())
    try:
        with open(path, "xb") as out, zipfile.ZipFile(out, "w") as archive, _progress.task("Packing", total) as advance:
            for key in sorted(files, key=lambda key: (key != roots.KEY, key)):
                info = zipfile.ZipInfo(key)
                info.file_size = files[key].stat().st_size
                info.external_attr = 0o100644 << 16  # a regular file, rw-r--r--
                large = info.file_size >= 1 << 30
                header_bytes = _HEADER.size + len(key) + 6 + (_ZIP64_FIELD_BYTES if large else 0)
                padding = -(out.tell() + header_bytes) % _ALIGNMENT
                info.extra = struct.pack("<HHH", _PADDING_FIELD, 2 + padding, _ALIGNMENT) + bytes(padding)
                with files[key].open("rb") as file, archive.open(info, "w", force_zip64=large) as member:
                    shutil.copyfileobj(file, member, 1 << 20)
                advance(info.file_size)
    except OSError as error:
        raise os_error(error, "write the zip") from error


class LocalFile(ByteSource):
    """One local file, under the key "". Its size and modification time show whether it was replaced."""

    def __init__(self, path: str, identity: tuple[int, int] | None = None) -> None:
        self.location = os.path.realpath(path)
        self._identity = identity
        self._mapping: Bytes | None = None
        with self._open():
            pass

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalFile, (self.location, self._identity)

    @contextmanager
    def _open(self) -> Iterator[int]:
        try:
            with open(self.location, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                self._identity = self._identity or (status.st_size, status.st_mtime_ns)
                if self._identity != (status.st_size, status.st_mtime_ns):
                    raise StaleSnapshotError(f"The store at {self.location} was replaced by another. Open it again.")
                yield file.fileno()
        except ReplayStoreError:
            raise
        except FileNotFoundError as error:
            raise NotFoundError(f"There is no store at {self.location}: nothing is there.") from error
        except OSError as error:
            raise os_error(error, f"read {self.location}") from error

    def size(self, key: str) -> int:
        assert self._identity is not None
        return self._identity[0]

    def discard(self, key: str) -> None:
        """Nothing of a local file is cached."""

    def document(self, key: str, limit: int) -> bytes | None:
        return None

    def require(self, key: str, size: int) -> None:
        if size > self.size(key):
            raise self.damaged(key, "is cut short")

    def read_into(self, key: str, start: int, out: Bytes) -> None:
        with self._open() as descriptor:
            if not read_fully(descriptor, start, out):
                raise self.damaged(key, "is cut short")

    def views(self, extents: Sequence[Extent]) -> list[Bytes]:
        with self._open() as descriptor:
            if self._mapping is None:
                self._mapping = map_file(descriptor, 0, self.size(""))
        self.require("", max((start + size for _, start, size in extents), default=0))
        return [self._mapping[start : start + size] for _, start, size in extents]


class _FileObject(io.RawIOBase):
    """Presents a one-file source as the seekable file that `zipfile` needs."""

    def __init__(self, file: ByteSource, size: int) -> None:
        self._file = file
        self._size = size
        self._position = 0
        self.failure: ReplayStoreError | None = None  # kept, since zipfile reports any OSError as a bad zip

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError("before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(self._size - self._position, 0)]
        try:
            self._file.read_into("", self._position, out)
        except ReplayStoreError as error:
            self.failure = error
            raise
        self._position += len(out)
        return len(out)


class ZipSource(ByteSource):
    """The store in a zip, at its top or inside wrapping folders. `file` holds the zip under the key ""."""

    def __init__(self, file: "LocalFile | RemoteSource") -> None:
        self._file = file
        self._size = file.size("")
        self.location = file.location
        self.remote = file.remote
        with self._open_archive() as archive:
            members = {info.filename.replace("\\", "/"): info for info in archive.infolist()}
        prefix = self._store_prefix(members)
        self._members = {name.removeprefix(prefix): info for name, info in members.items() if name.startswith(prefix)}
        self._data_offsets: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipSource, (self._file,)

    def damaged(self, key: str, fault: str) -> DamagedFileError:
        """A server may have sent wrong bytes only this once, so they must not stay in the cache."""
        self._file.discard("")
        return super().damaged(key, fault)

    @contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        stream = _FileObject(self._file, self._size)
        try:
            with zipfile.ZipFile(stream) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, OSError, ValueError, EOFError, struct.error, RuntimeError) as error:
            if stream.failure is None:
                self._file.discard("")
            raise stream.failure or DamagedStoreError(
                f"{self.location} is not a whole zip file that can be read. If it was downloaded, download it again."
            ) from error

    def _store_prefix(self, names: Iterable[str]) -> str:
        """The shallowest folder in the zip that holds a Zarr root, such as "" or "walk.zarr/"."""
        split = (name.rpartition("/") for name in names)
        folders = {parent + slash for parent, slash, name in split if name in (roots.KEY, ".zgroup")}
        depth = min((folder.count("/") for folder in folders), default=0)
        prefixes = sorted(folder for folder in folders if folder.count("/") == depth) or [""]
        if len(prefixes) > 1:
            raise InvalidValueError(
                f"{self.location} has no single store at its top, but {prefixes[0]!r:.80}, {prefixes[1]!r:.80} "
                "and maybe more. Unpack it, and open one store's folder."
            )
        return prefixes[0]

    def _member(self, key: str, min_size: int) -> zipfile.ZipInfo:
        info = self._members.get(key)
        if info is None:
            raise self.damaged(key, "is missing")
        if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & _ENCRYPTED:
            kind = "an encrypted" if info.flag_bits & _ENCRYPTED else "a compressed"
            raise InvalidValueError(
                f"{self.location} is {kind} zip, which cannot be sampled in place. "
                "Unpack it and open the folder; `replaystore copy FOLDER NAME.zip` makes a zip that can."
            )
        if not 0 <= info.header_offset <= self._size - _HEADER.size - info.file_size:
            raise self.damaged(key, "lies outside the zip")
        if info.file_size < min_size:
            raise self.damaged(key, f"is cut short: it has {info.file_size:,} bytes, and needs {min_size:,}")
        return info

    def _locate(self, extents: Sequence[Extent]) -> list[Extent]:
        """Translate extents of members into extents of the zip file."""
        members = {key: self._member(key, start + size) for key, start, size in extents}
        new = {key: info for key, info in members.items() if key not in self._data_offsets}
        if new:
            self._file.prefetch([Extent("", info.header_offset, _HEADER.size) for info in new.values()])
        for key, info in new.items():
            signature, *lengths = _HEADER.unpack(self._file.read("", info.header_offset, _HEADER.size).tobytes())
            start = info.header_offset + _HEADER.size + sum(lengths)
            if signature != b"PK\3\4" or start + info.file_size > self._size:
                raise self.damaged(key, "has a damaged header in the zip")
            self._data_offsets[key] = start
        return [Extent("", self._data_offsets[key] + start, size) for key, start, size in extents]

    def document(self, key: str, limit: int) -> bytes | None:
        info = self._members.get(key)
        if info is None:
            return None
        if info.file_size > limit:
            raise self.damaged(key, f"has {info.file_size:,} bytes, past the limit of {limit:,}")
        if info.compress_type != zipfile.ZIP_DEFLATED or info.flag_bits & _ENCRYPTED:
            data = self.read(key, 0, info.file_size).tobytes()
            if not documents.is_sealed(data):
                self._file.discard("")
            return data
        # A compressed root is still read, so that a foreign store gets the right error.
        with self._open_archive() as archive, archive.open(info) as member:
            return member.read(info.file_size)

    def read_into(self, key: str, start: int, out: Bytes) -> None:
        self._file.read_into("", self._locate([Extent(key, start, len(out))])[0].start, out)

    def views(self, extents: Sequence[Extent]) -> list[Bytes]:
        return self._file.views(self._locate(extents))

    def prefetch(self, extents: Sequence[Extent]) -> None:
        self._file.prefetch(self._locate(extents))

    def require(self, key: str, size: int) -> None:
        self._member(key, size)

    def paging(self, root: Root, array: str) -> tuple[int | None, int]:
        return self._file.paging(root, array)

    def to_release(self, views: Iterable[Bytes]) -> Collection[int]:
        return self._file.to_release(views)
