"""A store at a URL, as a source of bytes. What has been fetched is mapped from the cache, as a local store is."""

import json
import os
import weakref
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from replaystore._arrays import Bytes
from replaystore._caller import warn
from replaystore.errors import AccessDeniedError, NotFoundError, StorageError
from replaystore.storage.format import documents
from replaystore.storage.format.damage import DamagedFileError, damaged_file
from replaystore.storage.format.root import Root
from replaystore.storage.format.root_parsing import foreign_store
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.sources.remote.backend import OfflineError, TransientError
from replaystore.storage.sources.remote.cache import DATA_OFFSET, Cache, Segment, digest
from replaystore.storage.sources.remote.downloader import Downloader, Piece
from replaystore.storage.sources.remote.retry import ATTEMPTS, with_retries
from replaystore.storage.sources.remote.urls import backend_at
from replaystore.storage.sources.remote.version import RemoteVersion, WebPageError, fetch_version
from replaystore.storage.system.memory import map_file, map_over, reserve

_MAX_MAPS = 16384
_POOLS_BYTES = 640 << 20  # what `shuffle="blocks"` has in use: two pools of blocks, plus the rows around them
_ZIP_MEMBER = b"PK\x03\x04"  # starts the header of each file in a zip
_SegmentId = tuple[str, int]  # a segment's path and inode: after an eviction, the path may be another file's


