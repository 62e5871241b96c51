"""Logs with a row per step: CSV and Parquet files, folders of them, and pandas frames.

Columns are found by their usual names, or by `columns=`. Numbered ones such as `obs_0` and `obs_1`, or `actions[0]`
and `actions[1]`, make one vector.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from replaystore._extras import require
from replaystore.errors import InvalidValueError, ReplayStoreError
from replaystore.formats import lazy
from replaystore.formats.columns import LABELS, ROLES
from replaystore.formats.containers import arrow, cells, delimited, files
from replaystore.formats.names import USUAL, as_list, folded, select, usual_meaning, usual_successors
from replaystore.formats.notes import Notes, listed
from replaystore.formats.options import Options
from replaystore.formats.readers.folders import listing
from replaystore.formats.source import Rows, Source, naturally

# The columns of our own exports, around those of the fields.
LEADING = ("episode", "t")
TRAILING = ("terminated", "truncated", "resumed", "split", "metadata")
NAMES = b"replaystore.column_names"  # in a Parquet file's metadata


def read_csv(path: Path, options: Options, notes: Notes) -> Source:
    return Source([partial(_csv_rows, listing(path, "csv", notes))])  # one part, so that all files agree on types


def read_parquet(path: Path, options: Options, notes: Notes) -> Source:
    return Source([partial(_parquet_rows, listing(path, "parquet", notes))])


def frame_rows(frame: Any, options: Options, notes: Notes) -> Iterator[Rows]:
    pa = require("pyarrow", "convert")
    notes.read(rows=len(frame))
    if None in frame.index.names and frame.index.dtype.kind not in "iu":
        notes.left_out("The frame's index, which has no name", "frame.reset_index() makes it a column.")
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    columns = {}
    for position, name in enumerate(frame.columns):
        key = "/".join(str(part) for part in name if part != "") if isinstance(name, tuple) else str(name).strip()
        if key in columns:
            raise InvalidValueError(f"The frame has several columns named {key!r}. Rename them.")
        columns[key] = _frame_column(key, frame.iloc[:, position], notes)
    yield _rows(_arrays(pa.table(columns), options, notes), {}, options, notes)


def _frame_column(key: str, series: Any, notes: Notes) -> Any:
    pa = require("pyarrow", "convert")
    is_widened = series.dtype == np.float64 and series.hasnans  # pandas makes floats of integers when some are missing
    if is_widened and folded(key) in USUAL["actions"] and (series.dropna() % 1 == 0).all():
        notes.assumed(f"{key!r} holds whole numbers and blanks, so it is integers", quiet=True)
        series = series.astype("Int64")
    if series.dtype == object:
        series = series.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) and cell.ndim > 1 else cell)
    for kind in (None, pa.uint64()):  # Arrow takes Python's integers for int64 unless it is told
        with suppress(TypeError, ValueError, OverflowError, pa.ArrowException):
            if kind is None or all(type(cell) is int for cell in series.dropna()):
                return pa.array(series, kind, from_pandas=True)
    return pa.array(series.astype(str), mask=series.isna().to_numpy())  # cells of mixed types


def _csv_rows(paths: Sequence[Path], options: Options, notes: Notes) -> Iterator[Rows]:
    texts = [delimited.read(path, options, notes) for path in paths]
    table, stops = _joined(paths, [text.table for text in texts])

    def place(row: int) -> str:
        file = int(np.searchsorted(stops, row, "right"))
        return f"line {texts[file].lines[row - [0, *stops][file]].as_py():,} of {paths[file].name}"

    table, complaints = cells.typed(table, _label_keys(table.column_names, options), options.decimal, place, notes)
    found = _arrays(table, options, notes)
    found.complaints |= complaints
    yield _rows(found, _files(paths, stops), options, notes)


def _parquet_rows(paths: Sequence[Path], options: Options, notes: Notes) -> Iterator[Rows]:
    notes.read(rows=sum(map(arrow.parquet_row_count, paths)))
    table, stops = _joined(paths, [arrow.parquet(path) for path in paths])
    metadata = table.schema.metadata or {}
    with files.reading(paths[0]):
        found = _arrays(table, options, notes)
        names = json.loads(metadata.get(NAMES, "{}"))
    index = [key for key in found.arrays if key.startswith("__index_level_")]
    if len(index) == 1 and NAMES not in metadata and found.arrays[index[0]].dtype.kind in "iu":
        notes.left_out("The row numbers that pandas saved", keys=index, quiet=True)
        del found.arrays[index[0]]
    is_sharded = "episode" in usual_meaning(found.arrays) or "episode" in options.columns
    rows = _rows(found, {} if is_sharded else _files(paths, stops), options, notes, whole_fields=NAMES in metadata)
    rows.names |= {path: [str(name) for name in features] for path, features in names.items()}
    yield rows


def _chosen(target: str, keys: list[str], options: Options) -> list[str]:
    """The keys that the user gave for `target`. A wrong choice is reported later, with the table's other columns."""
    with suppress(ReplayStoreError):
        return [key for some in select(target, options.columns.get(target), keys).values() for key in as_list(some)]
    return []


