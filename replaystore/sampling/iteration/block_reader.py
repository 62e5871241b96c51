"""The I/O of `shuffle="blocks"`: the default sizes of blocks and pools, and prefetching each pool.

The system's page cache is the shuffle buffer, so a pool takes none of the process's own memory. Nothing is decoded
until a batch needs it.
"""

import os
import weakref
from contextlib import suppress
from dataclasses import astuple
from typing import Any

import numpy as np

from replaystore.errors import ReplayStoreError
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.iteration.orders import Blocks
from replaystore.schema import Field, row_bytes
from replaystore.storage.system.threads import Pool, Task, raise_if_abandoned

_BLOCK_BYTES = 1 << 20
_POOL_BYTES = 256 << 20
_MAX_REQUESTS = 4
_GAP_BYTES = 64 << 10  # reading across a gap this small is cheaper than another request
_NOMINAL_RATIOS = {"video": 32, "jpeg": 8}  # fixed, since an order must not change with what else the store holds


def _width(field: Field) -> int:
    """The bytes that a row counts for: its decoded size or, if it is lossy, a generous guess at its stored size."""
    return -(-row_bytes(field) // _NOMINAL_RATIOS.get(field.compression, 1))


def default_sizes(builder: BatchBuilder, block_items: int | None, pool_blocks: int | None) -> tuple[int, int]:
    """Blocks of about 1 MiB in the widest field, and pools of about 256 MiB."""
    widths = [_width(builder.view.fields[path]) for path in builder.paths_read] or [1]
    steps_per_item = max(builder.data.num_steps / len(builder), 1)
    item_steps = builder.config.items.horizon + builder.config.items.lookback
    block_items = block_items or max(int(max(_BLOCK_BYTES / max(widths), 4 * item_steps) / steps_per_item), 1)
    return block_items, pool_blocks or max(int(_POOL_BYTES / (block_items * steps_per_item * sum(widths))), 16)


class BlockReader:
    """Prefetches the current pool and the next pool, in threads that end when this object is dropped."""

    def __init__(self, builder: BatchBuilder, order: Blocks, stop: int | None) -> None:
        self._builder, self._order, self._stop = builder, order, stop
        self._workers = Pool("pool", _MAX_REQUESTS)
        self._requests: dict[tuple[int, int, int], Task[None]] = {}  # the latest, by process, cycle and pool

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockReader, (self._builder, self._order, self._stop)

    def prefetch(self, start: int, stop: int) -> None:
        """Wait until the pools at positions [start, stop) have been requested from the disk, and start on the next."""
        if self._order.items <= self._order.block_items * self._order.pool_blocks:  # all items fit in one pool
            self._wait_for(0, 0)
            return
        while start < stop:
            cycle, pool, start = self._order.pool_at(start)
            self._wait_for(cycle, pool)
        if self._stop is None or start < self._stop:
            self._request(*self._order.pool_at(start)[:2])

    def _wait_for(self, cycle: int, pool: int) -> None:
        try:
            self._request(cycle, pool).result()
        except Exception:
            self._requests = {}  # so that the next call tries again
            raise

    def _request(self, cycle: int, pool: int) -> Task[None]:
        """Two threads may both start the same request. That costs little, and saves a lock."""
        key = (os.getpid(), cycle, pool)
        task = self._requests.get(key)
        if task is None:
            task = self._workers.submit(_prefetch_pool, weakref.ref(self), self._builder, self._order.runs(cycle, pool))
            self._requests = dict([*self._requests.items(), (key, task)][-_MAX_REQUESTS:])
        return task


_readers: "weakref.WeakValueDictionary[object, BlockReader]" = weakref.WeakValueDictionary()


def reader_for(builder: BatchBuilder, order: Blocks, stop: int | None) -> BlockReader:
    """Readers of the same rows are shared, so a new gamma or normalizer does not request the whole pool again."""
    key = (builder.item_index, builder.config.items.horizon, astuple(order), stop)
    return _readers.setdefault(key, BlockReader(builder, order, stop))


def _prefetch_pool(owner: weakref.ref[BlockReader], builder: BatchBuilder, runs: list[tuple[int, int]]) -> None:
    with suppress(ReplayStoreError):  # the batch that needs those rows will raise it
        for at in range(0, len(runs), 32):
            if owner() is None:
                return
            raise_if_abandoned()  # stops here if Python is exiting
            _request_runs(builder, runs[at : at + 32])


def _request_runs(builder: BatchBuilder, runs: list[tuple[int, int]]) -> None:
    """Prefetch the rows of these ranges of items, merging ranges of rows that are close on the disk."""
    item_index, items, view = builder.item_index, builder.config.items, builder.view
    totals = item_index.totals
    firsts, lasts = [], []
    for start, stop in runs:  # cut at the borders of spans, which need not be neighbours on the disk
        stop += items.overhang
        low, high = np.searchsorted(totals, [start + item_index.dropped, stop + item_index.dropped], side="right")
        edges = np.unique(np.concatenate([[start, stop], totals[low:high] - item_index.dropped]))
        firsts.append(edges[:-1])
        lasts.append(edges[1:] - 1)
    first, last = builder.locate(np.concatenate(firsts)), builder.locate(np.concatenate(lasts))
    begin = np.maximum(first.t - items.lookback, 0)
    end = np.minimum(last.t + items.horizon, last.end)
    hindsight = builder.config.hindsight
    for path in builder.paths_read:
        column = view.column(path)
        width = _width(view.fields[path])
        is_state = view.fields[path].kind == "state"
        base = first.state if is_state else first.step
        starts, stops = base + begin, base + end + is_state
        if hindsight is not None and path == hindsight._achieved:  # goals lie further on in the episode
            stops = np.minimum(base + last.end + 1, stops + _BLOCK_BYTES // width)
        order = np.argsort(starts)
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        gaps = np.flatnonzero((starts[1:] - stops[:-1]) * width > _GAP_BYTES)
        column.prefetch_runs(starts[np.append(0, gaps + 1)], stops[np.append(gaps, -1)])
