"""The two ways in which recorders get an episode's end wrong."""

from collections.abc import Iterator

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._messages import counted
from replaystore.report.health.findings import Finding
from replaystore.report.images import is_picture
from replaystore.report.reading import BLOCK_BYTES, sample_numbers, table_at
from replaystore.schema import Field
from replaystore.views.spans import RowIndex
from replaystore.views.view import View

_JUMP = 2  # times the largest usual step


def time_limit(view: View) -> Iterator[Finding]:
    """Episodes pile up at the longest length, and all of those are marked as terminated."""
    steps, terminated = view.spans.steps, view.spans.terminated
    limit = int(steps.max())
    at_limit = steps == limit
    count, just_below = int(at_limit.sum()), int(np.count_nonzero((steps >= 0.9 * limit - 1) & ~at_limit))
    if limit > 1 and terminated[at_limit].all() and count >= 3 and count > 3 * just_below:
        which = f"All {count:,} episodes" if at_limit.all() else f"{count:,} of {counted(len(steps), 'episode')}"
        yield Finding(
            "time_limit",
            "warning" if at_limit.all() or (limit >= 10 and count >= 5) else "note",
            None,
            f"{which} terminate after exactly {limit:,} steps, and none runs longer.",
            "If that is a time limit, values are not bootstrapped where they should be. Convert the source again with "
            '--terminals truncated (terminals="truncated" in Python), or set terminated=False with rs.transform.',
            view.spans.ids[at_limit].tolist(),
        )


def last_step_jump(view: View, fields: list[Field]) -> Iterator[Finding]:
    """The last observation is far from the one before, and looks like the start of an episode.

    A crash is a jump too, but does not end at a start. Where many last observations both jump and equal the next
    episode's first, the others that equal it are counted in.
    """
    rows = RowIndex(view.spans, "state")
    jumps, at_start, is_next = zip(*(_ends(view, rows, field) for field in fields), strict=True)
    found, continued = np.any(jumps, axis=0) & np.all(at_start, axis=0), np.all(is_next, axis=0)
    if is_picture(fields[0]) and 2 * found.sum() < len(found):  # in a grid world, some walks lead back to the start
        return
    if 4 * (found & continued).sum() >= max(continued.sum(), 8):
        found |= continued
    if found.any():
        yield Finding(
            "last_step_jump",
            "warning",
            fields[0].name if len(fields) == 1 else "observations",
            "The last observation jumps to what looks like the start of an episode.",
            "The observation after a reset was probably stored in place of the real last one, as a vector "
            "environment's autoreset invites. Record with rs.gym.record, or drop each last observation with "
            "rs.transform: an episode may lack it.",
            view.spans.ids[found].tolist(),
        )


def _ends(view: View, rows: RowIndex, field: Field) -> tuple[Array, Array, Array]:
    """Whether each span's last observation is a jump, is like a first one, and is the next span's first."""
    column, firsts, lasts = view.column(field.name), rows.offsets[:-1], rows.offsets[1:] - 1

    def at(numbers: Ints) -> Array:
        return table_at(column, rows, numbers)

    picture = is_picture(field)
    usual, low, high = (0.0, 0.0, 0.0) if picture else _usual_steps_and_starts(view, rows, field)
    followed = np.append(~view.spans.resumed[1:], False)
    jumps, at_start, is_next = np.zeros((3, len(firsts)), bool)
    size = max(BLOCK_BYTES // column.row_bytes // 4, 1)
    for part in (slice(start, start + size) for start in range(0, len(firsts), size)):
        last, following = at(lasts[part]), at((lasts[part] + 1).clip(max=rows.total - 1))
        step = np.abs(last - at(np.maximum(lasts[part] - 1, firsts[part])))
        is_next[part] = (last == following).all(axis=1) & followed[part]
        if picture:
            at_start[part] = 4 * np.abs(last - at(firsts[part])).sum(axis=1) < step.sum(axis=1)
            earlier = at(np.maximum(lasts[part] - 1, firsts[part])) - at(np.maximum(lasts[part] - 2, firsts[part]))
            jumps[part] = at_start[part] | (step.sum(axis=1) > _JUMP * np.abs(earlier).sum(axis=1))
        else:
            jumps[part] = (step > _JUMP * usual).any(axis=1)
            at_start[part] = ~((last < low) | (last > high)).any(axis=1)
    return jumps, at_start | is_next, is_next


def _usual_steps_and_starts(view: View, rows: RowIndex, field: Field) -> tuple[Array, Array, Array]:
    """For each feature, the largest usual step other than a last one, and a generous range around first values."""
    column, numbers = view.column(field.name), sample_numbers(rows.total, field)
    numbers = numbers[numbers + 2 < rows.offsets[rows.spans_of(numbers) + 1]]
    starts = table_at(column, rows, rows.offsets[sample_numbers(len(view.spans), field)])
    low, high = np.nanmin(starts, axis=0), np.nanmax(starts, axis=0)
    if len(numbers) < 20:
        return np.full_like(low, np.inf), low, high
    steps = np.abs(table_at(column, rows, numbers + 1) - table_at(column, rows, numbers))
    usual = np.nanquantile(steps, 0.999, axis=0, method="higher")
    margin = (high - low) / 2 + usual
    return usual, low - margin, high + margin