def _label_keys(keys: list[str], options: Options) -> set[str]:
    """The columns of episode ids and of splits, whose cells are names even if they look like numbers."""
    usual = {} if _is_export(keys) else usual_meaning(keys)
    labels = set()
    for role in ("episode", "split"):
        labels.update(_chosen(role, keys, options) if role in options.columns else [usual.get(role, role)])
    return labels.intersection(keys)


def _arrays(table: Any, options: Options, notes: Notes) -> arrow.Arrays:
    """The table's columns, with ids kept exact, and an empty id counted as blank."""
    pa = require("pyarrow", "convert")
    notes.read(keys=[column.name for column in table.schema if not pa.types.is_struct(column.type)])
    labels = _label_keys(table.column_names, options)
    for position, column in enumerate(table.schema):
        if column.name in labels and pa.types.is_decimal(column.type):  # float64 would merge long ids
            table = table.set_column(position, column.name, table.column(position).cast(pa.string()))
    found = arrow.arrays(table, notes, blank_rows=True)
    for key in labels.intersection(found.arrays):
        if lazy.is_text(found.arrays[key]) and len(table):
            empty = [start + np.flatnonzero(~block.astype(bool)) for start, block in lazy.blocks(found.arrays[key])]
            if len(blanks := np.concatenate(empty)):
                found.blanks[key] = blanks
    return found


def _joined(paths: Sequence[Path], tables: list[Any]) -> tuple[Any, list[int]]:
    """One table, and where each file's rows stop in it."""
    for path, table in zip(paths, tables, strict=True):
        if twice := [name for name, count in Counter(table.column_names).items() if count > 1]:
            raise InvalidValueError(f"{path} has several columns named {twice[0]!r:.80}. Rename them.")
        if odd := set(table.column_names) ^ set(tables[0].column_names):
            raise InvalidValueError(
                f"{path} and {paths[0].name} differ in their columns: only one has {listed(sorted(odd))}. "
                "Files that make one dataset need the same; convert the others separately."
            )
    pa = require("pyarrow", "convert")
    if any(table.schema != tables[0].schema for table in tables):
        tables = _with_same_encoding(tables)
    table = pa.concat_tables(tables, promote_options="permissive")
    if not len(table):
        raise InvalidValueError(f"{paths[0]} has no rows of data.")
    return table, np.cumsum([len(table) for table in tables]).tolist()


def _with_same_encoding(tables: list[Any]) -> list[Any]:
    """Arrow cannot join text in a dictionary with plain text, so a column that is in one anywhere is put in one."""
    pa = require("pyarrow", "convert")
    flat = []
    for table in tables:
        while structs := [column.name for column in table.schema if pa.types.is_struct(column.type)]:
            position = table.column_names.index(structs[0])
            column = table.column(position)
            table = table.remove_column(position)
            for child, values in zip(column.type, column.flatten(), strict=True):
                table = table.add_column(position, child.with_name(f"{structs[0]}/{child.name}"), values)
                position += 1
        flat.append(table)
    encoded = {column.name for table in flat for column in table.schema if pa.types.is_dictionary(column.type)}
    for number, table in enumerate(flat):
        for position, column in enumerate(table.schema):
            if column.name in encoded and not pa.types.is_null(column.type):
                flat[number] = flat[number].set_column(position, column.name, table[position].dictionary_encode())
    return flat


def _files(paths: Sequence[Path], stops: list[int]) -> dict[str, int]:
    return dict(zip((path.name for path in paths), stops, strict=True)) if len(paths) > 1 else {}


def _is_export(keys: list[str]) -> bool:
    return tuple(keys[: len(LEADING)]) == LEADING and tuple(keys[-len(TRAILING) :]) == TRAILING


