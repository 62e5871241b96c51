"""Statistics of values drawn from one of two fields by chance, as goals are under hindsight relabelling."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from replaystore.errors import InvalidValueError
from replaystore.stats.moments import Moments

MIXING_LEVELS = tuple(k / 1000 for k in range(1, 1000))  # with these, a mixture's quantiles are within 0.1% in rank


def mixed_moments(a: Moments, b: Moments, weight_of_b: float) -> Moments:
    """The exact moments of the mixture, under the count of both. A side without values has no weight."""
    if a.shape != b.shape:
        raise InvalidValueError(f"Fields of shapes {a.shape} and {b.shape} cannot share their statistics.")
    w = np.where(a.count == 0, 1.0, np.where(b.count == 0, 0.0, weight_of_b))
    delta = b.mean - a.mean
    variance = (1 - w) * a.m2 / np.maximum(a.count, 1) + w * b.m2 / np.maximum(b.count, 1) + w * (1 - w) * delta**2
    low = np.minimum(np.where(w < 1, a.min, np.inf), np.where(w > 0, b.min, np.inf))
    high = np.maximum(np.where(w < 1, a.max, -np.inf), np.where(w > 0, b.max, -np.inf))
    count = a.count + b.count
    return Moments(count, a.nonfinite + b.nonfinite, a.mean + w * delta, variance * count, low, high)


def mixed_quantiles(
    levels: Sequence[float], a: NDArray[np.float64], b: NDArray[np.float64], weight_of_b: float
) -> dict[float, NDArray[np.float64]]:
    """The mixture's quantiles, from each side's [min, *quantiles at `levels`, max], with straight lines in between.

    Each lies between the two sides' own, and its rank is right to within the gap between neighbouring levels.
    """
    if not levels:
        return {}
    a, b = np.where(np.isnan(a), b, a), np.where(np.isnan(b), a, b)
    ranks = [0.0, *levels, 1.0]
    mixed = np.empty_like(a[1:-1])
    for feature in np.ndindex(a.shape[1:]):
        one, two = a[:, *feature], b[:, *feature]
        low, high = np.minimum(one, two)[1:-1], np.maximum(one, two)[1:-1]
        for _ in range(60):  # bisection, since a repeated value is a jump in the distribution
            middle = (low + high) / 2
            below = (1 - weight_of_b) * np.interp(middle, one, ranks) + weight_of_b * np.interp(middle, two, ranks)
            low, high = np.where(below < levels, middle, low), np.where(below < levels, high, middle)
        mixed[:, *feature] = high
    return dict(zip(levels, mixed, strict=True))
