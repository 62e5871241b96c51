"""An order is a pure function from positions to item numbers and random keys, for one rank.

So resuming is one integer, reading ahead evaluates later positions, and no order takes memory.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from replaystore._arrays import Ints
from replaystore.sampling import rng


@dataclass(frozen=True)
class Order(ABC):
    name: int  # of the stream of draws; the same for all ranks
    items: int
    rank: int
    world_size: int

    @abstractmethod
    def __call__(self, start: int, count: int) -> tuple[Ints, Ints]: ...

    def _draw(self, start: int, count: int) -> tuple[Ints, Ints]:
        return rng.uniform(self.name ^ self.rank, start, count, self.items)

    def _interleaved(self, start: int, count: int) -> Ints:
        """This rank's positions among those of all ranks."""
        return np.arange(start, start + count) * self.world_size + self.rank


class Uniform(Order):
    """With replacement, for ever."""

    def __call__(self, start: int, count: int) -> tuple[Ints, Ints]:
        return self._draw(start, count)


class Stored(Order):
    """In the stored order, and round again."""

    def __call__(self, start: int, count: int) -> tuple[Ints, Ints]:
        return self._interleaved(start, count) % self.items, self._draw(start, count)[1]


class Shuffled(Order):
    """Each item once."""

    def __call__(self, start: int, count: int) -> tuple[Ints, Ints]:
        return rng.permuted(self.name, self._interleaved(start, count), self.items), self._draw(start, count)[1]


@dataclass(frozen=True)
class Blocks(Order):
    """Each item once a lap, such that the disk is read in long runs.

    A lap turns the items round by a random amount, cuts them into blocks, shuffles the blocks and deals them into
    pools of equal size. It then goes through the pools, and through each pool's items in random order. Each rank takes
    its own stretch of the lap, and so reads its own pools.
    """

    block_items: int
    pool_blocks: int

    @property
    def _share(self) -> int:
        return self.items // self.world_size

    @property
    def _pool_items(self) -> int:
        blocks = -(-self.items // self.block_items)
        pools = -(-blocks // self.pool_blocks)
        return -(-blocks // pools) * self.block_items

    def pool_at(self, position: int) -> tuple[int, int, int]:
        """The lap and the pool at a position, and the position at which the next pool starts."""
        lap, within = divmod(position, self._share)
        pool, offset = divmod(self.rank * self._share + within, self._pool_items)
        return lap, pool, position + min(self._pool_items - offset, self._share - within)

    def __call__(self, start: int, count: int) -> tuple[Ints, Ints]:
        parts, at = [], start
        while at < start + count:
            lap, pool, stop = self.pool_at(at)
            first, stop = pool * self._pool_items, min(stop, start + count)
            offsets = np.arange(stop - at) + (self.rank * self._share + at % self._share - first)
            size = min(self._pool_items, self.items - first)
            offsets = rng.permuted(rng.stream(self.name, lap, pool), offsets, size)
            parts.append(rng.in_blocks(offsets, self._block_starts(lap, pool), self.block_items, self.items))
            at = stop
        return np.concatenate(parts), self._draw(start, count)[1]

    def _block_starts(self, lap: int, pool: int) -> Ints:
        """The first item of each block of a pool. The one short block is the last of the last pool."""
        name, whole = rng.stream(self.name, lap), self.items // self.block_items
        slots = np.arange(pool * self._pool_items, min((pool + 1) * self._pool_items, self.items), self.block_items)
        slots //= self.block_items
        slots[slots < whole] = rng.permuted(name, slots[slots < whole], whole)
        starts: Ints = (slots * self.block_items + name % self.items) % self.items
        return starts

    def runs(self, lap: int, pool: int) -> list[tuple[int, int]]:
        """The items of a pool, as ranges in stored order."""
        runs: list[tuple[int, int]] = []
        left = self.items - pool * self._pool_items
        for start in self._block_starts(lap, pool).tolist():
            stop, left = start + min(self.block_items, left), left - self.block_items
            runs += [(start, stop)] if stop <= self.items else [(start, self.items), (0, stop - self.items)]
        return sorted(runs)
