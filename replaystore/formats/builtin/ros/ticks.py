"""Makes rows from a bag's tracks: one for each tick of `--rate`, or without it one for each message."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.alignment import Resampler, Slips, uneven_times
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.ros.images import PictureFile
from replaystore.formats.builtin.ros.tracks import MAX_SERIES, NUMBER, Series, Track
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike, LazyArray
from replaystore.formats.containers.scratch import ScratchRows
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.storage.format.records import SIZE, START
from replaystore.storage.media.rows import EncodedRows
from replaystore.times import GAP_FACTOR, SECOND, as_duration, as_seconds, usual_step

_USUAL_ROWS = 1000  # the first messages of a series, from which its usual step is taken
_MIN_OVERLAP = 0.8  # of the time that the topics span. Less is a warning
_CONSTANT_TOPICS = ("_static", "camera_info")  # endings of those that are meant to be sent once


@dataclass
class Stream:
    """The `names` of a track that always arrive together, and the `series` that have them."""

    track: Track
    names: list[str]
    series: list[Series]

    @property
    def label(self) -> str:
        part = f" ({listed(self.names, 2)})" if len(self.track.series) > 1 else ""
        return f"{self.track.key!r:.80}{part}"

    def messages(self) -> Iterator[tuple[int, int]]:
        """Each one's time and place. A place says the series and the row."""
        return heapq.merge(*map(self._messages, range(len(self.series))))

    def _messages(self, which: int) -> Iterator[tuple[int, int]]:
        series = self.series[which]
        times = itertools.chain.from_iterable(block[:, series.clock].tolist() for block in series.time_blocks())
        return zip(times, itertools.count(which, MAX_SERIES))

    def rows(self, places: Ints) -> Iterator[tuple[Series, Array, Ints]]:
        """Each series that `places` name, a mask of those places, and their rows."""
        for which in np.unique(places % MAX_SERIES).tolist():
            here = places % MAX_SERIES == which
            yield self.series[which], here, places[here] // MAX_SERIES

    def span(self) -> tuple[int, int]:
        edges = [one.times.take(np.array([0, one.times.count - 1]))[:, one.clock] for one in self.series]
        return int(np.min(edges)), int(np.max(edges))

    def usual_step(self) -> float:
        return usual_step(np.diff([time for time, _ in itertools.islice(self.messages(), _USUAL_ROWS)]))


