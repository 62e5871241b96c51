"""Reads CSV, Parquet, JSON and Excel files, folders of them, and pandas frames.

Columns are found by their usual names, or by `columns=`. Numbered ones such as `obs_0` and `obs_1`, or `actions[0]`
and `actions[1]`, make one vector.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.errors import InvalidValueError, ReplayStoreError
from replaystore.formats.builtin.shared.folders import file_metadata, list_files
from replaystore.formats.builtin.tables import exported
from replaystore.formats.builtin.tables.exported import COLUMN_NAMES_KEY, keep_integers_exact
from replaystore.formats.builtin.tables.json_steps import JsonSteps
from replaystore.formats.builtin.tables.packed import refuse_packed
from replaystore.formats.containers import arrow, cells, delimited, files, json_lines, lazy, workbook
from replaystore.formats.containers.arrow import pa
from replaystore.formats.containers.pictures import holds_encoded_pictures
from replaystore.formats.json_values import with_label
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import names
from replaystore.formats.segmenting.meaning import LABELS
from replaystore.formats.source import SourceDataset, SourceRows


def read_csv(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    """All files are one part, so that they agree on types."""
    return SourceDataset([partial(_csv_rows, path, list_files(path, "csv", log))])


def read_parquet(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    return SourceDataset([partial(_parquet_rows, path, list_files(path, "parquet", log))])


def read_json(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    return SourceDataset([partial(_json_rows, path, list_files(path, "json", log))])


def read_xlsx(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    return SourceDataset([partial(_xlsx_rows, path, list_files(path, "xlsx", log))])


def read_frame(frame: Any, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    log.read(rows=len(frame))
    if None in frame.index.names and frame.index.dtype.kind not in "iu":
        log.left_out("The frame's index, which has no name", "frame.reset_index() makes it a column.")
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    columns = {}
    for position, name in enumerate(frame.columns):
        key = "/".join(str(part) for part in name if part != "") if isinstance(name, tuple) else str(name).strip()
        if key in columns:
            raise InvalidValueError(f"The frame has several columns named {key!r}. Rename them.")
        columns[key] = _frame_column(key, frame.iloc[:, position], log)
    yield _source_rows(_table_arrays(pa.table(columns), options, log), options, log)


def _frame_column(key: str, series: Any, log: ConversionLog) -> Any:
    is_widened = series.dtype == np.float64 and series.hasnans  # pandas makes floats of integers when some are missing
    if is_widened and names.normalize(key) in names.USUAL_NAMES["actions"] and (series.dropna() % 1 == 0).all():
        log.assumed(f"{key!r} holds whole numbers and blanks, so it is integers", quiet=True)
        series = series.astype("Int64")
    if series.dtype == object:
        series = series.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) and cell.ndim > 1 else cell)
    for kind in (None, pa.uint64()):  # Arrow infers int64 for Python integers, which overflows above 2**63
        with suppress(TypeError, ValueError, OverflowError, pa.ArrowException):
            if kind is None or all(type(cell) is int for cell in series.dropna()):
                return pa.array(series, kind, from_pandas=True)
    return pa.array(series.astype(str), mask=series.isna().to_numpy())  # cells of mixed types


def _csv_rows(source: Path, paths: Sequence[Path], options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    texts = [delimited.read(path, options, log) for path in paths]
    yield _parsed_rows(paths, texts, [file_metadata(source, path, log) for path in paths], options, log)


def _xlsx_rows(source: Path, paths: Sequence[Path], options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    sheet_paths, texts, pieces = [], [], []
    for path in paths:
        sheets = workbook.read(path, options, log)
        metadata = file_metadata(source, path, log)
        for name, text in sheets.items():
            sheet_paths.append(path)
            texts.append(text)
            pieces.append(metadata | {"file": f"{metadata['file']}#{name}"} if len(sheets) > 1 else metadata)
    yield _parsed_rows(sheet_paths, texts, pieces, options, log)


def _parsed_rows(
    paths: Sequence[Path],
    texts: list[delimited.TextTable],
    pieces: list[dict[str, Any]],
    options: ReadOptions,
    log: ConversionLog,
) -> SourceRows:
    """The rows in tables of text. `pieces` holds each table's metadata."""
    table, stops = _concatenate(paths, [text.table for text in texts])

    def place(row: int) -> str:
        file = int(np.searchsorted(stops, row, "right"))
        return f"line {texts[file].lines[row - [0, *stops][file]].as_py():,} of {pieces[file]['file']}"

    labels = _label_keys(table.column_names, options)
    table, complaints = cells.parse_columns(table, labels, options.decimal, place, log)
    found = _table_arrays(table, options, log)
    found.complaints |= complaints
    return _with_files(_source_rows(found, options, log), pieces, stops)


