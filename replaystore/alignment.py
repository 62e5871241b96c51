"""Puts streams with clocks of their own on one clock. Each tick takes a stream's latest value at or before it.

`align` does so for arrays, and `Resampler` for messages that are read one at a time. Times are whole nanoseconds,
since a float64 of seconds since 1970 has steps of 238 ns, and sums of such numbers drift.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from replaystore._arguments import integer, positive
from replaystore._arrays import Array, Floats, Ints
from replaystore._caller import warn
from replaystore._messages import advice
from replaystore._nesting import flatten, is_under, nest
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.storage.media.rows import EncodedRows
from replaystore.times import (
    COARSE_ADVICE,
    GAP_FACTOR,
    SECOND,
    as_duration,
    as_nanoseconds,
    as_seconds,
    safe_slack,
    too_coarse,
    usual_step,
)

_MAX_IDLE_TICKS = 1_000_000  # between two neighbouring messages. More mean a wrong stamp or unit
_MIN_SLIPS = 5  # fewer give no warning
_MIN_SLIP_SHARE = 0.05  # of the ticks. Nor does a smaller share, as when two clocks drift apart


class Ticks:
    """A clock that starts at `start`, and ticks `rate` times a second."""

    def __init__(self, start: int, rate: float) -> None:
        self.start = start
        self._period = SECOND / Fraction(rate).limit_denominator(10**9)  # so that a rate of 1/60 is exactly a minute
        self._whole = math.floor(self._period)
        self._rest = float(self._period - self._whole)

    def time(self, number: int) -> int:
        return self.start + number * self._whole + round(number * self._rest)

    def count(self, end: int) -> int:
        """How many ticks are at or before `end`."""
        count = max(math.floor((end - self.start) / self._period), 0)
        while self.time(count) <= end:
            count += 1
        return count

    def times(self, start: int, stop: int) -> Ints:
        numbers = np.arange(start, stop)
        times: Ints = self.start + numbers * self._whole + np.rint(numbers * self._rest).astype(np.int64)
        return times


def check_silence(nanoseconds: int, rate: float) -> None:
    """Refuse to fill a time without any value with a huge number of ticks."""
    if nanoseconds / SECOND * rate > _MAX_IDLE_TICKS:
        fix = advice(python="cut the episode there, as convert's max_gap= does", command="cut there with --max-gap")
        raise InvalidValueError(
            f"No stream has a value for {as_duration(nanoseconds / SECOND)}, which is over {_MAX_IDLE_TICKS:,} ticks "
            f"at {rate:g} a second. Check the times and their unit, or {fix}."
        )


class Slips:
    """Counts how often ticks repeat one value of a stream and skip another, as when its times jitter about them.

    A slower stream is only repeated, and a faster one only skipped. A gap counts once, however long it is.

    >>> slips = Slips()
    >>> slips.add(np.array([1, 0, 0, 2, 0, 2, 2]))
    >>> slips.count, slips.are_many
    (2, False)
    """

    def __init__(self) -> None:
        self._ticks = 0
        self._stalls = 0
        self._skips = 0
        self._is_stalled = False

    def add(self, advances: Ints) -> None:
        """`advances` says, for each further tick, how many new values came since the tick before."""
        is_stalled = np.append(self._is_stalled, advances == 0)
        self._ticks += len(advances)
        self._stalls += int(np.count_nonzero(is_stalled[1:] & ~is_stalled[:-1]))
        self._skips += int(np.count_nonzero(advances > 1))
        self._is_stalled = bool(is_stalled[-1])

    @property
    def count(self) -> int:
        return min(self._stalls, self._skips)

    @property
    def are_many(self) -> bool:
        return self.count >= max(_MIN_SLIPS, _MIN_SLIP_SHARE * self._ticks)


def uneven_times(what: str) -> str:
    """The warning for many `Slips`."""
    return f"The times of {what} are uneven, so ticks repeat some values and skip others, which distorts their changes"


class Aligned(dict[str, Any]):
    """The fields of an episode. `ages` says how many seconds old each stream's value was at each tick."""

    ages: dict[str, Floats]


