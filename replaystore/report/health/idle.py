"""Check for episodes that start or end with nothing moving, and find the steps to keep."""

import math
from collections.abc import Iterator

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._nesting import is_under
from replaystore.report.health.findings import Finding
from replaystore.report.reading import FieldReader, is_image_field
from replaystore.schema import Field, is_text
from replaystore.views.overview import stated_fps
from replaystore.views.view import View

_TOLERANCE = 0.01  # of a feature's range
_NOISE_FACTOR = 8  # times the median change of a feature that has little but noise
_MIN_STEPS = 10
_SHARES = (0.02, 0.1)  # of an episode. Between these, an idle part counts if it takes `_MIN_SECONDS`
_MIN_SECONDS = 2


def check(view: View, clock: Field | None) -> Iterator[Finding]:
    """Idle means that actions, rewards and all observations but pictures and the `clock` stay as they are."""
    fields = [
        field
        for name, field in view.fields.items()
        if any(is_under(name, group) for group in ("observations", "actions", "rewards"))
        and not (is_text(field) or is_image_field(field) or field == clock)
    ]
    tolerances = {field: _tolerance(FieldReader(view, field)) for field in fields}
    steps = view.spans.steps
    enough = _MIN_SECONDS * (stated_fps(view) or math.inf)
    needed = np.ceil(np.clip(enough, _SHARES[0] * steps, _SHARES[1] * steps)).clip(_MIN_STEPS).astype(np.int64)
    before, after = (_idle_steps(view, tolerances, needed, at_end) for at_end in (False, True))
    after[view.spans.terminated] = 0  # the ending would go with them
    is_idle = (before + after > 0) & (before + after < steps) & (steps == view.spans.episode_steps)
    if is_idle.any():
        parts = {"start": before[is_idle], "end": after[is_idle]}
        sizes = " and ".join(f"up to {part.max():,} steps at the {name}" for name, part in parts.items() if part.any())
        share = (before + after)[is_idle].sum() / steps.sum()
        message = f"Nothing moves for {sizes}. That is {share:.1%} of all steps. Pictures were not looked at."
        advice = "A policy that imitates these steps learns to wait. Unless waiting is part of the task, trim them."
        kept = np.stack([before, steps - after], axis=1)[is_idle].tolist()
        edits = [f"--trim {start}:{stop}" for start, stop in kept]
        yield Finding("idle", "note", None, message, advice, view.spans.ids[is_idle].tolist(), keep=kept, edits=edits)


def _tolerance(reader: FieldReader) -> Array:
    """How far each feature may move while it counts as still. One that is small beside the others may be all noise."""
    if reader.field.dtype.kind != "f" or reader.rows.total < 2:
        return np.zeros(reader.size)
    numbers = reader.sample(reader.rows.total - 1)
    table = reader.table(numbers)
    ranges = np.nan_to_num(np.subtract(*np.nanquantile(table, [0.999, 0.001], axis=0)))
    noise = np.nan_to_num(np.nanmedian(np.abs(reader.table(numbers + 1) - table), axis=0))
    tolerance: Array = np.maximum(_TOLERANCE * ranges, np.minimum(_NOISE_FACTOR * noise, _TOLERANCE * ranges.max()))
    return tolerance


def _idle_steps(view: View, tolerances: dict[Field, Array], needed: Ints, at_end: bool) -> Ints:
    """For each episode, its idle steps at one end, or 0 if they are fewer than `needed`."""
    idle = view.spans.steps
    chosen = np.flatnonzero(idle > needed)
    for field, tolerance in tolerances.items():
        if len(chosen):
            reader = FieldReader(view, field, view.spans[chosen])
            idle[chosen] = np.minimum(idle[chosen], _still_steps(reader, tolerance, at_end))
            chosen = chosen[idle[chosen] >= needed[chosen]]
    idle[np.setdiff1d(np.arange(len(idle)), chosen)] = 0
    return idle


def _still_steps(reader: FieldReader, tolerance: Array, at_end: bool) -> Ints:
    """For each span, the steps from one end in which the field stays near its value at that end."""
    offsets = reader.rows.offsets
    steps = reader.spans.steps
    still = steps.copy()
    start = 0
    for block in reader.blocks():
        rows = np.arange(start, start + len(block.values))
        spans = reader.rows.spans_of(rows)
        edges = reader.table(offsets[1:][block.spans] - 1 if at_end else offsets[block.spans])
        is_near = (np.abs(block.values - edges[spans - block.spans.start]) <= tolerance).all(axis=1)
        t = rows - offsets[spans]
        steps_outside = steps[spans] - 1 - t if at_end else t - (reader.field.kind == "state")
        least = block.reduce(np.minimum, np.where(is_near, steps[spans], steps_outside))
        still[block.spans] = np.minimum(still[block.spans], least)
        start += len(rows)
    return still
