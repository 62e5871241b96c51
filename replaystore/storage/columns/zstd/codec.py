"""Compressing and decompressing chunks, and reading the shard index that locates them."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import zstandard

from replaystore._arrays import Bytes, Ints
from replaystore.storage.format.layout import ENTRY_BYTES, ArrayLayout
from replaystore.storage.sources.base import ByteSource

LEVEL = 3
NO_ENTRIES: Ints = np.empty((0, 2), np.int64)
_SIZE_NOT_STATED = -1
_contexts = threading.local()  # zstd's contexts are expensive to create, and are not thread-safe


def compress(chunk: Bytes) -> bytes:
    if not hasattr(_contexts, "compressor"):
        _contexts.compressor = zstandard.ZstdCompressor(level=LEVEL, write_checksum=True)
    frame: bytes = _contexts.compressor.compress(chunk)
    return frame


def decompress(frames: Sequence[Any], size: int) -> list[Bytes] | None:
    """The chunks in `frames`, or None if one is damaged. No frame can make it allocate more than `size` bytes."""
    if not hasattr(_contexts, "decompressor"):
        _contexts.decompressor = zstandard.ZstdDecompressor()
    chunks = []
    try:
        for frame in frames:
            if zstandard.frame_content_size(frame) not in (size, _SIZE_NOT_STATED):  # zstd allocates that size
                return None
            chunk = _contexts.decompressor.decompress(frame, max_output_size=size, allow_extra_data=False)
            if len(chunk) != size:
                return None
            chunks.append(np.frombuffer(chunk, np.uint8))
    except zstandard.ZstdError:
        return None
    return chunks


def read_index(source: ByteSource, layout: ArrayLayout, shard: int, chunks: int, known: Ints = NO_ENTRIES) -> Ints:
    """The offset and size of a shard's first `chunks` chunks, checked to lie in order inside the file.

    `known` are the first of them, which are not read or checked again.
    """
    key = layout.key(shard)
    new = source.read(key, len(known) * ENTRY_BYTES, (chunks - len(known)) * ENTRY_BYTES)
    entries = np.concatenate([known, new.view(np.int64).reshape(-1, 2)])
    if not are_valid_entries(layout, entries[max(len(known) - 1, 0) :]):
        raise source.damaged(key, "has a wrong index: it is damaged, or another program rewrote it")
    source.require(key, int(entries[-1].sum()))
    return entries


def are_valid_entries(layout: ArrayLayout, entries: Ints) -> bool:
    offsets, sizes = entries.T
    largest = layout.chunk_bytes + layout.chunk_bytes // 128 + 1024  # zstd's output for incompressible bytes
    sane = (offsets >= layout.index_bytes) & (offsets < 1 << 48) & (sizes > 0) & (sizes <= largest)
    return bool(sane.all() and (offsets[1:] >= offsets[:-1] + sizes[:-1]).all())
