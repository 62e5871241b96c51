"""Times that no one key holds: those of a date and a time of day in two keys, and those of a stated frame rate."""

import re

import numpy as np

from replaystore._arrays import Array, Floats
from replaystore._nesting import is_under
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike, LazyArray
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import facts, timestamps
from replaystore.formats.segmenting.timestamps import Notation
from replaystore.formats.source import SourceRows

_MIDNIGHT = re.compile(r"[T ]00:00(:00(\.0+)?)?$")  # which a date gets from being stored as a date and time
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[AP]M)?", re.IGNORECASE)
_SAMPLE_ROWS = 100


def chosen_key(
    rows: SourceRows, candidates: list[str], options: ReadOptions, needed: set[str], log: ConversionLog
) -> tuple[str, str | None]:
    """As `timestamps.chosen_key`. A date and a time become one key of `rows`, and stay only if they are `needed`."""
    usual = _date_and_time({key: rows.arrays[key] for key in candidates})
    pair, stated = (usual, None) if options.time is None and len(candidates) == 2 else _named_pair(rows, options.time)
    if pair is None:
        key, stated = timestamps.chosen_key(rows, candidates, options)
        if usual and key in usual:
            _warn_of_half(key, usual, rows, log)
        return key, stated
    if usual and set(pair) == set(usual):
        pair = usual
    rows.arrays = rows.arrays | _joined(rows.arrays, pair)
    for key in set(pair) - needed:
        del rows.arrays[key]
    log.used(pair)
    return ",".join(pair), stated


def with_pair_joined(clocks: dict[str, ArrayLike]) -> dict[str, ArrayLike]:
    """`clocks`, with one key in place of a date and a time of day."""
    if (pair := _date_and_time(clocks)) is None:
        return clocks
    return _joined(clocks, pair) | {key: array for key, array in clocks.items() if key not in pair}


def _named_pair(rows: SourceRows, wanted: str | None) -> tuple[tuple[str, str] | None, str | None]:
    """The keys and the format in "DATE,TIME:FORMAT", unless that is the name of one key."""
    if wanted is None or wanted in rows.arrays:
        return None, None
    for date in [key for key in rows.arrays if wanted.startswith(f"{key},")]:
        for time, array in rows.arrays.items():
            match = re.fullmatch(rf"{re.escape(f'{date},{time}')}(?::(.*%.*))?", wanted)
            if match and len(array.shape) == 1 and array.shape == rows.arrays[date].shape:
                return (date, time), match[1]
    return None, None


def _date_and_time(clocks: dict[str, ArrayLike]) -> tuple[str, str] | None:
    """Of keys that look like times, the only one with just dates and the only one with just times of day."""
    dates = []
    times = []
    for key, array in clocks.items():
        if len(clocks) > 1 and (lazy.is_text(array) or array.dtype.kind == "M"):
            cells = list(filter(None, _texts(array, 0, _SAMPLE_ROWS)))
            if cells and all(map(_TIME_OF_DAY.fullmatch, cells)):
                times.append(key)
            elif cells and not any(re.search(r":|\dT\d", cell) for cell in cells):
                dates.append(key)
    is_pair = len(dates) == len(times) == 1 and clocks[dates[0]].shape == clocks[times[0]].shape
    return (dates[0], times[0]) if is_pair else None


def _joined(arrays: dict[str, ArrayLike], pair: tuple[str, str]) -> dict[str, ArrayLike]:
    """The key "DATE,TIME", with the text of both. It is blank where either is."""
    dates, times = (arrays[key] for key in pair)

    def read(start: int, stop: int) -> Array:
        cells = zip(_texts(dates, start, stop), _texts(times, start, stop), strict=True)
        return np.array([f"{date} {time}" if date and time else "" for date, time in cells], object)

    return {",".join(pair): LazyArray(dates.shape, object, read)}


def _texts(array: ArrayLike, start: int, stop: int) -> list[str]:
    cells = np.asarray(array[start:stop])
    texts = timestamps.cell_texts(cells.astype(str) if cells.dtype.kind == "M" else cells)
    return [_MIDNIGHT.sub("", text) for text in texts]


def _warn_of_half(key: str, pair: tuple[str, str], rows: SourceRows, log: ConversionLog) -> None:
    """Warn that `key` was chosen without the other of the pair, if that one changes."""
    [other] = set(pair) - {key}
    if len(lazy.compare_with_previous(rows.arrays[other], np.not_equal)):
        problem = (
            "the date, so it stands still all day" if key == pair[0] else "the time of day, so it goes back at midnight"
        )
        log.warn(
            f"{key!r:.80} holds only {problem}", f"{Notation(','.join(pair)).option()} joins it with {other!r:.80}."
        )


def stated_rate(rows: SourceRows, time_keys: list[str], options: ReadOptions) -> float | None:
    """The source's steps a second, if it is to be resampled and no key holds its times."""
    if options.rate is None or options.time is not None or any(is_under(key, "time") for key in rows.arrays):
        return None
    if any(rows.arrays[key].shape[0] > 1 for key in time_keys):
        return None
    single = {key: array for key, array in rows.arrays.items() if array.shape in ((), (1,)) and facts.is_rate(key)}
    values = {key: np.asarray(array).item() for key, array in single.items()}
    return facts.search(rows.attributes | rows.metadata | values).rate or options.source_rate


def counted_times(stops: list[int], rate: float) -> ArrayLike:
    """The seconds of each row since its episode's first.

    >>> counted_times([3, 5], 2)[:]
    array([0. , 0.5, 1. , 0. , 0.5])
    """
    starts = np.array([0, *stops])

    def read(start: int, stop: int) -> Floats:
        rows = np.arange(start, stop)
        return np.asarray((rows - starts[np.searchsorted(starts, rows, "right") - 1]) / rate, np.float64)

    return LazyArray(starts[-1:].tolist(), np.float64, read)
