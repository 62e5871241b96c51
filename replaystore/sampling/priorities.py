"""A weight for each item of a sampler, which stays with its (episode_id, t) when the items change."""

from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array, Floats, Ints
from replaystore._jit import kernel
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.batch.index import ItemIndex
from replaystore.sampling.sum_tree import SumTree
from replaystore.storage.columns.base import run_rows


class Weighted(NamedTuple):
    """Priorities, and the weights that are drawn by. Both are kept, since alpha = 0 cannot be undone."""

    priorities: Floats
    weights: Floats  # priorities ** alpha


class Largest(NamedTuple):
    priority: float
    weight: float


class _Change(NamedTuple):
    leaves: Ints
    values: Weighted
    batcher: BatchBuilder
    first_leaf: int
    largest: Largest


class PriorityTree:
    """Item k of `batcher` is at leaf (first_leaf + k) % capacity, so a refresh touches only what came and went.

    It is not safe in two threads at once, and its item numbers hold for its own `batcher` alone. A change is noted
    before it is made, so one that was interrupted is finished by `following` or `copy`. Call one of them first.
    """

    def __init__(
        self,
        batcher: BatchBuilder,
        alpha: float,
        values: Weighted,
        largest: Largest,
        capacity: int = 0,
        first_leaf: int = 0,
    ) -> None:
        self.batcher, self.alpha, self.largest, self.first_leaf = batcher, alpha, largest, first_leaf
        count = len(values.weights)
        self.capacity = capacity or count + count // 2
        self._priorities, weights = (np.roll(np.pad(part, (0, self.capacity - count)), first_leaf) for part in values)
        self._tree = SumTree(weights)
        self._unfinished: _Change | None = None

    def _arguments(self) -> tuple[BatchBuilder, float, Weighted, Largest, int, int]:
        self._finish()
        return self.batcher, self.alpha, self.values(), self.largest, self.capacity, self.first_leaf

    def __reduce__(self) -> tuple[Any, ...]:
        return PriorityTree, self._arguments()

    def copy(self) -> "PriorityTree":
        return PriorityTree(*self._arguments())

    def _change(self, change: _Change) -> None:
        self._unfinished = change
        self._finish()

    def _finish(self) -> None:
        """Doing this twice does no harm."""
        change = self._unfinished
        if change is not None:
            _scatter(self._priorities, change.leaves, change.values.priorities)
            self._tree.set(change.leaves, change.values.weights)
            self.batcher, self.first_leaf, self.largest = change.batcher, change.first_leaf, change.largest
            self._unfinished = None

    def _leaves(self, items: Ints) -> Ints:
        return _turned(items, self.first_leaf, self.capacity)

    def values(self) -> Weighted:
        leaves = self._leaves(np.arange(len(self.batcher)))
        return Weighted(self._priorities[leaves], self._tree.leaves[leaves])

    def with_alpha(self, alpha: float) -> "PriorityTree":
        """A replacement for this object, with which it shares the priorities."""
        new = object.__new__(PriorityTree)
        vars(new).update(vars(self))
        new.alpha = alpha
        new._tree = self._tree.emptied()
        weights = new._tree.leaves
        stop = self.first_leaf + len(self.batcher)
        for run in (slice(self.first_leaf, stop), slice(max(stop - self.capacity, 0))):
            np.power(self._priorities[run], alpha, out=weights[run])
        new._tree.sum_anew()
        new.largest = Largest(self.largest.priority, max(self.largest.priority**alpha, float(weights.max())))
        return new

    def following(self, batcher: BatchBuilder) -> "PriorityTree":
        """These priorities, for a refreshed sampler. New items get the largest so far."""
        self._finish()
        old, new = self.batcher.numbering, batcher.numbering
        if new is old:
            self.batcher = batcher
            return self
        gone = new.dropped - old.dropped
        if new.lineage is not old.lineage or gone < 0 or not 0 <= len(old) - gone <= len(new) <= self.capacity:
            _, before, after = np.intersect1d(old.spans.rows, new.spans.rows, True, return_indices=True)
            sources, targets = _items_of(old, before), _items_of(new, after)
            values = Weighted(*(np.full(len(new), largest) for largest in self.largest))
            for part, kept in zip(values, self.values(), strict=True):
                part[targets] = kept[sources]
            return PriorityTree(batcher, self.alpha, values, self.largest)
        added = np.arange(len(old), gone + len(new))
        leaves = self._leaves(np.concatenate([np.arange(gone), added]))
        values = Weighted(*(np.repeat([0.0, largest], [gone, len(added)]) for largest in self.largest))
        self._change(_Change(leaves, values, batcher, (self.first_leaf + gone) % self.capacity, self.largest))
        return self

    def draw(self, units: Floats) -> tuple[Ints, Floats]:
        """An item for each number in [0, 1), and its weight."""
        leaves = self._tree.draw(units)
        items = (leaves - self.first_leaf) % self.capacity
        # No weight lies past the last item. This is only a guard, because kernels check no bounds.
        return np.minimum(items, len(self.batcher) - 1), self._tree.leaves[leaves]

    def set(self, indices: Ints, ids: Ints, times: Ints, priorities: Floats) -> None:
        """`indices` are where the items were when they were drawn. Items that have gone since are ignored."""
        indices = np.minimum(np.maximum(indices, 0), len(self.batcher) - 1)
        if not self._are(indices, ids, times).all():
            indices = self._search(ids, times)
            there = self._are(indices, ids, times)
            indices, priorities = indices[there], priorities[there]
        weights = priorities**self.alpha
        largest = Largest(_largest(priorities, self.largest.priority), _largest(weights, self.largest.weight))
        values = Weighted(priorities, weights)
        self._change(_Change(self._leaves(indices), values, self.batcher, self.first_leaf, largest))

    def _are(self, indices: Ints, ids: Ints, times: Ints) -> Array:
        places = self.batcher.locate(indices)
        same: Array = (places.episode_id == ids) & (places.first_t + places.t == times)
        return same

    def _search(self, ids: Ints, times: Ints) -> Ints:
        """For each (id, t), the only item that it can be."""
        numbering = self.batcher.numbering
        known, totals = numbering.spans.ids, numbering.totals - numbering.dropped
        order = np.argsort(known, kind="stable")
        spans = order[np.minimum(np.searchsorted(known, ids, sorter=order), len(known) - 1)]
        low: Ints = np.minimum(totals[spans], totals[-1] - 1)
        high = np.maximum(totals[spans + 1] - 1, low)
        while (low < high).any():
            middle = (low + high + 1) // 2
            places = self.batcher.locate(middle)
            early = places.first_t + places.t <= times
            low, high = np.where(early, middle, low), np.where(early, high, np.maximum(middle - 1, low))
        return low


def _items_of(numbering: ItemIndex, spans: Ints) -> Ints:
    return run_rows(numbering.totals[spans] - numbering.dropped, np.diff(numbering.totals)[spans])


@kernel
def _turned(items: Ints, first_leaf: int, capacity: int) -> Ints:
    leaves = np.empty(len(items), np.int64)
    for i in range(len(items)):
        leaves[i] = (items[i] + first_leaf) % capacity
    return leaves


@kernel
def _largest(values: Floats, least: float) -> float:
    for value in values:
        least = max(least, value)
    return least


@kernel
def _scatter(target: Floats, places: Ints, values: Floats) -> None:
    """Where a place is named twice, the last value stands, as in the tree."""
    for i in range(len(places)):
        target[places[i]] = values[i]
