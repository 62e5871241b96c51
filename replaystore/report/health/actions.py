"""Actions against the space that the store says they come from."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore._messages import counted
from replaystore._nesting import is_under
from replaystore.report.health.findings import Finding, listed
from replaystore.report.reading import blocks, feature_names
from replaystore.schema import Field
from replaystore.views.spans import RowIndex
from replaystore.views.view import View

_STUCK_SHARE, _STUCK_STEPS = 0.95, 20
_ROUNDING = 1e-6


class Bounds(NamedTuple):
    low: Array
    high: Array


def is_continuous(field: Field) -> bool:
    return field.dtype.kind == "f"


def bounds_of(view: View) -> dict[str, Bounds]:
    """Of each action field that `attrs["env"]` describes. Anyone may have written that, in any form."""
    found = {}
    for name, field in view.fields.items():
        if is_under(name, "actions"):
            try:
                space = view.attrs["env"]["action_space"]
                for key in name.split("/")[1:]:
                    space = space["spaces"][int(key) if space["type"] == "Tuple" else key]
                found[name] = Bounds(*(np.broadcast_to(edge, field.shape).ravel() for edge in _edges(space)))
            except (LookupError, OverflowError, TypeError, ValueError):
                continue
    return found


def _edges(space: dict[str, Any]) -> tuple[Array, Array]:
    if space["type"] == "Box":
        return np.array(space["low"], float), np.array(space["high"], float)
    if space["type"] == "MultiBinary":
        return np.array(0.0), np.array(1.0)
    start = np.array(space["start"], float)
    return start, start + np.array(space["n" if space["type"] == "Discrete" else "nvec"], float) - 1


def check(view: View, field: Field, bounds: Bounds) -> Iterator[Finding]:
    low, high = bounds
    slack = [np.where(np.isfinite(edge), _ROUNDING * np.maximum(np.abs(edge), 1), 0) for edge in bounds]
    outside_ids, stuck_ids, outside_steps = [], [], 0
    stuck_features = np.zeros(len(low), bool)
    for spans in view.spans.blocks(max((1 << 20) // len(low), 1)):
        outside, at_bound = np.zeros(len(spans), np.int64), np.zeros((2, len(spans), len(low)), np.int64)
        for block in blocks(view.column(field.name), RowIndex(spans, "step")):
            beyond = (block.values < low - slack[0]) | (block.values > high + slack[1])
            outside[block.spans] += block.reduce(np.add, (beyond & np.isfinite(block.values)).any(axis=1))
            for side, edge in enumerate(bounds):
                at_bound[side, block.spans] += block.reduce(np.add, np.abs(block.values - edge) <= slack[side])
        steps = spans.steps[:, None]
        stuck = (at_bound.max(axis=0) >= _STUCK_SHARE * steps) & (steps >= _STUCK_STEPS) & (low < high)
        outside_steps += int(outside.sum())
        outside_ids += spans.ids[outside > 0].tolist()
        stuck_ids += spans.ids[stuck.any(axis=1)].tolist()
        stuck_features |= stuck.any(axis=0)
    if outside_ids:
        yield Finding(
            "actions_outside",
            "warning",
            field.name,
            f"The action is outside its space in {counted(outside_steps, 'step')}.",
            "The environment probably clipped it, so what is stored is not what was done. "
            "Clip the actions with rs.transform, or correct the space.",
            outside_ids,
        )
    if stuck_ids and is_continuous(field):
        names = listed(feature_names(view, field, np.flatnonzero(stuck_features)))
        yield Finding(
            "actions_stuck",
            "warning",
            field.name,
            f"{names} stays at one bound for {_STUCK_SHARE:.0%} or more of an episode.",
            "Unless it is a gripper or a throttle that is meant to be held, the policy saturated or its output was "
            "scaled wrongly. Delete these episodes, or record them again.",
            stuck_ids,
        )
