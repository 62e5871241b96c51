"""The compiled gather: from row numbers to addresses, and from addresses into a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from replaystore._arrays import Floats, Ints
from replaystore._jit import kernel, prefetch
from replaystore.storage.system.memory import MAX_REQUEST_BYTES, PAGE, WILL_NEED

_TILE = 512  # values normalised at a time: with their shifts and gains, they fit the L1 cache
_AHEAD = 32  # a row is prefetched this many rows before it is copied, so that cache misses overlap
_SHORT = 128  # the bytes of a row that is copied without a loop or a call
_ROUTE = 5  # values for each part of a concat
_POINTER, _INT32, _INT64 = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)
_intrinsic: Callable[[Any], Callable[..., Any]] = intrinsic  # callers leave out the first argument


@_intrinsic
def _memcpy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(address, _POINTER) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@_intrinsic
def _memmove(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(address, _POINTER) for address in args[:2])
        cgutils.raw_memmove(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@_intrinsic
def _zero(typing: Any, target: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _POINTER), args[1], 0)

    return types.void(types.int64, types.int64), generate


@_intrinsic
def _will_need(typing: Any, address: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(_INT32, [_INT64, _INT64, _INT32])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "madvise"), [*args, _INT32(WILL_NEED)])

    return types.void(types.int64, types.int64), generate


@kernel
def _concat_addresses(rows: Ints, pages: Ints, bounds: Ints) -> Ints:
    """`_addresses` for a concat, whose `pages` are those of its parts, end to end.

    `bounds` is (-bits, 0, 0, the bytes of a row), and then a route for each part. Row r is in part r >> bits. A route
    is: what to subtract from r, the part's first row, its end, its shift, and what to add to its page numbers.
    """
    bits, size, sources = -bounds[0], bounds[3], np.empty_like(rows)
    parts = np.uint64((len(bounds) - 4) // _ROUTE)
    for i in range(len(rows)):
        part = rows[i] >> bits
        if np.uint64(part) < parts:
            route = 4 + part * _ROUTE
            row, shift = rows[i] - bounds[np.uint64(route)], bounds[np.uint64(route + 3)]
            if not bounds[np.uint64(route + 1)] <= row < bounds[np.uint64(route + 2)]:
                return sources[:0]
            page = pages[np.uint64((row >> shift) + bounds[np.uint64(route + 4)])]
            if page == 0:
                return sources[:0]
            sources[i] = page + (row & ((1 << shift) - 1)) * size
        elif rows[i] == -1:
            sources[i] = 0
        else:
            return sources[:0]
    return sources


@kernel
def _addresses(rows: Ints, pages: Ints, bounds: Ints) -> Ints:
    """The address of each row, or 0 for row -1. Empty if any row is out of bounds or its page is not mapped.

    `bounds` is (shift, first, end, the bytes of a row). Rows [first, end) may be read, a page is 2^shift rows, and
    `pages` holds the pages' addresses, starting with the page of row `first`. `bounds` may go on with (first, end,
    address) of further rows, which are one array in memory.
    """
    if bounds[0] < 0:
        return _concat_addresses(rows, pages, bounds)
    shift, first, end, size = bounds[0], bounds[1], bounds[2], bounds[3]
    base, mask, sources = first >> shift, (1 << shift) - 1, np.empty_like(rows)
    if len(bounds) == 4 and len(pages) == 1 and pages[0]:  # one page: first try a loop that vectorises
        origin, is_outside = pages[0] - (base << shift) * size, False
        for i in range(len(rows)):
            sources[i] = origin + rows[i] * size if rows[i] >= 0 else 0
            is_outside |= ((rows[i] < first) & (rows[i] != -1)) | (rows[i] >= end)
        if not is_outside:
            return sources
    for i in range(len(rows)):
        row = rows[i]
        if first <= row < end:
            page = pages[np.uint64((row >> shift) - base)]
            if page == 0:
                return sources[:0]
            sources[i] = page + (row & mask) * size
        elif row == -1:
            sources[i] = 0
        elif len(bounds) > 4 and bounds[4] <= row < bounds[5]:
            sources[i] = bounds[6] + (row - bounds[4]) * size
        else:
            return sources[:0]
    return sources


@kernel
def _page_stop(row: int, bounds: Ints) -> int:
    """Where the stored rows that follow `row` in memory stop. It is at most `row + 1` if that is not a stored row."""
    shift, end, offset = bounds[0], bounds[2], 0
    if shift < 0:
        part = row >> -shift
        if not 0 <= part < (len(bounds) - 4) // _ROUTE:
            return row
        route = 4 + part * _ROUTE
        offset, end, shift = bounds[route], bounds[route + 2], bounds[route + 3]
    stop: int = min(((row - offset) | ((1 << shift) - 1)) + 1, end) + offset
    return stop


@kernel
def _prefetch_row(address: int, size: int) -> None:
    for offset in range(0, min(size, 384), 64):
        prefetch(address + offset)
    prefetch(address + min(size, 384) - 1)


@kernel
def _copy_row(target: int, source: int, size: int) -> None:
    if source == 0:
        _zero(target, size)
    elif size == 8:  # a constant size compiles to one move
        _memcpy(target, source, 8)
    elif size == 4:
        _memcpy(target, source, 4)
    elif size < 8 or size > _SHORT:
        _memcpy(target, source, size)
    elif size > 64:  # two moves that overlap are quicker than a call
        _memcpy(target, source, 64)
        _memcpy(target + size - 64, source + size - 64, 64)
    elif size > 32:
        _memcpy(target, source, 32)
        _memcpy(target + size - 32, source + size - 32, 32)
    elif size > 16:
        _memcpy(target, source, 16)
        _memcpy(target + size - 16, source + size - 16, 16)
    else:
        _memcpy(target, source, 8)
        _memcpy(target + size - 8, source + size - 8, 8)


@kernel
def _copy_part(sources: Ints, low: int, high: int, size: int, target: int, pitch: int) -> None:
    """Copy the row at `sources[group, i]`, for i in [low, high), to row `group * pitch + i` of `target`.

    The inner loop is over groups: an observation and the next one are adjacent, so they cost one cache miss.
    """
    groups, count = sources.shape
    if size <= _SHORT and groups <= 2:  # no inner loops, so that the processor sees further ahead
        firsts, seconds = sources[0], sources[groups - 1]
        for i in range(low, high):
            prefetch(firsts[np.uint64(min(i + _AHEAD, count - 1))])  # this loads the TLB for those below
            soon = np.uint64(min(i + _AHEAD // 2, count - 1))
            prefetch(firsts[soon] + size - 1)
            if size > 64:
                prefetch(firsts[soon] + 64)
            _copy_row(target + i * size, firsts[np.uint64(i)], size)
            if groups == 2:
                prefetch(seconds[soon])
                prefetch(seconds[soon] + size - 1)
                _copy_row(target + (pitch + i) * size, seconds[np.uint64(i)], size)
        return
    for i in range(low, high):
        for group in range(groups):
            _prefetch_row(sources[group, np.uint64(min(i + _AHEAD, count - 1))], size)
            _copy_row(target + (group * pitch + i) * size, sources[group, np.uint64(i)], size)


@kernel
def copy(sources: Ints, size: int, target: int) -> None:
    """Copy the rows at `sources`, [groups, n], to `target` in that order."""
    for source in sources[0, :_AHEAD]:
        _prefetch_row(source, size)
    _copy_part(sources, 0, sources.shape[1], size, target, sources.shape[1])


@kernel
def gather(rows: Ints, pages: Ints, bounds: Ints, groups: int, out: NDArray[np.uint8]) -> bool:
    """Copy rows, which form `groups` of equal size, into `out`. False if `_addresses` failed."""
    sources = _addresses(rows, pages, bounds)
    if len(sources):
        copy(sources.reshape(groups, -1), bounds[3], np.int64(out.ctypes.data))  # type: ignore[arg-type]
    return len(sources) > 0


@kernel
def gather_many(rows: Ints, reads: Ints, tables: Ints, out: NDArray[np.uint8]) -> bool:
    """`gather` for each of `reads`: (first of `rows`, groups, a group's rows, offset in `out`).

    For each in turn, `tables` has the lengths of its bounds and of its pages, and then those.
    """
    stop = 0
    for read in reads:
        first, groups, count, offset = read[0], read[1], read[2], read[3]
        start = stop + 2
        middle = start + tables[stop]
        stop = middle + tables[stop + 1]
        if not gather(
            rows[first : first + groups * count], tables[middle:stop], tables[start:middle], groups, out[offset:]
        ):
            return False
    return True


@kernel
def gather_runs(rows: Ints, pages: Ints, bounds: Ints, length: int, out: NDArray[np.uint8]) -> bool:
    """`gather` for windows of `length` rows. Consecutive rows in one page are copied in one call."""
    firsts, starts = _runs(rows, bounds, length)
    return _copy_runs(firsts, starts, pages, bounds, out)


@kernel
def gather_known_runs(rows: Ints, counts: Ints, pages: Ints, bounds: Ints, out: NDArray[np.uint8]) -> bool:
    """`gather` of `counts[i]` rows from each of `rows`, in one store. A run is cut where its page ends."""
    capacity = 2 * len(rows) + (counts.sum() >> bounds[0])
    firsts, starts = np.empty(capacity, np.int64), np.empty(capacity + 1, np.int64)
    count = at = 0
    for i in range(len(rows)):
        row, end = rows[i], rows[i] + counts[i]
        while row < end:
            stop = min(_page_stop(row, bounds), end)
            if stop <= row:
                return False
            firsts[count], starts[count] = row, at
            count += 1
            at += stop - row
            row = stop
    starts[count] = at
    return _copy_runs(firsts[:count], starts[: count + 1], pages, bounds, out)


@kernel
def rows_of_runs(firsts: Ints, counts: Ints) -> Ints:
    rows = np.empty(counts.sum(), np.int64)
    start = 0
    for i in range(len(firsts)):
        run, first = rows[start : start + counts[i]], firsts[i]  # a loop over this view vectorises
        for j in range(len(run)):
            run[j] = first + j
        start += counts[i]
    return rows


@kernel
def _copy_runs(firsts: Ints, starts: Ints, pages: Ints, bounds: Ints, out: NDArray[np.uint8]) -> bool:
    sources, size, target = _addresses(firsts, pages, bounds), bounds[3], np.int64(out.ctypes.data)
    for i in range(len(sources)):
        ahead = min(i + 8, len(sources) - 1)
        prefetch(sources[ahead])  # only the two ends, to load the TLB: the hardware prefetcher does the rest
        prefetch(sources[ahead] + (starts[ahead + 1] - starts[ahead]) * size - 1)
        _copy_row(target + starts[i] * size, sources[i], (starts[i + 1] - starts[i]) * size)
    return len(sources) > 0


@kernel
def _runs(rows: Ints, bounds: Ints, length: int) -> tuple[Ints, Ints]:
    """The first row of each run of consecutive stored rows in one page; and where each run starts, then `len(rows)`."""
    firsts, starts = np.empty(len(rows), np.int64), np.empty(len(rows) + 1, np.int64)
    count = 0
    for at in range(0, len(rows), length):
        window, mismatch = rows[at : at + length], 0
        for j in range(length):
            mismatch |= window[j] - j - window[0]
        firsts[count], starts[count] = window[0], at
        count += 1
        stop = _page_stop(window[0], bounds)
        if mismatch or window[-1] >= stop:
            for j in range(1, length):
                row = window[j]
                if row != window[j - 1] + 1 or row >= stop:
                    stop = _page_stop(row, bounds)
                    firsts[count], starts[count] = row, at + j
                    count += 1
    starts[count] = len(rows)
    return firsts[:count], starts[: count + 1]


@kernel
def gather_normalized(
    rows: Ints,
    pages: Ints,
    bounds: Ints,
    groups: int,
    like: NDArray[Any],
    shift_gain: Floats,
    limits: tuple[float, float],
    out: NDArray[np.float32],
) -> bool:
    """`gather` of float rows through a normalizer's affine map. Row -1 stays zero.

    `shift_gain` is each feature's shift and gain, and `limits` are the clips before and after.
    """
    found = _addresses(rows, pages, bounds)
    if not len(found):
        return False
    sources, features, size = found.reshape(groups, -1), shift_gain.shape[1], bounds[3]
    count, tile = sources.shape[1], max(_TILE // features, 1)
    raw, (clip_raw, clip) = np.empty(groups * tile * features, like.dtype), limits
    shift, gain = np.empty(tile * features), np.empty(tile * features)
    for row in range(tile):
        for j in range(features):
            shift[row * features + j], gain[row * features + j] = shift_gain[0, j], shift_gain[1, j]
    for low in range(0, count, tile):
        high = min(low + tile, count)
        _copy_part(sources, low, high, size, np.int64(raw.ctypes.data) - low * size, tile)
        for group in range(groups):  # one loop over many rows: a loop over one row's few features would not vectorise
            source, at = np.uint64(group * tile * features), np.uint64((group * count + low) * features)
            if clip_raw == clip == np.inf:
                for j in range(np.uint64((high - low) * features)):
                    out[at + j] = (np.float64(raw[source + j]) - shift[j]) * gain[j]
                continue
            for j in range(np.uint64((high - low) * features)):
                x: Any = np.float64(raw[source + j])
                x = ((clip_raw if x > clip_raw else -clip_raw if x < -clip_raw else x) - shift[j]) * gain[j]
                out[at + j] = clip if x > clip else -clip if x < -clip else x
    for row in range(len(found)):
        if found[row] == 0:
            out[row * features : (row + 1) * features] = 0
    return True


@kernel
def put_rows(target: NDArray[np.uint8], rows: Ints, source: NDArray[np.uint8], size: int) -> None:
    """`target[rows] = source`, for rows of `size` bytes."""
    targets, sources = np.int64(target.ctypes.data), np.int64(source.ctypes.data)
    for i in range(len(rows)):
        _prefetch_row(targets + rows[min(i + _AHEAD, len(rows) - 1)] * size, size)
        _copy_row(targets + rows[i] * size, sources + i * size, size)  # type: ignore[arg-type]


@kernel
def move_runs(
    target: NDArray[np.uint8], to: Ints, source: NDArray[np.uint8], starts: Ints, counts: Ints, size: int
) -> None:
    """Copy runs of rows of `size` bytes, in order. A run may overlap its target."""
    targets, sources = np.int64(target.ctypes.data), np.int64(source.ctypes.data)
    for i in range(len(starts)):
        _prefetch_row(sources + starts[min(i + 4, len(starts) - 1)] * size, 384)
        _memmove(targets + to[i] * size, sources + starts[i] * size, counts[i] * size)


@kernel
def request_from_disk(rows: Ints, pages: Ints, bounds: Ints) -> bool:
    """Ask the operating system to start reading all these sorted rows. Adjacent rows share one request."""
    sources = _addresses(rows, pages, bounds)
    start = stop = 0
    for source in sources:
        low, high = source // PAGE * PAGE, (source + bounds[3] + PAGE - 1) // PAGE * PAGE
        if source and start <= low <= stop and high - start <= MAX_REQUEST_BYTES:
            stop = max(stop, high)
        elif source:
            for at in range(start, stop, MAX_REQUEST_BYTES):
                _will_need(at, min(stop - at, MAX_REQUEST_BYTES))
            start, stop = low, high
    for at in range(start, stop, MAX_REQUEST_BYTES):
        _will_need(at, min(stop - at, MAX_REQUEST_BYTES))
    return len(sources) > 0
