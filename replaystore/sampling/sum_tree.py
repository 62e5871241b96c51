"""Weights that can be changed, and drawn from in proportion, in logarithmic time."""

import copy

import numpy as np

from replaystore._arrays import Floats, Ints
from replaystore._jit import kernel

_WIDTH = 8  # the children of a node fill one cache line


class SumTree:
    """Levels lie end to end, leaves first. Each node is summed anew from its children, so errors never build up."""

    def __init__(self, leaves: Floats) -> None:
        sizes = [_whole_nodes(len(leaves))]
        while sizes[-1] > _WIDTH:
            sizes.append(_whole_nodes(sizes[-1] // _WIDTH))
        self._starts = np.cumsum([0, *sizes[:-1]])
        self._nodes = np.zeros(sum(sizes))
        self.capacity = len(leaves)
        self.leaves[:] = leaves
        self.sum_anew()

    def emptied(self) -> "SumTree":
        """A tree of this size with no weight. Write to its `leaves`, then call `sum_anew`."""
        tree = copy.copy(self)
        tree._nodes = np.zeros(len(self._nodes))
        return tree

    def sum_anew(self) -> None:
        _sum_levels(self._nodes, self._starts)

    @property
    def leaves(self) -> Floats:
        return self._nodes[: self.capacity]

    def set(self, leaves: Ints, weights: Floats) -> None:
        """Where a leaf is named twice, the last weight stands."""
        _set(self._nodes, self._starts, leaves, weights)

    def draw(self, units: Floats) -> Ints:
        """A leaf with a weight above zero for each number in [0, 1)."""
        return _draw(self._nodes, self._starts, units)


def _whole_nodes(count: int) -> int:
    return count + -count % _WIDTH


@kernel
def _sum(nodes: Floats, first: int) -> float:
    total = 0.0
    for child in range(_WIDTH):
        total += nodes[np.uint64(first + child)]  # unsigned, which saves the test for a negative index
    return total


@kernel
def _sum_levels(nodes: Floats, starts: Ints) -> None:
    for level in range(1, len(starts)):
        below, here = starts[level - 1], starts[level]
        for node in range((here - below) // _WIDTH):
            nodes[here + node] = _sum(nodes, below + node * _WIDTH)


@kernel
def _set(nodes: Floats, starts: Ints, leaves: Ints, weights: Floats) -> None:
    for i in range(len(leaves)):
        nodes[leaves[i]] = weights[i]
    for level in range(1, len(starts)):
        for leaf in leaves:
            node = leaf >> 3 * level
            nodes[starts[level] + node] = _sum(nodes, starts[level - 1] + node * _WIDTH)


@kernel
def _draw(nodes: Floats, starts: Ints, units: Floats) -> Ints:
    """All draws descend a level together, and without branches, so that their cache misses overlap."""
    found, rest = np.zeros(len(units), np.int64), units * _sum(nodes, starts[-1])
    for start in starts[::-1]:
        for i in range(len(units)):
            first, total, chosen, before = found[i] * _WIDTH, 0.0, 0, 0.0
            for child in range(_WIDTH):
                weight = nodes[start + first + child]
                reached = (weight > 0) & (total <= rest[i])  # the last such child, even if rounding overshoots
                chosen, before = (child if reached else chosen), (total if reached else before)
                total += weight
            found[i], rest[i] = first + chosen, rest[i] - before
    return found
