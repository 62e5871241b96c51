"""Making a stored clip out of the packets of a video, without decoding them."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Ints
from replaystore._extras import require
from replaystore.errors import InvalidValueError
from replaystore.storage.media import packet_table
from replaystore.storage.media.packet_table import PacketTable, StreamFormat
from replaystore.storage.media.units import H264_IDR

DEFAULT_FPS = 30
COLOR_ATTRIBUTES = ("color_range", "color_primaries", "color_trc", "colorspace")
_MAX_MUXED_BYTES = (1 << 32) - 9  # of packets, for which the size of the `mdat` box fits in 32 bits
_IDR_AFTER_START_CODE = re.compile(rb"\x00\x00\x01[\x25\x45\x65]")
_TAGS = {"h264": b"avc1", "hevc": b"hvc1", "av1": b"av01"}


class Clip(NamedTuple):
    """An mp4 file with one video track, which starts at a keyframe and ends with a packet table."""

    data: bytes | bytearray
    table_bytes: int
    times: Ints  # of each frame, as its pts in the video that it came from


def frame_rate(fps: Any) -> Fraction:
    """The rate at which a clip plays, given a store's "fps" attribute. It has no effect on the frames."""
    is_usable = isinstance(fps, int | float | Fraction) and 0.01 <= fps <= 10_000
    return Fraction(fps if is_usable else DEFAULT_FPS).limit_denominator(1001)


def can_keep(stream: Any) -> bool:
    """Whether the packets of this PyAV stream can be stored as they are, and `rgb24` loses none of their bits."""
    codec = stream.codec_context
    if codec is None or codec.format is None or codec.codec.canonical_name not in _TAGS:
        return False
    return all(part.bits <= 8 and not part.is_alpha for part in codec.format.components)


@contextmanager
def open_stream(data: Any) -> Iterator[Any]:
    """The PyAV stream of an mp4 file in memory. The file cannot make FFmpeg open another one, or another codec."""
    options = {"protocol_whitelist": "none", "codec_whitelist": ",".join(packet_table.DECODERS.values())}
    with require("av", "video").open(io.BytesIO(data), format="mp4", options=options) as container:
        yield container.streams.video[0]


def cut(stream: Any, first: int, last: int, fps: Fraction) -> Clip:
    """A clip of the frames of a PyAV stream whose pts are from `first` to `last`, and of the frames that they need."""
    step = int(1 / stream.time_base)
    target = first
    while True:  # some demuxers seek by dts, and so can land on a keyframe that is shown after `first`
        stream.container.seek(target, stream=stream)
        packets = _needed_packets(stream.container.demux(stream), first, last)
        if (packets and packets[0].pts <= first) or target < (stream.start_time or 0):
            return remux(stream, packets, fps)
        target -= step
        step *= 2


def _needed_packets(packets: Iterable[Any], first: int, last: int) -> list[Any]:
    """From the last keyframe at or before `first`, up to the last packet whose frame is at or before `last`."""
    kept: list[Any] = []
    for packet in packets:
        if packet.pts is None or not packet.size:
            continue
        if packet.dts is not None and packet.dts > last:  # no frame is shown before it is decoded
            break
        if packet.is_corrupt and packet.pts <= last:
            raise ValueError("it ends before the packets that it lists")
        if _is_entry_point(packet) and (packet.pts <= first or not kept):
            kept = [packet]
        elif kept and packet.pts > kept[0].pts:  # a frame shown before the keyframe depends on earlier packets
            kept.append(packet)
    while kept and kept[-1].pts > last:
        kept.pop()
    return kept


def _is_entry_point(packet: Any) -> bool:
    """Whether decoding can start here and give exact frames. In H.264 only an IDR picture promises that."""
    if not packet.is_keyframe:
        return False
    codec = packet.stream.codec_context
    if codec.name != "h264":
        return True
    data, config = memoryview(packet), codec.extradata or b""
    if len(config) < 5 or config[0] != 1:  # Annex B: each NAL unit follows a start code
        return _IDR_AFTER_START_CODE.search(data) is not None
    prefix = (config[4] & 3) + 1  # otherwise each follows its length
    at = 0
    while at + prefix < len(data) and data[at + prefix] & 31 != H264_IDR:
        at += prefix + int.from_bytes(data[at : at + prefix])
    return at + prefix < len(data)


