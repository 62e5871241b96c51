"""The map that normalises one field, and how each method fits it."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaystore.stats import _json
from replaystore.stats.summary import FieldStats

METHODS = ("standard", "minmax", "quantile")
QUANTILES = (0.01, 0.99)
_MIN_SPREAD = 1e-6  # a feature with less spread is shifted but not scaled


class Affine:
    """x -> float32(clip((clip(float64(x), +-clip_raw) - shift) * gain, +-clip)), with gain = 1 / scale.

    NaN stays NaN. `shift`, `scale` and `gain` are read-only float64 arrays of one shape that broadcasts against a row.
    """

    def __init__(self, shift: ArrayLike, scale: ArrayLike, clip_raw: float = math.inf, clip: float = math.inf) -> None:
        self.shift, self.scale = map(_json.read_only_copy, np.broadcast_arrays(shift, scale))
        self.gain = _json.read_only_copy(1 / self.scale)
        self.clip_raw, self.clip = clip_raw, clip

    def __reduce__(self) -> tuple[Any, ...]:
        return Affine, (self.shift, self.scale, self.clip_raw, self.clip)

    def __call__(self, x: ArrayLike) -> NDArray[np.float32]:
        y = np.array(x, np.float64)
        if self.clip_raw < math.inf:
            y.clip(-self.clip_raw, self.clip_raw, out=y)
        y -= self.shift
        y *= self.gain
        if self.clip < math.inf:
            y.clip(-self.clip, self.clip, out=y)
        return y.astype(np.float32)

    def inverse(self, y: ArrayLike) -> NDArray[np.float32]:
        """float32(y * scale + shift). Clipping is not undone."""
        return np.asarray(np.asarray(y, np.float64) * self.scale + self.shift, np.float32)

    def broadcasts_to(self, shape: tuple[int, ...]) -> bool:
        """Whether `shift` broadcasts against the last axes of this shape."""
        ours = self.shift.shape
        return len(shape) >= len(ours) and all(a in (1, b) for a, b in zip(ours[::-1], shape[::-1], strict=False))


def fit(field: FieldStats, method: str, min_std: float | None) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the shift and the scale. A feature without any finite value gets 0 and 1."""
    if method == "standard":
        shift, spread = field.mean, field.std
    else:
        low, high = (field.min, field.max) if method == "minmax" else map(field.quantile, QUANTILES)
        shift, spread = low / 2 + high / 2, high / 2 - low / 2
    if method == "standard" and min_std is not None:
        scale = np.maximum(spread, min_std)
    else:
        scale = np.where(spread < _MIN_SPREAD, 1.0, spread)
    return np.where(np.isnan(shift), 0.0, shift), np.where(np.isnan(scale), 1.0, scale)
