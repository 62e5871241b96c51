"""An episode's camera frames, small enough for a web page."""

import base64
import io
from dataclasses import dataclass

import numpy as np

from replaystore._arrays import Array
from replaystore._extras import require
from replaystore.report.images import plane, to_pixels
from replaystore.storage.columns.base import Column

_MOST_FRAMES = 400
_MOST_READ_BYTES = 256 << 20
_LONGEST_SIDE = 320


@dataclass(frozen=True)
class Clip:
    name: str
    rows: int
    times: list[int]  # of each frame, in steps from the first
    frames: list[str]  # JPEG, as data URLs


def clip(name: str, column: Column, start: int, rows: int, most_bytes: float) -> Clip:
    """Rows from `start` on, or as many as fit in `most_bytes`, evenly spread from the first to the last."""

    def spread(total: int, count: float) -> Array:
        return np.linspace(0, total - 1, int(np.clip(count, 1, total))).round().astype(np.int64)

    def read(times: Array) -> Array:
        return to_pixels(np.stack([_smaller(plane(column.read(start + t, start + t + 1))[0]) for t in times.tolist()]))

    usual = np.mean([len(_encoded(frame)) for frame in read(spread(rows, 4))])
    times = spread(rows, min(_MOST_FRAMES, most_bytes / usual, _MOST_READ_BYTES / column.row_bytes))
    frames = [_encoded(frame) for frame in read(times)]
    while (size := sum(map(len, frames))) > most_bytes and len(frames) > 1:
        kept = spread(len(frames), len(frames) * most_bytes / size)
        times, frames = times[kept], [frames[k] for k in kept]
    return Clip(name, rows, times.tolist(), frames)


def _smaller(frame: Array) -> Array:
    height, width = frame.shape[:2]
    if max(height, width) <= _LONGEST_SIDE:
        return frame
    if frame.dtype == np.uint8:
        image = require("PIL.Image", "report").fromarray(frame)
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        return np.asarray(image)
    stride = -(-max(height, width) // _LONGEST_SIDE)  # depths are not to be blended
    return frame[::stride, ::stride]


def _encoded(pixels: Array) -> str:
    file, tiny = io.BytesIO(), max(pixels.shape[:2]) <= 128  # shown enlarged, where every flaw shows
    require("PIL.Image", "report").fromarray(pixels).save(
        file, "JPEG", quality=92 if tiny else 75, subsampling=0 if tiny else 2, optimize=True
    )
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
