"""CSV files as tables of text. The `csv` module splits the lines, and `csv_layout` says which of them are data.

pyarrow.csv cannot do the splitting. It reads an unclosed quote to the end of the file without an error, and it knows
neither a space before a quote nor columns that are aligned with spaces.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from replaystore import _progress
from replaystore._extras import require
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import arrow, csv_layout, files
from replaystore.formats.containers.csv_layout import Row, is_value
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions

_SEPARATORS = "\t;|, "  # in order of preference: a file that the first splits evenly may hold the others in its cells
_SAMPLE_LINES = 200
_LINE_CHARACTERS = 1 << 24
_BATCH_CELLS = 1 << 18


@dataclass
class Text:
    """A file's cells, and the line of each row."""

    table: Any
    lines: Any


def read(path: Path, options: ReadOptions, notes: ConversionLog) -> Text:
    pa = require("pyarrow", "convert")
    csv.field_size_limit(max(csv.field_size_limit(), _LINE_CHARACTERS))
    bar = _progress.task(f"Parsing {path.name!r}", path.stat().st_size)
    with files.reading(path), path.open(encoding=options.encoding, newline="") as file, bar as advance:
        lines = _lines(path, file, options, advance)
        sample = list(islice(lines, _SAMPLE_LINES + (options.header or 0)))
        separator = options.separator or _separator(sample)
        rows = _rows(path, chain(sample, lines), separator, notes)
        head = list(islice(rows, len(sample)))
        names, first = csv_layout.header(path, head, options, notes)
        body = csv_layout.data_rows(path, chain(head[first:], rows), names, options, notes)
        schema = pa.schema([(name, pa.string()) for name in names]).append(pa.field("", pa.int64()))
        table = arrow.gathered(schema, _batches(body, schema))
    if separator != ",":
        notes.found(f"Cells are separated by {separator!r}")
    return Text(table.remove_column(len(names)), table.column(len(names)))


def _lines(path: Path, file: IO[str], options: ReadOptions, advance: Callable[[int], object]) -> Iterator[str]:
    try:
        for number, line in enumerate(iter(lambda: file.readline(_LINE_CHARACTERS), ""), 1):
            if len(line) == _LINE_CHARACTERS:
                raise InvalidValueError(f"Line {number:,} of {path} has over {_LINE_CHARACTERS:,} characters.")
            if "\0" in line:
                raise UnicodeError
            advance(len(line))
            yield line
    except UnicodeError:
        raise InvalidValueError(
            f"{path} is not text in {options.encoding.removesuffix('-sig').upper()}. If it is a table, save it as "
            "CSV in UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None


def _records(lines: Iterable[str], separator: str) -> Iterator[tuple[list[str], list[str]]]:
    """The cells of each record, and its lines. A record has several lines if a quoted cell holds a line break."""
    taken: list[str] = []

    def take(line: str) -> str:
        taken.append(line.replace("\t", " ").strip() + "\n" if separator == " " else line)
        return taken[-1]

    for cells in csv.reader(map(take, lines), delimiter=separator, skipinitialspace=True):
        yield cells, taken
        taken = []


def _rows(path: Path, lines: Iterable[str], separator: str, notes: ConversionLog) -> Iterator[Row]:
    """The rows that are not empty. They are counted here, before anything decides which to keep."""
    line = 1
    count = 0
    try:
        for cells, own_lines in _records(lines, separator):
            if len(own_lines) > 1:
                _check_quotes(own_lines, separator, len(cells))
            if any(map(str.strip, cells)):
                count += 1
                yield line, cells
            line += len(own_lines)
    except csv.Error:  # from `_check_quotes`, or a cell has grown past the limit
        raise InvalidValueError(
            f'Line {line:,} of {path} opens a quote (") that is not closed, so the rows after it would become part '
            'of that cell. Close the quote or delete it. A quote within quoted text is written twice: "".'
        ) from None
    notes.read(rows=count)


def _check_quotes(lines: list[str], separator: str, width: int) -> None:
    """Raise `csv.Error` if a record has several lines only because of a stray quote."""
    first, *later = ([is_value(cell) for cell in line.split(separator)] for line in lines if line.strip())
    numbers = [column for column, is_number in enumerate(first[:width]) if is_number]
    has_whole_row = any(len(row) == width and all(row[column] for column in numbers) for row in later)
    if len(first) >= width > 1 and numbers and has_whole_row and "[" not in lines[0].rpartition('"')[2]:
        raise csv.Error("the lines are whole rows, and a second stray quote closes the first")
    if later:
        unpadded = lines if separator == " " else [re.sub(r'" +', '"', line) for line in lines]
        next(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))


def _separator(sample: list[str]) -> str:
    """Among the separators that split most lines evenly, one that gives numbers under a row of names."""
    even_lines, rank = {}, {}
    for separator in _SEPARATORS:
        records = [(cells, own) for cells, own in _records(sample, separator) if len(cells) > 1]
        widths = Counter(len(cells) for cells, own in records for _ in own)
        width, even_lines[separator] = max(widths.items(), key=lambda item: item[1], default=(0, 0))
        has_values = {any(map(is_value, cells)) for cells, _ in records if len(cells) == width}
        rank[separator] = (True in has_values, separator != " ", False in has_values)
    most = max(even_lines.values())
    candidates = [separator for separator, count in even_lines.items() if count >= 0.9 * most]
    return max(candidates, key=rank.__getitem__) if most > len(sample) / 10 else ","


def _batches(rows: Iterator[Row], schema: Any) -> Iterator[Any]:
    pa = require("pyarrow", "convert")
    while batch := list(islice(rows, max(1, _BATCH_CELLS // len(schema)))):
        lines, cells = zip(*batch, strict=True)
        yield pa.record_batch([*zip(*cells, strict=True), lines], schema)
