"""Sorts a source's arrays into fields, flags, labels and text, under the names that the store will use."""

import functools
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from replaystore._arrays import Ints
from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.containers.pictures import Pictures, holds_encoded_pictures
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import facts, meaning, names, timestamps
from replaystore.formats.segmenting.clocks import is_clock
from replaystore.formats.segmenting.meaning import FLAGS, LABELS, ROLES, Meaning
from replaystore.formats.segmenting.names import USUAL_NAMES, as_list
from replaystore.formats.segmenting.texts import TextColumn, all_have_digits, blank_cells, has_numbers, holds_words
from replaystore.formats.source import SourceRows
from replaystore.schema import RESERVED, is_image

NO_ROWS: Ints = np.empty(0, np.int64)
_MAIN_FIELDS = ("observations", "actions", "rewards")
_INDEX_NAMES = ("", "index", "Unnamed: 0")


@dataclass
class Columns:
    """A source's arrays by purpose. All have `count` rows, but in a single episode, a field may have one more."""

    count: int
    fields: dict[str, ArrayLike] = field(default_factory=dict)
    successors: dict[str, ArrayLike] = field(default_factory=dict)  # field -> its values one step later
    texts: dict[str, ArrayLike] = field(default_factory=dict)  # by their names in the episodes' metadata
    text_successors: dict[str, ArrayLike] = field(default_factory=dict)
    flags: dict[str, ArrayLike] = field(default_factory=dict)
    labels: dict[str, dict[str, ArrayLike]] = field(default_factory=dict)  # role -> key -> array
    blanks: dict[str, Ints] = field(default_factory=dict)  # field -> the rows in which it has no value
    keys: dict[str, list[str]] = field(default_factory=dict)  # field or role -> the keys it came from
    successor_keys: dict[str, list[str]] = field(default_factory=dict)  # likewise, for `successors`
    text_columns: dict[str, TextColumn] = field(default_factory=dict)  # for each of `texts`
    successor_blanks: dict[str, Ints] = field(default_factory=dict)
    stated_successors: set[str] = field(default_factory=set)  # fields whose successor the user or the format names
    time_notation: str | None = None  # the unit or format that the user stated for the label "time"
    cuts: list[int] = field(default_factory=list)  # the rows at which an episode id or a file starts a new episode

    def wrap_arrays(self, wrap: Callable[[ArrayLike], ArrayLike]) -> None:
        for arrays in (
            self.fields,
            self.successors,
            self.texts,
            self.text_successors,
            self.flags,
            *self.labels.values(),
        ):
            arrays.update({name: wrap(array) for name, array in arrays.items()})


