"""Cutting clips out of a plain mp4 file by its sample tables, several times as fast as passing packets through PyAV.

It gives the packets that `clips.cut` gives. Whatever is unusual about a file, it leaves to that function.
"""

import itertools
import os
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array, Ints
from replaystore.errors import InvalidValueError
from replaystore.storage.media import packet_table, units
from replaystore.storage.media.clips import Clip
from replaystore.storage.media.packet_table import StreamFormat

_BOX = struct.Struct(">I4s")
_MAX_MOVIE_BYTES = 256 << 20
_MAX_DESCRIPTION_BYTES = 2 * packet_table.MAX_CONFIG_BYTES  # it is copied into every clip
_MAX_CLIP_BYTES = 1 << 31
_CODECS = (b"avc1", b"hvc1", b"hev1", b"av01")
_NORMAL_RATE = 1 << 16
_IDENTITY = struct.pack(">9I", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)  # a transformation matrix
_UNDETERMINED = 0x55C4  # a language
_FILE_TYPE = _BOX.pack(28, b"ftyp") + b"isom\0\0\2\0isomiso2mp41"


class Track(NamedTuple):
    """A file's video track. Packets are in decoding order, and times in units of 1 / `timescale` seconds."""

    description: bytes  # the content of its `stsd` box, which names the codec and holds its extradata
    timescale: int
    duration: int
    offsets: Ints
    sizes: Ints
    pts: Ints
    is_key: NDArray[np.bool_]
    times: Ints  # the pts in display order
    packet_of: Ints  # for each frame, its packet


def read_track(file: BinaryIO) -> Track | None:
    """The first video track of an untrusted file. None unless its tables are plain, and agree with each other."""
    try:
        movie = _read_movie(file)
        if _find(movie, b"mvex") is not None:  # it continues in fragments
            return None
        tracks = (content for kind, content in _boxes(movie) if kind == b"trak")
        return _parse_track(movie, next(t for t in tracks if _get(t, b"mdia", b"hdlr")[8:12] == b"vide"))
    except (ValueError, LookupError, StopIteration, struct.error):
        return None


def _read_movie(file: BinaryIO) -> bytes:
    at = 0
    while at < os.fstat(file.fileno()).st_size:
        file.seek(at)
        size, kind = _BOX.unpack(file.read(_BOX.size))
        if kind == b"moov" and _BOX.size < size <= _MAX_MOVIE_BYTES:
            return file.read(size - _BOX.size)
        size = int.from_bytes(file.read(8)) if size == 1 else size
        _require(size >= _BOX.size)
        at += size
    raise LookupError("moov")


def _parse_track(movie: bytes, track: bytes) -> Track:
    tables = _get(track, b"mdia", b"minf", b"stbl")
    description = _get(tables, b"stsd")
    _require(description[4:8] == (1).to_bytes(4) and description[12:16] in _CODECS)
    _require(len(description) <= _MAX_DESCRIPTION_BYTES)
    sizes_box = _get(tables, b"stsz")
    _require(not any(sizes_box[:8]))  # otherwise all packets have one size
    sizes = _table(sizes_box[4:], 1)[:, 0]
    count = len(sizes)
    _require(0 < count <= packet_table.MAX_PACKETS and sizes.all())

    durations = _expand(_table(_get(tables, b"stts"), 2), count)
    pts = np.cumsum(durations) - durations
    if (delays := _find(tables, b"ctts")) is not None:
        pts += _expand(_table(delays, 2), count).astype(np.int32)
    timescale = _timescale(_get(track, b"mdia", b"mdhd"))
    pts -= _start_time(track, pts, timescale / _timescale(_get(movie, b"mvhd")))
    packet_of = np.argsort(pts, kind="stable")
    times = pts[packet_of]
    _require(times[0] == 0 and np.diff(times).all())

    is_key = np.ones(count, bool)
    if (keys := _find(tables, b"stss")) is not None:
        is_key = np.isin(np.arange(count), _table(keys, 1) - 1)
    offsets = _packet_offsets(tables, sizes)
    return Track(description, timescale, int(durations.sum()), offsets, sizes, pts, is_key, times, packet_of)


def _start_time(track: bytes, pts: Ints, scale: float) -> int:
    """The pts at which the edit list starts to play. It must play all from there on. `scale` converts its lengths."""
    if (edits := _find(track, b"edts")) is None:
        return 0
    edit_list = _get(edits, b"elst")
    [[length, start, rate]] = _table(edit_list, 3).tolist()
    _require(not edit_list[0] and rate == _NORMAL_RATE and start + length * scale > pts.max())
    return int(start)


