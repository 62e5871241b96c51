"""The priorities of a sampler's items. Each stays with its (episode_id, t) when a refresh renumbers the items."""

from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array, Floats, Ints
from replaystore._jit import kernel, prefetch
from replaystore.dataset import can_refresh
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.batch.index import ItemIndex
from replaystore.sampling.item_names import ItemNames
from replaystore.sampling.sum_tree import SumTree
from replaystore.storage.columns.base import run_rows

_BLOCK_ITEMS = 1 << 16


class PriorityValues(NamedTuple):
    """Priorities and their sampling weights. Both are kept, since weights at alpha = 0 do not give the priorities."""

    priorities: Floats
    weights: Floats  # priorities ** alpha


class MaxPriority(NamedTuple):
    priority: float
    weight: float


def carried_over(values: PriorityValues, largest: MaxPriority, positions: Ints) -> PriorityValues:
    """The values at these positions. A new item, whose position is -1, gets the largest."""
    return PriorityValues(*(np.append(part, new)[positions] for part, new in zip(values, largest, strict=True)))


def item_names(builder: BatchBuilder) -> ItemNames:
    names = np.empty((2, len(builder)), np.int64)
    for start in range(0, len(builder), _BLOCK_ITEMS):
        block = slice(start, min(start + _BLOCK_ITEMS, len(builder)))
        locs = builder.locate(np.arange(block.start, block.stop))
        names[:, block] = locs.episode_id, locs.first_t + locs.t
    return ItemNames(*names)


def as_bytes(indices: Ints, ids: Ints, times: Ints) -> tuple[bytes, bytes, bytes]:
    """Items in a form that is quick to compare. An update is mostly for the latest batch, which needs no search."""
    return indices.tobytes(), ids.tobytes(), times.tobytes()


class _Change(NamedTuple):
    leaves: Ints
    values: PriorityValues
    builder: BatchBuilder
    first_leaf: int
    largest: MaxPriority


