"""Joins what a format says its keys mean with what the user says, into arrays under the store's names."""

import functools
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy, media
from replaystore.formats.containers.lazy import Array
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import clocks, names
from replaystore.formats.segmenting.meaning import (
    FLAGS,
    LABELS,
    ROLES,
    is_dropped,
    keys_named,
    keys_of,
    overridden,
    take_successors,
)
from replaystore.formats.segmenting.names import USUAL, as_list
from replaystore.formats.segmenting.successors import Meaning
from replaystore.formats.source import SourceRows
from replaystore.schema import RESERVED, is_image

__all__ = ["LABELS", "ROLES", "Columns", "described", "drop_flags", "resolve"]

_CORE = ("observations", "actions", "rewards")
_INDEX_NAMES = ("", "index", "Unnamed: 0")


@dataclass
class Columns:
    """The source arrays by purpose. All have `count` rows, but a single episode's states may have one more."""

    count: int
    fields: dict[str, Array] = field(default_factory=dict)
    successors: dict[str, Array] = field(default_factory=dict)
    texts: dict[str, Array] = field(default_factory=dict)
    flags: dict[str, Array] = field(default_factory=dict)
    labels: dict[str, dict[str, Array]] = field(default_factory=dict)  # role -> key -> array
    blanks: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    keys: dict[str, list[str]] = field(default_factory=dict)  # field or role -> the keys it came from
    successor_keys: dict[str, list[str]] = field(default_factory=dict)  # likewise, for `successors`
    text_keys: dict[str, str] = field(default_factory=dict)  # likewise, for `texts`
    successor_blanks: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    stated_successors: set[str] = field(default_factory=set)  # fields whose successor the user or the format names
    cuts: list[int] = field(default_factory=list)  # the rows at which an episode id or a file starts a new episode


def resolve(rows: SourceRows, options: ReadOptions, log: ConversionLog) -> Columns:
    arrays = rows.arrays
    asked: Meaning = {}
    for target, wanted in options.columns.items():
        asked |= names.select(target, wanted, list(arrays))
    dropped = [name for name in options.columns if not any(is_under(target, name) for target in asked)]
    unwanted = keys_named(dropped, rows, asked)
    unpaired = unwanted | options.false_successors
    meaning = overridden(rows, asked, options.columns, unpaired)
    meaning = {t: keys for t, keys in meaning.items() if t in asked or not is_dropped(keys, dropped, rows)}
    if not any(is_under(target, "observations") for target in meaning):
        raise names.unmapped(list(arrays))
    successors = take_successors(rows, meaning, unpaired)
    columns = Columns(_count(meaning, rows))
    observed = [target for target in successors if is_under(target, "observations")]
    columns.stated_successors = {target for target in observed if target in rows.meaning or target in asked}

    meant = keys_of(meaning, successors)
    replaced = keys_named(list(options.columns), rows, {}, by_key=False)
    _sort_spare_keys([key for key in arrays if key not in meant], unwanted | replaced, columns, rows, log)
    columns.labels["clock"] = _clocks(rows, columns.count)

    for target, keys in meaning.items():
        if target in LABELS:
            if target == "episode" and (blank := [key for key in as_list(keys) if key in rows.blanks]):
                raise InvalidValueError(
                    f"Every row needs an episode id, but {blank[0]!r:.80} is blank in row "
                    f"{rows.blanks[blank[0]][0]:,} of the data, counted from 0. Fill it in, or delete that row."
                )
            columns.labels[target] = {key: _label(key, rows, columns.count) for key in as_list(keys)}
        elif target in FLAGS:
            flag = _one_per_row(target, _array(target, keys, rows, log), columns.count)
            columns.flags[target] = lazy.with_nan(flag, _blank_rows(keys, rows))
        elif isinstance(keys, str) and media.holds_encoded_pictures(arrays[keys]):
            text = f"{keys!r:.80}, which holds JPEG or PNG files, and those are not decoded in this format"
            advice = "--no-videos leaves them out without a warning. To keep them, decode them and convert a dict."
            pictures = [keys, *as_list(successors.get(target, []))]
            log.left_out(text, advice if options.videos else "", keys=pictures, quiet=not options.videos)
            continue
        elif target not in asked and isinstance(keys, str) and (reason := _unfit(target, keys, rows, columns.count)):
            later = as_list(successors.get(target, []))
            if reason == "text":
                _add_text(columns, re.sub("^(observations|infos)/", "", target), keys, rows)
            else:
                advice = f"{drop_flags([target])} leaves it out without a warning."
                log.left_out(f"{keys!r:.80}, which {reason}", advice, keys=[keys])
            if later:
                log.left_out(f"{listed(later)}, since {keys!r:.80} is no field", keys=later)
            continue
        elif not options.videos and isinstance(keys, str) and _holds_pictures(target, arrays[keys]):
            pictures = [keys, *as_list(successors.get(target, []))]
            log.left_out(f"The pictures in {listed(pictures)}, as asked", keys=pictures, quiet=True)
            continue
        else:
            target = _add_field(columns, target, meaning, successors, rows, log)
        columns.keys[target] = as_list(keys)
    if not any(is_under(path, "observations") for path in columns.fields):
        raise InvalidValueError(
            "No observations are left: they are all text, or pictures that were not wanted. "
            f"Choose some with --column observations=KEY, from {listed(arrays, 30)}."
        )
    return columns


