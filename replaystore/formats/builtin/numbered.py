"""Flat files with an episode for each number: `states_0` and `actions_0`, or the groups `traj_0` and `traj_1`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from replaystore.errors import UnknownNameError
from replaystore.formats.containers.lazy import Array
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import names

_NUMBERED = re.compile(r"([^/]*?)[_-]?([0-9]{1,9})(?:/(.+))?")


def episode_keys(arrays: Mapping[str, Array]) -> dict[int, dict[str, str]]:
    """Each episode's number -> its keys without the number -> the keys. Empty if numbers are not episodes here.

    >>> import numpy as np
    >>> episode_keys({"x_0": np.zeros((5, 2)), "x_1": np.zeros((4, 2))})
    {0: {'x': 'x_0'}, 1: {'x': 'x_1'}}
    >>> episode_keys({"x_0": np.zeros(5), "x_1": np.zeros(5)})  # two features
    {}
    """
    matches = {key: match for key in arrays if (match := _NUMBERED.fullmatch(key))}
    is_one_group = all(match[3] for match in matches.values()) and len({m[1] for m in matches.values()}) == 1
    is_one_group = is_one_group and not names.usual_meaning([match[1] for match in matches.values()]).keys() - {
        "episode"
    }
    found: dict[int, dict[str, str]] = defaultdict(dict)
    for key, match in matches.items():
        name = match[3] if is_one_group else "/".join(part for part in (match[1], match[3]) if part)
        found[int(match[2])][name or "values"] = key
    if len(found) < 2 or sum(map(len, found.values())) < len(matches):
        return {}

    row_shapes = {(name, arrays[key].shape[1:]) for keys in found.values() for name, key in keys.items()}
    if len(row_shapes) > len({name for name, _ in row_shapes}):
        return {}  # the episodes of one dataset have the same shapes

    lengths = {arrays[key].shape[:1] for key in matches} - {()}
    shared = [key for key, array in arrays.items() if key not in matches and array.shape[:1] in lengths]
    if names.usual_meaning(shared):
        return {}  # all numbers share one action, reward or flag, so they are features or agents
    has_vectors = any(len(arrays[key].shape) > 1 for key in matches)
    has_rewards = "rewards" in names.usual_meaning(found[min(found)])
    if is_one_group or has_vectors or has_rewards or len(lengths) > 1:
        return dict(sorted(found.items()))
    return {}


def are_asked_by_number(keys: list[str], options: ReadOptions) -> bool:
    """Whether the user's `columns` choose among `keys` as they are, numbers included."""
    for target, wanted in options.columns.items():
        with suppress(UnknownNameError):
            if names.select(target, wanted, keys):
                return True
    return False