def _rows(
    found: arrow.Arrays, file_stops: dict[str, int], options: Options, notes: Notes, whole_fields: bool = False
) -> Rows:
    """With `whole_fields`, an export has a column for each field, and so a name such as "a[0]" means just that."""
    keys = list(found.arrays)
    rows = Rows(
        found.arrays, {}, None, files=file_stops, alignment=None, blanks=found.blanks, complaints=found.complaints
    )
    if _is_export(keys):
        fields = keys[len(LEADING) : -len(TRAILING)]
        if not whole_fields:
            fields = _join_exported(rows, fields, notes)
        rows.meaning = {key: key for key in ("episode", *fields, *TRAILING) if key not in fields or key not in ROLES}
        for key in set(fields).intersection(ROLES):
            rows.meaning[f"source_{key}"] = key
            notes.warn(f"The field {key!r} is stored as 'source_{key}', since that name marks episode borders")
        rows.successors = dict.fromkeys(fields, "")  # a field named "next_x" is not "x" a step later
        notes.left_out("'t', which only counts rows", keys=["t"], quiet=True)
        del rows.arrays["t"]
        return rows
    vectors = defaultdict(list)
    for key in keys:
        if numbered := re.fullmatch(r"(.*?)[\s_.\[-]*\d+\]?", key):
            vectors[numbered[1]].append(key)
    usual = usual_meaning(keys)
    rows.successors = usual_successors(keys)
    rows.meaning = {
        target: sorted(vectors[stem], key=naturally)
        for target, stem in usual_meaning(vectors).items()
        if target in ("observations", "actions") and not any(other.startswith(target) for other in usual)
    } | usual
    chosen = [_chosen(target, keys, options) for target in options.columns if target not in LABELS]
    for members in (*map(as_list, rows.meaning.values()), *chosen):
        _keep_integers_exact(rows, members, notes)
    return rows


def _keep_integers_exact(rows: Rows, keys: list[str], notes: Notes) -> None:
    """NumPy joins int64 with uint64 or with floats as float64, which rounds. Use uint64 if it fits, or else warn."""
    arrays = {key: rows.arrays[key] for key in keys}
    if len(arrays) < 2 or np.result_type(*{array.dtype for array in arrays.values()}).kind != "f":
        return
    integers = {key: array for key, array in arrays.items() if array.dtype.kind in "biu"}
    extremes = [
        int(extreme)
        for array in integers.values()
        for _, block in lazy.blocks(array)
        for extreme in (block.min(initial=0), block.max(initial=0))
    ]
    if len(integers) == len(arrays) and min(extremes, default=0) >= 0:
        rows.arrays |= {key: lazy.reshaped(array, array.shape[1:], np.uint64) for key, array in arrays.items()}
    elif max(map(abs, extremes), default=0) > 2**53:
        text = f"{listed(keys, 4)} make one vector of float64, which rounds whole numbers above 2**53"
        notes.warn(text, "--column NAME=KEY keeps a column exact, as a field of its own.")


def _join_exported(rows: Rows, keys: list[str], notes: Notes) -> list[str]:
    """Join the columns `field[name]` and `field[row][column]` of one of our CSV exports, and list the fields."""
    groups = defaultdict(list)
    for key in keys:
        groups[key.partition("[")[0]].append(key)
    joined = {}
    for heading, members in groups.items():
        path = unquote(heading)
        _keep_integers_exact(rows, members, notes)
        parts = [rows.arrays.pop(key) for key in members]
        joined[path] = parts[0]
        if members != [heading]:
            labels = [key[len(heading) + 1 : -1] for key in members]
            joined[path] = lazy.side_by_side(parts)
            if shape := _indexed_shape(labels):
                joined[path] = lazy.reshaped(joined[path], shape)
            else:
                rows.names[path] = [unquote(label) for label in labels]
        notes.used(members)
        blanks = [rows.blanks.pop(key, np.empty(0, np.int64)) for key in members]
        blank_rows = reduce(np.intersect1d, blanks)
        for key, part, own in zip(members, parts, blanks, strict=True):
            if part.dtype.kind != "f" and len(odd := np.setdiff1d(own, blank_rows)):
                raise InvalidValueError(
                    f"{key!r:.80} is blank in row {odd[0]:,} of the data, counted from 0, but the rest of "
                    f"{path!r:.80} is not. Fill it in."
                )
        if len(blank_rows):
            rows.blanks[path] = blank_rows
        if any(len(own) > len(blank_rows) for own in blanks):
            notes.warn(f"{path} has cells without a number. They are NaN")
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
    return shape if labels == ["][".join(map(str, place)) for place in np.ndindex(*shape)] else []
