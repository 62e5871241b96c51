"""Copying rows between contiguous arrays in memory. Only many rows are worth a kernel, and so the wait for Numba."""

import numpy as np

from replaystore._arrays import Array, Bytes, Ints
from replaystore.storage.columns.stored import load_kernels

MANY = 128


def _bytes(array: Array) -> Bytes:
    return array.ravel().view(np.uint8)


def put_rows(target: Array, rows: Ints, values: Array) -> None:
    """`target[rows] = values`. The rows must exist."""
    if len(rows) < MANY or target.dtype.kind == "T":
        target[rows] = values
        return
    if values.shape != rows.shape + target.shape[1:]:
        raise ValueError(f"{len(rows)} rows of {target.shape[1:]} cannot come from an array of {values.shape}.")
    load_kernels().put_rows(_bytes(target), rows, _bytes(values.astype(target.dtype, copy=False)), target.strides[0])


def move_runs(target: Array, to: Ints, source: Array, starts: Ints, counts: Ints) -> None:
    """Copy runs of rows, in order, between arrays of the same kind of row. The rows must exist, and may overlap."""
    if len(starts) < MANY or target.dtype.kind == "T":
        for at, start, count in zip(to.tolist(), starts.tolist(), counts.tolist(), strict=True):
            target[at : at + count] = source[start : start + count]
    else:
        load_kernels().move_runs(_bytes(target), to, _bytes(source), starts, counts, target.strides[0])
