"""Reads a CSV file as a table of text. The `csv` module splits the rows, and `csv_layout` says which are data.

pyarrow.csv cannot do the splitting. It reads an unclosed quote to the end of the file without an error, and it supports
neither a space before a quote nor columns that are aligned with spaces.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import IO, Any, NamedTuple

from replaystore import _progress
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import arrow, csv_layout, files
from replaystore.formats.containers.arrow import pa
from replaystore.formats.containers.csv_layout import Row, is_value
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions

_SEPARATORS = "\t;|, "  # in order of preference: cells may contain the later ones
_SAMPLE_LINES = 200
_MAX_LINE_LENGTH = 1 << 24
_BATCH_CELLS = 1 << 18


class TextTable(NamedTuple):
    table: Any  # with a column of strings for each column of the file
    lines: Any  # the line number of each row


def read(path: Path, options: ReadOptions, log: ConversionLog) -> TextTable:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_LENGTH))
    bar = _progress.task(f"Parsing {path.name!r}", path.stat().st_size)
    with files.reading(path), path.open(encoding=options.encoding, newline="") as file, bar as advance:
        lines = _lines(path, file, options, advance)
        sample = list(islice(lines, _SAMPLE_LINES + (options.header or 0)))
        separator = options.separator or _detect_separator(sample)
        text = text_table(path, _rows(path, chain(sample, lines), separator, log), options, log)
    if separator != ",":
        log.found(f"Cells are separated by {separator!r}")
    return text


def text_table(path: Path, rows: Iterator[Row], options: ReadOptions, log: ConversionLog) -> TextTable:
    """The table in rows of cells, under its header."""
    head = list(islice(rows, _SAMPLE_LINES + (options.header or 0)))
    names, first = csv_layout.read_header(path, head, options, log)
    body = csv_layout.data_rows(path, chain(head[first:], rows), names, options, log)
    schema = pa.schema(dict.fromkeys(names, "string") | {"": "int64"})  # the last column holds the line numbers
    table = arrow.table_from_batches(schema, _batches(body, schema))
    return TextTable(table.remove_column(len(names)), table.column(len(names)))


def _lines(path: Path, file: IO[str], options: ReadOptions, advance: Callable[[int], object]) -> Iterator[str]:
    try:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), 1):
            if len(line) == _MAX_LINE_LENGTH:
                raise InvalidValueError(f"Line {number:,} of {path} has over {_MAX_LINE_LENGTH:,} characters.")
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
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    lines, copy = tee(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    lines_read = 0
    for cells in reader:
        yield cells, list(islice(copy, reader.line_num - lines_read))
        lines_read = reader.line_num


def _rows(path: Path, lines: Iterable[str], separator: str, log: ConversionLog) -> Iterator[Row]:
    """The rows that are not empty. They are counted here, before `csv_layout` leaves any out."""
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
    log.read(rows=count)


def _check_quotes(lines: list[str], separator: str, width: int) -> None:
    """Raise `csv.Error` if a record has several lines only because of a stray quote."""
    first, *later = ([is_value(cell) for cell in line.split(separator)] for line in lines if line.strip())
    numbers = [column for column, is_number in enumerate(first[:width]) if is_number]
    has_full_row = any(len(row) == width and all(row[column] for column in numbers) for row in later)
    if len(first) >= width > 1 and numbers and has_full_row and "[" not in lines[0].rpartition('"')[2]:
        raise csv.Error("the lines are complete rows, and a second stray quote closes the first")
    if later:
        unpadded = lines if separator == " " else [re.sub(r'" +', '"', line) for line in lines]
        next(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))


def _detect_separator(sample: list[str]) -> str:
    """Of the separators that split most lines into equally many cells, prefer one that gives numbers and a header.

    `csv.Sniffer` gives up on a short file with a title, a comment or a "sep=;" line.
    """
    even_lines, rank = {}, {}  # both by separator
    for separator in _SEPARATORS:
        records = [(cells, own_lines) for cells, own_lines in _records(sample, separator) if len(cells) > 1]
        widths = Counter(len(cells) for cells, own_lines in records for _ in own_lines)
        width, even_lines[separator] = widths.most_common(1)[0] if widths else (0, 0)
        has_values = [any(map(is_value, cells)) for cells, _ in records if len(cells) == width]
        rank[separator] = (any(has_values), separator != " ", not all(has_values))
    best = max(even_lines.values())
    candidates = [separator for separator, count in even_lines.items() if count >= 0.9 * best]
    return max(candidates, key=rank.__getitem__) if best > len(sample) / 10 else ","


def _batches(rows: Iterator[Row], schema: Any) -> Iterator[Any]:
    while batch := list(islice(rows, max(1, _BATCH_CELLS // len(schema)))):
        lines, cells = zip(*batch, strict=True)
        yield pa.record_batch([*zip(*cells, strict=True), lines], schema)
