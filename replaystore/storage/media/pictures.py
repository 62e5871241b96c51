"""Encoding and decoding single pictures, as JPEG and PNG."""

import io
import struct
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore._extras import require
from replaystore.storage.format.lossy import Jpeg

_PNG_BIT_DEPTH = 24  # the offset of that byte in a PNG file
_MODES = {"L": ("uint8", 1), "RGB": ("uint8", 3), "RGBA": ("uint8", 4), "I;16": ("uint16", 1)}  # Pillow's names


def encode(pixels: Array, settings: Jpeg | None) -> bytes:
    """A JPEG file or, without `settings`, a PNG file, which is lossless."""
    file = io.BytesIO()
    image = require("PIL.Image", "video").fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if settings is None:
        image.save(file, "PNG", compress_level=3)
    else:
        image.save(file, "JPEG", quality=settings.quality)
    return file.getvalue()


def describe(data: bytes) -> tuple[tuple[int, int, int], np.dtype[Any]] | None:
    """The (height, width, channels) and dtype of a picture, from its header. None if `decode` would refuse it."""
    try:
        return _shape_and_dtype(_open(data), data)
    except ValueError:
        return None


def decode(data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The pixels of an untrusted file. Raises `ValueError` with the reason, unless they have this shape and dtype."""
    image = _open(data)
    found_shape, found_dtype = _shape_and_dtype(image, data)
    if (found_shape, found_dtype) != ((*shape, 1)[:3], dtype):
        raise ValueError(f"it holds {found_dtype}{list(found_shape)}, and the field {dtype}{list(shape)}")
    try:
        return np.asarray(image).reshape(shape)
    except (OSError, SyntaxError, IndexError, struct.error) as error:  # the last two are for chunks after the pixels
        raise ValueError(f"Pillow cannot decode it ({error})") from error


def _open(data: bytes) -> Any:
    pillow = require("PIL.Image", "video")
    try:
        return pillow.open(io.BytesIO(data), formats=("JPEG", "PNG"))
    except (OSError, pillow.DecompressionBombError, pillow.DecompressionBombWarning) as error:
        raise ValueError("it is not a JPEG or PNG file") from error


def _shape_and_dtype(image: Any, data: bytes) -> tuple[tuple[int, int, int], np.dtype[Any]]:
    if image.mode not in _MODES:
        raise ValueError(f"it has the colour mode {image.mode}")
    dtype, channels = _MODES[image.mode]
    if image.format == "PNG" and (data[_PNG_BIT_DEPTH] != 8 * np.dtype(dtype).itemsize or image.is_animated):
        raise ValueError("it is a PNG file of several frames, or with a bit depth that Pillow would change")
    return (image.height, image.width, channels), np.dtype(dtype)
