"""All randomness, as pure functions of a stream id and a position. There is no generator state to share or save.

Seeded batches depend on every constant here. Changing one breaks the promise that a seed gives the same batches.
"""

from functools import lru_cache

import numpy as np
import xxhash

from replaystore._arrays import Floats, Ints
from replaystore._jit import kernel
from replaystore.storage.format.records import signed

STRATEGIES = ("future", "final", "episode", "random", "current", "geometric")
FUTURE, FINAL, EPISODE, RANDOM, CURRENT, GEOMETRIC = range(6)
NO_GOAL = -1


@lru_cache(256, typed=True)
def stream(*parts: int | str) -> int:
    """The 64-bit id of the random stream that `parts` identify."""
    return signed(xxhash.xxh3_64_intdigest(repr(parts).encode()))


@kernel
def _splitmix64(value: int) -> int:
    """SplitMix64's output function: a bijection in which every bit depends on every other."""
    x = np.uint64(value) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))  # type: ignore[return-value]


@kernel
def _key(stream_id: int, position: int) -> int:
    return _splitmix64(_splitmix64(position) ^ stream_id)


@kernel
def _unit_float(key: int) -> float:
    """Uniform on [0, 1)."""
    return (key & (2**53 - 1)) * 2.0**-53


@kernel
def _randint(key: int, count: int) -> int:
    return min(int(_unit_float(key) * count), count - 1)


@kernel
def uniform(stream_id: int, start: int, count: int, items: int) -> tuple[Ints, Ints]:
    """For `count` positions from `start` on: a random item number below `items`, and a key for further choices."""
    indices, keys = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(count):
        keys[i] = _key(stream_id, start + i)
        indices[i] = _randint(keys[i], items)
    return indices, keys


@kernel
def permuted(stream_id: int, positions: Ints, count: int) -> Ints:
    """The values at `positions` of the stream's permutation of range(count).

    It is a Feistel network with cycle walking: a value outside the range is encrypted again. All values go through
    each round together, which is several times faster than finishing one value at a time.
    """
    bits = 6
    while count > 1 << bits:
        bits += 1
    shift = bits // 2
    low_mask, high_mask = (1 << shift) - 1, (1 << bits - shift) - 1
    out = np.empty_like(positions)
    values, slots = positions.copy(), np.arange(len(positions))  # slots[i] is the place of values[i] in `out`
    left = len(positions)
    while left:
        for round_ in range(3):
            for i in range(left):
                values[i] ^= (_splitmix64(stream_id + ((values[i] & low_mask) << 3) + round_) & high_mask) << shift
            for i in range(left):
                values[i] ^= _splitmix64(stream_id + (values[i] >> shift << 3) + round_ + 4) & low_mask
        outside = 0
        for i in range(left):
            out[slots[i]], values[outside], slots[outside] = values[i], values[i], slots[i]
            outside += values[i] >= count
        left = outside
    return out


@kernel
def goal_rows(
    stream_id: int,
    keys: Ints,
    state: Ints,
    t: Ints,
    last: Ints,
    chance: float,
    weights: Floats,
    discount: float,
    num_states: int,
) -> Ints:
    """The state row of a goal for each item, at time `t` of an episode with states from row `state` to time `last`.

    `weights` are cumulative, over STRATEGIES. With probability 1 - `chance` the result is NO_GOAL. A "random" goal is
    state k of the dataset's `num_states`, and is returned as -2 - k.
    """
    out = np.empty_like(keys)
    is_chosen, choices, draws = np.empty(len(keys), np.bool_), np.empty(len(keys)), np.empty_like(keys)
    for i in range(len(keys)):  # apart, so that it vectorises
        key = _key(stream_id, keys[i])
        is_chosen[i], choices[i], draws[i] = _unit_float(key) < chance, _unit_float(_key(key, 1)), _key(key, 2)
    for i in range(len(keys)):
        now, draw = min(max(t[i], 0), last[i]), draws[i]
        strategy = 0
        while choices[i] >= weights[strategy]:
            strategy += 1
        if strategy == FUTURE:
            out[i] = now + 1 + _randint(draw, last[i] - now)  # `now` itself if nothing is ahead
        elif strategy == FINAL:
            out[i] = last[i]
        elif strategy == EPISODE:
            out[i] = 1 + _randint(draw, last[i])
        elif strategy == RANDOM:
            out[i] = -2 - _randint(draw, num_states)
        elif strategy == CURRENT:
            out[i] = now
        else:
            failures = np.log1p(-_unit_float(draw)) / np.log(discount) if discount > 0 else 0.0
            out[i] = min(now + 1 + int(min(failures, last[i])), last[i])
    for i in range(len(keys)):
        row = out[i] + state[i] * (out[i] >= 0)
        out[i] = row if is_chosen[i] else NO_GOAL
    return out


@kernel
def units(stream_id: int, start: int, count: int) -> Floats:
    """A uniform number in [0, 1) for each of the keys that `uniform` gives."""
    out = np.empty(count)
    for i in range(count):
        out[i] = _unit_float(_key(stream_id, start + i))
    return out
