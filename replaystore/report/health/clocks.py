"""Check a field of times for gaps, jitter and steps backwards."""

from collections.abc import Iterator

import numpy as np

from replaystore._messages import counted
from replaystore.report.health.findings import Finding
from replaystore.report.reading import FieldReader
from replaystore.schema import Field
from replaystore.times import TIME_FIELD_ATTRIBUTE, as_duration, gap_limit, usual_step
from replaystore.views.view import View

CHECKS = ("time_gaps", "time_backwards", "time_jitter")
_NAMES = ("time", "timestamp", "timestamps", "stamp")
_JITTER = 0.25  # of the usual step
_MAX_JITTERY_SHARE = 0.1  # of an episode's steps
_MIN_JITTERY_STEPS = 5


def time_field(view: View) -> Field | None:
    """The field that `convert(time=)` made, or else one with a usual name. It has one number a row."""
    names = [view.attrs.get(TIME_FIELD_ATTRIBUTE), *_NAMES]
    names += [name for name in view.fields if name.rpartition("/")[2] in _NAMES]
    fields = (view.fields[name] for name in names if isinstance(name, str) and name in view.fields)
    return next((field for field in fields if field.shape in ((), (1,)) and field.dtype.kind in "iuf"), None)


def check(view: View, field: Field) -> list[Finding] | None:
    """None if the field does not count time after all, as a time that remains or that a step took does not."""
    reader = FieldReader(view, field)
    numbers = reader.sample(reader.rows.total - 1)
    numbers = numbers[reader.rows.spans_of(numbers) == reader.rows.spans_of(numbers + 1)]
    sample = (reader.table(numbers + 1) - reader.table(numbers)).ravel()
    is_seconds = field.name == view.attrs.get(TIME_FIELD_ATTRIBUTE)
    if not (sample > 0).any() or (not is_seconds and (sample > 0).sum() < 3 * (sample < 0).sum()):
        return None
    return list(_findings(reader, usual_step(sample), gap_limit(sample), is_seconds))


def _findings(reader: FieldReader, usual: float, limit: float, is_seconds: bool) -> Iterator[Finding]:
    gaps, backward, uneven = np.zeros((3, len(reader.spans)), np.int64)
    longest = 0.0
    for block in reader.blocks(overlap=1):
        times = block.values.ravel().astype(np.float64)
        steps = np.diff(times, prepend=np.nan)
        steps[block.starts] = np.nan
        steps[~np.isfinite(steps)] = np.nan
        longest = max(longest, float(np.nanmax(steps, initial=0)))
        is_uneven = (np.abs(steps - usual) > _JITTER * usual) & (steps >= 0) & (steps <= limit)
        for counts, found in ((gaps, steps > limit), (backward, steps < 0), (uneven, is_uneven)):
            counts[block.spans] += block.reduce(np.add, found)

    def shown(step: float) -> str:
        return as_duration(step) if is_seconds else f"{step:.4g}"

    name = reader.field.name
    ids = reader.spans.ids
    cutting = "Convert the source again with --max-gap, which cuts episodes there, or cut them with rs.transform."
    if gaps.any():
        message = (
            f"It has {counted(int(gaps.sum()), 'gap')}, of up to {shown(longest)}. A step is usually {shown(usual)}."
        )
        advice = f"Transitions and windows run across a gap as if it were one step. {cutting}"
        yield Finding("time_gaps", "warning", name, message, advice, ids[gaps > 0].tolist())
    if backward.any():
        message = f"It goes backwards in {counted(int(backward.sum()), 'step')}."
        advice = (
            f"If rows are out of order, sort the source. Otherwise runs were joined, or the clock was set. {cutting}"
        )
        yield Finding("time_backwards", "warning", name, message, advice, ids[backward > 0].tolist())
    is_jittery = (uneven >= _MIN_JITTERY_STEPS) & (uneven > _MAX_JITTERY_SHARE * reader.spans.steps)
    if is_jittery.any():
        share = uneven[is_jittery].sum() / reader.spans.steps[is_jittery].sum()
        message = f"{share:.0%} of these episodes' steps differ from the usual {shown(usual)} by over {_JITTER:.0%}."
        advice = (
            "Unless the model takes the dt of transitions, convert the source again with --rate, which resamples it."
        )
        yield Finding("time_jitter", "warning", name, message, advice, ids[is_jittery].tolist())
