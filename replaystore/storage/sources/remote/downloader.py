"""Filling the cache with the bytes of one edition: few large requests, side by side, and none twice."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from replaystore.errors import NotFoundError, StaleSnapshotError, StorageError
from replaystore.storage.format.layout import power_of_two_within
from replaystore.storage.sources.base import DamagedFileError, Extent, damaged_file
from replaystore.storage.sources.remote import version
from replaystore.storage.sources.remote.backend import Backend
from replaystore.storage.sources.remote.cache import BLOCK, MOST_SEGMENT_BYTES, Cache, Segment, digest, filling
from replaystore.storage.sources.remote.retry import retrying, side_by_side
from replaystore.storage.sources.remote.version import RemoteVersion
from replaystore.storage.system import disk
from replaystore.storage.system.threads import pause

SEGMENT_BYTES = 32 << 20
REQUEST_BYTES = 8 << 20
_WAVE_SEGMENTS = 64  # each is an open file
_WAVE_BYTES = 256 << 20
_TURN_SECONDS = 120
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)  # no file of a store starts like this

# How much to fetch beyond what is asked: nothing, what follows if reads run in sequence, or what lies around it.
Ahead = Literal["nothing", "sequence", "around"]


class Piece(NamedTuple):
    """The part of extent `number` in one segment: `skip` bytes into the extent, and `start` into the segment."""

    number: int
    skip: int
    start: int
    size: int


@dataclass
class _Need:
    key: str
    base: int
    pieces: list[Piece] = field(default_factory=list)


class _Request(NamedTuple):
    need: _Need
    segment: Segment
    start: int
    stop: int


class _SuspectReplyError(Exception):
    """A file came as a web page, or with a size that is too small or differs from the one seen before."""

    def __init__(self, key: str, error: StorageError) -> None:
        self.key = key
        self.error = error  # what to raise if the server gives the same answer again


class Downloader:
    """`namespace` is "" to share the cache with other readers, or else starts the names of this reader's segments."""

    def __init__(self, origin: Backend, anchor: str, edition: RemoteVersion, cache: Cache, namespace: str) -> None:
        self._origin, self._anchor, self._edition, self._cache = origin, anchor, edition, cache
        self._namespace = namespace
        self._damaged = partial(damaged_file, origin.location)
        self.segment_bytes = SEGMENT_BYTES if edition.ranged else MOST_SEGMENT_BYTES
        self._sizes: dict[str, int] = {}
        self._discarded: set[str] = set()

    def size(self, key: str) -> int:
        while (size := self._sizes.get(key)) is None:
            self.visit([Extent(key, 0, 1)], lambda segment, piece: None, "nothing")
        return size

    def discard(self, key: str, whole_array: bool = False) -> None:
        """Forget what was fetched of a file, or of all files of its array, so that the server is asked again."""
        prefix = self._array_prefix(key) if whole_array else self._file_prefix(key)
        if self._namespace and prefix in self._discarded:
            return  # a check of a damaged store would fetch the same files again for every damaged episode
        self._discarded.add(prefix)
        with self._cache.explained():
            self._cache.discard(prefix)
        self._sizes = {
            name: n for name, n in self._sizes.copy().items() if not self._file_prefix(name).startswith(prefix)
        }

    def _array_prefix(self, key: str) -> str:
        return self._namespace + digest(self._edition, key.partition("/")[0])[:16]

    def _file_prefix(self, key: str) -> str:
        return self._array_prefix(key) + digest(key)[:8]

    def visit(self, extents: Sequence[Extent], use: Callable[[Segment, Piece], None], ahead: Ahead) -> None:
        """Call `use` for each piece of the extents, once its bytes are in its segment. It may be called twice.

        A file of the wrong size may have been an error page or a part of an upload, so it is fetched once more.
        """
        retried = set()
        while True:
            try:
                return self._visit(extents, use, ahead)
            except _SuspectReplyError as wrong:
                self.discard(wrong.key)
                if wrong.key in retried:
                    raise wrong.error from None
                retried.add(wrong.key)

    def _visit(self, extents: Sequence[Extent], use: Callable[[Segment, Piece], None], ahead: Ahead) -> None:
        with self._cache.explained():
            waves: list[list[_Need]] = [[]]
            room = wave_bytes = min(_WAVE_BYTES, self._cache.limit // 4)
            for need in self._needs(extents):
                segment = self.segment(need.key, need.base)
                if not (runs := self._lacking(need, segment, ahead)):
                    self._use(need, segment, use)
                    continue
                if len(waves[-1]) == _WAVE_SEGMENTS or room <= 0:
                    waves, room = [*waves, []], wave_bytes
                waves[-1].append(need)
                room -= sum(stop - start for start, stop in runs)
            for wave in filter(None, waves):
                self._fill(wave, use, ahead)

    def _segment_name(self, key: str, base: int) -> str:
        return self._file_prefix(key) + digest(self._edition, self.segment_bytes, key, base)

    def segment(self, key: str, base: int) -> Segment:
        name = self._segment_name(key, base)
        segment = self._cache.segment(name)
        if (size := segment.remote_size) and segment.is_shorter(self.length(size, base)):  # by some other program
            disk.remove(segment.path)
            return self._cache.segment(name)
        return segment

    def length(self, remote_size: int, base: int) -> int:
        """Of the segment that starts at byte `base` of a file."""
        return min(self.segment_bytes, remote_size - base)

    def _needs(self, extents: Sequence[Extent]) -> Iterator[_Need]:
        """In the same order for everyone, so that two who wait for each other's segments cannot both be waiting."""
        needs: dict[tuple[str, int], _Need] = {}
        for number, (key, start, size) in enumerate(extents):
            for base in range(start - start % self.segment_bytes, start + size, self.segment_bytes) if size else ():
                low, high = max(start, base), min(start + size, base + self.segment_bytes)
                needs.setdefault((key, base), _Need(key, base)).pieces.append(
                    Piece(number, low - start, low - base, high - low)
                )
        return (needs[name] for name in sorted(needs))

    def _use(self, need: _Need, segment: Segment, use: Callable[[Segment, Piece], None]) -> None:
        self._check_size(need, segment)
        for piece in need.pieces:
            use(segment, piece)

    def _check_size(self, need: _Need, segment: Segment) -> int:
        """The segment's length, or 0 if that is not known yet."""
        size = segment.remote_size or self._sizes.get(need.key)
        if not size:
            return 0
        self._sizes[need.key] = size
        if size < (least := need.base + max(piece.start + piece.size for piece in need.pieces)):
            fault = f"is cut short: it has {size:,} bytes, and needs {least:,}"
            raise _SuspectReplyError(need.key, self._damaged(need.key, fault))
        return self.length(size, need.base)

    def _lacking(self, need: _Need, segment: Segment, ahead: Ahead) -> list[tuple[int, int]]:
        """The runs of a segment's bytes to fetch. The more of it was of use already, the further they reach."""
        end = self._check_size(need, segment) or max(piece.start + piece.size for piece in need.pieces)
        present = segment.present(-(-end // BLOCK))
        wanted = np.zeros_like(present)
        for piece in need.pieces:
            wanted[piece.start // BLOCK : -(-(piece.start + piece.size) // BLOCK)] = True
        missing = np.flatnonzero(wanted & ~present)
        if not len(missing):
            return []
        if not self._edition.ranged:
            return [(0, self.segment_bytes)]
        reach = min(power_of_two_within(2 * int(present.sum())), max(self._cache.limit // 32 // BLOCK, 1))
        if ahead == "around":
            wanted |= np.isin(np.arange(len(wanted)) // reach, missing // reach)
        if ahead != "nothing" and missing[0] and present[missing[0] - 1] and len(need.pieces) == 1:
            wanted[missing[-1] : missing[-1] + 2 * reach] = True
        edges = (np.flatnonzero(np.diff(wanted & ~present, prepend=False, append=False)) * BLOCK).tolist()
        return [
            (at, min(at + REQUEST_BYTES, stop))
            for start, stop in zip(edges[::2], edges[1::2], strict=True)
            for at in range(start, stop, REQUEST_BYTES)
        ]

    def _fill(self, wave: list[_Need], use: Callable[[Segment, Piece], None], ahead: Ahead) -> None:
        segments = [self.segment(need.key, need.base) for need in wave]
        with filling(segments, time.monotonic() + _TURN_SECONDS):
            requests = []
            for need, segment in zip(wave, segments, strict=True):
                requests += [_Request(need, segment, *run) for run in self._lacking(need, segment, ahead)]
            before = sum(segment.disk_bytes for segment in segments)
            try:
                self._fetch(requests)
            finally:  # this may evict these very segments, which stay whole for as long as they are open
                self._cache.grew(max(sum(segment.disk_bytes for segment in segments) - before, 0))
        for need, segment in zip(wave, segments, strict=True):
            self._use(need, segment, use)

    def _fetch(self, requests: list[_Request]) -> None:
        """Bytes count as present only once the server has shown, after sending them, that the edition still stands."""
        if not requests:
            return
        try:
            sizes = side_by_side(self._download, requests)
        except (DamagedFileError, _SuspectReplyError):
            self._confirm()
            raise
        self._confirm()
        arrived: dict[tuple[Segment, int, int], list[tuple[int, int]]] = defaultdict(list)
        for (need, segment, start, stop), size in zip(requests, sizes, strict=True):
            if size != self._sizes.setdefault(need.key, size):
                raise _SuspectReplyError(need.key, self._changed())
            arrived[segment, size, self.length(size, need.base)].append((start, min(stop, size - need.base)))
        side_by_side(lambda item: Segment.publish(*item, arrived[item]), list(arrived))
        if self._namespace:
            for request in requests:
                self._discard_shared_if_different(request)

    def _discard_shared_if_different(self, request: _Request) -> None:
        """Drop a file from the shared cache if the server now sends other bytes, as it does once an upload is done."""
        need, segment, start, stop = request
        shared = self._cache.existing_segment(self._segment_name(need.key, need.base).removeprefix(self._namespace))
        if shared is not None and shared.contradicts(segment, start, stop):
            self._cache.discard(self._file_prefix(need.key).removeprefix(self._namespace))

    def _download(self, request: _Request) -> int:
        """Write a run into its segment, and return the size of the remote file. A retry goes on where it broke off."""
        (need, segment, at, stop), key = request, request.need.key

        def attempt() -> int:
            nonlocal at, stop
            if not self._edition.ranged:
                at, stop = 0, min(self._cache.limit, self.segment_bytes)
            with self._origin.get(key, need.base + at, need.base + stop) as reply:
                if not reply.ranged and not self._edition.ranged and (reply.size or 0) > stop:
                    raise self._too_large(key)
                place = at if reply.ranged else -need.base
                for chunk in reply.chunks:
                    pause(0)
                    if not reply.ranged and place == -need.base and _WEB_PAGE.match(chunk):
                        fault = "came as a web page, so the server lacks the file or is failing for now"
                        raise _SuspectReplyError(key, self._damaged(key, fault))
                    if part := memoryview(chunk)[max(at - place, 0) : max(stop - place, 0)]:
                        segment.write(at, part)
                        at += len(part)
                    place += len(chunk)
                    if place > stop and (reply.size is not None or not self._edition.ranged):
                        break
                    if need.base + place > MOST_SEGMENT_BYTES and reply.size is None:
                        raise self._too_large(key)
                size = need.base + place if reply.size is None else reply.size  # only its end tells a stream's size
                if size > stop and not self._edition.ranged:
                    raise self._too_large(key)
                if at < min(stop, size - need.base):
                    raise self._origin.silence(key)
                return size

        try:
            size = retrying(attempt)
        except NotFoundError:
            raise self._damaged(key, "is missing") from None
        except EOFError:
            size = 0
        if size <= need.base + request.start:
            raise _SuspectReplyError(key, self._damaged(key, "is cut short"))
        return size

    def _confirm(self) -> None:
        try:
            same = retrying(lambda: version.current(self._origin, self._anchor)).matches(self._edition)
        except NotFoundError:
            same = False
        if not same:
            raise self._changed()

    def _changed(self) -> StaleSnapshotError:
        return StaleSnapshotError(
            f"The store at {self._origin.location} was changed or removed after it was opened. Open it again."
        )

    def _too_large(self, key: str) -> StorageError:
        return StorageError(
            f"{self._origin.name(key)} comes from a server that ignores ranges, and is too large to cache whole. "
            "Raise REPLAYSTORE_CACHE_SIZE, download the store, or use a server that supports ranges."
        )
