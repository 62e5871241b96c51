"""Convert arrays to strict JSON and back. The JSON may come from an untrusted store, so all of it is checked."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from replaystore._messages import counted
from replaystore.errors import InvalidValueError


def read_only_copy(values: ArrayLike, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    array = np.array(values, dtype=dtype)
    array.flags.writeable = False
    return array


def to_list(array: NDArray[Any]) -> list[Any]:
    """The values in a flat list, with None for those that JSON cannot hold."""
    return [value if math.isfinite(value) else None for value in array.ravel().tolist()]


def malformed_error(key: str, expected: str, found: Any) -> InvalidValueError:
    return InvalidValueError(f"Expected {expected} for {key!r:.80}, but found {found!r:.80}. Pass what to_dict() gave.")


def read_entry(plain: Any, key: str, *types: type) -> Any:
    """`plain[key]`, which must be of one of these types, if any are given."""
    if not isinstance(plain, Mapping) or key not in plain:
        raise malformed_error(key, "a dict with an entry", plain)
    if types and not isinstance(plain[key], types):
        raise malformed_error(key, " or ".join(kind.__name__ for kind in types), plain[key])
    return plain[key]


def read_dict(plain: Any, key: str) -> Mapping[str, Any]:
    """`plain[key]`, a dict with text for keys."""
    entries: Mapping[str, Any] = read_entry(plain, key, Mapping)
    if not all(isinstance(name, str) for name in entries):
        raise malformed_error(key, "names as keys", list(entries))
    return entries


def relative_entry(relative: bool | None) -> dict[str, bool | None]:
    """Nothing for stored values, so that their JSON is the same as in the first release."""
    return {} if relative is False else {"relative": relative}


def read_relative(plain: Mapping[str, Any]) -> bool | None:
    """The inverse of `relative_entry`."""
    relative: bool | None = "relative" in plain and read_entry(plain, "relative", bool, type(None))
    return relative


def read_shape(plain: Any) -> tuple[int, ...]:
    shape = read_entry(plain, "shape", list)
    are_sizes = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
    if not are_sizes or math.prod(size or 1 for size in shape) >= 2**48:
        raise malformed_error("shape", "a list of sizes", shape)
    return tuple(shape)


def read_counts(plain: Any, key: str, shape: tuple[int, ...]) -> NDArray[np.int64]:
    values = read_entry(plain, key, list)
    if len(values) != math.prod(shape) or not all(type(value) is int and 0 <= value < 2**62 for value in values):
        raise malformed_error(key, counted(math.prod(shape), "count"), values)
    return np.array(values, np.int64).reshape(shape)


def read_floats(plain: Any, key: str, shape: tuple[int, ...], null: float | None = None) -> NDArray[np.float64]:
    """The inverse of `to_list`. None is read as `null`, and refused if that is not given."""
    values = read_entry(plain, key, list)
    largest = float(np.finfo(np.float64).max)
    given = values if null is None else [value for value in values if value is not None]
    are_finite = all(type(value) in (int, float) and abs(value) <= largest for value in given)
    if len(values) != math.prod(shape) or not are_finite:
        raise malformed_error(key, counted(math.prod(shape), "finite number"), values)
    return np.array([null if value is None else value for value in values], np.float64).reshape(shape)
