"""Statistics of a random mixture of two fields, such as desired and achieved goals under hindsight relabelling."""

from collections.abc import Sequence

import numpy as np

from replaystore._arrays import Floats
from replaystore.errors import InvalidValueError
from replaystore.stats.moments import Moments

MIXING_LEVELS = tuple(k / 1000 for k in range(1, 1000))  # with these, a mixture's quantiles are within 0.1% in rank


def mixed_moments(a: Moments, b: Moments, weight_of_b: float) -> Moments:
    """The exact moments of the mixture, with the sum of both counts. A field without values has no weight."""
    if a.shape != b.shape:
        raise InvalidValueError(f"Fields of shapes {a.shape} and {b.shape} cannot share their statistics.")
    w = np.where(a.count == 0, 1.0, np.where(b.count == 0, 0.0, weight_of_b))
    delta = b.mean - a.mean
    variance = (1 - w) * a.m2 / np.maximum(a.count, 1) + w * b.m2 / np.maximum(b.count, 1) + w * (1 - w) * delta**2
    low = np.minimum(np.where(w < 1, a.min, np.inf), np.where(w > 0, b.min, np.inf))
    high = np.maximum(np.where(w < 1, a.max, -np.inf), np.where(w > 0, b.max, -np.inf))
    count = a.count + b.count
    return Moments(count, a.nonfinite + b.nonfinite, a.mean + w * delta, variance * count, low, high)


def mixed_quantiles(levels: Sequence[float], a: Floats, b: Floats, weight_of_b: float) -> dict[float, Floats]:
    """The mixture's quantiles, from each field's [min, *quantiles at `levels`, max], interpolated linearly.

    Each result lies between the two fields' quantiles. Its rank is off by at most the gap between adjacent levels.
    """
    if not levels:
        return {}
    a, b = np.where(np.isnan(a), b, a), np.where(np.isnan(b), a, b)
    ranks = [0.0, *levels, 1.0]
    mixed = np.empty_like(a[1:-1])
    for feature in np.ndindex(a.shape[1:]):
        of_a, of_b = a[:, *feature], b[:, *feature]
        low, high = np.minimum(of_a, of_b)[1:-1], np.maximum(of_a, of_b)[1:-1]
        for _ in range(60):  # bisection, since a repeated value is a jump in the distribution
            middle = (low + high) / 2
            rank = (1 - weight_of_b) * np.interp(middle, of_a, ranks) + weight_of_b * np.interp(middle, of_b, ranks)
            low, high = np.where(rank < levels, middle, low), np.where(rank < levels, high, middle)
        mixed[:, *feature] = high
    return dict(zip(levels, mixed, strict=True))
