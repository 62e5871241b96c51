"""Makes the array of a field, flag or label from a source's keys, and checks its type and shape."""

import functools

import numpy as np

from replaystore._arrays import Ints
from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.segmenting import names
from replaystore.formats.segmenting.columns import NO_ROWS
from replaystore.formats.segmenting.meaning import Meaning
from replaystore.formats.segmenting.names import as_list
from replaystore.formats.source import SourceRows


def row_count(targets: Meaning, rows: SourceRows) -> int:
    """The number of rows: that of the actions, or else of the rewards, or else of the observations."""
    target = next(t for name in ("actions", "rewards", "observations") for t in targets if is_under(t, name))
    key = as_list(targets[target])[0]
    shape = rows.arrays[key].shape
    if not shape:
        raise InvalidValueError(f"{key!r} should have a row per step, but is a single value.")
    has_steps = any(map(names.is_step_field, targets))
    if not has_steps and rows.ends and shape[0] == rows.ends[-1] + 1:  # the observations include the last
        return shape[0] - 1
    return shape[0]


def has_row_per_step(array: ArrayLike, count: int) -> bool:
    return array.shape[:1] in ((count,), (count + 1,))


def blank_rows(keys: str | list[str], rows: SourceRows) -> Ints:
    """The rows in which all of `keys` are blank."""
    return functools.reduce(np.intersect1d, [rows.blanks.get(key, NO_ROWS) for key in as_list(keys)])


def numeric_array(target: str, keys: str | list[str], rows: SourceRows, log: ConversionLog) -> ArrayLike:
    for key in as_list(keys):
        if not lazy.is_numeric(rows.arrays[key]):
            complaint = rows.complaints.get(key, "it holds text or other objects")
            raise InvalidValueError(
                f"{target} must be numbers, and {key!r:.80} is not: {complaint.rstrip('.')}. "
                f"Put numbers there, or choose other columns with --column {target}=KEYS."
            )
    if isinstance(keys, str):
        return rows.arrays[keys]
    shapes = [rows.arrays[key].shape for key in keys]
    if any(len(shape) not in (1, 2) or shape[0] != shapes[0][0] for shape in shapes):
        raise InvalidValueError(
            f"Only numbers and vectors with equally many rows can be joined, but {target} is made of {listed(keys)}, "
            f"of shapes {listed(shapes)}. Give each a field of its own, as in --column {target}/NAME=KEY."
        )
    parts = [rows.arrays[key] for key in keys]
    blanks = [rows.blanks.get(key, NO_ROWS) for key in keys]
    if len(partly_blank := np.setdiff1d(np.concatenate(blanks), blank_rows(keys, rows))):
        log.warn_of_blanks(target, partly_blank)
        parts = list(map(lazy.with_nan, parts, blanks))
    return lazy.column_stack(parts)


def feature_names(keys: str | list[str], rows: SourceRows) -> list[str]:
    if isinstance(keys, str):
        return rows.names.get(keys, [])
    features = []
    for key in keys:
        shape = rows.arrays[key].shape
        features += rows.names.get(key) or ([f"{key}[{n}]" for n in range(shape[1])] if shape[1:] else [key])
    return features


def one_per_row(target: str, array: ArrayLike, count: int) -> ArrayLike:
    if array.shape not in ((count,), (count, 1)):
        raise row_count_error(target, array, count)
    return lazy.squeeze(array)


def label_array(role: str, key: str, rows: SourceRows, count: int) -> ArrayLike:
    if role == "episode" and key in rows.blanks:
        raise InvalidValueError(
            f"Every row needs an episode id, but {key!r:.80} is blank in row {rows.blanks[key][0]:,} of the data, "
            "counted from 0. Fill it in, or delete that row."
        )
    if key in rows.complaints and not lazy.is_text(rows.arrays[key]):
        raise InvalidValueError(f"{key!r:.80} cannot label episodes: {rows.complaints[key]}. Choose another key.")
    if rows.arrays[key].shape[:1] != (count,):
        raise row_count_error(key, rows.arrays[key], count)
    return lazy.squeeze(rows.arrays[key])


def row_count_error(target: str, array: ArrayLike, count: int) -> InvalidValueError:
    return InvalidValueError(
        f"{target} should have one entry for each of the {count:,} steps, but its shape is {array.shape}. "
        "The source is incomplete, or that key means something else: see --column."
    )
