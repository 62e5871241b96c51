"""Sorts a source's arrays into fields, flags, labels and text, under the names that the store will use."""

import re

import numpy as np

from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.containers.pictures import Pictures, holds_encoded_pictures
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import derived_times, facts, meaning, names, timestamps
from replaystore.formats.segmenting.clocks import is_clock
from replaystore.formats.segmenting.columns import MAIN_FIELDS, Columns, drop_options
from replaystore.formats.segmenting.key_arrays import (
    blank_rows,
    feature_names,
    has_row_per_step,
    label_array,
    numeric_array,
    one_per_row,
    row_count,
    row_count_error,
)
from replaystore.formats.segmenting.meaning import FLAGS, LABELS, ROLES, Meaning
from replaystore.formats.segmenting.names import as_list
from replaystore.formats.segmenting.texts import TextColumn, all_have_digits, blank_cells, has_numbers, holds_words
from replaystore.formats.source import SourceRows
from replaystore.schema import RESERVED, is_image

_INDEX_NAMES = ("", "index", "Unnamed: 0")


def resolve(rows: SourceRows, options: ReadOptions, log: ConversionLog) -> Columns:
    """Give every key of `rows` a purpose, or log it as left out."""
    asked: Meaning = {}
    for target, wanted in options.columns.items():
        asked |= names.select(target, wanted, list(rows.arrays))
    time_notation = None
    if options.is_timed and any(is_under(target, "time") for target in asked):
        raise InvalidValueError("The field 'time' is made from --time. Give that --column another name.")
    time_keys = timestamps.time_keys(rows)
    stated_rate = derived_times.stated_rate(rows, time_keys, options)
    if options.is_timed and not stated_rate:
        needed = {*meaning.keys_of(asked, rows.meaning), *options.columns}
        asked["time"], time_notation = derived_times.chosen_key(rows, time_keys, options, needed, log)
    dropped = [name for name in options.columns if not any(is_under(target, name) for target in asked)]
    unwanted = meaning.keys_named(dropped, rows, asked)
    not_successors = unwanted | options.false_successors
    merged = meaning.merge(rows, asked, options.columns, not_successors)
    targets = {t: keys for t, keys in merged.items() if t in asked or not meaning.is_dropped(keys, dropped, rows)}
    if not any(is_under(target, "observations") for target in targets):
        raise names.no_observations_error(list(rows.arrays))
    successors = meaning.take_successors(rows, targets, not_successors)
    columns = Columns(row_count(targets, rows), time_notation=time_notation, stated_rate=stated_rate)
    observed = [target for target in successors if is_under(target, "observations")]
    columns.stated_successors = {target for target in observed if target in rows.meaning or target in asked}

    used = meaning.keys_of(targets, successors)
    replaced = meaning.keys_named(list(options.columns), rows, {}, by_key=False)
    unused = [key for key in rows.arrays if key not in used]
    texts = _handle_unused_keys(unused, unwanted | replaced, columns, rows, log)
    for key in texts:
        _add_text(columns, key, key, key in options.changing_texts, [key], targets, rows)
    clocks = {key: rows.arrays[key] for key in rows.arrays if is_clock(key, rows, columns.count)}
    columns.labels["clock"] = derived_times.with_pair_joined(clocks)
    if options.is_timed and not stated_rate:
        later = as_list(successors.pop("time", []))
        if later and not observed:
            log.left_out(f"{listed(later)}, since there are no next observations", keys=later)
        _add_time(columns, as_list(targets.pop("time")) + later * bool(observed), rows)
    else:
        times = _unnamed_times(rows, time_keys, columns.count)
        columns.labels["times"] = derived_times.with_pair_joined(times) | times

    in_words = _groups_of_text(targets, rows, columns.count)
    for target, keys in targets.items():
        later = as_list(successors.get(target, []))
        if target in LABELS:
            columns.labels[target] = {key: label_array(target, key, rows, columns.count) for key in as_list(keys)}
            columns.keys[target] = as_list(keys)
        elif target in FLAGS:
            flag = one_per_row(target, numeric_array(target, keys, rows, log), columns.count)
            columns.flags[target] = lazy.with_nan(flag, blank_rows(keys, rows))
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


