"""A store at a URL, as a source of bytes. What has been fetched is mapped from the cache, as a local store is."""

import json
import os
import uuid
import warnings
import weakref
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from replaystore._arrays import Bytes
from replaystore.errors import AccessDeniedError, NotFoundError, StorageError
from replaystore.storage.format import documents
from replaystore.storage.format import root as roots
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource, DamagedFileError, Extent, damaged_file
from replaystore.storage.sources.remote import version
from replaystore.storage.sources.remote.backend import OfflineError, TransientError
from replaystore.storage.sources.remote.cache import DATA, TEMPORARY, Cache, Segment, digest
from replaystore.storage.sources.remote.downloader import Downloader, Piece
from replaystore.storage.sources.remote.retry import ATTEMPTS, retrying
from replaystore.storage.sources.remote.urls import origin_at
from replaystore.storage.sources.remote.version import RemoteVersion, WebPageError
from replaystore.storage.system.memory import map_file, map_over, reserve

_MOST_MAPS = 16384
_POOLS_BYTES = 640 << 20  # two pools of `shuffle="blocks"`, and their edges
_ZIP_MEMBER = b"PK\x03\x04"  # starts the header of each file in a zip
_File = tuple[str, int]  # a segment's path and inode: after an eviction, the path may be another file's


def new_namespace() -> str:
    return TEMPORARY + uuid.uuid4().hex


