"""Compares fields with their successors: keys that hold the value one step later, such as `next_observations`.

Names only suggest such a pair. The pair is stored as one field with an extra row, so the data has to confirm it.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._nesting import is_under
from replaystore.errors import ReplayStoreError
from replaystore.formats.containers import lazy
from replaystore.formats.segmenting.columns import Columns


class FalseSuccessors(ReplayStoreError):
    """The keys in `args` turned out not to be successors. All episodes need the same fields, so `convert` restarts."""


def jumps(columns: Columns, path: str) -> NDArray[np.int64]:
    """The rows in which a field differs from its successor in the row before. A guessed pair must match exactly."""
    differs = partial(_differs, exact=path not in columns.stated_successors)
    return lazy.compare_with_previous(columns.fields[path], differs, columns.successors[path])


def observations_continue(columns: Columns, last_row: int, first_row: int) -> bool | None:
    """Whether `first_row` holds the next observation of `last_row`. None if there are no next observations."""
    pairs = [(columns.fields[p], later) for p, later in columns.successors.items() if is_under(p, "observations")]
    last = slice(last_row, last_row + 1)
    for now, later in pairs:
        before = np.asarray(now[last])
        if _differs(np.asarray(now[first_row : first_row + 1]), before, np.asarray(later[last]), exact=False).any():
            return False
    return True if pairs else None


def _differs(seen: NDArray[Any], before: NDArray[Any], expected: NDArray[Any], exact: bool) -> NDArray[np.bool_]:
    """Where `seen` is not `expected`. Unless `exact`, allow rounding far smaller than the change from `before`."""
    both_nan = (seen != seen) & (expected != expected)
    differs: NDArray[np.bool_] = (seen != expected) & ~both_nan
    if exact or seen.dtype.kind != "f" or not differs.any():
        return differs
    with np.errstate(all="ignore"):
        close = np.isclose(seen, expected, 1e-6, 0)
        if seen.dtype == expected.dtype == np.float64:  # in a timestamp or a map coordinate, 1e-6 is a real change
            step = np.nan_to_num(np.abs(expected - before)).max(axis=tuple(range(1, seen.ndim)), keepdims=True)
            is_rounded = (seen == expected.astype(np.float32)) | (expected == seen.astype(np.float32))
            close &= is_rounded | (np.abs(seen - expected) <= np.maximum(1e-3 * step, 1e-12 * np.abs(seen)))
    differs &= ~close
    return differs