def align(
    streams: Mapping[str, Any], *, rate: float, max_age: float | None = None, samples: Mapping[str, int] | None = None
) -> Aligned:
    """Resample streams to one rate. Returns the fields of an episode and "time", for `add_episode(**fields)`.

    Ticks start when every stream has a value, and end when the first stream does. Each takes a stream's latest value at
    or before it, so nothing comes from the future. The result's `ages` has each value's age in seconds, by field.

    >>> fields = align({"observations": ([0, 0.4, 0.9, 1.3], [1, 2, 3, 4]), "actions": ([0.25, 1.25], [7, 8])}, rate=2)
    >>> fields
    {'observations': array([1, 2, 3]), 'actions': array([7, 7, 8]), 'time': array([0.25, 0.75, 1.25])}
    >>> fields.ages["actions"]
    array([0. , 0.5, 0. ])

    Args:
        streams: field -> (times, values). Times are seconds, nanoseconds since 1970, datetime64 or timedelta64.
        rate: ticks a second.
        max_age: refuse a value that is more seconds old than this. Without it, a stream with a gap gives a warning.
        samples: field -> n, to keep the latest n values, oldest first. Until there are n, the first is repeated.
    """
    rate = positive("rate", rate)
    max_age = None if max_age is None else positive("max_age", max_age, infinite=True)
    if not isinstance(streams, Mapping) or not streams:
        raise InvalidTypeError(f"streams must be a dict of field -> (times, values), not {streams!r:.80}.")
    given = {name: _Stream.of(name, pair) for name, pair in flatten(streams).items()}
    counts = _sample_counts(samples, given)
    if any(is_under(name, "time") for name in given):
        raise InvalidValueError("The result's 'time' holds the ticks. Give that stream another name.")
    if groups := [name for name in given if any(other.startswith(f"{name}/") for other in given)]:
        raise InvalidValueError(f"{groups[0]!r} is both a stream and a group of streams. Give one another name.")
    last_to_start = max(given, key=lambda name: given[name].times[0])
    first_to_end = min(given, key=lambda name: given[name].times[-1])
    start = int(given[last_to_start].times[0])
    rounding = max(stream.slack for stream in given.values())
    slack = min(safe_slack(rounding, stream.usual) for stream in given.values())
    end = int(given[first_to_end].times[-1])
    if end + slack < start:
        raise InvalidValueError(
            f"{first_to_end!r} ends {as_duration((start - end) / SECOND)} before {last_to_start!r} starts. "
            "Streams must overlap, and have the same clock and unit."
        )
    merged = np.sort(np.concatenate([stream.times for stream in given.values()]).clip(start, end))
    check_silence(int(np.diff(merged).max(initial=0)), rate)
    clock = Ticks(start, rate)
    ticks = clock.times(0, clock.count(end + slack))
    fields = {}
    ages = {}
    for name, stream in given.items():
        latest = np.searchsorted(stream.times, ticks + slack, side="right") - 1
        ages[name] = np.maximum(ticks - stream.times[latest], 0) / SECOND
        _check_age(name, stream, ages[name], (ticks - start) / SECOND, rate, max_age, slack)
        if name == "rewards" and name not in counts and (np.diff(latest) != 1).any():
            warn(
                "Each tick takes the latest of 'rewards', so some are skipped or repeated and the return changes. "
                "To count each once, align their running total under another name, and take np.diff of the result."
            )
        slips = Slips()
        slips.add(np.diff(latest))
        if slips.are_many:
            warn(f"{uneven_times(repr(name))} ({slips.count:,} times in {len(ticks):,} ticks). Try a lower rate.")
        if name in counts:
            latest = np.maximum(latest[:, None] + np.arange(1 - counts[name], 1), 0)
        fields[name] = stream.take(latest)
    result = Aligned(nest(fields), time=as_seconds(ticks))
    result.ages = ages
    return result


