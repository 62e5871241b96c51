"""The `resize=` argument of samplers and of `save`."""

from collections.abc import Mapping
from typing import Any

from replaystore import _arguments as check
from replaystore._nesting import expand, flatten
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.schema import MAX_PICTURE_SIDE, Field, is_image

Size = tuple[int, int]  # height and width


def picture_sizes(fields: Mapping[str, Field], resize: Any) -> dict[str, Size]:
    """The new size of each field that `resize` covers, for `Column.resized`.

    `resize` is a size for all pictures, or a dict of sizes by field or group. A field's own size wins over its group's.
    """
    if resize is None:
        return {}
    sizes: dict[str, Size] = {}
    by_name = flatten(resize) if isinstance(resize, Mapping) else {None: resize}
    for name, size in sorted(by_name.items(), key=lambda item: len(item[0] or "")):
        covered = list(fields) if name is None else expand(name, fields)
        pictures = [path for path in covered if is_image(fields[path].shape, fields[path].dtype)]
        if not pictures:
            found = ", ".join(f"{path} {list(fields[path].shape)}" for path in covered)
            raise InvalidValueError(f"resize applies to pictures, and there is none among: {found:.300}.")
        sizes |= dict.fromkeys(pictures, _checked_size(size))
    return dict(sorted(sizes.items()))


def _checked_size(size: Any) -> Size:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise InvalidTypeError(f"resize takes (height, width), or a dict of those by field, not {size!r:.80}.")
    height, width = (check.integer("A side in resize", side, 1, MAX_PICTURE_SIDE) for side in size)
    return height, width
