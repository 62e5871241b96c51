"""Keys that hold another key's value one step later, such as `next_observations`.

Names only suggest such a pair. It is stored as one field with a row more, so the data has to confirm it.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._nesting import is_under
from replaystore.errors import ReplayStoreError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import Array
from replaystore.formats.segmenting.names import as_list
from replaystore.formats.source import SourceRows

Meaning = dict[str, str | list[str]]


class FalseSuccessors(ReplayStoreError):
    """The keys in `args` are not what their names suggest. All episodes must agree, so `convert` starts again."""


def by_name(rows: SourceRows, fields: Meaning, excluded: Collection[str]) -> Meaning:
    """For each of `fields`, the keys whose names say that they hold its next value, unless they are `excluded`."""
    found: Meaning = {}
    for target, keys in fields.items():
        if is_under(target, "actions") or target == "rewards":
            continue
        later = [rows.successors.get(key, f"next_{key}") for key in as_list(keys)]
        if not all(key in rows.arrays and key not in excluded for key in later):
            continue
        if is_under(target, "observations") or _are_alike(rows, as_list(keys), later):
            found[target] = later[0] if isinstance(keys, str) else later
    return found


def _are_alike(rows: SourceRows, keys: Iterable[str], later: Iterable[str]) -> bool:
    pairs = [(rows.arrays[key], rows.arrays[other]) for key, other in zip(keys, later, strict=True)]
    return all(a.shape == b.shape and lazy.is_numeric(a) and lazy.is_numeric(b) for a, b in pairs)


def jumps(now: Array, later: Array, exact: bool = False) -> NDArray[np.int64]:
    """The rows of `now` that differ from the row before in `later`.

    >>> jumps(np.array([0, 1, 5, 6]), np.array([1, 2, 6, 7]))
    array([2])
    """
    found = [np.empty(0, np.int64)]
    size = lazy.block_rows(now)
    for start in range(0, now.shape[0] - 1, size):
        stop = min(start + size, now.shape[0] - 1)
        rows = np.asarray(now[start : stop + 1])
        same = _same(rows[:-1], rows[1:], np.asarray(later[start:stop]), exact)
        found.append(start + 1 + np.flatnonzero(~same.all(axis=_row_axes(same))))
    return np.concatenate(found)


def continues(now: Array, later: Array, last_row: int, first_row: int) -> bool:
    """Whether `first_row` holds the value that `later` gives as following `last_row`."""
    before = np.asarray(now[last_row : last_row + 1])
    seen = np.asarray(now[first_row : first_row + 1])
    return bool(_same(before, seen, np.asarray(later[last_row : last_row + 1]), exact=False).all())


def count_within(positions: NDArray[np.int64], stops: Sequence[int]) -> int:
    """How many of `positions` are not an episode's first row."""
    return len(np.setdiff1d(positions, stops)) if len(positions) else 0


def _same(before: NDArray[Any], seen: NDArray[Any], expected: NDArray[Any], exact: bool) -> NDArray[np.bool_]:
    """Where `seen` is `expected`. Unless `exact`, it may differ by rounding, if that is far less than the step."""
    same: NDArray[np.bool_] = (seen == expected) | ((seen != seen) & (expected != expected))
    if exact or seen.dtype.kind != "f" or same.all():
        return same
    with np.errstate(all="ignore"):
        close = np.isclose(seen, expected, 1e-6, 0)
        if seen.dtype == expected.dtype == np.float64:  # a millionth of a time stamp or a map coordinate is no rounding
            step = np.nan_to_num(np.abs(expected - before)).max(axis=_row_axes(seen), keepdims=True)
            is_rounded = (seen == expected.astype(np.float32)) | (expected == seen.astype(np.float32))
            close &= is_rounded | (np.abs(seen - expected) <= np.maximum(1e-3 * step, 1e-12 * np.abs(seen)))
    agrees: NDArray[np.bool_] = same | close
    return agrees


def _row_axes(rows: NDArray[Any]) -> tuple[int, ...]:
    return tuple(range(1, rows.ndim))
