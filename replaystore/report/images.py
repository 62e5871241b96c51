"""Convert the rows of image fields to frames that can be displayed."""

import numpy as np

from replaystore._arrays import Array
from replaystore.schema import Field, has_channels_last, is_image


def is_image_field(field: Field) -> bool:
    return is_image(field.shape, field.dtype)


def to_frames(rows: Array) -> Array:
    """Return images as [time, height, width] or [time, height, width, 3]. A frame stack gives its newest frame.

    >>> shapes = [(9, 8, 3), (3, 9, 8), (4, 9, 8), (9, 8, 1), (2, 9, 8, 3)]
    >>> [to_frames(np.zeros((5, *shape))).shape[1:] for shape in shapes]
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
    """Return frames as uint8. Depths, floats and small class ids are scaled to 0..255, with one scale for all."""
    if frames.dtype == np.uint8 and frames.max() >= 32:
        return frames
    values = frames.astype(np.float32)
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    scale = 255 / (float(high) - float(low)) if high > low else 0.0
    return (np.where(finite, values - low, 0) * scale).round().astype(np.uint8)
