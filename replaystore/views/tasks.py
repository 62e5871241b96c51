"""Which task each value of the field `task_index` stands for.

Each LeRobot dataset numbers its own tasks from 0. `convert` keeps the number as a field, and the text in each episode's
metadata: under "task" for the first step, and under "tasks", by number, if the task changes within the episode.
"""

import math
from collections.abc import Iterator

import numpy as np

from replaystore._arrays import Array
from replaystore.schema import Field
from replaystore.views.view import View

FIELD = "task_index"
Texts = dict[int, set[str]]  # for each index in a dataset, the texts that episodes give it


def has_indices(fields: dict[str, Field]) -> bool:
    field = fields.get(FIELD)
    return field is not None and field.dtype.kind in "iuf" and math.prod(field.shape) == 1


def episode_indices(view: View) -> Iterator[Array]:
    """Each episode's task indices."""
    if not len(view.spans):
        return
    column = view.column(FIELD)
    kind = view.fields[FIELD].kind
    for group in view.groups(column.row_bytes):
        counts = group.counts(kind)
        yield from np.split(column.read_runs(group.starts(kind), counts).ravel(), np.cumsum(counts)[:-1])


def texts_by_index(view: View) -> Texts:
    table: Texts = {}
    for indices, metadata in zip(episode_indices(view), view.metadata(), strict=True):
        by_index = metadata.get("tasks")
        given = by_index if isinstance(by_index, dict) else {str(indices[0]).removesuffix(".0"): metadata.get("task")}
        for index in np.unique(indices[np.isfinite(indices)]).astype(np.int64).tolist():
            texts = table.setdefault(index, set())
            if isinstance(text := given.get(str(index)), str):
                texts.add(text)
    return table
