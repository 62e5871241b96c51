"""A feed is a sampler in one order: any stretch of its positions, as rows or as batches."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._nesting import nest
from replaystore.errors import InvalidValueError
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.batch.gather import Reader
from replaystore.sampling.iteration import block_reader, orders

Batch = dict[str, Any]
_GROUP_BYTES = 4 << 20  # batches are made together up to about this size, which spreads the cost of Python over them
_GROUP_ROWS = 8192


@dataclass(frozen=True)
class IterationSpec:
    """How a pass goes through the items."""

    shuffle: bool | str = True
    epoch: int | None = None  # None for an endless pass
    rank: int = 0
    world_size: int = 1
    block_items: int | None = None
    pool_blocks: int | None = None


@cache
def _keep_freed_memory() -> None:
    """Free one large block, which is never touched.

    Batches come and go by the megabyte. Until glibc has seen a larger block freed, it hands such memory back to the
    system at once, and faults it in again for the next batch.
    """
    np.empty(31 << 20, np.uint8)


class BatchSource(ABC):
    """The user's functions are called once for each batch, and not before it is asked for unless it is read ahead."""

    calls_back: bool
    singly: bool  # whether that keeps batches from being made together
    batch_bytes = 0  # of the first batch made

    @abstractmethod
    def rows(self, start: int, count: int) -> dict[str, Array]:
        """One flat batch of the items at these positions."""

    def _together(self, start: int, count: int, batch_size: int) -> Iterator[Batch]:
        return _split(nest(self.rows(start, count * batch_size)), count)

    def group_size(self, batch_size: int) -> int:
        """How many batches are best made together."""
        return max(min(_GROUP_BYTES // self.batch_bytes, _GROUP_ROWS // batch_size), 1) if self.batch_bytes else 1

    def batches(self, start: int, stop: int, batch_size: int) -> Iterator[Batch]:
        """Positions [start, stop), all read now. Batches made together are slices of the same arrays."""
        count = 0 if self.singly else (stop - start) // batch_size
        together = self._together(start, count, batch_size) if count > 1 else ()
        rest = range(start + count * batch_size if count > 1 else start, stop, batch_size)
        return itertools.chain(together, [self._alone(at, min(batch_size, stop - at)) for at in rest])

    def _alone(self, start: int, count: int) -> Batch:
        flat = self.rows(start, count)
        self.batch_bytes = self.batch_bytes or sum(values.nbytes for values in flat.values())
        return nest(flat)

    def joined(self, start: int, stop: int, batch_size: int) -> Batch:
        """The rows of `batches`, as one batch."""
        if not self.calls_back:
            return nest(self.rows(start, stop - start))
        parts = [self.rows(at, min(batch_size, stop - at)) for at in range(start, stop, batch_size)]
        return nest({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})


def _split(tree: Batch, count: int) -> Iterator[Batch]:
    keys = list(tree)
    parts = [_split(v, count) if isinstance(v, dict) else v.reshape(count, -1, *v.shape[1:]) for v in tree.values()]
    return (dict(zip(keys, values)) for values in zip(*parts))  # noqa: B905 (equal by construction, and hot)


class ItemBatchSource(BatchSource):
    def __init__(self, batcher: BatchBuilder, reader: Reader, name: int, way: IterationSpec) -> None:
        self._batcher, self._reader, self.calls_back = batcher, reader, batcher.recipe.calls_back
        _keep_freed_memory()
        self.singly = batcher.recipe.plans_by_calling_back
        self._order: orders.Order
        self._pools = None
        shared = (name, len(batcher), way.rank, way.world_size)
        if way.shuffle == "blocks":
            if len(batcher) < way.world_size:
                raise InvalidValueError(f"{way.world_size} ranks cannot share blocks of {len(batcher)} items.")
            as_built = batcher.with_items(batcher.recipe.first_items)  # so that a new n_step does not change the order
            self._order = orders.Blocks(
                *shared, *block_reader.default_sizes(as_built, way.block_items, way.pool_blocks)
            )
            stop = None if way.epoch is None else len(batcher) // way.world_size
            self._pools, self._reader = block_reader.reader_for(batcher, self._order, stop), Reader(watch=False)
        elif not way.shuffle:
            self._order = orders.Stored(*shared)
        else:
            self._order = orders.Uniform(*shared) if way.epoch is None else orders.Shuffled(*shared)

    def _items(self, start: int, count: int) -> tuple[Ints, Ints]:
        if self._pools is not None:
            self._pools.reach(start, start + count)
        return self._order(start, count)

    def rows(self, start: int, count: int) -> dict[str, Array]:
        return self._batcher.make(*self._items(start, count), self._reader)

    def _together(self, start: int, count: int, batch_size: int) -> Iterator[Batch]:
        flat, rewards = self._batcher.read(*self._items(start, count * batch_size), self._reader)
        batches = _split(nest(flat), count)
        if rewards is None:
            return batches
        starts = range(0, count * batch_size, batch_size)
        return (batch | {"rewards": rewards.of(at, at + batch_size)} for at, batch in zip(starts, batches, strict=True))
