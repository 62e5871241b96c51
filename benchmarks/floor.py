"""The floor: a bare compiled copy of rows that were chosen beforehand, from arrays in RAM into arrays that exist."""

import itertools

import numpy as np

from replaystore.storage.columns import kernels


def copying(arrays_and_rows, size):
    """`arrays_and_rows` pairs each array with how many consecutive rows an item takes from it."""
    rng, count = np.random.default_rng(0), min(len(array) - rows for array, rows in arrays_and_rows)
    targets = [np.empty((size, rows, *array.shape[1:]), array.dtype) for array, rows in arrays_and_rows]
    plans = []
    for _ in range(max(2**20 // size, 1)):
        items = rng.integers(count, size=(1, size))
        plans.append(
            [
                (array.ctypes.data + items * array.strides[0], array.strides[0] * rows, target.ctypes.data)
                for (array, rows), target in zip(arrays_and_rows, targets, strict=True)
            ]
        )
    turns = itertools.cycle(plans)

    def copy(alive=(arrays_and_rows, targets)):
        for arguments in next(turns):
            kernels.copy(*arguments)

    return copy
