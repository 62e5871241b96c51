"""What a field is, and which fields a store may have."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from replaystore._nesting import MAX_DEPTH
from replaystore.errors import InvalidTypeError, InvalidValueError

MAX_FIELDS = 1024
MAX_AXES = 8
MAX_ROW_BYTES = 256 << 20
MAX_NAME_BYTES = 240
MAX_TEXT_BYTES = 1 << 20
MAX_PICTURE_SIDE = 8192

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
TEXT = np.dtypes.StringDType()
# The compressions whose rows are files, and for pictures the (dtype, channels) that each can hold.
ENCODED = {
    "video": {("uint8", 1), ("uint8", 3)},
    "jpeg": {("uint8", 1), ("uint8", 3)},
    "png": {("uint8", 1), ("uint8", 3), ("uint8", 4), ("uint16", 1)},
    "text": set(),
}
KIND_OF_GROUP = {"observations": "state", "actions": "step", "rewards": "step"}
# Keys that are not fields. No field may have one of these names.
ITEM_KEYS = frozenset({"discounts", "terminations", "truncations", "valid", "valid_states", "index", "episode_id", "t"})
BATCH_KEYS = ITEM_KEYS | {"relabeled", "weights", "source"}  # added by Hindsight, Prioritized and Mix
EPISODE_KEYS = frozenset({"terminated", "truncated", "resumed", "split", "metadata"})
RESERVED = BATCH_KEYS | EPISODE_KEYS | {"next_observations"}
SEQUENCE_KEYS = ("is_first", "is_last", "is_terminal")  # added by Sequences, which does not read fields so named
FEATURE_MASK = "feature_mask"  # the group that `pad_features` adds
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-")


@dataclass(frozen=True)
class Field:
    """One recorded quantity. An episode of T steps has T+1 rows of a "state" field and T of a "step" field."""

    name: str
    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    compression: str

    def __repr__(self) -> str:
        return f"Field({self.name!r}, {self.kind}, {dtype_name(self.dtype)}{list(self.shape)}, {self.compression})"


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """The name in a root and in messages. It is cached, since `dtype.name` would be much of a commit's cost."""
    return "string" if dtype == TEXT else dtype.name


def is_text(field: Field) -> bool:
    return field.dtype == TEXT


def is_encoded(field: Field) -> bool:
    """Whether the field's rows are stored as files: clips, pictures or texts."""
    return field.compression in ENCODED


def can_encode(compression: str, row_shape: Sequence[int], dtype: np.dtype[Any]) -> bool:
    """
    >>> can_encode("video", (48, 64, 3), np.dtype("uint8")), can_encode("video", (3, 48, 64), np.dtype("uint8"))
    (True, False)
    """
    if compression == "text" or dtype == TEXT:
        return compression == "text" and dtype == TEXT and not row_shape
    if compression not in ENCODED:
        return True
    is_picture = len(row_shape) in (2, 3) and max(row_shape) <= MAX_PICTURE_SIDE
    return is_picture and (dtype.name, (*row_shape, 1)[2]) in ENCODED[compression]


def row_bytes(field: Field) -> int:
    return math.prod(field.shape) * field.dtype.itemsize


def is_image(row_shape: Sequence[int], dtype: DTypeLike) -> bool:
    """Whether a row is a picture: grey, with its channels first or last, or a stack of such frames.

    Bytes are a picture from 8 x 8 on. Other types need more evidence, since they are as often matrices: 16 x 16 with
    1, 3 or 4 channels, or else 32 x 32 and no more than four times as long as wide.

    >>> is_image((84, 84), "uint8"), is_image((3, 96, 96), "float32"), is_image((4, 64, 64, 3), "uint8")
    (True, True, True)
    >>> is_image((128,), "uint8"), is_image((1024, 3), "float32"), is_image((77, 512), "float32")
    (False, False, False)
    """
    shape = tuple(row_shape)
    if not 2 <= len(shape) <= 4:
        return False
    channels_last = has_channels_last(shape)
    short, long = sorted(shape[-3:-1] if channels_last else shape[-2:])
    if np.dtype(dtype) == np.uint8:
        return short >= 8
    if len(shape) > 2 and shape[-1 if channels_last else -3] in (1, 3, 4):
        return short >= 16
    return short >= 32 and long <= 4 * short


def has_channels_last(row_shape: Sequence[int]) -> bool:
    """Whether the last axis of a picture holds its channels, and not its columns."""
    return len(row_shape) >= 3 and row_shape[-1] <= max(4, min(row_shape[-3:-1]) - 1)


def storable_dtype(name: str, dtype: Any) -> np.dtype[Any]:
    """`dtype` in this machine's byte order, if a store can hold it."""
    try:
        found = None if dtype is None else dtype_name(np.dtype(dtype))
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found == "string":
        return TEXT
    if found not in DTYPES:
        raise InvalidTypeError(
            f"Field {name!r} has dtype {dtype!s:.60}, but fields hold text, or bools, integers or floats of up to 64 "
            "bits. Decode bytes as text, and put other objects in the episode's metadata."
        )
    result: np.dtype[Any] = np.dtype(found)
    return result


