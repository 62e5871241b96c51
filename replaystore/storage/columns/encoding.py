"""The interface between storage and an encoding. To add an encoding, define one and `register` it."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from replaystore.storage.columns.appender import Appender
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.format.layout import ENCODINGS, ArrayLayout, EncodingSpec
from replaystore.storage.format.root import Root
from replaystore.storage.sources.base import ByteSource
from replaystore.storage.sources.folder import Folder


@dataclass(frozen=True)
class Encoding(EncodingSpec):
    """One way to store the rows of an array: its layout, and the classes that read and append them."""

    column: type[StoredColumn]
    appender: type[Appender]


def register(encoding: Encoding) -> None:
    """Accept the encoding's name in `compression=`, and in the stores that are opened."""
    ENCODINGS[encoding.name] = encoding


def open_column(source: ByteSource, root: Root, array: str) -> StoredColumn:
    return _encoding_of(root, array).column(source, root, array)


def open_appender(folder: Folder, root: Root, array: str, durable: bool) -> Appender:
    return _encoding_of(root, array).appender(folder, root.layouts[array], root.extent(array)[1], durable)


def appender_from(folder: Folder, layout: ArrayLayout, start: int) -> Appender:
    """An unsynced appender for a new array whose first row is `start`. The rows before it in its shard are zeros."""
    appender = cast(Encoding, ENCODINGS[layout.encoding]).appender(
        folder, layout, start - start % layout.shard_rows, False
    )
    while appender.end < start:
        appender.add(np.zeros((min(start - appender.end, layout.chunk_rows), *layout.shape), layout.dtype))
    return appender


def _encoding_of(root: Root, array: str) -> Encoding:
    return cast(Encoding, ENCODINGS[root.layouts[array].encoding])
