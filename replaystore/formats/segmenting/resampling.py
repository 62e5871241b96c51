"""Resamples the rows of an episode by the rule of `rs.align`. A blank or NaN cell is a row without a new value."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from replaystore._arrays import Array, Floats, Ints
from replaystore.alignment import Slips, Ticks, check_silence
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike, DerivedArray, LazyArray
from replaystore.schema import TEXT, is_image
from replaystore.storage.format.records import SIZE
from replaystore.storage.media.rows import EncodedRows
from replaystore.times import as_seconds

SUMMED = ("rewards", "costs")  # holding these would change an episode's total


@dataclass
class Piece:
    """An episode, or some of it. A state field has `steps` rows, and one more if `has_last`."""

    fields: dict[str, ArrayLike]
    steps: int
    has_last: bool
    terminated: bool
    times: Ints | None  # of the states

    @property
    def states(self) -> int:
        return self.steps + self.has_last

    def cut(self, start: int, stop: int) -> "Piece":
        """The states from `start` up to `stop`, and their steps."""
        fields = {
            path: lazy.slice_rows(array, start, stop - self.states + array.shape[0])
            for path, array in self.fields.items()
        }
        times = None if self.times is None else self.times[start:stop]
        ends = self.terminated and stop == self.states
        return Piece(fields, stop - start - self.has_last, self.has_last, ends, times)


class Stream(NamedTuple):
    """Features of a field that have values in the same rows, and not in all."""

    path: str
    features: list[int]
    rows: Ints


def missing_values(array: ArrayLike) -> Iterator[tuple[int, Array]]:
    """The first row and a mask of [rows, features], for each block that has NaN. In a picture, NaN is a value."""
    if array.dtype.kind == "f" and not is_image(array.shape[1:], array.dtype):
        for start, block in lazy.blocks(array):
            if (mask := np.isnan(block)).any():
                yield start, mask.reshape(len(block), -1)


def sparse_streams(piece: Piece) -> list[Stream]:
    streams: list[Stream] = []
    for path, array in piece.fields.items():
        blocks = [] if path in SUMMED else list(missing_values(array))
        groups: dict[bytes, Stream] = {}
        for feature in range(math.prod(array.shape[1:]) if blocks else 0):
            is_blank = np.zeros(array.shape[0], bool)
            for start, mask in blocks:
                is_blank[start : start + len(mask)] = mask[:, feature]
            if is_blank.any():
                stream = groups.setdefault(is_blank.tobytes(), Stream(path, [], np.flatnonzero(~is_blank)))
                stream.features.append(feature)
        streams += groups.values()
    return streams


class Taken(NamedTuple):
    """How the ticks took a stream's values or, without a `stream`, those of all other fields."""

    stream: Stream | None
    age: int  # of the oldest value at a tick, in nanoseconds
    slips: Slips


class Resampled(NamedTuple):
    piece: Piece
    span: range  # the source's rows from the first tick to the end
    used: Array  # for each of the source's states, whether a tick took a value from its row
    taken: list[Taken]


