"""Draw histograms and stripes with Matplotlib. They hold only numbers: the escaping template adds all names."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore._extras import require

COLORS = ("#2f6fde", "#ee8a1d", "#16a085", "#d6455d", "#8659d6", "#8c6d52", "#d96bb8", "#64748b", "#9aa820", "#1fb0d0")
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "replaystore",
    "font.size": 11,
    "axes.edgecolor": "#cbd2dc",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": "#e9edf2",
    "axes.axisbelow": True,
    "xtick.color": "#cbd2dc",
    "xtick.labelcolor": "#667085",
    "ytick.labelcolor": "#667085",
    "ytick.left": False,
}
_LARGEST = 1e150  # Matplotlib overflows near the end of float64
_BINS = 32


def style() -> Any:
    """The context in which to draw. It sets aside the user's own Matplotlib settings."""
    return require("matplotlib.style", "report").context(_STYLE, after_reset=True)


def histogram(groups: Mapping[int, Array], *, counts: bool = False) -> str | None:
    """Draw groups of values, keyed by colour: as stacked `counts`, or as shares of the central 99.8% of values."""
    groups = {color: clip_finite(values[np.isfinite(values)]) for color, values in groups.items()}
    pooled = np.concatenate([np.empty(0), *groups.values()])
    if not len(pooled):
        return None
    low, high = (pooled.min(), pooled.max()) if counts else np.quantile(pooled, [0.001, 0.999], method="nearest")
    if high <= low:
        low, high = pooled.min(), pooled.max()
    integers = bool((pooled == pooled.round()).all()) and max(abs(low), abs(high)) < 1e12
    bins = int(np.clip(2 * np.sqrt(len(pooled)), 8, _BINS))
    if integers:
        size = np.ceil((high - low + 1) / bins)
        edges = np.arange(low - 0.5, high + size, size)
    else:
        pad = 0 if high - low > 1e-9 * abs(high) + 1e-200 else max(abs(high), 1) * 0.01
        edges = np.linspace(low - pad, high + pad, bins + 1)
    axes = _axes(340, 190) if counts else _axes(160, 85, left=16, right=16, x_ticks=3)
    base = np.zeros(len(edges) - 1)
    for layer, (color, values) in enumerate(groups.items()):
        heights = np.histogram(values, edges)[0]
        if counts:
            axes.stairs(base + heights, edges, baseline=base, fill=True, color=COLORS[color], alpha=0.85, linewidth=0)
            base = base + heights
        elif len(values):
            options = {"linewidth": 1.1} if layer else {"fill": True, "alpha": 0.45, "linewidth": 0}
            axes.stairs(heights / len(values), edges, color=COLORS[color], **options)
    if integers:
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set_xlim(*((low - 3, high + 3) if low == high else (edges[0] - 0.5, edges[-1] + 0.5)))
    axes.set_ylim(bottom=0)
    if counts:
        axes.yaxis.get_major_locator().set_params(integer=True)
    else:
        axes.set_yticks([])
    return _svg(axes)


def stripe(shades: Array) -> str:
    """A picture one pixel high, as a data URL. It is blue at -1, white at 0, red at 1, and black for NaN."""
    from matplotlib import colormaps, image

    file = io.BytesIO()
    colors = colormaps["RdBu_r"].with_extremes(bad="black")
    no_text: dict[str, Any] = {"Software": None}
    image.imsave(file, shades[None], vmin=-1.15, vmax=1.15, cmap=colors, format="png", metadata=no_text)
    return data_url("image/png", file.getvalue())


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def clip_finite(values: Array) -> Array:
    """As float64 that can be drawn, with NaN for every value that is not finite."""
    values = values.astype(np.float64)
    return np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)


def _axes(width: int, height: int, left: int = 44, right: int = 14, x_ticks: int = 5) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(width / 72, height / 72), dpi=72)
    axes = figure.add_axes((left / width, 22 / height, 1 - (left + right) / width, 1 - 30 / height))
    for axis, ticks in ((axes.xaxis, x_ticks), (axes.yaxis, 4)):
        axis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 5, 10], min_n_ticks=2))
        axis.set_major_formatter(lambda value, _: format_tick(value))
    axes.grid(axis="y")
    return axes


def format_tick(value: float) -> str:
    """
    >>> [format_tick(value) for value in (0.30000000000000004, -2500, 20_000, 3e6, 1e-5, -0.0)]
    ['0.3', '-2500', '20k', '3M', '1e-05', '0']
    """
    for unit, least, letter in ((1e6, 1e6, "M"), (1e3, 1e4, "k")):
        if least <= abs(value) < 1000 * unit:
            return f"{value / unit:.6g}{letter}"
    return f"{value + 0.0:.6g}"


def _svg(axes: Any) -> str:
    text = io.StringIO()
    blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(text, format="svg", transparent=True, metadata=blank)
    svg = text.getvalue()
    return " ".join(svg[svg.index("<svg") :].split())
