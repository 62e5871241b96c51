"""The units inside the packets of a clip: the NAL units of H.264 and HEVC, and the OBUs of AV1.

Their lengths must add up to the packet's, which shows most damage without decoding anything. `split` walks all
packets together, one unit at a time.
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Bytes, Ints
from replaystore.storage.media.packet_table import PacketTable, StreamFormat

H264_IDR = 5  # a type of unit
_PARAMETER_SET = {b"avc1": 7, b"hvc1": 33, b"av01": 1}  # the type of unit that gives the size and the pixel format
_LENGTH_SIZE_AT = {b"avc1": 4, b"hvc1": 21}  # the byte of the codec's extradata that says how long a length is
_MAX_UNITS = 256  # in a packet
_MAX_LEB128_BYTES = 5
_FRAME_OBUS = (3, 6, 7)  # the types that can start a frame
_MAX_AV1_FRAMES = 16  # in a packet: one that is shown, its layers, and hidden ones that later frames refer to
_MAX_OBUS = 8192  # in a packet: a frame may have 4,096 tiles


class Units(NamedTuple):
    """For each unit its packet, its type and its bytes; and the packets that are not made of whole units."""

    packets: Ints
    types: Ints
    starts: Ints
    stops: Ints
    malformed: Ints


def split(data: bytes | bytearray, offsets: Ints, stream: StreamFormat) -> Units:
    """The units of the packets that lie between consecutive `offsets`, in mp4's form."""
    array = np.frombuffer(data, np.uint8)
    packets = np.arange(len(offsets) - 1)
    at = offsets[:-1]
    found = []
    malformed = []
    for _ in range(_MAX_UNITS):
        ends = offsets[packets + 1]
        types, starts, stops = _obus(array, at, ends) if stream.tag == b"av01" else _nal_units(array, at, stream)
        is_whole = (starts < stops) & (stops <= ends)
        found.append(np.stack([packets, types, starts, stops])[:, is_whole])
        malformed.append(packets[~is_whole])
        has_more = is_whole & (stops < ends)
        packets = packets[has_more]
        at = stops[has_more]
        if not len(packets):
            break
    packet_of, types, starts, stops = np.concatenate(found, axis=1)
    return Units(packet_of, types, starts, stops, np.concatenate([*malformed, packets]))


def unusual_frames(data: bytes | bytearray, table: PacketTable, trusted: Container[bytes]) -> tuple[Ints, set[bytes]]:
    """The frames that only decoding can vouch for, and the clip's sets of parameters, which give its size.

    Those are the frames of malformed packets, and one frame for each set of parameters that is not `trusted`.
    """
    units = split(data, table.offsets, table.format)
    is_parameters = units.types == _PARAMETER_SET[table.format.tag]
    columns = (column[is_parameters].tolist() for column in (units.packets, units.starts, units.stops))
    packet_of = {bytes(data[start:stop]): packet for packet, start, stop in zip(*columns, strict=True)}
    unknown = [packet for parameters, packet in packet_of.items() if parameters not in trusted]
    return np.unique(table.packets["frame"][[*unknown, *units.malformed.tolist()]]).astype(np.int64), set(packet_of)


def check_av1_packet(packet: memoryview) -> None:
    """Raise `ValueError` if it holds too many frames. A few bytes make one, and a decoder returns them all at once."""
    at = 0
    frames = 0
    for _ in range(_MAX_OBUS):
        if at >= len(packet):
            return
        header = packet[at]
        frames += (header >> 3 & 15) in _FRAME_OBUS
        if frames > _MAX_AV1_FRAMES:
            raise ValueError(f"it has a packet of more than {_MAX_AV1_FRAMES} frames")
        if not header & 2:  # an OBU without a size fills its packet
            return
        at += 1 + (header >> 2 & 1)
        for position, byte in enumerate(packet[at : at + 8]):  # the size, as LEB128
            at += 1 + ((byte & 127) << 7 * position)
            if byte < 128:
                break
    raise ValueError(f"it has a packet of {_MAX_OBUS:,} units or more")


def _nal_units(array: Bytes, at: Ints, stream: StreamFormat) -> tuple[Ints, Ints, Ints]:
    """The type, start and stop of the units whose lengths are at these offsets."""
    length_size = (int.from_bytes(stream.config[_LENGTH_SIZE_AT[stream.tag] :][:1]) & 3) + 1
    lengths = np.zeros_like(at)
    for byte in range(length_size):
        lengths = lengths << 8 | _byte(array, at + byte)
    starts = at + length_size
    header = _byte(array, starts)
    return header & 31 if stream.tag == b"avc1" else header >> 1 & 63, starts, starts + lengths


def _obus(array: Bytes, at: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
    """The same for OBUs. One without a size fills its packet, and one with an invalid header is empty."""
    header = _byte(array, at)
    types = header >> 3 & 15
    has_size = header & 2 > 0
    body = at + 1 + (header >> 2 & 1)
    sizes = np.zeros_like(at)
    goes_on = has_size
    for position in range(_MAX_LEB128_BYTES):
        byte = _byte(array, body) * goes_on
        sizes |= (byte & 127) << 7 * position
        body = body + goes_on
        goes_on = byte > 127
        if not goes_on.any():
            break
    is_valid = (header < 128) & (types > 0)
    return types, at, np.where(is_valid, np.where(has_size, body + sizes, ends), at)


def _byte(array: Bytes, at: Ints) -> Ints:
    return array.take(at, mode="clip").astype(np.int64)