def drop_flags(keys: Iterable[str]) -> str:
    """The flags with which a user asks to leave `keys` out.

    >>> drop_flags(["speed", "lap time"])
    "--column speed= --column 'lap time='"
    """
    return " ".join(f"--column {shlex.quote(f'{key}=')}" for key in keys)


def _sort_spare_keys(
    spare: list[str], unwanted: set[str], columns: Columns, rows: SourceRows, log: ConversionLog
) -> None:
    """Keys without a meaning: text goes to the metadata, and the rest is named as left out."""
    as_asked, counters, lost = [], [], []
    for key in spare:
        if key in unwanted:
            as_asked.append(key)
        elif len(rows.blanks.get(key, ())) == columns.count:  # as a separator at the end of each line makes
            log.left_out(f"{key!r:.80}, which is blank in every row", keys=[key], quiet=True)
        elif _is_label(key, rows, columns.count):
            _add_text(columns, key, key, rows)
        elif _is_row_counter(key, rows.arrays[key]):
            counters.append(key)
        else:
            lost.append(key)
    if as_asked:
        log.left_out(f"{listed(as_asked)}, as asked", keys=as_asked, quiet=True)
    if counters:
        log.left_out(f"{listed(counters)}, which only counts rows", keys=counters, quiet=True)
    if lost:
        advice = "--column NAME=KEY keeps a key as a field, and --column KEY= leaves it out without a warning."
        log.left_out(listed(lost), advice, keys=lost)


def _add_text(columns: Columns, name: str, key: str, rows: SourceRows) -> None:
    while name in columns.texts:
        name = f"source_{name}"
    columns.texts[name] = rows.arrays[key]
    columns.text_keys[name] = key


def _is_row_counter(key: str, array: Array) -> bool:
    """Whether a key is a step number or a table's index, which the order of a store's rows says as well."""
    if not (names.is_clock(key) or key in _INDEX_NAMES) or array.dtype.kind not in "iu" or len(array.shape) != 1:
        return False
    return all(
        (np.diff(block.astype(np.int64)) <= 1).all() and block.min() < 2 + start for start, block in lazy.blocks(array)
    )


def _holds_pictures(target: str, array: Array) -> bool:
    return is_image(array.shape[1:], array.dtype) and not is_under(target, "actions")


def _count(meaning: Meaning, rows: SourceRows) -> int:
    """The number of rows: that of the actions, or else of the rewards, or else of the observations."""
    keys = [as_list(meaning[t])[0] for name in (*_CORE[1:], _CORE[0]) for t in meaning if is_under(t, name)]
    shape = rows.arrays[keys[0]].shape
    if not shape:
        raise InvalidValueError(f"{keys[0]!r} should have a row per step, but is a single value.")
    has_steps = any(is_under(target, "actions") or target == "rewards" for target in meaning)
    if not has_steps and rows.ends and shape[0] == rows.ends[-1] + 1:  # the observations include the last
        return shape[0] - 1
    return shape[0]


def _is_label(key: str, rows: SourceRows, count: int) -> bool:
    return lazy.is_text(rows.arrays[key]) and rows.arrays[key].shape == (count,)


def _clocks(rows: SourceRows, count: int) -> dict[str, Array]:
    """The keys that count steps or time, by which the order of rows can be checked."""
    found = {}
    for key, array in rows.arrays.items():
        reads_as_zero = key in rows.blanks and array.dtype.kind in "biu"
        if array.shape == (count,) and not reads_as_zero and clocks.is_clock(key, array):
            found[key] = array
    return found


def _unfit(target: str, key: str, rows: SourceRows, count: int) -> str | None:
    """Why a key that nobody asked for is no field. What is wrong with the main fields is an error instead."""
    array = rows.arrays[key]
    if target in _CORE:
        return None
    if not array.shape or array.shape[0] not in (count, count + 1):
        return None if target.startswith(_CORE) else "does not have a row per step"
    if lazy.is_text(array) and len(array.shape) == 1 and key not in rows.complaints:
        return "text"
    return None if lazy.is_numeric(array) and all(array.shape[1:]) else "holds no array of numbers"


