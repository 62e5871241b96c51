"""Downloading byte ranges of one version of a store into the cache, in few large requests and each byte only once."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from replaystore.errors import NotFoundError, StaleSnapshotError, StorageError
from replaystore.storage.format.damage import DamagedFileError, damaged_file
from replaystore.storage.format.layout import power_of_two_within
from replaystore.storage.sources.base import Extent
from replaystore.storage.sources.remote.backend import Backend
from replaystore.storage.sources.remote.cache import BLOCK, MAX_SEGMENT_BYTES, Cache, Segment, digest
from replaystore.storage.sources.remote.retry import map_concurrently, with_retries
from replaystore.storage.sources.remote.version import RemoteVersion, fetch_version
from replaystore.storage.system import disk, locks
from replaystore.storage.system.threads import raise_if_abandoned

SEGMENT_BYTES = 32 << 20
REQUEST_BYTES = 8 << 20
_ROUND_SEGMENTS = 64  # how many segments one round of requests may fill; each is an open file
_ROUND_BYTES = 256 << 20
_LOCK_SECONDS = 120  # a segment's lock only saves a duplicate download, so nobody waits for it for ever
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)  # no file of a store starts like this

# What to fetch beyond the wanted bytes: nothing, what follows if reads are sequential, or also what lies around them.
ReadAhead = Literal["nothing", "sequence", "around"]


class Piece(NamedTuple):
    """The part of one extent that lies in one segment."""

    extent_index: int
    offset_in_extent: int
    offset_in_segment: int
    size: int


Visitor = Callable[[Segment, Piece], None]


class _SegmentRead(NamedTuple):
    """The pieces wanted from the segment that starts at byte `base` of the file `key`."""

    key: str
    base: int
    pieces: list[Piece]

    @property
    def end(self) -> int:
        return max(piece.offset_in_segment + piece.size for piece in self.pieces)


class _Request(NamedTuple):
    read: _SegmentRead
    segment: Segment
    start: int  # in the segment
    stop: int


class _SuspectReplyError(Exception):
    """A file came as a web page, or with a size that is too small or differs from the one seen before."""

    def __init__(self, key: str, error: StorageError) -> None:
        self.key = key
        self.error = error  # what to raise if the server gives the same answer again


class Downloader:
    """Fills the cache for a `RemoteSource`, which explains `anchor` and `namespace`."""

    def __init__(self, backend: Backend, anchor: str, version: RemoteVersion, cache: Cache, namespace: str) -> None:
        self._backend = backend
        self._anchor = anchor
        self._version = version
        self._cache = cache
        self._namespace = namespace
        self._damaged = partial(damaged_file, backend.location)
        self._segment_bytes = SEGMENT_BYTES if version.ranged else MAX_SEGMENT_BYTES
        self._sizes: dict[str, int] = {}  # of remote files, by key
        self._discarded: set[str] = set()

    def size(self, key: str) -> int:
        while (size := self._sizes.get(key)) is None:
            self.prefetch([Extent(key, 0, 1)])
        return size

    def prefetch(self, extents: Sequence[Extent]) -> None:
        self.visit(extents, lambda segment, piece: None, "nothing")

    def discard(self, key: str, whole_array: bool = False) -> None:
        """Drop a file, or all files of its array, from the cache, so that the server is asked again."""
        prefix = self._array_prefix(key) if whole_array else self._file_prefix(key)
        if self._namespace and prefix in self._discarded:
            return  # a check of a damaged store would fetch the same files again for every damaged episode
        self._discarded.add(prefix)
        self._cache.discard(self._namespace + prefix)
        sizes = self._sizes.copy()
        self._sizes = {name: size for name, size in sizes.items() if not self._file_prefix(name).startswith(prefix)}

    def _array_prefix(self, key: str) -> str:
        return digest(self._version, key.partition("/")[0])[:16]

    def _file_prefix(self, key: str) -> str:
        return self._array_prefix(key) + digest(key)[:8]

    def _shared_name(self, key: str, base: int) -> str:
        return self._file_prefix(key) + digest(self._version, self._segment_bytes, key, base)

    def segment(self, key: str, base: int) -> Segment:
        """Open or create the segment that starts at byte `base` of a file."""
        name = self._namespace + self._shared_name(key, base)
        segment = self._cache.segment(name)
        size = segment.remote_size
        if size and segment.is_truncated(self.segment_length(size, base)):  # by some other program
            disk.remove(segment.path)
            return self._cache.segment(name)
        return segment

    def segment_length(self, remote_size: int, base: int) -> int:
        return min(self._segment_bytes, remote_size - base)

    def visit(self, extents: Sequence[Extent], visitor: Visitor, ahead: ReadAhead) -> None:
        """Call `visitor` for each piece of the extents, once the piece is in the cache. It may see a piece twice.

        A file of the wrong size may have been an error page or a partial upload, so it is fetched once more.
        """
        retried = set()
        while True:
            try:
                with self._cache.translate_errors():
                    return self._visit(extents, visitor, ahead)
            except _SuspectReplyError as suspect:
                self.discard(suspect.key)
                if suspect.key in retried:
                    raise suspect.error from None
                retried.add(suspect.key)

    def _visit(self, extents: Sequence[Extent], visitor: Visitor, ahead: ReadAhead) -> None:
        rounds: list[list[_SegmentRead]] = []
        room = 0
        for read in self._split_by_segment(extents):
            segment = self.segment(read.key, read.base)
            runs = self._missing_runs(read, segment, ahead)
            if not runs:
                self._visit_segment(read, segment, visitor)
                continue
            if room <= 0 or len(rounds[-1]) == _ROUND_SEGMENTS:
                rounds.append([])
                room = min(_ROUND_BYTES, self._cache.limit // 4)
            rounds[-1].append(read)
            room -= sum(stop - start for start, stop in runs)
        for reads in rounds:
            self._fill_and_visit(reads, visitor, ahead)

    def _split_by_segment(self, extents: Sequence[Extent]) -> list[_SegmentRead]:
        """The result is sorted, so that all readers lock segments in the same order and cannot deadlock."""
        pieces: dict[tuple[str, int], list[Piece]] = defaultdict(list)
        for index, (key, start, size) in enumerate(extents):
            if size == 0:
                continue
            for base in range(start - start % self._segment_bytes, start + size, self._segment_bytes):
                low, high = max(start, base), min(start + size, base + self._segment_bytes)
                pieces[key, base].append(Piece(index, low - start, low - base, high - low))
        return [_SegmentRead(key, base, pieces[key, base]) for key, base in sorted(pieces)]

    def _visit_segment(self, read: _SegmentRead, segment: Segment, visitor: Visitor) -> None:
        self._check_size(read, segment)
        for piece in read.pieces:
            visitor(segment, piece)

    def _check_size(self, read: _SegmentRead, segment: Segment) -> int:
        """Check that the remote file holds the pieces. Return the segment's length, or 0 if it is not known yet."""
        size = segment.remote_size or self._sizes.get(read.key)
        if not size:
            return 0
        self._sizes[read.key] = size
        if size < read.base + read.end:
            fault = f"is cut short: it has {size:,} bytes, and needs {read.base + read.end:,}"
            raise _SuspectReplyError(read.key, self._damaged(read.key, fault))
        return self.segment_length(size, read.base)

    def _missing_runs(self, read: _SegmentRead, segment: Segment, ahead: ReadAhead) -> list[tuple[int, int]]:
        """The byte ranges of a segment to request. The read-ahead grows with how much of the segment is cached."""
        end = self._check_size(read, segment) or read.end
        present = segment.present(-(-end // BLOCK))
        wanted = np.zeros_like(present)
        for _, _, start, size in read.pieces:
            wanted[start // BLOCK : -(-(start + size) // BLOCK)] = True
        missing = np.flatnonzero(wanted & ~present)
        if not len(missing):
            return []
        if not self._version.ranged:
            return [(0, self._segment_bytes)]
        window = min(power_of_two_within(2 * int(present.sum())), max(self._cache.limit // 32 // BLOCK, 1))  # blocks
        if ahead == "around":
            wanted |= np.isin(np.arange(len(wanted)) // window, missing // window)
        is_sequential = len(read.pieces) == 1 and missing[0] > 0 and present[missing[0] - 1]
        if ahead != "nothing" and is_sequential:
            wanted[missing[-1] : missing[-1] + 2 * window] = True
        edges = (np.flatnonzero(np.diff(wanted & ~present, prepend=False, append=False)) * BLOCK).tolist()
        return [
            (at, min(at + REQUEST_BYTES, stop))
            for start, stop in zip(edges[::2], edges[1::2], strict=True)
            for at in range(start, stop, REQUEST_BYTES)
        ]

    def _fill_and_visit(self, reads: list[_SegmentRead], visitor: Visitor, ahead: ReadAhead) -> None:
        segments = [self.segment(read.key, read.base) for read in reads]
        with locks.locked_best_effort([segment.descriptor for segment in segments], _LOCK_SECONDS):
            requests = []
            for read, segment in zip(reads, segments, strict=True):  # another reader may have fetched some by now
                requests += [_Request(read, segment, *run) for run in self._missing_runs(read, segment, ahead)]
            before = sum(segment.disk_bytes for segment in segments)
            try:
                self._fetch(requests)
            finally:  # this may evict these very segments, which stay readable for as long as they are open
                self._cache.add_usage(max(sum(segment.disk_bytes for segment in segments) - before, 0))
        for read, segment in zip(reads, segments, strict=True):
            self._visit_segment(read, segment, visitor)

    def _fetch(self, requests: list[_Request]) -> None:
        """Make the requests. Their bytes are marked present only if the server still has the same version after."""
        if not requests:
            return
        try:
            sizes = map_concurrently(self._download, requests)
        except (DamagedFileError, _SuspectReplyError):
            self._check_version()
            raise
        self._check_version()
        arrived: dict[tuple[Segment, int, int], list[tuple[int, int]]] = defaultdict(list)
        for (read, segment, start, stop), size in zip(requests, sizes, strict=True):
            if size != self._sizes.setdefault(read.key, size):
                raise _SuspectReplyError(read.key, self._changed_error())
            arrived[segment, size, self.segment_length(size, read.base)].append((start, min(stop, size - read.base)))
        map_concurrently(lambda item: Segment.mark_present(*item, arrived[item]), list(arrived))
        if self._namespace:
            for read, segment, start, stop in requests:  # the shared cache may hold bytes of a half-finished upload
                shared = self._cache.existing_segment(self._shared_name(read.key, read.base))
                if shared is not None and shared.contradicts(segment, start, stop):
                    self._cache.discard(self._file_prefix(read.key))

    def _download(self, request: _Request) -> int:
        """Write a range into its segment, and return the remote file's size. A retry resumes after the last byte."""
        (key, base, _), segment, written_to, stop = request
        has_ranges = self._version.ranged  # a server that has them may still answer one request with the whole file

        def attempt() -> int:
            nonlocal written_to, stop
            if not has_ranges:
                written_to, stop = 0, min(self._cache.limit, self._segment_bytes)
            with self._backend.get(key, base + written_to, base + stop) as reply:
                if not reply.ranged and not has_ranges and (reply.size or 0) > stop:
                    raise self._too_large_error(key)
                position = written_to if reply.ranged else -base  # of the next chunk, relative to the segment
                for chunk in reply.chunks:
                    raise_if_abandoned()
                    if not reply.ranged and position == -base and _WEB_PAGE.match(chunk):
                        fault = "came as a web page, so the server lacks the file or is failing for now"
                        raise _SuspectReplyError(key, self._damaged(key, fault))
                    if part := memoryview(chunk)[max(written_to - position, 0) : max(stop - position, 0)]:
                        segment.write(written_to, part)
                        written_to += len(part)
                    position += len(chunk)
                    if position > stop and (reply.size is not None or not has_ranges):
                        break
                    if base + position > MAX_SEGMENT_BYTES and reply.size is None:
                        raise self._too_large_error(key)
                size = base + position if reply.size is None else reply.size  # a stream's size is known only at its end
                if size > stop and not has_ranges:
                    raise self._too_large_error(key)
                if written_to < min(stop, size - base):
                    raise self._backend.connection_error(key)
                return size

        try:
            size = with_retries(attempt)
        except NotFoundError:
            raise self._damaged(key, "is missing") from None
        except EOFError:
            size = 0
        if size <= base + request.start:
            raise _SuspectReplyError(key, self._damaged(key, "is cut short"))
        return size

    def _check_version(self) -> None:
        with suppress(NotFoundError):
            if with_retries(lambda: fetch_version(self._backend, self._anchor)).matches(self._version):
                return
        raise self._changed_error()

    def _changed_error(self) -> StaleSnapshotError:
        return StaleSnapshotError(
            f"The store at {self._backend.location} was changed or removed after it was opened. Open it again."
        )

    def _too_large_error(self, key: str) -> StorageError:
        return StorageError(
            f"{self._backend.describe(key)} comes from a server that ignores ranges, and is too large to cache whole. "
            "Raise REPLAYSTORE_CACHE_SIZE, download the store, or use a server that supports ranges."
        )
