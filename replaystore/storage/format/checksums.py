"""The checksums of many short episodes at once."""

import numpy as np
import xxhash

from replaystore._arrays import Bytes, Ints


def of_pieces(data: Bytes, sizes: Ints) -> Ints:
    """`records.checksum` of each of the pieces that lie end to end in `data`."""
    ends = np.cumsum(sizes).tolist()
    pieces = map(data.data.__getitem__, map(slice, [0, *ends], ends))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, pieces), np.uint64, len(sizes)).view(np.int64)