def _add_field(
    columns: Columns, target: str, meaning: Meaning, successors: Meaning, rows: SourceRows, log: ConversionLog
) -> str:
    keys, path = meaning[target], target
    if target.partition("/")[0] in RESERVED:
        path = f"source_{target}"
        log.found(f"{target!r:.80} is stored as {path!r:.80}, since batches use that name")
    if any(other.startswith(target + "/") for other in meaning):  # a name is a field or a group, never both
        path += "/value"
    array = _array(target, keys, rows, log)
    if target == "rewards":
        array = _one_per_row(target, array, columns.count)
    elif array.shape[:1] not in ((columns.count,), (columns.count + 1,)):
        raise _uneven(target, array, columns.count)
    elif target == "costs":
        array = lazy.squeezed(array)
    columns.fields[path] = array
    if target in successors:
        columns.successors[path] = later = _array(f"next_{target}", successors[target], rows, log)
        columns.successor_keys[path] = as_list(successors[target])
        if len(blank := _blank_rows(successors[target], rows)):
            columns.successor_blanks[path] = blank
        if later.shape != array.shape:
            raise InvalidValueError(
                f"{target} has the shape {array.shape}, but next_{target} has {later.shape}. They must be the same. "
                f"To leave it out, use {drop_flags([f'next_{target}'])}"
            )
    if len(blank := _blank_rows(keys, rows)):
        columns.blanks[path] = blank
    if len(array.shape) == 2 and (features := _feature_names(keys, rows)) and len(features) == array.shape[1]:
        log.column_names[rows.stored_as.get(path, path)] = features
    return path


def _blank_rows(keys: str | list[str], rows: SourceRows) -> NDArray[np.int64]:
    """The rows in which all of `keys` are blank."""
    each = [rows.blanks.get(key, np.empty(0, np.int64)) for key in as_list(keys)]
    blank: NDArray[np.int64] = functools.reduce(np.intersect1d, each)
    return blank


def _array(target: str, keys: str | list[str], rows: SourceRows, log: ConversionLog) -> Array:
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
            f"Only numbers and vectors with equally many rows go side by side, but {target} is made of {listed(keys)}, "
            f"of shapes {listed(shapes)}. Give each a field of its own, as in --column {target}/NAME=KEY."
        )
    parts = {key: rows.arrays[key] for key in keys}
    blank = _blank_rows(keys, rows)
    gaps = {key: np.setdiff1d(rows.blanks[key], blank) for key in keys if len(rows.blanks.get(key, ())) > len(blank)}
    if gaps:
        log.warn_of_blanks(target, functools.reduce(np.union1d, gaps.values()))
        parts |= {key: lazy.with_nan(part, rows.blanks[key]) for key, part in parts.items() if key in rows.blanks}
    return lazy.side_by_side([parts[key] for key in keys])


def _feature_names(keys: str | list[str], rows: SourceRows) -> list[str]:
    if isinstance(keys, str):
        return rows.names.get(keys, [])
    features = []
    for key in keys:
        shape = rows.arrays[key].shape
        features += rows.names.get(key) or ([f"{key}[{n}]" for n in range(shape[1])] if shape[1:] else [key])
    return features


def _one_per_row(target: str, array: Array, count: int) -> Array:
    if array.shape not in ((count,), (count, 1)):
        raise _uneven(target, array, count)
    return lazy.squeezed(array)


def _label(key: str, rows: SourceRows, count: int) -> Array:
    if key in rows.complaints and not lazy.is_text(rows.arrays[key]):
        raise InvalidValueError(f"{key!r:.80} cannot label episodes: {rows.complaints[key]}. Choose another key.")
    if rows.arrays[key].shape[:1] != (count,):
        raise _uneven(key, rows.arrays[key], count)
    return lazy.squeezed(rows.arrays[key])


def _uneven(target: str, array: Array, count: int) -> InvalidValueError:
    return InvalidValueError(
        f"{target} should have one entry for each of the {count:,} steps, but its shape is {array.shape}. "
        "The source is incomplete, or that key means something else: see --column."
    )


def described(columns: Columns, is_table: bool) -> str:
    """Which keys became what. A format's own names for things go without saying, but a table's are guesses."""
    said: dict[str, list[str]] = {name: [] for name in _CORE + ROLES}
    worth_saying = set()
    for target, keys in columns.keys.items():
        if (name := target.partition("/")[0]) in said:
            said[name] += keys
            if len(keys) > 1 or keys[0].partition("/")[0] not in (name, *(() if is_table else USUAL.get(name, ()))):
                worth_saying.add(name)
    return "; ".join(f"{name} from {listed(keys, 4)}" for name, keys in said.items() if name in worth_saying)
