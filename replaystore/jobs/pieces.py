"""Cutting a dataset into runs of episodes that are each worth a task."""

import itertools

import numpy as np

from replaystore.dataset import Dataset
from replaystore.schema import row_bytes

_TASK_BYTES = 256 << 20  # before compression
_TASK_EPISODES = 1 << 16


def in_runs(data: Dataset, at_least: int = 1) -> list[Dataset]:
    """Consecutive selections of about equal size: `at_least` of them, if the episodes allow, and none empty."""
    if not len(data):
        return []
    sizes = (data.lengths + 1.0) * sum(map(row_bytes, data.fields.values()))
    sizes = np.maximum(sizes, _TASK_BYTES / _TASK_EPISODES)
    size = min(_TASK_BYTES, sizes.sum() / at_least)
    edges = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // size)) + 1
    return [data[low:high] for low, high in itertools.pairwise([0, *edges.tolist(), len(data)])]
