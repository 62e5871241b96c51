"""Applies `time=`, `max_gap=`, `missing="cut"` and `rate=` to episodes, in that order.

Values are read on demand. Memory holds the times of one episode, and the row numbers of its cuts and sparse values.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaystore._arrays import Floats, Ints
from replaystore._nesting import flatten, is_under, nest
from replaystore.alignment import uneven_times
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike, LazyArray
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import derived_times, gaps, resampling, timestamps
from replaystore.formats.segmenting.columns import NO_ROWS, Columns, drop_options
from replaystore.formats.segmenting.resampling import Piece, Stream
from replaystore.formats.segmenting.timestamps import NO_TIME
from replaystore.formats.source import SourceRows
from replaystore.schema import EPISODE_KEYS
from replaystore.times import (
    COARSE_ADVICE,
    GAP_FACTOR,
    SECOND,
    as_duration,
    as_seconds,
    gap_limit,
    safe_slack,
    too_coarse,
    usual_step,
)

FOLLOWS = "/follows"  # a key of each piece: whether it was cut from the same episode as the one before
_MAX_QUIET_SHARE = 0.1  # of an episode's rows, that may lie before the last stream starts or after the first ends
_MANY_PIECES = 10  # of one episode
_MIN_REPEATS = 5  # rows with the time of the row before. Fewer give no warning
_MIN_REPEATED_SHARE = 0.25  # of the rows. Nor does a smaller share


class Timing:
    """`pieces` turns each episode of one `SourceRows` into those that are stored."""

    def __init__(
        self,
        rows: SourceRows,
        columns: Columns,
        stops: list[int],
        closing: Ints,
        options: ReadOptions,
        log: ConversionLog,
    ) -> None:
        self.closing = set(np.intersect1d(closing, np.subtract(stops, 1)).tolist())  # last rows without an action
        self.columns = columns
        self.options = options
        self.log = log
        self.is_table = rows.alignment is None
        self.slack = 0  # of the latest episode
        self.integer_types = {}  # of the fields that became floats to hold NaN
        for path, array in columns.fields.items():
            dtypes = [rows.arrays[key].dtype for key in columns.keys[path]]
            if options.fills_blanks and array.dtype.kind == "f" and all(dtype.kind in "biu" for dtype in dtypes):
                self.integer_types[path] = np.result_type(*dtypes)
        if options.rate is not None:
            self.integer_types = {p: dtype for p, dtype in self.integer_types.items() if p not in resampling.SUMMED}
        if columns.stated_rate:
            name = f"row / {columns.stated_rate:g}"
            columns.labels["time"] = {name: derived_times.counted_times(stops, columns.stated_rate)}
            columns.time_notation = "s"
            log.found(f"No key holds times, so they follow from the source's {columns.stated_rate:g} steps a second")
        if options.is_timed:
            key, array = next(iter(columns.labels["time"].items()))
            self.notation = timestamps.notation(key, array, columns.time_notation, log)
            self.blanks = columns.blanks.get("time", NO_ROWS)
            self.steps = gaps.measure(array, self.notation, stops, self.blanks)
            log.found(f"The field 'time' is {key!r:.80}, in seconds")
            if options.max_gap is None and self.steps.gaps:
                slowest = gaps.slowest_step(array, self.notation, columns, stops, self.steps.limit)
                gaps.warn(self.steps, slowest, self.notation, is_whole_source(rows), log)
            if self.steps.slack > self.steps.usual > 0:
                log.warn(too_coarse(f"{key!r:.80}", self.steps.slack), COARSE_ADVICE)
            self._check_order(key)
            self._check_repeats(key)

    def _check_order(self, key: str) -> None:
        if not self.steps.backward or self._max_gap() < math.inf:
            return
        text = f"{key!r:.80} goes backwards within an episode"
        advice = "Sort the source by it, mark episodes with --column episode=KEY, or cut there with --max-gap SECONDS."
        if self.notation.may_be_time_of_day:
            advice = f"If it passes midnight, add the column of dates, as in --time DATE,TIME. If not: {advice}"
        if self.options.rate is not None:
            raise InvalidValueError(f"{text}, so it cannot be resampled. {advice}")
        self.log.warn(f"{text}, but rows were taken in the order of the source", advice, rows=self.steps.backward)

    def _check_repeats(self, key: str) -> None:
        if self.steps.repeated < max(_MIN_REPEATS, _MIN_REPEATED_SHARE * self.steps.total):
            return
        rows = Piece(self.columns.fields, self.columns.count, False, False, None)
        if _has_full_column(rows, resampling.sparse_streams(rows)):
            effect = "only the last of them is used" if self.options.rate else "their `dt` is 0"
            advice = "The times may be rounded: a spreadsheet saves only the digits that its cells show."
            self.log.warn(f"Many rows have the same {key!r:.80}, so {effect}", advice, rows=self.steps.repeated)

    def _max_gap(self) -> float:
        return (self.options.max_gap or math.inf) * SECOND + 2 * self.slack

    def pieces(self, episode: dict[str, Any], rows: range) -> Iterator[dict[str, Any]]:
        """`rows` are the episode's in the source."""
        fields = flatten({key: value for key, value in episode.items() if key not in EPISODE_KEYS})
        states = next(array.shape[0] for path, array in fields.items() if is_under(path, "observations"))
        has_steps = any(path.partition("/")[0] in ("actions", "rewards") for path in fields)
        steps = min(array.shape[0] for array in fields.values()) if has_steps else states - 1
        whole = Piece(fields, steps, states > steps, episode["terminated"], None)
        if self.options.is_timed:
            whole.times, fields["time"] = self._times(rows, states)
        has_extra_row = len(rows) > steps
        remaining = len(rows)  # neither stored nor left out so far
        self.log.ledger.observation_rows -= has_extra_row
        follows = False
        for start, stop in self._spans(whole):
            piece: Piece | None = whole.cut(start, stop)
            count = stop - start - whole.has_last + has_extra_row
            remaining -= count
            if piece is not None and self.options.rate is not None:
                piece, count = self._resample(piece, count, self.options.rate)
            if piece is None:
                continue
            self.log.ledger.observation_rows += has_extra_row
            self.log.ledger.rows_resampled += count - piece.steps - has_extra_row
            for path in self.integer_types.keys() & piece.fields.keys():
                array = piece.fields[path]
                piece.fields[path] = lazy.reshape_rows(array, array.shape[1:], self.integer_types[path])
            yield {
                **nest(piece.fields),
                "terminated": piece.terminated,
                "resumed": episode["resumed"] or start > 0,
                "split": episode["split"],
                "metadata": episode["metadata"],
                FOLLOWS: follows,
            }
            follows = True
        self._leave_out("Rows with a missing value, or that a cut left without a step", remaining, quiet=True)

    def _times(self, rows: range, states: int) -> tuple[Ints, ArrayLike]:
        """The times of an episode's states: in nanoseconds, and in seconds for the store."""
        array, *later = self.columns.labels["time"].values()
        cells = lazy.slice_rows(
            array, rows.start, rows.start + states if array.shape[0] > self.columns.count else rows.stop
        )
        if later and cells.shape[0] < states:
            cells = lazy.concatenate(cells, lazy.slice_rows(later[0], rows.stop - 1, rows.stop))
        times = np.full(max(states, cells.shape[0]), NO_TIME)
        self.slack = 0
        for start, block in lazy.blocks(cells):
            times[start : start + len(block)], slack = self.notation.read(block)
            self.slack = max(self.slack, safe_slack(slack, self.steps.usual))
        blanks = self.blanks[slice(*np.searchsorted(self.blanks, [rows.start, rows.stop]))]
        times[blanks - rows.start] = NO_TIME
        is_last_untimed = cells.shape[0] < states or (times[-1] == NO_TIME and rows[-1] in self.closing)
        if is_last_untimed and times[-2] != NO_TIME:
            times[-1] = times[-2] + self.steps.usual
            text = "The last observation has no time, and came one usual step after the last row"
            self.log.assumed(text, quiet=self.steps.usual > 0, episodes=1)
        if self.options.missing != "cut" and times.min() == NO_TIME:
            raise InvalidValueError(
                f"{self.notation.key!r:.80} has no time in row {rows.start + times.argmin():,} of the data, counted "
                "from 0. Fill it in, or use --missing cut."
            )

        def read(start: int, stop: int) -> Floats:
            seconds = as_seconds(times[start:stop])
            if self.notation.unit == "s":  # these keep digits beyond nanoseconds
                given = cells[start : min(stop, len(times) - int(is_last_untimed))]
                seconds[: len(given)] = given
            return seconds

        return times, lazy.slice_rows(LazyArray(times.shape, np.float64, read), 0, len(times))

    def _spans(self, whole: Piece) -> Iterator[tuple[int, int]]:
        """The runs of states that have all values, and no gap between them."""
        invalid, after_steps = self._missing_rows(whole) if self.options.missing == "cut" else (NO_ROWS, NO_ROWS)
        cuts = [(invalid, invalid + 1), (after_steps, after_steps)]  # where a run stops, and where the next may start
        if whole.times is not None and (limit := self._max_gap()) < math.inf:
            jumps = lazy.compare_with_previous(whole.times, lambda now, then: (now - then > limit) | (now < then))
            jumps = jumps[~np.isin(jumps, invalid) & ~np.isin(jumps - 1, invalid)]
            cuts.append((jumps, jumps))
            if len(jumps):
                text = f"Cut episodes where time goes back, or jumps by over {self.options.max_gap:g} s"
                self.log.found(text, cuts=len(jumps))
            if self.options.rate:
                cuts += [self._silences(stream, whole) for stream in resampling.sparse_streams(whole)]
        stops, starts = np.concatenate(cuts, axis=1)
        order = np.argsort(stops)
        stops = np.append(stops[order], whole.states)
        starts = np.append(0, np.maximum.accumulate(starts[order]))
        sizes = stops - starts
        if (sizes > 0).sum() >= _MANY_PIECES and (sizes[sizes > 0] - 1).sum() < whole.states / 2:
            self.log.warn("The cuts part most rows from the next one", self._advice_on_cuts(whole), episodes=1)
        has_step = sizes > whole.has_last
        return zip(map(int, starts[has_step]), map(int, stops[has_step]), strict=True)

    def _advice_on_cuts(self, whole: Piece) -> str:
        """What probably caused so many cuts, and how to avoid it."""
        times = whole.times
        if times is not None and self._max_gap() < math.inf:
            if self.steps.backward > self.steps.total / 2:
                return "The newest row comes first. Sort the source by time."
            clocks = {"A row comes": times}
            for stream in resampling.sparse_streams(whole) if self.options.rate else ():
                clocks[f"{listed(self._keys(stream), 3)} has a value"] = times[stream.rows]
            periods = {name: usual_step(np.diff(some[some != NO_TIME])) for name, some in clocks.items()}
            slowest = max(periods, key=periods.__getitem__)
            if periods[slowest] > self._max_gap():
                seconds = float(f"{periods[slowest] / SECOND:.2g}")
                return f"{slowest} about every {as_duration(seconds)}, so use --max-gap {GAP_FACTOR * seconds:g}."
        if self.options.missing == "cut":
            return "If a column is blank since it has a slower rate, use --rate HZ without --missing cut."
        return "A larger --max-gap cuts less often."

    def _missing_rows(self, whole: Piece) -> tuple[Ints, Ints]:
        """The states that lack a value or a time, and those that follow a step which lacks a value."""
        invalid = [NO_ROWS]
        after_steps = [NO_ROWS]
        for path, array in whole.fields.items():
            for start, mask in resampling.missing_values(array):
                rows = start + np.flatnonzero(mask.any(axis=1))
                self.log.found(f"Cut episodes where {path!r:.80} has no value", rows=len(rows))
                if array.shape[0] < whole.states:
                    after_steps.append(rows + 1)
                else:
                    invalid.append(rows)
        if whole.times is not None:
            invalid += [start + np.flatnonzero(block == NO_TIME) for start, block in lazy.blocks(whole.times)]
        return np.concatenate(invalid), np.concatenate(after_steps)

    def _silences(self, stream: Stream, whole: Piece) -> tuple[Ints, Ints]:
        """The starts and stops of the rows between values too far apart. A terminated episode would hold its last."""
        assert whole.times is not None
        rows = np.append(stream.rows, whole.states - 1) if whole.terminated else stream.rows
        at = np.flatnonzero((np.diff(whole.times[rows]) > self._max_gap()) & (np.diff(rows) > 1))
        if len(at):
            keys = listed(self._keys(stream), 3)
            self.log.found(f"Cut episodes where {keys} has no value for over {self.options.max_gap:g} s", cuts=len(at))
        return rows[at] + 1, rows[at + 1]

    def _resample(self, piece: Piece, count: int, rate: float) -> tuple[Piece | None, int]:
        """The resampled piece, and from how many of its `count` rows in the source that takes values."""
        del piece.fields["time"]
        streams = resampling.sparse_streams(piece)
        result = resampling.resample(piece, streams, rate, self.slack, self.is_table)
        outside = count if result is None else min(count, piece.states - len(result.span))
        if streams and outside > max(_MAX_QUIET_SHARE * count, *(_usual_rows(stream) * 2 for stream in streams)):
            keys = self._keys(min(streams, key=lambda stream: np.ptp(stream.rows) if len(stream.rows) else -1))
            text = f"Resampling starts when every column has a value, and ends with the first to end: {listed(keys, 3)}"
            self.log.warn(text, f"{drop_options(keys)} leaves that out instead of the rows.", episodes=1)
        if result is None:
            self._leave_out(f"Episodes or pieces without a step at {rate:g} a second", count, quiet=False)
            return None, 0
        used = int(np.count_nonzero(result.used[:count]))
        self._leave_out("Rows from which no tick took its latest value", count - used, quiet=True)
        self.log.found(f"Resampled to {rate:g} Hz. Each step has the latest values at or before it")
        if summed := [path for path in resampling.SUMMED if path in piece.fields]:
            self.log.found(f"A resampled step has the sum of the {' and '.join(summed)} up to its next observation")
        assert piece.times is not None
        for stream, age, slips in result.taken:
            name = "a row" if stream is None else listed(self._keys(stream), 3)
            self.log.note_age(name, age / SECOND)
            if slips.are_many and (stream is not None or _has_full_column(piece, streams)):
                advice = "Try a lower --rate. Without --rate, each row is a step, and transitions have their `dt`."
                self.log.warn(uneven_times("the rows" if stream is None else name), advice, times=slips.count)
            is_checked = stream is not None and self.options.max_gap is None
            if stream and is_checked and age > gap_limit(np.diff(piece.times[stream.rows])) > 0:
                text = f"{name} has gaps, in which its last value was repeated"
                self.log.warn(text, "--max-gap SECONDS cuts episodes there. --max-gap inf accepts them.", episodes=1)
        return result.piece, used

    def _keys(self, stream: Stream) -> list[str]:
        """The source's keys that hold a stream."""
        keys = self.columns.keys.get(stream.path, [stream.path])
        array = self.columns.fields.get(stream.path)
        is_stacked = array is not None and array.shape[1:] == (len(keys),)
        return [keys[feature] for feature in stream.features] if is_stacked else keys

    def _leave_out(self, text: str, count: int, *, quiet: bool) -> None:
        if count:
            self.log.left_out(text, quiet=quiet, rows=count)
            self.log.ledger.rows_without_step += count


def is_whole_source(rows: SourceRows) -> bool:
    """Whether these are all the source's rows, and not those of one of its files or episodes."""
    return not rows.metadata and (rows.ends is None or len(rows.ends) > 1)


def _has_full_column(piece: Piece, streams: list[Stream]) -> bool:
    """Whether some number that ticks take has a value in every row. If not, the rows only interleave `streams`."""
    held = [array for path, array in piece.fields.items() if path not in resampling.SUMMED and lazy.is_numeric(array)]
    return sum(math.prod(array.shape[1:]) for array in held) > sum(len(stream.features) for stream in streams)


def _usual_rows(stream: Stream) -> float:
    """How many rows usually lie from one of a stream's values to the next."""
    return float(np.median(np.diff(stream.rows))) if len(stream.rows) > 1 else 0.0
