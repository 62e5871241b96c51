"""Decoding chosen frames of stored clips, with a bounded pool of decoders that stay open."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from replaystore._arrays import Array, Bytes
from replaystore._extras import require
from replaystore.storage.media.clips import COLOR_ATTRIBUTES
from replaystore.storage.media.packet_table import DECODERS, PacketTable, StreamFormat, packet_checksum
from replaystore.storage.media.units import check_av1_packet

MAX_IDLE_DECODERS = 16
_PADDING = 128  # a codec rounds a frame's size up to whole blocks
_idle: deque["_Decoder"] = deque(maxlen=MAX_IDLE_DECODERS)

ReadClip = Callable[[int, int], Bytes]  # bytes [start, stop) of one clip


def decode_frames(
    owner: Hashable, table: PacketTable, read: ReadClip, frames: Sequence[int], size: tuple[int, int]
) -> Iterator[Array]:
    """Yield each of the increasing `frames` as RGB, scaled to `size`, which is (height, width).

    Raises `ValueError` with the reason if the clip is damaged. It never yields another frame in a frame's place.
    """
    try:
        decoder = _take_decoder(owner, table, frames[0])
        for frame in frames:
            yield decoder.pixels(decoder.decode(table, read, frame), size)
    except _av().FFmpegError as error:
        raise ValueError(f"FFmpeg cannot decode it ({error.strerror})") from error
    _idle.append(decoder)  # only after success: a decoder that failed or was interrupted is dropped


@cache
def _av() -> Any:
    return require("av", "video")


def _take_decoder(owner: Hashable, table: PacketTable, frame: int) -> "_Decoder":
    """An idle decoder for this format, or a new one. One that can go on to `frame` without seeking is preferred.

    A decoder remembers parameter sets that it met in packets, so it serves only one owner's clips.
    """
    usable = [decoder for decoder in tuple(_idle)[::-1] if decoder.format == table.format and decoder.owner == owner]
    for decoder in sorted(usable, key=lambda decoder: not decoder.can_reach(table, frame)):
        with suppress(ValueError):  # another thread took it
            _idle.remove(decoder)
            return decoder
    return _Decoder(owner, table.format)


class _Decoder:
    """It starts no thread of its own, so it still works in a forked child."""

    def __init__(self, owner: Hashable, stream: StreamFormat) -> None:
        av = _av()
        self.owner = owner
        self.format = stream
        self._codec = codec = av.CodecContext.create(DECODERS[stream.tag], "r")
        codec.extradata = stream.config or None
        for name, value in zip(COLOR_ATTRIBUTES, stream.color, strict=True):
            setattr(codec, name, value)
        codec.thread_count = 1
        max_pixels = (stream.width + _PADDING) * (stream.height + _PADDING)
        codec.options = {"err_detect": "explode", "max_pixels": str(max_pixels), "max_frame_delay": "1"}
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._scaling = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
        self._table: PacketTable | None = None  # of the clip that it is in
        self._next_packet = 0
        self._next_frame = 0  # the first that has not been taken from `_decoded`
        self._decoded: deque[Any] = deque()

    def can_reach(self, table: PacketTable, frame: int) -> bool:
        """Whether decoding on from the present position gives `frame`, at no more cost than from its keyframe."""
        return self._table is table and self._next_frame <= frame and table.start_of[frame] <= self._next_packet

    def decode(self, table: PacketTable, read: ReadClip, frame: int) -> Any:
        if not self.can_reach(table, frame):
            self._codec.flush_buffers()
            self._decoded.clear()
            self._table = table
            self._next_packet = int(table.start_of[frame])
        while True:
            while self._decoded:
                found = self._decoded.popleft()
                if found.pts == frame:
                    self._next_frame = frame + 1
                    return found
                if found.pts is None or found.pts > frame:
                    raise ValueError(f"the decoder skipped its frame {frame}")
            if self._next_packet > len(table.packets):
                raise ValueError(f"it ends before its frame {frame}")
            self._decoded += self._codec.decode(self._read_packet(table, read))
            self._next_packet += 1

    def _read_packet(self, table: PacketTable, read: ReadClip) -> Any:
        """The next packet. After the last comes None, which makes the decoder return the frames that it holds."""
        number = self._next_packet
        if number == len(table.packets):
            return None
        size, frame, checksum, _ = table.packets[number].item()
        start = int(table.offsets[number])
        packet = _av().Packet(size)  # FFmpeg's own buffer, which has the padding that decoders read into
        packet.update(read(start, start + size))
        if packet_checksum(packet) != checksum:
            raise ValueError(f"the packet of its frame {frame} does not match its checksum")
        if self.format.tag == b"av01":  # the other decoders take one frame from a packet
            check_av1_packet(memoryview(packet))
        packet.pts = frame
        return packet

    def pixels(self, frame: Any, size: tuple[int, int]) -> Array:
        if (frame.height, frame.width) != (self.format.height, self.format.width):
            raise ValueError(f"its frame {frame.pts} is {frame.height} x {frame.width}, which is not the stated size")
        if frame.is_corrupt:
            raise ValueError(f"its frame {frame.pts} is corrupt")
        height, width = size
        plane = self._reformatter.reformat(frame, width, height, "rgb24", **self._scaling).planes[0]
        return np.ndarray((height, width, 3), np.uint8, plane, strides=(plane.line_size, 3, 1))
