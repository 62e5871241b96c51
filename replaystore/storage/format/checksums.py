"""The checksums of many short episodes at once."""

import sys

import numpy as np
import xxhash

from replaystore._arrays import Bytes, Ints

MIN_COMPILED_EPISODES = 20_000  # in a commit. A smaller one does not wait for Numba to load
_MAX_COMPILED_BYTES = 1024


def is_worth_compiling(episodes: int) -> bool:
    """A process that samples has loaded Numba already, and so gains from smaller commits too."""
    return episodes * (10 if "numba" in sys.modules else 1) >= MIN_COMPILED_EPISODES


def of_pieces(data: Bytes, sizes: Ints, compiled: bool = False) -> Ints:
    """`records.checksum` of each of the pieces that lie end to end in `data`. `compiled` allows the use of a kernel."""
    if compiled and 0 < sizes.min() <= sizes.max() <= _MAX_COMPILED_BYTES and sizes.sum() == len(data):
        from replaystore.storage.format.xxh3 import hash_pieces

        data = data.view()
        data.flags.writeable = False  # so that one compiled version serves every array
        return hash_pieces(data, sizes).view(np.int64)
    ends = np.cumsum(sizes).tolist()
    pieces = map(data.data.__getitem__, map(slice, [0, *ends], ends))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64, len(sizes)).view(np.int64)
