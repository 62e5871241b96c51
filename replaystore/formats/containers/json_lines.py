"""Reads JSON Lines, or one JSON document, and makes Arrow tables of flat records.

pyarrow.json cannot do this. It needs a record on each line and one type in each column, rounds large integers, and
takes some texts for dates.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaystore import _progress
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import arrow, files
from replaystore.formats.containers.arrow import pa
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions

_MAX_LINE_LENGTH = 1 << 28
_BATCH_ROWS = 4096
_BATCH_CHARACTERS = 1 << 20


def values(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[Any]:
    """Yield the value on each line, or the file's one value if that takes several lines."""
    bar = _progress.task(f"Parsing {path.name!r}", path.stat().st_size)
    with files.reading(path), path.open(encoding=options.encoding) as file, bar as advance:
        is_first = True
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), 1):
            advance(len(line))
            if line.isspace():
                continue
            text = line
            try:
                try:
                    value = json.loads(text)
                except json.JSONDecodeError as error:
                    if not is_first or error.pos < len(line.rstrip()):
                        raise
                    text += file.read(_MAX_LINE_LENGTH)
                    value = json.loads(text)
            except json.JSONDecodeError as error:
                if len(text) >= _MAX_LINE_LENGTH:
                    raise InvalidValueError(
                        f"{path} has a value of over {_MAX_LINE_LENGTH >> 20} MiB. Save it with a step on each line."
                    ) from None
                is_cut = not is_first and not file.read(1024).strip()
                if is_cut and options.partial:
                    log.left_out("The incomplete last line", lines=1)
                    return
                line_number = number + (error.lineno - 1 if text != line else 0)
                advice = "The file was cut short. --partial leaves that line out." if is_cut else "Fix that line."
                raise InvalidValueError(f"Line {line_number:,} of {path} is not JSON: {error.msg}. {advice}") from None
            is_first = False
            yield value


def tables(records: Iterable[dict[str, Any]]) -> Iterator[Any]:
    """The records in small tables, each with the columns and types that its own records need."""
    batch: list[dict[str, Any]] = []
    rows = _BATCH_ROWS
    for record in records:
        if not batch:
            rows = min(_BATCH_ROWS, _BATCH_CHARACTERS // len(repr(record)))
        batch.append(record)
        if len(batch) >= rows:
            yield _table(batch)
            batch = []
    if batch:
        yield _table(batch)


def join(path: Path, parts: list[Any]) -> Any:
    """One table, in which a key is blank where a record lacks it."""
    try:
        return arrow.concatenate(parts)
    except pa.ArrowException as error:
        raise InvalidValueError(f"A key in {path} changes its type, and a column needs one: {error}.") from None


def _table(records: list[dict[str, Any]]) -> Any:
    keys = dict.fromkeys(key for record in records for key in record)
    return pa.table({key: _column([record.get(key) for record in records]) for key in keys})


def _column(cells: list[Any]) -> Any:
    """Cells of mixed types become text, as in a CSV file."""
    for kind in (None, pa.uint64()):  # Arrow infers int64 for Python integers, which overflows above 2**63
        with suppress(TypeError, ValueError, OverflowError, pa.ArrowException):
            if kind is None or all(cell is None or type(cell) is int for cell in cells):
                return pa.array(cells, kind)
    return pa.array([cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells])
