"""The iterators that `batches` and `epoch` return."""

import warnings
from _thread import RLock
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from replaystore._attributes import Guarded
from replaystore._interrupts import refuse_reentry
from replaystore.sampling.iteration.batch_sources import Batch, BatchSource

Runner = Callable[[BatchSource, int, int, int], Iterator[Batch]]  # of a feed, start, stop and batch size
ENDLESS = 2**62


class Mixing(NamedTuple):
    """The weights with which a `Mix` last made a pass's batches, and what it adds to each source's position."""

    weights: tuple[float, ...]
    offsets: tuple[int, ...]


@dataclass
class Cursor:
    """How far a pass has come. It counts what was handed out, never what was read ahead."""

    position: int = 0
    finished: bool = False
    mixing: Mixing | None = None  # None until the weights of a `Mix` are changed


class Ahead:
    """Batches that were made ahead. They come next only while `key` matches the position and the sampler."""

    __slots__ = ("batches", "feed", "group", "key")

    def __init__(self) -> None:
        self.batches: Iterator[Batch] = iter(())
        self.key: object = None
        self.feed: BatchSource | None = None
        self.group = 1  # how many batches `sample` makes together next


class Locking(Protocol):
    _lock: RLock


@dataclass(eq=False, repr=False)
class BatchIterator(Guarded, Iterator[Batch]):
    """What was read ahead is dropped whenever it is no longer what comes next: after a refresh, for instance.

    Threads may share it, and its sampler, whose lock guards the cursor.
    """

    _owner: Locking
    _cursor: Cursor
    _edition: Callable[[], object]
    _feed: Callable[[], BatchSource]
    _run: Runner
    _batch_size: int
    _stop: int

    def __post_init__(self) -> None:
        self._start = self._cursor.position
        self._ahead = Ahead()

    def __iter__(self) -> Self:
        if self._cursor.finished:
            warnings.warn("This epoch is over, so the loop is empty. Call epoch(...) again for each.", stacklevel=2)
        return self

    def __next__(self) -> Batch:
        lock = self._owner._lock
        refuse_reentry(lock, "This sampler")
        with lock:
            cursor, ahead, edition = self._cursor, self._ahead, self._edition()
            if cursor.position >= self._stop:
                cursor.finished = True
                self.close()
                raise StopIteration
            is_next = ahead.key == (cursor.position, edition)
            ahead.key = None  # after an error, the next call tries the same batch again
            if not is_next:
                ahead.batches = self._run(self._feed(), cursor.position, self._stop, self._batch_size)
            batch = next(ahead.batches)
            cursor.position += self._batch_size
            ahead.key = cursor.position, edition
            return batch

    def close(self) -> None:
        """Stop reading ahead, as dropping the iterator does."""
        self._ahead = Ahead()

    def __repr__(self) -> str:
        return f"<endless batches of {self._batch_size}>"


class EpochIterator(BatchIterator):
    def __len__(self) -> int:
        """The batches of this pass: for a resumed epoch, those that were left."""
        return max(-(-(self._stop - self._start) // self._batch_size), 0)

    def __repr__(self) -> str:
        return f"<epoch of {len(self)} batches of {self._batch_size}>"