def _packet_offsets(tables: bytes, sizes: Ints) -> Ints:
    """Packets lie end to end in chunks, and the file gives the offset of each chunk."""
    if (narrow := _find(tables, b"stco")) is not None:
        chunks = _table(narrow, 1)[:, 0]
    else:
        high, low = _table(_get(tables, b"co64"), 2).T
        _require((high < 1 << 20).all())
        chunks = high << 32 | low
    firsts, per_chunk, _ = _table(_get(tables, b"stsc"), 3).T
    _require(firsts[0] == 1)
    counts = _expand(np.column_stack([np.diff(firsts, append=len(chunks) + 1), per_chunk]), len(chunks))
    chunk_of = _expand(np.column_stack([counts, np.arange(len(chunks))]), len(sizes))
    before = np.cumsum(sizes) - sizes
    offsets: Ints = chunks[chunk_of] + before - before[(np.cumsum(counts) - counts)[chunk_of]]
    return offsets


def cut(file: BinaryIO, track: Track, stream: StreamFormat, first: int, last: int, fps: Fraction) -> Clip | None:
    """A clip of the frames whose pts are from `first` to `last`, and of those that they need. Both are in `times`.

    None if the keyframe before them is not a clean start. Raises `ValueError` if the file lacks their packets.
    """
    shown = track.packet_of[: np.searchsorted(track.times, last, "right")]
    start = int(shown[np.searchsorted(track.times, first) :].min())
    while start > 0 and not (track.is_key[start] and track.pts[start] <= first):
        start -= 1
    packets = slice(start, int(shown.max()) + 1)
    pts = track.pts[packets]
    sizes = track.sizes[packets]
    if (track.offsets[packets] + sizes).max() > (file_size := os.fstat(file.fileno()).st_size):
        raise ValueError("it ends before the packets that it lists")
    if sizes.sum() > min(file_size, _MAX_CLIP_BYTES) or pts.min() < pts[0]:
        return None

    offsets = np.append(0, np.cumsum(sizes)) + len(_FILE_TYPE) + _BOX.size
    data = _read_packets(file, track.offsets[packets], offsets)
    is_key = track.is_key[packets]
    if stream.tag == b"avc1":  # only an IDR picture promises exact frames after it
        found = units.split(data, offsets, stream)
        is_key = is_key & np.isin(np.arange(len(pts)), found.packets[found.types == units.H264_IDR])
    if not is_key[0]:
        return None
    frames = np.argsort(np.argsort(pts))
    entries = np.empty(len(pts), packet_table.PACKET)
    entries["size"] = sizes
    entries["frame"] = frames
    entries["is_key"] = is_key
    with memoryview(data) as view:
        edges = itertools.pairwise(offsets.tolist())
        entries["checksum"] = [packet_table.packet_checksum(view[low:high]) for low, high in edges]
    table = packet_table.encode(stream, int(offsets[0]), entries)
    tail = _movie(track.description, stream, int(offsets[0]), sizes, frames, is_key, fps) + table
    try:
        data += tail  # in place, which saves a copy of the packets
    except BufferError:  # a profiler, as in each Dask worker, has kept a frame with a view of them
        data = data + tail
    return Clip(data, len(table), np.sort(pts))


def _read_packets(file: BinaryIO, sources: Ints, offsets: Ints) -> bytearray:
    """The start of a clip: its first two boxes, in which the packets that start at `sources` lie between `offsets`."""
    data = bytearray(int(offsets[-1]))
    data[: offsets[0]] = _FILE_TYPE + _BOX.pack(len(data) - len(_FILE_TYPE), b"mdat")
    gaps = np.flatnonzero(np.diff(sources - offsets[:-1])) + 1  # where another track's packets come between
    with memoryview(data) as view:
        for low, high in itertools.pairwise([0, *gaps.tolist(), len(sources)]):
            file.seek(sources[low])
            run = view[offsets[low] : offsets[high]]
            if file.readinto(run) != len(run):  # type: ignore[attr-defined]
                raise ValueError("it ends before the packets that it lists")
            run.release()
    return data