def resolve(rows: SourceRows, options: ReadOptions, log: ConversionLog) -> Columns:
    """Give every key of `rows` a purpose, or log it as left out."""
    asked: Meaning = {}
    for target, wanted in options.columns.items():
        asked |= names.select(target, wanted, list(rows.arrays))
    time_notation = None
    if options.is_timed:
        if any(is_under(target, "time") for target in asked):
            raise InvalidValueError("The field 'time' is made from --time. Give that --column another name.")
        asked["time"], time_notation = timestamps.chosen_key(rows, options)
    dropped = [name for name in options.columns if not any(is_under(target, name) for target in asked)]
    unwanted = meaning.keys_named(dropped, rows, asked)
    not_successors = unwanted | options.false_successors
    merged = meaning.merge(rows, asked, options.columns, not_successors)
    targets = {t: keys for t, keys in merged.items() if t in asked or not meaning.is_dropped(keys, dropped, rows)}
    if not any(is_under(target, "observations") for target in targets):
        raise names.no_observations_error(list(rows.arrays))
    successors = meaning.take_successors(rows, targets, not_successors)
    columns = Columns(_row_count(targets, rows), time_notation=time_notation)
    observed = [target for target in successors if is_under(target, "observations")]
    columns.stated_successors = {target for target in observed if target in rows.meaning or target in asked}

    used = meaning.keys_of(targets, successors)
    replaced = meaning.keys_named(list(options.columns), rows, {}, by_key=False)
    unused = [key for key in rows.arrays if key not in used]
    texts = _handle_unused_keys(unused, unwanted | replaced, columns, rows, log)
    for key in texts:
        _add_text(columns, key, key, key in options.changing_texts, [key], targets, rows)
    columns.labels["clock"] = {key: rows.arrays[key] for key in rows.arrays if is_clock(key, rows, columns.count)}
    if options.is_timed:
        later = as_list(successors.pop("time", []))
        if later and not observed:
            log.left_out(f"{listed(later)}, since there are no next observations", keys=later)
        _add_time(columns, as_list(targets.pop("time")) + later * bool(observed), rows)
    else:
        columns.labels["times"] = _unnamed_times(rows, columns.count)

    in_words = _groups_of_text(targets, rows, columns.count)
    for target, keys in targets.items():
        later = as_list(successors.get(target, []))
        if target in LABELS:
            columns.labels[target] = {key: _label_array(target, key, rows, columns.count) for key in as_list(keys)}
            columns.keys[target] = as_list(keys)
        elif target in FLAGS:
            flag = _one_per_row(target, _numeric_array(target, keys, rows, log), columns.count)
            columns.flags[target] = lazy.with_nan(flag, _blank_rows(keys, rows))
            columns.keys[target] = as_list(keys)
        elif target in in_words:
            log.found(f"The text in {keys!r:.80} is the field {target!r:.80}")
            _add_field(columns, target, targets, successors, rows, log, is_text=True)
        elif isinstance(keys, str) and holds_encoded_pictures(rows.arrays[keys]):
            if options.videos:
                rows.arrays |= {key: Pictures.of(f"The key {key!r:.80}", rows.arrays[key]) for key in (keys, *later)}
                _add_field(columns, target, targets, successors, rows, log)
            else:
                log.left_out(f"The pictures in {listed([keys, *later])}, as asked", keys=[keys, *later], quiet=True)
        elif isinstance(keys, str) and _is_text_column(target, keys, target in asked, rows, columns.count):
            is_field = target in asked or keys in options.changing_texts or rows.is_export
            name = re.sub("^(observations|infos)/", "", target)
            _add_text(columns, name, target, is_field, [keys, *later], targets, rows)
            if later and not is_field:
                log.left_out(f"{listed(later)}, since {keys!r:.80} is not a field", keys=later)
        elif target not in asked and isinstance(keys, str) and not _can_be_field(target, keys, rows, columns.count):
            _handle_non_field(columns, target, keys, later, rows, log)
        elif not options.videos and isinstance(keys, str) and _holds_pictures(target, rows.arrays[keys]):
            log.left_out(f"The pictures in {listed([keys, *later])}, as asked", keys=[keys, *later], quiet=True)
        else:
            _add_field(columns, target, targets, successors, rows, log)
    if not any(is_under(path, "observations") for path in columns.fields):
        raise InvalidValueError(
            "No observations are left: they are pictures that were not wanted, or hold no numbers. "
            f"Choose some with --column observations=KEY, from {listed(rows.arrays, 30)}."
        )
    return columns


def _unnamed_times(rows: SourceRows, count: int) -> dict[str, ArrayLike]:
    """The keys that look like times, to be checked for gaps. A blank among integers would read as 0."""
    arrays = {key: rows.arrays[key] for key in timestamps.time_keys(rows)}
    return {
        key: lazy.squeeze(array)
        for key, array in arrays.items()
        if array.shape[0] == count and not (key in rows.blanks and array.dtype.kind in "iu")
    }


def _add_time(columns: Columns, keys: list[str], rows: SourceRows) -> None:
    """`keys` are that of the times, and its successor's if any."""
    array = rows.arrays[keys[0]]
    if not _has_row_per_step(array, columns.count) or array.shape[1:] not in ((), (1,)):
        raise _row_count_error("time", array, columns.count)
    if keys[0] in rows.complaints and has_numbers(array) and not is_clock(keys[0], rows, columns.count):
        raise InvalidValueError(f"The times in {keys[0]!r:.80} are not all numbers: {rows.complaints[keys[0]]}.")
    columns.labels["time"] = {key: lazy.squeeze(rows.arrays[key]) for key in keys}
    columns.keys["time"] = keys
    if keys[0] in rows.blanks:
        columns.blanks["time"] = rows.blanks[keys[0]]


def drop_options(keys: Iterable[str]) -> str:
    """The command-line options that leave `keys` out.

    >>> drop_options(["speed", "lap time"])
    "--column speed= --column 'lap time='"
    """
    return " ".join(f"--column {shlex.quote(f'{key}=')}" for key in keys)


def _handle_unused_keys(
    unused: list[str], unwanted: set[str], columns: Columns, rows: SourceRows, log: ConversionLog
) -> list[str]:
    """Of the keys that belong to no target, return those of text, and log the others as left out."""
    as_asked, texts, counters, lost = [], [], [], []
    for key in unused:
        if key in unwanted:
            as_asked.append(key)
        elif len(rows.blanks.get(key, ())) == columns.count:  # from a separator at the end of each line
            log.left_out(f"{key!r:.80}, which is blank in every row", keys=[key], quiet=True)
        elif holds_encoded_pictures(rows.arrays[key]):
            lost.append(key)
        elif lazy.is_text(rows.arrays[key]) and rows.arrays[key].shape == (columns.count,):
            texts.append(key)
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
    return texts


