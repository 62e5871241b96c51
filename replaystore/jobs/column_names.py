"""Carrying column names through `transform`, by finding where the user's function put each column's values."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array
from replaystore._nesting import flatten
from replaystore.schema import Field, is_text
from replaystore.storage.format import records

_MAX_COLUMNS = 2048  # wider fields, such as images, are not compared
Matches = NDArray[np.bool_]  # [new column, old column]: whether their values have always been equal
ColumnTrace = dict[tuple[str, str], Matches]  # by (new field, old field)


def named_columns(attrs: dict[str, Any], fields: dict[str, Field]) -> dict[str, list[Any]]:
    """The entries of `attrs["column_names"]` that give one name to each column of a field."""
    names = attrs.get("column_names")
    return {
        path: labels
        for path, labels in (names.items() if isinstance(names, dict) else ())
        if path in fields and not is_text(fields[path])
        if isinstance(labels, list) and len(labels) == math.prod(fields[path].shape) <= _MAX_COLUMNS
    }


def copy_columns(episode: dict[str, Any], paths: list[str]) -> dict[str, Array]:
    """Copy these fields before the function can change them in place."""
    arrays = _field_arrays(episode) if paths else {}
    return {path: _transposed_copy(_rows(arrays[path])) for path in paths}


def update_trace(trace: ColumnTrace, before: dict[str, Array], result: Mapping[str, Any]) -> None:
    """Rule out the pairs of columns that differ between one episode, `before`, and the function's `result`."""
    for path, value in (_field_arrays(result) if before else {}).items():
        sources = [old for old in before if (path, old) not in trace or trace[path, old].any()]
        if not sources or math.prod(np.shape(value)[1:]) > _MAX_COLUMNS:
            continue
        rows = _rows(value)
        if rows.dtype.kind not in "biuf":  # text has no columns
            continue
        after = _transposed_copy(rows)
        for source in sources:
            possible = trace.setdefault((path, source), np.ones((len(after), len(before[source])), bool))
            _clear_mismatches(possible, after, before[source])


def _field_arrays(episode: Mapping[str, Any]) -> dict[str, Any]:
    labels = ("terminated", "resumed", "split", "metadata")
    return flatten({key: value for key, value in episode.items() if key not in labels and value is not None})


def _rows(value: Any) -> Array:
    return np.asarray(value[0 : value.shape[0]] if hasattr(value, "shape") else value)


def _transposed_copy(rows: Array) -> Array:
    """A copy with one row for each column. It is float32, so that a cast does not count as a change."""
    with np.errstate(over="ignore"):
        columns = rows.reshape(len(rows), -1).T.astype(np.float32, order="C")
    columns[~np.isfinite(columns)] = np.inf  # NaN would not equal itself
    return columns


def _clear_mismatches(possible: Matches, new: Array, old: Array) -> None:
    """Clear the pairs of columns that differ. If the lengths differ, each new value must occur in the old column."""
    if new.shape[1] == old.shape[1]:
        new_sums, old_sums = ([records.checksum([column.data]) for column in side] for side in (new, old))
        possible &= np.equal.outer(new_sums, old_sums)
        return
    for source in np.flatnonzero(possible.any(axis=0)):
        targets = np.flatnonzero(possible[:, source])
        possible[targets, source] = np.isin(new[targets], old[source]).all(axis=1)


class CarriedNames(NamedTuple):
    kept: dict[str, Any]  # the new `attrs["column_names"]`
    lost: list[str]  # old fields that seem to be in the new store, but without their names
    reordered: list[str]  # fields that kept their path and shape, while columns moved


def carried_names(
    attrs: dict[str, Any], old: dict[str, Field], new: dict[str, Field], traces: Iterable[ColumnTrace]
) -> CarriedNames:
    """The column names that are correct for the new fields, given the traces of all parts."""
    matches: ColumnTrace = {}
    for trace in traces:
        for pair, possible in trace.items():
            matches[pair] = possible & matches.get(pair, True)
    named = named_columns(attrs, old)
    given = attrs["column_names"] if isinstance(attrs.get("column_names"), dict) else {}
    kept: dict[str, Any] = {}
    reordered = []
    for path, field in new.items():
        same_place = path in given and path in old and old[path].shape == field.shape
        if same_place and path not in named:
            kept[path] = given[path]
            continue
        found = {source: matches[path, source] for source in named if (path, source) in matches}
        labels = _infer_names(found, named, path if same_place else None)
        if labels is not None:
            kept[path] = labels
        if same_place and labels != named[path]:
            reordered.append(path)
    unnamed_shapes = {field.shape for path, field in new.items() if path not in kept and path not in old}
    lost = [
        path
        for path, labels in named.items()
        if path not in kept and (path in new or (old[path].shape in unnamed_shapes and labels not in kept.values()))
    ]
    return CarriedNames(kept, lost, reordered)


def _infer_names(found: dict[str, Matches], named: dict[str, list[Any]], own: str | None) -> list[Any] | None:
    """The names of one new field's columns, or None if any is uncertain. `own` is the old field that it replaces."""
    copied = [path for path, match in found.items() if len(match) == len(named[path]) and match.diagonal().all()]
    if own in copied:
        return named[own]
    if copied:
        return named[copied[0]] if all(named[path] == named[copied[0]] for path in copied) else None
    if not found:
        return None
    sources = []
    for column in range(len(next(iter(found.values())))):
        candidates = [(path, int(k)) for path, match in found.items() for k in np.flatnonzero(match[column])]
        if own is not None and (not candidates or (own, column) in candidates):
            candidates = [(own, column)]  # unchanged, or changed where it is, as by scaling or clipping
        names = [named[path][k] for path, k in candidates]
        if not names or any(name != names[0] for name in names):
            return None
        sources.append(candidates[0])
    return [named[path][k] for path, k in sources] if len(set(sources)) == len(sources) else None
