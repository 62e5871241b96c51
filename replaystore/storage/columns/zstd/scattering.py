"""Decoding chunks from mapped files into the rows of a batch, with no Python code for a single chunk or row.

zstd's checksum is of the decoded bytes, and takes a quarter of the time for a chunk that compresses well. Equal stored
bytes decode alike. So once a chunk has matched its checksum, it is checked by a hash of its far fewer stored bytes.
"""

import threading
from functools import cache
from typing import Any

import numpy as np
import zstandard

from replaystore._arrays import Array, Ints
from replaystore.storage.format.layout import ArrayLayout
from replaystore.storage.system.memory import address_of

_SCRATCH_BYTES = 4 << 20
_STREAMED_BYTES = 8 << 20  # a batch of this size does not stay in a core's cache, so it is written past it
_MIN_HASHED_RATIO = 8  # of a chunk's decoded size to its stored size; below it, the hash would save little
_MAX_VERIFIED = 1 << 21
# Follows the chunks. If its one byte comes out, zstd has seen the end of the last chunk, and compared its checksum.
_LAST_FRAME = np.frombuffer(zstandard.compress(b"\0"), np.uint8)
_idle = threading.local()


class _Decoder:
    def __init__(self, size: int) -> None:
        self.context = zstandard.ZstdDecompressor()
        self.scratch = np.empty(size, np.uint8)
        self.address = address_of(self.scratch)


@cache
def _load_kernels() -> Any:
    from replaystore.storage.columns.zstd import kernels  # so that only sampling waits for Numba

    return kernels


def verified_table(chunks: int, older: Ints | None) -> Ints:
    """Room for the hashes of so many verified chunks, each at its number modulo the length. `older` may still do."""
    length = min(1 << chunks.bit_length(), _MAX_VERIFIED)
    return np.zeros(length, np.int64) if older is None or len(older) < length else older


class Scatter:
    """The plan of one batch. Threads may `run` different chunks of it at once.

    Args:
        chunks: the address, the stored size and the number of each chunk. `mapped` keeps the addresses valid.
        verified: the column's `verified_table`.
        edges: chunk k has the `rows` from `edges[k]` to `edges[k + 1]`.
        places: for each of `rows`, its number in `out`, which is contiguous.
    """

    def __init__(
        self,
        layout: ArrayLayout,
        chunks: Ints,
        mapped: object,
        verified: Ints,
        edges: Ints,
        rows: Ints,
        out: Array,
        places: Ints,
    ) -> None:
        self._chunk_bytes = layout.chunk_bytes
        self._row_bytes = layout.row_bytes
        self._chunks = chunks
        self._kept = mapped, out  # a task may outlive an interrupted batch
        self._verified = verified
        self._edges = edges
        self._is_streamed = out.nbytes >= _STREAMED_BYTES
        self._kernels = _load_kernels()
        self._stored_ends = chunks[:, 1].cumsum()
        chunk_starts = np.arange(0, len(chunks) * layout.chunk_rows, layout.chunk_rows).repeat(edges[1:] - edges[:-1])
        self._rows = np.empty((len(rows), 2), np.int64)  # the offset in all decoded chunks, and the address in `out`
        self._rows[:, 0] = (chunk_starts + rows % layout.chunk_rows) * layout.row_bytes
        self._rows[:, 1] = places * layout.row_bytes + address_of(out)

    def run(self, low: int, high: int) -> bool:
        """Decode chunks [low, high), and copy their rows. False if one is damaged."""
        chunks = self._chunks[low:high]
        decoded = len(chunks) * self._chunk_bytes
        start = decoded + 2  # room for the last frame's byte, and for one that is too many. The frames come next
        stored = self._stored_ends.item(high - 1) - (self._stored_ends.item(low - 1) if low else 0)
        needed = start + stored + len(_LAST_FRAME)
        decoder: _Decoder | None = vars(_idle).pop("decoder", None)  # removed, since a signal handler may decode too
        if decoder is None or len(decoder.scratch) < needed:
            decoder = _Decoder(max(needed, _SCRATCH_BYTES))
        scratch = decoder.scratch
        hashes = np.zeros(len(chunks), np.int64)
        max_hashed = self._chunk_bytes // _MIN_HASHED_RATIO
        stop = self._kernels.pack_frames(chunks, scratch, start, self._verified, max_hashed, hashes)
        frames = scratch[start : stop + len(_LAST_FRAME)]
        frames[stop - start :] = _LAST_FRAME
        try:
            count = decoder.context.stream_reader(frames.data, read_across_frames=True).readinto(scratch[:start])
        except zstandard.ZstdError:
            return False
        if count != decoded + 1:
            return False
        rows = self._rows[self._edges[low] : self._edges[high]]
        shift = decoder.address - low * self._chunk_bytes
        self._kernels.copy_rows(rows, shift, self._row_bytes, self._is_streamed, chunks, self._verified, hashes)
        if len(scratch) == _SCRATCH_BYTES:
            _idle.decoder = decoder
        return True
