"""What a bag's file holds, and bounded reading and decompression of its bytes."""

import bz2
import io
from typing import BinaryIO, NamedTuple

import zstandard

from replaystore._extras import require
from replaystore.formats.containers.files import MAX_BYTES

ZSTD_START = b"\x28\xb5\x2f\xfd"
_BLOCK_BYTES = 1 << 20


class Channel(NamedTuple):
    """A topic and how its messages are coded. `language` is that of `definition`, and empty if there is none."""

    topic: str
    type: str
    encoding: str
    language: str
    definition: str


class Message(NamedTuple):
    channel: Channel
    received: int  # by the recorder, in nanoseconds
    data: bytes


class Extra(NamedTuple):
    """An MCAP file's metadata record, or without `values` an attached file."""

    name: str
    values: dict[str, str] | None


Record = Channel | Message | Extra


class WholeReads:
    """A file whose `read` gives as many bytes as were asked for, or raises."""

    def __init__(self, file: BinaryIO, start: int = 0) -> None:
        self._file = file
        self.left = file.seek(0, io.SEEK_END) - start
        file.seek(start)

    def read(self, size: int) -> bytes:
        if size > self.left:
            raise EOFError("it ends within a record")
        if not 0 <= size <= MAX_BYTES:
            raise ValueError(f"it declares a record of {size:,} bytes")
        self.left -= size
        return self._file.read(size)


def decompress(compression: str, data: bytes) -> bytes:
    stream: io.BufferedIOBase | BinaryIO
    if compression == "zstd":
        stream = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    elif compression == "lz4":
        stream = require("lz4.frame", "ros").open(io.BytesIO(data))
    elif compression == "bz2":
        stream = bz2.BZ2File(io.BytesIO(data))
    else:
        raise ValueError(f"it has the unknown compression {compression!r:.40}")
    result = io.BytesIO()
    with stream:
        while block := stream.read(_BLOCK_BYTES):
            if result.tell() + len(block) > MAX_BYTES:
                raise ValueError(f"a chunk has over {MAX_BYTES:,} bytes")
            result.write(block)
    return result.getvalue()


def check_count(declared: int, found: int) -> None:
    if declared != found:
        raise ValueError(f"its index counts {declared:,} messages, but it has {found:,}")
