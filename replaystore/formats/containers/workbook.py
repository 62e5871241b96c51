"""Reads the sheets of an Excel workbook as tables of text, so that all the rules for CSV apply to them."""

import datetime
import re
import shlex
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaystore._extras import require
from replaystore.errors import InvalidValueError, UnknownNameError
from replaystore.formats.containers import delimited, files
from replaystore.formats.containers.csv_layout import Row, is_value
from replaystore.formats.containers.delimited import TextTable
from replaystore.formats.containers.lazy import BLOCK_BYTES
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions

_CELL_BYTES = 32  # that calamine takes for each cell in a sheet's rectangle, empty or not
_FILLED_CELL = re.compile(rb"""\br=["']([A-Za-z]{1,7})([0-9]{1,10})["'][^>/]*>""")


def read(path: Path, options: ReadOptions, log: ConversionLog) -> dict[str, TextTable]:
    """Each sheet's table. Several sheets must have the same columns, like the files of a folder."""
    calamine = require("python_calamine", "convert")
    with files.reading(path), path.open("rb") as file:
        _check_sizes(path)
        book = calamine.CalamineWorkbook.from_filelike(file)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
        if options.sheet not in (None, *names):
            raise UnknownNameError(f"{path} has no sheet {options.sheet!r:.80}. There are: {listed(names, 30)}.")
        tables = {}
        for name in names if options.sheet is None else [options.sheet]:
            sheet = book.get_sheet_by_name(name)
            if sheet.start is None:
                continue
            if options.sheet is None and not any(is_value(str(cell)) for row in sheet.iter_rows() for cell in row):
                log.left_out(f"The sheet {name!r:.80}, which holds no numbers")
            else:
                tables[name] = delimited.text_table(path, _rows(sheet, options, log), options, log)
    if not tables:
        raise InvalidValueError(f"{path} has no rows of data.")
    if len({frozenset(text.table.column_names) for text in tables.values()}) > 1:
        flags = [shlex.quote(f"--sheet={name}") for name in tables]
        commands = "\n".join(f"  replaystore convert SOURCE STORE {flag}" for flag in flags)
        raise InvalidValueError(
            f"The sheets of {path} differ in their columns. Choose one:\n{commands}\n"
            f"In Python: sheet={next(iter(tables))!r}"
        )
    if len(tables) > 1:
        text = f"The sheets {listed(tables, 4)} have the same columns, and are read like the files of a folder"
        log.assumed(text, "--sheet NAME chooses one.", quiet=True)
    return tables


def _check_sizes(path: Path) -> None:
    """Refuse a workbook that would not fit in memory, as one stray cell in a far corner can cause."""
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            files.check_size(path, "a part", info.file_size)
            height = 0
            width = 0
            tail = b""
            with archive.open(info) as part:
                while block := part.read(BLOCK_BYTES):
                    cells = _FILLED_CELL.findall(tail + block)
                    height = max([height, *(int(row) for _, row in cells)])
                    width = max([width, *map(_column_number, {letters for letters, _ in cells})])
                    tail = block[-1024:]
            if height * width * _CELL_BYTES > files.MAX_BYTES:
                raise InvalidValueError(
                    f"A sheet of {path} spans {height:,} rows and {width:,} columns, which is too large to read. "
                    "Delete any stray cells far from the table, or save it as CSV."
                )


def _column_number(letters: bytes) -> int:
    """
    >>> _column_number(b"A"), _column_number(b"AB")
    (1, 28)
    """
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters.upper())))


def _rows(sheet: Any, options: ReadOptions, log: ConversionLog) -> Iterator[Row]:
    """The rows that are not empty, with Excel's numbers for them, and without the columns that are empty."""
    filled = sorted({column for row in sheet.iter_rows() for column, cell in enumerate(row) if cell != ""})
    count = 0
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_text(row[column], options.decimal or ".") for column in filled]
        if any(map(str.strip, cells)):
            count += 1
            yield line, cells
    log.read(rows=count)


def _text(cell: Any, decimal: str) -> str:
    """A cell as text that reads back as the same value. A fourth decimal shows that the mark groups no thousands.

    >>> _text(3.0, "."), _text(1.234, "."), _text(0.5, ",")
    ('3', '1.2340', '0,5')
    >>> _text(datetime.timedelta(hours=26, milliseconds=500), ".")
    '26:00:00.500000'
    """
    if isinstance(cell, datetime.timedelta) and cell.days > 0:
        hours, _, rest = str(cell - datetime.timedelta(cell.days)).partition(":")
        return f"{cell.days * 24 + int(hours)}:{rest}"
    if not isinstance(cell, float):
        return str(cell)
    text = repr(cell).removesuffix(".0")
    return (text + "0" if re.search(r"\.\d{3}$", text) else text).replace(".", decimal)