class RemoteSource(ByteSource):
    """A store's files on a server.

    Args:
        anchor: the key of the file that stands for the whole: the root, or "" where the URL is a zip.
        namespace: from `new_namespace`, for a reader that must not use anything that was cached before.
    """

    remote = True

    def __init__(
        self, url: str, anchor: str, edition: RemoteVersion | None = None, offline: bool = False, namespace: str = ""
    ) -> None:
        self._url, self._anchor, self._offline = url, anchor, offline
        self._namespace = namespace
        self._is_unnoted = False
        self._origin, self._cache = origin_at(url), Cache()
        self.location = self._origin.location
        with self._cache.explained():
            self._edition = edition or self._open()
        self._mirror = Downloader(self._origin, anchor, self._edition, self._cache, namespace)
        self._fits: bool | None = None  # whether the cache can hold the whole store
        self._maps: weakref.WeakValueDictionary[tuple[_File, ...], Bytes] = weakref.WeakValueDictionary()
        self._viewed = 0  # bytes so far, as a clock
        self._evicted: dict[tuple[_File, ...], int] = {}  # when each of those maps was found evicted
        self._epoch: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteSource, (self._url, self._anchor, self._edition, self._offline, self._namespace)

    def _open(self) -> RemoteVersion:
        """The edition on the server or, if that does not answer, the one that was seen there last."""
        cached = None if self._namespace else _noted_edition(self._cache.note(digest(self._origin.identity)))
        try:
            found = self._ask(2 if cached else ATTEMPTS)
        except (TransientError, OfflineError) as error:
            if cached is None:
                raise
            self._offline = True
            warnings.warn(
                f"Using the cached version of {self.location}, which may be out of date: {error}", stacklevel=5
            )
            return cached
        except NotFoundError as error:
            raise self._absent(error) from None
        self._is_unnoted = found != cached and not self._namespace
        return found

    def _note_edition(self) -> None:
        """Keep this version for when the server fails. Call it once the file is known to be no error text."""
        if self._is_unnoted:
            with self._cache.explained():
                self._cache.set_note(digest(self._origin.identity), json.dumps(self._edition._asdict()).encode())
            self._is_unnoted = False

    def _ask(self, attempts: int) -> RemoteVersion:
        ask = partial(version.current, self._origin, self._anchor)
        found = retrying(ask, attempts, 3)
        if not found.ranged:  # a CDN ignores ranges until it holds the file
            found = retrying(ask, attempts, 3)
        return found

    def _absent(self, error: NotFoundError) -> Exception:
        if not self._anchor or isinstance(error, WebPageError):
            return error
        with suppress(StorageError, NotFoundError):
            version.current(self._origin, ".zgroup")
            return roots.foreign_store(self.location)
        return NotFoundError(
            f"There is no store at {self.location}: {error} If an upload was interrupted, run it again to finish it."
        )

    def size(self, key: str) -> int:
        return self._mirror.size(key)

    def damaged(self, key: str, fault: str) -> DamagedFileError:
        """The server may have sent wrong bytes only this once, so they must not stay in the cache.

        A checksum covers an episode, which may lie in several files. So the whole array is discarded.
        """
        self._mirror.discard(key, whole_array=True)
        return super().damaged(key, fault)

    def discard(self, key: str) -> None:
        """Remove a file from the cache."""
        self._mirror.discard(key)

    def discard_namespace(self) -> None:
        """Remove all that a reader with a namespace has fetched."""
        assert self._namespace
        with self._cache.explained():
            self._cache.discard(self._namespace)

    def document(self, key: str, limit: int) -> bytes | None:
        """Our documents carry a checksum. One without it may be an error page: it is fetched again, and not kept."""
        for _ in range(2):
            data = self._document(key, limit)
            if data is None:
                break
            if documents.is_sealed(data):
                self._note_edition()
                break
            self.discard(key)
        return data

    def _document(self, key: str, limit: int) -> bytes | None:
        optional = key != self._anchor
        with self._cache.explained():
            if optional and self._offline and not self._mirror.segment(key, 0).remote_size:
                return None
        try:
            size = self.size(key)
        except (DamagedFileError, AccessDeniedError):  # a bucket that may not be listed denies what it lacks
            if optional:
                return None
            raise
        if size > limit:
            raise self.damaged(key, f"has {size:,} bytes, past the limit of {limit:,}")
        return self.read(key, 0, size).tobytes()

    def require(self, key: str, size: int) -> None:
        if self.size(key) < size:
            self.discard(key)  # the file may have been half uploaded when its size was cached
        if (found := self.size(key)) < size:
            raise damaged_file(self.location, key, f"is cut short: it has {found:,} bytes, and needs {size:,}")

    def prefetch(self, extents: Sequence[Extent]) -> None:
        self._mirror.visit(extents, lambda segment, piece: None, "nothing")

    def read_into(self, key: str, start: int, out: Bytes) -> None:
        def copy(segment: Segment, piece: Piece) -> None:
            segment.read_into(piece.start, out[piece.skip :][: piece.size])

        self._mirror.visit([Extent(key, start, len(out))], copy, "sequence")
        if not self._anchor and out[:4].tobytes() == _ZIP_MEMBER:
            self._note_edition()

    def views(self, extents: Sequence[Extent]) -> list[Bytes]:
        """An extent that crosses from one segment into the next is mapped from both, end to end."""
        views: dict[int, Bytes] = {}
        joined: dict[int, list[_File]] = {}

        def view(segment: Segment, piece: Piece) -> None:
            (_, start, size), file = extents[piece.number], (segment.path, os.fstat(segment.descriptor).st_ino)
            if piece.size == size:
                whole = self._maps.get((file,))
                if whole is None:
                    most = self._mirror.length(segment.remote_size, start - piece.start)
                    whole = self._maps.setdefault((file,), map_file(segment.descriptor, DATA, most))
                views[piece.number] = whole[piece.start : piece.start + size]
                return
            if piece.number not in views:
                views[piece.number] = reserve(start, size)
            map_over(views[piece.number][piece.skip :][: piece.size], segment.descriptor, DATA + piece.start)
            joined.setdefault(piece.number, []).append(file)

        self._mirror.visit(extents, view, "around" if self._fits else "nothing")
        self._viewed += sum(extent.size for extent in extents)
        for number, files in joined.items():
            self._maps[tuple(files)] = cast(Bytes, views[number].base)
        return [views[number] for number in range(len(extents))]

    def to_release(self, views: Iterable[Bytes]) -> Collection[int]:
        """A view keeps an evicted segment on the disk. It may until the pools that were then in use are through."""
        if len(self._maps) > _MOST_MAPS:
            return range(len(list(views)) // 2)
        with self._cache.explained():
            usage = self._cache.usage()
        epoch, known = usage and usage[1], self._evicted
        if epoch != self._epoch:
            names = [reference.key for reference in self._maps.valuerefs()]
            known = {files: known.get(files, self._viewed) for files in names if not all(map(_exists, files))}
            self._epoch, self._evicted = epoch, known
        due = self._viewed - min(_POOLS_BYTES, self._cache.limit)
        spent = {id(whole) for files, at in known.items() if at <= due and (whole := self._maps.get(files)) is not None}
        return [position for position, view in enumerate(views) if id(view.base) in spent] if spent else ()

    def paging(self, root: Root, array: str) -> tuple[int | None, int]:
        """A store that fits the cache ends up wholly in view. Of a larger one, little more than is used is fetched."""
        if self._fits is None:
            self._fits = self._stored_bytes(root) <= 0.9 * self._cache.limit
        size = _array_bytes(root, array)
        if self._fits:
            return max(256 << 10, size >> 14), 1 << 62
        return max(64 << 10, size >> 26), 1 << 15

    def _stored_bytes(self, root: Root) -> float:
        """An estimate. The server is asked how well a field compresses only if that decides whether the store fits."""
        if not self._anchor:
            return self.size("")
        sizes: dict[str, float] = {array: _array_bytes(root, array) for array in root.layouts}
        for array, layout in root.layouts.items():
            if layout.compressed and sizes[array] and sum(sizes.values()) > 0.9 * self._cache.limit:
                shard = root.extent(array)[0] // layout.shard_rows
                plain = layout.chunks_in(shard, root.extent(array)[1]) * layout.chunk_bytes
                with suppress(DamagedFileError):  # that is for whoever reads the field to hear
                    sizes[array] *= self.size(layout.key(shard)) / plain
        return sum(sizes.values())


def _noted_edition(note: bytes) -> RemoteVersion | None:
    fields = documents.parse_object(note) or {}
    return RemoteVersion(**fields) if fields.keys() == set(RemoteVersion._fields) else None


def _array_bytes(root: Root, array: str) -> int:
    first, end = root.extent(array)
    return (end - first) * root.layouts[array].row_bytes


def _exists(file: _File) -> bool:
    with suppress(FileNotFoundError):
        return os.stat(file[0]).st_ino == file[1]
    return False
