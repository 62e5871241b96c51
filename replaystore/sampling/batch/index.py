"""Items are numbered through the spans in order. This finds where item k lies, in constant time."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import AppendOnlyArray, Ints
from replaystore._jit import kernel
from replaystore.storage.format.records import NO_LAST_OBSERVATION, RESUMED, TERMINATED
from replaystore.views.spans import Spans

_UNCUT = np.empty((0, 2), np.int64)


class ItemLocations(NamedTuple):
    """Where each row of a batch lies. Times count from the start of its span. Planning moves `t` and `end`."""

    state: Ints  # the row of the span's first state
    step: Ints  # and of its first step
    t: Ints  # at first, the item's number within the span
    end: Ints  # the state at which the row's episode is over
    last: Ints  # the last state that is data: `end`, unless that is a copy
    terminated: Ints  # 1 if it terminates at `end`
    resumed: Ints
    episode_id: Ints
    first_t: Ints  # where the span starts in its episode


class ItemIndex:
    """Running totals of the spans' items, and for every 2^shift items the span that holds the first of them.

    Totals keep counting from the first snapshot on, so a refresh only drops entries in front and adds some behind.
    """

    def __init__(self, spans: Spans, counts: Callable[[Spans], Ints]) -> None:
        self._counts, self._ascending = counts, bool((spans.rows[1:] > spans.rows[:-1]).all())
        self._set_spans(spans)
        self._totals = AppendOnlyArray.empty(len(spans) + 1, np.int64)
        totals = self._totals.values
        totals[0] = at = 0
        for block in spans.blocks():
            totals[at + 1 : at + 1 + len(block)] = totals[at] + np.cumsum(counts(block))
            at += len(block)
        self.lineage = object()  # shared by numberings in which an item keeps its number, counted with `dropped`
        self._dropped_spans, self._shift = 0, self._best_shift()
        self._buckets = AppendOnlyArray(_buckets(totals, 0, self._shift, 0))

    def _set_spans(self, spans: Spans) -> None:
        self.spans = spans
        self._rows, self._ids = _brief(spans.rows, self._ascending), _brief(spans.table.ids, spans.table.ascending)

    @property
    def totals(self) -> Ints:
        return self._totals.values

    @property
    def dropped(self) -> int:
        return int(self.totals[0])

    def __len__(self) -> int:
        return int(self.totals[-1] - self.totals[0])

    def _best_shift(self) -> int:
        return (len(self) // max(len(self.spans), 1)).bit_length()

    def following(self, spans: Spans) -> "ItemIndex":
        """The numbering of a later selection by the same rules, with no deletion in between."""
        drop = int(np.searchsorted(self.spans.rows, spans.rows[0])) if len(spans) else len(self.spans)
        kept = len(self.spans) - drop
        if not kept or kept > len(spans) or spans.rows[kept - 1] != self.spans.rows[-1]:
            return ItemIndex(spans, self._counts)
        new = copy.copy(self)
        new._set_spans(spans)
        new._dropped_spans += drop
        new._totals = self._totals.advanced(drop, self.totals[-1] + np.cumsum(self._counts(spans[kept:])))
        if abs(new._best_shift() - self._shift) > 2:
            new._shift = new._best_shift()
            new._buckets = AppendOnlyArray(
                _buckets(new.totals, new.dropped >> new._shift, new._shift, new._dropped_spans)
            )
        else:
            first = self.dropped >> self._shift
            added = _buckets(
                new.totals[kept:], first + len(self._buckets.values), self._shift, new._dropped_spans + kept
            )
            new._buckets = self._buckets.advanced((new.dropped >> self._shift) - first, added)
        return new

    def locate(self, indices: Ints) -> ItemLocations:
        """`indices` must lie in range(len(self))."""
        spans, table = self.spans, self.spans.table
        found = _spans_of(indices, self.totals, self._buckets.values, self._shift, self._dropped_spans)
        cuts = _UNCUT if spans.cuts is None else spans.cuts
        return ItemLocations(
            *_describe(found, self._rows, cuts, table.first, self._ids, table.step_starts, table.flags)
        )


def _brief(values: Ints, ascending: bool) -> Ints:
    """Just the first of consecutive numbers, as rows and ids mostly are, which saves a cache miss for each item."""
    return values[:1] if ascending and len(values) and values[-1] - values[0] == len(values) - 1 else values


@kernel
def _entry(brief: Ints, index: int) -> int:
    value: int = brief[0] + index if len(brief) == 1 else brief[np.uint64(index)]
    return value


@kernel
def _buckets(totals: Ints, first: int, shift: int, first_span: int) -> Ints:
    """From bucket `first` to the last that holds an item: the span of each one's first item."""
    out = np.empty(max(((totals[-1] + (1 << shift) - 1) >> shift) - first, 0), np.int64)
    span = 0
    for i in range(len(out)):
        while totals[span + 1] <= (first + i) << shift:
            span += 1
        out[i] = first_span + span
    return out


@kernel
def _spans_of(indices: Ints, totals: Ints, buckets: Ints, shift: int, first_span: int) -> Ints:
    """[2, n]: each item's span, and its number there. Separate passes let the misses of a large table overlap."""
    out = np.empty((2, len(indices)), np.int64)
    first, dropped = totals[0] >> shift, totals[0]
    for i in range(len(indices)):
        out[0, i] = max(buckets[np.uint64(((indices[i] + dropped) >> shift) - first)] - first_span, 0)
    for _ in range(2):
        for i in range(len(indices)):
            out[0, i] += totals[np.uint64(out[0, i] + 1)] <= indices[i] + dropped
    for i in range(len(indices)):
        item, low = indices[i] + totals[0], out[0, i]
        if totals[low + 1] <= item:  # a bucket of many short spans
            bucket = (item >> shift) - first + 1
            high = buckets[bucket] - first_span if bucket < len(buckets) else len(totals) - 2
            while low < high:
                middle = (low + high + 1) // 2
                low, high = (middle, high) if totals[middle] <= item else (low, middle - 1)
        out[0, i], out[1, i] = low, item - totals[low]
    return out


@kernel
def _describe(
    found: Ints, rows: Ints, cuts: Ints, first: int, ids: Ints, step_starts: Ints, flags: NDArray[Any]
) -> Ints:
    """The arrays of `ItemLocations`. This is `Spans`' own arithmetic, for the rows of one batch."""
    out = np.empty((9, found.shape[1]), np.int64)
    for i in range(found.shape[1]):  # each lookup in a loop of its own, so that many misses are under way at once
        out[0, i] = _entry(rows, found[0, i]) - first
    for i in range(found.shape[1]):
        out[1, i], out[3, i] = step_starts[np.uint64(out[0, i])], step_starts[np.uint64(out[0, i] + 1)]
    for i in range(found.shape[1]):
        out[5, i], out[7, i] = flags[np.uint64(out[0, i])], _entry(ids, out[0, i])
    for i in range(found.shape[1]):
        row, step, steps, flag, first_t = out[0, i] + first, out[1, i], out[3, i] - out[1, i], out[5, i], 0
        if len(cuts):
            first_t, length = cuts[found[0, i], 0], cuts[found[0, i], 1]
            flag = (flag if first_t + length == steps else flag & RESUMED) | (RESUMED if first_t else 0)
            step, steps = step + first_t, length
        out[0, i], out[1, i], out[2, i], out[3, i] = step + row, step, found[1, i], steps
        out[4, i] = steps - (flag & NO_LAST_OBSERVATION != 0)
        out[5, i], out[6, i], out[8, i] = flag & TERMINATED, flag & RESUMED != 0, first_t
    return out
