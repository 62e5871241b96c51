"""The sum tree finds the leaves that a search of the cumulative weights finds."""

import numpy as np
import pytest

from replaystore.sampling.sum_tree import SumTree


def tree_of(weights):
    tree = SumTree(len(weights))
    tree.leaves[:] = weights
    tree.rebuild()
    return tree


@pytest.mark.parametrize("capacity", [1, 7, 8, 9, 64, 513, 40_000])
@pytest.mark.parametrize("count", [1, 255, 256, 1000])
def test_draws_are_those_of_a_search(capacity, count):
    rng = np.random.default_rng(capacity + count)
    weights = rng.integers(1, 9, capacity) * (rng.random(capacity) < 0.6) * 1.0  # whole numbers, so sums are exact
    tree = tree_of(weights)
    changed = rng.integers(capacity, size=20)
    weights[changed] = 3
    tree.set(changed, weights[changed])
    units = np.append(rng.random(count - 1), 0)
    leaves, ratios = tree.draw(units)
    np.testing.assert_array_equal(leaves, np.cumsum(weights).searchsorted(units * weights.sum(), "right"))
    np.testing.assert_array_equal(ratios, weights[leaves].min() / weights[leaves])


@pytest.mark.parametrize("seed", range(20))
def test_a_draw_that_overshoots_gets_the_last_leaf_with_a_weight(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(700) * (rng.random(700) < 0.1)
    leaves, _ = tree_of(weights).draw(np.array([np.nextafter(1, 0), 1.0]))
    assert leaves.tolist() == [np.flatnonzero(weights)[-1]] * 2
