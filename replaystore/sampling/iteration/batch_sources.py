"""A `BatchSource` is a sampler with one order. It makes the batches for any range of positions."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._nesting import nest
from replaystore.errors import InvalidValueError
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.batch.deriving import PendingBatch
from replaystore.sampling.batch.gather import Gatherer
from replaystore.sampling.iteration import block_reader, orders

Batch = dict[str, Any]
_GROUP_BYTES = 4 << 20  # batches are made in groups of up to about this size, to amortise Python's overhead
_GROUP_ROWS = 8192


@dataclass(frozen=True)
class IterationSpec:
    """How a pass goes through the items. The names of these fields are keys of saved states."""

    shuffle: bool | str = True
    epoch: int | None = None  # None for an endless pass
    rank: int = 0
    world_size: int = 1
    block_items: int | None = None
    pool_blocks: int | None = None


@cache
def keep_freed_memory() -> None:
    """Allocate and free one large block, untouched, to raise glibc's mmap and trim thresholds.

    Otherwise glibc returns each batch's memory to the system when it is freed, and the next batch faults it in again.
    """
    np.empty(31 << 20, np.uint8)


class BatchSource(ABC):
    """The user's functions are called once for each batch, even when several batches are read as a group."""

    runs_user_code: bool
    one_batch_at_a_time: bool  # whether the user's code prevents groups, and must stay in one thread
    is_live = False  # whether the items change, so that no batch may be made before it is asked for
    batch_bytes = 0  # of the first batch made
    read_bytes = 0  # the least that an item decodes, which can be far more than it adds to a batch

    @abstractmethod
    def rows(self, start: int, count: int) -> dict[str, Array]:
        """One flat batch of the items at these positions."""

    def _make_group(self, start: int, count: int, batch_size: int) -> Iterator[Batch]:
        return _split(nest(self.rows(start, count * batch_size)), count)

    def group_size(self, batch_size: int) -> int:
        """How many batches to make as one group."""
        if not self.batch_bytes:
            return 1
        size = max(self.batch_bytes, batch_size * self.read_bytes)
        return max(min(_GROUP_BYTES // size, _GROUP_ROWS // batch_size), 1)

    def batches(self, start: int, stop: int, batch_size: int) -> Iterator[Batch]:
        """The batches of positions [start, stop), all read now. Those of a group are slices of the same arrays."""
        count = 0 if self.one_batch_at_a_time else (stop - start) // batch_size
        group: Iterable[Batch] = ()
        if count > 1:
            group = self._make_group(start, count, batch_size)
            start += count * batch_size
        rest = []
        for at in range(start, stop, batch_size):
            flat = self.rows(at, min(batch_size, stop - at))
            self.batch_bytes = self.batch_bytes or sum(map(_size, flat.values()))
            rest.append(nest(flat))
        return itertools.chain(group, rest)

    def concatenated(self, start: int, stop: int, batch_size: int) -> Batch:
        """The same rows as `batches` gives, concatenated into one batch."""
        if not self.runs_user_code:
            return nest(self.rows(start, stop - start))
        parts = [self.rows(at, min(batch_size, stop - at)) for at in range(start, stop, batch_size)]
        return nest({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})


def _size(values: Array) -> int:
    """The bytes of an array. NumPy keeps the characters of text outside it."""
    return values.nbytes + (int(np.strings.str_len(values).sum()) if values.dtype.kind == "T" else 0)


def _split(tree: Batch, count: int) -> Iterator[Batch]:
    keys = list(tree)
    parts = [_split(v, count) if isinstance(v, dict) else v.reshape(count, -1, *v.shape[1:]) for v in tree.values()]
    return (dict(zip(keys, values)) for values in zip(*parts))  # noqa: B905 (equal by construction, and hot)


class ItemBatchSource(BatchSource):
    """The batches of one `BatchBuilder`, in the order that `spec` asks for."""

    def __init__(self, builder: BatchBuilder, gatherer: Gatherer, stream_id: int, spec: IterationSpec) -> None:
        keep_freed_memory()
        self._builder, self._gatherer = builder, gatherer
        self.runs_user_code = builder.config.runs_user_code
        self.read_bytes = builder.read_bytes
        self.one_batch_at_a_time = builder.config.terminates_before_planning
        self._order: orders.Order
        self._block_reader = None
        order_arguments = (stream_id, len(builder), spec.rank, spec.world_size)
        if spec.shuffle == "blocks":
            if len(builder) < spec.world_size:
                raise InvalidValueError(f"{spec.world_size} ranks cannot share blocks of {len(builder)} items.")
            initial = builder.with_items(builder.config.initial_items)  # so that a new n_step does not change the order
            sizes = block_reader.default_sizes(initial, spec.block_items, spec.pool_blocks)
            self._order = orders.Blocks(*order_arguments, *sizes)
            stop = None if spec.epoch is None else len(builder) // spec.world_size
            self._block_reader = block_reader.reader_for(builder, self._order, stop)
            self._gatherer = Gatherer(prefetch=False)  # the block reader prefetches instead
        elif not spec.shuffle:
            self._order = orders.Sequential(*order_arguments)
        else:
            self._order = orders.Order(*order_arguments) if spec.epoch is None else orders.Shuffled(*order_arguments)

    def _items(self, start: int, count: int) -> tuple[Ints, Ints]:
        if self._block_reader is not None:
            self._block_reader.prefetch(start, start + count)
        return self._order(start, count)

    def rows(self, start: int, count: int) -> dict[str, Array]:
        return self._builder.make(*self._items(start, count), self._gatherer)

    def batches(self, start: int, stop: int, batch_size: int) -> Iterator[Batch]:
        """Without `derive`, reward functions run when a batch is asked for, so never in two threads at once."""
        if not (self.runs_user_code and self.batch_bytes) or self.one_batch_at_a_time or self._builder.config.derive:
            return super().batches(start, stop, batch_size)
        count, rest = divmod(stop - start, batch_size)
        whole = self._make_group(start, count, batch_size) if count else ()
        return itertools.chain(whole, self._make_group(stop - rest, 1, rest) if rest else ())

    def _make_group(self, start: int, count: int, batch_size: int) -> Iterator[Batch]:
        if not self.runs_user_code:
            return super()._make_group(start, count, batch_size)
        flat, pending = self._builder.read(*self._items(start, count * batch_size), self._gatherer)
        starts = range(0, count * batch_size, batch_size)  # what is pending runs when its batch is asked for
        if isinstance(pending, PendingBatch):
            return (nest(pending.finish(at, at + batch_size)) for at in starts)
        batches = _split(nest(flat), count)
        if pending is None:
            return batches
        return (batch | pending.finish(at, at + batch_size) for batch, at in zip(batches, starts, strict=True))
