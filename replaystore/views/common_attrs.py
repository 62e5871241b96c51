"""The attrs that several stores agree on, and warnings about those in which they differ."""

from collections.abc import Iterator, Set
from typing import Any, NamedTuple

Attrs = dict[str, Any]
KeyPath = tuple[str, ...]
_MAX_SHOWN = 6
_UNSET: Any = object()
_DESCRIPTIVE_KEYS = ("description", "license", "citation", "source")  # these do not change what the values mean
_ROBOT_TYPE = ("source", "details", "robot_type")
_WHAT_IS_MIXED: dict[KeyPath, str] = {
    ("fps",): "frame rates, so a step is not the same length of time in every episode",
    ("env", "observation_space"): "observation spaces",
    ("env", "action_space"): "action spaces",
    ("env", "id"): "environments",
    ("env",): "environment settings",
    _ROBOT_TYPE: "robots",
}


class CommonAttrs(NamedTuple):
    agreed: Attrs
    differing: list[str]  # the paths of the others
    warnings: list[str]


def common_attrs(sources: list[tuple[str, Attrs]], fields: Set[str], subject: str, origin: str) -> CommonAttrs:
    """Compare named stores' attrs. Warnings call the result `subject`, and `origin` says how to trace an episode."""
    names = [name for name, _ in sources]
    all_attrs = [{key: value for key, value in attrs.items() if key != "merged"} for _, attrs in sources]
    agreed, differing = _common_attrs(all_attrs, fields)
    meaningful = [path for path in differing if path[0] not in _DESCRIPTIVE_KEYS]
    if len({repr(_value_at(attrs, _ROBOT_TYPE)) for attrs in all_attrs}) > 1:
        meaningful.append(_ROBOT_TYPE)
    mixed = (_what_is_mixed(path, names, [_value_at(attrs, path) for attrs in all_attrs]) for path in meaningful)
    warnings = [f"{subject} {text} {origin}" for text in mixed]
    if others := ["/".join(path) for path in differing if path not in meaningful]:
        warnings.append(f"These attrs differ between the datasets, and were left out: {others}.")
    return CommonAttrs(agreed, ["/".join(path) for path in differing], warnings)


def _common_attrs(all_attrs: list[Attrs], fields: Set[str], top: bool = True) -> tuple[Attrs, list[KeyPath]]:
    """The equal attrs, and the paths of the others. "env" and attrs keyed by field are compared entry by entry."""
    agreed: dict[str, Any] = {}
    differing: list[KeyPath] = []
    for key in dict.fromkeys(key for attrs in all_attrs for key in attrs):
        values = [attrs.get(key) for attrs in all_attrs]
        if all(value == values[0] for value in values):
            agreed[key] = values[0]
            continue
        entries = [value for value in values if isinstance(value, dict)]
        by_entry = key in ("env", "column_names") or all(value.keys() <= fields for value in entries)
        if top and by_entry and len(entries) == len(values):
            agreed[key], inner = _common_attrs(entries, fields, top=False)
            differing += [(key, *path) for path in inner]
        else:
            differing.append((key,))
    return agreed, differing


def _value_at(value: Any, path: KeyPath) -> Any:
    for key in path:
        value = value.get(key, _UNSET) if isinstance(value, dict) else _UNSET
    return value


def _what_is_mixed(path: KeyPath, names: list[str], values: list[Any]) -> str:
    label = "/".join(path)
    stated = [value for value in values if value is not _UNSET and value is not None]
    if path[0] == "column_names" and len(path) == 2:
        mixed = f"different columns in {path[1]!r}, because columns are joined by position and not by name"
    else:
        mixed = _WHAT_IS_MIXED.get(path) or _WHAT_IS_MIXED.get(path[:1]) or f"episodes with different {label!r:.80}"
    verb = "mixes" if any(value != stated[0] for value in stated) else "may mix"
    differences = list(_differences(label, values))
    shown = [f"{where:.120} is {_values_by_store(names, found)}" for where, found in differences[:_MAX_SHOWN]]
    details = _join_truncated(shown, len(differences), "; ")
    return f"{verb} {mixed}: {details}. The attr {label!r:.80} was left out."


def _differences(label: str, values: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """The innermost places where JSON values differ, each with all the values there. A short list is shown whole.

    >>> list(_differences("spec", [{"id": "A", "kwargs": {"g": 9}}, {"id": "A", "kwargs": {"g": 2}}]))
    [('spec/kwargs/g', [9, 2])]
    """
    if all(value == values[0] for value in values):
        return
    if all(isinstance(value, dict) for value in values):
        for key in dict.fromkeys(key for value in values for key in value):
            yield from _differences(f"{label}/{key}", [value.get(key, _UNSET) for value in values])
    elif all(isinstance(value, list) and len(value) == len(values[0]) for value in values) and len(values[0]) > 3:
        for position, items in enumerate(zip(*values, strict=True)):
            yield from _differences(f"{label}[{position}]", list(items))
    else:
        yield label, values


def _values_by_store(names: list[str], values: list[Any]) -> str:
    """
    >>> _values_by_store(["a", "b", "c"], [30, _UNSET, 30])
    "30 in 'a' and 'c', not set in 'b'"
    """
    stores: dict[str, list[str]] = {}
    for name, value in zip(names, values, strict=True):
        stores.setdefault("not set" if value is _UNSET else repr(value), []).append(repr(name))
    shown = [f"{text:.160} in {_join_truncated(group[:3], len(group), ' and ')}" for text, group in stores.items()]
    return _join_truncated(shown[:_MAX_SHOWN], len(shown), ", ")


def _join_truncated(shown: list[str], count: int, separator: str) -> str:
    return separator.join([*shown, f"{count - len(shown):,} more"] if count > len(shown) else shown)
