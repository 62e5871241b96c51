"""Turns the values found in a source into strict JSON, for an episode's metadata or a store's attrs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """`value` as strict JSON, in which numbers that are not finite become text.

    >>> plain({"goal": np.array([1, np.inf]), "task": b"push"})
    {'goal': [1.0, 'inf'], 'task': 'push'}
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def with_label(metadata: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A source's `metadata`, and an entry of our own. If the source has another value there, that is renamed.

    >>> with_label({"file": "a.mp4", "seed": 1}, "file", "a.npz")
    {'file': 'a.npz', 'seed': 1, 'source_file': 'a.mp4'}
    """
    labelled = {**metadata, key: value}
    return labelled if metadata.get(key, value) == value else with_label(labelled, f"source_{key}", metadata[key])
