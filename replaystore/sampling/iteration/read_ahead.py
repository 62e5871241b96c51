"""Making batches in background threads, a bounded way ahead of their use."""

import itertools
import os
from collections import deque
from collections.abc import Iterator

from replaystore.sampling.iteration.batch_sources import Batch, BatchSource
from replaystore.storage.system.threads import Pool, Task, core_count

DEFAULT_BYTES = 256 << 20
_MOST_THREADS = 4


def read_ahead(
    feed: BatchSource, start: int, stop: int, batch_size: int, most_bytes: int = DEFAULT_BYTES
) -> Iterator[Batch]:
    """The batches of positions [start, stop), with up to `most_bytes` of later ones made or in the making.

    An error is raised here, in its turn. The threads start with the second batch, and end when this is dropped.
    """
    if start >= stop:
        return
    yield from feed.batches(start, min(start + batch_size, stop), batch_size)
    start += batch_size
    threads = 1 if feed.singly else min(core_count(), _MOST_THREADS)  # the user's code need not be thread-safe
    group = max(min(feed.group_size(batch_size), most_bytes // feed.batch_bytes), 1)
    depth = min(most_bytes // (group * feed.batch_bytes), 2 * threads)
    while start < stop and not depth:
        yield from feed.batches(start, min(start + batch_size, stop), batch_size)
        start += batch_size
    while start < stop:  # once more in a forked child, which has none of the threads
        process = os.getpid()
        pool = Pool("ahead", threads)
        pending: deque[tuple[Task[Iterator[Batch]], int]] = deque()
        stretches = _stretches(start, stop, batch_size, group)
        try:
            while start < stop and process == os.getpid():
                for low, high in itertools.islice(stretches, depth - len(pending)):
                    pending.append((pool.submit(feed.batches, low, high, batch_size), high))
                start = pending[0][1]
                yield from pending.popleft()[0].result()
        finally:
            del pool  # ends its threads, even if a traceback keeps this frame


def _stretches(start: int, stop: int, batch_size: int, group: int) -> Iterator[tuple[int, int]]:
    """Of up to `group` batches. They start small, so that the first come soon, and a refresh wastes little."""
    for count in itertools.count(1):
        if start >= stop:
            return
        yield start, (start := min(start + min(count, group) * batch_size, stop))
