"""Summing rewards, and the other `summed` fields, over the steps of each item."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array, Floats, Ints
from replaystore._jit import kernel
from replaystore.errors import InvalidValueError
from replaystore.sampling.batch.hindsight import Relabelled
from replaystore.sampling.batch.plan import RewardTransform
from replaystore.stats import Affine


class PendingSums(NamedTuple):
    """Values that are read but not yet summed. Summing may call the user's functions, so it is done per batch."""

    values: Array  # [batch, ..., terms, *row]
    rows: Ints  # [batch, ..., terms], with -1 for a term that does not count
    weights: Floats
    affine: Affine | None
    relabelled: Relabelled | None = None
    transform: RewardTransform | None = None

    def compute(self, start: int, stop: int) -> Array:
        """The float32 sums of rows [start, stop). Call it only once for each row: it overwrites `values`."""
        values = self.values[start:stop].astype(np.float64, copy=False)
        if self.relabelled is not None:
            self.relabelled.write_rewards(start, stop, values.reshape(stop - start, -1))
        rows = self.rows[start:stop]
        if self.affine is not None:  # the statistics are of single stored steps, so normalise first
            values = self.affine(values).astype(np.float64)
        if self.transform is not None:
            values[rows >= 0] = _apply_transform(self.transform, values[rows >= 0])
        if values.ndim == 2 and values.shape[1] == 1:  # the one step of a transition always counts
            return values.ravel().astype(np.float32)
        flat = rows.reshape(-1, rows.shape[-1])
        sums = _weighted_sums(values.reshape(*flat.shape, -1), flat, self.weights)
        return sums.reshape(rows.shape[:-1] + values.shape[rows.ndim :])


class PendingRewards(NamedTuple):
    """What the user's functions have yet to do for items that are read. Any range of them can be finished, once."""

    sums: PendingSums | None  # None if batches have no rewards
    terminate: Callable[[int, int], None] | None  # changes the flags of a range in place

    def finish(self, start: int, stop: int) -> dict[str, Array]:
        """The keys that the batch of items [start, stop) lacks."""
        if self.terminate is not None:
            self.terminate(start, stop)
        return {} if self.sums is None else {"rewards": self.sums.compute(start, stop)}


def _apply_transform(transform: RewardTransform, rewards: Array) -> Array:
    result = np.asarray(transform(rewards))
    if result.shape != rewards.shape:
        raise InvalidValueError(
            f"reward_transform was given rewards of shape {rewards.shape}, and must return that shape, not "
            f"{result.shape}. Use a function of arrays, such as np.sign."
        )
    return result


@kernel
def _weighted_sums(values: Floats, rows: Ints, weights: Floats) -> NDArray[np.float32]:
    """[batch, features] from [batch, terms, features], leaving out the terms whose row is -1. `weights[0]` is 1."""
    count, terms, features = values.shape
    out = np.empty((count, features), np.float32)
    if terms == features == 1:  # the usual case, in a form that vectorises
        sums, single, counted = out.reshape(count), values.reshape(count), rows.reshape(count)
        for i in range(count):
            value = single[i]
            sums[i] = value if counted[i] >= 0 else 0.0
        return out
    for feature in range(features):
        for i in range(count):
            total = 0.0
            for j in range(terms):
                term = weights[j] * values[i, j, feature]
                total += term if rows[i, j] >= 0 else 0.0
            out[i, feature] = total
    return out
