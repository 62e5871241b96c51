"""Flat files with an episode for each number: `states_0` and `actions_0`, or the groups `traj_0` and `traj_1`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from replaystore._nesting import is_under
from replaystore.errors import UnknownNameError
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import names

EPISODE_WORD = r"(episode|ep|traj|trajectory|demo|rollout)[_-]?"
_DATE_AND_TIME = r"20[0-9]{2}(?:[_-]?[0-9]{2}){2}[_T -]?[0-9]{2}(?:[_:-]?[0-9]{2}){1,2}"  # its digits are a number
_NUMBERED = re.compile(rf"(?P<stem>[^/]*?)[_-]?(?P<number>{_DATE_AND_TIME}|[0-9]{{1,9}})(?:/(?P<member>.+))?")


def episode_keys(arrays: Mapping[str, ArrayLike]) -> dict[int, dict[str, str]]:
    """Each episode's number -> its keys without the number -> the keys. Empty if numbers are not episodes here.

    >>> import numpy as np
    >>> episode_keys({"x_0": np.zeros((5, 2)), "x_1": np.zeros((4, 2))})
    {0: {'x': 'x_0'}, 1: {'x': 'x_1'}}
    >>> episode_keys({"x_0": np.zeros(5), "x_1": np.zeros(5)})  # two features
    {}
    """
    matches = {key: match for key in arrays if (match := _NUMBERED.fullmatch(key))}
    stems = {match["stem"] for match in matches.values()}
    is_field_name = bool(names.usual_meaning(stems).keys() - {"episode"})
    is_one_group = len(stems) == 1 and not is_field_name and all(match["member"] for match in matches.values())
    found: dict[int, dict[str, str]] = defaultdict(dict)
    for key, match in matches.items():
        name = match["member"] if is_one_group else "/".join(filter(None, match.group("stem", "member")))
        found[int(re.sub("[^0-9]", "", match["number"]))][name or "values"] = key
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


def possible_episode_keys(arrays: Mapping[str, ArrayLike]) -> list[str]:
    """One key for each number, if the keys look like episodes in a layout that `episode_keys` does not read.

    >>> import numpy as np
    >>> possible_episode_keys({"obs/ep0": np.zeros(5), "obs/ep1": np.zeros(5)})
    ['obs/ep0', 'obs/ep1']
    >>> possible_episode_keys({"obs/cam0": np.zeros(5), "obs/cam1": np.zeros(5)})
    []
    """
    families: dict[tuple[str, str], list[str]] = defaultdict(list)  # the text before and after a number -> keys
    for key, array in arrays.items():
        for number in re.finditer("[0-9]+", key if array.shape else ""):
            families[key[: number.start()], key[number.end() :]].append(key)
    families = {around: keys for around, keys in families.items() if len(keys) > 1}
    in_families = {key for keys in families.values() for key in keys}
    others = [key for key in arrays if key not in in_families]
    if any(is_under(target, "observations") for target in names.usual_meaning(others)):
        return []
    for (before, _), keys in families.items():
        if len({arrays[key].shape[1:] for key in keys}) > 1:
            continue  # episodes have the same row shape
        if re.search(rf"(^|[/_-]){EPISODE_WORD}$", before, re.IGNORECASE):
            return keys
        lengths = {arrays[key].shape[:1] for key in keys}
        shares_steps = names.usual_meaning([key for key in others if arrays[key].shape[:1] in lengths])
        is_bare_number = before[-1:] in ("", "/")
        if not shares_steps and (is_bare_number or len(lengths) > 1):
            return keys
    return []


def episode_keys_around(arrays: Mapping[str, ArrayLike], example: str) -> dict[int, dict[str, str]]:
    """As `episode_keys`, for keys that have their episode's number anywhere, after the same word as `example` has.

    >>> import numpy as np
    >>> episode_keys_around(dict.fromkeys(["data/ep0_obs", "data/ep1_obs"], np.zeros(5)), "data/ep0_obs")
    {0: {'obs': 'data/ep0_obs'}, 1: {'obs': 'data/ep1_obs'}}
    """
    words = [EPISODE_WORD, "(?<![^/])", *map(re.escape, re.findall("([A-Za-z]+[_-]?)[0-9]", example))]
    patterns = (re.compile(rf"(?<![^/_-]){word}(?P<number>[0-9]{{1,9}})(?![^/_-])", re.IGNORECASE) for word in words)
    if not (pattern := next((pattern for pattern in patterns if pattern.search(example)), None)):
        return {}
    matches = {key: match for key in arrays if (match := pattern.search(key))}
    heads = {key[: match.start()] for key, match in matches.items()}
    has_one_head = len(heads) == 1 and all(match.end() < len(key) for key, match in matches.items())
    found: dict[int, dict[str, str]] = defaultdict(dict)
    for key, match in matches.items():
        head = key[: match.start()].rstrip("/_-")
        parts = ("" if has_one_head and not names.usual_meaning([head]) else head, key[match.end() + 1 :])
        found[int(match["number"])]["/".join(filter(None, parts)) or "values"] = key
    return dict(sorted(found.items())) if sum(map(len, found.values())) == len(matches) else {}


def names_episode(key: str) -> bool:
    return bool(re.search(rf"(?<![^/_-]){EPISODE_WORD}[0-9]", key, re.IGNORECASE))


def are_named_in_columns(keys: list[str], options: ReadOptions) -> bool:
    """Whether the user's `columns` choose among `keys` as they are, numbers included."""
    for target, wanted in options.columns.items():
        with suppress(UnknownNameError):
            if names.select(target, wanted, keys):
                return True
    return False