def sample_description(clip: bytes) -> bytes:
    """The `description` of a stored clip's track."""
    return _get(clip, b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")


def around_packets(description: bytes, stream: StreamFormat, entries: Array, fps: Fraction) -> tuple[bytes, bytes]:
    """What an mp4 file has before and after these packets, which are given as entries of a packet table."""
    sizes = entries["size"].astype(np.int64)
    if sizes.sum() > _MAX_CLIP_BYTES:
        raise InvalidValueError("A clip holds up to 2 GiB, and this video has more than that between keyframes.")
    head = _FILE_TYPE + _BOX.pack(_BOX.size + int(sizes.sum()), b"mdat")
    frames = entries["frame"].astype(np.int64)
    return head, _movie(description, stream, len(head), sizes, frames, entries["is_key"] != 0, fps)


def _movie(
    description: bytes,
    stream: StreamFormat,
    offset: int,
    sizes: Ints,
    frames: Ints,
    is_key: NDArray[np.bool_],
    fps: Fraction,
) -> bytes:
    """The `moov` box of a clip whose packets are one chunk at `offset`."""
    count = len(sizes)
    timescale, period = fps.as_integer_ratio()
    duration = count * period
    delay = int((np.arange(count) - frames).max())  # B-frames are shown before packets that precede them
    delays = np.column_stack([np.ones(count, np.int64), (frames + delay - np.arange(count)) * period])
    tables = [
        _box(b"stsd", description),
        _table_box(b"stts", [[count, period]]),
        _table_box(b"stss", np.flatnonzero(is_key) + 1),
        _table_box(b"ctts", delays) if delay else b"",
        _table_box(b"stsc", [[1, count, 1]]),
        _box(b"stsz", _words(0, 0, count), sizes.astype(">u4").tobytes()),
        _table_box(b"stco", [offset]),
    ]
    in_this_file = _box(b"dinf", _box(b"dref", _words(0, 1), _box(b"url ", _words(1))))
    media = [
        _box(b"mdhd", _words(0, 0, 0, timescale, duration, _UNDETERMINED << 16)),
        _box(b"hdlr", _words(0, 0), b"vide", _words(0, 0, 0), b"\0"),
        _box(b"minf", _box(b"vmhd", _words(1, 0, 0)), in_this_file, _box(b"stbl", *tables)),
    ]
    size = _words(stream.width << 16, stream.height << 16)
    track = [
        _box(b"tkhd", _words(3, 0, 0, 1, 0, duration, 0, 0, 0, 0), _IDENTITY, size),
        _box(b"edts", _table_box(b"elst", [[duration, delay * period, _NORMAL_RATE]])),
        _box(b"mdia", *media),
    ]
    header = _words(0, 0, 0, timescale, duration, _NORMAL_RATE, 1 << 24, 0, 0) + _IDENTITY + _words(0, 0, 0, 0, 0, 0, 2)
    return _box(b"moov", _box(b"mvhd", header), _box(b"trak", *track))


def _box(kind: bytes, *parts: bytes) -> bytes:
    content = b"".join(parts)
    return _BOX.pack(_BOX.size + len(content), kind) + content


def _table_box(kind: bytes, rows: Ints | list[int] | list[list[int]]) -> bytes:
    return _box(kind, _words(0, len(rows)), np.asarray(rows, ">u4").tobytes())


def _words(*values: int) -> bytes:
    return struct.pack(f">{len(values)}I", *values)


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The kind and the content of each box in `data`."""
    at = 0
    while at < len(data):
        size, kind = _BOX.unpack_from(data, at)
        _require(_BOX.size <= size <= len(data) - at)
        yield kind, data[at + _BOX.size : at + size]
        at += size


def _find(data: bytes, wanted: bytes) -> bytes | None:
    return next((content for kind, content in _boxes(data) if kind == wanted), None)


def _get(data: bytes, *path: bytes) -> bytes:
    for kind in path:
        if (found := _find(data, kind)) is None:
            raise LookupError(kind)
        data = found
    return data


def _table(box: bytes, columns: int) -> Ints:
    """The rows of a box that has a version, a count and then numbers."""
    count = int.from_bytes(box[4:8])
    return np.frombuffer(box, ">u4", count * columns, 8).reshape(count, columns).astype(np.int64)


def _expand(runs: Ints, total: int) -> Ints:
    """Each row is a count and a value. The counts must add up to `total`."""
    _require(runs[:, 0].sum() == total)
    return np.repeat(runs[:, 1], runs[:, 0])


def _timescale(header: bytes) -> int:
    at = 20 if header[0] else 12
    timescale = int.from_bytes(header[at : at + 4])
    _require(timescale > 0)
    return timescale


def _require(is_plain: object) -> None:
    if not is_plain:
        raise ValueError("the file is not a plain mp4")
