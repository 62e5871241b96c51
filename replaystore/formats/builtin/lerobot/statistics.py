"""The statistics that LeRobot keeps of each feature, for each episode and for the whole dataset."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaystore._arrays import Array, Floats
from replaystore.formats.builtin.lerobot.features import Feature
from replaystore.schema import is_image
from replaystore.stats.moments import Moments

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLE_VALUES = 1 << 21  # up to this many values of a feature, its quantiles are exact
_SAMPLE_FRAMES = 500  # of a camera, and at least one of each episode
_MIN_FRAME_STRIDE = 10
_SAMPLE_SIDE = 64  # larger pictures are thinned out to about this many pixels a side


class Statistics:
    """Accumulates one feature. A camera's pixels are pooled by channel, and all values of another picture as one."""

    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        self._is_picture = feature.is_camera or is_image(feature.shape, feature.dtype)
        self._shape = feature.shape
        if self._is_picture:
            self._shape = (feature.shape[2], 1, 1) if feature.is_camera else (1,)
        self._sample: list[Floats] = [np.empty((0, math.prod(self._shape)))]
        self._moments = Moments.of(self._sample[0])
        self._sample_values = 0
        self._rate = 1.0  # the chance of a row to be in the sample
        self._random = np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        if self._feature.is_camera:
            stride = max(1, max(self._feature.shape[:2]) // _SAMPLE_SIDE)
            rows = rows[:, ::stride, ::stride]
            rows = rows.reshape(*rows.shape[:3], -1) / (255 if rows.dtype == np.uint8 else 1)
            rows = np.broadcast_to(rows, (*rows.shape[:3], self._shape[0]))  # grey video has three channels
        table = rows.reshape(-1, math.prod(self._shape)).astype(np.float64)
        self._moments += Moments.of(table)
        self._add_to_sample(table, 1.0)

    def merge(self, other: "Statistics") -> None:
        self._moments += other._moments
        self._add_to_sample(np.concatenate(other._sample), other._rate)

    def _add_to_sample(self, table: Floats, rate: float) -> None:
        """`rate` was the chance of a row to be in `table`."""
        while self._rate > rate:
            self._halve_sample()
        self._sample.append(self._thinned(table, self._rate / rate))
        self._sample_values += self._sample[-1].size
        while self._sample_values > max(_SAMPLE_VALUES, 64 * table.shape[1]):
            self._halve_sample()

    def _halve_sample(self) -> None:
        self._rate /= 2
        self._sample = [self._thinned(np.concatenate(self._sample), 0.5)]
        self._sample_values = self._sample[0].size

    def _thinned(self, table: Floats, rate: float) -> Floats:
        return table if rate == 1 else table[self._random.random(len(table)) < rate]

    def to_json(self, steps: int) -> dict[str, Any]:
        """Values that are not finite are ignored. A value that is never finite gets zeros."""
        moments = self._moments
        std = np.sqrt(moments.m2 / np.maximum(moments.count, 1))
        found = {"min": moments.min, "max": moments.max, "mean": moments.mean, "std": std}
        found |= zip(_QUANTILES, self._quantiles(), strict=True)
        values = {name: np.where(moments.count > 0, value, 0).reshape(self._shape) for name, value in found.items()}
        return {name: value.tolist() for name, value in values.items()} | {"count": [steps]}

    def _quantiles(self) -> Floats:
        sample = np.concatenate(self._sample)
        levels = list(_QUANTILES.values())
        if np.isfinite(sample).all():
            return np.quantile(sample, levels, axis=0)
        columns = [column[np.isfinite(column)] for column in sample.T]
        return np.stack([np.quantile(column if len(column) else [0.0], levels) for column in columns], axis=1)


def sample_frames(steps: int, total_steps: int, seed: int, block_rows: int) -> Iterator[Array]:
    """The steps of an episode whose frames count in the statistics, in blocks: a random one from each stretch."""
    count = math.ceil(steps / max(_MIN_FRAME_STRIDE, total_steps // _SAMPLE_FRAMES))
    edges = np.arange(count + 1) * steps // count
    chosen = np.random.default_rng(seed).integers(edges[:-1], edges[1:])
    return (chosen[at : at + block_rows] for at in range(0, count, block_rows))
