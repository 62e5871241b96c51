"""Resamples the rows of an episode by the rule of `rs.align`. A blank or NaN cell is a row without a new value."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Array, Floats, Ints
from replaystore.alignment import Ticks, check_silence
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike, LazyArray
from replaystore.schema import TEXT, is_image
from replaystore.storage.format.records import SIZE
from replaystore.storage.media.rows import EncodedRows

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
    streams = []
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


class Resampled(NamedTuple):
    piece: Piece
    span: range  # the source's rows from the first tick to the end
    used: Array  # for each of the source's states, whether a tick took a value from its row
    ages: list[tuple[Stream | None, int]]  # the oldest value of each stream, and of all other fields, in nanoseconds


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
    check_silence(int(np.diff(times).max(initial=0)), rate)
    clock = Ticks(int(times[first]), rate)
    ticks = clock.until(int(times[last]) + slack)
    if piece.terminated and piece.has_last and ticks[-1] + slack < times[last]:  # so that the terminal state is kept
        ticks = np.append(ticks, clock.time(len(ticks)))
    steps = len(ticks) - piece.has_last
    if steps < 1:
        return None

    latest = np.searchsorted(times, ticks + slack, side="right") - 1
    span = range(int(np.searchsorted(times, times[first])), max(last, int(latest[-1])) + 1)
    used = np.zeros(piece.states, bool)
    used[latest] = True
    ages: list[tuple[Stream | None, int]] = [(None, int((ticks - times[latest]).max()))]
    fields: dict[str, ArrayLike] = {}
    for path, array in piece.fields.items():
        rows = np.minimum(latest[: steps + array.shape[0] - piece.steps], array.shape[0] - 1)
        if path in SUMMED and lazy.is_numeric(array) and array.shape == (piece.steps,):
            fields[path] = _sums(array, latest if piece.has_last else np.append(latest, span.stop))
            continue
        if holds_text and isinstance(array, EncodedRows) and array.dtype == TEXT:
            rows = np.maximum.accumulate(np.where(array.index[:, SIZE] > 0, np.arange(len(array)), 0))[rows]
        held = []
        for stream in [stream for stream in streams if stream.path == path]:
            own = stream.rows[np.searchsorted(stream.rows, rows, side="right") - 1]
            held.append(stream._replace(rows=own))
            ages.append((stream, int((ticks[: len(own)] - times[own]).max())))
            used[own] = True
        fields[path] = _take(array, rows, held)
    return Resampled(Piece(fields, steps, piece.has_last, piece.terminated, ticks), span, used, ages)


def _sums(array: ArrayLike, edges: Ints) -> Floats:
    """The sums of the rows between each two neighbouring `edges`. A blank counts as 0."""
    sums = np.zeros(len(edges) + 1)
    for start, block in lazy.blocks(array):
        places = np.searchsorted(edges, np.arange(start, start + len(block)), side="right")
        np.add.at(sums, places, np.where(np.isnan(block), 0, block))
    return sums[1:-1]


def _take(array: ArrayLike, rows: Ints, streams: list[Stream]) -> ArrayLike:
    """`array[rows]`, in which the features of `streams` come from their own rows."""
    if not streams:
        return array[rows] if isinstance(array, np.ndarray | EncodedRows) else lazy.in_order(array, rows)

    def read(start: int, stop: int) -> Array:
        values = lazy.gather(array, rows[start:stop]).reshape(stop - start, -1)
        for _, features, own in streams:
            values[:, features] = lazy.gather(array, own[start:stop]).reshape(stop - start, -1)[:, features]
        return values

    return LazyArray((len(rows), *array.shape[1:]), array.dtype, read)
