"""Reading as much of a field as a check or a plot needs, in bounded memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replaystore._arrays import Array, Ints
from replaystore.schema import Field
from replaystore.storage.columns.base import Column
from replaystore.views.overview import column_names
from replaystore.views.spans import RowIndex, Spans
from replaystore.views.view import View

BLOCK_BYTES = 2 << 20
_SAMPLE_ROWS = 50_000
_SAMPLE_VALUES = 2 << 20


class Block(NamedTuple):
    """Consecutive rows, flattened. They belong to the spans `spans`, each of which begins at its row in `starts`."""

    values: Array
    spans: slice
    starts: Ints

    def reduce(self, ufunc: np.ufunc, per_row: ArrayLike) -> Array:
        """A value for each span, from one for each row."""
        reduced: Array = ufunc.reduceat(per_row, self.starts, axis=0)
        return reduced


def blocks(column: Column, rows: RowIndex, overlap: int = 0) -> Iterator[Block]:
    """All of `rows`. Each block after the first begins with the last `overlap` rows of the one before."""
    size = max(BLOCK_BYTES // column.row_bytes, 16 * overlap, 1)
    for at in range(0, rows.total, size):
        start, stop = max(at - overlap, 0), min(at + size, rows.total)
        first, last = rows.spans_of(np.array([start, stop - 1])).tolist()
        values = column.read_runs(*rows.runs(start, stop)).reshape(stop - start, -1)
        yield Block(values, slice(first, last + 1), np.maximum(rows.offsets[first : last + 1] - start, 0))


def sample_numbers(total: int, field: Field) -> Ints:
    """All of `total` row numbers, or one at random from each of many equal stretches. The same on every run."""
    count = max(min(_SAMPLE_ROWS, _SAMPLE_VALUES // math.prod(field.shape)), 1)
    if total <= count:
        return np.arange(total)
    edges = np.linspace(0, total, count + 1).astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def table_at(column: Column, rows: RowIndex, numbers: Ints) -> Array:
    """These rows as float64, with a column for each feature, and NaN for every value that is not finite."""
    values = column.read_runs(rows.stored(numbers), np.ones_like(numbers))
    table = values.reshape(len(numbers), math.prod(column.shape)).astype(np.float64)
    table[~np.isfinite(table)] = np.nan
    return table


def within(spans: Spans, most_rows: float) -> Spans:
    """`spans`, or a random choice of about `most_rows` rows, in order. One span that is longer is cut short."""
    if spans.steps.sum() + len(spans) <= most_rows:
        return spans
    order = np.random.default_rng(0).permutation(len(spans))
    count = int(np.searchsorted(np.cumsum(spans.steps[order] + 1), most_rows, side="right"))
    if count:
        return spans[np.sort(order[:count])]
    one = spans[order[:1]]
    return Spans(one.table, one.rows, np.stack([one.first_t, one.steps.clip(max=max(int(most_rows), 1))], axis=1))


def feature_names(view: View, field: Field, features: Ints) -> list[str]:
    """The store's own names for these features, or else their places in a row."""
    if names := column_names(view.attrs, field):
        return [names[feature][:60] for feature in features]
    return [str(list(map(int, np.unravel_index(k, field.shape)))) if field.shape else field.name for k in features]


def in_order(fields: dict[str, Field]) -> list[Field]:
    """Observations, actions, rewards, then the rest. Past eight observations, they make way for actions and rewards."""
    groups = {
        group: [field for name, field in fields.items() if name.partition("/")[0] == group]
        for group in ("observations", "actions", "rewards")
    }
    leading = [*groups["observations"][:8], *groups["actions"][:3], *groups["rewards"]]
    return list(dict.fromkeys([*leading, *groups["observations"], *groups["actions"], *fields.values()]))
