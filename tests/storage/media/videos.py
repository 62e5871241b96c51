"""Frames that differ visibly, and video files as other programs write them."""

import io
from fractions import Fraction

import av
import numpy as np

from replaystore.storage.media import clips
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.system.scheduling import keeping_priority

FOREIGN = {
    "h264 with B-frames": ("libx264", {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}),
    "h264 with one keyframe": ("libx264", {"g": "250", "bf": "2", "x264-params": "scenecut=0"}),
    "h264 with open GOPs": ("libx264", {"g": "10", "bf": "3", "x264-params": "open-gop=1:b-adapt=0:scenecut=0"}),
    "h264 in BT.709": ("libx264", {"g": "5", "colorspace": "bt709", "color_range": "pc"}),
    "hevc": ("libx265", {"g": "10", "x265-params": "log-level=none:bframes=3:b-adapt=0:scenecut=0"}),
    "av1": ("libsvtav1", {"g": "2", "preset": "12"}),
    "av1 with long GOPs": ("libsvtav1", {"g": "17", "preset": "12"}),
}


def frames(count, height=64, width=80, start=0):
    """A smooth background, and a square that moves by three pixels a frame."""
    y, x = np.mgrid[:height, :width]
    result = np.empty((count, height, width, 3), np.uint8)
    for k, frame in enumerate(result, start):
        frame[:] = np.stack([x * 255 // width, y * 255 // height, np.full_like(x, 5 * k % 256)], axis=2)
        left = 3 * k % (width - 8)
        frame[height // 3 : height // 3 + 8, left : left + 8] = 255
    return result


def foreign_video(kind, pixels, container_format="mp4"):
    codec, options = FOREIGN[kind]
    file = io.BytesIO()
    with av.open(file, "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=20, options=options)
        stream.height, stream.width = pixels.shape[1:3]
        stream.pix_fmt = "yuv420p"
        keeping_priority(container.start_encoding)
        for frame in pixels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def decode_from_start(data):
    """The slow, obvious reader, which defines a frame's value."""
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def cut(data, start, stop):
    """Frames [start, stop) of a video file, as encoded rows."""
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        times = sorted(packet.pts for packet in container.demux(stream) if packet.size)[start:stop]
        clip = clips.cut(stream, times[0], times[-1], Fraction(20))
        return EncodedRows.from_clip(clip, np.searchsorted(clip.times, times), (stream.height, stream.width, 3), "test")


def psnr(found, expected):
    return 10 * np.log10(255**2 / np.mean((found.astype(float) - expected) ** 2))