class RemoteSource(ByteSource):
    """A store's files on a server.

    Args:
        anchor: the key of the file whose start identifies the version: the root, or "" if the URL is a zip.
        namespace: from `new_namespace`, for a reader that must not use anything that was cached before.
    """

    remote = True

    def __init__(
        self, url: str, anchor: str, version: RemoteVersion | None = None, offline: bool = False, namespace: str = ""
    ) -> None:
        self._url = url
        self._anchor = anchor
        self._offline = offline
        self._namespace = namespace
        self._must_save_version = False
        self._backend = backend_at(url)
        self._cache = Cache()
        self.location = self._backend.location
        with self._cache.translate_errors():
            self._version = version or self._choose_version()
        self._downloader = Downloader(self._backend, anchor, self._version, self._cache, namespace)
        self._fits_cache: bool | None = None  # whether the cache can hold the whole store
        self._maps: weakref.WeakValueDictionary[tuple[_SegmentId, ...], Bytes] = weakref.WeakValueDictionary()
        self._viewed_bytes = 0  # the total so far, which serves as a clock
        self._evicted_at: dict[tuple[_SegmentId, ...], int] = {}  # that clock when a map was first found evicted
        self._eviction_id: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteSource, (self._url, self._anchor, self._version, self._offline, self._namespace)

    def _choose_version(self) -> RemoteVersion:
        """The version on the server or, if the server does not answer, the last version that was seen there."""
        note = {} if self._namespace else documents.parse_object(self._cache.read_note(digest(self._backend.identity)))
        cached = RemoteVersion(**note) if note and note.keys() == set(RemoteVersion._fields) else None
        fetch = partial(fetch_version, self._backend, self._anchor)
        attempts = 2 if cached else ATTEMPTS
        try:
            found = with_retries(fetch, attempts, unanswered_attempts=3)
            if not found.ranged:  # a CDN ignores ranges until it holds the file
                found = with_retries(fetch, attempts, unanswered_attempts=3)
        except (TransientError, OfflineError) as error:
            if cached is None:
                raise
            self._offline = True
            warn(f"Using the cached version of {self.location}, which may be out of date: {error}")
            return cached
        except NotFoundError as error:
            raise self._not_found_error(error) from None
        self._must_save_version = found != cached and not self._namespace
        return found

    def _save_version(self) -> None:
        """Remember this version for offline use. Call this only once the anchor is known not to be an error page."""
        if self._must_save_version:
            with self._cache.translate_errors():
                self._cache.write_note(digest(self._backend.identity), json.dumps(self._version._asdict()).encode())
            self._must_save_version = False

    def _not_found_error(self, error: NotFoundError) -> Exception:
        if not self._anchor or isinstance(error, WebPageError):
            return error
        with suppress(StorageError, NotFoundError):
            fetch_version(self._backend, ".zgroup")
            return foreign_store(self.location)
        return NotFoundError(
            f"There is no store at {self.location}: {error} If an upload was interrupted, run it again to finish it."
        )

    def size(self, key: str) -> int:
        return self._downloader.size(key)

    def damaged(self, key: str, fault: str) -> DamagedFileError:
        """The server may have sent wrong bytes only this once, so they must not stay in the cache.

        A checksum covers an episode, which may lie in several files. So the whole array is discarded.
        """
        self._downloader.discard(key, whole_array=True)
        return super().damaged(key, fault)

    def discard(self, key: str) -> None:
        """Remove a file from the cache."""
        self._downloader.discard(key)

    def document(self, key: str, limit: int) -> bytes | None:
        """A document without a valid checksum may be an error page, so it is fetched again, and is not cached."""
        for _ in range(2):
            data = self._read_document(key, limit)
            if data is None:
                break
            if documents.is_sealed(data):
                self._save_version()
                break
            self.discard(key)
        return data

    def _read_document(self, key: str, limit: int) -> bytes | None:
        optional = key != self._anchor
        with self._cache.translate_errors():
            if optional and self._offline and not self._downloader.segment(key, 0).remote_size:
                return None
        try:
            size = self.size(key)
        except (DamagedFileError, AccessDeniedError):  # without the right to list, a missing key gives 403
            if optional:
                return None
            raise
        if size > limit:
            raise self.damaged(key, f"has {size:,} bytes, past the limit of {limit:,}")
        return self.read(key, 0, size).tobytes()

    def require(self, key: str, size: int) -> None:
        if self.size(key) < size:
            self.discard(key)  # the file may have been half uploaded when its size was cached
        found = self.size(key)
        if found < size:
            raise damaged_file(self.location, key, f"is cut short: it has {found:,} bytes, and needs {size:,}")

    def prefetch(self, extents: Sequence[Extent]) -> None:
        self._downloader.prefetch(extents)

    def read_into(self, key: str, start: int, out: Bytes) -> None:
        def copy(segment: Segment, piece: Piece) -> None:
            segment.read_into(piece.offset_in_segment, out[piece.offset_in_extent :][: piece.size])

        self._downloader.visit([Extent(key, start, len(out))], copy, "sequence")
        if not self._anchor and out[:4].tobytes() == _ZIP_MEMBER:
            self._save_version()

    def views(self, extents: Sequence[Extent]) -> list[Bytes]:
        """An extent that crosses from one segment into the next is mapped from both, end to end."""
        views: dict[int, Bytes] = {}
        joined: dict[int, list[_SegmentId]] = {}

        def view(segment: Segment, piece: Piece) -> None:
            index, skip, offset, size = piece
            extent = extents[index]
            segment_id = (segment.path, os.fstat(segment.descriptor).st_ino)
            if size == extent.size:
                mapping = self._maps.get((segment_id,))
                if mapping is None:
                    length = self._downloader.segment_length(segment.remote_size, extent.start - offset)
                    mapping = self._maps.setdefault((segment_id,), map_file(segment.descriptor, DATA_OFFSET, length))
                views[index] = mapping[offset : offset + size]
                return
            if index not in views:
                views[index] = reserve(extent.start, extent.size)
            map_over(views[index][skip : skip + size], segment.descriptor, DATA_OFFSET + offset)
            joined.setdefault(index, []).append(segment_id)

        self._downloader.visit(extents, view, "around" if self._fits_cache else "nothing")
        self._viewed_bytes += sum(extent.size for extent in extents)
        for index, segment_ids in joined.items():
            self._maps[tuple(segment_ids)] = cast(Bytes, views[index].base)
        return [views[index] for index in range(len(extents))]

    def to_release(self, views: Iterable[Bytes]) -> Collection[int]:
        """Choose the views whose segments were evicted, so that their disk space is freed.

        A view is kept until two more pools of blocks have been viewed, since a sampler may still be using it.
        """
        if len(self._maps) > _MAX_MAPS:
            return range(len(list(views)) // 2)
        with self._cache.translate_errors():
            usage = self._cache.usage()
        eviction_id = None if usage is None else usage.eviction_id
        evicted_at = self._evicted_at
        if eviction_id != self._eviction_id:
            mapped = [reference.key for reference in self._maps.valuerefs()]
            evicted_at = {ids: evicted_at.get(ids, self._viewed_bytes) for ids in mapped if not all(map(_exists, ids))}
            self._eviction_id, self._evicted_at = eviction_id, evicted_at
        cutoff = self._viewed_bytes - min(_POOLS_BYTES, self._cache.limit)
        mappings = [self._maps.get(ids) for ids, clock in evicted_at.items() if clock <= cutoff]
        expired = {id(mapping) for mapping in mappings if mapping is not None}
        return [position for position, view in enumerate(views) if id(view.base) in expired] if expired else ()

    def paging(self, root: Root, array: str) -> tuple[int | None, int]:
        """Large pages that stay mapped if the store fits the cache; otherwise small pages, to fetch little extra."""
        if self._fits_cache is None:
            self._fits_cache = self._stored_bytes(root) <= 0.9 * self._cache.limit
        size = _array_bytes(root, array)
        if self._fits_cache:
            return max(256 << 10, size >> 14), 1 << 62
        return max(64 << 10, size >> 26), 1 << 15

    def _stored_bytes(self, root: Root) -> float:
        """An estimate. The server is asked how well a field compresses only if that decides whether the store fits."""
        if not self._anchor:
            return self.size("")
        sizes: dict[str, float] = {array: _array_bytes(root, array) for array in root.layouts}
        for array, layout in root.layouts.items():
            if not layout.is_raw and sizes[array] and sum(sizes.values()) > 0.9 * self._cache.limit:
                shard = root.extent(array)[0] // layout.shard_rows
                raw_bytes = layout.chunks_in(shard, root.extent(array)[1]) * layout.chunk_bytes
                with suppress(DamagedFileError):  # reading the field will report it
                    sizes[array] *= self.size(layout.key(shard)) / raw_bytes
        return sum(sizes.values())


def _array_bytes(root: Root, array: str) -> int:
    first, end = root.extent(array)
    return (end - first) * root.layouts[array].row_bytes


def _exists(segment_id: _SegmentId) -> bool:
    path, inode = segment_id
    with suppress(FileNotFoundError):
        return os.stat(path).st_ino == inode
    return False
