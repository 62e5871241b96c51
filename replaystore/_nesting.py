"""Conversion between the nested dicts that users see and the flat field paths used inside the library."""

from collections.abc import Iterable, Mapping
from typing import Any

from replaystore.errors import InvalidValueError, UnknownNameError

MAX_DEPTH = 16


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """
    >>> flatten({"observations": {"arm": 1}, "actions": 2})
    {'observations/arm': 1, 'actions': 2}
    """
    if prefix.count("/") >= MAX_DEPTH:
        raise InvalidValueError(f"Fields may nest {MAX_DEPTH} deep, and {prefix!r} goes deeper. Flatten it.")
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if not isinstance(key, str):
            raise InvalidValueError(f"Field names must be text, but {prefix or 'the top level'} has the key {key!r}.")
        leaves = flatten(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {prefix + key: value}
        if not flat.keys().isdisjoint(leaves):
            raise InvalidValueError(f"The field {min(flat.keys() & leaves.keys())!r} is given twice. Give it once.")
        flat.update(leaves)
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """
    >>> nest({"observations/arm": 1, "actions": 2})
    {'observations': {'arm': 1}, 'actions': 2}
    """
    if "/" not in "".join(flat):
        return dict(flat)
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *groups, leaf = path.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[leaf] = value
    return tree


def is_under(path: str, name: str) -> bool:
    """Whether `path` is the field `name`, or lies in the group `name`."""
    return path == name or path.startswith(name + "/")


def stored_name(key: Any) -> Any:
    """The field or group that a key of a batch is read from."""
    return key.removeprefix("next_") if isinstance(key, str) and is_under(key, "next_observations") else key


def expand(names: str | Iterable[str], paths: Iterable[str]) -> list[str]:
    """The paths that `names` select, in the order of `paths`. A group's name selects all its fields."""
    known = list(paths)
    wanted = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    for name in wanted:
        if not isinstance(name, str) or not any(is_under(path, name) for path in known):
            raise UnknownNameError(f"There is no field {name!r}. Choose from: {', '.join(known) or '(none)'}.")
    return [path for path in known if any(is_under(path, name) for name in wanted)]
