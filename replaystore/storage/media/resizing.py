"""Resizing decoded pictures."""

import numpy as np

from replaystore._arrays import Array
from replaystore._extras import require


def resize(pixels: Array, size: tuple[int, int]) -> Array:
    """One picture of shape [height, width] or [height, width, channels], scaled to `size`, which is (height, width).

    uint8 pictures and float pictures with three channels are filtered: bilinear, with antialiasing. All others, such
    as depth, take the nearest pixel, since an average of two depths or labels means nothing. Labels in uint8 cannot be
    told from a grey picture, and so are filtered too.
    """
    height, width = size
    if pixels.shape[:2] == size:
        return pixels
    if pixels.dtype != np.uint8 and not (pixels.dtype.kind == "f" and pixels.shape[2:] == (3,)):
        rows = (2 * np.arange(height) + 1) * pixels.shape[0] // (2 * height)
        columns = (2 * np.arange(width) + 1) * pixels.shape[1] // (2 * width)
        nearest: Array = pixels[rows[:, None], columns]
        return nearest
    if pixels.ndim == 3 and (pixels.dtype != np.uint8 or pixels.shape[2] != 3):
        return np.stack([_filter(channel, size) for channel in np.moveaxis(pixels, 2, 0)], axis=2)
    return _filter(pixels, size)


def _filter(pixels: Array, size: tuple[int, int]) -> Array:
    pillow = require("PIL.Image", "video")
    image = pillow.fromarray(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
    return np.asarray(image.resize(size[::-1], pillow.Resampling.BILINEAR), pixels.dtype)
