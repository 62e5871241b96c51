"""A store in one zip file. Its members are not compressed, so they are read and mapped where they lie."""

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
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource, DamagedFileError, Extent
from replaystore.storage.sources.folder import os_error
from replaystore.storage.system.memory import map_file

if TYPE_CHECKING:
    from replaystore.storage.sources.remote.source import RemoteSource

_HEADER = struct.Struct("<4s22xHH")  # before each member: a signature, and the lengths of its name and its extra field
_ALIGNMENT = 64
_PADDING_FIELD = 0xD935  # as Android's zipalign writes it: the alignment, then zeros
_ZIP64_FIELD_BYTES = 20


def write_zip(folder: Path, path: str) -> None:
    """Pack a finished store. The root goes first, where a reader at a URL looks to tell one store from another."""
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    total = sum(file.stat().st_size for file in files.values())
    try:
        with open(path, "xb") as out, zipfile.ZipFile(out, "w") as archive, _progress.task("Packing", total) as advance:
            for key in sorted(files, key=lambda key: (key != roots.KEY, key)):
                info = zipfile.ZipInfo(key)
                info.file_size, info.external_attr = files[key].stat().st_size, 0o100644 << 16
                large = info.file_size >= 1 << 30
                padding = -(out.tell() + _HEADER.size + len(key) + 6 + _ZIP64_FIELD_BYTES * large) % _ALIGNMENT
                info.extra = struct.pack("<HHH", _PADDING_FIELD, 2 + padding, _ALIGNMENT) + bytes(padding)
                with files[key].open("rb") as file, archive.open(info, "w", force_zip64=large) as member:
                    shutil.copyfileobj(file, member, 1 << 20)
                advance(info.file_size)
    except OSError as error:
        raise os_error(error, "write the zip") from error


class File(ByteSource):
    """One local file, under the key ""."""

    def __init__(self, path: str, identity: tuple[int, int] | None = None) -> None:
        self.location, self._identity = os.path.realpath(path), identity
        self._whole: Bytes | None = None
        with self._opened():
            pass

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self.location, self._identity)

    @contextmanager
    def _opened(self) -> Iterator[int]:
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
        with self._opened() as descriptor:
            while len(out):
                if not (count := os.preadv(descriptor, [out.data], start)):
                    raise self.damaged(key, "is cut short")
                out, start = out[count:], start + count

    def views(self, extents: Sequence[Extent]) -> list[Bytes]:
        with self._opened() as descriptor:
            if self._whole is None:
                self._whole = map_file(descriptor, 0, self.size(""))
        self.require("", max((start + size for _, start, size in extents), default=0))
        return [self._whole[start : start + size] for _, start, size in extents]


class _Stream(io.RawIOBase):
    """The file of a source, for zipfile."""

    def __init__(self, file: ByteSource, size: int) -> None:
        self._file, self._size, self._at = file, size, 0
        self.failure: ReplayStoreError | None = None  # zipfile takes any OSError for a bad zip

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        out = np.frombuffer(buffer, np.uint8)[: max(self._size - self._at, 0)]
        try:
            self._file.read_into("", self._at, out)
        except ReplayStoreError as error:
            self.failure = error
            raise
        self._at += len(out)
        return len(out)


