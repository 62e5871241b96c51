"""Orders. An order is a pure function from positions to item numbers and random keys, for one rank.

So resuming needs only a position, reading ahead evaluates later positions, and no permutation is held in memory.
"""

from dataclasses import dataclass

import numpy as np

from replaystore._arrays import Ints
from replaystore._jit import kernel
from replaystore.sampling import rng


@dataclass(frozen=True)
class Order:
    """The base order is uniform, with replacement. The other orders keep its keys and replace its item numbers."""

    stream_id: int  # the same for all ranks
    items: int
    rank: int
    world_size: int

    def __call__(self, start: int, count: int) -> tuple[Ints, Ints]:
        return rng.uniform(self.stream_id ^ self.rank, start, count, self.items)

    def _global_positions(self, start: int, count: int) -> Ints:
        """This rank's positions in the sequence that all ranks share."""
        return np.arange(start, start + count) * self.world_size + self.rank


class Sequential(Order):
    """In the stored order, starting again at the end."""

    def __call__(self, start: int, count: int) -> tuple[Ints, Ints]:
        return self._global_positions(start, count) % self.items, super().__call__(start, count)[1]


class Shuffled(Order):
    """A random permutation: each item once."""

    def __call__(self, start: int, count: int) -> tuple[Ints, Ints]:
        indices = rng.permuted(self.stream_id, self._global_positions(start, count), self.items)
        return indices, super().__call__(start, count)[1]


@dataclass(frozen=True)
class Blocks(Order):
    """A block shuffle: each item once per cycle, in an order that reads the disk in long runs.

    A cycle rotates the items by a random amount, cuts them into blocks, shuffles the blocks and groups them into pools
    of equal size. It then visits the pools in turn, and each pool's items in random order. Each rank takes its own
    contiguous part of the cycle, and so reads its own pools.
    """

    block_items: int
    pool_blocks: int

    @property
    def _rank_items(self) -> int:
        return self.items // self.world_size

    @property
    def _pool_items(self) -> int:
        blocks = -(-self.items // self.block_items)
        pools = -(-blocks // self.pool_blocks)
        return -(-blocks // pools) * self.block_items

    def pool_at(self, position: int) -> tuple[int, int, int]:
        """The cycle and the pool at a position, and the position at which the next pool starts."""
        cycle, within = divmod(position, self._rank_items)
        pool, offset = divmod(self.rank * self._rank_items + within, self._pool_items)
        return cycle, pool, position + min(self._pool_items - offset, self._rank_items - within)

    def __call__(self, start: int, count: int) -> tuple[Ints, Ints]:
        parts = []
        position = start
        while position < start + count:
            cycle, pool, stop = self.pool_at(position)
            stop = min(stop, start + count)
            pool_start = pool * self._pool_items
            in_cycle = self.rank * self._rank_items + position % self._rank_items
            offsets = np.arange(stop - position) + (in_cycle - pool_start)
            size = min(self._pool_items, self.items - pool_start)
            offsets = rng.permuted(rng.stream(self.stream_id, cycle, pool), offsets, size)
            parts.append(_items_in_pool(offsets, self._block_starts(cycle, pool), self.block_items, self.items))
            position = stop
        return np.concatenate(parts), super().__call__(start, count)[1]

    def _block_starts(self, cycle: int, pool: int) -> Ints:
        """The first item of each block of a pool. Only the last block of the last pool can be short."""
        stream_id = rng.stream(self.stream_id, cycle)
        full_blocks = self.items // self.block_items
        slots = np.arange(pool * self._pool_items, min((pool + 1) * self._pool_items, self.items), self.block_items)
        slots //= self.block_items
        slots[slots < full_blocks] = rng.permuted(stream_id, slots[slots < full_blocks], full_blocks)
        starts: Ints = (slots * self.block_items + stream_id % self.items) % self.items
        return starts

    def runs(self, cycle: int, pool: int) -> list[tuple[int, int]]:
        """The items of a pool, as ranges in stored order."""
        runs: list[tuple[int, int]] = []
        left = self.items - pool * self._pool_items
        for start in self._block_starts(cycle, pool).tolist():
            stop = start + min(self.block_items, left)
            left -= self.block_items
            runs += [(start, stop)] if stop <= self.items else [(start, self.items), (0, stop - self.items)]
        return sorted(runs)


@kernel
def _items_in_pool(offsets: Ints, starts: Ints, block_items: int, items: int) -> Ints:
    """The items at these offsets of a pool whose blocks begin at `starts`, and may wrap round the end."""
    out = np.empty_like(offsets)
    for i in range(len(offsets)):
        block = np.int64(np.uint64(offsets[i]) // np.uint64(block_items))
        item = starts[block] + offsets[i] - block * block_items
        out[i] = item - items if item >= items else item
    return out
