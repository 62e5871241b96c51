"""Encode an episode's camera frames as JPEG images that are small enough for a web page."""

import base64
import io
import math
from dataclasses import dataclass

import numpy as np

from replaystore._arrays import Array
from replaystore._extras import require
from replaystore.report.images import to_frames, to_pixels
from replaystore.report.reading import FieldReader

_MAX_FRAMES = 400
_MAX_READ_BYTES = 256 << 20
_MAX_SIDE = 320


@dataclass(frozen=True)
class Clip:
    name: str
    rows: int
    times: list[int]  # of each frame, in steps from the first
    frames: list[str]  # JPEG, as data URLs


def clip(reader: FieldReader, max_bytes: float) -> Clip:
    """Encode the frames of one episode. If they exceed `max_bytes`, keep an evenly spaced subset."""
    rows = reader.rows.total

    def evenly_spaced(total: int, count: float) -> Array:
        return np.linspace(0, total - 1, int(np.clip(count, 1, total))).round().astype(np.int64)

    def read(times: Array) -> Array:
        return to_pixels(np.stack([_shrink(to_frames(reader.read(t))[0]) for t in times[:, None]]))

    frame_bytes = np.mean([len(_jpeg_url(frame)) for frame in read(evenly_spaced(rows, 4))])
    times = evenly_spaced(rows, min(_MAX_FRAMES, max_bytes / frame_bytes, _MAX_READ_BYTES / reader.column.row_bytes))
    frames = [_jpeg_url(frame) for frame in read(times)]
    while (size := sum(map(len, frames))) > max_bytes and len(frames) > 1:
        kept = evenly_spaced(len(frames), len(frames) * max_bytes / size)
        times, frames = times[kept], [frames[k] for k in kept]
    return Clip(reader.field.name, rows, times.tolist(), frames)


def _shrink(frame: Array) -> Array:
    side = max(frame.shape[:2])
    if side <= _MAX_SIDE:
        return frame
    if frame.dtype == np.uint8:
        image = require("PIL.Image", "report").fromarray(frame)
        image.thumbnail((_MAX_SIDE, _MAX_SIDE))
        return np.asarray(image)
    stride = math.ceil(side / _MAX_SIDE)  # interpolation would invent depths
    return frame[::stride, ::stride]


def _jpeg_url(pixels: Array) -> str:
    file = io.BytesIO()
    tiny = max(pixels.shape[:2]) <= 128  # it is shown enlarged, so it needs a higher quality
    require("PIL.Image", "report").fromarray(pixels).save(
        file, "JPEG", quality=92 if tiny else 75, subsampling=0 if tiny else 2, optimize=True
    )
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
