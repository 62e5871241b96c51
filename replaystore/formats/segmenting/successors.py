"""Finds and checks successors: keys that hold another key's value one step later, such as `next_observations`.

Names only suggest such a pair. The pair is stored as one field with an extra row, so the data has to confirm it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._nesting import is_under
from replaystore.errors import ReplayStoreError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.segmenting.names import as_list, is_step_field
from replaystore.formats.source import SourceRows

Meaning = dict[str, str | list[str]]  # field or role -> its source key, or the keys to stack into a vector


class FalseSuccessors(ReplayStoreError):
    """The keys in `args` turned out not to be successors. All episodes need the same fields, so `convert` restarts."""


def by_name(rows: SourceRows, fields: Meaning, excluded: Collection[str]) -> Meaning:
    """For each of `fields`, the keys whose names say that they hold its next value, unless they are `excluded`."""
    found: Meaning = {}
    for target, keys in fields.items():
        if is_step_field(target):
            continue
        later = [rows.successors.get(key, f"next_{key}") for key in as_list(keys)]
        if not all(key in rows.arrays and key not in excluded for key in later):
            continue
        pairs = [(rows.arrays[key], rows.arrays[other]) for key, other in zip(as_list(keys), later, strict=True)]
        are_comparable = all(a.shape == b.shape and lazy.is_numeric(a) and lazy.is_numeric(b) for a, b in pairs)
        if is_under(target, "observations") or are_comparable:
            found[target] = later[0] if isinstance(keys, str) else later
    return found


def jumps(now: ArrayLike, later: ArrayLike, exact: bool = False) -> NDArray[np.int64]:
    """The rows `i` for which `now[i]` differs from `later[i - 1]`.

    >>> jumps(np.array([0, 1, 5, 6]), np.array([1, 2, 6, 7]))
    array([2])
    """
    found = [np.empty(0, np.int64)]
    size = lazy.block_rows(now)
    for start in range(0, now.shape[0] - 1, size):
        stop = min(start + size, now.shape[0] - 1)
        rows = np.asarray(now[start : stop + 1])
        same = _same(rows[:-1], rows[1:], np.asarray(later[start:stop]), exact)
        found.append(start + 1 + np.flatnonzero(~same.all(axis=tuple(range(1, same.ndim)))))
    return np.concatenate(found)


def continues(now: ArrayLike, later: ArrayLike, last_row: int, first_row: int) -> bool:
    """Whether `now[first_row]` equals `later[last_row]`, apart from rounding."""
    before = np.asarray(now[last_row : last_row + 1])
    seen = np.asarray(now[first_row : first_row + 1])
    return bool(_same(before, seen, np.asarray(later[last_row : last_row + 1]), exact=False).all())


def count_within(positions: NDArray[np.int64], stops: Sequence[int]) -> int:
    """How many of `positions` are not an episode's first row."""
    return len(np.setdiff1d(positions, stops)) if len(positions) else 0


def _same(before: NDArray[Any], seen: NDArray[Any], expected: NDArray[Any], exact: bool) -> NDArray[np.bool_]:
    """Where `seen` equals `expected`. Unless `exact`, allow rounding far smaller than the change from `before`."""
    same: NDArray[np.bool_] = (seen == expected) | ((seen != seen) & (expected != expected))
    if exact or seen.dtype.kind != "f" or same.all():
        return same
    with np.errstate(all="ignore"):
        close = np.isclose(seen, expected, 1e-6, 0)
        if seen.dtype == expected.dtype == np.float64:  # in a timestamp or a map coordinate, 1e-6 is a real change
            step = np.nan_to_num(np.abs(expected - before)).max(axis=tuple(range(1, seen.ndim)), keepdims=True)
            is_rounded = (seen == expected.astype(np.float32)) | (expected == seen.astype(np.float32))
            close &= is_rounded | (np.abs(seen - expected) <= np.maximum(1e-3 * step, 1e-12 * np.abs(seen)))
    same |= close
    return same
