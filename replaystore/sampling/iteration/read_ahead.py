"""Making batches ahead in background threads, within a limit on their memory."""

import itertools
import os
from collections import deque
from collections.abc import Iterator
from functools import partial

from replaystore import _arguments as check
from replaystore.sampling.iteration.batch_sources import Batch, BatchSource
from replaystore.sampling.iteration.iterators import Runner
from replaystore.storage.system.threads import Pool, Task, core_count

DEFAULT_BYTES = 256 << 20
_MAX_THREADS = 4


def thread_runner(ahead_bytes: int) -> Runner:
    return partial(_read_ahead, max_bytes=check.integer("ahead_bytes", ahead_bytes, 0))


def _read_ahead(source: BatchSource, start: int, stop: int, batch_size: int, max_bytes: int) -> Iterator[Batch]:
    """The batches of positions [start, stop). Up to `max_bytes` of later batches are ready or being made.

    An error is raised when its batch is due. The threads start with the second batch, and end with this generator.
    """
    if source.is_live:
        for at in range(start, stop, batch_size):
            yield from source.batches(at, min(at + batch_size, stop), batch_size)
        return
    yield from source.batches(start, min(start + batch_size, stop), batch_size)
    start += batch_size
    threads = 1 if source.one_batch_at_a_time else min(core_count(), _MAX_THREADS)  # user code may not be thread-safe
    group_size = max(min(source.group_size(batch_size), max_bytes // source.batch_bytes), 1)
    max_pending = min(max_bytes // (group_size * source.batch_bytes), 2 * threads)
    while start < stop and not max_pending:
        yield from source.batches(start, min(start + batch_size, stop), batch_size)
        start += batch_size
    while start < stop:  # repeats only in a forked child, which needs new threads
        pid = os.getpid()
        pool = Pool("ahead", threads)
        pending: deque[tuple[Task[Iterator[Batch]], int]] = deque()
        ranges = _group_ranges(start, stop, batch_size, group_size)
        try:
            while start < stop and pid == os.getpid():
                for low, high in itertools.islice(ranges, max_pending - len(pending)):
                    pending.append((pool.submit(source.batches, low, high, batch_size), high))
                start = pending[0][1]
                yield from pending.popleft()[0].result()  # no local keeps the task's batches alive
        finally:
            del pool  # ends its threads, even if a traceback keeps this frame


def _group_ranges(start: int, stop: int, batch_size: int, group_size: int) -> Iterator[tuple[int, int]]:
    """Ranges of 1, 2, ... up to `group_size` batches, so that the first arrive soon and a refresh wastes little."""
    count = 1
    while start < stop:
        end = min(start + min(count, group_size) * batch_size, stop)
        yield start, end
        start, count = end, count + 1
