"""What a report says about all episodes: their table, their dots in recording order, and a summary by task."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.report.health import Finding
from replaystore.report.html import charts, plots
from replaystore.report.html.distributions import split_colors, varies
from replaystore.report.reading import evenly_spaced
from replaystore.views.overview import instruction
from replaystore.views.view import View

_MAX_ROWS = 2000
_EXTREMES = 50  # of the returns and of the lengths, at either end, and of each finding, are listed before others
_MAX_TASK_EPISODES = 50_000
_METADATA_AT_ONCE = 1024


class Row(NamedTuple):
    position: int
    id: int
    steps: int
    episode_return: float
    terminated: bool
    split: str
    origin: tuple[int, int]  # the number of its store, and its id there
    task: str | None
    findings: list[str]


class Task(NamedTuple):
    text: str | None
    positions: list[int]
    mean_steps: float
    mean_return: float
    terminated: int


class Dots(NamedTuple):
    """A value for each listed episode, and a line through the means of consecutive groups of all episodes."""

    title: str
    dots: list[tuple[Row, float, float, str]]  # with its x and y in percent, and its colour
    plot: plots.Plot
    x_ticks: list[tuple[float, str]]


def tasks(view: View, returns: Array) -> list[Task]:
    """The most common first. Empty if no episode has an instruction. A very large dataset is sampled."""
    count = len(view.spans)
    read = np.sort(np.random.default_rng(0).choice(count, min(count, _MAX_TASK_EPISODES), replace=False))
    groups = defaultdict(list)
    for position, text in zip(read.tolist(), instructions(view, read), strict=True):
        groups[text].append(position)
    steps, terminated = view.spans.steps, view.spans.terminated
    found = []
    for text, own in sorted(groups.items(), key=lambda group: -len(group[1])):
        finite = returns[own][np.isfinite(returns[own])]
        mean_return = float(finite.mean()) if len(finite) else np.nan
        found.append(Task(text, own, float(steps[own].mean()), mean_return, int(terminated[own].sum())))
    return found if any(groups) else []


def rows(view: View, returns: Array, findings: Sequence[Finding], first: Sequence[int]) -> list[Row]:
    """All episodes, or of too many: the positions `first`, the extremes, some with findings, and an even spread."""
    count = len(view.spans)
    if not count:
        return []
    finite = np.flatnonzero(np.isfinite(returns))
    orders = (finite[np.argsort(returns[finite])], np.argsort(view.spans.steps))
    named = [(finding.title, np.flatnonzero(np.isin(view.spans.ids, finding.ids))) for finding in findings]
    named = [(title, positions) for title, positions in named if len(positions) < count]  # else it marks nothing out
    wanted = [np.array(first, np.int64), *(order[:_EXTREMES] for order in orders), *(o[-_EXTREMES:] for o in orders)]
    wanted += [positions[:_EXTREMES] for _, positions in named[:20]]
    listed = np.unique(np.concatenate(wanted))
    others = np.delete(np.arange(count), listed)
    if len(others):
        listed = np.union1d(listed, others[evenly_spaced(len(others), _MAX_ROWS - len(listed))])
    titles: list[dict[str, None]] = [{} for _ in listed]
    for title, positions in named:
        for k in np.flatnonzero(np.isin(listed, positions)):
            titles[k][title] = None
    spans = view.spans[listed]
    columns = (listed, spans.ids, spans.steps, returns[listed], spans.terminated)
    splits = [view.split_names[code] for code in spans.splits]
    origins = zip(*(part.tolist() for part in view.origins(spans.ids)), strict=True)
    described = (splits, origins, instructions(view, listed), map(list, titles))
    return [Row(*row) for row in zip(*(column.tolist() for column in columns), *described, strict=True)]


def dots(view: View, returns: Array, listed: Sequence[Row]) -> Dots | None:
    """Of returns or, if those do not vary, of lengths. None if neither does."""
    name, values = ("Return", returns) if varies(returns) else ("Length", view.spans.steps)
    if not varies(values):
        return None
    finite = np.flatnonzero(np.isfinite(values))
    x_axis = plots.Axis.around(np.arange(len(values)))
    y_axis = plots.Axis.around(values)
    x = 100 * x_axis.shares(np.arange(len(values)))
    y = y_axis.shares(values)
    colors = split_colors(view)
    placed = [
        (row, round(float(x[k]), 2), round(100 * (1 - float(y[k])), 2), charts.COLORS[colors[k]])
        for row in listed
        if np.isfinite(y[k := row.position])
    ]
    lines = []
    if len(finite) >= 20:
        groups = np.array_split(finite, min(len(finite) // 5, 40))
        centers = np.array([round(10 * x[group].mean()) for group in groups])
        lines.append(plots.Line("#1d2939", "solid", plots.path(centers, np.array([y[g].mean() for g in groups]))))
    return Dots(f"{name} in recording order", placed, plots.Plot(y_axis.ticks(), lines), x_axis.ticks(5))


def instructions(view: View, positions: Ints) -> list[str | None]:
    blocks = view.spans[positions].blocks(_METADATA_AT_ONCE)
    return [instruction(metadata) for block in blocks for metadata in replace(view, spans=block).metadata()]
