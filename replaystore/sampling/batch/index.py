"""Items are numbered consecutively through the spans. `ItemIndex` finds where item k lies, in constant time."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import AppendOnlyArray, Ints
from replaystore._jit import kernel
from replaystore.storage.format.records import NO_LAST_OBSERVATION, RESUMED, TERMINATED
from replaystore.views.spans import Spans

_NO_CUTS = np.empty((0, 2), np.int64)


class ItemLocations(NamedTuple):
    """Where each row of a batch lies. Times count from the start of its span. Planning changes `t` and `end`."""

    state: Ints  # the row of the span's first state
    step: Ints  # the row of the span's first step
    t: Ints  # at first, the item's number within the span
    end: Ints  # the state at which the row's episode is over
    last: Ints  # the last state that was observed: `end`, or `end - 1` if the last observation is missing
    terminated: Ints  # 1 if it terminates at `end`
    resumed: Ints  # 1 if the span starts in the middle of an episode
    episode_id: Ints
    first_t: Ints  # where the span starts in its episode


class Locator(Protocol):
    def __len__(self) -> int: ...
    def locate(self, indices: Ints) -> ItemLocations: ...


class ItemIndex:
    """The cumulative item counts of the spans, and for each bucket of 2^shift items the span of its first item.

    The counts run on from the first snapshot, so a refresh only drops entries at the front and appends others.
    The last `overhang` numbers can be located, but are not items: one that started there would not fit.
    """

    def __init__(self, spans: Spans, counts: Callable[[Spans], Ints], overhang: int = 0) -> None:
        self._counts = counts
        self._overhang = overhang
        self._ascending = bool((spans.rows[1:] > spans.rows[:-1]).all())
        self._set_spans(spans)
        self._totals = AppendOnlyArray.empty(len(spans) + 1, np.int64)
        totals = self._totals.values
        totals[0] = at = 0
        for block in spans.blocks():
            totals[at + 1 : at + 1 + len(block)] = totals[at] + np.cumsum(counts(block))
            at += len(block)
        self.lineage = object()  # shared by the indexes in which each item has the same `number + dropped`
        self._dropped_spans = 0
        self._shift = self._best_shift()
        self._buckets = AppendOnlyArray(_buckets(totals, 0, self._shift, 0))

    def _set_spans(self, spans: Spans) -> None:
        self.spans = spans
        self._rows = _compact(spans.rows, self._ascending)
        self._ids = _compact(spans.table.ids, spans.table.ascending)

    @property
    def totals(self) -> Ints:
        return self._totals.values

    @property
    def dropped(self) -> int:
        """How many items have been evicted since the first snapshot."""
        return int(self.totals[0])

    def __len__(self) -> int:
        return max(int(self.totals[-1] - self.totals[0]) - self._overhang, 0)

    def _best_shift(self) -> int:
        return ((len(self) + self._overhang) // max(len(self.spans), 1)).bit_length()

    def refreshed(self, spans: Spans) -> "ItemIndex":
        """The index of a later selection by the same rules, with no edit in between."""
        drop = int(np.searchsorted(self.spans.rows, spans.rows[0])) if len(spans) else len(self.spans)
        kept = len(self.spans) - drop
        if not kept or kept > len(spans) or spans.rows[kept - 1] != self.spans.rows[-1]:
            return ItemIndex(spans, self._counts, self._overhang)
        new = copy.copy(self)
        new._set_spans(spans)
        new._dropped_spans += drop
        new._totals = self._totals.drop_and_append(drop, self.totals[-1] + np.cumsum(self._counts(spans[kept:])))
        if abs(new._best_shift() - self._shift) > 2:
            new._shift = new._best_shift()
            first = new.dropped >> new._shift
            new._buckets = AppendOnlyArray(_buckets(new.totals, first, new._shift, new._dropped_spans))
        else:
            first = self.dropped >> self._shift
            stop = first + len(self._buckets.values)
            added = _buckets(new.totals[kept:], stop, self._shift, new._dropped_spans + kept)
            new._buckets = self._buckets.drop_and_append((new.dropped >> self._shift) - first, added)
        return new

    def locate(self, indices: Ints) -> ItemLocations:
        """`indices` must lie in range(len(self))."""
        spans, table = self.spans, self.spans.table
        found = _find_spans(indices, self.totals, self._buckets.values, self._shift, self._dropped_spans)
        cuts = _NO_CUTS if spans.cuts is None else spans.cuts
        arrays = _locate(
            found, self._rows, cuts, table.first, self._ids, table.step_starts, table.step_stops, table.flags
        )
        return ItemLocations(*arrays)

    def locate_parts(self, indices: Ints) -> ItemLocations:
        """Where each item starts, followed by the start of each later span that its overhang reaches."""
        spans = _find_spans(indices, self.totals, self._buckets.values, self._shift, self._dropped_spans)[0]
        return self.locate(part_starts(indices, spans, self.totals, self._overhang))


def _compact(values: Ints, ascending: bool) -> Ints:
    """Only the first value if all are consecutive, as rows and ids mostly are. This saves a cache miss per item."""
    return values[:1] if ascending and len(values) and values[-1] - values[0] == len(values) - 1 else values


@kernel
def _compact_get(compact: Ints, index: int) -> int:
    value: int = compact[0] + index if len(compact) == 1 else compact[np.uint64(index)]
    return value


@kernel
def _buckets(totals: Ints, first: int, shift: int, first_span: int) -> Ints:
    """The span of the first item of each bucket, from bucket `first` to the last that holds an item."""
    out = np.empty(max(((totals[-1] + (1 << shift) - 1) >> shift) - first, 0), np.int64)
    span = 0
    for i in range(len(out)):
        while totals[span + 1] <= (first + i) << shift:
            span += 1
        out[i] = first_span + span
    return out


@kernel
def _find_spans(indices: Ints, totals: Ints, buckets: Ints, shift: int, first_span: int) -> Ints:
    """[2, n]: each item's span, and its number in that span. Separate loops let the cache misses overlap."""
    out = np.empty((2, len(indices)), np.int64)
    span, number = out[0], out[1]
    dropped = totals[0]
    first_bucket = dropped >> shift
    for i in range(len(indices)):
        span[i] = max(buckets[np.uint64(((indices[i] + dropped) >> shift) - first_bucket)] - first_span, 0)
    for _ in range(2):  # most items are within two spans of the start of their bucket
        for i in range(len(indices)):
            span[i] += totals[np.uint64(span[i] + 1)] <= indices[i] + dropped
    for i in range(len(indices)):
        item, low = indices[i] + dropped, span[i]
        if totals[low + 1] <= item:  # a bucket of many short spans needs a binary search
            bucket = (item >> shift) - first_bucket + 1
            high = buckets[bucket] - first_span if bucket < len(buckets) else len(totals) - 2
            while low < high:
                middle = (low + high + 1) // 2
                low, high = (middle, high) if totals[middle] <= item else (low, middle - 1)
        span[i], number[i] = low, item - totals[low]
    return out