class _Stream(NamedTuple):
    times: Ints
    slack: int  # how far rounding may have moved a time
    usual: float  # its step in time
    values: Any

    @classmethod
    def of(cls, name: str, pair: Any) -> "_Stream":
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InvalidTypeError(f"The stream {name!r} must be a pair of times and values, not {pair!r:.80}.")
        times, slack = as_nanoseconds(repr(name), pair[0])
        values = pair[1]
        if not isinstance(getattr(values, "dtype", None), np.dtype) or hasattr(values, "iloc"):  # not a lazy array
            try:
                values = np.asarray(values)
            except ValueError as error:
                raise InvalidValueError(f"The values of {name!r} must have one shape: {error}") from error
        if not len(times) or tuple(values.shape[:1]) != times.shape:
            raise InvalidValueError(
                f"{name!r} needs one or more times and a value for each, but has {len(times):,} times and values of "
                f"shape {tuple(values.shape)}."
            )
        intervals = np.diff(times)
        if len(backward := np.flatnonzero(intervals < 0)):
            raise InvalidValueError(f"The times of {name!r} go backwards at index {backward[0] + 1:,}. Sort them.")
        usual = usual_step(intervals)
        if slack > usual > 0:
            warn(f"{too_coarse(repr(name), slack)}. {COARSE_ADVICE}")
        return cls(times, slack, usual, values)

    def take(self, rows: Ints) -> Array | EncodedRows:
        """Read only these rows, and each only once: HDF5 takes no others."""
        if isinstance(self.values, np.ndarray) or (isinstance(self.values, EncodedRows) and rows.ndim == 1):
            return self.values[rows]
        needed, places = np.unique(rows, return_inverse=True)
        return np.asarray(self.values[needed])[places.reshape(rows.shape)]


def _sample_counts(samples: Mapping[str, int] | None, names: Iterable[str]) -> dict[str, int]:
    if not isinstance(samples, Mapping | None):
        raise InvalidTypeError(f"samples must be a dict such as {{'observations/force': 16}}, not {samples!r:.80}.")
    counts = {name: integer(f"samples[{name!r}]", count) for name, count in flatten(samples or {}).items()}
    if unknown := counts.keys() - set(names):
        raise UnknownNameError(f"samples names {min(unknown)!r}, which is no stream. Choose from: {', '.join(names)}.")
    return counts


def _check_age(
    name: str, stream: _Stream, ages: Floats, elapsed: Floats, rate: float, max_age: float | None, slack: int
) -> None:
    worst = int(ages.argmax())
    text = f"The value of {name!r} is {as_duration(ages[worst])} old, {as_duration(elapsed[worst])} into the episode"
    if max_age is not None:
        if ages[worst] > max_age + slack / SECOND:
            raise InvalidValueError(f"{text}, and max_age is {max_age:g}. Align the parts on each side of the gap.")
    elif ages[worst] > GAP_FACTOR * max(usual := stream.usual / SECOND, 1 / rate):
        warn(f"{text}, though it usually changes every {as_duration(usual)}. max_age= says what age is acceptable.")


class Tick(NamedTuple):
    """`values` has each stream's latest value."""

    time: int
    values: dict[str, Any]


@dataclass
class StreamSummary:
    """What `Resampler` did with one stream."""

    late: int = 0  # messages that arrived after a tick that should have had them
    oldest: int = 0  # the greatest age of its value at a tick in `pieces`, in nanoseconds


class _Ages(NamedTuple):
    """The ages in a run of ticks that begins at `time`. No stream's latest message lies inside the run."""

    time: int
    oldest: Counter[str]


