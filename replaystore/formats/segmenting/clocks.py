"""Finds the keys that count steps or time, and the rows on which they go backwards."""

import datetime
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import Array
from replaystore.formats.segmenting import names

_DATE_NAMES = re.compile(r"date(_?time)?|day|.*_(timestamp|date)|(wall|unix|elapsed|sim)_?time|time_(s|ms|us|ns|sec)")
_TIME_OF_DAY = r"\d{1,2}:\d\d"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d{{1,2}}\1\d{{2,4}}|\d{{8}}T\d|{_TIME_OF_DAY}|"
    r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+\d",
    re.IGNORECASE,
)
_MAX_DATE_PAIRS = 2000  # pairs of rows that are compared, since parsing a date is slow


def is_clock(key: str, array: Array) -> bool:
    """Whether a key with one value per row holds numbers under a clock's name, or dates under any name."""
    if lazy.is_numeric(array):
        return names.is_clock(key) or bool(_DATE_NAMES.fullmatch(names.folded(key)))
    if lazy.is_text(array):
        return any(_date(cell, day_first=False) is not None for cell in np.asarray(array[:3]).tolist())
    return array.dtype.kind in "mM"


def backwards(clock: Array) -> list[int]:
    """The rows that are earlier than the row before. Of a long column of text, only a sample is checked."""
    if lazy.is_text(clock):
        pairs = list(_sampled_pairs(clock))
        # 01/02/2024 has two readings. Rows are in order if they are so in either.
        return min((_earlier_dates(pairs, day_first) for day_first in (False, True)), key=len)
    falls: list[int] = []
    before = clock[:0]
    for start, block in lazy.blocks(clock):
        both = np.concatenate([before, block])
        falls += (start - len(before) + 1 + np.flatnonzero(both[1:] < both[:-1])).tolist()
        before = block[-1:]
    return falls


def _sampled_pairs(clock: Array) -> Iterator[tuple[int, Any, Any]]:
    """Rows on which the text changes, each with the text before and its own."""
    before = clock[:0]
    for start, block in lazy.blocks(clock):
        both = np.concatenate([before, block])
        changed = 1 + np.flatnonzero(both[1:] != both[:-1])
        share = max(1, _MAX_DATE_PAIRS * len(block) // clock.shape[0])
        for row in changed[:: max(1, len(changed) // share)].tolist():
            yield start - len(before) + row, both[row - 1], both[row]
        before = block[-1:]


def _earlier_dates(pairs: list[tuple[int, Any, Any]], day_first: bool) -> list[int]:
    rows = []
    for row, first_text, second_text in pairs:
        first = _date(first_text, day_first)
        second = _date(second_text, day_first)
        if first is None or second is None or second >= first:
            continue
        is_midnight = first.year == 1 and first - second > datetime.timedelta(hours=12)  # in a time without a date
        if not is_midnight:
            rows.append(row)
    return rows


def _date(cell: Any, day_first: bool) -> datetime.datetime | None:
    from dateutil import parser

    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    if len(text) > 64 or not _DATE.search(text):
        return None
    day_first = day_first and not re.match(r"\s*\d{4}", text)  # after a year, the month always comes first
    try:
        default = datetime.datetime(1, 1, 2)
        found: datetime.datetime = parser.parse(text, default=default, dayfirst=day_first, tzinfos=_offset)
        return found.replace(tzinfo=None) - (found.utcoffset() or datetime.timedelta())
    except (ValueError, OverflowError):
        return None


def _offset(name: str, seconds: int | None) -> int:
    return seconds or 0