class PriorityTree:
    """A sum tree used as a ring: item k of `builder` is at leaf (first_leaf + k) % capacity.

    So a refresh touches only the evicted and the added items. The tree is not thread-safe, and its item numbers are
    valid only for its own `builder`. Each change is recorded before it is applied, so that `refreshed` or a copy can
    finish a change that a signal interrupted. Call `refreshed` before any other method.
    """

    def __init__(
        self,
        builder: BatchBuilder,
        alpha: float,
        values: PriorityValues,
        largest: MaxPriority,
        capacity: int = 0,
        first_leaf: int = 0,
    ) -> None:
        self.builder, self.first_leaf = builder, first_leaf
        self.alpha, self.largest = alpha, largest
        count = len(values.weights)
        self.capacity = capacity or count + count // 2
        self._priorities, weights = (np.roll(np.pad(part, (0, self.capacity - count)), first_leaf) for part in values)
        self._tree = SumTree(self.capacity)
        self._tree.leaves[:] = weights
        self._tree.rebuild()
        self._pending: _Change | None = None
        self.drawn: object = None  # the item index of the latest batch, and `as_bytes` of its items

    def __reduce__(self) -> tuple[Any, ...]:
        """`copy.copy` uses this too, so a copy shares no arrays."""
        self._apply_pending()
        return PriorityTree, (self.builder, self.alpha, self.values(), self.largest, self.capacity, self.first_leaf)

    def _apply(self, change: _Change) -> None:
        self._pending = change
        self._apply_pending()

    def _apply_pending(self) -> None:
        """Apply the recorded change, if there is one. This is idempotent."""
        change = self._pending
        if change is not None:
            _scatter(self._priorities, change.leaves, change.values.priorities)
            self._tree.set(change.leaves, change.values.weights)
            self.builder, self.first_leaf, self.largest = change.builder, change.first_leaf, change.largest
            self._pending = None

    def _leaves(self, items: Ints) -> Ints:
        return (items + self.first_leaf) % self.capacity

    def values(self) -> PriorityValues:
        leaves = self._leaves(np.arange(len(self.builder)))
        return PriorityValues(self._priorities[leaves], self._tree.leaves[leaves])

    def saved(self) -> tuple[ItemNames, PriorityValues]:
        return item_names(self.builder), self.values()

    def with_alpha(self, alpha: float) -> "PriorityTree":
        """A tree with another `alpha`. It shares this tree's priorities, so use only the new tree afterwards."""
        new = object.__new__(PriorityTree)
        vars(new).update(vars(self))
        new.alpha = alpha
        new._tree = SumTree(self.capacity)
        weights = new._tree.leaves
        stop = self.first_leaf + len(self.builder)
        for run in (slice(self.first_leaf, stop), slice(max(stop - self.capacity, 0))):
            np.power(self._priorities[run], alpha, out=weights[run])
        new._tree.rebuild()
        new.largest = MaxPriority(self.largest.priority, max(self.largest.priority**alpha, float(weights.max())))
        return new

    def refreshed(self, builder: BatchBuilder) -> "PriorityTree":
        """This tree, updated or rebuilt for a refreshed sampler. New items get the largest priority so far."""
        self._apply_pending()
        old, new = self.builder.item_index, builder.item_index
        if new is old:
            self.builder = builder
            return self
        evicted = new.dropped - old.dropped
        if new.lineage is not old.lineage or evicted < 0 or not 0 <= len(old) - evicted <= len(new) <= self.capacity:
            # The items were renumbered, or no longer fit. Copy the priorities of the episodes that remain.
            before = after = np.arange(len(new.spans))  # for fixed episodes, whose ids may repeat
            if can_refresh(builder.data):
                _, before, after = np.intersect1d(old.spans.ids, new.spans.ids, True, return_indices=True)
            same = old.spans.steps[before] == new.spans.steps[after]  # the items of a trimmed episode count as new
            same &= np.diff(old.totals)[before] == np.diff(new.totals)[after]  # another ending can change their number
            before, after = before[same], after[same]
            sources, targets = _items_in_spans(old, before), _items_in_spans(new, after)
            in_both = (sources < len(old)) & (targets < len(new))  # the last sequences may not fit in one
            sources, targets = sources[in_both], targets[in_both]
            values = PriorityValues(*(np.full(len(new), largest) for largest in self.largest))
            for part, kept in zip(values, self.values(), strict=True):
                part[targets] = kept[sources]
            return PriorityTree(builder, self.alpha, values, self.largest)
        added = np.arange(len(old), evicted + len(new))
        leaves = self._leaves(np.concatenate([np.arange(evicted), added]))
        values = PriorityValues(*(np.repeat([0.0, largest], [evicted, len(added)]) for largest in self.largest))
        self._apply(_Change(leaves, values, builder, (self.first_leaf + evicted) % self.capacity, self.largest))
        return self

    def draw(self, units: Floats) -> tuple[Ints, Floats]:
        """An item for each number in [0, 1), and the least weight of those items over its own."""
        drawn, ratios = self._tree.draw(units)
        _leaves_to_items(drawn, self.first_leaf, self.capacity, len(self.builder))
        return drawn, ratios

    def set(self, indices: Ints, ids: Ints, times: Ints, priorities: Floats) -> None:
        """Set priorities. `indices` are the items' numbers when they were drawn. Items removed since are ignored."""
        if self.drawn != (self.builder.item_index, as_bytes(indices, ids, times)):
            indices = np.minimum(np.maximum(indices, 0), len(self.builder) - 1)
            if not self._matches(indices, ids, times).all():
                indices = self._search(ids, times)
                found = self._matches(indices, ids, times)
                indices, priorities = indices[found], priorities[found]
        weights = priorities**self.alpha
        leaves = np.empty(len(indices), np.int64)
        largest = MaxPriority(
            *_prepare(indices, priorities, weights, self.first_leaf, self._priorities, leaves, *self.largest)
        )
        self._apply(_Change(leaves, PriorityValues(priorities, weights), self.builder, self.first_leaf, largest))

    def _matches(self, indices: Ints, ids: Ints, times: Ints) -> Array:
        """Whether the item at each index has this episode id and time."""
        locs = self.builder.locate(indices)
        same: Array = (locs.episode_id == ids) & (locs.first_t + locs.t == times)
        return same

    def _search(self, ids: Ints, times: Ints) -> Ints:
        """The only index that each (id, t) can have, by binary search. The item may be gone: check with `_matches`."""
        item_index = self.builder.item_index
        known, totals = item_index.spans.ids, np.minimum(item_index.totals - item_index.dropped, len(item_index))
        order = np.argsort(known, kind="stable")
        spans = order[np.minimum(np.searchsorted(known, ids, sorter=order), len(known) - 1)]
        low: Ints = np.minimum(totals[spans], totals[-1] - 1)
        high = np.maximum(totals[spans + 1] - 1, low)
        while (low < high).any():
            middle = (low + high + 1) // 2
            locs = self.builder.locate(middle)
            early = locs.first_t + locs.t <= times
            low, high = np.where(early, middle, low), np.where(early, high, np.maximum(middle - 1, low))
        return low


def _items_in_spans(item_index: ItemIndex, spans: Ints) -> Ints:
    return run_rows(item_index.totals[spans] - item_index.dropped, np.diff(item_index.totals)[spans])


@kernel
def _prepare(
    items: Ints,
    priorities: Floats,
    weights: Floats,
    first_leaf: int,
    ring: Floats,
    leaves: Ints,
    priority: float,
    weight: float,
) -> tuple[float, float]:
    """Find the `leaves` of items, prefetch their places in the `ring`, and return the `maxima`."""
    for i in range(len(items)):
        leaf = items[i] + first_leaf
        leaves[i] = leaf - len(ring) if leaf >= len(ring) else leaf
        prefetch(np.int64(ring.ctypes.data) + leaves[i] * ring.itemsize)
    return maxima(priorities, weights, priority, weight)


@kernel
def _leaves_to_items(leaves: Ints, first_leaf: int, capacity: int, count: int) -> None:
    """In place. No weight lies past the last item, so that limit is only a guard: kernels check no bounds."""
    for i in range(len(leaves)):
        item = leaves[i] - first_leaf
        leaves[i] = min(item + capacity if item < 0 else item, count - 1)


@kernel
def maxima(priorities: Floats, weights: Floats, priority: float, weight: float) -> tuple[float, float]:
    for i in range(len(priorities)):
        priority, weight = max(priority, priorities[i]), max(weight, weights[i])
    return priority, weight


@kernel
def _scatter(target: Floats, leaves: Ints, values: Floats) -> None:
    """`target[leaves] = values`, where the last value of a repeated leaf wins, as in the sum tree."""
    for i in range(len(leaves)):
        target[leaves[i]] = values[i]
