"""Decides which rows of a CSV file are data, and which are the header, titles, units, comments or totals."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path

from replaystore._messages import counted
from replaystore.errors import InvalidValueError
from replaystore.formats.containers.cells import MISSING, unescape_formula
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions

_VALUE = re.compile(
    r"[-+\N{MINUS SIGN}]?(?=[.,]*\d)[\d.,]+(e[-+]?\d+)?|[-+]?(nan|inf)|true|false|[\[(]\s*[-+]?[\d.]+[\s,;].*",
    re.IGNORECASE | re.DOTALL,
)
_SUMMARY = re.compile(r"((?P<total>(grand |sub)?totals?)|sum|average|mean):?", re.IGNORECASE)
_MAX_REPEATED_NAMES = 1024

Row = tuple[int, list[str]]  # the number of its first line, from 1, and its cells


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number, a flag or a list of numbers."""
    return _VALUE.fullmatch(cell.strip()[:400]) is not None


def read_header(path: Path, head: list[Row], options: ReadOptions, log: ConversionLog) -> tuple[list[str], int]:
    """Return the column names, and the position of the first row of data in `head`, the file's first rows."""
    if not head:
        raise InvalidValueError(f"{path} is empty.")
    rows = [cells for _, cells in head]
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    lines = [line for line, _ in head]
    if options.header is None:
        position, first = _find_header(rows, width, log)
    elif options.header == 0:
        position, first = None, 0
    elif options.header in lines:
        position = lines.index(options.header)
        first = position + 1
    else:
        raise InvalidValueError(f"The header should be on line {options.header} of {path}, but nothing is there.")
    header_rows = int(position is not None)
    log.read(rows=-header_rows)  # every line was counted, but the header is not a row of the table
    if first > header_rows:
        log.left_out("Titles or units around the header", quiet=True, rows=first - header_rows)
    if position is None:
        if options.header is None:
            text = "There is no header, so columns are named by their positions"
            log.assumed(text, "--header LINE names one.", quiet=not first)
        return [str(column) for column in range(width)], first
    cells = rows[position]
    if cells[0].startswith("# "):  # as numpy.savetxt writes a header
        cells = [cells[0].lstrip("# "), *cells[1:]]
    elif cells[0] == "#" and len(cells) == width + 1:
        cells = cells[1:]
    names = [unescape_formula(" ".join(cell.split())) or f"({column})" for column, cell in enumerate(cells)]
    counts = Counter(names)
    if len(names) - len(counts) > _MAX_REPEATED_NAMES:
        raise InvalidValueError(f"{path} has {len(names):,} columns, but only {counted(len(counts), 'name')} for them.")
    if len(counts) < len(names):
        log.warn(f"Several columns are named {counts.most_common(1)[0][0]!r:.80}, and are told apart by position")
    return [f"{name} ({column})" if counts[name] > 1 else name for column, name in enumerate(names)], first


