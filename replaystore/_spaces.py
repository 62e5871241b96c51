"""Gymnasium spaces as compact, strict JSON, the form in which a store's `attrs["env"]` keeps them.

    {"type": "Box", "shape": [84, 84], "dtype": "uint8", "low": 0, "high": 255}
    {"type": "Discrete", "dtype": "int64", "n": 4, "start": 0}
    {"type": "MultiDiscrete", "shape": [2], "dtype": "int64", "nvec": [3, 5], "start": 0}
    {"type": "MultiBinary", "shape": [8]}
    {"type": "Text", "min_length": 1, "max_length": 8, "charset": "abc"}
    {"type": "Dict", "spaces": {name: space, ...}}
    {"type": "Tuple", "spaces": [space, ...]}

`low`, `high`, `nvec` and `start` are numbers or nested lists that broadcast to `shape`. JSON has no infinity, so an
open bound is the text "inf" or "-inf". Any other space of strings, such as MiniGrid's missions, is a Text with
no further keys.
"""

import math
import string
from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._extras import require
from replaystore._nesting import MAX_DEPTH
from replaystore.errors import InvalidTypeError, InvalidValueError

MAX_VALUES = 2**26  # in a space that is read, all parts together: Gymnasium allocates its bounds in full
_TYPES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Dict", "Tuple")
_ANY_TEXT: dict[str, Any] = {"min_length": 0, "max_length": 1 << 20, "charset": string.printable}
_DTYPES = {np.dtype(code).name for code in "?bhiqBHIQefd"}


def is_text(space: Any) -> bool:
    """Whether each value of a space is one string."""
    return not space.shape and space.dtype is not None and np.dtype(space.dtype).kind == "U"


def to_json(space: Any) -> dict[str, Any]:
    """
    >>> from gymnasium.spaces import Box
    >>> to_json(Box(0, np.inf, (64, 64)))
    {'type': 'Box', 'shape': [64, 64], 'dtype': 'float32', 'low': 0.0, 'high': 'inf'}
    """
    spaces = require("gymnasium.spaces", "gym")
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {str(name): to_json(part) for name, part in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "dtype": space.dtype.name, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": [int(size) for size in space.shape]}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": int(space.min_length), "max_length": int(space.max_length)}
        return {"type": "Text", **lengths, "charset": "".join(sorted(space.character_set))}
    if is_text(space):
        return {"type": "Text"}
    if isinstance(space, spaces.Box):
        kind, arrays = "Box", {"low": packed(space.low), "high": packed(space.high)}
    elif isinstance(space, spaces.MultiDiscrete):
        kind, arrays = "MultiDiscrete", {"nvec": packed(space.nvec), "start": packed(space.start)}
    else:
        raise InvalidTypeError(
            f"A store holds text and arrays of fixed shape, so spaces must be made of {', '.join(_TYPES)}, "
            f"but one is a {type(space).__name__}. Leave that part out or encode it with a wrapper, such as "
            "gymnasium.wrappers.FilterObservation."
        )
    return {"type": kind, "shape": [int(size) for size in space.shape], "dtype": space.dtype.name, **arrays}


def from_json(description: Any) -> Any:
    """The Gymnasium space that `description` describes. `description` is untrusted: anything malformed is refused.

    >>> from_json({"type": "Discrete", "dtype": "int64", "n": 4, "start": 0})
    Discrete(4)
    """
    parser = _SpaceParser(require("gymnasium.spaces", "gym"))
    try:
        return parser.space(description, depth=0)
    except (AssertionError, KeyError, OverflowError, TypeError, ValueError) as error:  # Gymnasium asserts its arguments
        reason = f"it has no {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
        raise InvalidValueError(f"{description!r:.200} does not describe a Gymnasium space: {reason}.") from error


def packed(values: NDArray[Any]) -> Any:
    """`values` without the axes along which they do not change, as far as broadcasting can restore them."""
    if not values.size:
        return 0
    for axis in range(values.ndim):
        first = values.take([0], axis)
        if (values == first).all():
            values = first
    while values.shape[:1] == (1,):
        values = values[0]
    numbers = np.array(values).astype(object)
    numbers[np.isposinf(values)] = "inf"
    numbers[np.isneginf(values)] = "-inf"
    return numbers.tolist()


class _SpaceParser:
    """Builds one space from JSON, and enforces the limits on its depth and size."""

    def __init__(self, spaces: Any) -> None:
        self._spaces = spaces
        self._value_count = 0

    def space(self, description: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep")
        spaces = self._spaces
        match description:
            case {"type": "Dict", "spaces": dict(parts)}:  # Gymnasium would sort the keys of a plain dict
                return spaces.Dict(OrderedDict((name, self.space(part, depth + 1)) for name, part in parts.items()))
            case {"type": "Tuple", "spaces": list(parts)}:
                return spaces.Tuple([self.space(part, depth + 1) for part in parts])
            case {"type": "Discrete"}:
                dtype = _dtype(description)
                n, start = (int(_unpack(description[key], (), dtype)) for key in ("n", "start"))
                options = {} if dtype == np.int64 else {"dtype": dtype}  # Gymnasium takes a dtype from 1.2.2 on
                return spaces.Discrete(n, start=start, **options)
            case {"type": "Text"}:
                text = _ANY_TEXT | description
                if any(type(text[key]) is not type(default) for key, default in _ANY_TEXT.items()):
                    raise ValueError("its lengths must be integers, and its charset a string")
                return spaces.Text(text["max_length"], min_length=text["min_length"], charset=text["charset"])
            case {"type": "MultiBinary"}:
                shape = self._shape(description)
                return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
            case {"type": "Box"}:
                shape, dtype = self._shape(description), _dtype(description)
                low, high = (_unpack(description[key], shape, dtype) for key in ("low", "high"))
                return spaces.Box(low, high, shape, dtype)
            case {"type": "MultiDiscrete"}:
                shape, dtype = self._shape(description), _dtype(description)
                nvec, first = (_unpack(description[key], shape, dtype) for key in ("nvec", "start"))
                return spaces.MultiDiscrete(nvec, dtype, start=first)
        raise ValueError(f"expected a 'type' among {', '.join(_TYPES)}, with 'spaces' for the last two")

    def _shape(self, description: dict[str, Any]) -> tuple[int, ...]:
        shape = description["shape"]
        if not isinstance(shape, list) or len(shape) > 32 or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError("its shape must be a short list of sizes")
        self._value_count += math.prod(shape)
        if self._value_count > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values")
        return tuple(shape)


def _dtype(description: dict[str, Any]) -> np.dtype[Any]:
    if description["dtype"] not in _DTYPES:
        raise ValueError("its dtype must name a bool, integer or float type")
    return np.dtype(str(description["dtype"]))


def _unpack(description: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    values = np.array(description, dtype=object)
    for value in values.flat:
        if not (isinstance(value, int) or (dtype.kind == "f" and (type(value) is float or value in ("inf", "-inf")))):
            raise ValueError(f"{value!r:.40} is not a valid {dtype} value")
    return np.broadcast_to(values.astype(dtype), shape).copy()
