"""Check for non-finite values, constant features and outliers, in one pass over a field."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from replaystore._arrays import Array
from replaystore._messages import counted
from replaystore.report.health.findings import Finding, Severity, join_first
from replaystore.report.reading import FieldReader

_OUTLIER_FACTOR = 50  # times a feature's usual distance from its median


def check(reader: FieldReader) -> Iterator[Finding]:
    field, size = reader.field, reader.size
    is_float = field.dtype.kind == "f"
    if reader.is_image and not is_float:
        return
    center, limit = _usual_range(reader) if is_float and not reader.is_image else (0.0, np.inf)
    nonfinite = np.zeros(len(reader.spans), np.int64)
    has_outlier = np.zeros(len(reader.spans), bool)
    nonfinite_features, varies = np.zeros(size, bool), np.zeros(size, bool)
    low, high = np.full(size, np.inf), np.full(size, -np.inf)  # of the outliers
    first = None
    for block in reader.blocks():
        values = block.values
        first = values[0].copy() if first is None else first
        if not varies.all():
            varies |= (values != first).any(axis=0)
        if not is_float:
            continue
        finite = np.isfinite(values)
        if not finite.all():
            nonfinite[block.spans] += block.reduce(np.add, np.count_nonzero(~finite, axis=1))
            nonfinite_features |= ~finite.all(axis=0)
            values = np.where(finite, values, np.nan)
        far = (values < center - limit) | (values > center + limit)
        if far.any():
            has_outlier[block.spans] |= block.reduce(np.logical_or, far.any(axis=1))
            low = np.minimum(low, values.min(axis=0, where=far, initial=np.inf))
            high = np.maximum(high, values.max(axis=0, where=far, initial=-np.inf))

    def where(features: Array) -> str:
        """Name the selected features, except in an image or a scalar field."""
        if reader.is_image or not field.shape:
            return ""
        names = reader.feature_names(np.flatnonzero(features)[:8])  # `join_first` only counts the rest
        return " in " + join_first(names + [""] * (int(features.sum()) - len(names)))

    ids = reader.spans.ids
    if nonfinite.any():
        message = f"{counted(int(nonfinite.sum()), 'value')} NaN or infinite{where(nonfinite_features)}."
        advice = (
            "One such value makes a loss NaN, unless you fill the gaps with rs.transform. "
            "If they were a log's blank cells, convert it again with --rate HZ or --missing cut."
        )
        yield Finding("non_finite", "error", field.name, message, advice, ids[nonfinite > 0].tolist())
    if has_outlier.any():
        example = f"{max(low.min(), high.max(), key=abs):.4g}{where(low <= high)}"
        is_common = has_outlier.sum() >= 5 and has_outlier.mean() > 0.5  # such as a bonus at the end of most episodes
        severity: Severity = "note" if is_common else "warning"
        message = f"Values such as {example} lie over {_OUTLIER_FACTOR} times as far out as usual ones."
        advice = (
            "Look for a sensor glitch, a code for 'missing' or a simulation that blew up. Such values distort the "
            'mean and std, unless you normalise with method="quantile" and a clip.'
        )
        yield Finding("outliers", severity, field.name, message, advice, ids[has_outlier].tolist())
    constant = ~varies & ~nonfinite_features
    if constant.any() and not reader.is_image and reader.rows.total > 1 and first is not None:
        message = (
            f"It is always {first[0].item():g}."
            if size == 1
            else f"No change{where(constant)}: {int(constant.sum()):,} of {counted(size, 'feature')}."
        )
        advice = "If it should vary, check the sensor or the column. Otherwise it does no harm."
        yield Finding("constant", "note", field.name, message, advice, [])


def merge_constant_notes(findings: list[Finding]) -> list[Finding]:
    """Merge the notes on constant features into one, if there are so many that they would hide other findings."""
    notes = [finding for finding in findings if finding.check == "constant"]
    if len(notes) <= 3:
        return findings
    message = f"{len(notes):,} fields have features that never change: {join_first([n.field for n in notes], 12)}."
    return [f for f in findings if f.check != "constant"] + [replace(notes[0], field=None, message=message)]


def _usual_range(reader: FieldReader) -> tuple[Array, Array]:
    """Each feature's median, and the distance from it beyond which a value is an outlier.

    The usual distance covers 99% of the values that differ from the median, or all values of 95% of the episodes if
    that is less, so neither a few bad rows nor a few bad episodes inflate it. It is at least a fifth of the field's
    median distance, for features that rarely move, such as the speed of an object that is seldom touched.
    """
    numbers = reader.sample(reader.rows.total)
    table = reader.table(numbers)
    center = _quantile(table, 0.5)
    distances = np.abs(table - center)
    distances[distances == 0] = np.nan
    by_episode = np.fmax.reduceat(distances, np.unique(reader.rows.spans_of(numbers), return_index=True)[1])
    usual = _quantile(distances, 0.99)
    usual = np.where(np.isfinite(by_episode).sum(axis=0) >= 5, np.fmin(usual, _quantile(by_episode, 0.95)), usual)
    return center, _OUTLIER_FACTOR * np.maximum(usual, np.nanmedian(usual) / 5)


def _quantile(table: Array, level: float) -> Array:
    """Each column's quantile, ignoring NaN, and taking the lower value in place of interpolating."""
    ranks = ((~np.isnan(table)).sum(axis=0) - 1).clip(0) * level
    return np.take_along_axis(np.sort(table, axis=0), ranks.astype(np.int64)[None], axis=0).ravel()
