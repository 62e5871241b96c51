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
_SCRATCH_BYTES = 4 << 20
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


def decompress_together(frames: Sequence[Bytes], size: int) -> Bytes | None:
    """`decompress`, with the chunks end to end. Pass the result to `recycle` when it is no longer needed."""
    if not hasattr(_contexts, "streamer"):
        _contexts.streamer = zstandard.ZstdDecompressor()
    total = len(frames) * size
    scratch: Bytes | None = vars(_contexts).pop("scratch", None)  # removed, since a signal handler may decode too
    if scratch is None or len(scratch) <= total:
        scratch = np.empty(max(total + 1, _SCRATCH_BYTES), np.uint8)
    out = scratch[: total + 1]
    try:  # the extra byte makes zstd read on, and so verify the last frame's checksum
        count = _contexts.streamer.stream_reader(np.concatenate(frames), read_across_frames=True).readinto(out)
    except zstandard.ZstdError:
        return None
    return out[:total] if count == total else None


def recycle(decoded: Bytes) -> None:
    """Let this thread's next `decompress_together` use the same memory."""
    if decoded.base is not None and len(decoded.base) == _SCRATCH_BYTES:
        _contexts.scratch = decoded.base


def read_index(source: ByteSource, layout: ArrayLayout, shard: int, chunks: int) -> Ints:
    """The offset and size of a shard's first `chunks` chunks, checked to lie in order inside the file."""
    key = layout.key(shard)
    entries = source.read(key, 0, chunks * ENTRY_BYTES).view(np.int64).reshape(-1, 2)
    if not are_valid_entries(layout, entries):
        raise source.damaged(key, "has a wrong index: it is damaged, or another program rewrote it")
    source.require(key, int(entries[-1].sum()))
    return entries


def are_valid_entries(layout: ArrayLayout, entries: Ints) -> bool:
    offsets, sizes = entries.T
    largest = layout.chunk_bytes + layout.chunk_bytes // 128 + 1024  # zstd's output for incompressible bytes
    sane = (offsets >= layout.index_bytes) & (offsets < 1 << 48) & (sizes > 0) & (sizes <= largest)
    return bool(sane.all() and (offsets[1:] >= offsets[:-1] + sizes[:-1]).all())