class Ticks:
    """A table on disk with a row for each tick: its time, and the place of each stream's value.

    `pieces` are the runs of rows that become episodes.
    """

    def __init__(self, tracks: Sequence[Track], bag: str, options: ReadOptions, log: ConversionLog) -> None:
        self.streams = [stream for track in tracks for stream in _streams(track)]
        self._bag = bag
        self._options = options
        self._log = log
        self._table = ScratchRows((1 + len(self.streams),), np.int64)
        self.pieces = self._resample(options.rate) if options.rate else self._take_every_message()

    def time(self, piece: range) -> ArrayLike:
        column = self._column(0, piece)
        return LazyArray(column.shape, np.float64, lambda start, stop: as_seconds(column[start:stop]))

    def values(self, track: Track, names: Sequence[str], piece: range) -> ArrayLike:
        """A track's rows, with its named values in the order of `names`."""
        streams = [(one, self._column(n, piece)) for n, one in enumerate(self.streams, 1) if one.track is track]
        stored = track.series[0].values
        row_shape = (len(names),) if names else stored.row_shape

        def read(start: int, stop: int) -> Array:
            out = np.empty((stop - start, *row_shape), stored.dtype)
            for stream, places in streams:
                for series, here, rows in stream.rows(places[start:stop]):
                    values = series.values.take(rows)
                    if names:
                        taken = values[:, [series.names.index(name) for name in stream.names]]
                        out[np.ix_(here, np.array([names.index(name) for name in stream.names]))] = taken
                    else:
                        out[here] = values
            return out

        def read_text(start: int, stop: int) -> list[str]:
            ranges = [(at, at + size) for at, size in read(start, stop)[:, [START, SIZE]].tolist()]
            texts = {where: track.files.read(*where).tobytes().decode() for where in set(ranges)}
            return [texts[where] for where in ranges]

        first = track.first.data if track.first else None
        if isinstance(first, PictureFile):
            index = read(0, len(piece))
            return EncodedRows(first.encoding, first.shape, first.dtype, track.files, index, np.arange(len(piece)))
        if isinstance(first, str):
            return LazyArray((len(piece),), object, read_text)
        return LazyArray((len(piece), *row_shape), stored.dtype, read)

    def count_used(self, topic: str, messages: int) -> int:
        """How many of a topic's messages gave a value to some row."""
        used = np.zeros(messages, bool)
        for column, stream in enumerate(self.streams, 1):
            for piece in self.pieces if stream.track.topic == topic else ():
                for block in self._table.blocks(piece.start, piece.stop):
                    for series, _, rows in stream.rows(block[:, column]):
                        used[series.times.take(rows)[:, NUMBER]] = True
        return int(np.count_nonzero(used))

    def _column(self, column: int, piece: range) -> ArrayLike:
        def read(start: int, stop: int) -> Ints:
            return np.concatenate([block[:, column].copy() for block in self._table.blocks(start, stop)])

        return lazy.lazy_slice(LazyArray((self._table.count,), np.int64, read), piece.start, piece.stop)

    def _resample(self, rate: float) -> list[range]:
        resampler = Resampler(map(str, range(len(self.streams))), rate, max_gap=self._options.max_gap)
        timed = [stream for stream in self.streams if not stream.track.is_latched] or self.streams
        for tick in resampler.ticks(self._merged([stream not in timed for stream in self.streams])):
            self._table.append((tick.time, *tick.values.values()))
        self._check_overlap(timed)
        for column, (stream, summary) in enumerate(zip(self.streams, resampler.streams.values(), strict=True), 1):
            if stream in timed:
                self._log.note_age(f"{stream.track.topic!r:.80}", summary.oldest / SECOND)
                self._check_gap(stream, summary.oldest, SECOND / rate)
                self._check_slips(stream, column, resampler.pieces)
            elif stream.track.first and not isinstance(stream.track.first.data, str):
                text = f"{stream.label} has only one message in a bag, and all the bag's rows have that value"
                is_constant = stream.track.topic.endswith(_CONSTANT_TOPICS)
                self._log.assumed(text, "Check that its publisher did not stop.", quiet=is_constant, bags=1)
            if stream in timed and summary.late:
                text = f"The time of {stream.label} goes backwards in {self._bag!r:.80}, and rows lack those values"
                self._log.warn(text, "If the clock was reset, split the bag there.", messages=summary.late)
        return resampler.pieces

    def _merged(self, is_latched: list[bool]) -> Iterator[tuple[str, int, int]]:
        """All messages by time. A latched value is repeated with the others' messages, so its stream does not end."""
        numbered = [zip(stream.messages(), itertools.repeat(n)) for n, stream in enumerate(self.streams)]
        latched: dict[int, tuple[int, int]] = {}
        for (time, place), n in heapq.merge(*numbered):
            yield str(n), time, place
            if is_latched[n]:
                latched[n] = (time, place)
            else:
                yield from ((str(other), max(time, since), held) for other, (since, held) in latched.items())

    def _take_every_message(self) -> list[range]:
        max_gap = (self._options.max_gap or math.inf) * SECOND
        starts = [0]
        longest = 0
        backwards = 0
        previous = None
        for messages in itertools.zip_longest(*(stream.messages() for stream in self.streams)):
            if None in messages or len({time for time, _ in messages}) > 1:
                raise self._no_rate_error()
            time = messages[0][0]
            step = 0 if previous is None else time - previous
            if abs(step) > max_gap:
                starts.append(self._table.count)
            else:
                longest = max(longest, step)
                backwards += step < 0
            self._table.append((time, *(place for _, place in messages)))
            previous = time
        self._log.found("Without --rate, each message is a row")
        self._check_gap(self.streams[0], longest, 0)
        if backwards:
            text = f"The time of {self.streams[0].label} goes backwards, but rows were taken in the order of the bag"
            self._log.warn(text, "--rate puts them in order.", messages=backwards)
        return [range(start, stop) for start, stop in itertools.pairwise([*starts, self._table.count])]

    def _no_rate_error(self) -> InvalidValueError:
        steps = [stream.usual_step() for stream in self.streams if not stream.track.is_latched]
        rate = f"{SECOND / (max(steps, default=0) or SECOND):.3g}"
        return InvalidValueError(
            f"The values in {self._bag!r:.80} arrive at different times, so they need a common clock. For that of the "
            f"slowest, add --rate {float(rate):g}"
        )

    def _check_gap(self, stream: Stream, gap: int, period: float) -> None:
        usual = stream.usual_step()
        if self._options.max_gap is None and not stream.track.is_latched and gap > GAP_FACTOR * max(usual, period):
            self._log.warn(
                f"{stream.label} has no message for {as_duration(gap / SECOND)} in {self._bag!r:.80}, though it "
                f"usually has one every {as_duration(usual / SECOND)}",
                "--max-gap SECONDS cuts the episode at longer gaps, and accepts shorter ones.",
            )

    def _check_slips(self, stream: Stream, column: int, pieces: list[range]) -> None:
        slips = Slips()
        for piece in pieces:
            before = np.empty(0, np.int64)
            for _, places in lazy.blocks(self._column(column, piece)):
                rows, other_series = np.divmod(np.diff(places, prepend=before), MAX_SERIES)
                slips.add(np.where(other_series, 1, rows))
                before = places[-1:]
        if slips.are_many:
            self._log.warn(uneven_times(stream.label), "Try a lower --rate.", times=slips.count)

    def _check_overlap(self, timed: list[Stream]) -> None:
        starts = [stream.span()[0] for stream in self.streams]
        spans = [stream.span() for stream in timed]
        ends = [end for _, end in spans]
        whole = max(ends) - min(start for start, _ in spans)
        shared = max(min(ends) - max(starts), 0)
        if shared < _MIN_OVERLAP * whole:
            self._log.left_out(
                f"All but {as_duration(shared / SECOND)} of the {as_duration(whole / SECOND)} in {self._bag!r:.80}, "
                f"since rows start with {self.streams[starts.index(max(starts))].label} and end with "
                f"{timed[ends.index(min(ends))].label}"
            )


def _streams(track: Track) -> list[Stream]:
    groups: dict[tuple[Series, ...], list[str]] = {}
    for name in track.names:
        groups.setdefault(tuple(series for series in track.series if name in series.names), []).append(name)
    return [Stream(track, names, list(some)) for some, names in groups.items()] or [Stream(track, [], track.series)]
