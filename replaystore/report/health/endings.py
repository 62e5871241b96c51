"""Check for two common mistakes at an episode's end: a time limit stored as termination, and a stored reset."""

from collections.abc import Iterator

import numpy as np

from replaystore._arrays import Array
from replaystore._messages import counted
from replaystore.report.health.findings import Finding, Severity
from replaystore.report.health.frames import ComparingReader
from replaystore.report.reading import BLOCK_BYTES, FieldReader, is_image_field
from replaystore.schema import Field
from replaystore.views.spans import Spans
from replaystore.views.view import View

_JUMP_FACTOR = 2  # times the largest usual step


def time_limit(view: View) -> Iterator[Finding]:
    """Report if many episodes have exactly the longest length, and all of them are marked as terminated."""
    steps, terminated = view.spans.steps, view.spans.terminated
    limit = int(steps.max())
    at_limit = steps == limit
    count = int(at_limit.sum())
    just_below = int(np.count_nonzero((steps >= 0.9 * limit - 1) & ~at_limit))
    if limit > 1 and terminated[at_limit].all() and count >= 3 and count > 3 * just_below:
        which = f"All {count:,} episodes" if at_limit.all() else f"{count:,} of {counted(len(steps), 'episode')}"
        severity: Severity = "warning" if at_limit.all() or (limit >= 10 and count >= 5) else "note"
        message = f"{which} terminate after exactly {limit:,} steps, and none runs longer."
        advice = "If that is a time limit, values are not bootstrapped where they should be. Mark these as truncated."
        ids = view.spans.ids[at_limit].tolist()
        yield Finding("time_limit", severity, None, message, advice, ids, edits=["--truncated"] * count)


def last_step_jump(view: View, spans: Spans, fields: list[Field]) -> Iterator[Finding]:
    """Report episodes whose last observation is far from the previous one, and looks like a first observation.

    A crash also jumps, but not to a start state. If many last observations both jump and equal the next episode's
    first observation, then every episode with that equality is reported, even without a jump.
    """
    by_field = [_classify_last_observations(ComparingReader(view, field, spans)) for field in fields]
    jumps, at_start, equals_next = zip(*by_field, strict=True)
    found = np.any(jumps, axis=0) & np.all(at_start, axis=0)
    continued = np.all(equals_next, axis=0)
    if is_image_field(fields[0]) and 2 * found.sum() < len(found):  # in a grid world, some walks lead back to the start
        return
    if 4 * (found & continued).sum() >= max(continued.sum(), 8):
        found |= continued
    if found.any():
        name = fields[0].name if len(fields) == 1 else "observations"
        message = "The last observation jumps to what looks like the start of an episode."
        advice = (
            "The observation after a reset was probably stored in place of the real last one, which is easy with a "
            "vector environment's autoreset. Record with rs.gym.record, or trim the last step off the truncated "
            "episodes. To keep that step, drop each last observation with rs.transform: an episode may lack it."
        )
        faulty = spans[found]
        yield Finding("last_step_jump", "warning", name, message, advice, faulty.ids.tolist(), edits=_trims(faulty))


def _trims(spans: Spans) -> list[str | None]:
    """The edits that cut off the last row of observations. A terminated episode would lose its ending, so has none."""
    steps_cut = 1 + spans.lacks_last  # if that row has an action, one step less would still end in it
    is_whole = spans.steps == spans.episode_steps  # a sample may be only the start of an episode
    can_trim = is_whole & ~spans.terminated & (spans.steps > steps_cut)
    return [f"--trim :-{count}" if can else None for count, can in zip(steps_cut, can_trim, strict=True)]


def _classify_last_observations(reader: ComparingReader) -> tuple[Array, Array, Array]:
    """For each span: whether its last observation jumps, resembles a first one, and equals the next span's first."""

    def distance(one: Array, other: Array) -> Array:
        beyond_noise: Array = (np.abs(one - other) - reader.noise).clip(min=0)
        return beyond_noise

    rows = reader.rows
    firsts, lasts = rows.offsets[:-1], rows.offsets[1:] - 1
    usual, low, high = (0.0, 0.0, 0.0) if reader.is_image else _usual_steps_and_starts(reader)
    followed = np.append(~reader.spans.resumed[1:], False)
    jumps, at_start, equals_next = np.zeros((3, len(firsts)), bool)
    size = max(BLOCK_BYTES // reader.column.row_bytes // 4, 1)
    for part in (slice(start, start + size) for start in range(0, len(firsts), size)):
        last = reader.table(lasts[part])
        previous = reader.table(np.maximum(lasts[part] - 1, firsts[part]))
        following = reader.table((lasts[part] + 1).clip(max=rows.total - 1))
        step = distance(last, previous)
        equals_next[part] = (last == following).all(axis=1) & followed[part]
        if reader.is_image:
            at_start[part] = 4 * distance(last, reader.table(firsts[part])).sum(axis=1) < step.sum(axis=1)
            earlier_step = distance(previous, reader.table(np.maximum(lasts[part] - 2, firsts[part])))
            jumps[part] = at_start[part] | (step.sum(axis=1) > _JUMP_FACTOR * earlier_step.sum(axis=1))
        else:
            jumps[part] = (step > _JUMP_FACTOR * usual).any(axis=1)
            at_start[part] = ~((last < low) | (last > high)).any(axis=1)
    return jumps, at_start | equals_next, equals_next


def _usual_steps_and_starts(reader: FieldReader) -> tuple[Array, Array, Array]:
    """For each feature, the largest usual step other than a last one, and a generous range around first values."""
    rows = reader.rows
    numbers = reader.sample(rows.total)
    numbers = numbers[numbers + 2 < rows.offsets[rows.spans_of(numbers) + 1]]
    starts = reader.table(rows.offsets[reader.sample(len(reader.spans))])
    low, high = np.nanmin(starts, axis=0), np.nanmax(starts, axis=0)
    if len(numbers) < 20:
        return np.full_like(low, np.inf), low, high
    steps = np.abs(reader.table(numbers + 1) - reader.table(numbers))
    usual = np.nanquantile(steps, 0.999, axis=0, method="higher")
    margin = (high - low) / 2 + usual
    return usual, low - margin, high + margin
