"""A report's histograms: of returns and lengths, and of each feature, split by split."""

import math
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore.report.html import charts
from replaystore.report.reading import FieldReader, display_order, is_image_field, share_out, to_frames
from replaystore.schema import Field, is_text
from replaystore.views.view import View

_MAX_HISTOGRAMS, _MAX_FIELDS, _MAX_SPLITS = 96, 32, 4


class Histogram(NamedTuple):
    name: str
    svg: str | None  # None without a finite value
    mean: float
    std: float


class FieldHistograms(NamedTuple):
    name: str
    remark: str
    histograms: list[Histogram]


def shown_splits(view: View) -> list[int]:
    """The first splits that have episodes. A split's colour is its index here; all others share the next colour."""
    return list(np.unique(view.spans.splits)[:_MAX_SPLITS].tolist())


def split_colors(view: View) -> Array:
    """Each episode's index in `charts.COLORS`."""
    return np.searchsorted(shown_splits(view), view.spans.splits)


def episode_charts(view: View, returns: Array) -> dict[str, str | None]:
    """Draw the histograms of returns and lengths that vary, keyed by title."""
    colors = split_colors(view)
    return {
        title: charts.histogram({color: values[colors == color] for color in np.unique(colors)}, counts=True)
        for title, values in (("Episodes by return", returns), ("Episodes by length", view.spans.steps))
        if varies(values)
    }


def varies(values: Array) -> bool:
    finite = values[np.isfinite(values)]
    return bool((finite != finite[:1]).any())


def feature_histograms(view: View) -> list[FieldHistograms]:
    """Fields with few features get all their histograms, and the others share what room is left."""
    fields = [field for field in display_order(view.fields) if not is_text(field)][:_MAX_FIELDS]
    sizes = {field: 3 if is_image_field(field) else min(math.prod(field.shape), 48) for field in fields}
    counts = share_out(sizes, _MAX_HISTOGRAMS)
    return [_field_histograms(view, field, counts[field]) for field in fields] if len(view.spans) else []


def _field_histograms(view: View, field: Field, count: int) -> FieldHistograms:
    tables = {}
    read = total = 0
    for color, split in enumerate(shown_splits(view)):
        reader = FieldReader(view, field, view.spans[view.spans.splits == split])
        table = reader.table(reader.sample(reader.rows.total))
        read += len(table)
        total += reader.rows.total
        if reader.is_image:
            frames = to_frames(table.reshape(-1, *field.shape))
            table = frames.reshape(-1, 3 if frames.ndim == 4 else 1)
        tables[color] = table[:, :count]
    count = min(table.shape[1] for table in tables.values())
    remarks = [f"a sample of {read:,} of {total:,} rows"] if read < total else []
    if reader.is_image:
        names = ["red", "green", "blue"] if count == 3 else ["pixel values"]
    else:
        names = reader.feature_names(range(count))
        remarks += [f"the first {count} of {reader.size:,} features"] if count < reader.size else []
    histograms = []
    for k, name in enumerate(names[:count]):
        groups = {color: table[:, k] for color, table in tables.items()}
        first = groups[0][np.isfinite(groups[0])]
        mean, std = (float(first.mean()), float(first.std())) if len(first) else (math.nan, math.nan)
        histograms.append(Histogram(name, charts.histogram(groups), mean, std))
    return FieldHistograms(field.name, "; ".join(remarks), histograms)
