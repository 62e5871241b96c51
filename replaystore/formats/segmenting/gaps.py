"""Warns of gaps in a source's times, and names the options that cut episodes there."""

import dataclasses
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Ints
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog
from replaystore.formats.segmenting import resampling, timestamps
from replaystore.formats.segmenting.columns import Columns
from replaystore.formats.segmenting.timestamps import NO_TIME, Notation
from replaystore.times import GAP_FACTOR, SECOND, as_duration, gap_limit, usual_step

_MAX_BACKWARD_SHARE = 0.1  # of a key's steps. With more it is no clock, but a duration such as a response time


class Steps(NamedTuple):
    """The steps in time within episodes, in nanoseconds. The first block of rows decides what is usual."""

    total: int = 0
    usual: int = 0
    limit: float = 0.0
    longest: int = 0
    gaps: int = 0
    backward: int = 0
    repeated: int = 0
    slack: int = 0  # how far rounding may have moved a time


def measure(array: ArrayLike, notation: Notation, stops: list[int], blanks: Ints) -> Steps:
    found = Steps()
    previous = np.array([NO_TIME])
    for start, block in lazy.blocks(array):
        rows = np.arange(start, start + len(block))
        times, slack = notation.read(block)
        times = np.concatenate([previous, np.where(np.isin(rows, blanks), NO_TIME, times)])
        previous = times[-1:]
        is_known = times != NO_TIME
        steps = np.diff(times)[is_known[1:] & is_known[:-1] & ~np.isin(rows, stops[:-1])]
        limit = found.limit or gap_limit(steps)
        found = Steps(
            found.total + len(steps),
            found.usual or int(usual_step(steps)),
            limit,
            max(found.longest, int(steps.max(initial=0))),
            found.gaps + int((steps > limit).sum()),
            found.backward + int((steps < 0).sum()),
            found.repeated + int((steps == 0).sum()),
            max(found.slack, slack),
        )
    return found


def warn(steps: Steps, slowest: float, notation: Notation, is_whole_source: bool, log: ConversionLog) -> None:
    """The message for one of many files has no sizes, so that their counts add up."""
    size = f"over {GAP_FACTOR} times its usual step"
    if is_whole_source:
        size = f"up to {as_duration(steps.longest / SECOND)}, where {as_duration(steps.usual / SECOND)} is usual"
    max_gap = _one_digit(steps.limit / SECOND)
    reason = ""
    if slowest and (enough := _one_digit(2.5 * slowest)) > max_gap:
        max_gap = enough if enough * SECOND < steps.longest else max_gap
        reason = (
            f" With --rate, it must exceed the slowest column's step, of about {as_duration(float(f'{slowest:.2g}'))}."
        )
    text = f"{notation.key!r:.80} has gaps within episodes, of {size}. Windows and transitions will run across them"
    advice = f"{notation.option()} --max-gap {max_gap:g} cuts episodes there.{reason} --max-gap inf accepts them."
    log.warn(text, advice, gaps=steps.gaps)


def _one_digit(seconds: float) -> float:
    """
    >>> _one_digit(25), _one_digit(4.9999)
    (20.0, 5.0)
    """
    scale = 10.0 ** np.floor(np.log10(seconds * 1.001))
    return float(np.floor(seconds * 1.001 / scale) * scale)


def slowest_step(array: ArrayLike, notation: Notation, columns: Columns, stops: list[int], limit: float) -> float:
    """The most seconds between two values of a column with blanks, other than a gap. The first block decides."""
    times, _ = notation.read(np.asarray(array[: lazy.block_rows(array)]))
    fields = {path: lazy.lazy_slice(some, 0, min(len(times), some.shape[0])) for path, some in columns.fields.items()}
    is_cut = (np.diff(times, prepend=times[:1]) > limit) | np.isin(np.arange(len(times)), stops)
    runs = np.cumsum(is_cut)
    slowest = 0
    for stream in resampling.sparse_streams(resampling.Piece(fields, len(times), False, False, times)):
        rows = stream.rows[times[stream.rows] != NO_TIME]
        steps = np.diff(times[rows])[np.diff(runs[rows]) == 0]
        slowest = max(slowest, int(steps[steps <= gap_limit(steps)].max(initial=0)))
    return slowest / SECOND


def check(columns: Columns, stops: list[int], is_whole_source: bool, log: ConversionLog) -> None:
    """Warn of the first key of times that has gaps, however it is read. A key that holds no times is passed over."""
    for key, array in columns.labels["times"].items():
        found = []
        for reading in timestamps.readings(key, array)[0]:
            with suppress(InvalidValueError):
                found.append((measure(array, reading, stops, np.empty(0, np.int64)), reading))
        if not found:
            continue
        steps, reading = min(found, key=lambda pair: pair[0].gaps + pair[0].backward)
        if steps.gaps and steps.backward <= _MAX_BACKWARD_SHARE * steps.total:
            slowest = slowest_step(array, reading, columns, stops, steps.limit)
            reading = reading if len(found) > 1 else dataclasses.replace(reading, format=None)
            warn(steps, slowest, reading, is_whole_source, log)
            return
