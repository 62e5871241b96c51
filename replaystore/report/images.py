"""Which fields are camera frames, and how to show them."""

import numpy as np

from replaystore._arrays import Array
from replaystore.schema import Field, has_channels_last, is_image


def is_picture(field: Field) -> bool:
    return is_image(field.shape, field.dtype)


def plane(rows: Array) -> Array:
    """Rows of a picture field as [time, height, width] or [time, height, width, 3]. Of a stack, the newest frame.

    >>> [plane(np.zeros((5, *shape))).shape[1:] for shape in [(9, 8, 3), (3, 9, 8), (4, 9, 8), (9, 8, 1), (2, 9, 8, 3)]]
    [(9, 8, 3), (9, 8, 3), (9, 8), (9, 8), (9, 8, 3)]
    """
    if rows.ndim == 5:
        rows = rows[:, -1]
    if rows.ndim == 4:
        rows = rows if has_channels_last(rows.shape[1:]) else np.moveaxis(rows, 1, -1)
        opaque = rows.shape[-1] == 4 and (rows[..., 3] == 255).all()
        rows = rows[..., :3] if rows.shape[-1] == 3 or opaque else rows[..., -1]
    return rows


def to_pixels(frames: Array) -> Array:
    """Frames as uint8. Depths, floats and small class numbers are stretched over its range, all frames alike."""
    if frames.dtype == np.uint8 and frames.max() >= 32:
        return frames
    values = frames.astype(np.float32)
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    scale = 255 / (float(high) - float(low)) if high > low else 0.0
    return (np.where(finite, values - low, 0) * scale).round().astype(np.uint8)