def array_name(path: str) -> str:
    """The Zarr array that holds a field: safe as a file name and in a URL, and distinct for distinct paths.

    >>> array_name("observations/left cam"), array_name("_x.y"), array_name("state")
    ('observations.left=20cam', '=5Fx=2Ey', 'state=')
    """
    raw = path.encode(errors="surrogatepass")
    name = "".join(chr(byte) if byte in _PLAIN else "." if byte == ord("/") else f"={byte:02X}" for byte in raw)
    if name.startswith("_"):  # the store's own arrays start so
        name = "=5F" + name[1:]
    return name + "=" if name.lower() in ("state", "step", "zarr.json") else name


def check_names(paths: Collection[str]) -> None:
    """Refuse a set of field paths that could not be stored, or not be returned as one nested batch."""
    if len(paths) > MAX_FIELDS:
        raise InvalidValueError(f"A store holds up to {MAX_FIELDS} fields, not {len(paths)}. Join some into arrays.")
    seen: dict[str, str] = {}
    for path in paths:
        if len(path) > MAX_NAME_BYTES or len(array_name(path)) > MAX_NAME_BYTES:
            raise InvalidValueError(f"The field name {path!r:.60} is over {MAX_NAME_BYTES} bytes. Shorten it.")
        parts = path.split("/")
        if not all(parts) or len(parts) > MAX_DEPTH:
            raise InvalidValueError(f"A field name has 1 to {MAX_DEPTH} parts, none of them empty; {path!r} does not.")
        if parts[0] in ("truncated", "truncations", "terminations"):
            raise InvalidValueError(
                f"{parts[0]!r} cannot be a field. Give terminated=True or False, once for the episode: "
                "one that did not terminate was truncated."
            )
        if parts[0] == "next_observations":
            raise InvalidValueError("'next_observations' cannot be a field. Give T+1 observations for T steps instead.")
        if parts[0] in RESERVED:
            raise InvalidValueError(f"{parts[0]!r} is a key that batches or episodes use. Give the field another name.")
        if path.lower() in seen:
            raise InvalidValueError(f"The fields {seen[path.lower()]!r} and {path!r} differ only in case. Rename one.")
        seen[path.lower()] = path
    for path in paths:
        group = path
        while group := group.rpartition("/")[0]:
            if seen.get(group.lower()) == group:
                raise InvalidValueError(f"{group!r} cannot be both an array and the group of {path!r}. Rename one.")


def check_field(field: Field) -> None:
    """Refuse a field past the limits, or one that contradicts what its name means."""
    if len(field.shape) > MAX_AXES or not 0 < row_bytes(field) <= MAX_ROW_BYTES:
        raise InvalidValueError(
            f"A row has up to {MAX_AXES} axes and from 1 byte to {MAX_ROW_BYTES >> 20} MiB, but {field.name!r} has "
            f"rows of shape {field.shape}, {row_bytes(field):,} bytes. Is time its first axis?"
        )
    if not can_encode(field.compression, field.shape, field.dtype):
        raise _cannot_encode(field)
    group = field.name.partition("/")[0]
    if field.kind != KIND_OF_GROUP.get(group, field.kind):
        raise InvalidValueError(f"{field.name!r} cannot be a {field.kind} field.")
    if (field.name, field.shape) == ("rewards", ()) and field.dtype.name != "float64":
        raise InvalidValueError(
            f"rewards are stored as float64, not {dtype_name(field.dtype)}. To make them from another field, use "
            'writer.add_field("rewards", ...).'
        )
    if group == "rewards" and (field.name, field.shape) != ("rewards", ()):
        raise InvalidValueError(
            f"rewards must be one number per step, but {field.name!r} has rows of shape {field.shape}. "
            "Store further reward terms as fields of their own."
        )


def _cannot_encode(field: Field) -> InvalidValueError:
    rows = f"{field.name!r} has rows of {dtype_name(field.dtype)}{list(field.shape)}"
    if is_text(field) or field.compression == "text":
        return InvalidValueError(f'A text field has one string a row, and the compression "text", but {rows}.')
    kinds = " or ".join(f"{dtype}[height, width, {channels}]" for dtype, channels in sorted(ENCODED[field.compression]))
    return InvalidValueError(
        f"{field.compression} holds pictures of {kinds}, up to {MAX_PICTURE_SIDE} pixels a side, but {rows}. "
        f'{_how_to_encode(field)} "zstd" for this field.'
    )


def _how_to_encode(field: Field) -> str:
    """The start of a sentence that says which changes would let the field's encoding hold it."""
    shape = field.shape
    changes = []
    if len(shape) == 3 and not has_channels_last(shape):
        changes.append("put the channels last")
    elif len(shape) == 3 and shape[2] == 4 and field.compression != "png":
        changes.append("drop the alpha channel")
    is_colour = len(shape) == 3 and shape[2 if has_channels_last(shape) else 0] in (3, 4)
    if is_colour and field.dtype != np.uint8:
        changes.append("convert the colours to uint8, from 0 to 255")
    return f"{' and '.join(changes).capitalize()}, or choose" if changes else "Choose"
