"""The disk's side of `shuffle="blocks"`: how large blocks are, and reading each pool before it is needed.

The system's page cache is the shuffle buffer, so a pool takes none of the process's own memory.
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
from replaystore.storage.system.threads import Pool, Task, pause

_BLOCK_BYTES = 1 << 20
_POOL_BYTES = 256 << 20
_REQUESTS = 4
_GAP_BYTES = 64 << 10  # reading across a gap this small is cheaper than another request


def default_sizes(batcher: BatchBuilder, block_items: int | None, pool_blocks: int | None) -> tuple[int, int]:
    """Blocks of about 1 MiB in the widest field, and pools of about 256 MiB, both before any compression."""
    widths = [batcher.view.column(path).row_bytes for path in batcher.paths_read] or [1]
    steps = max(batcher.data.num_steps / len(batcher), 1)  # per item
    reach = batcher.recipe.items.horizon + batcher.recipe.items.behind
    block_items = block_items or max(int(max(_BLOCK_BYTES / max(widths), 4 * reach) / steps), 1)
    return block_items, pool_blocks or max(int(_POOL_BYTES / (block_items * steps * sum(widths))), 16)


class BlockReader:
    """Keeps the pool in use, and the one after it, on their way from the disk. Its threads end when it is dropped."""

    def __init__(self, batcher: BatchBuilder, order: Blocks, stop: int | None) -> None:
        self._batcher, self._order, self._stop = batcher, order, stop
        self._workers = Pool("pool", _REQUESTS)
        self._requests: dict[tuple[int, int, int], Task[None]] = {}  # the latest, by process, lap and pool

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockReader, (self._batcher, self._order, self._stop)

    def reach(self, start: int, stop: int) -> None:
        """Return once all of each pool at these positions has been requested."""
        if self._order.items <= self._order.block_items * self._order.pool_blocks:  # every lap is the same one pool
            self._wait_for(0, 0)
            return
        while start < stop:
            lap, pool, start = self._order.pool_at(start)
            self._wait_for(lap, pool)
        if self._stop is None or start < self._stop:
            self._request(*self._order.pool_at(start)[:2])

    def _wait_for(self, lap: int, pool: int) -> None:
        try:
            self._request(lap, pool).result()
        except Exception:
            self._requests = {}  # so that the next call tries again
            raise

    def _request(self, lap: int, pool: int) -> Task[None]:
        """Two threads may both start the same request. That costs little, and saves a lock."""
        key = (os.getpid(), lap, pool)
        task = self._requests.get(key)
        if task is None:
            task = self._workers.submit(_read, weakref.ref(self), self._batcher, self._order.runs(lap, pool))
            self._requests = dict([*self._requests.items(), (key, task)][-_REQUESTS:])
        return task


_in_use: "weakref.WeakValueDictionary[object, BlockReader]" = weakref.WeakValueDictionary()


def reader_for(batcher: BatchBuilder, order: Blocks, stop: int | None) -> BlockReader:
    """One that reads the same rows is shared, so a new gamma or normalizer does not request the whole pool again."""
    key = (batcher.numbering, batcher.recipe.items.horizon, astuple(order), stop)
    return _in_use.setdefault(key, BlockReader(batcher, order, stop))


def _read(owner: weakref.ref[BlockReader], batcher: BatchBuilder, runs: list[tuple[int, int]]) -> None:
    with suppress(ReplayStoreError):  # the batch that needs those rows will raise it
        for at in range(0, len(runs), 32):
            if owner() is None:
                return
            pause(0)  # stops here if Python is exiting
            _request_runs(batcher, runs[at : at + 32])


def _request_runs(batcher: BatchBuilder, runs: list[tuple[int, int]]) -> None:
    numbering, items, view = batcher.numbering, batcher.recipe.items, batcher.view
    totals, firsts, lasts = numbering.totals, [], []
    for start, stop in runs:  # cut at the borders of spans, which need not be neighbours on the disk
        low, high = np.searchsorted(totals, [start + numbering.dropped, stop + numbering.dropped], side="right")
        edges = np.unique(np.concatenate([[start, stop], totals[low:high] - numbering.dropped]))
        firsts.append(edges[:-1])
        lasts.append(edges[1:] - 1)
    first, last = batcher.locate(np.concatenate(firsts)), batcher.locate(np.concatenate(lasts))
    begin, end = np.maximum(first.t - items.behind, 0), np.minimum(last.t + items.horizon, last.end)
    hindsight = batcher.recipe.hindsight
    for path in batcher.paths_read:
        column, is_state = view.column(path), view.fields[path].kind == "state"
        base = first.state if is_state else first.step
        starts, stops = base + begin, base + end + is_state
        if hindsight is not None and path == hindsight._achieved:  # goals lie further on in the episode
            stops = np.minimum(base + last.end + 1, stops + _BLOCK_BYTES // column.row_bytes)
        order = np.argsort(starts)
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        apart = np.flatnonzero((starts[1:] - stops[:-1]) * column.row_bytes > _GAP_BYTES)
        column.prefetch_runs(starts[np.append(0, apart + 1)], stops[np.append(apart, -1)])
