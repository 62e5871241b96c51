"""A slot checks one field's value at each step, and copies it, because the episode is written much later."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore.dataset.validation import as_text, cast
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.schema import MAX_TEXT_BYTES, TEXT
from replaystore.stats import features

_FLOAT64 = np.dtype(np.float64)
_SHORT_ROW = 128  # values; NumPy rounds longer rows faster than `struct` does


def numbers(name: str, value: Any) -> NDArray[Any]:
    """A copy of `value`, as an array of bools, integers or floats."""
    return features.as_numeric_array(name, value).copy()


def numbers_or_text(name: str, value: Any) -> NDArray[Any]:
    """A copy of `value`, as an array of numbers or of strings."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUT" and value.size:
        first = value.flat[0]
    return as_text(name, np.array(value, object)) if isinstance(first, str) else numbers(name, value)


class UntypedSlot:
    """A field whose dtype is not fixed yet. It accepts any numbers of its shape, which together decide the dtype."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.name, self.shape = name, shape

    def checked(self, value: Any) -> NDArray[Any]:
        """A copy of `value`, if the field accepts it."""
        array = numbers(self.name, value)
        if array.shape != self.shape and (self.name, array.shape) != ("rewards", (1,)):
            raise InvalidValueError(f"{self.name} must have the shape {self.shape} at every step, not {array.shape}.")
        return array.reshape(self.shape)

    def take(self, value: Any) -> Any:
        """As `checked`, in the form that `stack` accepts."""
        return self.checked(value)

    def stack(self, taken: Sequence[Any]) -> NDArray[Any]:
        return np.array(taken)


class Slot(UntypedSlot):
    """A field of one dtype. Its values are kept as bytes, which are the fastest to copy and to join."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], rounding: bool) -> None:
        super().__init__(name, shape)
        self._dtype = np.dtype(dtype.type)  # NumPy's one instance, so that `is` can compare it
        self._rounding = rounding
        self._scalars = frozenset() if shape else _packable_scalars(dtype, rounding)
        self._rounds_rows = rounding and dtype.kind == "f" and len(shape) == 1 and shape[0] <= _SHORT_ROW
        code = {"int64": "q", "uint64": "Q"}.get(dtype.name, dtype.char)
        self._pack = struct.Struct(f"={math.prod(shape)}{code}").pack

    def checked(self, value: Any) -> NDArray[Any]:
        array = super().checked(value)
        if array.dtype == self._dtype:
            return array
        return cast(self.name, array.ravel(), self._dtype, self._rounding).reshape(self.shape)

    def take(self, value: Any) -> bytes:
        """`checked(value).tobytes()`, with shortcuts for the usual values. `struct` refuses what is out of range."""
        kind = type(value)
        try:
            if kind in self._scalars:
                return self._pack(value)
            if kind is np.ndarray and value.shape == self.shape:
                if value.dtype is self._dtype:
                    return value.tobytes()  # type: ignore[no-any-return]
                if self._rounds_rows and value.dtype is _FLOAT64:
                    return self._pack(*value.tolist())
            elif kind is int and self._scalars and self._dtype is _FLOAT64 and abs(value) <= 2**53:
                return self._pack(value)
        except (struct.error, OverflowError):
            pass
        return self.checked(value).tobytes()

    def stack(self, taken: Sequence[Any]) -> NDArray[Any]:
        return np.frombuffer(b"".join(taken), self._dtype).reshape(len(taken), *self.shape)


class TextSlot(UntypedSlot):
    """A field of one string a step."""

    def checked(self, value: Any) -> NDArray[Any]:
        return np.array(self.take(value), TEXT)

    def take(self, value: Any) -> str:
        text = value[()] if isinstance(value, np.ndarray) else value
        if not isinstance(text, str):
            raise InvalidTypeError(f'{self.name} holds text, so it must be one string, or "", not {value!r:.80}.')
        try:
            size = len(text.encode())
        except UnicodeError as error:
            raise InvalidValueError(f"{self.name} holds text that is not valid Unicode: {error}.") from error
        if size > MAX_TEXT_BYTES:
            raise InvalidValueError(f"A text may take 1 MiB as UTF-8, but one in {self.name!r} takes {size:,} bytes.")
        return text

    def stack(self, taken: Sequence[Any]) -> NDArray[Any]:
        return np.array(taken, TEXT)


def _packable_scalars(dtype: np.dtype[Any], rounding: bool) -> frozenset[type]:
    """The types that `struct` packs into `dtype` just as `cast` would convert them."""
    kinds: set[type] = {bool, dtype.type}
    if dtype.kind in "iu":
        kinds |= {int, np.int64}
    elif dtype.kind == "f" and (rounding or dtype == _FLOAT64):
        kinds |= {float, np.float64, np.float32}
    return frozenset(kinds)
