"""The priorities of a live sampler's items.

The leaves of the sum tree are in the order of the items: a stretch for those of finished episodes, along which they
slide as episodes are added and evicted, and then a lane for each environment's open episode.
"""

from dataclasses import dataclass

import numpy as np

from replaystore._arrays import Array, Floats, Ints
from replaystore._jit import kernel
from replaystore.recording.lanes import ENV, ID, EpisodeLog
from replaystore.sampling.batch.builder import BatchBuilder
from replaystore.sampling.batch.gather import Gatherer
from replaystore.sampling.item_names import ItemNames
from replaystore.sampling.live.builder import LiveBuilder
from replaystore.sampling.live.index import LiveIndex
from replaystore.sampling.priorities import MaxPriority, PriorityValues, as_bytes, carried_over, maxima
from replaystore.sampling.sum_tree import SumTree
from replaystore.storage.columns.base import run_rows

# The numbers in `_Leaves.layout`. The finished items from LOW up to HIGH, as `LiveIndex.totals` counts them, are at
# leaf `item - BASE`. They are those of the log's entries before SEEN. Lane i starts at leaf `CAPACITY + i * LANE`.
BASE, LOW, HIGH, SEEN, CAPACITY, LANE = range(6)
_MIN_LEAVES = 64


@dataclass
class _Leaves:
    tree: SumTree
    priorities: Floats
    layout: Ints
    lanes: Ints  # [2, environments]: the id of the episode in each lane, and its number of items
    log: EpisodeLog
    finished: tuple[Ints, Ints]  # the ids and the totals of the finished episodes
    version: object  # of the index that the leaves follow; None if the tree may have to be summed again

    @classmethod
    def of(cls, index: LiveIndex, values: PriorityValues) -> "_Leaves":
        log, counts = index.log, np.diff(index.open_totals)
        low = index.totals.item(log.first)
        high = low + index.open_totals.item(0)
        capacity, lane = (2 * int(count) + _MIN_LEAVES for count in (high - low, counts.max()))
        tree = SumTree(capacity + len(counts) * lane)
        layout = np.array([low, low, high, log.dropped + log.count, capacity, lane])
        lanes = np.stack([index.episodes()[0][-len(counts) :], counts])
        new = cls(tree, np.zeros(len(tree.leaves)), layout, lanes, log, _finished(index), index.version)
        leaves = run_rows(*new.episodes()[1:])
        new.priorities[leaves] = values.priorities
        tree.leaves[leaves] = values.weights
        tree.rebuild()
        return new

    def episodes(self) -> tuple[Ints, Ints, Ints]:
        """Each episode's id, first leaf and number of items."""
        ids, totals = self.finished
        totals = np.minimum(totals, self.layout[HIGH])
        lanes = self.layout[CAPACITY] + np.arange(self.lanes.shape[1]) * self.layout[LANE]
        firsts = np.append(totals[:-1] - self.layout[BASE], lanes)
        return np.append(ids, self.lanes[0]), firsts, np.append(np.diff(totals), self.lanes[1])

    def values(self, leaves: Ints) -> PriorityValues:
        return PriorityValues(self.priorities[leaves], self.tree.leaves[leaves])


def _finished(index: LiveIndex) -> tuple[Ints, Ints]:
    log = index.log
    return log.table[ID, log.first : log.count], index.totals[log.first : log.count + 1]


