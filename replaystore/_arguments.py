"""Checks that refuse a bad argument at once, naming it and its value."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from replaystore.errors import InvalidTypeError, InvalidValueError

T = TypeVar("T")


def integer(name: str, value: Any, minimum: int = 1, maximum: int = 2**62) -> int:
    """`value` as an int in [minimum, maximum]."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, int | np.integer)):
        raise InvalidTypeError(f"{name} must be a whole number, not {value!r}.")
    if not minimum <= value <= maximum:
        bound = f"at least {minimum}" if value < minimum else f"at most {maximum}"
        raise InvalidValueError(f"{name} must be {bound}, not {value}.")
    return int(value)


def real(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """`value` as a float in [minimum, maximum]. NaN is in no range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}.")
    if not minimum <= float(value) <= maximum:
        raise InvalidValueError(f"{name} must be between {minimum} and {maximum}, not {value}.")
    return float(value)


def positive(name: str, value: Any, *, infinite: bool = False) -> float:
    """`value` as a float from a billionth to a billion, as a rate or a number of seconds is."""
    if isinstance(value, numbers.Real) and value <= 0:
        raise InvalidValueError(f"{name} must be more than 0, not {value}.")
    return math.inf if infinite and isinstance(value, float) and value == math.inf else real(name, value, 1e-9, 1e9)


def flag(name: str, value: Any) -> bool:
    """`value` as one bool."""
    if type(value) is bool:
        return value
    value = value.item() if getattr(value, "shape", None) == () else value  # of NumPy, torch or JAX
    if not isinstance(value, int | float) or value not in (0, 1):
        found = f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else f"{value!r:.80}"
        raise InvalidTypeError(f"{name} must be one bool, True or False, not {found}.")
    return bool(value)


def flag_or(name: str, value: Any, word: str) -> Any:
    """`value` as a bool, unless it is the string `word`."""
    return one_of(name, bool(value) if isinstance(value, np.bool_) else value, (True, False, word))


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    """`value`, if it is among `choices`."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise InvalidValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
