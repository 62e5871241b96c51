"""Flat arrays under the usual names: D4RL and DSRL files, plain npz files, and dicts.

Row t holds an observation, the action taken there and the reward that followed. Last observations exist only in
`next_observations`.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaystore._nesting import flatten, is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import hdf5, npz
from replaystore.formats.lazy import Array
from replaystore.formats.names import usual_meaning
from replaystore.formats.notes import Notes
from replaystore.formats.options import Options
from replaystore.formats.source import Rows


def d4rl(path: Path, options: Options, notes: Notes) -> Iterator[Rows]:
    with hdf5.opened(path) as file:
        arrays = hdf5.arrays(file, notes)
        if any(is_under(key, "metadata") for key in arrays):
            notes.left_out("'metadata', which describes the policy and not the steps", quiet=True)
        yield _rows({key: array for key, array in arrays.items() if not is_under(key, "metadata")})


def plain_npz(path: Path, options: Options, notes: Notes) -> Iterator[Rows]:
    with npz.opened(path, notes) as arrays:
        yield _rows(arrays)


def in_memory(source: Mapping[str, Any], options: Options, notes: Notes) -> Iterator[Rows]:
    yield _rows({key: _array(key, value) for key, value in flatten(source).items()})


def _array(key: str, value: Any) -> Array:
    if isinstance(getattr(value, "dtype", None), np.dtype) and not hasattr(value, "iloc"):
        array: Array = value
        return array
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidValueError(
            f"{key!r} must be one array with a row per step, but NumPy says: {error}. "
            "Write separate episodes with rs.create and add_episodes instead."
        ) from error


def _rows(arrays: dict[str, Array]) -> Rows:
    successors = {"obs_old": "obs_new"} if "obs_new" in arrays else {}
    return Rows(arrays, usual_meaning(arrays), successors=successors)
