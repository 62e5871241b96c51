"""Decodes pictures and videos on demand, and keeps their bit depth and all their channels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._extras import require
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import files
from replaystore.formats.containers.lazy import ArrayLike

_FORMATS = ("JPEG", "PNG", "JPEG2000", "WEBP", "BMP", "TIFF", "GIF")  # Pillow runs external programs for some others
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_DEMUXERS = {".mp4": "mp4", ".mov": "mp4", ".mkv": "matroska", ".webm": "matroska", ".avi": "avi"}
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
    return _first_plane(frame, len(frame.format.components))[..., :channels]


def _first_plane(frame: Any, channels: int) -> NDArray[np.uint16]:
    """The 16-bit values of a frame's first plane, without any conversion."""
    plane = frame.planes[0]
    words = np.frombuffer(plane, ">u2" if frame.format.is_big_endian else "<u2").reshape(frame.height, -1)
    return words[:, : frame.width * channels].reshape(frame.height, frame.width, channels).astype(np.uint16)


def pictures(path: Path | str, encoded: ArrayLike, shape: tuple[int, ...] | None = None) -> ArrayLike:
    """Decode the rows of `encoded`, which must agree in shape and dtype. `shape` may add or drop an axis of size 1."""
    with files.reading(path):
        first = picture(encoded[:1][0], path)
    if shape is None or tuple(size for size in shape if size != 1) != first.squeeze().shape:
        shape = first.shape

    def decode(row: Any) -> NDArray[Any]:
        pixels = picture(row, path)
        if (pixels.shape, pixels.dtype) != (first.shape, first.dtype):
            kinds = f"{first.dtype}{list(first.shape)} and {pixels.dtype}{list(pixels.shape)}"
            raise unsupported_error(path, f"pictures of both {kinds} under one key")
        return pixels

    def read(start: int, stop: int) -> NDArray[Any]:
        return np.stack([decode(row) for row in encoded[start:stop]])

    return files.on_demand(path, (encoded.shape[0], *shape), first.dtype, read)


@contextmanager
def video(path: Path, fps: float) -> Iterator["Video"]:
    av = require("av", "convert")
    if path.suffix.lower() not in _DEMUXERS:
        raise InvalidValueError(f"{path} is not a video of a known kind: {', '.join(_DEMUXERS)}. See --no-videos.")
    # Fix the demuxer and allow no protocol, so that a playlist named like a video cannot reach files or the network.
    demuxer = _DEMUXERS[path.suffix.lower()]
    options = {"protocol_whitelist": "none"}
    with files.reading(path), path.open("rb") as file, av.open(file, format=demuxer, options=options) as container:
        yield Video(path, container, fps)


class Video:
    """An open video. `bits` is the depth of its channels, and `end` the time at which it ends, if the file says so."""

    def __init__(self, path: Path, container: Any, fps: float) -> None:
        self._path = path
        self._container = container
        self._stream = stream = container.streams.video[0]
        self._tolerance = 0.5 / fps
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None
        codec = stream.codec_context
        if codec.format is None:
            raise files.damaged_error(path, "it has no frame that can be decoded")
        self._format = codec.format
        self._size = (codec.height, codec.width)
        self.pixel_format: str = codec.format.name
        self.bits: int = max(component.bits for component in codec.format.components)
        self.end = float(((stream.start_time or 0) + stream.duration) * stream.time_base) if stream.duration else None
        if self.bits > 16 or "f16" in self.pixel_format:
            raise unsupported_error(path, f"video in the pixel format {self.pixel_format}")

    def frames(self, times: NDArray[np.float64], *, luma_only: bool = False) -> ArrayLike:
        """The frames at increasing `times`, in seconds. A frame must lie within half a period of each.

        Frames are RGB, or RGBA if they have alpha: uint8, or uint16 scaled to 65,535 if they have over 8 bits. Over 8
        bits, grey video keeps one channel with unscaled values. With `luma_only`, so does colour video.
        """
        components = self._format.components
        target: str | None
        if self.bits > 8 and (luma_only or len(components) == 1):
            target, channels = None, 1
        elif any(component.is_alpha for component in components) and not self._format.has_palette:
            target, channels = "rgba64le" if self.bits > 8 else "rgba", 4
        else:
            target, channels = "rgb48le" if self.bits > 8 else "rgb24", 3

        def pixels(time: float) -> Any:
            frame = self._frame_at(time)
            if self.bits <= 8:
                return frame.to_ndarray(format=target)
            return _first_plane(frame.reformat(format=target) if target else frame, channels)

        shape = (len(times), *self._size, channels)
        dtype = np.uint16 if self.bits > 8 else np.uint8
        return files.on_demand(self._path, shape, dtype, lambda a, b: np.stack([pixels(time) for time in times[a:b]]))

    def _frame_at(self, time: float) -> Any:
        if self._frame is None or self._frame.time > time + self._tolerance:
            self._container.seek(max(0, int((time - self._tolerance) / self._stream.time_base)), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._frame = next(self._frames, None)
        while self._frame is not None and self._frame.time < time - self._tolerance:
            self._frame = next(self._frames, None)
        frame = self._frame
        if frame is None or frame.time > time + self._tolerance:
            raise files.damaged_error(self._path, f"it has no frame at {time:.3f} s")
        bits = max(component.bits for component in frame.format.components)
        if (frame.height, frame.width) != self._size or bits != self.bits:
            raise unsupported_error(self._path, f"video whose size or bit depth changes at {time:.3f} s")
        return frame
