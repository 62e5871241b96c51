"""Gives types to a table of text. A whole column decides, so that a late fraction or word is never misread."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection
from typing import Any

from replaystore._extras import require
from replaystore.formats.containers import arrow
from replaystore.formats.log import ConversionLog

MISSING = ["", "na", "n/a", "null", "none"]
_TRUE, _FALSE = ["true", "yes", "1"], ["false", "no", "0"]
_FRACTION = {mark: rf"^[-+]?\d*\{mark}\d+(e[-+]?\d+)?$" for mark in ".,"}
_THOUSANDS = {mark: rf"^[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+" for mark in ".,"}
_OTHER = {".": ",", ",": "."}
_LIST = r"^\[.*\]$|^\(.*, .*\)$"
_LONG_INTEGER = r"(?:^|[\s\[(+-])(\d{16,300})(?:$|[\s\])]|, )"

Parser = Callable[[Any], Any]


def typed(
    table: Any, labels: Collection[str], decimal: str | None, place: Callable[[int], str], notes: ConversionLog
) -> tuple[Any, dict[str, str]]:
    """`table` with numbers, flags and lists of numbers parsed, and for each other column, why it is none of these.

    The columns in `labels` hold ids, so "1.1" and "1.10" stay apart. `place(row)` says where a row is. Without
    `decimal`, cells such as "1,234" are read only if others settle it.
    """
    pa = require("pyarrow", "convert")
    marks = [{decimal} if decimal else _marks(column) for column in table.columns]
    all_marks = set().union(*marks)
    parsers, complaints = [], {}
    for name, column, own in zip(table.column_names, table.columns, marks, strict=True):
        shown = own or all_marks
        mark = next(iter(shown)) if len(shown) == 1 else None
        parser = _parser(
            column, [_plain_integers, _plain_floats] if name in labels else [*_numbers(mark), _flags, _lists]
        )
        parsers.append(parser)
        if parser is _text:
            complaints[name] = _complaint(column, mark, place)
        elif (row := _first_rounded(column, parser)) is not None:
            notes.warn(f"{name!r:.80} is read as float64, which rounds the whole number on {place(row)}")
    empty = pa.array([], pa.string())
    schema = pa.schema([(name, parse(empty).type) for name, parse in zip(table.column_names, parsers, strict=True)])
    batches = (
        pa.record_batch([parse(cells) for parse, cells in zip(parsers, batch.columns, strict=True)], schema)
        for batch in table.to_batches()
    )
    return arrow.gathered(schema, batches), complaints


def _compute() -> Any:
    return require("pyarrow.compute", "convert")


def _marks(column: Any) -> set[str]:
    """The decimal marks of those cells in which it can be nothing else."""
    pc = _compute()
    found: set[str] = set()
    for chunk in column.chunks:
        for mark in {".", ","} - found:
            if pc.any(pc.match_substring(chunk, mark)).as_py():
                cells = _cleaned(chunk)
                sure = pc.and_not(
                    pc.match_substring_regex(cells, _FRACTION[mark]),
                    pc.match_substring_regex(cells, _THOUSANDS[mark] + "$"),
                )
                both = pc.match_substring_regex(cells, rf"{_THOUSANDS[_OTHER[mark]]}\{mark}\d+$")
                found |= {mark} if pc.any(pc.or_(sure, both)).as_py() else set()
    return found


def _parser(column: Any, parsers: list[Parser]) -> Parser:
    """The first parser that takes every cell."""
    for parse in parsers:
        with contextlib.suppress(ValueError):
            for chunk in column.chunks:
                parse(chunk)
            return parse
    return _text


def _numbers(mark: str | None) -> list[Parser]:
    return [functools.partial(_number, mark=mark, kind=kind) for kind in ("int64", "uint64", "float64")]


def _plain_ids(cells: Any, pattern: str, kind: str) -> Any:
    """Ids as numbers, if all are written in the one way that `pattern` allows."""
    pc = _compute()
    cells = _cleaned(cells)
    cells = pc.if_else(pc.equal(cells, "nan"), None, cells)
    if len(cells) and not pc.all(pc.match_substring_regex(cells, pattern)).as_py():
        raise ValueError("different ids could be the same number")
    return cells.cast(kind)


_plain_integers = functools.partial(_plain_ids, pattern=r"^(0|-?[1-9]\d*)$", kind="int64")
_plain_floats = functools.partial(_plain_ids, pattern=r"^(0|-?[1-9]\d{0,14})\.0$", kind="float64")


def _first_rounded(column: Any, parse: Parser) -> int | None:
    """The first row with a whole number that `parse` turns into another."""
    pc = _compute()
    if str(parse(column.chunks[0][:0]).type) not in ("double", "list<item: double>"):
        return None
    is_long = pc.match_substring_regex(column, _LONG_INTEGER)
    for row in pc.indices_nonzero(is_long).to_numpy():
        if any(int(digits) != float(digits) for digits in re.findall(_LONG_INTEGER, column[row].as_py())):
            return int(row)
    return None


def _cleaned(cells: Any) -> Any:
    pa, pc = require("pyarrow", "convert"), _compute()
    cells = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\N{MINUS SIGN}", "-")
    cells = pc.replace_substring_regex(cells, "[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]", "")  # between thousands
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells)


def _number(cells: Any, mark: str | None, kind: str) -> Any:
    pc = _compute()
    if mark != ",":
        with contextlib.suppress(ValueError):
            return _exactly(cells, kind)  # the usual case, and the quick one
    cells = pc.utf8_ltrim(_cleaned(cells), "+")
    if mark is not None:
        grouped = pc.match_substring_regex(cells, rf"{_THOUSANDS[_OTHER[mark]]}(\{mark}\d+)?$")
        cells = pc.if_else(grouped, pc.replace_substring(cells, _OTHER[mark], ""), cells)
    if mark == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return _exactly(cells, kind)


def _exactly(cells: Any, kind: str) -> Any:
    pc = _compute()
    values = cells.cast(kind)
    if kind != "float64" and pc.any(pc.match_substring(cells, "x", ignore_case=True)).as_py():
        raise ValueError("Arrow would read hexadecimal digits")
    if kind == "float64" and pc.all(pc.match_substring_regex(cells, r"^\d{19,}$")).as_py():
        raise ValueError("ids this long would lose digits")
    return values


def _flags(cells: Any) -> Any:
    pa, pc = require("pyarrow", "convert"), _compute()
    cells = _cleaned(cells)
    if not pc.all(pc.is_in(cells.drop_null(), pa.array(_TRUE + _FALSE)), min_count=0).as_py():
        raise ValueError("not flags")
    return pc.if_else(cells.is_null(), None, pc.is_in(cells, pa.array(_TRUE)))


def _lists(cells: Any) -> Any:
    """Cells such as "[1, 2.5]", or "[1.  2.5]" as NumPy prints them."""
    pa, pc = require("pyarrow", "convert"), _compute()
    cells = pc.replace_substring_regex(_cleaned(cells), r"\s+", " ")
    if not pc.all(pc.match_substring_regex(cells, _LIST), min_count=0).as_py():
        raise ValueError("not lists")
    inner = pc.utf8_trim(pc.utf8_slice_codeunits(cells, 1, -1), " ,")
    return pc.split_pattern_regex(inner, r" ?[,;] ?| ").cast(pa.list_(pa.float64()))


def _text(cells: Any) -> Any:
    pc = _compute()
    return pc.replace_substring_regex(pc.utf8_trim_whitespace(cells), r"^'('*\s*[-=+@])", r"\1")


def _complaint(column: Any, mark: str | None, place: Callable[[int], str]) -> str:
    """Names the first cell that is no number, which is found by halving."""
    pc = _compute()
    lists = pc.match_substring_regex(column[:1], _LIST).to_pylist() == [True]
    parse = _lists if lists else _numbers(mark)[-1]
    start, stop = 0, len(column)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            for chunk in column[start:middle].chunks:
                parse(chunk)
            start = middle
        except ValueError:
            stop = middle
    cell = column[start : start + 1]
    said = f"{place(start)} has {cell[0].as_py()!r:.60}"
    if mark is None and pc.match_substring_regex(cell, r"^\s*[-+]?\d+,\d+\s*$")[0].as_py():
        return f"{said}, whose comma may mark decimals or thousands. Give the decimal mark: --decimal , or --decimal ."
    return said


def guarded(text: str) -> str:
    """`text` as a cell that a spreadsheet will not take for a formula. `unguarded` undoes it.

    >>> guarded("=1+1"), unguarded(guarded("'=1+1"))
    ("'=1+1", "'=1+1")
    """
    return "'" + text if re.match(r"'*(\s*[-=+@]|[\t\r])", text) else text


def unguarded(text: str) -> str:
    return text[1:] if re.match(r"'+(\s*[-=+@]|[\t\r])", text) else text