def _unnamed_times(rows: SourceRows, time_keys: list[str], count: int) -> dict[str, ArrayLike]:
    """The keys that look like times, to be checked for gaps. A blank among integers would read as 0."""
    arrays = {key: rows.arrays[key] for key in time_keys}
    return {
        key: lazy.squeeze(array)
        for key, array in arrays.items()
        if array.shape[0] == count and not (key in rows.blanks and array.dtype.kind in "iu")
    }


def _add_time(columns: Columns, keys: list[str], rows: SourceRows) -> None:
    """`keys` are that of the times, and its successor's if any."""
    array = rows.arrays[keys[0]]
    if not has_row_per_step(array, columns.count) or array.shape[1:] not in ((), (1,)):
        raise row_count_error("time", array, columns.count)
    if keys[0] in rows.complaints and has_numbers(array) and not is_clock(keys[0], rows, columns.count):
        raise InvalidValueError(f"The times in {keys[0]!r:.80} are not all numbers: {rows.complaints[keys[0]]}.")
    columns.labels["time"] = {key: lazy.squeeze(rows.arrays[key]) for key in keys}
    columns.keys["time"] = keys
    if keys[0] in rows.blanks:
        columns.blanks["time"] = rows.blanks[keys[0]]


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
    if not (lazy.is_text(array) and array.shape in ((count,), (count + 1,))) or target in MAIN_FIELDS:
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


def _can_be_field(target: str, key: str, rows: SourceRows, count: int) -> bool:
    """Whether to store a key that the user did not ask for. A faulty main field passes, and raises an error later."""
    array = rows.arrays[key]
    if not has_row_per_step(array, count):
        return target.startswith(MAIN_FIELDS)
    return target in MAIN_FIELDS or (lazy.is_numeric(array) and all(array.shape[1:]))


def _handle_non_field(
    columns: Columns, target: str, key: str, successor_keys: list[str], rows: SourceRows, log: ConversionLog
) -> None:
    """Keep a single value that is an instruction or a frame rate, and log anything else as left out."""
    array = rows.arrays[key]
    has_rows = has_row_per_step(array, columns.count)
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
        return rows.arrays[keys] if is_text and isinstance(keys, str) else numeric_array(name, keys, rows, log)

    keys = targets[target]
    path = target
    if target.partition("/")[0] in RESERVED:
        path = f"source_{target}"
        log.found(f"{target!r:.80} is stored as {path!r:.80}, since batches use that name")
    if any(other.startswith(target + "/") for other in targets):  # a name is a field or a group, never both
        path += "/value"
    array = array_of(target, keys)
    if target == "rewards":
        array = one_per_row(target, array, columns.count)
    elif not has_row_per_step(array, columns.count):
        raise row_count_error(target, array, columns.count)
    elif target == "costs":
        array = lazy.squeeze(array)
    columns.fields[path] = array
    if target in successors:
        later = array_of(f"next_{target}", successors[target])
        columns.successors[path] = later
        columns.successor_keys[path] = as_list(successors[target])
        columns.successor_blanks[path] = blank_rows(successors[target], rows)
        if later.shape != array.shape:
            raise InvalidValueError(
                f"{target} has the shape {array.shape}, but next_{target} has {later.shape}. They must be the same. "
                f"To leave it out, use {drop_options([f'next_{target}'])}"
            )
    is_table_text = is_text and rows.alignment is None and not rows.is_export
    if len(blank := blank_cells(array) if is_table_text else blank_rows(keys, rows)):
        columns.blanks[path] = blank
    if len(array.shape) == 2 and (features := feature_names(keys, rows)) and len(features) == array.shape[1]:
        log.name_columns(rows.stored_as.get(path, path), features)
    columns.keys[path] = as_list(keys)