def stored_packets(stream: Any, table: PacketTable) -> list[Any]:
    """The PyAV packets of a stored clip, with frame numbers for pts. Raises `ValueError` if any is damaged."""
    if stream.codec_context is None:
        raise ValueError("its codec is unknown")
    packets = [packet for packet in stream.container.demux(stream) if packet.size]
    checksums = [packet_table.packet_checksum(packet) for packet in packets]
    if checksums != table.packets["checksum"].tolist() or format_of(stream) != table.format:
        raise ValueError("it does not match its packet table")
    for packet, (_, frame, _, is_key) in zip(packets, table.packets.tolist(), strict=True):
        packet.pts = frame
        packet.is_keyframe = bool(is_key)
    return packets


def shorten(data: bytes, table: PacketTable, first: int, stop: int, fps: Fraction | None = None) -> Clip:
    """Packets [first, stop) of a stored clip, at `fps` or its own. `first` is a keyframe; `times` are old frames."""
    with open_stream(data) as stream:
        packets = stored_packets(stream, table)[first:stop]
        decodable = [packet for packet in packets if packet.pts >= packets[0].pts]
        return remux(stream, decodable, fps or frame_rate(stream.average_rate))


def remux(stream: Any, packets: list[Any], fps: Fraction) -> Clip:
    """A clip of these packets of a PyAV stream. They are in decoding order, from a keyframe on, and are used up."""
    if not 0 < len(packets) <= packet_table.MAX_PACKETS:
        raise ValueError(f"a clip has from 1 to {packet_table.MAX_PACKETS:,} frames, not {len(packets):,}")
    if (size := sum(packet.size for packet in packets)) > _MAX_MUXED_BYTES:
        raise InvalidValueError(f"An episode's video is kept as one clip of less than 4 GiB, not {size:,} bytes.")
    pts = np.array([packet.pts for packet in packets])
    frames = np.argsort(np.argsort(pts, kind="stable"))
    entries = [
        (packet.size, frame, packet_table.packet_checksum(packet), _is_entry_point(packet))
        for packet, frame in zip(packets, frames.tolist(), strict=True)
    ]
    data = _mux(stream, packets, frames, fps)
    offset = data.index(b"mdat") + 4
    if int.from_bytes(data[offset - 8 : offset - 4]) != 8 + size:
        with open_stream(data) as converted:  # the muxer rewrote the packets in mp4's form, as it does with Annex B
            clip = remux(converted, [packet for packet in converted.container.demux() if packet.size], fps)
        return clip._replace(times=np.sort(pts))
    box = packet_table.encode(format_of(stream), offset, entries)
    return Clip(data + box, len(box), np.sort(pts))


def _mux(template: Any, packets: list[Any], frames: Ints, fps: Fraction) -> bytes:
    file = io.BytesIO()
    delay = int((np.arange(len(frames)) - frames).max())  # B-frames are shown before packets that precede them
    time_base = 1 / fps
    with require("av", "video").open(file, "w", format="mp4", options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream_from_template(template, opaque=True)
        stream.time_base = time_base
        for number, (packet, frame) in enumerate(zip(packets, frames.tolist(), strict=True)):
            packet.stream = stream
            packet.time_base = time_base
            packet.pts = frame
            packet.dts = number - delay
            packet.duration = 1
            container.mux_one(packet)
    return file.getvalue()


def format_of(stream: Any) -> StreamFormat:
    codec = stream.codec_context
    color = tuple(int(getattr(codec, name)) for name in COLOR_ATTRIBUTES)
    return StreamFormat(_TAGS[codec.codec.canonical_name], color, codec.width, codec.height, codec.extradata or b"")
