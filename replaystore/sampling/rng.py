"""All randomness, as pure functions of a stream and a position. No generator holds state, so none can be shared.

Seeded batches depend on every constant here. Changing one breaks the promise that a seed gives the same batches.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from replaystore._arrays import Ints
from replaystore._jit import kernel
from replaystore.storage.format.records import signed

STRATEGIES = ("future", "final", "episode", "random", "current", "geometric")
FUTURE, FINAL, EPISODE, RANDOM, CURRENT, GEOMETRIC = range(6)
NO_GOAL = -1


def stream(*parts: int | str) -> int:
    """A 64-bit name for one sequence of draws."""
    return signed(xxhash.xxh3_64_intdigest(repr(parts).encode()))


@kernel
def _scramble(value: int) -> int:
    """SplitMix64's output function: a bijection in which every bit depends on every other."""
    x = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))  # type: ignore[return-value]


@kernel
def _key(name: int, position: int) -> int:
    return _scramble(_scramble(position) ^ name)


@kernel
def _unit(key: int) -> float:
    """Uniform on [0, 1)."""
    return (key & (2**53 - 1)) * 2.0**-53


@kernel
def _below(key: int, count: int) -> int:
    return min(int(_unit(key) * count), count - 1)


@kernel
def uniform(name: int, start: int, count: int, items: int) -> tuple[Ints, Ints]:
    """For `count` positions from `start` on: an item below `items`, and a key for any further choices."""
    indices, keys = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(count):
        keys[i] = _key(name, start + i)
        indices[i] = _below(keys[i], items)
    return indices, keys


@kernel
def permuted(name: int, positions: Ints, count: int) -> Ints:
    """One permutation of range(count) per name, at these positions: a Feistel network, applied until it is in range.

    All values go through each round together, which is several times faster than following one to its end.
    """
    bits = 6
    while count > 1 << bits:
        bits += 1
    shift = bits // 2
    low_mask, high_mask = (1 << shift) - 1, (1 << bits - shift) - 1
    out, values, places, left = np.empty_like(positions), positions.copy(), np.arange(len(positions)), len(positions)
    while left:
        for turn in range(3):
            for i in range(left):
                values[i] ^= (_scramble(name + ((values[i] & low_mask) << 3) + turn) & high_mask) << shift
            for i in range(left):
                values[i] ^= _scramble(name + (values[i] >> shift << 3) + turn + 4) & low_mask
        outside = 0
        for i in range(left):
            out[places[i]], values[outside], places[outside] = values[i], values[i], places[i]
            outside += values[i] >= count
        left = outside
    return out


@kernel
def in_blocks(offsets: Ints, starts: Ints, block_items: int, items: int) -> Ints:
    """The items at these offsets of a pool whose blocks begin at `starts`, and may wrap round the end."""
    out = np.empty_like(offsets)
    for i in range(len(offsets)):
        block = np.int64(np.uint64(offsets[i]) // np.uint64(block_items))
        item = starts[block] + offsets[i] - block * block_items
        out[i] = item - items if item >= items else item
    return out


@kernel
def goal_states(
    name: int,
    keys: Ints,
    t: Ints,
    last: Ints,
    chance: float,
    weights: NDArray[np.float64],
    discount: float,
    states: int,
) -> Ints:
    """For each row at time `t` of an episode whose last real state is `last`: the time of its goal.

    `weights` are cumulative, over STRATEGIES. With probability 1 - `chance` the answer is NO_GOAL. A `random` goal is
    one of the dataset's `states`, and number k of them is given as -2 - k.
    """
    out = np.empty_like(keys)
    for i in range(len(keys)):
        key = _key(name, keys[i])
        strategy, choice, draw, now = 0, _unit(_key(key, 1)), _key(key, 2), min(max(t[i], 0), last[i])
        while choice >= weights[strategy]:
            strategy += 1
        if _unit(key) >= chance:
            out[i] = NO_GOAL
        elif strategy == FUTURE:
            out[i] = now + 1 + _below(draw, last[i] - now)  # `now` itself if nothing is ahead
        elif strategy == FINAL:
            out[i] = last[i]
        elif strategy == EPISODE:
            out[i] = 1 + _below(draw, last[i])
        elif strategy == RANDOM:
            out[i] = -2 - _below(draw, states)
        elif strategy == CURRENT:
            out[i] = now
        else:
            failures = np.log1p(-_unit(draw)) / np.log(discount) if discount > 0 else 0.0
            out[i] = min(now + 1 + int(min(failures, last[i])), last[i])
    return out


@kernel
def units(keys: Ints) -> NDArray[np.float64]:
    """A number in [0, 1) for each key."""
    out = np.empty(len(keys))
    for i in range(len(keys)):
        out[i] = _unit(keys[i])
    return out
