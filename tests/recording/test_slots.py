import itertools

import numpy as np
import pytest

from replaystore import ReplayStoreError
from replaystore.recording.slots import Slot
from replaystore.schema import DTYPES

WHOLE = [0, 1, -1, 127, 128, 256, 2049, 2**24 + 1, 2**53 + 1, 2**63 - 1, -(2**63)]
REAL = [0.0, 0.1, -0.5, 65504.0, 7e4, 3.4e38, 3.5e38, -1e300, 1e-300, np.inf, np.nan]
SCALARS = [True, np.True_, 2**63, 2**64, np.float32(0.1), np.float16(3), np.uint8(200), *WHOLE, *REAL]
SCALARS += [*np.int64(WHOLE), *np.float64(REAL)]


def outcome(function):
    try:
        return function().tobytes()
    except ReplayStoreError as error:
        return str(error)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_shortcuts_agree_with_the_rule(dtype):
    for rounding, shape, scalar in itertools.product([False, True], [(), (2,)], SCALARS):
        slot = Slot("x", shape, np.dtype(dtype), rounding)
        for value in (scalar, np.array(scalar), np.array([scalar, scalar])):
            quick, slow = outcome(lambda: slot.stack([slot.take(value)])), outcome(lambda: slot.checked(value))  # noqa: B023
            assert quick == slow, (rounding, value)
