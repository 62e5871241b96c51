"""Rows that are picture files. They are kept as they are, or decoded with their bit depth and all their channels."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._extras import require
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import files, lazy
from replaystore.formats.containers.lazy import ArrayLike, DerivedArray
from replaystore.schema import can_encode
from replaystore.storage.format.records import NOT_A_CLIP, SWAPPED
from replaystore.storage.media.pictures import describe
from replaystore.storage.media.rows import EncodedRows

_FORMATS = ("JPEG", "PNG", "JPEG2000", "WEBP", "BMP", "TIFF", "GIF")  # Pillow runs external programs for some others
_JPEG_START = b"\xff\xd8\xff"
_SIGNATURES = (_JPEG_START, b"\x89PNG")
_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of a JPEG and a PNG file that is whole
_PNG_CHANNELS = {2: 3, 4: 2, 6: 4}  # by colour type. Pillow would reduce 16-bit PNGs of these types to 8 bits
_TIFF_BITS_PER_SAMPLE = 258


def unsupported_error(path: Path | str, what: str) -> InvalidValueError:
    return InvalidValueError(
        f"{path} holds {what}, which cannot be stored without loss. --no-videos leaves out all pictures and videos."
    )


def holds_encoded_pictures(array: ArrayLike) -> bool:
    """Whether each row is a JPEG or PNG file, either padded to a common length, as ALOHA does, or unpadded."""
    is_padded = array.dtype == np.uint8 and len(array.shape) == 2 and array.shape[1] >= 64
    if not (is_padded or (array.dtype.kind in "OSV" and len(array.shape) == 1)) or not array.shape[0]:
        return False
    first = np.asarray(array[:1])[0]
    content = first.tobytes() if isinstance(first, np.ndarray | np.void) else first
    return isinstance(content, bytes) and content.startswith(_SIGNATURES)


def picture(encoded: Any, path: Path | str = "The source") -> NDArray[Any]:
    if encoded is None:
        raise unsupported_error(path, "a null in place of a picture")
    data = bytes(encoded)
    with require("PIL.Image", "convert").open(io.BytesIO(data), formats=_FORMATS) as image:
        if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO is a JPEG with a preview
            raise unsupported_error(path, f"a {image.format} picture of several frames")
        if image.format == "PNG" and data[24] == 16 and data[25] in _PNG_CHANNELS:
            return _decode_16_bit_png(data, _PNG_CHANNELS[data[25]])
        bits = _declared_bits(image, data)
        if image.mode == "P":
            return np.asarray(image.convert("RGBA" if "transparency" in image.info else "RGB"))
        if image.mode in ("CMYK", "YCbCr", "LAB", "PA"):
            raise unsupported_error(path, f"a picture in the colour mode {image.mode}")
        pixels = np.asarray(image)
        is_rescaled = image.format == "JPEG2000" and bits != {8 * pixels.itemsize}
        if max(bits) > 8 * pixels.itemsize or is_rescaled:
            raise unsupported_error(path, f"a {image.format} picture of {max(bits)} bits a channel")
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _declared_bits(image: Any, data: bytes) -> set[int]:
    """The bit depths of a picture's channels, for the formats in which Pillow changes them silently."""
    if image.format == "TIFF":
        return set(image.tag_v2.get(_TIFF_BITS_PER_SAMPLE, (1,)))
    if image.format == "JPEG2000":
        sizes = data.index(b"\xff\x4f\xff\x51") + 42  # in the SIZ segment, three bytes for each channel
        return {(data[sizes + 3 * channel] & 0x7F) + 1 for channel in range(len(image.getbands()))}
    return {8}


def _decode_16_bit_png(data: bytes, channels: int) -> NDArray[np.uint16]:
    av = require("av", "convert")
    decoder = av.CodecContext.create("png", "r")
    frame = (decoder.decode(av.Packet(data)) + decoder.decode(None))[0]
    return first_plane(frame, len(frame.format.components))[..., :channels]


def first_plane(frame: Any, channels: int) -> NDArray[np.uint16]:
    """The 16-bit values of a frame's first plane, without any conversion."""
    plane = frame.planes[0]
    words = np.frombuffer(plane, ">u2" if frame.format.is_big_endian else "<u2").reshape(frame.height, -1)
    return words[:, : frame.width * channels].reshape(frame.height, frame.width, channels).astype(np.uint16)


class Pictures(DerivedArray):
    """The pictures in the rows of `source`, which must agree in shape and dtype. Reading rows decodes them.

    If `is_swapped`, the files have red and blue swapped, and decoding swaps them back.
    """

    def __init__(
        self,
        path: Path | str,
        source: ArrayLike,
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        is_swapped: bool = False,
    ) -> None:
        super().__init__((source.shape[0], *row_shape), dtype, self._decode_rows)
        self.source = source
        self._path = path
        self._is_swapped = is_swapped
        files.check_size(path, "a row", lazy.row_bytes(self))

    @classmethod
    def of(cls, path: Path | str, source: ArrayLike, shape: tuple[int, ...] | None = None) -> "Pictures":
        """The first picture gives the shape and the dtype. `shape` may add or drop an axis of size 1."""
        with files.reading(path):
            first = picture(source[:1][0], path)
        fits = shape is not None and _squeezed(shape) == _squeezed(first.shape)
        return cls(path, source, shape if shape and fits else first.shape, first.dtype)

    def rearranged(self, arrange: Callable[[ArrayLike], ArrayLike]) -> "Pictures":
        return Pictures(self._path, arrange(self.source), self.shape[1:], self.dtype, self._is_swapped)

    def encoded(self) -> EncodedRows | None:
        """The files themselves, without padding. None unless all are JPEG or PNG files that a store can keep."""
        row_shape = self.shape[1:]
        found = []
        with files.reading(self._path):
            for _, block in lazy.blocks(self.source):
                found += [b"" if row is None else _without_padding(bytes(row)) for row in block]
            distinct = dict.fromkeys(found)
            if not all(describe(file) == ((*row_shape, 1)[:3], self.dtype) for file in distinct):
                return None
            for file in distinct:
                if not file.endswith(_ENDINGS):
                    self._decode(file)  # raises if the file is cut short
        encoding = "jpeg" if found[0].startswith(_JPEG_START) else "png"
        if not can_encode(encoding, row_shape, self.dtype):
            return None
        mark = SWAPPED if self._is_swapped else NOT_A_CLIP
        return EncodedRows.from_files(encoding, found, row_shape, self.dtype, str(self._path), mark)

    def _decode_rows(self, start: int, stop: int) -> NDArray[Any]:
        with files.reading(self._path):
            return np.stack([self._decode(row) for row in self.source[start:stop]])

    def _decode(self, file: Any) -> NDArray[Any]:
        pixels = picture(file, self._path)
        if (_squeezed(pixels.shape), pixels.dtype) != (_squeezed(self.shape[1:]), self.dtype):
            kinds = f"{self.dtype}{list(self.shape[1:])} and {pixels.dtype}{list(pixels.shape)}"
            raise unsupported_error(self._path, f"pictures of both {kinds} under one key")
        return pixels[..., ::-1] if self._is_swapped else pixels


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _without_padding(file: bytes) -> bytes:
    stripped = file.rstrip(b"\0")
    return stripped if stripped.endswith(_ENDINGS) else file
