"""The checksums of many pieces at once are the library's."""

import numpy as np
import pytest

from replaystore.storage.format import checksums, records


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("sizes", [range(1, 1025), range(1020, 1030), range(5)], ids=str)
def test_every_length(sizes, compiled):
    sizes = np.array(sizes)
    random = np.random.default_rng(0).integers(0, 256, sizes.sum(), np.uint8)
    for data in (random, np.zeros_like(random), np.full_like(random, 255)):
        expected = [records.checksum([piece]) for piece in np.split(data, np.cumsum(sizes)[:-1])]
        assert checksums.of_pieces(data, sizes, compiled).tolist() == expected
