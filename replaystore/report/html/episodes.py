"""The episodes that a report shows: which ones, and their plots and frames."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidValueError
from replaystore.report.html import charts
from replaystore.report.html.clips import Clip, clip
from replaystore.report.images import is_picture
from replaystore.report.reading import feature_names, in_order
from replaystore.schema import Field
from replaystore.views.view import View

MOST_EPISODES = 12
_MOST_PANELS, _MOST_CAMERAS = 8, 4  # of one episode
_ALL_PANELS, _ALL_POINTS, _ALL_FRAME_BYTES = 48, 90_000, 4_500_000  # of all episodes together
_MOST_STRIPES = 96
_MOST_READ_BYTES = 64 << 20


@dataclass(frozen=True)
class Panel:
    name: str
    remark: str
    legend: list[str]
    svg: str


@dataclass(frozen=True)
class ShownEpisode:
    label: str
    id: int
    first_t: int
    steps: int
    total: float
    terminated: bool
    split: str
    metadata: dict[str, str]
    panel_width: int
    panels: list[Panel]
    clips: list[Clip]
    left_out: list[str]


def choose(data: Dataset, returns: Array, ids: Sequence[int] | None) -> list[tuple[str, Dataset]]:
    """Those with `ids`; or the best, median and worst; or, where returns tell none apart, by length or by order."""
    if ids is not None:
        if len(ids) > MOST_EPISODES:
            raise InvalidValueError(f"A report shows up to {MOST_EPISODES} episodes, not {len(ids)}. Choose fewer.")
        return [("", data.select([number])) for number in dict.fromkeys(ids)]
    finite = np.flatnonzero(np.isfinite(returns))
    if len(data) <= 1:
        return [("", data)] * len(data)
    if len(finite) and returns[finite].min() < returns[finite].max():
        labels, order = ("Best", "Median", "Worst"), finite[np.argsort(-returns[finite], kind="stable")]
    elif np.ptp(data.lengths):
        labels, order = ("Longest", "Median", "Shortest"), np.argsort(-data.lengths, kind="stable")
    else:
        labels, order = ("First", "Middle", "Last"), np.arange(len(data))
    chosen = dict(zip(order[[0, len(order) // 2, -1]].tolist(), labels, strict=True))
    return [(label, data[position : position + 1]) for position, label in chosen.items()]


def shown(label: str, episode: Dataset, among: int) -> ShownEpisode:
    """One of `among` episodes, which share the page's room equally."""
    view, fields = view_of(episode), in_order(episode.fields)
    cameras = [field for field in fields if is_picture(field)][:_MOST_CAMERAS]
    goals = {field.name: goal for field in fields if (goal := _desired_goal(view, field))}
    plotted = [field for field in fields if not is_picture(field) and field not in goals.values()]
    plotted = _worth_a_plot(view, plotted, min(_MOST_PANELS, _ALL_PANELS // among))
    curves = sum(min(math.prod(field.shape), len(charts.COLORS)) * (1 + (field.name in goals)) for field in plotted)
    points = min(_ALL_POINTS // among // max(curves, 1), 2000)
    width = 810 if cameras else 545 if episode.num_steps <= 300 and len(plotted) > 1 else 1110  # beside, or in pairs
    covered = [*cameras, *plotted, *(goals.get(field.name) for field in plotted)]
    [metadata], room = view.metadata(), _ALL_FRAME_BYTES / among / max(len(cameras), 1)
    return ShownEpisode(
        label=label,
        id=int(episode.ids[0]),
        first_t=int(view.spans.first_t[0]),
        steps=episode.num_steps,
        total=float(view.returns()[0]),
        terminated=bool(view.spans.terminated[0]),
        split=view.split_names[view.spans.splits[0]],
        metadata={key: _as_text(value) for key, value in metadata.items()},
        panel_width=width,
        panels=[_panel(view, field, goals.get(field.name), points, width) for field in plotted],
        clips=[clip(field.name, view.column(field.name), *_extent(view, field), room) for field in cameras],
        left_out=[field.name for field in fields if field not in covered],
    )


def _worth_a_plot(view: View, fields: list[Field], room: int) -> list[Field]:
    """Actions and rewards first, then observations, then a few further fields that change in this episode."""

    def under(*groups: str) -> list[Field]:
        return [field for field in fields if field.name.partition("/")[0] in groups]

    main, observed = [*under("rewards"), *under("actions")], under("observations")
    further = (field for field in fields if field not in main + observed)
    changing = (field for field in further if len(np.unique(_series(view, field, 200)[1], axis=0)) > 1)
    chosen = [*main[: room // 2], *observed, *main[room // 2 :], *itertools.islice(changing, 3)][:room]
    return [field for field in fields if field in chosen]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _desired_goal(view: View, field: Field) -> Field | None:
    """The field to draw with this one, if it is an achieved goal of few features."""
    goal = view.fields.get("observations/desired_goal") if field.name == "observations/achieved_goal" else None
    return goal if goal and goal.shape == field.shape and math.prod(goal.shape) <= len(charts.COLORS) else None


def _extent(view: View, field: Field) -> tuple[int, int]:
    return int(view.spans.starts(field.kind)[0]), int(view.spans.counts(field.kind)[0])


def _panel(view: View, field: Field, goal: Field | None, points: int, width: int) -> Panel:
    size, first, rows = math.prod(field.shape), int(view.spans.first_t[0]), _extent(view, field)[1]
    span, striped = (first, first + int(view.spans.steps[0])), size > len(charts.COLORS)
    points = min(10_000 // min(size, _MOST_STRIPES) * 2, 1001) if striped else points + 1
    t, table = _series(view, field, points)
    remarks = [f"{len(t):,} of {rows:,} rows"] if len(t) < rows else []
    if striped:
        features = f"{size:,} features" if size <= _MOST_STRIPES else f"the first {_MOST_STRIPES} of {size:,} features"
        remarks.insert(0, f"{features}, each from its least (blue) to its greatest (red)")
        return Panel(field.name, "; ".join(remarks), [], charts.heatmap(first + t, table, span, width))
    svg = charts.lines(first + t, table, span, width, _series(view, goal, points)[1] if goal else None)
    legend = feature_names(view, field, np.arange(size)) if field.shape else []
    return Panel(field.name, "; ".join(["the desired goal is dashed"] * bool(goal) + remarks), legend, svg)


def _series(view: View, field: Field, points: int) -> tuple[Array, Array]:
    """Times and values of up to `points` rows. Of one number a row, each stretch keeps its extremes."""
    column, (start, rows) = view.column(field.name), _extent(view, field)
    if rows > points and math.prod(field.shape) == 1 and rows * column.row_bytes <= _MOST_READ_BYTES:
        values = column.read(start, start + rows).reshape(rows, 1)
        stretches = np.array_split(np.arange(rows), points // 2)
        t = np.unique([part[pick(values[part])] for part in stretches for pick in (np.argmin, np.argmax)])
        return t, values[t]
    count = min(rows, points, max(_MOST_READ_BYTES // column.row_bytes, 1))
    t = np.linspace(0, rows - 1, count).round().astype(np.int64)
    return t, column.read_runs(start + t, np.ones_like(t)).reshape(count, -1)[:, :_MOST_STRIPES]
