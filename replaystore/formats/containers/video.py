"""Finds the frames of a video file by their times. They stay encoded if a store can keep the file's packets."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Ints
from replaystore._extras import require
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import files
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.containers.pictures import first_plane, unsupported_error
from replaystore.schema import can_encode
from replaystore.storage.media import clips, mp4, units
from replaystore.storage.media.packet_table import StreamFormat
from replaystore.storage.media.rows import EncodedRows

_DEMUXERS = {".mp4": "mp4", ".mov": "mp4", ".mkv": "matroska", ".webm": "matroska", ".avi": "avi"}


@dataclass
class Known:
    """What decoding has shown about earlier videos, so that it need not be repeated for each of their kind."""

    formats: dict[bytes, StreamFormat | None] = field(default_factory=dict)  # by an mp4 file's sample description
    parameters: defaultdict[StreamFormat, set[bytes]] = field(default_factory=lambda: defaultdict(set))  # that fit it


@contextmanager
def opened(path: Path, fps: float, known: Known) -> Iterator["Video"]:
    if path.suffix.lower() not in _DEMUXERS:
        raise InvalidValueError(f"{path} is not a video of a known kind: {', '.join(_DEMUXERS)}. See --no-videos.")
    with ExitStack() as stack:
        with files.reading(path):
            video = Video(path, stack.enter_context(path.open("rb")), fps, known, stack)
        yield video


class Video:
    """An open video.

    Attributes:
        format: set if a store can keep its packets.
        end: the time at which it ends, in seconds, if the file says so.
    """

    def __init__(self, path: Path, file: BinaryIO, fps: float, known: Known, stack: ExitStack) -> None:
        self._path = path
        self._file = file
        self._stack = stack
        self._known = known
        self._rate = clips.frame_rate(fps)
        self._tolerance = 0.5 / fps
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        self._track = track = mp4.read_track(file) if _DEMUXERS[path.suffix.lower()] == "mp4" else None
        self.end: float | None
        if track is None:
            stream = self._stream
            self.format = self._kept_format()
            ticks = (stream.start_time or 0) + stream.duration if stream.duration else None
            self.end = None if ticks is None else float(ticks * stream.time_base)
        else:
            if track.description not in known.formats:
                known.formats[track.description] = self._kept_format()
            self.format = known.formats[track.description]
            self.end = track.duration / track.timescale

    @cached_property
    def _stream(self) -> Any:
        # Fix the demuxer and allow no protocol, so that a playlist named like a video cannot reach files or a network.
        demuxer = _DEMUXERS[self._path.suffix.lower()]
        file = self._stack.enter_context(self._path.open("rb"))
        container = require("av", "convert").open(file, format=demuxer, options={"protocol_whitelist": "none"})
        streams = self._stack.enter_context(container).streams.video
        if not streams or streams[0].codec_context is None or streams[0].codec_context.format is None:
            raise files.damaged_error(self._path, "it has no frame that can be decoded")
        return streams[0]

    def _kept_format(self) -> StreamFormat | None:
        codec = self._stream.codec_context
        fits = can_encode("video", (codec.height, codec.width, 3), np.dtype(np.uint8))
        return clips.format_of(self._stream) if fits and clips.can_keep(self._stream) else None

    @property
    def bits(self) -> int:
        """The depth of its channels."""
        return 8 if self.format else _bits(self._stream.codec_context.format)

    @property
    def coding(self) -> str:
        """FFmpeg's names of its codec and its pixel format."""
        codec = self._stream.codec_context
        return f"{codec.codec.canonical_name} in {codec.format.name}"

    def encoded(self, times: NDArray[np.float64], name: str) -> EncodedRows:
        """The frames at `times`, in seconds, as one clip. A frame must lie within half a period of each."""
        assert self.format is not None
        with files.reading(self._path):
            clip, tick = self._cut(self.format, times)
            frames = self._match(clip.times * tick, times)
            rows = EncodedRows.from_clip(clip, frames, (self.format.height, self.format.width, 3), name)
            table = rows.packet_table()
            unusual, parameters = units.unusual_frames(clip.data, table, self._known.parameters[self.format])
            if len(unusual):  # decoding raises if the clip is at fault
                deque(EncodedRows.from_clip(clip, unusual, rows.row_shape, name).decoded_blocks(), maxlen=0)
            self._known.parameters[self.format] |= parameters
        return rows

    def _cut(self, stream_format: StreamFormat, times: NDArray[np.float64]) -> tuple[clips.Clip, float]:
        """A clip with the frames around `times`, and the seconds in a unit of its own times."""
        if (track := self._track) is not None:
            tick = 1 / track.timescale
            low, high = np.searchsorted(track.times, [int((times.min() - 1) / tick), int((times.max() + 1) / tick)])
            near = track.times[max(low - 1, 0) : high + 1]
            found = near[self._match(near * tick, times)]
            if clip := mp4.cut(self._file, track, stream_format, int(found.min()), int(found.max()), self._rate):
                return clip, tick
        tick = float(self._stream.time_base)
        first = times.min() + self._tolerance / 8  # a time that was rounded down must not add the keyframe before
        return clips.cut(self._stream, int(first / tick), int((times.max() + self._tolerance) / tick), self._rate), tick

    def _match(self, shown: NDArray[np.floating[Any]], times: NDArray[np.float64]) -> Ints:
        """For each of `times`, the position of the nearest in `shown`, which is sorted."""
        nearest: Ints = np.searchsorted((shown[:-1] + shown[1:]) / 2, times)
        if len(lacking := times[np.abs(shown[nearest] - times) > self._tolerance]):
            raise files.damaged_error(self._path, f"it has no frame at {lacking[0]:.3f} s")
        return nearest

    def decoded(self, times: NDArray[np.float64], name: str, *, luma_only: bool = False) -> ArrayLike:
        """The frames at `times`, for a video whose packets cannot be kept.

        Frames are RGB, or RGBA if they have alpha: uint8, or uint16 scaled to 65,535 if they have over 8 bits. Over 8
        bits, grey video keeps one channel with unscaled values. With `luma_only`, so does colour video.
        """
        codec = self._stream.codec_context
        bits = self.bits
        size = (codec.height, codec.width)
        if bits > 16 or "f16" in codec.format.name:
            raise unsupported_error(self._path, f"video in the pixel format {codec.format.name}")
        components = codec.format.components
        target: str | None
        if bits > 8 and (luma_only or len(components) == 1):
            target, channels = None, 1
        elif any(component.is_alpha for component in components) and not codec.format.has_palette:
            target, channels = "rgba64le" if bits > 8 else "rgba", 4
        else:
            target, channels = "rgb48le" if bits > 8 else "rgb24", 3

        def pixels(time: float) -> Any:
            frame = self._frame_at(time, name)
            if (frame.height, frame.width) != size or _bits(frame.format) != bits:
                raise unsupported_error(name, f"video whose size or bit depth changes at {time:.3f} s")
            if bits <= 8:
                return frame.to_ndarray(format=target)
            return first_plane(frame.reformat(format=target) if target else frame, channels)

        shape = (len(times), *size, channels)
        dtype = np.uint16 if bits > 8 else np.uint8
        return files.on_demand(name, shape, dtype, lambda a, b: np.stack([pixels(time) for time in times[a:b]]))

    def _frame_at(self, time: float, name: str) -> Any:
        stream = self._stream
        if self._frame is None or self._frame.time > time + self._tolerance:
            stream.container.seek(max(0, int((time - self._tolerance) / stream.time_base)), stream=stream)
            self._frames = stream.container.decode(stream)
            self._frame = next(self._frames, None)
        while self._frame is not None and self._frame.time < time - self._tolerance:
            self._frame = next(self._frames, None)
        if self._frame is None or self._frame.time > time + self._tolerance:
            raise files.damaged_error(name, f"it has no frame at {time:.3f} s")
        return self._frame


def _bits(pixel_format: Any) -> int:
    return int(max(component.bits for component in pixel_format.components))
