"""A sum tree: weights that can be updated, and sampled in proportion, in logarithmic time."""

import numpy as np

from replaystore._arrays import Floats, Ints
from replaystore._jit import kernel
from replaystore.storage.system.memory import address_of

_WIDTH = 8  # the children of a node fill one cache line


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

    def draw(self, units: Floats) -> Ints:
        """A leaf with a weight above zero for each number in [0, 1)."""
        return _draw(self._nodes, self._level_starts, units)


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
def _draw(nodes: Floats, starts: Ints, units: Floats) -> Ints:
    """All draws descend a level together, and without branches, so that their cache misses overlap."""
    found = np.zeros(len(units), np.int64)
    rest = units * _sum_children(nodes, starts[-1])
    firsts = np.empty(len(units))
    for start in starts[::-1]:
        for i in range(len(units)):  # a short loop has more loads under way at once
            firsts[i] = nodes[np.uint64(start + found[i] * _WIDTH)]
        for i in range(len(units)):
            first = found[i] * _WIDTH
            total, chosen, before = firsts[i], 0, 0.0  # `before` is the weight to the left of the chosen child
            for child in range(1, _WIDTH):
                weight = nodes[np.uint64(start + first + child)]
                reached = (weight > 0) & (total <= rest[i])  # the last such child, even if rounding overshoots
                chosen = child if reached else chosen
                before = total if reached else before
                total += weight
            found[i], rest[i] = first + chosen, rest[i] - before
    return found
