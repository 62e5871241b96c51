"""Casts the text cells of a CSV table to numbers, flags or lists of numbers, with Arrow.

A column gets the first type that fits all its cells, so a fraction or a word in a late row is never misread. Each
`_as_*` function parses a chunk of cells, and raises ValueError if a cell does not fit.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from replaystore.formats.containers import arrow
from replaystore.formats.containers.arrow import pa, pc
from replaystore.formats.log import ConversionLog

MISSING = ["", "na", "n/a", "null", "none"]
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_GROUPED = {".": r"^[-+]?[1-9]\d{0,2}(,\d{3})+", ",": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+"}  # thousands, by decimal mark
_LIST = r"^\[.*\]$|^\(.*, .*\)$"
_LONG_INTEGER = r"(?:^|[\s\[(+-])(\d{16,300})(?:$|[\s\])]|, )"

Parser = Callable[[Any], Any]


def parse_columns(
    table: Any, labels: Collection[str], decimal: str | None, locate: Callable[[int], str], log: ConversionLog
) -> tuple[Any, dict[str, str]]:
    """Return `table` with its columns parsed, and for each column that stays text, the cell that is the reason.

    The columns in `labels` hold ids, so "1.1" and "1.10" stay different. `locate(row)` names a row's file and line.
    Without `decimal`, a cell such as "1,234" is a number only if other cells show which the decimal mark is.
    """
    column_marks = [{decimal} if decimal else {m for m in ".," if _shows_decimal_mark(c, m)} for c in table.columns]
    table_marks = set().union(*column_marks)
    parsers = {}
    complaints = {}
    for name, column, own_marks in zip(table.column_names, table.columns, column_marks, strict=True):
        marks = own_marks or table_marks
        mark = min(marks) if len(marks) == 1 else None
        candidates: list[Parser] = [partial(_as_id, kind=kind) for kind in ("int64", "float64")]
        if name not in labels:
            candidates = [partial(_as_number, mark=mark, kind=kind) for kind in ("int64", "uint64", "float64")]
            candidates += [_as_flag, _as_list]
        parsers[name] = next((parse for parse in candidates if _fits(parse, column)), _as_text)
        if parsers[name] is _as_text:
            complaints[name] = _describe_first_non_number(column, mark, locate)
        elif (row := _first_rounded_row(column, parsers[name])) is not None:
            log.warn(f"{name!r:.80} is read as float64, which rounds the integer on {locate(row)}")
    schema = pa.schema({name: parse(pa.array([], "string")).type for name, parse in parsers.items()})
    batches = ([parse(batch[name]) for name, parse in parsers.items()] for batch in table.to_batches())
    return arrow.table_from_batches(schema, (pa.record_batch(columns, schema) for columns in batches)), complaints


def _shows_decimal_mark(column: Any, mark: str) -> bool:
    """Whether `mark` can only be the decimal mark in some cell: the comma in "1,5" or "1.234,5", but not in "1,234"."""
    fraction = rf"^[-+]?\d*\{mark}\d+(e[-+]?\d+)?$|{_GROUPED[mark]}\{mark}\d+$"
    ambiguous = _GROUPED["," if mark == "." else "."] + "$"
    chunks = (_normalize(chunk) for chunk in column.chunks if pc.any(pc.match_substring(chunk, mark)).as_py())
    return any(pc.any(pc.and_not(_match(cells, fraction), _match(cells, ambiguous))).as_py() for cells in chunks)


def _fits(parse: Parser, column: Any) -> bool:
    try:
        for chunk in column.chunks:
            parse(chunk)
    except ValueError:
        return False
    return True


def _as_id(cells: Any, kind: str) -> Any:
    """Ids are numbers only in the form "1" or "1.0", because "01" and "1" would become the same id."""
    cells = _normalize(cells)
    cells = pc.if_else(pc.equal(cells, "nan"), None, cells)
    pattern = r"^(0|-?[1-9]\d*)$" if kind == "int64" else r"^(0|-?[1-9]\d{0,14})\.0$"
    if len(cells) and not pc.all(_match(cells, pattern)).as_py():
        raise ValueError("different ids could be the same number")
    return cells.cast(kind)


def _as_number(cells: Any, mark: str | None, kind: str) -> Any:
    if mark != ",":
        with suppress(ValueError):
            return _cast(cells, kind)  # the usual case, which needs no cleaning
    cells = pc.utf8_ltrim(_normalize(cells), "+")
    if mark is not None:
        ungrouped = pc.replace_substring(cells, "," if mark == "." else ".", "")
        cells = pc.if_else(_match(cells, rf"{_GROUPED[mark]}(\{mark}\d+)?$"), ungrouped, cells)
    if mark == ",":  # a point that does not group thousands makes the cell invalid
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return _cast(cells, kind)


def _cast(cells: Any, kind: str) -> Any:
    values = cells.cast(kind)
    if kind != "float64" and pc.any(pc.match_substring(cells, "x", ignore_case=True)).as_py():
        raise ValueError("Arrow would read hexadecimal digits")
    if kind == "float64" and pc.all(_match(cells, r"^\d{19,}$")).as_py():
        raise ValueError("ids this long would lose digits")
    return values


def _as_flag(cells: Any) -> Any:
    cells = _normalize(cells)
    flags = pc.take(list(_FLAGS.values()), pc.index_in(cells, pa.array(list(_FLAGS))))
    if flags.null_count > cells.null_count:
        raise ValueError("not flags")
    return flags


def _as_list(cells: Any) -> Any:
    """Cells such as "[1, 2.5]", or "[1.  2.5]" as NumPy prints them."""
    cells = pc.replace_substring_regex(_normalize(cells), r"\s+", " ")
    if not pc.all(_match(cells, _LIST), min_count=0).as_py():
        raise ValueError("not lists")
    inner = pc.utf8_trim(pc.utf8_slice_codeunits(cells, 1, -1), " ,")
    return pc.split_pattern_regex(inner, r" ?[,;] ?| ").cast(pa.list_(pa.float64()))


def _as_text(cells: Any) -> Any:
    """Trim the cells, and remove the apostrophe that `escape_formula` puts before a formula."""
    return pc.replace_substring_regex(pc.utf8_trim_whitespace(cells), r"^'('*\s*[-=+@])", r"\1")


def _normalize(cells: Any) -> Any:
    """Trim the cells, put them in lower case, use ASCII signs, and make missing values null."""
    cells = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\N{MINUS SIGN}", "-")
    cells = pc.replace_substring_regex(cells, "[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]", "")  # between thousands
    return pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, cells)


def _match(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern)


def _first_rounded_row(column: Any, parse: Parser) -> int | None:
    """The first row with an integer that `parse` would round to fit float64."""
    if parse(pa.array([], "string")).type not in (pa.float64(), pa.list_(pa.float64())):
        return None
    for row in pc.indices_nonzero(_match(column, _LONG_INTEGER)).to_numpy():
        if any(int(digits) != float(digits) for digits in re.findall(_LONG_INTEGER, column[row].as_py())):
            return int(row)
    return None


def _describe_first_non_number(column: Any, mark: str | None, locate: Callable[[int], str]) -> str:
    """Arrow's error does not name the row, so search for the shortest start of the column that fails."""
    parse: Parser = _as_list if re.search(_LIST, column[0].as_py()) else partial(_as_number, mark=mark, kind="float64")
    row = bisect_left(range(len(column) - 1), True, key=lambda last: not _fits(parse, column[: last + 1]))
    cell = column[row].as_py()
    message = f"{locate(row)} has {cell!r:.60}"
    if mark is None and re.fullmatch(r"[-+]?\d+,\d+", cell.strip()):
        message += ", whose comma may mark decimals or thousands. Give the decimal mark: --decimal , or --decimal ."
    return message


def escape_formula(text: str) -> str:
    """Escape `text` so that a spreadsheet does not run it as a formula. `unescape_formula` undoes this.

    >>> escape_formula("=1+1"), unescape_formula(escape_formula("'=1+1"))
    ("'=1+1", "'=1+1")
    """
    return "'" + text if re.match(r"'*(\s*[-=+@]|[\t\r])", text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if re.match(r"'+(\s*[-=+@]|[\t\r])", text) else text
