"""Video that is written as it is recorded: a packet for each frame at once, and the mp4 around them at the end."""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array, Ints
from replaystore.storage.format import records
from replaystore.storage.format.lossy import Video
from replaystore.storage.media import encoding, mp4, packet_table
from replaystore.storage.media.packet_table import StreamFormat
from replaystore.storage.media.video_encoder import VideoEncoder

_START_CODE = b"\0\0\1"
_TEMPORAL_DELIMITER = b"\x12\0"  # an OBU that mp4 leaves out


class PacketEncoder(VideoEncoder):
    """Returns each frame's packet, in mp4's form, before it is given the next frame.

    Attributes:
        description: set with the first packet. `parse_description` reads it.
    """

    def __init__(self, settings: Video | None, height: int, width: int, fps: Fraction) -> None:
        super().__init__(settings, height, width, fps, low_delay=True)
        self._container.start_encoding()
        self._codec = self._stream.codec_context
        self._packets = 0
        self.description = b""

    def encode(self, pixels: Array | None) -> list[tuple[bytes, bool]]:
        """The packets that are ready, each with whether it is a keyframe. None ends the video."""
        found = []
        for packet in self._codec.encode(None if pixels is None else self._next_frame(pixels)):
            if packet.pts != self._packets:
                raise ValueError(f"the encoder returned frame {packet.pts} in place of frame {self._packets}")
            self._packets += 1
            found.append((self._in_mp4_form(bytes(packet)), bool(packet.is_keyframe)))
            if not self.description:  # FFmpeg's muxer makes it, for a clip of this one packet
                packet.stream = self._stream
                self._container.mux_one(packet)
                clip = self._close()
                self.description = mp4.sample_description(bytes(clip.data)) + clip.data[-clip.table_bytes :]
        if pixels is None and self._packets != self.frames:
            raise ValueError(f"the encoder returned {self._packets:,} of {self.frames:,} frames")
        return found

    def _in_mp4_form(self, data: bytes) -> bytes:
        if self._codec.codec.canonical_name == "av1":
            return data.removeprefix(_TEMPORAL_DELIMITER)
        units = (unit.rstrip(b"\0") for unit in data.split(_START_CODE))  # no NAL unit ends in a zero
        return b"".join(len(unit).to_bytes(4) + unit for unit in units if unit)


class Stream(NamedTuple):
    sample_description: bytes
    format: StreamFormat


def parse_description(data: bytes, shape: tuple[int, ...]) -> Stream:
    """Raises `ValueError` unless this untrusted description is of frames of that shape."""
    box_bytes = int.from_bytes(data[-packet_table.BOX_SIZE.size :])
    stream = packet_table.decode(data[-box_bytes:], 2 * packet_table.MAX_PACKET_BYTES).format
    if (stream.height, stream.width) != shape[:2]:
        raise ValueError(f"it has video of {stream.height} x {stream.width} for rows of shape {shape}")
    return Stream(data[:-box_bytes], stream)


class Wrapping(NamedTuple):
    """A clip is `head`, then these packets, then `tail`."""

    head: bytes
    packets: slice
    tail: bytes
    digest: int


def wrap(stream: Stream, sizes: Ints, checksums: Ints, is_key: NDArray[np.bool_], fps: Fraction) -> Iterator[Wrapping]:
    """Make clips of a `PacketEncoder`'s packets, without reading them. A long video is cut at keyframes."""
    before = np.cumsum(sizes) - sizes
    keys = np.append(np.flatnonzero(is_key), len(sizes))
    start = 0
    while start < len(sizes):
        full = int(np.searchsorted(before, before[start] + encoding.MAX_CLIP_BYTES))
        full = min(full, start + encoding.MAX_CLIP_FRAMES)
        packets = slice(start, int(keys[np.searchsorted(keys, max(full, start + 1))]))
        entries = np.empty(packets.stop - start, packet_table.PACKET)
        entries["size"] = sizes[packets]
        entries["frame"] = np.arange(len(entries))
        entries["checksum"] = checksums[packets] & 0xFFFFFFFF
        entries["is_key"] = is_key[packets]
        head, movie = mp4.around_packets(stream.sample_description, stream.format, entries, fps)
        table = packet_table.encode(stream.format, len(head), entries)
        yield Wrapping(head, packets, movie + table, records.checksum([table]))
        start = packets.stop
