"""Recognises the CSV and Parquet tables that `export` writes, and turns their columns back into fields."""

import math
from collections import defaultdict
from functools import reduce
from urllib.parse import unquote

import numpy as np

from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.log import ConversionLog
from replaystore.formats.segmenting.columns import NO_ROWS
from replaystore.formats.segmenting.texts import blank_cells
from replaystore.formats.source import SourceRows

# The columns of our own exports, before and after the fields' columns.
LEADING = ("episode", "t")
TRAILING = ("terminated", "truncated", "resumed", "split", "metadata")
COLUMN_NAMES_KEY = b"replaystore.column_names"  # in a Parquet file's metadata
# Stand-in names for fields that are named like a role. Only "episode" is also a column of the table.
ALIASES = {name: f"{name} (field)" for name in ("episode", "done", "first")}


def is_export(keys: list[str]) -> bool:
    return tuple(keys[: len(LEADING)]) == LEADING and tuple(keys[-len(TRAILING) :]) == TRAILING


def restore_fields(rows: SourceRows, whole_fields: bool, log: ConversionLog) -> None:
    """Give `rows` the exported fields. With `whole_fields`, each field is one column already, as in Parquet."""
    keys = list(rows.arrays)
    fields = keys[len(LEADING) : -len(TRAILING)]
    if not whole_fields:
        fields = _join_columns(rows, fields, log)
    rows.meaning = {"episode": "episode"} | {ALIASES.get(key, key): key for key in (*fields, *TRAILING)}
    rows.is_export = True
    rows.stored_as = {alias: name for name, alias in ALIASES.items()}
    _keep_nan_as_values(rows, fields, log)
    _find_step_texts(rows, fields, whole_fields)
    rows.successors = dict.fromkeys(fields, "")  # a field named "next_x" is not "x" a step later
    log.left_out("'t', which only counts rows", keys=["t"], quiet=True)
    del rows.arrays["t"]


def _keep_nan_as_values(rows: SourceRows, fields: list[str], log: ConversionLog) -> None:
    """A closing row has no end flags. NaN in any other row is a value, and says nothing about the alignment."""
    closing = rows.blanks.get("terminated", NO_ROWS)
    for key in fields:
        if key in rows.blanks and rows.arrays[key].dtype.kind == "f":
            if len(values := np.setdiff1d(rows.blanks[key], closing)):
                log.warn_of_blanks(key, values)
            rows.blanks[key] = np.intersect1d(rows.blanks[key], closing)
        elif is_under(key, "actions") and lazy.is_text(rows.arrays[key]):  # in CSV, "" looks like no text at all
            rows.blanks[key] = closing


def _find_step_texts(rows: SourceRows, fields: list[str], has_nulls: bool) -> None:
    """The text of a step is null in every closing row. In CSV it is empty there, which that of a state can be too."""
    closing = rows.blanks.get("terminated", NO_ROWS)
    for key in fields:
        if lazy.is_text(array := rows.arrays[key]):
            blank = rows.blanks.get(key, NO_ROWS) if has_nulls else blank_cells(array)
            if np.isin(closing, blank).all():
                rows.step_texts.add(key)


def keep_integers_exact(rows: SourceRows, keys: list[str]) -> None:
    """Make all these columns uint64 if one is and the others fit. NumPy would join int64 and uint64 as float64."""
    arrays = {key: rows.arrays[key] for key in keys}
    kinds = {array.dtype.kind for array in arrays.values()}
    if kinds != {"i", "u"} or not any(array.dtype == np.uint64 for array in arrays.values()):
        return
    if all((block >= 0).all() for array in arrays.values() for _, block in lazy.blocks(array)):
        rows.arrays |= {key: lazy.reshape_rows(array, array.shape[1:], np.uint64) for key, array in arrays.items()}


def _join_columns(rows: SourceRows, keys: list[str], log: ConversionLog) -> list[str]:
    """Join the columns `field[name]` and `field[row][column]` of one of our CSV exports, and list the fields."""
    groups = defaultdict(list)
    for key in keys:
        groups[key.partition("[")[0]].append(key)
    joined = {}
    for heading, members in groups.items():
        path = unquote(heading)
        keep_integers_exact(rows, members)
        parts = [rows.arrays.pop(key) for key in members]
        joined[path] = parts[0]
        if members != [heading]:
            labels = [key[len(heading) + 1 : -1] for key in members]
            joined[path] = lazy.column_stack(parts)
            if shape := _indexed_shape(labels):
                joined[path] = lazy.reshape_rows(joined[path], shape)
            else:
                rows.names[path] = [unquote(label) for label in labels]
        log.used(members)
        blanks = [rows.blanks.pop(key, NO_ROWS) for key in members]
        blank_rows = reduce(np.intersect1d, blanks)
        for key, part, part_blanks in zip(members, parts, blanks, strict=True):
            if part.dtype.kind != "f" and len(stray := np.setdiff1d(part_blanks, blank_rows)):
                raise InvalidValueError(
                    f"{key!r:.80} is blank in row {stray[0]:,} of the data, counted from 0, but the rest of "
                    f"{path!r:.80} is not. Fill it in."
                )
        if len(blank_rows):
            rows.blanks[path] = blank_rows
        if any(len(part_blanks) > len(blank_rows) for part_blanks in blanks):
            log.warn(f"{path} has cells without a number. They are NaN")
        if text := next((key for key in members if key in rows.complaints), None):
            rows.complaints[path] = rows.complaints[text]
    rows.arrays |= joined
    return list(joined)


def _indexed_shape(labels: list[str]) -> list[int]:
    """The shape whose indices `labels` are, in order, or [] if they are names.

    >>> _indexed_shape(["0][0", "0][1"]), _indexed_shape(["hip", "1"])
    ([1, 2], [])
    """
    shape = [int(index) + 1 for index in labels[-1].split("][") if index.isdecimal()]
    if not shape or math.prod(shape) != len(labels):
        return []
    return shape if labels == ["][".join(map(str, index)) for index in np.ndindex(*shape)] else []
