"""Keeping what describes fields in step with their edits: options, column names, spaces and saved statistics."""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from replaystore._nesting import is_under
from replaystore.schema import Field, is_text
from replaystore.storage.format.documents import parse_object
from replaystore.storage.format.field_edits import FieldEdit
from replaystore.storage.format.options import StoreOptions

T = TypeVar("T")
Names = Mapping[str, str | None]  # as in `FieldEdit`
SPACES = {"observations": "observation_space", "actions": "action_space"}


def renamed(by_field: Mapping[str, T], names: Names) -> dict[str, T]:
    """
    >>> renamed({"a": 1, "b": 2, "c": 3, "d": 4}, {"a": "d", "b": None})
    {'c': 3, 'd': 1}
    """
    kept = {name: value for name, value in by_field.items() if name not in names and name not in names.values()}
    return kept | {new: by_field[old] for old, new in names.items() if new is not None and old in by_field}


def options_after(options: StoreOptions, fields: Mapping[str, Field], names: Names) -> StoreOptions:
    """Options that say of each field what they said before. They name no group, since fields may enter or leave it."""
    states = {name: None for name in fields if any(is_under(name, group) for group in options.state_fields)}
    dtypes = {name: dtype for name in fields if (dtype := options.declared_dtype(name))}
    choices = {name: options.choice_for(known) for name, known in fields.items() if options.chooses_for(known)}
    return replace(
        options,
        state_fields=sorted(renamed(states, names)),
        dtypes=renamed(dtypes, names),
        compression=renamed(choices, names) or "auto",
    )


def attrs_after(attrs: dict[str, Any], fields: Mapping[str, Field], edit: FieldEdit) -> dict[str, Any]:
    """`attrs`, which describe `fields`, as they are after the edit. A space that cannot follow it is left out."""
    attrs = copy.deepcopy(attrs)
    if isinstance(attrs.get("column_names"), dict):
        names: Names = {edit.added.name: None} if edit.added else edit.names
        attrs["column_names"] = renamed(attrs["column_names"], names)
    env = attrs.get("env")
    if isinstance(env, dict):
        spaces = {group: env[key] for group, key in SPACES.items() if env.get(key) is not None}
        described = list(spaces)
        _edit_spaces(spaces, fields, edit)
        for group in described:
            if group in spaces:
                env[SPACES[group]] = spaces[group]
            else:
                del env[SPACES[group]]
    return attrs


def replaced_attrs(old: dict[str, Any], new: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The `attrs` of a `FieldEdit`, given those before and after it."""
    return {
        key: {part: old[key].get(part) for part in old[key] | new[key] if old[key].get(part) != new[key].get(part)}
        for key in old
        if old[key] != new[key]
    }


def attrs_before(attrs: dict[str, Any], edit: FieldEdit) -> dict[str, Any]:
    attrs = dict(attrs)
    for key, old in edit.attrs.items():
        if isinstance(attrs.get(key), dict):
            kept = {part: value for part, value in attrs[key].items() if part not in old}
            attrs[key] = kept | {part: value for part, value in old.items() if value is not None}
    return attrs


def statistics_after(data: bytes, start: int, edits: Iterable[FieldEdit]) -> bytes:
    """The statistics that were saved at byte `start`, under the names that later edits gave to their fields."""
    later = [edit.names for edit in edits if edit.names and edit.statistics > start]
    saved = (parse_object(data) or {}) if later else {}
    if not isinstance(saved.get("fields"), dict):
        return data
    for names in later:
        saved["fields"] = renamed(saved["fields"], names)
    return json.dumps(saved, separators=(",", ":")).encode()


def _edit_spaces(spaces: dict[str, Any], fields: Mapping[str, Field], edit: FieldEdit) -> None:
    """Change `spaces`, by group, in place. Only a Dict can gain or lose a part; any other group is removed."""
    groups = set(spaces)
    arriving = [(edit.added.name, _space_of(edit.added))] if edit.added else []
    for old, new in edit.names.items():
        group = old.partition("/")[0]
        space = _take(spaces, old.split("/"))
        if space is None:
            groups.discard(group)
        if new is not None:
            arriving.append((new, space or _space_of(fields[old])))
    for name, space in arriving:
        if not _put(spaces, name.split("/"), space):
            groups.discard(name.partition("/")[0])
    for group in spaces.keys() - groups:
        del spaces[group]


def _parts(space: Any) -> dict[str, Any] | None:
    is_dict = isinstance(space, dict) and space.get("type") == "Dict" and isinstance(space.get("spaces"), dict)
    return space["spaces"] if is_dict else None


def _take(spaces: dict[str, Any], path: list[str]) -> Any:
    """Remove and return the space at `path`, and remove the Dicts that this empties. None if there is no such space."""
    if len(path) == 1:
        return spaces.pop(path[0], None)
    parts = _parts(spaces.get(path[0]))
    if parts is None:
        return None
    space = _take(parts, path[1:])
    if not parts:
        del spaces[path[0]]
    return space


def _put(spaces: dict[str, Any], path: list[str], space: Any) -> bool:
    if len(path) == 1:
        spaces[path[0]] = space
        return True
    parts = _parts(spaces.setdefault(path[0], {"type": "Dict", "spaces": {}}))
    return parts is not None and _put(parts, path[1:], space)


def _space_of(known: Field) -> dict[str, Any]:
    """The space of all values that a field can hold."""
    if is_text(known):
        return {"type": "Text"}
    bounds: dict[str, Any] = {"low": 0, "high": 1}
    if known.dtype.kind == "f":
        bounds = {"low": "-inf", "high": "inf"}
    elif known.dtype.kind != "b":
        bounds = {"low": int(np.iinfo(known.dtype).min), "high": int(np.iinfo(known.dtype).max)}
    return {"type": "Box", "shape": list(known.shape), "dtype": known.dtype.name, **bounds}
