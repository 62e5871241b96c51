"""Finds the keys that count steps or time, and the rows on which they go backwards."""

import datetime
import operator
import re
from typing import Any

import numpy as np

from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.segmenting import names
from replaystore.formats.source import SourceRows

_DATE_NAMES = re.compile(r"date(_?time)?|day|.*_(timestamp|date)|(wall|unix|elapsed|sim)_?time|time_(s|ms|us|ns|sec)")
_TIME_OF_DAY = r"\d{1,2}:\d\d"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d{{1,2}}\1\d{{2,4}}|\d{{8}}T\d|{_TIME_OF_DAY}|"
    r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+\d",
    re.IGNORECASE,
)
_NO_DATE = datetime.datetime(1, 1, 2)  # the date of a time that has none
_MAX_DATE_PAIRS = 2000  # how many pairs of neighbouring rows are compared, since parsing a date is slow


def is_clock(key: str, rows: SourceRows, count: int) -> bool:
    """Whether a key has a value in each of `count` rows: numbers under a clock's name, or dates under any name."""
    array = rows.arrays[key]
    if array.shape != (count,) or (key in rows.blanks and array.dtype.kind in "biu"):  # a blank would read as 0
        return False
    if lazy.is_numeric(array):
        return names.is_clock(key) or bool(_DATE_NAMES.fullmatch(names.normalize(key)))
    if lazy.is_text(array):
        return any(_parse_date(cell, day_first=False) is not None for cell in np.asarray(array[:3]).tolist())
    return array.dtype.kind in "mM"


def backward_rows(clock: ArrayLike) -> list[int]:
    """The rows that are earlier than the row before. Of a long column of text, only a sample is checked."""
    if not lazy.is_text(clock):
        return list(lazy.compare_with_previous(clock, operator.lt))
    changes = lazy.compare_with_previous(clock, operator.ne)
    sample = changes[:: max(1, len(changes) // _MAX_DATE_PAIRS)]
    pairs = list(zip(sample.tolist(), lazy.gather(clock, sample - 1), lazy.gather(clock, sample), strict=True))
    # 01/02/2024 can be read in two ways. Rows count as in order if either way puts them in order.
    month_first = [row for row, before, after in pairs if _goes_back(before, after, day_first=False)]
    day_first = [row for row, before, after in pairs if _goes_back(before, after, day_first=True)]
    return min(month_first, day_first, key=len)


def _goes_back(before: Any, after: Any, day_first: bool) -> bool:
    first = _parse_date(before, day_first)
    second = _parse_date(after, day_first)
    if first is None or second is None or second >= first:
        return False
    passes_midnight = first.year == _NO_DATE.year and first - second > datetime.timedelta(hours=12)
    return not passes_midnight


def _parse_date(cell: Any, day_first: bool) -> datetime.datetime | None:
    from dateutil import parser

    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    if len(text) > 64 or not _DATE.search(text):
        return None
    day_first = day_first and not re.match(r"\s*\d{4}", text)  # after a year, the month always comes first
    try:
        # `tzinfos` takes an unknown time zone for UTC. dateutil would warn about it.
        found: datetime.datetime = parser.parse(text, default=_NO_DATE, dayfirst=day_first, tzinfos=lambda _, s: s or 0)
        return found.replace(tzinfo=None) - (found.utcoffset() or datetime.timedelta())
    except (ValueError, OverflowError):
        return None