class LivePriorities:
    """Each method follows the recorder first. The sampler's lock must be held."""

    _drawn: object = None  # the index's version at the latest batch, and that batch's items

    def __init__(
        self, builder: LiveBuilder, alpha: float, largest: MaxPriority, saved: tuple[ItemNames, PriorityValues] | None
    ) -> None:
        self.builder = builder
        self.alpha = alpha
        self.largest = largest
        with builder.table.reading():
            count = builder.catch_up()
            if saved is None:
                values = PriorityValues(*(np.full(count, value) for value in largest))
            else:
                values = carried_over(saved[1], largest, self._names(np.arange(count)).positions_in(saved[0]))
            self._leaves = _Leaves.of(builder.index, values)

    def refreshed(self, builder: BatchBuilder) -> "LivePriorities":
        assert isinstance(builder, LiveBuilder)
        self.builder = builder
        return self

    def _names(self, indices: Ints) -> ItemNames:
        locs = self.builder.locate(indices)
        return ItemNames(locs.episode_id, locs.t)

    def _follow(self) -> _Leaves:
        self.builder.catch_up()
        index, leaves = self.builder.index, self._leaves
        if leaves.version is index.version:
            return leaves
        log = index.log
        if leaves.log is log:
            is_summed = leaves.version is not None
            leaves.version = None
            changed = _follow(
                log.table,
                index.totals,
                log.first,
                log.count,
                log.dropped,
                self.builder.table.lanes.open[ID],
                index.open_totals,
                leaves.layout,
                leaves.lanes,
                leaves.priorities,
                leaves.tree.leaves,
                *self.largest,
            )
            if not len(changed) or changed[0] >= 0:
                leaves.finished = _finished(index)
                if is_summed:
                    leaves.tree.sum_above(changed)
                else:
                    leaves.tree.rebuild()
                leaves.version = index.version
                return leaves
        self._leaves = _Leaves.of(index, self._moved_values(leaves, index))
        return self._leaves

    def _moved_values(self, leaves: _Leaves, index: LiveIndex) -> PriorityValues:
        """The values of the index's items, from leaves that no longer fit them."""
        old_ids, firsts, old_counts = leaves.episodes()
        ids, starts = index.episodes()
        counts = np.diff(starts)
        old, new = np.flatnonzero(old_counts), np.flatnonzero(counts)
        _, before, after = np.intersect1d(old_ids[old], ids[new], return_indices=True)
        old, new = old[before], new[after]
        kept = np.minimum(old_counts[old], counts[new])
        # A finished episode of another size was trimmed, so its items are new. Sizes count sequences that do not fit.
        old_sizes, sizes = np.diff(leaves.finished[1]), np.diff(_finished(index)[1])
        finished = np.flatnonzero((old < len(old_sizes)) & (new < len(sizes)))
        kept[finished[old_sizes[old[finished]] != sizes[new[finished]]]] = 0
        values = PriorityValues(*(np.full(len(index), value) for value in self.largest))
        targets = run_rows(starts[new], kept)
        for part, source in zip(values, leaves.values(run_rows(firsts[old], kept)), strict=True):
            part[targets] = source
        return values

    def saved(self) -> tuple[ItemNames, PriorityValues]:
        with self.builder.table.reading():
            leaves = self._follow()
            values = leaves.values(run_rows(*leaves.episodes()[1:]))
            return self._names(np.arange(len(values.weights))), values

    def with_alpha(self, alpha: float) -> "LivePriorities":
        with self.builder.table.reading():
            leaves = self._follow()
            priorities = leaves.priorities[run_rows(*leaves.episodes()[1:])]
            weights = priorities**alpha
            new = object.__new__(LivePriorities)
            new.builder = self.builder
            new.alpha = alpha
            new.largest = MaxPriority(self.largest.priority, float(weights.max(initial=self.largest.priority**alpha)))
            new._leaves = _Leaves.of(self.builder.index, PriorityValues(priorities, weights))
            return new

    def sample(self, units: Floats, keys: Ints, gatherer: Gatherer) -> tuple[dict[str, Array], Floats]:
        """A flat batch with a row for each number in [0, 1), and the least weight of its items over each one's."""
        builder = self.builder
        with builder.table.reading():
            leaves = self._follow()
            if not builder.index.size:
                builder.refuse_empty()
            drawn, ratios = leaves.tree.draw(units)
            _leaves_to_items(drawn, leaves.layout, builder.index.open_totals)
            batch = builder.build(drawn, keys, gatherer)
            self._drawn = builder.index.version, as_bytes(drawn, batch["episode_id"], batch["t"])
            return batch, ratios

    def set(self, indices: Ints, ids: Ints, times: Ints, priorities: Floats) -> None:
        """As `PriorityTree.set`."""
        index = self.builder.index
        with self.builder.table.reading():
            leaves = self._follow()
            if not index.size:
                return
            if self._drawn != (index.version, as_bytes(indices, ids, times)):
                indices = np.minimum(np.maximum(indices, 0), index.size - 1)
                if not self._matches(indices, ids, times).all():
                    indices = self._search(ids, times)
                    found = self._matches(indices, ids, times)
                    indices, priorities = indices[found], priorities[found]
            weights = priorities**self.alpha
            self.largest = MaxPriority(*maxima(priorities, weights, *self.largest))
            leaves.version = None
            changed = _set(
                indices, priorities, weights, leaves.layout, index.open_totals, leaves.priorities, leaves.tree.leaves
            )
            leaves.tree.sum_above(changed)
            leaves.version = index.version

    def _matches(self, indices: Ints, ids: Ints, times: Ints) -> Array:
        names = self._names(indices)
        same: Array = (names.episode_id == ids) & (names.t == times)
        return same

    def _search(self, ids: Ints, times: Ints) -> Ints:
        """The only index that each (id, t) can have. The item may be gone: check with `_matches`."""
        known, starts = self.builder.index.episodes()
        candidates = np.flatnonzero(np.isin(known, ids))
        candidates = candidates[starts[candidates + 1] > starts[candidates]]
        if not len(candidates):
            return np.zeros_like(ids)
        candidates = candidates[np.argsort(known[candidates])]
        episodes = candidates[np.minimum(np.searchsorted(known[candidates], ids), len(candidates) - 1)]
        low: Ints = starts[episodes]
        high = starts[episodes + 1] - 1
        high = np.clip(low + times - self._names(low).t, low, high)  # t rises by at least 1 from item to item
        middle = high
        while (low < high).any():
            early = self._names(middle).t <= times
            low, high = np.where(early, middle, low), np.where(early, high, np.maximum(middle - 1, low))
            middle = (low + high + 1) // 2
        return low


