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
from replaystore.formats.segmenting import timestamps
from replaystore.formats.segmenting.timestamps import NO_TIME, Notation
from replaystore.times import GAP_FACTOR, SECOND, as_duration, gap_limit, usual_step

_MAX_BACKWARD_SHARE = 0.1  # of a key's steps. With more it is no clock, but a duration such as a response time


class Steps(NamedTuple):
    """The steps in time within episodes, in nanoseconds. The first block of rows decides what is usual."""

    count: int = 0
    usual: int = 0
    limit: float = 0.0
    longest: int = 0
    gaps: int = 0
    backward: int = 0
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
            found.count + len(steps),
            found.usual or int(usual_step(steps)),
            limit,
            max(found.longest, int(steps.max(initial=0))),
            found.gaps + int((steps > limit).sum()),
            found.backward + int((steps < 0).sum()),
            max(found.slack, slack),
        )
    return found


def warn(steps: Steps, notation: Notation, is_whole_source: bool, log: ConversionLog) -> None:
    """The message for one of many files has no sizes, so that their counts add up."""
    if not steps.gaps:
        return
    size = f"over {GAP_FACTOR} times its usual step"
    if is_whole_source:
        size = f"up to {as_duration(steps.longest / SECOND)}, where {as_duration(steps.usual / SECOND)} is usual"
    seconds = steps.limit / SECOND
    scale = 10.0 ** np.floor(np.log10(seconds * 1.001))
    max_gap = np.floor(seconds * 1.001 / scale) * scale  # one digit, and not above the limit
    text = f"{notation.key!r:.80} has gaps within episodes, of {size}. Windows and transitions will run across them"
    advice = f"{notation.option()} --max-gap {max_gap:g} cuts episodes there. --max-gap inf accepts them."
    log.warn(text, advice, gaps=steps.gaps)


def check(arrays: dict[str, ArrayLike], stops: list[int], is_whole_source: bool, log: ConversionLog) -> None:
    """Warn of the first of these keys that has gaps, however it is read. A key that holds no times is passed over."""
    for key, array in arrays.items():
        found = []
        for reading in timestamps.readings(key, array)[0]:
            with suppress(InvalidValueError):
                found.append((measure(array, reading, stops, np.empty(0, np.int64)), reading))
        if not found:
            continue
        steps, reading = min(found, key=lambda pair: pair[0].gaps + pair[0].backward)
        if steps.gaps and steps.backward <= _MAX_BACKWARD_SHARE * steps.count:
            reading = reading if len(found) > 1 else dataclasses.replace(reading, format=None)
            warn(steps, reading, is_whole_source, log)
            return
