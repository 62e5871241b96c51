"""Choose the episodes that a report shows in full."""

from collections.abc import Sequence

import numpy as np

from replaystore._arrays import Array
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidValueError
from replaystore.report.health import Finding
from replaystore.report.html.distributions import varies
from replaystore.report.html.listing import Task, instructions

MAX_EPISODES = 12
_USUAL_EPISODES = 8  # only the first episode of a finding is added beyond these


def by_id(data: Dataset, ids: Sequence[int]) -> dict[int, str]:
    """Positions, each with no label."""
    if len(ids) > MAX_EPISODES:
        raise InvalidValueError(f"A report shows up to {MAX_EPISODES} episodes, not {len(ids)}. Choose fewer.")
    rows = view_of(data).spans.rows
    return {int((rows == view_of(data.select([number])).spans.rows[0]).argmax()): "" for number in ids}


def by_interest(data: Dataset, returns: Array, findings: Sequence[Finding], tasks: Sequence[Task]) -> dict[int, str]:
    """Positions with labels: three that span the dataset, one for each finding and task, then more with findings."""
    chosen = _spanning(data, returns)
    named = [np.flatnonzero(np.isin(data.ids, finding.ids)).tolist() for finding in findings]
    for positions in named:
        if positions and len(chosen) < MAX_EPISODES and chosen.keys().isdisjoint(positions):
            chosen[positions[0]] = ""
    covered = instructions(view_of(data), np.array(sorted(chosen), np.int64))
    for task in tasks[:_USUAL_EPISODES]:
        if len(chosen) < _USUAL_EPISODES and task.text not in covered:
            chosen[task.positions[0]] = "Another task"
    for positions in sorted(named, key=len):
        if len(chosen.keys() | positions) <= _USUAL_EPISODES:
            chosen |= {position: "" for position in positions if position not in chosen}
    return chosen


def _spanning(data: Dataset, returns: Array) -> dict[int, str]:
    """Three by return, by length or, if those are all equal, by order."""
    finite = np.flatnonzero(np.isfinite(returns))
    if len(data) <= 1:
        return dict.fromkeys(range(len(data)), "")
    if varies(returns):
        labels, order = ("Best", "Median", "Worst"), finite[np.argsort(-returns[finite], kind="stable")]
    elif np.ptp(data.lengths):
        labels, order = ("Longest", "Median", "Shortest"), np.argsort(-data.lengths, kind="stable")
    else:
        labels, order = ("First", "Middle", "Last"), np.arange(len(data))
    return dict(zip(order[[0, len(order) // 2, -1]].tolist(), labels, strict=True))
