"""Applies `time=`, `max_gap=`, `missing="cut"` and `rate=` to episodes, in that order.

Values are read on demand. Only the times of one episode, and row numbers, are held in memory.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._nesting import flatten, is_under, nest
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import gaps, resampling, timestamps
from replaystore.formats.segmenting.columns import NO_ROWS, Columns, drop_options
from replaystore.formats.segmenting.resampling import Piece, Stream
from replaystore.formats.segmenting.timestamps import NO_TIME
from replaystore.formats.source import SourceRows
from replaystore.schema import EPISODE_KEYS
from replaystore.times import GAP_FACTOR, SECOND, as_duration, as_seconds, gap_limit, usual_step

FOLLOWS = "/follows"  # a key of each piece: whether it was cut from the same episode as the one before
_MAX_QUIET_SHARE = 0.1  # of an episode's rows, that may lie before the last stream starts or after the first ends
_MANY_PIECES = 10  # of one episode


class Timing:
    """`pieces` turns each episode of one `SourceRows` into those that are stored."""

    def __init__(
        self, rows: SourceRows, columns: Columns, stops: list[int], options: ReadOptions, log: ConversionLog
    ) -> None:
        self.columns = columns
        self.options = options
        self.log = log
        self.is_table = rows.alignment is None
        self.slack = 0
        self.integer_types = {}  # of the fields that became floats to hold NaN
        for path, array in columns.fields.items():
            dtypes = [rows.arrays[key].dtype for key in columns.keys[path]]
            if options.fills_blanks and array.dtype.kind == "f" and all(dtype.kind in "biu" for dtype in dtypes):
                self.integer_types[path] = np.result_type(*dtypes)
        if options.rate is not None:
            self.integer_types = {p: dtype for p, dtype in self.integer_types.items() if p not in resampling.SUMMED}
        if options.is_timed:
            key, array = next(iter(columns.labels["time"].items()))
            self.notation = timestamps.notation(key, array, columns.time_notation, log)
            self.blanks = columns.blanks.get("time", NO_ROWS)
            self.steps = gaps.measure(array, self.notation, stops, self.blanks)
            log.found(f"The field 'time' is {key!r:.80}, in seconds")
            if options.max_gap is None:
                gaps.warn(self.steps, self.notation, is_whole_source(rows), log)
            self._check_order(key)

    def _check_order(self, key: str) -> None:
        if not self.steps.backward or self._max_gap() < math.inf:
            return
        text = f"{key!r:.80} goes backwards within an episode"
        advice = "Sort the source by it, mark episodes with --column episode=KEY, or cut there with --max-gap SECONDS."
        if self.options.rate is not None:
            raise InvalidValueError(f"{text}, so it cannot be resampled. {advice}")
        self.log.warn(f"{text}, but rows were taken in the order of the source", advice, rows=self.steps.backward)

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

    def _times(self, rows: range, states: int) -> tuple[Ints, Array]:
        """The times of an episode's states: in nanoseconds, and in seconds for the store."""
        array, *later = self.columns.labels["time"].values()
        cells = np.asarray(
            array[rows.start : rows.start + states if array.shape[0] > self.columns.count else rows.stop]
        )
        if later and len(cells) < states:
            cells = np.concatenate([cells, later[0][rows.stop - 1 : rows.stop]])
        times, self.slack = self.notation.read(cells)
        blanks = self.blanks[slice(*np.searchsorted(self.blanks, [rows.start, rows.stop]))]
        times[blanks - rows.start] = NO_TIME
        if len(times) < states:
            times = np.append(times, NO_TIME)
            if times[-2] != NO_TIME:
                times[-1] = times[-2] + self.steps.usual
                text = "The last observation has no time, and came one usual step after the last row"
                self.log.assumed(text, quiet=self.steps.usual > 0, episodes=1)
        if self.options.missing != "cut" and len(blank := np.flatnonzero(times == NO_TIME)):
            raise InvalidValueError(
                f"{self.notation.key!r:.80} has no time in row {rows.start + blank[0]:,} of the data, counted from 0. "
                "Fill it in, or use --missing cut."
            )
        seconds = as_seconds(times)
        if self.notation.unit == "s":  # these keep digits beyond nanoseconds
            seconds[: len(cells)] = cells
        return times, seconds

    def _spans(self, whole: Piece) -> list[tuple[int, int]]:
        """The runs of states that have all values, and no gap between them."""
        is_valid = np.ones(whole.states, bool)
        is_joined = np.ones(whole.states, bool)  # to the next state
        times = whole.times
        if self.options.missing == "cut":
            for path, array in whole.fields.items():
                marks = is_joined if array.shape[0] < whole.states else is_valid
                for start, mask in resampling.missing_values(array):
                    marks[start : start + len(mask)] &= ~mask.any(axis=1)
                    self.log.found(f"Cut episodes where {path!r:.80} has no value", rows=int(mask.any(axis=1).sum()))
        if times is not None:
            is_valid &= times != NO_TIME
        if times is not None and (max_gap := self._max_gap()) < math.inf:
            steps = np.diff(times)
            jumps = ((steps > max_gap) | (steps < 0)) & is_valid[1:] & is_valid[:-1]
            is_joined[:-1] &= ~jumps
            if jumps.any():
                text = f"Cut episodes where time goes back, or jumps by over {self.options.max_gap:g} s"
                self.log.found(text, cuts=int(jumps.sum()))
            for stream in resampling.sparse_streams(whole) if self.options.rate else ():
                self._cut_silences(stream, whole, is_valid, is_joined)
        is_joined &= is_valid & np.append(is_valid[1:], False)
        if (is_valid & ~is_joined).sum() >= _MANY_PIECES and is_joined.mean() < 0.5:
            self.log.warn("The cuts part most rows from the next one", self._advice_on_cuts(whole), episodes=1)
        starts = np.flatnonzero(is_valid & ~np.append(False, is_joined[:-1]))
        stops = np.flatnonzero(is_valid & ~is_joined) + 1
        return [(a, b) for a, b in zip(starts.tolist(), stops.tolist(), strict=True) if b - a > whole.has_last]

    def _advice_on_cuts(self, whole: Piece) -> str:
        """What probably caused so many cuts, and how to avoid it."""
        times = whole.times
        if times is not None and self._max_gap() < math.inf:
            if self.steps.backward > self.steps.count / 2:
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

    def _cut_silences(self, stream: Stream, whole: Piece, is_valid: Array, is_joined: Array) -> None:
        """Mark the rows between two values that are too far apart. A terminated episode would hold its last one."""
        assert whole.times is not None
        rows = np.append(stream.rows, whole.states - 1) if whole.terminated else stream.rows
        for at in np.flatnonzero((np.diff(whole.times[rows]) > self._max_gap()) & (np.diff(rows) > 1)):
            is_joined[rows[at]] = False
            is_valid[rows[at] + 1 : rows[at + 1]] = False
            text = (
                f"Cut episodes where {listed(self._keys(stream), 3)} has no value for over {self.options.max_gap:g} s"
            )
            self.log.found(text, cuts=1)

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
        used = int(result.used[:count].sum())
        self._leave_out("Rows from which no tick took its latest value", count - used, quiet=True)
        self.log.found(f"Resampled to {rate:g} steps a second. Each has the latest values at or before it")
        if summed := [path for path in resampling.SUMMED if path in piece.fields]:
            self.log.found(f"A resampled step has the sum of the {' and '.join(summed)} up to its next observation")
        assert piece.times is not None and result.piece.times is not None
        for stream, age in result.ages:
            name = "a row" if stream is None else listed(self._keys(stream), 3)
            self.log.note_age(name, age / SECOND)
            is_checked = stream is not None and self.options.max_gap is None
            if stream and is_checked and age > gap_limit(np.diff(piece.times[stream.rows])) > 0:
                text = f"{name} has gaps, in which its last value was repeated"
                self.log.warn(text, "--max-gap SECONDS cuts episodes there. --max-gap inf accepts them.", episodes=1)
        result.piece.fields["time"] = as_seconds(result.piece.times)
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


def _usual_rows(stream: Stream) -> float:
    """How many rows usually lie from one of a stream's values to the next."""
    return float(np.median(np.diff(stream.rows))) if len(stream.rows) > 1 else 0.0
