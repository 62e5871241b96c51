"""Decides which source keys each target is made of: the format's default, overridden by the user's `columns`.

A target is a field of the store, or a role: a flag or a label that describes episodes.
"""

import fnmatch
from collections.abc import Collection, Iterable

from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.segmenting.names import as_list, is_step_field
from replaystore.formats.source import SourceRows

END_FLAGS = ("terminated", "truncated", "done")
FLAGS = (*END_FLAGS, "first", "resumed")
LABELS = ("episode", "split", "metadata")
ROLES = FLAGS + LABELS

Meaning = dict[str, str | list[str]]  # field or role -> its source key, or the keys to stack into a vector


def merge(rows: SourceRows, asked: Meaning, targets: Iterable[str], not_successors: Collection[str]) -> Meaning:
    """Add the format's defaults to the user's choices, `asked`, except where the user named the key or the target."""
    default: Meaning = dict(rows.meaning)
    if rows.others is not None:
        used = keys_of(default, take_successors(rows, dict(default), not_successors))
        rest: Meaning = {key: key for key in rows.arrays if key not in used}
        later = keys_of(_successors_by_name(rows, rest, not_successors))
        for key in rest:
            if key not in later:
                path = f"{rows.others}/{key}".lstrip("/")
                is_taken = path in ROLES or path in default or is_under(path, "next_observations")
                default[f"source_{path}" if is_taken else path] = key
    taken = keys_of(asked)
    kept = {
        target: keys
        for target, keys in default.items()
        if taken.isdisjoint(as_list(keys)) and not any(is_under(target, name) for name in targets)
    }
    return kept | asked


def take_successors(rows: SourceRows, meaning: Meaning, not_successors: Collection[str]) -> Meaning:
    """Return field -> keys of its next value. Remove the `next_observations` targets from `meaning`."""
    found = {t.removeprefix("next_"): meaning.pop(t) for t in list(meaning) if is_under(t, "next_observations")}
    if stray := [path for path in found if path not in meaning]:
        raise InvalidValueError(f"next_{stray[0]} is given, but there is no field {stray[0]!r} for it to follow.")
    fields = {target: keys for target, keys in meaning.items() if target not in found and target not in ROLES}
    observed = {target: keys for target, keys in fields.items() if is_under(target, "observations")}
    others = {target: keys for target, keys in fields.items() if target not in observed}
    found |= _successors_by_name(rows, observed, {*not_successors, *keys_of(observed)})
    found |= _successors_by_name(rows, others, {*not_successors, *keys_of(meaning)})  # a field is never a successor
    return found


def _successors_by_name(rows: SourceRows, fields: Meaning, excluded: Collection[str]) -> Meaning:
    """For each of `fields`, the keys whose names say that they hold its next value, unless they are `excluded`."""
    found: Meaning = {}
    for target, keys in fields.items():
        if is_step_field(target):
            continue
        later = [rows.successors.get(key, f"next_{key}") for key in as_list(keys)]
        if not all(key in rows.arrays and key not in excluded for key in later):
            continue
        pairs = [(rows.arrays[key], rows.arrays[other]) for key, other in zip(as_list(keys), later, strict=True)]
        are_comparable = all(a.shape == b.shape and lazy.is_numeric(a) and lazy.is_numeric(b) for a, b in pairs)
        if is_under(target, "observations") or are_comparable:
            found[target] = later[0] if isinstance(keys, str) else later
    return found


def keys_named(wanted: list[str], rows: SourceRows, asked: Meaning, by_key: bool = True) -> set[str]:
    """The keys of the `wanted` fields and of their successors. With `by_key`, also the keys that match by name."""
    if not wanted:
        return set()
    fields = merge(rows, asked, [], ())
    later = take_successors(rows, fields, ())
    fields |= {f"next_{target}": keys for target, keys in later.items()}
    found: set[str] = set()
    for name in wanted:
        found |= keys_of({t: keys for t, keys in fields.items() if is_under(t, name) or is_under(t, f"next_{name}")})
        if by_key:
            found.update(key for key in rows.arrays if _matches(key, name))
    return found


def is_dropped(keys: str | list[str], dropped: list[str], rows: SourceRows) -> bool:
    """Whether the user left out all these keys by their names in the source, rather than by a field's name."""
    patterns = [name for name in dropped if name not in rows.meaning]
    return all(any(_matches(key, name) for name in patterns) for key in as_list(keys))


def _matches(key: str, name: str) -> bool:
    return is_under(key, name) or fnmatch.fnmatchcase(key, name.replace("[", "[[]"))


def keys_of(*meanings: Meaning) -> set[str]:
    return {key for meaning in meanings for keys in meaning.values() for key in as_list(keys)}
