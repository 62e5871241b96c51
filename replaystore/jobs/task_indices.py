"""Renumbering `task_index` in a merge, so that each index still stands for one task."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore._messages import advice
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidValueError
from replaystore.schema import Field, is_text
from replaystore.storage.format import records
from replaystore.views.tasks import FIELD, Texts, episode_indices, has_indices, texts_by_index
from replaystore.views.view import View


class _Use(NamedTuple):
    """The texts that the dataset named `source` gives to one index."""

    source: str
    texts: set[str]


def reconcile(sources: list[tuple[str, Dataset]], fields: dict[str, Field]) -> tuple[list[dict[int, int]], list[str]]:
    """For each dataset the indices that change (old -> new), and warnings. Earlier datasets keep their numbers."""
    unchanged: list[dict[int, int]] = [{} for _ in sources]
    if not has_indices(fields):
        return unchanged, []
    field = fields[FIELD]
    texts_by_source = [texts_by_index(view_of(data)) for _, data in sources]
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
    return (records.checksum([renumber(indices, numbers).data]) for indices in episode_indices(view))