def resample(piece: Piece, streams: list[Stream], rate: float, slack: int, holds_text: bool) -> Resampled | None:
    """None if the streams do not overlap for a step. With `holds_text`, an empty text is a blank cell."""
    times = piece.times
    assert times is not None
    if not all(len(stream.rows) for stream in streams):
        return None
    first = max((int(stream.rows[0]) for stream in streams), default=0)
    ends = [int(stream.rows[-1]) + piece.states - piece.fields[stream.path].shape[0] for stream in streams]
    last = piece.states - 1 if piece.terminated else min(ends, default=piece.states - 1)
    if times[last] < times[first]:
        return None
    for start in range(0, len(times), size := lazy.block_rows(times)):
        check_silence(int(np.diff(times[start : start + size + 1]).max(initial=0)), rate)
    clock = Ticks(int(times[first]), rate)
    count = clock.count(int(times[last]) + slack)
    if piece.terminated and piece.has_last and clock.time(count - 1) + slack < times[last]:
        count += 1  # so that the terminal state is kept
    steps = count - piece.has_last
    if steps < 1:
        return None

    ticks = LazyArray((count,), np.int64, clock.times)
    latest = _mapped(ticks, np.int64, lambda some: np.searchsorted(times, some + slack, side="right") - 1)
    span = range(int(np.searchsorted(times, times[first])), max(last, int(latest[-1:][0])) + 1)
    used = np.zeros(piece.states, bool)

    def use(stream: Stream | None, rows: ArrayLike) -> Taken:
        """Mark the rows that the ticks take."""
        oldest = 0
        slips = Slips()
        before = np.empty(0, np.int64)
        for start, block in lazy.blocks(rows):
            used[block] = True
            oldest = max(oldest, int((ticks[start : start + len(block)] - times[block]).max()))
            numbers = block if stream is None else np.searchsorted(stream.rows, block)
            slips.add(np.diff(numbers, prepend=before))
            before = numbers[-1:]
        return Taken(stream, oldest, slips)

    taken = [use(None, latest)]
    fields: dict[str, ArrayLike] = {}
    for path, array in piece.fields.items():
        if path in SUMMED and lazy.is_numeric(array):
            lacks_last = array.shape[0] < piece.states
            fields[path] = _sums(array, latest if lacks_last else lazy.join([latest, np.array([span.stop])]))
            continue
        rows = lazy.lazy_slice(latest, 0, steps + array.shape[0] - piece.steps)
        rows = _mapped(rows, np.int64, partial(np.minimum, array.shape[0] - 1))
        if holds_text and isinstance(array, EncodedRows) and array.dtype == TEXT:
            rows = _held(rows, np.append(0, np.flatnonzero(array.index[:, SIZE] > 0)))
        held = [(stream, _held(rows, stream.rows)) for stream in streams if stream.path == path]
        taken += [use(stream, own) for stream, own in held]
        fields[path] = _take(array, rows, held)
    fields["time"] = _mapped(ticks, np.float64, as_seconds)
    return Resampled(Piece(fields, steps, piece.has_last, piece.terminated, None), span, used, taken)


def _mapped(array: ArrayLike, dtype: DTypeLike, compute: Callable[[Ints], Array]) -> ArrayLike:
    """`compute(array)`: at once if it is short, and otherwise on demand."""
    mapped = LazyArray(array.shape, dtype, lambda start, stop: compute(array[start:stop]))
    return lazy.slice_rows(mapped, 0, len(mapped))


def _held(rows: ArrayLike, filled: Ints) -> ArrayLike:
    """For each of `rows`, the last of the `filled` ones at or before it."""
    return _mapped(rows, np.int64, lambda some: filled[np.searchsorted(filled, some, side="right") - 1])


def _sums(array: ArrayLike, edges: ArrayLike) -> ArrayLike:
    """The sums of the rows between each two neighbouring `edges`. A blank counts as 0."""

    def read(start: int, stop: int) -> Floats:
        some = edges[start : stop + 1]
        sums = np.zeros((stop - start, *array.shape[1:]))
        for offset, block in lazy.blocks(lazy.lazy_slice(array, int(some[0]), int(some[-1]))):
            places = np.searchsorted(some, some[0] + offset + np.arange(len(block)), side="right") - 1
            np.add.at(sums, places, np.where(np.isnan(block), 0, block))
        return sums

    steps = edges.shape[0] - 1
    return lazy.slice_rows(LazyArray((steps, *array.shape[1:]), np.float64, read), 0, steps)


def _take(array: ArrayLike, rows: ArrayLike, streams: list[tuple[Stream, ArrayLike]]) -> ArrayLike:
    """`array[rows]`, in which the features of each of `streams` come from the rows beside it."""
    if not streams and isinstance(array, EncodedRows):
        return array[rows[:]]
    if not streams and isinstance(array, DerivedArray):
        return lazy.in_order(array, rows[:])

    def read(start: int, stop: int) -> Array:
        values = lazy.gather(array, rows[start:stop]).reshape(stop - start, -1)
        for stream, own in streams:
            held = lazy.gather(array, own[start:stop]).reshape(stop - start, -1)
            values[:, stream.features] = held[:, stream.features]
        return values

    return LazyArray((rows.shape[0], *array.shape[1:]), array.dtype, read)
