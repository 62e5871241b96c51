"""Finds the key that holds a source's times, and reads its numbers or dates as nanoseconds."""

import datetime
import functools
import itertools
import re
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import clocks, names
from replaystore.formats.source import SourceRows
from replaystore.times import SECOND, UNITS, as_nanoseconds, usual_step

NO_TIME = np.iinfo(np.int64).min
_UNIT_NAMES = {
    "ns": "ns|nsecs?|nanos|nanoseconds?",
    "us": "us|\N{GREEK SMALL LETTER MU}s|usecs?|micros|microseconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "d": "days?",
}
_TIME_NAME = re.compile(
    rf"(t|(.*_|date|wall|unix|sim)?time(_?stamp)?s?|(.*_)?stamps?|elapsed|millis|seconds)"
    rf"(_({'|'.join(_UNIT_NAMES.values())}))?"
)
_EPOCH_SECONDS = (9.4e8, 4.1e9)  # the years 2000 to 2100
_DAY_OF_1970 = {"excel": 25_569, "datenum": 719_529}  # Excel and MATLAB write a date as a number of days
_EPOCH_DAYS = (10_957, 47_482)  # the years 2000 to 2100
_NUMERIC = (*UNITS, *_DAY_OF_1970)
_ISO = "ISO8601"
_DURATION = "H:MM:SS"
_DATES = (
    *(mark.join(order) for mark in "/-" for year in ("%Y", "%y") for order in (("%d", "%m", year), ("%m", "%d", year))),
    *("%d.%m.%Y", "%d.%m.%y", "%Y/%m/%d", "%Y.%m.%d", "%y/%m/%d", "%y-%m-%d"),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y", "%b %d %Y", "%b %d, %Y", "%B %d, %Y"),
)
_HOURS = (
    *("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %H:%M:%S,%f"),
    *(" %I:%M %p", " %I:%M:%S %p", " %H:%M:%S%z", " %H:%M:%S %z"),
)


@dataclass(frozen=True)
class Notation:
    """How `key` writes times: as numbers in a unit, as text in a format, or with neither as datetime64."""

    key: str
    unit: str | None = None
    format: str | None = None

    def read(self, cells: Array) -> tuple[Ints, int]:
        """As `as_nanoseconds`, with `NO_TIME` for a blank cell."""
        if self.format is not None:
            texts = cell_texts(cells)
            cells = _parse(texts, self.format)
            if len(bad := np.flatnonzero(np.isnat(cells) & (texts != ""))):
                raise InvalidValueError(
                    f"{self.key!r:.80} has {texts[bad[0]]!r:.60}, which does not fit the format {self.format!r} of "
                    "its times. All need one format, and all or none a time zone."
                )
        present = np.isfinite(cells)
        times = np.full(len(cells), NO_TIME)
        if self.unit in _DAY_OF_1970:  # a float64 of days has steps of up to 10 us
            milliseconds = np.rint((cells[present].astype(np.float64) - _DAY_OF_1970[self.unit]) * 86_400_000)
            times[present], slack = as_nanoseconds(f"{self.key!r:.80}", milliseconds, "ms")
        else:
            times[present], slack = as_nanoseconds(f"{self.key!r:.80}", cells[present], self.unit)
        return times, slack

    @property
    def may_be_time_of_day(self) -> bool:
        return self.format == _DURATION or (self.format or "").startswith(("%H", "%I"))

    def option(self) -> str:
        """The flag that asks for this notation."""
        stated = self.unit or (None if self.format in (_ISO, _DURATION) else self.format)
        return f"--time {shlex.quote(f'{self.key}:{stated}' if stated else self.key)}"


def time_keys(rows: SourceRows) -> list[str]:
    """The keys that look like times: numbers by their names, and dates by their values."""
    found = []
    for key, array in rows.arrays.items():
        if lazy.is_numeric(array):
            is_time = key != "T" and array.shape[1:] in ((), (1,)) and bool(_TIME_NAME.fullmatch(_words(key)))
        else:
            is_time = len(array.shape) == 1 and clocks.is_clock(key, rows, array.shape[0])
        if is_time and array.shape and array.dtype.kind != "b" and not key.startswith("next_"):
            found.append(key)
    return found


def chosen_key(rows: SourceRows, candidates: list[str], options: ReadOptions) -> tuple[str, str | None]:
    """The key that `time=KEY:NOTATION` names, or else the only one of the `candidates`. Also the notation."""
    keys = list(rows.arrays)
    if options.time is None:
        if len(candidates) == 1:
            return candidates[0], None
        choices = " or ".join(Notation(key).option() for key in candidates) or f"--time KEY, from {listed(keys, 30)}"
        raise InvalidValueError(f"--rate and --max-gap need to know which key holds the times. Use {choices}.")
    wanted, stated = options.time, None
    if wanted not in keys and (both := re.fullmatch(rf"(.+?):({'|'.join(_NUMERIC)}|[^:]*%.*)", wanted)):
        wanted, stated = both.groups()
    found = [key for some in names.select("time", wanted, keys).values() for key in names.as_list(some)]
    if len(found) != 1:
        raise InvalidValueError(f"--time takes one key, but {wanted!r:.80} selects {listed(found) or 'none'}.")
    return found[0], stated