@kernel
def part_starts(indices: Ints, spans: Ints, totals: Ints, overhang: int) -> Ints:
    """Each index, which lies in its span of `spans`, and then the first number of each span up to `overhang` later."""
    out = np.empty(len(indices) * (overhang + 1), np.int64)
    count = 0
    for i in range(len(indices)):
        out[count] = indices[i]
        count += 1
        for span in range(spans[i] + 1, len(totals) - 1):
            start = totals[span] - totals[0]
            if start > indices[i] + overhang:
                break
            if totals[span + 1] > totals[span]:
                out[count] = start
                count += 1
    return out[:count]


@kernel
def _locate(
    found: Ints, rows: Ints, cuts: Ints, first: int, ids: Ints, step_starts: Ints, step_stops: Ints, flags: NDArray[Any]
) -> Ints:
    """The arrays of `ItemLocations`, stacked. This repeats the arithmetic of `Spans` for the rows of one batch."""
    span, number = found[0], found[1]
    out = np.empty((9, len(span)), np.int64)
    state, step, t, end, last = out[0], out[1], out[2], out[3], out[4]
    terminated, resumed, episode_id, first_t = out[5], out[6], out[7], out[8]
    entry, step_stop, episode_flags = state, end, terminated  # scratch space, until the last loop overwrites it
    for i in range(len(span)):  # each lookup has its own loop, so that the cache misses overlap
        entry[i] = _compact_get(rows, span[i]) - first
    for i in range(len(span)):
        step[i], step_stop[i] = step_starts[np.uint64(entry[i])], step_stops[np.uint64(entry[i])]
    for i in range(len(span)):
        episode_flags[i], episode_id[i] = flags[np.uint64(entry[i])], _compact_get(ids, entry[i])
    for i in range(len(span)):
        start, steps, flag = 0, step_stop[i] - step[i], episode_flags[i]
        if len(cuts):  # the span is a piece of its episode
            start, length = cuts[span[i], 0], cuts[span[i], 1]
            flag = (flag if start + length == steps else flag & RESUMED) | (RESUMED if start else 0)
            steps = length
        step[i] += start
        state[i] = step[i] + entry[i] + first  # each earlier episode has one more state than steps
        t[i], end[i], first_t[i] = number[i], steps, start
        last[i] = steps - (flag & NO_LAST_OBSERVATION != 0)
        terminated[i], resumed[i] = flag & TERMINATED, flag & RESUMED != 0
    return out
