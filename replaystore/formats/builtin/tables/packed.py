"""The columns that RLlib packs: base64 of a pickle, compressed with LZ4 or not. They are never unpacked."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared.one_episode import is_dropped
from replaystore.formats.log import listed
from replaystore.formats.options import ReadOptions

_PACKED = re.compile(r"(BCJNG|gA[SW]V|gA[JN]j)[A-Za-z0-9+/]{19}")


def refuse_packed(cells: Mapping[str, Any], options: ReadOptions) -> None:
    """Raise if any of these cells, by their keys, is packed and wanted."""
    starts = {key: cell[:24] for key, cell in cells.items() if isinstance(cell, str | bytes)}
    texts = {key: cell.decode("latin-1") if isinstance(cell, bytes) else cell for key, cell in starts.items()}
    if keys := [key for key, text in texts.items() if _PACKED.match(text) and not is_dropped(key, options)]:
        flags = " ".join(f"--column {shlex.quote(f'{key}=')}" for key in keys)
        raise InvalidValueError(
            f"The values of {listed(keys)} are pickles that RLlib packed, which are never loaded since they could run "
            "any code. Record with output_compress_columns=[]. Or, if you trust the file, unpack them with RLlib and "
            f"pass the arrays to convert as a dict. If you do not need them, use {flags}"
        )