def _groups_of_text(targets: Meaning, rows: SourceRows, count: int) -> set[str]:
    """The observations if all are text, and likewise the actions. Those are fields even if they never change."""

    def is_text(keys: str | list[str]) -> bool:
        if not isinstance(keys, str) or rows.arrays[keys].shape not in ((count,), (count + 1,)):
            return False
        array = rows.arrays[keys]
        if not holds_words(array):
            return False
        may_be_faulty = has_numbers(array) or (keys in rows.complaints and all_have_digits(array))
        return rows.sure or rows.is_export or not may_be_faulty

    groups = ([target for target in targets if is_under(target, name)] for name in ("observations", "actions"))
    return {target for group in groups if all(is_text(targets[target]) for target in group) for target in group}


def _is_text_column(target: str, key: str, is_asked: bool, rows: SourceRows, count: int) -> bool:
    """Whether a key has a text in each row. A faulty column of numbers has too, and raises an error later."""
    array = rows.arrays[key]
    if not (lazy.is_text(array) and array.shape in ((count,), (count + 1,))) or target in _MAIN_FIELDS:
        return False
    return not (is_asked and key in rows.complaints and has_numbers(array))


def _add_text(
    columns: Columns, name: str, target: str, is_field: bool, keys: list[str], targets: Meaning, rows: SourceRows
) -> None:
    """`name` is for the metadata, and `target` for the field. `keys` are the text's, and its successor's if any."""
    key, *later = keys
    while name in columns.texts:
        name = f"source_{name}"
    path = rows.stored_as.get(target, "/".join(filter(None, target.split("/"))) or "text")
    taken = [other for other, some in targets.items() if some != key and other not in ROLES]
    taken += [column.path for column in columns.text_columns.values() if column.path]
    while path.partition("/")[0] in RESERVED or any(_overlap(path, other) for other in taken):
        path = f"source_{path}"
    columns.texts[name] = rows.arrays[key]
    columns.text_columns[name] = TextColumn(key, path if is_field else None, *later)
    if later and is_field:
        columns.text_successors[name] = rows.arrays[later[0]]


def _overlap(path: str, other: str) -> bool:
    """Whether a store cannot have both fields."""
    return is_under(path.lower(), other.lower()) or is_under(other.lower(), path.lower())


def _is_row_counter(key: str, array: ArrayLike) -> bool:
    """Whether a key is a step number or a table's index, which adds nothing to the order of the rows."""
    if not (names.is_clock(key) or key in _INDEX_NAMES) or array.dtype.kind not in "iu" or len(array.shape) != 1:
        return False
    return all(
        (np.diff(block.astype(np.int64)) <= 1).all() and block.min() < 2 + start for start, block in lazy.blocks(array)
    )


def _holds_pictures(target: str, array: ArrayLike) -> bool:
    return is_image(array.shape[1:], array.dtype) and not is_under(target, "actions")


def _row_count(targets: Meaning, rows: SourceRows) -> int:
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


def _can_be_field(target: str, key: str, rows: SourceRows, count: int) -> bool:
    """Whether to store a key that the user did not ask for. A faulty main field passes, and raises an error later."""
    array = rows.arrays[key]
    if not _has_row_per_step(array, count):
        return target.startswith(_MAIN_FIELDS)
    return target in _MAIN_FIELDS or (lazy.is_numeric(array) and all(array.shape[1:]))


def _has_row_per_step(array: ArrayLike, count: int) -> bool:
    return array.shape[:1] in ((count,), (count + 1,))


def _handle_non_field(
    columns: Columns, target: str, key: str, successor_keys: list[str], rows: SourceRows, log: ConversionLog
) -> None:
    """Keep a single value that is an instruction or a frame rate, and log anything else as left out."""
    array = rows.arrays[key]
    has_rows = _has_row_per_step(array, columns.count)
    is_fact = facts.is_instruction(key) if lazy.is_text(array) else facts.is_rate(key) and lazy.is_numeric(array)
    if is_fact and array.shape in ((), (1,)):
        rows.metadata[key] = plain(np.asarray(array).item())
        log.used([key])
    else:
        reason = "holds no array of numbers" if has_rows else "does not have a row per step"
        advice = f"{drop_options([target])} leaves it out without a warning."
        log.left_out(f"{key!r:.80}, which {reason}", advice, keys=[key])
    if successor_keys:
        log.left_out(f"{listed(successor_keys)}, since {key!r:.80} is not a field", keys=successor_keys)


