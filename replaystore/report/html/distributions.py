"""A report's histograms: of returns and lengths, and of each feature, split by split."""

import math
from dataclasses import dataclass

import numpy as np

from replaystore._arrays import Array
from replaystore.report.html import charts
from replaystore.report.images import is_picture, plane
from replaystore.report.reading import feature_names, in_order, sample_numbers, table_at
from replaystore.schema import Field
from replaystore.views.spans import RowIndex
from replaystore.views.view import View

_MOST_HISTOGRAMS, _MOST_FIELDS, _MOST_SPLITS = 96, 32, 4


@dataclass(frozen=True)
class Histogram:
    name: str
    svg: str | None  # None without a finite value
    mean: float
    std: float


@dataclass(frozen=True)
class FieldHistograms:
    name: str
    remark: str
    histograms: list[Histogram]


def shown_splits(view: View) -> list[int]:
    """The first few that have episodes. A split's colour is its place here, and the next colour is for all others."""
    return list(np.unique(view.spans.splits)[:_MOST_SPLITS].tolist())


def of_episodes(view: View, returns: Array) -> dict[str, str]:
    """Charts by their titles."""
    splits = shown_splits(view)
    colors = np.searchsorted(splits, view.spans.splits)

    def stacked(values: Array) -> str | None:
        return charts.histogram({color: values[colors == color] for color in np.unique(colors)}, counts=True)

    name, values = ("Return", returns) if np.isfinite(returns).any() else ("Length", view.spans.steps)
    drawn = {
        "Episodes by return": stacked(returns),
        "Episodes by length": stacked(view.spans.steps),
        f"{name} in recording order": charts.over_order(values, colors),
    }
    return {title: svg for title, svg in drawn.items() if svg}


def of_features(view: View) -> list[FieldHistograms]:
    """Fields with few features get all their histograms, and the others share what room is left."""
    fields, room = in_order(view.fields)[:_MOST_FIELDS], _MOST_HISTOGRAMS
    sizes = {field: 3 if is_picture(field) else math.prod(field.shape) for field in fields}
    counts = {}
    for done, field in enumerate(sorted(fields, key=sizes.__getitem__)):
        counts[field] = min(sizes[field], room // (len(fields) - done), 48)
        room -= counts[field]
    return [_of_field(view, field, counts[field]) for field in fields] if len(view.spans) else []


def _of_field(view: View, field: Field, count: int) -> FieldHistograms:
    tables, read, total = {}, 0, 0
    for color, split in enumerate(shown_splits(view)):
        rows = RowIndex(view.spans[view.spans.splits == split], field.kind)
        numbers = sample_numbers(rows.total, field)
        table = table_at(view.column(field.name), rows, numbers)
        if is_picture(field):
            frames = plane(table.reshape(-1, *field.shape))
            table = frames.reshape(-1, 3 if frames.ndim == 4 else 1)
        tables[color], read, total = table[:, :count], read + len(numbers), total + rows.total
    size, count = math.prod(field.shape), min(table.shape[1] for table in tables.values())
    remarks = [f"a sample of {read:,} of {total:,} rows"] if read < total else []
    if is_picture(field):
        names = ["red", "green", "blue"] if count == 3 else ["pixel values"]
    else:
        names = feature_names(view, field, np.arange(count))
        remarks += [f"the first {count} of {size:,} features"] if count < size else []
    histograms = []
    for k, name in enumerate(names[:count]):
        groups = {color: table[:, k] for color, table in tables.items()}
        first = groups[0][np.isfinite(groups[0])]
        mean, std = (float(first.mean()), float(first.std())) if len(first) else (math.nan, math.nan)
        histograms.append(Histogram(name, charts.histogram(groups), mean, std))
    return FieldHistograms(field.name, "; ".join(remarks), histograms)
