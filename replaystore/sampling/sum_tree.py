"""A sum tree: weights that can be updated, and sampled in proportion, in logarithmic time."""

import numpy as np

from replaystore._arrays import Floats, Ints
from replaystore._jit import kernel, prefetch
from replaystore.storage.system.memory import address_of

_WIDTH = 8  # the children of a node fill one cache line
_TILE = 256  # draws that descend together: their nodes fit the L1 cache


class SumTree:
    """One array holds all levels, leaves first. A node is recomputed from its children, so rounding cannot drift."""

    def __init__(self, capacity: int) -> None:
        """All weights are zero. Use `set`, or write to `leaves` and then call `rebuild`."""
        sizes = [_round_up(capacity)]
        while sizes[-1] > _WIDTH:
            sizes.append(_round_up(sizes[-1] // _WIDTH))
        self._level_starts = np.cumsum([0, *sizes[:-1]])
        memory = np.zeros(sum(sizes) + _WIDTH)
        self._nodes = memory[-address_of(memory) // memory.itemsize % _WIDTH :][: sum(sizes)]
        self.leaves = self._nodes[:capacity]

    def rebuild(self) -> None:
        _sum_levels(self._nodes, self._level_starts)

    def set(self, leaves: Ints, weights: Floats) -> None:
        """If a leaf is given twice, the last weight wins."""
        _set(self._nodes, self._level_starts, leaves, weights)

    def sum_above(self, leaves: Ints) -> None:
        """`rebuild`, if no other `leaves` were written to than these and their siblings."""
        _sum_above(self._nodes, self._level_starts, leaves)

    def draw(self, units: Floats) -> tuple[Ints, Floats]:
        """A leaf with a weight above zero for each number in [0, 1); and the least of those weights over each."""
        leaves, ratios = np.empty(len(units), np.int64), np.empty(len(units))
        _draw(self._nodes, self._level_starts, units, leaves, ratios)
        return leaves, ratios


def _round_up(count: int) -> int:
    return count + -count % _WIDTH


@kernel
def _sum_children(nodes: Floats, first: int) -> float:
    total = 0.0
    for child in range(_WIDTH):
        total += nodes[np.uint64(first + child)]  # unsigned, which saves the test for a negative index
    return total


@kernel
def _sum_levels(nodes: Floats, starts: Ints) -> None:
    for level in range(1, len(starts)):
        below, here = starts[level - 1], starts[level]
        for node in range((here - below) // _WIDTH):
            nodes[here + node] = _sum_children(nodes, below + node * _WIDTH)


@kernel
def _set(nodes: Floats, starts: Ints, leaves: Ints, weights: Floats) -> None:
    for i in range(len(leaves)):
        nodes[leaves[i]] = weights[i]
    _sum_above(nodes, starts, leaves)


@kernel
def _sum_above(nodes: Floats, starts: Ints, leaves: Ints) -> None:
    for level in range(1, len(starts)):
        below, here = starts[level - 1], starts[level]
        if (here - below) // _WIDTH <= len(leaves):  # near the root, there are fewer nodes than changes
            for node in range((here - below) // _WIDTH):
                nodes[here + node] = _sum_children(nodes, below + node * _WIDTH)
            continue
        for leaf in leaves:
            node = leaf >> 3 * level
            nodes[np.uint64(here + node)] = _sum_children(nodes, below + node * _WIDTH)


@kernel
def _descend(nodes: Floats, starts: Ints, units: Floats, found: Ints) -> None:
    """All draws descend a level together, so that their cache misses overlap and choosing a child vectorises."""
    count = len(units)
    found[:] = 0
    rest = units * _sum_children(nodes, starts[-1])
    children = np.empty((_WIDTH, count))
    for level in range(len(starts) - 1, -1, -1):
        for i in range(count):
            first = starts[level] + found[i] * _WIDTH
            for child in range(_WIDTH):
                children[child, i] = nodes[np.uint64(first + child)]
        for i in range(count):
            left, total, chosen, before = rest[i], 0.0, 0, 0.0
            for child in range(1, _WIDTH):
                total += children[child - 1, i]
                is_reached = (total <= left) & (children[child, i] > 0)  # rounding can overshoot the last weight
                chosen, before = (child, total) if is_reached else (chosen, before)
            found[i], rest[i] = found[i] * _WIDTH + chosen, left - before
        if level:
            below = np.int64(nodes.ctypes.data) + starts[level - 1] * nodes.itemsize
            for i in range(count):
                prefetch(below + found[i] * _WIDTH * nodes.itemsize)


@kernel
def _draw(nodes: Floats, starts: Ints, units: Floats, found: Ints, ratios: Floats) -> None:
    for start in range(0, len(units), _TILE):
        _descend(nodes, starts, units[start : start + _TILE], found[start : start + _TILE])
    least = np.inf
    for i in range(len(units)):
        ratios[i] = nodes[np.uint64(found[i])]
        least = min(least, ratios[i])
    for i in range(len(units)):
        ratios[i] = least / ratios[i]