def _add_field(
    columns: Columns,
    target: str,
    targets: Meaning,
    successors: Meaning,
    rows: SourceRows,
    log: ConversionLog,
    is_text: bool = False,
) -> None:
    def array_of(name: str, keys: str | list[str]) -> ArrayLike:
        return rows.arrays[keys] if is_text and isinstance(keys, str) else _numeric_array(name, keys, rows, log)

    keys = targets[target]
    path = target
    if target.partition("/")[0] in RESERVED:
        path = f"source_{target}"
        log.found(f"{target!r:.80} is stored as {path!r:.80}, since batches use that name")
    if any(other.startswith(target + "/") for other in targets):  # a name is a field or a group, never both
        path += "/value"
    array = array_of(target, keys)
    if target == "rewards":
        array = _one_per_row(target, array, columns.count)
    elif not _has_row_per_step(array, columns.count):
        raise _row_count_error(target, array, columns.count)
    elif target == "costs":
        array = lazy.squeeze(array)
    columns.fields[path] = array
    if target in successors:
        later = array_of(f"next_{target}", successors[target])
        columns.successors[path] = later
        columns.successor_keys[path] = as_list(successors[target])
        columns.successor_blanks[path] = _blank_rows(successors[target], rows)
        if later.shape != array.shape:
            raise InvalidValueError(
                f"{target} has the shape {array.shape}, but next_{target} has {later.shape}. They must be the same. "
                f"To leave it out, use {drop_options([f'next_{target}'])}"
            )
    is_table_text = is_text and rows.alignment is None and not rows.is_export
    if len(blank := blank_cells(array) if is_table_text else _blank_rows(keys, rows)):
        columns.blanks[path] = blank
    if len(array.shape) == 2 and (features := _feature_names(keys, rows)) and len(features) == array.shape[1]:
        log.column_names[rows.stored_as.get(path, path)] = features
    columns.keys[path] = as_list(keys)


def _blank_rows(keys: str | list[str], rows: SourceRows) -> Ints:
    """The rows in which all of `keys` are blank."""
    return functools.reduce(np.intersect1d, [rows.blanks.get(key, NO_ROWS) for key in as_list(keys)])


def _numeric_array(target: str, keys: str | list[str], rows: SourceRows, log: ConversionLog) -> ArrayLike:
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
    if len(partly_blank := np.setdiff1d(np.concatenate(blanks), _blank_rows(keys, rows))):
        log.warn_of_blanks(target, partly_blank)
        parts = list(map(lazy.with_nan, parts, blanks))
    return lazy.column_stack(parts)


def _feature_names(keys: str | list[str], rows: SourceRows) -> list[str]:
    if isinstance(keys, str):
        return rows.names.get(keys, [])
    features = []
    for key in keys:
        shape = rows.arrays[key].shape
        features += rows.names.get(key) or ([f"{key}[{n}]" for n in range(shape[1])] if shape[1:] else [key])
    return features


def _one_per_row(target: str, array: ArrayLike, count: int) -> ArrayLike:
    if array.shape not in ((count,), (count, 1)):
        raise _row_count_error(target, array, count)
    return lazy.squeeze(array)


def _label_array(role: str, key: str, rows: SourceRows, count: int) -> ArrayLike:
    if role == "episode" and key in rows.blanks:
        raise InvalidValueError(
            f"Every row needs an episode id, but {key!r:.80} is blank in row {rows.blanks[key][0]:,} of the data, "
            "counted from 0. Fill it in, or delete that row."
        )
    if key in rows.complaints and not lazy.is_text(rows.arrays[key]):
        raise InvalidValueError(f"{key!r:.80} cannot label episodes: {rows.complaints[key]}. Choose another key.")
    if rows.arrays[key].shape[:1] != (count,):
        raise _row_count_error(key, rows.arrays[key], count)
    return lazy.squeeze(rows.arrays[key])


def _row_count_error(target: str, array: ArrayLike, count: int) -> InvalidValueError:
    return InvalidValueError(
        f"{target} should have one entry for each of the {count:,} steps, but its shape is {array.shape}. "
        "The source is incomplete, or that key means something else: see --column."
    )


def describe_mapping(columns: Columns, is_table: bool) -> str:
    """Say which keys became each main field and role. Usual names are omitted, unless they are a table's columns."""
    keys_by_name: dict[str, list[str]] = {name: [] for name in _MAIN_FIELDS + ROLES}
    notable = set()
    for target, keys in columns.keys.items():
        if (name := target.partition("/")[0]) in keys_by_name:
            keys_by_name[name] += keys
            usual = () if is_table else USUAL_NAMES.get(name, ())
            if len(keys) > 1 or keys[0].partition("/")[0] not in (name, *usual):
                notable.add(name)
    return "; ".join(f"{name} from {listed(keys, 4)}" for name, keys in keys_by_name.items() if name in notable)
