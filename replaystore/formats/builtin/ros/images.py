"""Image and CompressedImage messages, and Foxglove's like them. Colours come out as RGB."""

import base64
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore.formats.containers.pictures import picture
from replaystore.schema import can_encode
from replaystore.storage.media.pictures import describe

_RAW_MEMBERS = {"height", "width", "encoding", "step", "data"}
_COMPRESSED_MEMBERS = {"format", "data"}
_CHANNELS = {"mono": 1, "rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4}
_PACKED_YUV = ("yuv422", "yuv422_yuy2", "uyvy", "yuyv")
_ENDINGS = {"jpeg": b"\xff\xd9", "png": b"IEND\xaeB`\x82"}
_DEPTH_HEADER = struct.Struct("<iff")  # a format, and the two constants of inverse depth


class PictureFile(NamedTuple):
    data: bytes
    encoding: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_swapped: bool


def is_picture(members: Mapping[str, Any]) -> bool:
    return members.keys() >= _RAW_MEMBERS or members.keys() >= _COMPRESSED_MEMBERS


def read(members: Mapping[str, Any], doubts: set[str]) -> Array | PictureFile | None:
    """The picture, unless the message is empty. What the user should know about it is added to `doubts`."""
    data = members["data"]
    data = base64.b64decode(data) if isinstance(data, str) else np.asarray(data).astype(np.uint8, copy=False).tobytes()
    if not data:
        return None
    return _raw(members, data, doubts) if "step" in members else _compressed(members["format"], data, doubts)


def _raw(members: Mapping[str, Any], data: bytes, doubts: set[str]) -> Array:
    encoding = members["encoding"].lower()
    dtype, channels = _layout(encoding, doubts)
    height, width, step = (int(members[name]) for name in ("height", "width", "step"))
    used = width * channels * dtype.itemsize
    if not 0 < used <= step or len(data) != height * step:
        raise ValueError(f"{len(data):,} bytes in rows of {step:,} are no {encoding} picture of {width} x {height}")
    rows = np.frombuffer(data, np.uint8).reshape(height, step)[:, :used]
    pixels = rows.view(dtype.newbyteorder(">" if members.get("is_bigendian") else "<")).astype(dtype, copy=False)
    if channels == 1:
        return pixels
    pixels = pixels.reshape(height, width, channels)
    return _swapped(pixels) if encoding.startswith("bgr") else pixels


def _layout(encoding: str, doubts: set[str]) -> tuple[np.dtype[Any], int]:
    """The dtype and the number of channels."""
    if match := re.fullmatch(r"(mono|rgba?|bgra?)(8|16)", encoding):
        return np.dtype(f"uint{match[2]}"), _CHANNELS[match[1]]
    if match := re.fullmatch(r"(8u|8s|16u|16s|32s|32f|64f)c([1-9]?)", encoding):
        kind = {"u": "uint", "s": "int", "f": "float"}[match[1][-1]]
        if match[2] in ("3", "4"):
            doubts.add(f"is {encoding.upper()}, which does not say its colours. The channels keep their order")
        return np.dtype(kind + match[1][:-1]), int(match[2] or 1)
    if match := re.fullmatch(r"bayer_[rgb]{4}(8|16)", encoding):
        doubts.add(f"is {encoding}, and is stored as that mosaic, not as RGB")
        return np.dtype(f"uint{match[1]}"), 1
    if encoding in _PACKED_YUV:
        doubts.add(f"is {encoding}, and is stored as those two channels, not as RGB")
        return np.dtype(np.uint8), 2
    raise ValueError(f"pictures of the encoding {encoding!r:.40} are not read")


def _compressed(format: str, data: bytes, doubts: set[str]) -> Array | PictureFile:
    """`format` is like "rgb8; jpeg compressed bgr8": the camera's encoding, and the one that OpenCV was given."""
    original, _, coding = format.lower().partition(";")
    if re.search(r"rvl|h\.?26[45]|hevc|av1|vp[89]", format.lower()):
        raise ValueError(f"pictures of the format {format!r:.80} are not read")
    if "compresseddepth" in coding and not data.startswith(b"\x89PNG"):
        _, scale, offset = _DEPTH_HEADER.unpack_from(data)
        data = data[_DEPTH_HEADER.size :]
        if original.startswith("32f"):
            inverse = picture(data).astype(np.float32)
            return np.float32(scale) / np.where(inverse == 0, np.float32("nan"), inverse - np.float32(offset))
    is_swapped = "compressed rgb" in coding  # OpenCV takes what it is given for BGR
    if coding and original.startswith(("rgb", "bgr")) and not re.search("compressed (rgb|bgr|mono)", coding):
        doubts.add(f"has the format {format!r:.80}, which does not say the files' channel order. They are taken as is")
    if original.startswith("bayer") and not re.search("compressed (rgb|bgr)", coding):
        doubts.add(f"is {original!r:.40}, and is stored as that mosaic, not as RGB")
    encoding = "png" if data.startswith(b"\x89PNG") else "jpeg"
    if described := describe(data):
        (height, width, channels), dtype = described
        shape = (height, width) if channels == 1 else (height, width, channels)
        if can_encode(encoding, shape, dtype) and not (is_swapped and channels == 4):
            if not data.rstrip(b"\0").endswith(_ENDINGS[encoding]):
                picture(data)  # raises if the file is cut short
            return PictureFile(data, encoding, shape, dtype, is_swapped and channels == 3)
    pixels = picture(data)
    return _swapped(pixels) if is_swapped and pixels.shape[2:] >= (3,) else pixels


def _swapped(pixels: Array) -> Array:
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
