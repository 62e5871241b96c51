"""`Loop`, the interface for loaders outside this package, which make batches with a `Runner` of their own."""

from collections.abc import Iterator
from typing import NamedTuple

from replaystore.sampling.base import Shuffle
from replaystore.sampling.iteration.batch_sources import Batch, IterationSpec
from replaystore.sampling.iteration.iterators import Runner
from replaystore.sampling.mix import Mix
from replaystore.sampling.prioritized import Prioritized
from replaystore.sampling.sampler import Sampler


class Loop(NamedTuple):
    """A sampler, and the arguments of its `batches` or `epoch`."""

    sampler: Sampler | Mix | Prioritized  # with `epoch`, only a `Sampler`
    batch_size: int
    epoch: bool
    shuffle: Shuffle
    drop_last: bool
    block_items: int | None
    pool_blocks: int | None

    def checked_spec(self, rank: int, world_size: int) -> IterationSpec:
        sampler = self.sampler._sampler if isinstance(self.sampler, Prioritized) else self.sampler
        epoch = sampler._epochs if self.epoch else None
        return sampler._iteration_spec(self.shuffle, epoch, rank, world_size, self.block_items, self.pool_blocks)

    def start(self, run: Runner, rank: int, world_size: int) -> Iterator[Batch]:
        if isinstance(self.sampler, Prioritized):
            return self.sampler.batches(self.batch_size, rank=rank, world_size=world_size)
        spec = self.checked_spec(rank, world_size)
        if self.epoch and isinstance(self.sampler, Sampler):
            return self.sampler._epoch(self.batch_size, spec, self.drop_last, run)
        return self.sampler._batches(self.batch_size, spec, run)

    def batches_per_epoch(self, world_size: int) -> int:
        assert isinstance(self.sampler, Sampler)
        return len(range(0, self.sampler._epoch_stop(self.batch_size, self.drop_last, world_size), self.batch_size))