def _json_rows(source: Path, paths: Sequence[Path], options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    """A run of steps is cut from the next as a file is."""
    readers = [JsonSteps(path, options, log) for path in paths]
    if not (parts := arrow.collect(table for reader in readers for table in json_lines.tables(reader))):
        raise InvalidValueError(f"{source} has no rows of data.")
    pieces, stops = [], []
    start = 0
    for reader in readers:
        metadata = file_metadata(source, reader.path, log)
        runs = reader.runs
        for number, run in enumerate(runs):
            name = f"{metadata['file']}#{number}" if len(runs) > 1 or run.stop < reader.count else metadata["file"]
            pieces.append(metadata | with_label(run.metadata, "file", name))
            stops.append(start + run.stop)
        start += reader.count
        if stops[-1:] != [start]:
            pieces.append(metadata)
            stops.append(start)
    found = _table_arrays(json_lines.join(source, parts), options, log)
    rows = _source_rows(found, options, log)
    is_sharded = not any(reader.runs for reader in readers) and _is_sharded(found, pieces, stops, options)
    yield rows if is_sharded else _with_files(rows, pieces, stops)


def _parquet_rows(
    source: Path, paths: Sequence[Path], options: ReadOptions, log: ConversionLog
) -> Iterator[SourceRows]:
    log.read(rows=sum(map(arrow.parquet_row_count, paths)))
    table, stops = _concatenate(paths, arrow.collect(map(arrow.parquet, paths)))
    metadata = table.schema.metadata or {}
    with files.reading(paths[0]):
        found = _table_arrays(table, options, log)
        feature_names = json.loads(metadata.get(COLUMN_NAMES_KEY, "{}"))
    index = [key for key in found.arrays if key.startswith("__index_level_")]
    if len(index) == 1 and COLUMN_NAMES_KEY not in metadata and found.arrays[index[0]].dtype.kind in "iu":
        log.left_out("The row numbers that pandas saved", keys=index, quiet=True)
        del found.arrays[index[0]]
    pieces = [file_metadata(source, path, log) for path in paths]
    rows = _source_rows(found, options, log, whole_fields=COLUMN_NAMES_KEY in metadata)
    rows.names |= {path: [str(name) for name in features] for path, features in feature_names.items()}
    yield rows if _is_sharded(found, pieces, stops, options) else _with_files(rows, pieces, stops)


def _is_sharded(found: arrow.Arrays, pieces: list[dict[str, Any]], stops: list[int], options: ReadOptions) -> bool:
    """Whether the files are parts of one table. If all start with the same id, each may number its own episodes."""
    ids = [found.arrays[key] for key in _label_keys(list(found.arrays), options, ["episode"])]
    first_ids = {str([array[start : start + 1].tolist() for array in ids]) for start in {0, *stops} - {stops[-1]}}
    return len(first_ids) > 1 and all(len(metadata) == 1 for metadata in pieces)


def _chosen_keys(target: str, keys: list[str], options: ReadOptions) -> list[str]:
    """The keys that the user gave for `target`. A wrong choice is reported later, with the table's other columns."""
    with suppress(ReplayStoreError):
        chosen = names.select(target, options.columns.get(target), keys)
        return [key for some in chosen.values() for key in names.as_list(some)]
    return []


def _label_keys(keys: list[str], options: ReadOptions, roles: Sequence[str] = ("episode", "split")) -> set[str]:
    """The columns of episode ids and of splits, whose cells are names even if they look like numbers."""
    usual = {} if exported.is_export(keys) else names.usual_meaning(keys)
    labels = set()
    for role in roles:
        labels.update(_chosen_keys(role, keys, options) if role in options.columns else [usual.get(role, role)])
    return labels.intersection(keys)


def _table_arrays(table: Any, options: ReadOptions, log: ConversionLog) -> arrow.Arrays:
    """The table's columns, with ids kept exact, and an empty id counted as blank."""
    log.read(keys=[column.name for column in table.schema if not pa.types.is_struct(column.type)])
    labels = _label_keys(table.column_names, options)
    for position, column in enumerate(table.schema):
        has_blank_numbers = pa.types.is_primitive(column.type) and table.column(position).null_count
        # As numbers, long decimal ids would merge, and a blank would read as 0.
        if column.name in labels and (pa.types.is_decimal(column.type) or has_blank_numbers):
            table = table.set_column(position, column.name, table.column(position).cast(pa.string()))
    found = arrow.arrays(table, log, blank_rows=True)
    for column in table.schema:
        if options.is_timed and pa.types.is_duration(column.type):  # as text, it would have no unit
            found.arrays[column.name] = table[column.name].to_numpy()
    for name in [key.removesuffix("/bytes") for key in found.arrays if key.endswith("/bytes")]:
        if f"{name}/path" in found.arrays and holds_encoded_pictures(found.arrays[f"{name}/bytes"]):
            found.arrays[name] = found.arrays.pop(f"{name}/bytes")  # as Hugging Face's datasets store a picture
            del found.arrays[f"{name}/path"]
            log.left_out(f"The file names of the pictures in {name!r:.80}", quiet=True)
    for key in labels.intersection(found.arrays):
        if lazy.is_text(found.arrays[key]) and len(table):
            empty = [start + np.flatnonzero(~block.astype(bool)) for start, block in lazy.blocks(found.arrays[key])]
            if len(blanks := np.concatenate(empty)):
                found.blanks[key] = blanks
    return found


def _concatenate(paths: Sequence[Path], tables: list[Any]) -> tuple[Any, list[int]]:
    """Concatenate the files' tables. Also returns the row at which each file stops."""
    for path, table in zip(paths, tables, strict=True):
        if duplicates := [name for name, count in Counter(table.column_names).items() if count > 1]:
            raise InvalidValueError(f"{path} has several columns named {duplicates[0]!r:.80}. Rename them.")
        if differing := set(table.column_names) ^ set(tables[0].column_names):
            raise InvalidValueError(
                f"{path} and {paths[0].name} differ in their columns: only one has {listed(sorted(differing))}. "
                "Files that make one dataset need the same; convert the others separately. If they are sensors of one "
                "run, stack them in one table, as pandas.concat does, sort it by time, and use --time and --rate."
            )
    if any(table.schema != tables[0].schema for table in tables):
        tables = _unify_encodings(tables)
    table = pa.concat_tables(tables, promote_options="permissive")
    if not len(table):
        raise InvalidValueError(f"{paths[0]} has no rows of data.")
    return table, np.cumsum([len(table) for table in tables]).tolist()


def _unify_encodings(tables: list[Any]) -> list[Any]:
    """Dictionary-encode a column in all tables if it is so in any, since Arrow cannot concatenate the two forms."""
    flat = [_flatten_structs(table) for table in tables]
    encoded = {column.name for table in flat for column in table.schema if pa.types.is_dictionary(column.type)}
    for number, table in enumerate(flat):
        for position, column in enumerate(table.schema):
            if column.name in encoded and not pa.types.is_null(column.type):
                flat[number] = flat[number].set_column(position, column.name, table[position].dictionary_encode())
    return flat


def _flatten_structs(table: Any) -> Any:
    """Replace each struct column with a column "struct/member" for each of its members."""
    while structs := [column.name for column in table.schema if pa.types.is_struct(column.type)]:
        position = table.column_names.index(structs[0])
        column = table.column(position)
        table = table.remove_column(position)
        for offset, (child, values) in enumerate(zip(column.type, column.flatten(), strict=True)):
            table = table.add_column(position + offset, child.with_name(f"{structs[0]}/{child.name}"), values)
    return table


def _with_files(rows: SourceRows, pieces: list[dict[str, Any]], stops: list[int]) -> SourceRows:
    """`pieces` holds each file's metadata, with its name under "file". One file with no more than that is not named."""
    if len(pieces) > 1 or len(pieces[0]) > 1:
        rows.files = {metadata["file"]: stop for metadata, stop in zip(pieces, stops, strict=True)}
        rows.file_metadata = {metadata["file"]: metadata for metadata in pieces}
    return rows


def _source_rows(
    found: arrow.Arrays, options: ReadOptions, log: ConversionLog, whole_fields: bool = False
) -> SourceRows:
    """Give the columns their meaning. `whole_fields` marks a Parquet export, where "a[0]" is a field's full name."""
    keys = list(found.arrays)
    rows = SourceRows(found.arrays, {}, others=None, alignment=None, blanks=found.blanks, complaints=found.complaints)
    if exported.is_export(keys):
        exported.restore_fields(rows, whole_fields, log)
        return rows
    texts = {key: array for key, array in found.arrays.items() if lazy.is_text(array) and array.shape[0]}
    refuse_packed({key: array[:1][0] for key, array in texts.items()}, options)
    vectors = names.numbered_columns(keys)
    usual = names.usual_meaning(keys)
    rows.successors = names.usual_successors(keys)
    rows.meaning = {
        target: vectors[stem]
        for target, stem in names.usual_meaning(vectors).items()
        if target in ("observations", "actions") and not any(other.startswith(target) for other in usual)
    } | usual
    chosen = [_chosen_keys(target, keys, options) for target in options.columns if target not in LABELS]
    for members in (*map(names.as_list, rows.meaning.values()), *chosen):
        keep_integers_exact(rows, members)
    return rows
