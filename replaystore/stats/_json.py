"""Arrays to strict JSON and back. What comes back may be a stranger's, so all of it is checked."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from replaystore._messages import counted
from replaystore.errors import InvalidValueError


def frozen(values: ArrayLike, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """A read-only copy."""
    array = np.array(values, dtype=dtype)
    array.flags.writeable = False
    return array


def listed(array: NDArray[Any]) -> list[Any]:
    """The values in a flat list, with None for those that JSON cannot hold."""
    return [value if math.isfinite(value) else None for value in array.ravel().tolist()]


def malformed(key: str, expected: str, found: Any) -> InvalidValueError:
    return InvalidValueError(f"Expected {expected} for {key!r:.80}, but found {found!r:.80}. Pass what to_dict() gave.")


def entry(plain: Any, key: str, *kinds: type) -> Any:
    """`plain[key]`, which must be of one of these kinds."""
    if not isinstance(plain, Mapping) or key not in plain:
        raise malformed(key, "a dict with an entry", plain)
    if not isinstance(plain[key], kinds):
        raise malformed(key, " or ".join(kind.__name__ for kind in kinds), plain[key])
    return plain[key]


def named(plain: Any, key: str) -> Mapping[str, Any]:
    """`plain[key]`, a dict with text for keys."""
    entries: Mapping[str, Any] = entry(plain, key, Mapping)
    if not all(isinstance(name, str) for name in entries):
        raise malformed(key, "names as keys", list(entries))
    return entries


def shape_in(plain: Any) -> tuple[int, ...]:
    shape = entry(plain, "shape", list)
    sizes = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
    if not sizes or math.prod(size or 1 for size in shape) >= 2**48:
        raise malformed("shape", "a list of sizes", shape)
    return tuple(shape)


def counts_in(plain: Any, key: str, shape: tuple[int, ...]) -> NDArray[np.int64]:
    values = entry(plain, key, list)
    if len(values) != math.prod(shape) or not all(type(value) is int and 0 <= value < 2**62 for value in values):
        raise malformed(key, counted(math.prod(shape), "count"), values)
    return np.array(values, np.int64).reshape(shape)


def floats_in(plain: Any, key: str, shape: tuple[int, ...], null: float | None = None) -> NDArray[np.float64]:
    """The inverse of `listed`. None is read as `null`, and refused if that is not given."""
    values = entry(plain, key, list)
    largest = float(np.finfo(np.float64).max)
    fine = (
        null is not None if value is None else type(value) in (int, float) and abs(value) <= largest for value in values
    )
    if len(values) != math.prod(shape) or not all(fine):
        raise malformed(key, counted(math.prod(shape), "finite number"), values)
    return np.array([null if value is None else value for value in values], np.float64).reshape(shape)