def _find_header(rows: list[list[str]], width: int, log: ConversionLog) -> tuple[int | None, int]:
    """Return the positions of the header, if there is one, and of the first row of data.

    Data starts at the first row without a word in the numeric columns. The header is the fullest row before that.
    """
    full = [cells for cells in rows if len(cells) == width]
    columns = enumerate(zip(*full[len(full) // 2 :], strict=True))
    numeric = [column for column, cells in columns if sum(map(is_value, cells)) > _count_filled(cells) / 2]
    if not numeric:
        return 0, 1

    def has_no_word(cells: list[str]) -> bool:
        return len(cells) == width and all(is_value(cells[n]) or cells[n].strip().lower() in MISSING for n in numeric)

    def count_values(cells: list[str]) -> int:
        return sum(is_value(cells[column]) for column in numeric if column < len(cells))

    first = next((n for n, cells in enumerate(rows) if has_no_word(cells) and count_values(cells)), len(rows))
    if first == 0 and width > 2 and rows[0] == [str(column) for column in range(width)]:  # as pandas names columns
        return 0, 1
    before = [position for position in range(first) if _count_filled(rows[position]) > width / 2]
    if not before:
        return None, first
    words = {n: _count_filled(rows[n]) - count_values(rows[n]) for n in before}
    position = max(before, key=lambda n: (abs(len(rows[n]) - width) <= 1, words[n]))
    after = position + 1
    while after < first and not any(map(is_value, rows[after])):  # units
        after += 1
    if count_values(rows[position]) > len(numeric) / 2 or any(map(has_no_word, rows[position + 1 : after])):
        text = f"The first {counted(after, 'row')} of the file is a header, though it looks like data in part"
        log.assumed(text, "--header LINE names the header's line, and --header 0 says that there is none.")
    return position, after


def data_rows(
    path: Path, rows: Iterator[Row], names: list[str], options: ReadOptions, log: ConversionLog
) -> Iterator[Row]:
    """The rows of data, each with a cell for every name. A row that may be data is left out only with a warning.

    A row that starts with "#", or with a label such as "mean", is data if it fits the rows around it.
    """

    def leave_out(what: str, may_be_data: bool) -> None:
        advice = "If such a row is data, give it another label." if may_be_data else ""
        log.left_out(what, advice, quiet=not may_be_data, rows=1)

    width = len(names)
    previous = [""] * width
    starts_with_numbers = True  # whether the first cell of every row of data so far is a number
    labels: set[str] = set()  # words such as "mean" that have turned out to be data
    for (line, cells), (_, following) in pairwise(chain(rows, [(0, [])])):
        label = next(filter(str.strip, cells)).strip()
        if cells[0].startswith(("#", "```")):
            has_values = len(cells) >= width and any(map(is_value, cells[1:]))
            is_sparse = _count_filled(cells) <= width / 2
            is_comment = not has_values and (is_sparse or len(cells) != width)
            if is_comment or (is_sparse and starts_with_numbers and previous[0]):
                may_be_id = len(cells) > 1 and not re.match(r"#+(\s|$)|`", cells[0])
                leave_out("Comments, which start with '#'", may_be_data=has_values or may_be_id)
                continue
        elif (summary := _SUMMARY.fullmatch(label)) and label not in labels:
            column = [cell.strip() for cell in cells].index(label)
            among_numbers = any(map(is_value, previous[column : column + 1])) and (column > 0 or starts_with_numbers)
            is_surely_total = among_numbers and summary["total"] is not None
            is_repeated = following[column : column + 1] == [cells[column]]
            may_name_policy = bool(following) and label in ("sum", "average", "mean")
            fits_column = not among_numbers and (_count_filled(cells) >= width or may_name_policy)
            if is_surely_total or not (fits_column or is_repeated):
                leave_out(f"Rows of totals, labelled {label!r}", may_be_data=not is_surely_total)
                continue
            if not is_repeated and (summary["total"] or not following):
                log.assumed(f"A row labelled {label!r} is data", "If it holds totals, delete it.")
            labels.add(label)
        if cells[0].strip() == names[0] and [cell.strip() for cell in cells] == names and not names[0].isdigit():
            log.left_out("Repetitions of the header", quiet=True, rows=1)
        elif len(cells) == width or (len(cells) > width and not _count_filled(cells[width:])):
            previous = cells[:width]
            starts_with_numbers = starts_with_numbers and is_value(cells[0])
            yield line, previous
        elif len(cells) > width or following:
            raise InvalidValueError(
                f"Line {line:,} of {path} has {counted(len(cells), 'cell')}, but there are {width} columns. "
                "Fix that line, or see --separator and --header."
            )
        elif options.partial:
            log.left_out("The incomplete last line", rows=1)
        else:
            raise InvalidValueError(
                f"The last line of {path}, {line:,}, has {counted(len(cells), 'cell')} where the others have "
                f"{width}. The file was cut short, or ends with a remark. --partial leaves that line out."
            )


def _count_filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
