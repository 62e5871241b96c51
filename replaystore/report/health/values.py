"""Values that are not finite, never change, or lie far from all others. One pass over a field finds all three."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from replaystore._arrays import Array
from replaystore._messages import counted
from replaystore.report.health.findings import Finding, listed
from replaystore.report.images import is_picture
from replaystore.report.reading import blocks, feature_names, sample_numbers, table_at
from replaystore.schema import Field
from replaystore.views.spans import RowIndex
from replaystore.views.view import View

_WILD = 50  # times a feature's usual reach


def check(view: View, field: Field) -> Iterator[Finding]:
    floats, picture = field.dtype.kind == "f", is_picture(field)
    if picture and not floats:
        return
    column, rows, size = view.column(field.name), RowIndex(view.spans, field.kind), math.prod(field.shape)
    center, limit = _usual_range(view, field, rows) if floats and not picture else (0.0, np.inf)
    broken, wild = np.zeros(len(view.spans), np.int64), np.zeros(len(view.spans), bool)
    broken_features, varies = np.zeros(size, bool), np.zeros(size, bool)
    low, high = np.full(size, np.inf), np.full(size, -np.inf)
    first = None
    for block in blocks(column, rows):
        values = block.values
        first = values[0].copy() if first is None else first
        if not varies.all():
            varies |= (values != first).any(axis=0)
        if floats and not (finite := np.isfinite(values)).all():
            broken[block.spans] += block.reduce(np.add, np.count_nonzero(~finite, axis=1))
            broken_features |= ~finite.all(axis=0)
            values = np.where(finite, values, np.nan)
        if floats and (far := (values < center - limit) | (values > center + limit)).any():
            wild[block.spans] |= block.reduce(np.logical_or, far.any(axis=1))
            low = np.minimum(low, values.min(axis=0, where=far, initial=np.inf))
            high = np.maximum(high, values.max(axis=0, where=far, initial=-np.inf))

    def where(features: Array) -> str:
        """Names the features, unless they are all there is."""
        if picture or not field.shape:
            return ""
        names = feature_names(view, field, np.flatnonzero(features)[:8])
        return " in " + listed(names + [""] * (int(features.sum()) - len(names)))

    ids = view.spans.ids
    if broken.any():
        yield Finding(
            "non_finite",
            "error",
            field.name,
            f"{counted(int(broken.sum()), 'value')} NaN or infinite{where(broken_features)}.",
            "One such value makes a loss NaN. Delete these episodes, or fill the gaps with rs.transform.",
            ids[broken > 0].tolist(),
        )
    if wild.any():
        extreme = max(low.min(), high.max(), key=abs)
        yield Finding(
            "outliers",
            "note" if wild.sum() >= 5 and wild.mean() > 0.5 else "warning",  # as a bonus at the end of most episodes is
            field.name,
            f"Values such as {extreme:.4g}{where(low <= high)} lie over {_WILD} times as far out as usual ones.",
            "Look for a sensor glitch, a code for 'missing' or a simulation that blew up. Such values distort the "
            'mean and std: delete the episodes, or normalise with method="quantile" and a clip.',
            ids[wild].tolist(),
        )
    constant = ~varies & ~broken_features
    if constant.any() and not picture and rows.total > 1 and first is not None:
        yield Finding(
            "constant",
            "note",
            field.name,
            f"It is always {first[0].item():g}."
            if size == 1
            else f"No change{where(constant)}: {int(constant.sum()):,} of {counted(size, 'feature')}.",
            "If it should vary, check the sensor or the column. Otherwise it does no harm.",
            [],
        )


def joined(findings: list[Finding]) -> list[Finding]:
    """With the notes on constant features as one, if there are so many that they would bury the rest."""
    notes = [finding for finding in findings if finding.check == "constant"]
    if len(notes) <= 3:
        return findings
    message = f"{len(notes):,} fields have features that never change: {listed([n.field for n in notes], 12)}."
    return [f for f in findings if f.check != "constant"] + [replace(notes[0], field=None, message=message)]


def _usual_range(view: View, field: Field, rows: RowIndex) -> tuple[Array, Array]:
    """Each feature's median, and the distance from it beyond which a value is wild.

    A feature's usual reach covers 99% of the values that differ from the median, or all values of 95% of the episodes
    if that is less, so that neither a few rows nor a few whole episodes can hide by stretching it. A feature that
    mostly rests, such as the speed of an object that is seldom touched, is judged by the others of its field too.
    """
    numbers = sample_numbers(rows.total, field)
    table = table_at(view.column(field.name), rows, numbers)
    center = _quantile(table, 0.5)
    distances = np.abs(table - center)
    distances[distances == 0] = np.nan
    by_episode = np.fmax.reduceat(distances, np.unique(rows.spans_of(numbers), return_index=True)[1])
    reach = _quantile(distances, 0.99)
    reach = np.where(np.isfinite(by_episode).sum(axis=0) >= 5, np.fmin(reach, _quantile(by_episode, 0.95)), reach)
    return center, _WILD * np.maximum(reach, np.nanmedian(reach) / 5)


def _quantile(table: Array, level: float) -> Array:
    """Of each column's values that are not NaN, rounded down to one of them."""
    places = ((~np.isnan(table)).sum(axis=0) - 1).clip(0) * level
    return np.take_along_axis(np.sort(table, axis=0), places.astype(np.int64)[None], axis=0).ravel()