@kernel
def _fill(
    first: int, stop: int, values: tuple[float, float], leaves: tuple[Floats, Floats], changed: list[int]
) -> None:
    """Give these leaves a priority and a weight. `changed` gets a leaf for each node above them."""
    for leaf in range(first, stop):
        leaves[0][leaf], leaves[1][leaf] = values
        if leaf == first or leaf % 8 == 0:
            changed.append(leaf)


@kernel
def _follow(
    table: Ints,
    totals: Ints,
    first: int,
    count: int,
    dropped: int,
    open_ids: Ints,
    open_totals: Ints,
    layout: Ints,
    lanes: Ints,
    priorities: Floats,
    weights: Floats,
    priority: float,
    weight: float,
) -> Ints:
    """Clear evicted items, move those of episodes that have finished, and give new ones `priority` and `weight`.

    Return leaves above which the tree must be summed again. If the items do not fit, change nothing and return [-1].
    """
    base, capacity, lane = layout[BASE], layout[CAPACITY], layout[LANE]
    high = totals[first] + open_totals[0]  # below `totals[count]` if the last sequences do not fit yet
    fits = high - base <= capacity
    for env in range(len(open_ids)):
        fits &= open_totals[env + 1] - open_totals[env] <= lane
    if not fits:
        return np.full(1, -1)
    leaves, largest, zero = (priorities, weights), (priority, weight), (0.0, 0.0)
    changed = [0][:0]
    _fill(layout[LOW] - base, min(totals[first], layout[HIGH]) - base, zero, leaves, changed)
    _fill(max(layout[HIGH], totals[first]) - base, high - base, largest, leaves, changed)
    for entry in range(max(layout[SEEN] - dropped, first), count):
        start, stop, env = totals[entry] - base, min(totals[entry + 1], high) - base, table[ENV, entry]
        if env >= 0 and lanes[0, env] == table[ID, entry]:
            for k in range(min(lanes[1, env], stop - start)):
                source = capacity + env * lane + k
                priorities[start + k], weights[start + k] = priorities[source], weights[source]
    for env in range(len(open_ids)):
        start, items = capacity + env * lane, open_totals[env + 1] - open_totals[env]
        _fill(start + items, start + lanes[1, env], zero, leaves, changed)
        _fill(start + (lanes[1, env] if lanes[0, env] == open_ids[env] else 0), start + items, largest, leaves, changed)
        lanes[0, env], lanes[1, env] = open_ids[env], items
    layout[LOW], layout[HIGH], layout[SEEN] = totals[first], high, dropped + count
    return np.array(changed)


@kernel
def _leaves_to_items(leaves: Ints, layout: Ints, open_totals: Ints) -> None:
    """In place. No weight lies outside the items, so the limits are only a guard: kernels check no bounds."""
    for i in range(len(leaves)):
        item = leaves[i] + layout[BASE] - layout[LOW]
        if leaves[i] >= layout[CAPACITY]:
            env, number = divmod(leaves[i] - layout[CAPACITY], layout[LANE])
            item = open_totals[min(env, len(open_totals) - 1)] + number
        leaves[i] = min(max(item, 0), open_totals[-1] - 1)


@kernel
def _set(
    items: Ints, given: Floats, powers: Floats, layout: Ints, open_totals: Ints, priorities: Floats, weights: Floats
) -> Ints:
    """Write the items' priorities and weights, and return their leaves. The last value of a repeated item wins."""
    leaves = np.empty(len(items), np.int64)
    for i in range(len(items)):
        leaf = items[i] + layout[LOW] - layout[BASE]
        if items[i] >= open_totals[0]:
            env = np.searchsorted(open_totals, items[i], side="right") - 1
            leaf = layout[CAPACITY] + env * layout[LANE] + items[i] - open_totals[env]
        leaves[i], priorities[leaf], weights[leaf] = leaf, given[i], powers[i]
    return leaves
