"""Checking observations and actions against their spaces, and splitting them into fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from replaystore._spaces import is_text
from replaystore.errors import InvalidValueError
from replaystore.recording.slots import numbers, numbers_or_text
from replaystore.schema import TEXT


def leaves(space: Space[Any], path: str) -> dict[str, Space[Any]]:
    """The space of each field that a value of `space` is stored as.

    >>> leaves(spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), "actions")
    {'actions/0': Discrete(2), 'actions/1': Discrete(3)}
    """
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {path: space}
    parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return {name: leaf for key, part in parts for name, leaf in leaves(part, f"{path}/{key}").items()}


def has_text(space: Space[Any]) -> bool:
    return any(map(is_text, leaves(space, "").values()))


def as_fields(space: Space[Any], value: Any, path: str) -> Any:
    """A value of `space`, or a batch of them, with its tuples turned into dicts. Nothing is copied.

    >>> as_fields(spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)]), (7, 8), "observations")
    {'0': 7, '1': 8}
    """
    if space.shape is not None or is_text(space):
        return value
    parts = _subspaces(space, value, path)
    return {str(key): as_fields(part, value[key], f"{path}/{key}") for key, part in parts.items()}


def as_action(space: Space[Any], value: Any, batch: tuple[int, ...], *, cast: bool, path: str = "actions") -> Any:
    """A copy of the action `value`, with the shapes of `space` after the leading axes `batch`.

    With `cast` it has the dtypes of `space` too, so the environment is given exactly what is stored.
    """
    if is_text(space):
        texts = numbers_or_text(path, value)
        if texts.dtype != TEXT or texts.shape != batch:
            each = f" for each of {batch[0]} environments" if batch else ""
            raise InvalidValueError(f"{path} must be one string{each}, like its space, not {value!r:.80}.")
        return tuple(texts.tolist()) if batch else texts.item()
    if space.shape is None:
        parts = {
            key: as_action(part, value[key], batch, cast=cast, path=f"{path}/{key}")
            for key, part in _subspaces(space, value, path).items()
        }
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    array = numbers(path, value)
    if array.shape != batch + space.shape:
        rows = f", one row for each of {batch[0]} environments" if batch else ""
        raise InvalidValueError(f"{path} must have the shape {batch + space.shape}{rows}, not {array.shape}.")
    if cast and array.dtype != space.dtype:
        with np.errstate(invalid="ignore"):
            given, array = array, array.astype(space.dtype)
        if array.dtype.kind != "f" and not np.array_equal(given, array):
            raise InvalidValueError(f"{path} must be whole numbers in {space}, not {given}.")
    return array[()]  # environments use discrete actions as keys, which an array cannot be


def _subspaces(space: Space[Any], value: Any, path: str) -> Mapping[Any, Space[Any]]:
    """The parts of a Dict or Tuple space, after checking that `value` has the same parts."""
    if isinstance(space, spaces.Dict):
        if isinstance(value, Mapping) and value.keys() == space.spaces.keys():
            return space.spaces
        found = f"one with {list(value)}" if isinstance(value, Mapping) else f"{value!r:.80}"
        raise InvalidValueError(
            f"{path} must be a dict with the keys {list(space.spaces)}, like its space, not {found}."
        )
    assert isinstance(space, spaces.Tuple)  # a space of any other kind was refused when recording began
    if (isinstance(value, tuple | list) or np.ndim(value)) and len(value) == len(space):
        return dict(enumerate(space.spaces))
    raise InvalidValueError(f"{path} must be a tuple of {len(space)} parts, like its space, not {value!r:.80}.")
