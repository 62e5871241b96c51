"""Writes a Parquet or CSV table with a row per step.

A last observation gets a closing row, whose step fields and end flags are blank. An episode's split is on each of its
rows, and its metadata is on the first.
"""

import csv
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._nesting import is_under
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared.writing import (
    Block,
    ExportTarget,
    blank_row,
    export_episodes,
    feature_names,
    in_blocks,
    log_decoded,
    log_lost_attrs,
)
from replaystore.formats.builtin.tables.exported import ALIASES, COLUMN_NAMES_KEY, LEADING, TRAILING
from replaystore.formats.containers.arrow import pa, pq
from replaystore.formats.containers.cells import escape_formula
from replaystore.formats.containers.lazy import BLOCK_BYTES
from replaystore.formats.log import ConversionLog, listed
from replaystore.schema import is_text, row_bytes

_MAX_COLUMNS = 1023  # of one field in CSV: a picture has more
_BATCH_CELLS = 1 << 18
_CLOSING = ""  # the key of the flag that marks closing rows, which no field can have
# What a CSV heading would lose or misread: brackets, unusual spaces, and a "%" that already looks like an escape.
_NEEDS_ESCAPE = re.compile(r"[\[\]\0]|%(?=[0-9a-fA-F]{2})|[^\S ]|(?<= ) |^ | \Z")


def write_parquet(data: Dataset, target: ExportTarget, log: ConversionLog) -> None:
    blank = _blank_when_closing(data)
    names = json.dumps({_column_name(path): features for path, features in feature_names(data).items()})

    def as_table(block: Block) -> Any:
        closing = block.pop(_CLOSING)
        columns = {key: _arrow_column(rows, closing & (key in blank)) for key, rows in block.items()}
        return pa.table(columns, metadata={COLUMN_NAMES_KEY: names})

    tables = map(as_table, _blocks(data, list(data.fields), _block_rows(data), log))
    first = next(tables)
    with pq.ParquetWriter(target.path, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _arrow_column(rows: NDArray[Any], blank: NDArray[np.bool_]) -> Any:
    if rows.ndim == 1:
        return pa.array(rows, pa.string() if rows.dtype == object else None, mask=blank)
    values = _arrow_column(rows[~blank].reshape(-1, *rows.shape[2:]), np.zeros((~blank).sum() * rows.shape[1], bool))
    offsets = np.concatenate([[0], np.cumsum(~blank)]) * rows.shape[1]
    return pa.LargeListArray.from_arrays(offsets, values, mask=pa.array(blank))


def write_csv(data: Dataset, target: ExportTarget, log: ConversionLog) -> None:
    paths = [path for path, field in data.fields.items() if math.prod(field.shape) <= _MAX_COLUMNS]
    if not any(is_under(path, "observations") for path in paths):
        raise InvalidValueError(f"The observations would take over {_MAX_COLUMNS:,} columns each. Export to npz.")
    if wide := [path for path in data.fields if path not in paths]:
        log.left_out(f"{listed(wide)}, which would take over {_MAX_COLUMNS:,} columns")
    log.assumed("CSV has no types: numbers are written in full, and read back as 64 bits")
    blank = _blank_when_closing(data)
    header = [*LEADING, *(name for path in _in_column_order(paths) for name in _headings(data, path)), *TRAILING]
    texts = [path for path in paths if is_text(data.fields[path]) and not is_under(path, "observations")]
    like_steps = [path for path in texts if data.fields[path].kind == "state"]  # until a closing row has some text
    with target.path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, header))
        for block in _blocks(data, paths, max(1, _BATCH_CELLS // len(header)), log):
            closing = block.pop(_CLOSING)
            like_steps = [path for path in like_steps if not any(block[_column_name(path)][closing])]
            cells = [_csv_cells(rows, closing & (key in blank)) for key, rows in block.items()]
            writer.writerows(np.hstack(cells).tolist())
    if like_steps:
        log.assumed(f"{listed(like_steps)} has no text in any last state, so it reads back as a step field")


def _column_name(path: str) -> str:
    """A field's name in the table, whose first column is "episode" already."""
    return ALIASES[path] if path == "episode" else path


def _headings(data: Dataset, path: str) -> list[str]:
    shape = data.fields[path].shape
    names = feature_names(data).get(path)
    heading = _escape(_column_name(path))
    if names and shape == (len(names),) == (len(set(map(str, names))),):
        return [f"{heading}[{_escape(str(name))}]" for name in names]
    return [heading + "".join(f"[{index}]" for index in place) for place in np.ndindex(shape)]


def _escape(name: str) -> str:
    """A name as part of a heading, with URL escapes where it needs them.

    >>> _escape("a[0]"), _escape("load in %")
    ('a%5B0%5D', 'load in %')
    """
    return _NEEDS_ESCAPE.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)


def _csv_cells(rows: NDArray[Any], blank: NDArray[np.bool_]) -> NDArray[Any]:
    if rows.dtype == object:
        return np.array([[escape_formula(text or "")] for text in rows], object)
    cells = rows.reshape(len(rows), -1).astype(object)  # Python prints the shortest text that reads back the same
    cells[blank] = ""
    return cells


def _blank_when_closing(data: Dataset) -> set[str]:
    step_fields = {_column_name(path) for path, field in data.fields.items() if field.kind == "step"}
    return step_fields | {"terminated", "truncated"}


def _in_column_order(paths: list[str]) -> list[str]:
    groups = ("observations", "actions", "rewards")
    return sorted(paths, key=lambda path: next((n for n, group in enumerate(groups) if is_under(path, group)), 3))


def _block_rows(data: Dataset) -> int:
    """How many rows to hold at once. The columns that every table has take about 64 bytes a row."""
    return max(1, BLOCK_BYTES // (64 + sum(map(row_bytes, data.fields.values()))))


def _blocks(data: Dataset, paths: list[str], size: int, log: ConversionLog) -> Iterator[Block]:
    """The table's rows, at most `size` at a time, whatever the lengths of the episodes."""
    if taken := [path for path in paths if path in ALIASES.values()]:
        raise InvalidValueError(
            f"This format cannot have a field named {taken[0]!r}. Rename it with `replaystore edit --rename-field`."
        )
    log_decoded(data, paths, log)
    log_lost_attrs(data, log, kept=("column_names",))
    for _, block in in_blocks(_episode_blocks(data, _in_column_order(paths), log)):
        for start in range(0, len(block[_CLOSING]), size):
            yield {key: rows[start : start + size] for key, rows in block.items()}


def _episode_blocks(data: Dataset, paths: list[str], log: ConversionLog) -> Iterator[Block]:
    size = _block_rows(data)
    for episode in export_episodes(data, log, paths):
        count = episode.steps + episode.has_last_observation
        for start in range(0, count, size):
            t = np.arange(start, min(start + size, count))
            is_last = t >= episode.steps - 1
            metadata = np.full(len(t), None, object)
            if start == 0:
                metadata[0] = json.dumps(episode.metadata)
            yield {
                "episode": np.full(len(t), episode.id),
                "t": t,
                **{_column_name(path): _pad(episode.fields[path][start : start + size], len(t)) for path in paths},
                "terminated": is_last & episode.terminated,
                "truncated": is_last & (not episode.terminated),
                "resumed": np.full(len(t), episode.resumed),
                "split": np.full(len(t), episode.split, object),
                "metadata": metadata,
                _CLOSING: t == episode.steps,
            }


def _pad(rows: NDArray[Any], count: int) -> NDArray[Any]:
    """A step field has no value in the closing row, so it gets a blank one there."""
    return rows if len(rows) == count else np.concatenate([rows, blank_row(rows)])
