"""Check actions against the action space in the store's attributes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore._messages import counted
from replaystore._nesting import is_under
from replaystore.report.health.findings import Finding, join_first
from replaystore.report.reading import FieldReader
from replaystore.schema import Field, is_text
from replaystore.views.view import View

_STUCK_SHARE = 0.95  # of an episode's steps at one bound
_MIN_STUCK_STEPS = 20  # shorter episodes are never called stuck
_RELATIVE_TOLERANCE = 1e-6


def action_bounds(view: View) -> dict[str, tuple[Array, Array]]:
    """The (low, high) of each action field that `attrs["env"]` describes. A malformed description is skipped."""
    bounds = {}
    for name, field in view.fields.items():
        if is_under(name, "actions") and not is_text(field):
            try:
                space = view.attrs["env"]["action_space"]
                for key in name.split("/")[1:]:
                    space = space["spaces"][int(key) if space["type"] == "Tuple" else key]
                low, high = _space_bounds(space)
                bounds[name] = np.broadcast_to(low, field.shape).ravel(), np.broadcast_to(high, field.shape).ravel()
            except (LookupError, OverflowError, TypeError, ValueError):
                continue
    return bounds


def _space_bounds(space: dict[str, Any]) -> tuple[Array, Array]:
    if space["type"] == "Box":
        return np.array(space["low"], float), np.array(space["high"], float)
    if space["type"] == "MultiBinary":
        return np.array(0.0), np.array(1.0)
    start = np.array(space["start"], float)
    return start, start + np.array(space["n" if space["type"] == "Discrete" else "nvec"], float) - 1


def check(view: View, field: Field, low: Array, high: Array) -> Iterator[Finding]:
    tolerance = np.where(np.isfinite([low, high]), _RELATIVE_TOLERANCE * np.maximum(np.abs([low, high]), 1), 0)
    outside_ids, stuck_ids = [], []
    outside_steps = 0
    stuck_features = np.zeros(len(low), bool)
    for spans in view.spans.blocks(max((1 << 20) // len(low), 1)):
        outside = np.zeros(len(spans), np.int64)
        at_bound = np.zeros((2, len(spans), len(low)), np.int64)
        for block in FieldReader(view, field, spans).blocks():
            beyond = (block.values < low - tolerance[0]) | (block.values > high + tolerance[1])
            outside[block.spans] += block.reduce(np.add, (beyond & np.isfinite(block.values)).any(axis=1))
            for side, bound in enumerate((low, high)):
                at_bound[side, block.spans] += block.reduce(np.add, np.abs(block.values - bound) <= tolerance[side])
        steps = spans.steps[:, None]
        stuck = (at_bound.max(axis=0) >= _STUCK_SHARE * steps) & (steps >= _MIN_STUCK_STEPS) & (low < high)
        outside_steps += int(outside.sum())
        outside_ids += spans.ids[outside > 0].tolist()
        stuck_ids += spans.ids[stuck.any(axis=1)].tolist()
        stuck_features |= stuck.any(axis=0)
    if outside_ids:
        message = f"The action is outside its space in {counted(outside_steps, 'step')}."
        advice = (
            "The environment probably clipped it, so the stored action is not the executed one. "
            "Clip the actions with rs.transform, or correct the space."
        )
        yield Finding("actions_outside", "warning", field.name, message, advice, outside_ids)
    if stuck_ids and field.dtype.kind == "f":
        names = join_first(FieldReader(view, field).feature_names(np.flatnonzero(stuck_features)))
        message = f"{names} stays at one bound for {_STUCK_SHARE:.0%} or more of an episode."
        advice = (
            "Unless it is a gripper or a throttle that is meant to be held, the policy saturated or its output was "
            "scaled wrongly."
        )
        yield Finding("actions_stuck", "warning", field.name, message, advice, stuck_ids)
