"""Decoding chunks from mapped files into the rows of a batch, with no Python code for a single chunk or row."""

import threading
from collections.abc import Callable
from functools import cache

import numpy as np
import zstandard

from replaystore._arrays import Array, Ints
from replaystore.storage.system.memory import address_of

_SCRATCH_BYTES = 4 << 20
# Follows the chunks. If its one byte comes out, zstd has seen the end of the last chunk, and compared its checksum.
_LAST_FRAME = np.frombuffer(zstandard.compress(b"\0"), np.uint8)
_idle = threading.local()


class _Decoder:
    def __init__(self, size: int) -> None:
        self.context = zstandard.ZstdDecompressor()
        self.scratch = np.empty(size, np.uint8)
        self.address = address_of(self.scratch)


@cache
def _load_kernel() -> Callable[[Ints, int, int], None]:
    from replaystore.storage.columns.zstd.kernels import copy_pieces  # so that only sampling waits for Numba

    return copy_pieces


class Scatter:
    """The plan of one batch. Threads may `run` different chunks of it at once.

    Args:
        frames: the address and the size of each stored chunk. `mapped` keeps them valid.
        edges: chunk k has the rows from `edges[k]` to `edges[k + 1]`.
        rows: the number of each row in its chunk.
        places: the number of each row in `out`, which is contiguous.
    """

    def __init__(
        self,
        frames: Ints,
        mapped: object,
        edges: Ints,
        rows: Ints,
        out: Array,
        places: Ints,
        row_bytes: int,
        chunk_bytes: int,
    ) -> None:
        self._kept = mapped, out  # a task may outlive an interrupted batch
        self._chunk_bytes = chunk_bytes
        self._edges = edges
        self._copy = _load_kernel()
        # Pieces for the kernel. Their offsets are as if all frames lay end to end, and all decoded chunks too.
        self._frames = np.empty((len(frames), 3), np.int64)
        self._frames[:, 0] = frames[:, 0]
        self._frames[:, 1] = frames[:, 1].cumsum() - frames[:, 1]
        self._frames[:, 2] = frames[:, 1]
        chunk_offsets = np.arange(0, len(frames) * chunk_bytes, chunk_bytes)
        self._rows = np.empty((len(rows), 3), np.int64)
        self._rows[:, 0] = chunk_offsets.repeat(edges[1:] - edges[:-1]) + rows * row_bytes
        self._rows[:, 1] = places * row_bytes + address_of(out)
        self._rows[:, 2] = row_bytes

    def run(self, low: int, high: int) -> bool:
        """Decode chunks [low, high), and copy their rows. False if one is damaged."""
        frames = self._frames[low:high]
        origin = frames.item(0, 1)
        decoded = (high - low) * self._chunk_bytes
        start = decoded + 2  # room for the last frame's byte, and for one that is too many. The frames come next
        stop = start + frames.item(-1, 1) + frames.item(-1, 2) - origin
        end = stop + len(_LAST_FRAME)
        decoder: _Decoder | None = vars(_idle).pop("decoder", None)  # removed, since a signal handler may decode too
        if decoder is None or len(decoder.scratch) < end:
            decoder = _Decoder(max(end, _SCRATCH_BYTES))
        scratch = decoder.scratch
        scratch[stop:end] = _LAST_FRAME
        self._copy(frames, 0, decoder.address + start - origin)
        try:
            count = decoder.context.stream_reader(scratch[start:end], read_across_frames=True).readinto(scratch[:start])
        except zstandard.ZstdError:
            return False
        if count != decoded + 1:
            return False
        self._copy(self._rows[self._edges[low] : self._edges[high]], decoder.address - low * self._chunk_bytes, 0)
        if len(scratch) == _SCRATCH_BYTES:
            _idle.decoder = decoder
        return True
