"""A table with a row per step, in Parquet or CSV. A last observation gets a closing row, blank in all that is a step's.

An episode's split and metadata are on each of its rows and on its first, respectively.
"""

import csv
import json
import math
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _progress
from replaystore._extras import require
from replaystore._nesting import is_under
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.exported_tables import ALIASES, LEADING, NAMES, TRAILING
from replaystore.formats.containers.cells import guarded
from replaystore.formats.containers.lazy import BLOCK_BYTES
from replaystore.formats.exports.flat import Block, in_blocks
from replaystore.formats.exports.target import ExportTarget, note_attrs
from replaystore.formats.log import ConversionLog, listed
from replaystore.schema import row_bytes
from replaystore.storage.format import records
from replaystore.views.view import parse_metadata

_MOST_COLUMNS = 1023  # of one field in CSV: a picture has more
_BATCH_CELLS = 1 << 18
_CLOSING = ""  # the key of the flag that marks closing rows, which no field can have
# What a CSV heading would lose or misread: brackets, unusual spaces, and a "%" that already looks like an escape.
_ESCAPED = re.compile(r"[\[\]\0]|%(?=[0-9a-fA-F]{2})|[^\S ]|(?<= ) |^ | \Z")


def write_parquet(data: Dataset, target: ExportTarget, notes: ConversionLog) -> None:
    pa, pq = require("pyarrow", "convert"), require("pyarrow.parquet", "convert")
    blank = _blank_when_closing(data)
    names = {NAMES: json.dumps({_name(path): features for path, features in _column_names(data).items()})}
    tables = (
        pa.table(
            {key: _column(rows, block[_CLOSING] & (key in blank)) for key, rows in block.items() if key}, metadata=names
        )
        for block in _blocks(data, list(data.fields), _block_rows(data), notes)
    )
    first = next(tables)
    with pq.ParquetWriter(target.path, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _column(rows: NDArray[Any], blank: NDArray[np.bool_]) -> Any:
    pa = require("pyarrow", "convert")
    if rows.ndim == 1:
        return pa.array(rows, pa.string() if rows.dtype == object else None, mask=blank)
    values = _column(rows[~blank].reshape(-1, *rows.shape[2:]), np.zeros((~blank).sum() * rows.shape[1], bool))
    offsets = np.concatenate([[0], np.cumsum(~blank)]) * rows.shape[1]
    return pa.LargeListArray.from_arrays(offsets, values, mask=pa.array(blank))


def write_csv(data: Dataset, target: ExportTarget, notes: ConversionLog) -> None:
    paths = [path for path, field in data.fields.items() if math.prod(field.shape) <= _MOST_COLUMNS]
    if not any(is_under(path, "observations") for path in paths):
        raise InvalidValueError(f"The observations would take over {_MOST_COLUMNS:,} columns each. Export to npz.")
    if wide := [path for path in data.fields if path not in paths]:
        notes.left_out(f"{listed(wide)}, which would take over {_MOST_COLUMNS:,} columns")
    notes.assumed("CSV has no types: numbers are written in full, and read back as 64 bits")
    blank = _blank_when_closing(data)
    header = [*LEADING, *(name for path in _ordered(paths) for name in _headings(data, path)), *TRAILING]
    with target.path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(guarded, header))
        for block in _blocks(data, paths, max(1, _BATCH_CELLS // len(header)), notes):
            closing = block.pop(_CLOSING)
            cells = [_cells(rows, closing & (key in blank)) for key, rows in block.items()]
            writer.writerows(np.hstack(cells).tolist())


def _name(path: str) -> str:
    """A field's name in the table, whose first column is "episode" already."""
    return ALIASES[path] if path == "episode" else path


def _column_names(data: Dataset) -> dict[str, list[Any]]:
    known = data.attrs.get("column_names")
    return {path: names for path, names in known.items() if isinstance(names, list)} if isinstance(known, dict) else {}


def _headings(data: Dataset, path: str) -> list[str]:
    shape = data.fields[path].shape
    names = _column_names(data).get(path)
    heading = _escaped(_name(path))
    if names and shape == (len(names),) == (len(set(map(str, names))),):
        return [f"{heading}[{_escaped(str(name))}]" for name in names]
    return [heading + "".join(f"[{index}]" for index in place) for place in np.ndindex(shape)]


def _escaped(name: str) -> str:
    """A name as part of a heading, with URL escapes where it needs them.

    >>> _escaped("a[0]"), _escaped("load in %")
    ('a%5B0%5D', 'load in %')
    """
    return _ESCAPED.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)


def _cells(rows: NDArray[Any], blank: NDArray[np.bool_]) -> NDArray[Any]:
    if rows.dtype == object:
        return np.array([[guarded(text or "")] for text in rows], object)
    cells = rows.reshape(len(rows), -1).astype(object)  # Python prints the shortest text that reads back the same
    cells[blank] = ""
    return cells


def _blank_when_closing(data: Dataset) -> set[str]:
    return {"terminated", "truncated", *(_name(path) for path, field in data.fields.items() if field.kind == "step")}


def _ordered(paths: list[str]) -> list[str]:
    groups = ("observations", "actions", "rewards")
    return sorted(paths, key=lambda path: next((n for n, group in enumerate(groups) if is_under(path, group)), 3))


def _block_rows(data: Dataset) -> int:
    """How many rows to hold at once. The columns that every table has take about 64 bytes a row."""
    return max(1, BLOCK_BYTES // (64 + sum(map(row_bytes, data.fields.values()))))


def _blocks(data: Dataset, paths: list[str], size: int, notes: ConversionLog) -> Iterator[Block]:
    """The table's rows, at most `size` at a time, whatever the lengths of the episodes."""
    if taken := [path for path in paths if path in ALIASES.values()]:
        raise InvalidValueError(f"This format cannot have a field named {taken[0]!r}. Rename it with rs.transform.")
    note_attrs(data, notes, kept=("column_names",))
    for _, block in in_blocks(_episode_blocks(data, _ordered(paths), notes)):
        for start in range(0, len(block[_CLOSING]), size):
            yield {key: rows[start : start + size] for key, rows in block.items()}


def _episode_blocks(data: Dataset, paths: list[str], notes: ConversionLog) -> Iterator[Block]:
    size = _block_rows(data)
    with _progress.task("Exporting", data.num_steps) as advance:
        for episode, episode_id, split in view_of(data).stored_episodes():
            count = episode.steps + (not episode.flags & records.NO_LAST_OBSERVATION)
            terminated = bool(episode.flags & records.TERMINATED)
            fields = {path: _resized(iter(episode.blocks[path]), size) for path in paths}
            for start in range(0, count, size):
                t = np.arange(start, min(start + size, count))
                is_last = t >= episode.steps - 1
                metadata = np.full(len(t), None, object)
                if start == 0:
                    metadata[0] = json.dumps(parse_metadata(episode.metadata))
                yield {
                    "episode": np.full(len(t), episode_id),
                    "t": t,
                    **{_name(path): _with_length(next(blocks), len(t)) for path, blocks in fields.items()},
                    "terminated": is_last & terminated,
                    "truncated": is_last & (not terminated),
                    "resumed": np.full(len(t), bool(episode.flags & records.RESUMED)),
                    "split": np.full(len(t), split, object),
                    "metadata": metadata,
                    _CLOSING: t == episode.steps,
                }
            for blocks in fields.values():
                deque(blocks, maxlen=0)  # a field's checksum is compared after its last block
            notes.lengths[episode.steps] += 1
            advance(episode.steps)


def _resized(blocks: Iterator[NDArray[Any]], size: int) -> Iterator[NDArray[Any]]:
    """The same rows in blocks of `size`, and then the rest, which may be empty."""
    held = next(blocks)
    while True:
        if len(held) >= size:
            yield held[:size]
            held = held[size:]
        elif (block := next(blocks, None)) is not None:
            held = np.concatenate([held, block])
        else:
            yield held
            return


def _with_length(rows: NDArray[Any], count: int) -> NDArray[Any]:
    """A step field has no value in a closing row, and a state field may end with a copy that is no row."""
    if len(rows) >= count:
        return rows[:count]
    return np.concatenate([rows, np.zeros((1, *rows.shape[1:]), rows.dtype)])
