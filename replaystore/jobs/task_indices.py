"""Renumbering `task_index` in a merge, so that each index still stands for one task.

Each LeRobot dataset numbers its own tasks from 0. `convert` keeps the number as a field, and the text in each episode's
metadata: under "task" for the first step, and under "tasks", by number, if the task changes within the episode.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore._messages import advice
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidValueError
from replaystore.schema import Field, is_text
from replaystore.storage.format import records
from replaystore.views.view import View

FIELD = "task_index"
Texts = dict[int, set[str]]  # for each index in a dataset, the texts that episodes give it


class _Use(NamedTuple):
    """The texts that the dataset named `source` gives to one index."""

    source: str
    texts: set[str]


def reconcile(sources: list[tuple[str, Dataset]], fields: dict[str, Field]) -> tuple[list[dict[int, int]], list[str]]:
    """For each dataset the indices that change (old -> new), and warnings. Earlier datasets keep their numbers."""
    unchanged: list[dict[int, int]] = [{} for _ in sources]
    field = fields.get(FIELD)
    if field is None or field.dtype.kind not in "iuf" or math.prod(field.shape) != 1:
        return unchanged, []
    texts_by_source = [_task_texts(view_of(data)) for _, data in sources]
    uses: dict[int, list[_Use]] = {}
    for (name, _), table in zip(sources, texts_by_source, strict=True):
        for index, texts in table.items():
            uses.setdefault(index, []).append(_Use(name, texts))
    clashes = [
        (index, one, other)
        for index, (one, *others) in sorted(uses.items())
        for other in others
        if other.texts != one.texts or not one.texts
    ]
    if not clashes:
        return unchanged, []
    with_texts = [(index, one, other) for index, one, other in clashes if one.texts and other.texts]
    index, *pair = (with_texts or clashes)[0]
    example = f"{FIELD} {index} is " + " and ".join(
        f"{' or '.join(map(repr, sorted(texts))) or 'without text':.160} in {name!r}" for name, texts in pair
    )
    is_ambiguous = any(len(texts) > 1 for table in texts_by_source for texts in table.values())
    has_conflict = any(len(set().union(*(use.texts for use in used))) > 1 for used in uses.values())
    if is_ambiguous or not has_conflict:
        warning = (
            f"The new store may mix different tasks under one index: {example}. The indices were not changed, because "
            'the episodes\' metadata["task"] does not give each index one text.'
        )
        return unchanged, [warning]
    renumbered = _renumbering(texts_by_source, set(uses))
    largest = max(new for numbers in renumbered for new in numbers.values())
    if np.array(largest).astype(field.dtype).item() != largest:
        fix = advice(
            python=f'First widen it with rs.transform(data, dict, path, dtypes={{"{FIELD}": "int64"}}).',
            command=f"Make the stores again with `replaystore convert --dtype {FIELD}=int64`.",
        )
        raise InvalidValueError(f"{example}, and {field.dtype} is too small to give every task its own index. {fix}")
    warning = (
        f"{example}. So {FIELD} was renumbered, and each index now stands for one task. "
        'The old and new numbers are in attrs["merged"]["sources"].'
    )
    numeric = [name for name in fields if name != FIELD and not is_text(fields[name])]
    if related := [name for name in numeric if "task" in name or name.startswith("annotation/")]:
        warning += f" These fields were not renumbered, and may hold task numbers too: {related!r:.300}."
    return renumbered, [warning]


def _renumbering(texts_by_source: list[Texts], used: set[int]) -> list[dict[int, int]]:
    """Give each text one index: its own if that is free, or else a new one. An index without text is its own task."""
    unused = itertools.count(max(used) + 1)
    index_of: dict[Hashable, int] = {}
    taken: set[int] = set()
    renumbered = []
    for source, table in enumerate(texts_by_source):
        numbers = {}
        for index, texts in sorted(table.items()):
            task = min(texts) if texts else (source, index)
            if task not in index_of:
                index_of[task] = next(unused) if index in taken else index
                taken.add(index_of[task])
            if index_of[task] != index:
                numbers[index] = index_of[task]
        renumbered.append(numbers)
    return renumbered


def _episode_indices(view: View) -> Iterator[Array]:
    """Each episode's task indices."""
    if not len(view.spans):
        return
    column = view.column(FIELD)
    kind = view.fields[FIELD].kind
    for group in view.groups(column.row_bytes):
        counts = group.counts(kind)
        yield from np.split(column.read_runs(group.starts(kind), counts).ravel(), np.cumsum(counts)[:-1])


def _task_texts(view: View) -> Texts:
    table: Texts = {}
    for indices, metadata in zip(_episode_indices(view), view.metadata(), strict=True):
        by_index = metadata.get("tasks")
        given = by_index if isinstance(by_index, dict) else {str(indices[0]).removesuffix(".0"): metadata.get("task")}
        for index in np.unique(indices[np.isfinite(indices)]).astype(np.int64).tolist():
            texts = table.setdefault(index, set())
            if isinstance(text := given.get(str(index)), str):
                texts.add(text)
    return table


def renumber(indices: Array, numbers: dict[int, int]) -> Array:
    """
    >>> renumber(np.array([0, 1, 1, 2]), {0: 1, 1: 5})
    array([1, 5, 5, 2])
    """
    result = indices.copy()
    for index in np.unique(indices).tolist():
        if index in numbers:
            result[indices == index] = numbers[index]
    return result


def renumber_metadata(metadata: dict[str, Any], numbers: dict[int, int]) -> dict[str, Any]:
    """Renumber the keys of "tasks". A cut episode may list a task that it lacks, and that entry can be overwritten."""
    if not isinstance(metadata.get("tasks"), dict):
        return metadata
    keys = {str(old): str(new) for old, new in numbers.items()}
    unmoved = {key: text for key, text in metadata["tasks"].items() if key not in keys}
    return metadata | {"tasks": unmoved | {keys[key]: text for key, text in metadata["tasks"].items() if key in keys}}


def checksums(view: View, numbers: dict[int, int]) -> Iterator[int]:
    """A checksum of each episode's renumbered indices."""
    return (records.checksum([renumber(indices, numbers).data]) for indices in _episode_indices(view))