def notation(key: str, array: ArrayLike, stated: str | None, log: ConversionLog) -> Notation:
    """The one way to read a key's times. It is an error if there are several."""
    if stated is not None and array.dtype.kind not in "mM":
        if stated in _NUMERIC and not lazy.is_numeric(array):
            raise InvalidValueError(f"{key!r:.80} holds no numbers, so it has no unit. Use {Notation(key).option()}.")
        return Notation(key, unit=stated) if stated in _NUMERIC else Notation(key, format=stated)
    found, is_sure = readings(key, array)
    if not found:
        raise InvalidValueError(
            f"{key!r:.80} holds neither numbers nor dates in one known format. Correct its cells, or give their "
            f"format, as in {Notation(key, format='%d/%m/%Y %H:%M').option()}"
        )
    if len(found) > 1:
        choices = " or ".join(reading.option() for reading in found)
        raise InvalidValueError(f"The times in {key!r:.80} can be read in {len(found)} ways. Use {choices}")
    if found[0].unit and not _named_unit(key):
        advice = f"If not, name the unit, as in {Notation(key, 'us' if found[0].unit == 'ms' else 'ms').option()}"
        log.assumed(f"The unit of {key!r:.80} is {found[0].unit!r}", advice, quiet=is_sure)
    return found[0]


def readings(key: str, array: ArrayLike) -> tuple[list[Notation], bool]:
    """The notations that fit a key, and whether its name or its values confirm them."""
    if array.dtype.kind in "mM":
        return [Notation(key)], True
    if lazy.is_text(array):
        return [Notation(key, format=format) for format in _formats(array)], True
    if array.dtype.kind not in "iuf":
        return [], True
    if unit := _named_unit(key):
        return [Notation(key, unit)], True
    head = np.asarray(array[:1000], np.float64)
    head = head[np.isfinite(head)]
    largest = np.abs(head).max(initial=0)
    for unit in ("s", "ms", "us", "ns"):
        if _EPOCH_SECONDS[0] < largest * UNITS[unit] / SECOND < _EPOCH_SECONDS[1]:
            return [Notation(key, unit)], True
    if not ((head % 1).any() or usual_step(np.diff(head)) == 1):
        return [Notation(key, "s")], False
    first, last = _EPOCH_DAYS
    days = [unit for unit, day in _DAY_OF_1970.items() if first < head.min() - day <= head.max() - day < last]
    return [Notation(key, unit) for unit in ("s", *days)], True


def _words(key: str) -> str:
    """
    >>> _words("infos/Time (ms)"), _words("timeStamp")
    ('time_ms', 'time_stamp')
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key.rpartition("/")[2])
    return "_".join(re.findall(r"[^\W_]+", spaced.casefold()))


def _named_unit(key: str) -> str | None:
    last = _words(key).rpartition("_")[2]
    return next((unit for unit, spellings in _UNIT_NAMES.items() if re.fullmatch(spellings, last)), None)


def _formats(array: ArrayLike) -> list[str]:
    """The formats of a column of text. It is read until at most one is left, so a later cell may not fit that."""
    formats = None
    for _, block in lazy.blocks(array):
        texts = cell_texts(block)
        texts = texts[texts != ""]
        if len(texts):
            formats = formats or _formats_of(texts[0])
            if len(formats) > 1:
                formats = [format for format in formats if not np.isnat(_parse(texts, format)).any()]
            if len(formats) < 2:
                break
    return formats or []


@functools.lru_cache(64)
def _formats_of(text: str) -> list[str]:
    if re.match(r"\d{4}-\d\d?-\d|\d{8}T\d", text):
        return [_ISO]
    if re.fullmatch(r"\d+:\d\d:\d\d(\.\d+)?", text):
        return [_DURATION]
    return [date + hours for date, hours in itertools.product(_DATES, _HOURS) if _fits(text, date + hours)]


def _fits(text: str, format: str) -> bool:
    try:
        datetime.datetime.strptime(text, format)
    except ValueError:
        return False
    return True


def cell_texts(cells: Array) -> Array:
    def text(cell: Any) -> str:
        found = (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()
        return "" if found.lower() in ("none", "nan", "nat", "na", "n/a", "null") else found

    return np.fromiter(map(text, cells.tolist()), object, len(cells))


def _parse(texts: Array, format: str) -> Array:
    """Dates in UTC, or durations. A date without a zone counts as UTC. A cell that does not fit is NaT."""
    import pandas as pd

    cells = pd.Series(texts, dtype=object)
    if format == _DURATION:
        return np.asarray(pd.to_timedelta(cells.where(cells.str.contains(":")), errors="coerce"))
    if format == _ISO:
        cells = cells.str.replace(",", ".").str.replace(" UTC", "Z")
        has_zone = cells.str.contains(r"[T ][\d:.]+ ?(?:Z|[+-]\d\d(?::?\d\d)?)$")
        cells = cells.where((has_zone == has_zone.iloc[int((texts != "").argmax())]) & cells.str.match(r"\d"))
    try:
        return np.asarray(pd.to_datetime(cells, format=format, utc=True, errors="coerce").dt.tz_localize(None))
    except (ValueError, re.error) as error:
        raise InvalidValueError(f"{format!r:.80} is not a format of dates: {error}") from error