class Resampler:
    """Resamples messages as they are read, in memory that does not grow with their number.

    Only the messages that follow show whether a stream has ended. So `ticks` yields some ticks that do not count:
    keep them all, on disk, and then use the ranges in `pieces`. Values are never looked at, so they may be anything.

    >>> resampler = Resampler(["x", "u"], rate=1)
    >>> messages = [("x", 0, "a"), ("u", SECOND, 7), ("x", 0, "b"), ("x", 3 * SECOND, "c"), ("u", 2 * SECOND, 8)]
    >>> [tick.values for tick in resampler.ticks(messages)], resampler.pieces
    ([{'x': 'b', 'u': 7}, {'x': 'b', 'u': 8}], [range(0, 2)])

    Args:
        max_gap: a stream without a message for more seconds than this ends a piece, at its last message. The next
            piece starts when every stream has a new value.
        lateness: how many seconds a message may be behind the newest before it. That much is held in memory.

    Attributes:
        pieces: the numbers of the ticks that count, as a range for each piece.
        streams: a `StreamSummary` for each name. Like `pieces`, it is complete when `ticks` has ended.
    """

    def __init__(
        self, names: Iterable[str], rate: float, *, max_gap: float | None = None, lateness: float = 5.0
    ) -> None:
        self.pieces: list[range] = []
        self.streams = {name: StreamSummary() for name in names}
        self._rate = rate
        self._max_gap = math.inf if max_gap is None else max_gap * SECOND
        self._lateness = round(lateness * SECOND)
        self._held: dict[str, Any] = {}  # the latest values of the streams that are live
        self._times: dict[str, int] = {}  # of each stream's latest message
        self._clock: Ticks | None = None  # of the piece in progress
        self._first = 0  # the number of that piece's first tick
        self._yielded = 0
        self._unsure: list[_Ages] = []  # of the ticks after some stream's latest message

    def ticks(self, messages: Iterable[tuple[str, int, Any]]) -> Iterator[Tick]:
        """The ticks of `messages`, each of which is a stream's name, a time in nanoseconds and a value."""
        waiting: list[tuple[int, int, str, Any]] = []
        newest = -math.inf
        for number, (name, time, value) in enumerate(messages):
            heapq.heappush(waiting, (int(time), number, name, value))
            newest = max(newest, int(time) - self._lateness)
            while waiting and waiting[0][0] < newest:
                yield from self._take(*heapq.heappop(waiting))
        while waiting:
            yield from self._take(*heapq.heappop(waiting))
        yield from self._end_piece()

    def _take(self, time: int, _: int, name: str, value: Any) -> Iterator[Tick]:
        summary = self.streams[name]
        if time < self._times.get(name, time):
            summary.late += 1
            return
        if silent := [other for other in self._held if time - self._times[other] > self._max_gap]:
            yield from self._end_piece()
            for other in silent:
                del self._held[other]
        if self._clock is not None:
            check_silence(time - max(self._times.values()), self._rate)
            yield from self._ticks_until(self._clock, time - 1)
            summary.late += self._yielded > self._first and time <= self._clock.time(self._yielded - self._first - 1)
        self._times[name] = time
        self._held[name] = value
        if self._clock is None and len(self._held) == len(self.streams):
            self._clock = Ticks(max(self._times.values()), self._rate)
        elif self._clock is not None and self._unsure:
            self._count_ages(min(self._times.values()))

    def _ticks_until(self, clock: Ticks, end: int) -> Iterator[Tick]:
        while (time := clock.time(self._yielded - self._first)) <= end:
            self._yielded += 1
            self._note_ages(time)
            yield Tick(time, {name: self._held[name] for name in self.streams})

    def _end_piece(self) -> Iterator[Tick]:
        if self._clock is not None:
            end = min(self._times.values())
            yield from self._ticks_until(self._clock, end)
            self._count_ages(end)
            if count := self._clock.count(end):
                self.pieces.append(range(self._first, self._first + count))
        self._unsure.clear()
        self._clock = None
        self._first = self._yielded

    def _note_ages(self, time: int) -> None:
        """Add a tick to the runs, and join those that no stream's latest message parts: all of them count, or none."""
        ages = Counter({name: time - latest for name, latest in self._times.items()})
        runs: list[_Ages] = []
        for run in [*self._unsure, _Ages(time, ages)]:
            if runs and not any(runs[-1].time <= latest < run.time for latest in self._times.values()):
                runs[-1] = _Ages(runs[-1].time, runs[-1].oldest | run.oldest)
            else:
                runs.append(run)
        self._unsure = runs

    def _count_ages(self, end: int) -> None:
        """Every stream has reached `end`, so the ticks up to there count."""
        while self._unsure and self._unsure[0].time <= end:
            run = self._unsure.pop(0)
            for name, summary in self.streams.items():
                summary.oldest = max(summary.oldest, run.oldest[name])
