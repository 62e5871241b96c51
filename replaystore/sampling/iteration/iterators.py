"""The iterators that `batches` and `epoch` return."""

import warnings
from _thread import RLock
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from replaystore._attributes import Guarded
from replaystore._interrupts import refuse_reentry
from replaystore.sampling.iteration.batch_sources import Batch, BatchSource

# Makes the batches of (source, start, stop, batch_size), in threads or in worker processes.
Runner = Callable[[BatchSource, int, int, int], Iterator[Batch]]
ENDLESS = 2**62
NO_BATCHES: Iterator[Batch] = iter(())


class MixState(NamedTuple):
    """The weights that a `Mix` last used in a pass, and the offset that it adds to each source's position."""

    weights: tuple[float, ...]
    offsets: tuple[int, ...]


@dataclass
class Cursor:
    """The position of a pass. It counts the items that were handed out, never those that were read ahead."""

    position: int = 0
    finished: bool = False
    mixing: MixState | None = None  # None until the weights of a `Mix` are changed


@dataclass(slots=True)
class Prefetched:
    """Batches that were made ahead. They are valid only while `key` matches the position and the revision."""

    batches: Iterator[Batch] = NO_BATCHES
    key: object = None
    source: BatchSource | None = None
    group_size: int = 1  # how many batches `sample` makes together next


class HasLock(Protocol):
    _lock: RLock


@dataclass(eq=False, repr=False)
class BatchIterator(Guarded, Iterator[Batch]):
    """Hands out a sampler's batches. Those read ahead are dropped when the sampler changes, as after a refresh.

    Threads may share the iterator and its sampler. The sampler's lock guards the cursor.
    """

    _sampler: HasLock
    _cursor: Cursor
    _revision: Callable[[], object]
    _make_source: Callable[[], BatchSource]
    _run: Runner
    _batch_size: int
    _stop: int

    def __post_init__(self) -> None:
        self._start = self._cursor.position
        self._prefetched = Prefetched()

    def __iter__(self) -> Self:
        if self._cursor.finished:
            warnings.warn("This epoch is over, so the loop is empty. Call epoch(...) again for each.", stacklevel=2)
        return self

    def __next__(self) -> Batch:
        lock = self._sampler._lock
        refuse_reentry(lock, "This sampler")
        with lock:
            cursor, prefetched = self._cursor, self._prefetched
            revision = self._revision()
            if cursor.position >= self._stop:
                cursor.finished = True
                self.close()
                raise StopIteration
            is_valid = prefetched.key == (cursor.position, revision)
            prefetched.key = None  # after an error, the next call tries the same batch again
            if not is_valid:
                prefetched.batches = self._run(self._make_source(), cursor.position, self._stop, self._batch_size)
            batch = next(prefetched.batches)
            cursor.position += self._batch_size
            prefetched.key = cursor.position, revision
            return batch

    def close(self) -> None:
        """Stop reading ahead, as dropping the iterator does."""
        self._prefetched = Prefetched()

    def __repr__(self) -> str:
        return f"<endless batches of {self._batch_size}>"


class EpochIterator(BatchIterator):
    def __len__(self) -> int:
        """The number of batches in this pass. For a resumed epoch, the number that was left."""
        return max(-(-(self._stop - self._start) // self._batch_size), 0)

    def __repr__(self) -> str:
        return f"<epoch of {len(self)} batches of {self._batch_size}>"