class ZipSource(ByteSource):
    """The store in a zip, at its top or inside wrapping folders. `file` holds the zip under the key ""."""

    def __init__(self, file: "File | RemoteSource", size: int) -> None:
        self._file, self._size = file, size
        self.location, self.remote = file.location, file.remote
        with self._archive() as archive:
            members = {info.filename.replace("\\", "/"): info for info in archive.infolist()}
        top = self._top(members)
        self._members = {name.removeprefix(top): info for name, info in members.items() if name.startswith(top)}
        self._starts: dict[str, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ZipSource, (self._file, self._size)

    def damaged(self, key: str, fault: str) -> DamagedFileError:
        """A server may have sent wrong bytes only this once, so they must not stay in the cache."""
        self._file.discard("")
        return super().damaged(key, fault)

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        stream = _Stream(self._file, self._size)
        try:
            with zipfile.ZipFile(stream) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, OSError, ValueError, EOFError, struct.error, RuntimeError) as error:
            if stream.failure is None:
                self._file.discard("")
            raise stream.failure or DamagedStoreError(
                f"{self.location} is not a whole zip file that can be read. If it was downloaded, download it again."
            ) from error

    def _top(self, names: Iterable[str]) -> str:
        split = (name.rpartition("/") for name in names)
        folders = {parent + slash for parent, slash, name in split if name in (roots.KEY, ".zgroup")}
        depth = min((folder.count("/") for folder in folders), default=0)
        tops = sorted(folder for folder in folders if folder.count("/") == depth) or [""]
        if len(tops) > 1:
            raise InvalidValueError(
                f"{self.location} has no single store at its top, but {tops[0]!r:.80}, {tops[1]!r:.80} and maybe more. "
                "Unpack it, and open one store's folder."
            )
        return tops[0]

    def _member(self, key: str, least: int) -> zipfile.ZipInfo:
        info = self._members.get(key)
        if info is None:
            raise self.damaged(key, "is missing")
        if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & 1:
            raise self._packed(info)
        if not 0 <= info.header_offset <= self._size - _HEADER.size - info.file_size:
            raise self.damaged(key, "lies outside the zip")
        if info.file_size < least:
            raise self.damaged(key, f"is cut short: it has {info.file_size:,} bytes, and needs {least:,}")
        return info

    def _packed(self, info: zipfile.ZipInfo) -> InvalidValueError:
        return InvalidValueError(
            f"{self.location} is {'an encrypted' if info.flag_bits & 1 else 'a compressed'} zip, which cannot be "
            "sampled in place. Unpack it and open the folder; `replaystore copy FOLDER NAME.zip` makes a zip that can."
        )

    def _placed(self, extents: Sequence[Extent]) -> list[Extent]:
        """Where extents of members lie in the zip."""
        members = {(key, start + size): self._member(key, start + size) for key, start, size in extents}
        new = {key: info for (key, _), info in members.items() if key not in self._starts}
        if new:
            self._file.prefetch([Extent("", info.header_offset, _HEADER.size) for info in new.values()])
        for key, info in new.items():
            signature, *lengths = _HEADER.unpack(self._file.read("", info.header_offset, _HEADER.size).tobytes())
            start = info.header_offset + _HEADER.size + sum(lengths)
            if signature != b"PK\3\4" or start + info.file_size > self._size:
                raise self.damaged(key, "has a damaged header in the zip")
            self._starts[key] = start
        return [Extent("", self._starts[key] + start, size) for key, start, size in extents]

    def document(self, key: str, limit: int) -> bytes | None:
        info = self._members.get(key)
        if info is None:
            return None
        if info.file_size > limit:
            raise self.damaged(key, f"has {info.file_size:,} bytes, past the limit of {limit:,}")
        if info.compress_type != zipfile.ZIP_DEFLATED or info.flag_bits & 1:
            data = self.read(key, 0, info.file_size).tobytes()
            if not documents.is_sealed(data):
                self._file.discard("")
            return data
        with self._archive() as archive, archive.open(info) as member:  # enough to tell whose store this is
            return member.read(info.file_size)

    def read_into(self, key: str, start: int, out: Bytes) -> None:
        self._file.read_into("", self._placed([Extent(key, start, len(out))])[0].start, out)

    def views(self, extents: Sequence[Extent]) -> list[Bytes]:
        return self._file.views(self._placed(extents))

    def prefetch(self, extents: Sequence[Extent]) -> None:
        self._file.prefetch(self._placed(extents))

    def require(self, key: str, size: int) -> None:
        self._member(key, size)

    def paging(self, root: Root, array: str) -> tuple[int | None, int]:
        return self._file.paging(root, array)

    def to_release(self, views: Iterable[Bytes]) -> Collection[int]:
        return self._file.to_release(views)
