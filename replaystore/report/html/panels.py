"""A panel shows one field of an episode over time: its plot, and the name, range and values of each feature."""

import math
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore.report.html import charts, plots
from replaystore.report.reading import FieldReader, evenly_spaced

MAX_LINES = len(charts.COLORS)  # a field of more features is drawn as stripes
_MAX_READ_BYTES = 64 << 20
_MAX_STRIPE_PIXELS = 600
_DIGITS = 4


class Feature(NamedTuple):
    name: str
    color: str
    range: str
    values: list[str]  # at the panel's times
    plot: plots.Plot  # of this feature alone
    stripe: str | None


class Panel(NamedTuple):
    name: str
    remark: str
    rows: int
    times: list[int]  # of the rows that were kept, in steps from the first
    features: list[Feature]
    plot: plots.Plot
    chosen: int | None  # in a panel of stripes, the feature that `plot` shows

    @property
    def is_wide(self) -> bool:
        return self.chosen is not None


def draw(reader: FieldReader, goal: FieldReader | None, features: int, points: int) -> Panel:
    """Draw the first `features` features, from up to `points` rows. `goal` has the values that they should reach."""
    rows = reader.rows.total
    t, table = series(reader, points, features)
    desired = goal.read(t).reshape(len(t), -1)[:, :features] if goal else None
    finite = charts.clip_finite(table)
    low, high = np.fmin.reduce(finite), np.fmax.reduce(finite)
    spread = np.nan_to_num(high - low)
    is_wide = reader.size > MAX_LINES
    shades = (finite - (low + high) / 2) / (spread.max() / 2 or 1)  # one scale, so that what hardly moves stays pale
    drawn = []
    for k, name in enumerate(reader.feature_names(range(features))):
        color = charts.COLORS[0 if is_wide else k]
        values = format_values(table[:, k])
        ends = (values[np.nanargmin(finite[:, k])], values[np.nanargmax(finite[:, k])]) if low[k] <= high[k] else ()
        if desired is not None:
            values = [f"{value} → {aim}" for value, aim in zip(values, format_values(desired[:, k]), strict=True)]
        alone = plots.plot(t, table[:, [k]], [color], None if desired is None else desired[:, [k]])
        stripe = charts.stripe(shades[evenly_spaced(len(t), _MAX_STRIPE_PIXELS), k]) if is_wide else None
        drawn.append(Feature(name, color, " to ".join(dict.fromkeys(ends)), values, alone, stripe))
    remarks = ["the desired goal is dashed"] if goal else []
    if features < reader.size:
        remarks.append(f"the first {features} of {reader.size:,} features")
    if len(t) < rows:
        remarks.append(f"values and ranges are of {len(t):,} of {rows:,} rows")
    chosen = int(spread.argmax()) if is_wide else None
    plot = plots.plot(t, table, charts.COLORS[:features], desired) if chosen is None else drawn[chosen].plot
    return Panel(reader.field.name, "; ".join(remarks), rows, t.tolist(), drawn, plot, chosen)


def series(reader: FieldReader, points: int, features: int | None = None) -> tuple[Array, Array]:
    """Read the times and values of up to `points` rows. A scalar field keeps each interval's minimum and maximum."""
    rows = reader.rows.total
    max_rows = _MAX_READ_BYTES // reader.column.row_bytes
    if reader.size == 1 and points < rows <= max_rows:
        values = np.concatenate([block.values for block in reader.blocks()])
        intervals = np.array_split(np.arange(rows), max(points // 2 - 1, 1))
        extremes = [part[pick(values[part])] for part in intervals for pick in (np.argmin, np.argmax)]
        t = np.unique([0, *extremes, rows - 1])
        return t, values[t]
    t = evenly_spaced(rows, min(points, max_rows))
    return t, reader.read(t).reshape(len(t), -1)[:, :features]


def format_values(values: Array) -> list[str]:
    """Whole numbers are exact. Others have four digits, and more where the first digits never change.

    >>> format_values(np.array([20.0213, -0.5, 123456.7, np.nan])), format_values(np.array([100.0012, 100.0034]))
    (['20.02', '-0.5', '123457', 'nan'], ['100.0012', '100.0034'])
    """
    if values.dtype.kind != "f":
        return [str(value).lower() for value in values.tolist()]
    finite = charts.clip_finite(values[np.isfinite(values)])
    spread = float(np.ptp(finite)) if len(finite) else 0.0
    unchanging = int(math.log10(max(np.abs(finite).max() / spread / 10, 1))) if spread else 0
    digits = min(_DIGITS + unchanging, np.finfo(values.dtype).precision + 1)
    return [f"{v:.0f}" if 10 ** (digits - 1) <= abs(v) < 1e15 else f"{v:.{digits}g}" for v in values.tolist()]
