"""Encoding frames as a clip."""

import io
import os
from fractions import Fraction
from typing import Any

from replaystore._arrays import Array
from replaystore._extras import require
from replaystore.storage.format.lossy import Video
from replaystore.storage.media import clips
from replaystore.storage.system.scheduling import keeping_priority

_THREADS = 4  # fixed, since the encoded bytes depend on it
_PIXELS_PER_SLICE = 400_000  # about what one core encodes in real time, with room to spare
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's codes for what its default conversion from RGB gives


class VideoEncoder:
    """Takes uint8 frames of shape [height, width, 3]. Without `settings`, the clip is lossless.

    With `low_delay` the encoder holds back no frame to look ahead, and its threads share each frame.
    """

    def __init__(self, settings: Video | None, height: int, width: int, fps: Fraction, low_delay: bool = False) -> None:
        os.environ.setdefault("SVT_LOG", "1")  # otherwise the AV1 encoder prints its settings for each clip
        self._av = require("av", "video")
        self._fps = fps
        self._file = io.BytesIO()
        self._container = self._av.open(self._file, "w", format="mp4")
        name, pixel_format, options = _encoder_for(settings, is_even=height % 2 == width % 2 == 0)
        if low_delay:
            options |= {"svtav1-params": "pred-struct=1"} if name == "libsvtav1" else {"tune": "fastdecode,zerolatency"}
        self._stream = self._container.add_stream(name, rate=fps, options=options)
        codec = self._stream.codec_context
        codec.width, codec.height = width, height
        codec.pix_fmt = self._pixel_format = pixel_format
        codec.gop_size = (settings or Video()).keyframe_every
        codec.thread_type = "SLICE" if low_delay else "FRAME"
        codec.thread_count = min(-(-height * width // _PIXELS_PER_SLICE), _THREADS) if low_delay else _THREADS
        if settings is not None:
            codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE
        if name == "libsvtav1":
            keeping_priority(self._container.start_encoding)
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        self.frames = 0

    @property
    def size(self) -> int:
        """About how many bytes the clip has so far."""
        return self._file.tell()

    def add(self, pixels: Array) -> None:
        self._container.mux(self._stream.encode(self._next_frame(pixels)))

    def _next_frame(self, pixels: Array) -> Any:
        frame = self._av.VideoFrame.from_ndarray(pixels, format="rgb24")
        frame = self._reformatter.reformat(frame, format=self._pixel_format)
        frame.pts = self.frames
        self.frames += 1
        return frame

    def finish(self) -> clips.Clip:
        self._container.mux(self._stream.encode(None))
        clip = self._close()
        if len(clip.times) != self.frames:
            raise ValueError(f"the encoder returned {len(clip.times):,} of {self.frames:,} frames")
        return clip

    def _close(self) -> clips.Clip:
        self._container.close()
        with clips.open_stream(self._file.getvalue()) as stream:
            return clips.remux(stream, [packet for packet in stream.container.demux() if packet.size], self._fps)


def _encoder_for(settings: Video | None, is_even: bool) -> tuple[str, str, dict[str, Any]]:
    """FFmpeg's name of the encoder, its pixel format and its options. 4:2:0 needs an even width and height."""
    fast_to_decode = {"preset": "veryfast", "tune": "fastdecode", "bf": "0"}
    if settings is None:
        return "libx264rgb", "rgb24", fast_to_decode | {"qp": "0"}
    if settings.codec == "h264":
        return "libx264", "yuv420p" if is_even else "yuv444p", fast_to_decode | {"crf": str(settings.crf)}
    return "libsvtav1", "yuv420p", {"preset": "12", "crf": str(settings.crf)}
