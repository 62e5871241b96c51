"""Decides which of a source's clips and pictures are stored as they are, and which are decoded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaystore._nesting import flatten
from replaystore.formats.containers.lazy import ArrayLike, LazyArray
from replaystore.formats.containers.pictures import Pictures
from replaystore.formats.log import ConversionLog
from replaystore.schema import TEXT, Field
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.records import FRAME
from replaystore.storage.media.rows import EncodedRows

_MAX_DECODED_FRAMES = 8  # on average, to read one frame at random. With more, sampling is slow


class Keeping:
    """`compression` is that of `convert`: what `rs.create` takes, or "keep", for all fields or for one."""

    def __init__(self, compression: Any, dtypes: Any) -> None:
        self.store_compression = _substitute(compression, {"keep": "auto"})
        recoding = _substitute(compression, {"keep": "auto", "auto": "raw"})  # so that "auto" means only "keep"
        self._options = StoreOptions.checked({"compression": recoding, "dtypes": dtypes})
        self.keeps_all = self._options.compression == "auto"

    def rows(self, path: str, array: Any, log: ConversionLog) -> Any:
        """An episode's rows of one field: `EncodedRows` if their files are kept, and otherwise plain values."""
        if not isinstance(array, Pictures | EncodedRows) or array.dtype == TEXT:
            return array
        field = Field(path, "state", array.shape[1:], array.dtype, "raw")
        is_cast = self._options.declared_dtype(path) not in (None, array.dtype.name)
        if is_cast or self._options.chooses_for(field):
            return _decoded(array)
        rows = array.encoded() if isinstance(array, Pictures) else array
        if rows is None:
            text = f"{path!r:.80} has pictures that a store cannot keep as files, so they are decoded, without loss"
            log.found(text, episodes=1)
            return array
        kind = "video" if rows.encoding == "video" else f"{rows.encoding.upper()} files"
        log.found(f"{path!r:.80} is kept as the source's {kind}")
        if rows.encoding == "video" and _decoded_frames(rows) > _MAX_DECODED_FRAMES:
            log.warn(
                f"{path!r:.80} has few keyframes, so reading frames at random is slow",
                "--compression video recodes it for sampling, with some loss. --compression auto decodes it, with "
                "none, into a far larger store.",
                episodes=1,
            )
        return rows


def _substitute(compression: Any, words: dict[str, str]) -> Any:
    if isinstance(compression, Mapping):
        return {path: _substitute(choice, words) for path, choice in flatten(compression).items()}
    return words.get(compression, compression) if isinstance(compression, str) else compression


def _decoded(array: ArrayLike) -> ArrayLike:
    return LazyArray(array.shape, array.dtype, lambda start, stop: array[start:stop])


def _decoded_frames(rows: EncodedRows) -> float:
    """How many frames are decoded, on average, to read one of the rows of a clip."""
    table = rows.packet_table()
    frames = rows.index[:, FRAME]
    return float(np.mean(table.packet_of[frames] - table.start_of[frames])) + 1
