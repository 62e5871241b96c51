"""Logs with a row per step: CSV and Parquet files, folders of them, and pandas frames.

Columns are found by their usual names, or by `columns=`. Numbered ones such as `obs_0` and `obs_1`, or `actions[0]`
and `actions[1]`, make one vector.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaystore._extras import require
from replaystore.errors import InvalidValueError
from replaystore.formats import lazy
from replaystore.formats.containers import arrow, cells, delimited, files
from replaystore.formats.names import USUAL, folded, usual_meaning, usual_successors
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
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    columns = {}
    for position, name in enumerate(frame.columns):
        key = "/".join(str(part) for part in name if part != "") if isinstance(name, tuple) else str(name).strip()
        if key in columns:
            raise InvalidValueError(f"The frame has several columns named {key!r}. Rename them.")
        columns[key] = _frame_column(key, frame.iloc[:, position], notes)
    yield _rows(arrow.arrays(pa.table(columns)), {})


def _frame_column(key: str, series: Any, notes: Notes) -> Any:
    pa = require("pyarrow", "convert")
    is_widened = series.dtype == np.float64 and series.hasnans  # pandas makes floats of integers when some are missing
    if is_widened and folded(key) in USUAL["actions"] and (series.dropna() % 1 == 0).all():
        notes.assumed(f"{key!r} holds whole numbers and blanks, so it is integers")
        series = series.astype("Int64")
    if series.dtype == object:
        series = series.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) and cell.ndim > 1 else cell)
    try:
        column = pa.array(series, from_pandas=True)
    except (TypeError, ValueError, OverflowError, pa.ArrowException):  # cells of mixed types
        return pa.array(series.astype(str))
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _csv_rows(paths: Sequence[Path], options: Options, notes: Notes) -> Iterator[Rows]:
    texts = [delimited.read(path, options, notes) for path in paths]
    table, stops = _joined(paths, [text.table for text in texts])

    def place(row: int) -> str:
        file = int(np.searchsorted(stops, row, "right"))
        return f"line {texts[file].lines[row - [0, *stops][file]].as_py():,} of {paths[file].name}"

    table, complaints = cells.typed(table, options.decimal, place)
    found = arrow.arrays(table)
    found.complaints |= complaints
    yield _rows(found, _files(paths, stops))


def _parquet_rows(paths: Sequence[Path], options: Options, notes: Notes) -> Iterator[Rows]:
    table, stops = _joined(paths, [arrow.parquet(path) for path in paths])
    with files.reading(paths[0]):
        found = arrow.arrays(table)
        names = json.loads((table.schema.metadata or {}).get(NAMES, "{}"))
    found.arrays.pop("__index_level_0__", None)
    is_sharded = "episode" in usual_meaning(found.arrays) or "episode" in options.columns
    rows = _rows(found, {} if is_sharded else _files(paths, stops))
    rows.names |= {path: [str(name) for name in features] for path, features in names.items()}
    yield rows


def _joined(paths: Sequence[Path], tables: list[Any]) -> tuple[Any, list[int]]:
    """One table, and where each file's rows stop in it."""
    for path, table in zip(paths, tables, strict=True):
        if odd := set(table.column_names) ^ set(tables[0].column_names):
            raise InvalidValueError(
                f"{path} and {paths[0].name} differ in their columns: only one has {listed(sorted(odd))}. "
                "Files that make one dataset need the same; convert the others separately."
            )
    table = require("pyarrow", "convert").concat_tables(tables, promote_options="permissive")
    if not len(table):
        raise InvalidValueError(f"{paths[0]} has no rows of data.")
    return table, np.cumsum([len(table) for table in tables]).tolist()


def _files(paths: Sequence[Path], stops: list[int]) -> dict[str, int]:
    return dict(zip((path.name for path in paths), stops, strict=True)) if len(paths) > 1 else {}


def _rows(found: arrow.Arrays, file_stops: dict[str, int]) -> Rows:
    keys = list(found.arrays)
    rows = Rows(
        found.arrays, {}, None, files=file_stops, alignment=None, blanks=found.blanks, complaints=found.complaints
    )
    if tuple(keys[:2]) == LEADING and tuple(keys[-len(TRAILING) :]) == TRAILING:
        rows.meaning = {"episode": "episode"} | _exported(rows, keys[2:])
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
    return rows


def _exported(rows: Rows, keys: list[str]) -> dict[str, Any]:
    """Puts the columns `field[name]` and `field[row][column]` of one of our exports together again."""
    groups = defaultdict(list)
    for key in keys:
        groups[key.partition("[")[0]].append(key)
    for path, members in groups.items():
        if members == [path]:
            continue
        labels = [key[len(path) + 1 : -1] for key in members]
        rows.arrays[path] = array = lazy.side_by_side([rows.arrays[key] for key in members])
        shape = [int(size) + 1 for size in labels[-1].split("][") if size.isdecimal()]
        if shape and math.prod(shape) == len(members):
            rows.arrays[path] = lazy.reshaped(array, shape)
        else:
            rows.names[path] = labels
        if members[0] in rows.blanks:
            rows.blanks[path] = rows.blanks[members[0]]
        if text := next((key for key in members if key in rows.complaints), None):
            rows.complaints[path] = rows.complaints[text]
        for key in members:
            del rows.arrays[key]
    return {path: path for path in groups}
