"""Items are numbered consecutively through the spans. `ItemIndex` finds where item k lies, in constant time."""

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
    size: int  # the number of items
    finished: int  # how many of them are in episodes that have ended. These come first

    def find(self, indices: Ints) -> Ints:
        """The arrays of `ItemLocations`, stacked. `indices` must lie in range(size)."""

    def locate_parts(self, indices: Ints) -> ItemLocations: ...


class _LastSpan(Spans):
    """The last of some whole episodes, as far as counting its items needs, with scalars in place of arrays."""

    steps: Any = None
    flags: Any = None
    terminated: Any = None
    resumed: Any = None
    lacks_last: Any = None

    def __init__(self, spans: Spans) -> None:
        table = spans.table
        entry = spans.rows.item(-1) - table.first
        self.steps = table.step_stops.item(entry) - table.step_starts.item(entry)
        self.flags = flags = table.flags.item(entry)
        self.terminated = np.True_ if flags & TERMINATED else np.False_  # not Python's, on which ~ is no negation
        self.resumed = np.True_ if flags & RESUMED else np.False_
        self.lacks_last = np.True_ if flags & NO_LAST_OBSERVATION else np.False_


class ItemIndex:
    """The cumulative item counts of the spans, and for each bucket of 2^shift items the span of its first item.

    The counts run on from the first snapshot, so a refresh only drops entries at the front and appends others.
    The last `overhang` numbers can be located, but are not items: one that started there would not fit.
    """

    def __init__(self, spans: Spans, counts: Callable[[Spans], Ints], overhang: int = 0) -> None:
        self._counts = counts
        self._overhang = overhang
        self._ascending = bool((spans.rows[1:] > spans.rows[:-1]).all())
        self._totals = AppendOnlyArray.empty(len(spans) + 1, np.int64)
        totals = self._totals.values
        totals[0] = at = 0
        for block in spans.blocks():
            totals[at + 1 : at + 1 + len(block)] = totals[at] + np.cumsum(counts(block))
            at += len(block)
        self.lineage = object()  # shared by the indexes in which each item has the same `number + dropped`
        self._dropped_spans = 0
        self._count(spans)
        self._shift = self._best_shift()
        self._buckets = AppendOnlyArray(_buckets(totals, 0, self._shift, 0))
        self._set_tables()

    def _count(self, spans: Spans) -> None:
        self.spans = spans
        self.totals: Ints = self._totals.values
        self.dropped: int = self.totals.item(0)  # how many items have been evicted since the first snapshot
        self.size: int = max(self.totals.item(-1) - self.dropped - self._overhang, 0)
        self.finished = self.size

    def _set_tables(self) -> None:
        """The arguments of the kernels."""
        spans, table = self.spans, self.spans.table
        self._search = self.totals, self._buckets.values, self._shift, self._dropped_spans
        rows, ids = _compact(spans.rows, self._ascending), _compact(table.ids, table.ascending)
        cuts = _NO_CUTS if spans.cuts is None else spans.cuts
        self._tables = *self._search, rows, cuts, table.first, ids, table.step_starts, table.step_stops, table.flags

    def __len__(self) -> int:
        return self.size

    def _best_shift(self) -> int:
        return ((self.size + self._overhang) // max(len(self.totals) - 1, 1)).bit_length()

    def refreshed(self, spans: Spans) -> "ItemIndex":
        """The index of a later selection by the same rules, with no edit in between."""
        old_rows, rows = self.spans.rows, spans.rows
        drop = len(old_rows)
        if len(rows):
            drop = 0 if rows.item(0) == old_rows.item(0) else int(old_rows.searchsorted(rows[0]))
        kept = len(old_rows) - drop
        if not kept or kept > len(rows) or rows.item(kept - 1) != old_rows.item(-1):
            return ItemIndex(spans, self._counts, self._overhang)
        new = object.__new__(ItemIndex)
        new.__dict__ = self.__dict__.copy()
        new._dropped_spans += drop
        total = self.totals.item(-1)
        has_one_more = len(rows) == kept + 1 and spans.cuts is None  # which is usual, and quicker without arrays
        totals = (
            [total + int(self._counts(_LastSpan(spans)))]
            if has_one_more
            else total + np.cumsum(self._counts(spans[kept:]))
        )
        new._totals = self._totals.drop_and_append(drop, totals)
        new._count(spans)
        shift, best_shift = self._shift, new._best_shift()
        if abs(best_shift - shift) > 2:
            new._shift = best_shift
            new._buckets = AppendOnlyArray(
                _buckets(new.totals, new.dropped >> best_shift, best_shift, new._dropped_spans)
            )
        else:
            first, span = self.dropped >> shift, new._dropped_spans + kept
            stop = first + len(self._buckets.values)
            added = (
                [span] * (-(-totals[0] >> shift) - stop)
                if has_one_more
                else _buckets(new.totals[kept:], stop, shift, span)
            )
            new._buckets = self._buckets.drop_and_append((new.dropped >> shift) - first, added)
        new._set_tables()
        return new

    def find(self, indices: Ints) -> Ints:
        out = np.empty((9, len(indices)), np.int64)  # sooner made here than returned from a kernel
        _locate(indices, *self._tables, out)
        return out

    def locate(self, indices: Ints) -> ItemLocations:
        return ItemLocations(*self.find(indices))

    def locate_parts(self, indices: Ints) -> ItemLocations:
        """Where each item starts, followed by the start of each later span that its overhang reaches."""
        spans = _find_spans(indices, *self._search)[0]
        return self.locate(part_starts(indices, spans, self.totals, self._overhang))


def _compact(values: Ints, ascending: bool) -> Ints:
    """Only the first value if all are consecutive, as rows and ids mostly are. This saves a cache miss per item."""
    return values[:1] if ascending and len(values) and values.item(-1) - values.item(0) == len(values) - 1 else values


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
    indices: Ints,
    totals: Ints,
    buckets: Ints,
    shift: int,
    first_span: int,
    rows: Ints,
    cuts: Ints,
    first: int,
    ids: Ints,
    step_starts: Ints,
    step_stops: Ints,
    flags: NDArray[Any],
    out: Ints,
) -> None:
    """Fill in the arrays of `ItemLocations`. This repeats the arithmetic of `Spans` for the rows of one batch."""
    found = _find_spans(indices, totals, buckets, shift, first_span)
    span, number = found[0], found[1]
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
