"""The table at the end of a stored clip. It locates the packets, so that reading frames needs no mp4 demuxer.

The table is the content of a `free` box, which players skip. docs/format.md gives its layout.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from replaystore._arrays import Array, Ints

DECODERS = {b"avc1": "h264", b"hvc1": "hevc", b"av01": "libdav1d"}  # the only ones that ever see a stored clip
MAX_PACKETS = 1 << 24
MAX_PACKET_BYTES = 512 << 20
MAX_CONFIG_BYTES = 1 << 16
PACKET = np.dtype([("size", "<u4"), ("frame", "<u4"), ("checksum", "<u4"), ("is_key", "u1")])
BOX_SIZE = struct.Struct(">I")
_HEADER = struct.Struct("<4s4BIIIIQ")
_BOX_HEADER_BYTES = 8
MAX_BOX_BYTES = MAX_PACKETS * PACKET.itemsize + 2 * MAX_CONFIG_BYTES


class StreamFormat(NamedTuple):
    """All that a decoder needs besides the packets. Clips with equal formats can share a decoder."""

    tag: bytes  # a key of DECODERS
    color: tuple[int, ...]  # FFmpeg's codes for the range, primaries, transfer function and matrix
    width: int
    height: int
    config: bytes  # the codec's extradata


class PacketTable(NamedTuple):
    """Packets are numbered in decoding order, and frames in display order."""

    format: StreamFormat
    packets: Array  # of dtype PACKET
    offsets: Ints  # of each packet in the clip, and the end of the last
    packet_of: Ints  # for each frame, its packet
    start_of: Ints  # for each frame, the packet of the keyframe from which to decode it
    delay: int  # how many packets later a decoder may return a frame; 0 without B-frames


def packet_checksum(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF


def encode(stream: StreamFormat, first_offset: int, packets: Sequence[tuple[int, int, int, bool]] | Array) -> bytes:
    """The box for packets that lie end to end from `first_offset`, each given as the fields of PACKET."""
    header = _HEADER.pack(
        stream.tag, *stream.color, stream.width, stream.height, len(packets), len(stream.config), first_offset
    )
    body = header + stream.config + np.array(packets, PACKET).tobytes()
    size = BOX_SIZE.pack(_BOX_HEADER_BYTES + len(body) + BOX_SIZE.size)
    return size + b"free" + body + size


def decode(box: bytes, clip_bytes: int) -> PacketTable:
    """Parse an untrusted box. Raises `ValueError` with the reason if it is invalid."""
    start = _BOX_HEADER_BYTES + _HEADER.size
    if len(box) < start:
        raise ValueError("its packet table is cut short")
    tag, *color, width, height, count, config_bytes, first_offset = _HEADER.unpack_from(box, _BOX_HEADER_BYTES)
    if tag not in DECODERS:
        raise ValueError(f"its codec {tag!r} is not H.264, HEVC or AV1")
    expected = start + config_bytes + count * PACKET.itemsize + BOX_SIZE.size
    if not count or config_bytes > MAX_CONFIG_BYTES or len(box) != expected or first_offset > clip_bytes:
        raise ValueError("its packet table has the wrong size")
    packets = np.frombuffer(box, PACKET, count, start + config_bytes)
    offsets = np.concatenate([[0], np.cumsum(packets["size"], dtype=np.int64)]) + first_offset
    if offsets[-1] > clip_bytes - len(box) or not packets["size"].all():
        raise ValueError("its packets do not fit in it")
    if packets["size"].max() > MAX_PACKET_BYTES:
        raise ValueError("it has a packet of more than 512 MiB")
    packet_of = np.argsort(packets["frame"], kind="stable")
    in_display_order = packets[packet_of]
    if not (np.array_equal(in_display_order["frame"], np.arange(count)) and packets["is_key"][0] and not packet_of[0]):
        raise ValueError("its frames are not numbered from a keyframe on")
    start_of = np.maximum.accumulate(np.where(in_display_order["is_key"], packet_of, 0))
    if (start_of > packet_of).any():
        raise ValueError("it has a frame that is decoded before its keyframe")
    stream = StreamFormat(tag, tuple(color), width, height, box[start : start + config_bytes])
    return PacketTable(stream, packets, offsets, packet_of, start_of, int((packet_of - np.arange(count)).max()))
