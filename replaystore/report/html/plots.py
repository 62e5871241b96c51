"""Lay out plots that stretch to any width, while their text keeps its size. `plots.html` draws them.

Matplotlib chooses the ticks. Its own SVG would shrink the text with the plot, to a few pixels on a phone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore.report.html import charts

HEIGHT = 1000  # of a plot, in the units of its paths
_MAX_MARKED_POINTS = 16  # a line of so few points has a dot at each


class Axis(NamedTuple):
    low: float
    high: float
    integers: bool

    @classmethod
    def around(cls, values: Array) -> "Axis":
        finite = charts.clip_finite(values[np.isfinite(values)])
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
        integers = bool((finite == finite.round()).all()) and max(-low, high) < 1e12
        is_flat = high - low <= 1e-12 * abs(high) + 1e-200
        pad = max(abs(high) / 10, integers, 1e-100) if is_flat else (high - low) * 0.06
        return cls(low - pad, high + pad, integers)

    def shares(self, values: Array) -> Array:
        """Where values lie, from 0 at the low end to 1 at the high end."""
        return (charts.clip_finite(values) - self.low) / (self.high - self.low)

    def ticks(self, count: int = 4) -> list[tuple[float, str]]:
        """Each tick's place in percent, and its label."""
        from matplotlib.ticker import MaxNLocator

        locator = MaxNLocator(count, steps=[1, 2, 5, 10], integer=self.integers, min_n_ticks=2 - self.integers)
        values = np.array(locator.tick_values(self.low, self.high))
        values = values[(self.low <= values) & (values <= self.high)]
        places = dict(zip(map(charts.format_tick, values), self.shares(values).tolist(), strict=True))
        return [(round(100 * share, 2), label) for label, share in places.items()]


class Line(NamedTuple):
    color: str
    style: str  # "solid", "dashed" or "dots"
    path: str


class Plot(NamedTuple):
    ticks: list[tuple[float, str]]
    lines: list[Line]


def plot(t: Array, table: Array, colors: Sequence[str], dashed: Array | None = None) -> Plot:
    """Each column of `table` over time, and of `dashed` in the same colours."""
    axis = Axis.around(table if dashed is None else np.append(table, dashed))
    lines = []
    for k, color in enumerate(colors):
        shares = axis.shares(table[:, k])
        lines.append(Line(color, "solid", path(t, shares)))
        if len(t) <= _MAX_MARKED_POINTS:
            lines.append(Line(color, "dots", path(t, shares, joined=False)))
        if dashed is not None:
            lines.append(Line(color, "dashed", path(t, axis.shares(dashed[:, k]))))
    return Plot(axis.ticks(), lines)


def path(x: Array, shares: Array, *, joined: bool = True) -> str:
    """SVG path data through points at whole numbers `x`. It breaks at NaN, and a point by itself is a dot.

    >>> path(np.arange(5), np.array([0, 0.5, 0.4, np.nan, 1]))
    'M0,1000l0,0 1,-500 1,100M4,0l0,0'
    """
    parts = []
    last = None
    for at, y in zip(x.tolist(), (HEIGHT * (1 - shares)).round().tolist(), strict=True):
        if np.isnan(y):
            last = None
            continue
        parts.append(f" {at - last[0]},{int(y) - last[1]}" if last and joined else f"M{at},{int(y)}l0,0")
        last = (at, int(y))
    return "".join(parts)
