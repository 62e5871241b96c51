"""Read fields for display, in bounded memory: in blocks or as a sample, with feature names, as frames or as text."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replaystore._arrays import Array, Ints
from replaystore.schema import Field, has_channels_last, is_encoded, is_image
from replaystore.storage.columns.encoded.column import EncodedColumn
from replaystore.storage.format.records import FRAME
from replaystore.views.overview import column_names
from replaystore.views.spans import RowIndex, Spans
from replaystore.views.view import View

BLOCK_BYTES = 2 << 20
_SAMPLE_ROWS = 50_000
_SAMPLE_VALUES = 2 << 20
_TEXTS_AT_ONCE = 16  # each may take 1 MiB


class Block(NamedTuple):
    """Consecutive rows, flattened. `spans` are the episodes that they cover, and `starts` the first row of each."""

    values: Array
    spans: slice
    starts: Ints

    def reduce(self, ufunc: np.ufunc, per_row: ArrayLike) -> Array:
        """Reduce a value per row to a value per span."""
        reduced: Array = ufunc.reduceat(per_row, self.starts, axis=0)
        return reduced


class FieldReader:
    """Reads one field of a view, or of some of its `spans`. Rows are numbered from 0, one span after another.

    With `max_side`, larger encoded pictures are scaled down to that while they are decoded.
    """

    def __init__(self, view: View, field: Field, spans: Spans | None = None, max_side: float = math.inf) -> None:
        self.field = field
        self.spans = view.spans if spans is None else spans
        self.rows = RowIndex(self.spans, field.kind)
        self.is_image = is_image_field(field)
        self.column = view.column(field.name)
        if self.is_image and is_encoded(field) and (scale := max_side / max(field.shape[:2])) < 1:
            height, width = (max(round(side * scale), 1) for side in field.shape[:2])
            self.column = self.column.resized((height, width))
        self.size = math.prod(self.column.shape)  # features in a row
        self._names = column_names(view.attrs, field)

    def blocks(self, overlap: int = 0) -> Iterator[Block]:
        """Read all rows. Each block repeats the last `overlap` rows of the previous block."""
        rows, size = self.rows, max(BLOCK_BYTES // self.column.row_bytes, 16 * overlap, 1)
        for offset in range(0, rows.total, size):
            start, stop = max(offset - overlap, 0), min(offset + size, rows.total)
            first, last = rows.spans_of(np.array([start, stop - 1])).tolist()
            values = self.column.read_runs(*rows.runs(start, stop)).reshape(stop - start, -1)
            yield Block(values, slice(first, last + 1), np.maximum(rows.offsets[first : last + 1] - start, 0))

    def read(self, numbers: Ints) -> Array:
        return self.column.read_runs(self.rows.stored_rows(numbers), np.ones_like(numbers))

    def table(self, numbers: Ints) -> Array:
        """Read these rows as float64, with a column for each feature, and NaN for every value that is not finite."""
        table = self.read(numbers).reshape(len(numbers), self.size).astype(np.float64)
        table[~np.isfinite(table)] = np.nan
        return table

    def sample(self, total: int) -> Ints:
        """Return the numbers below `total` or, if that many rows are too large, a repeatable stratified sample."""
        count = max(min(_SAMPLE_ROWS, _SAMPLE_VALUES // self.size), 1)
        if total <= count:
            return np.arange(total)
        edges = np.linspace(0, total, count + 1).astype(np.int64)
        return np.random.default_rng(0).integers(edges[:-1], edges[1:])

    def feature_names(self, features: Ints | range) -> list[str]:
        """The store's own names for these features, or else their indices in a row."""
        if self._names:
            return [self._names[k][:60] for k in features]
        shape = self.field.shape
        return [str(list(map(int, np.unravel_index(k, shape)))) if shape else self.field.name for k in features]


def sample_spans(spans: Spans, max_rows: float) -> Spans:
    """Choose random spans with about `max_rows` rows in all, in order. If the first choice is longer, cut it short."""
    if spans.steps.sum() + len(spans) <= max_rows:
        return spans
    order = np.random.default_rng(0).permutation(len(spans))
    count = int(np.searchsorted(np.cumsum(spans.steps[order] + 1), max_rows, side="right"))
    if count:
        return spans[np.sort(order[:count])]
    span = spans[order[:1]]
    return Spans(span.table, span.rows, np.stack([span.first_t, span.steps.clip(max=max(int(max_rows), 1))], axis=1))


def evenly_spaced(total: int, count: float) -> Ints:
    """About `count` of the numbers below `total`, and at least the first."""
    return np.linspace(0, total - 1, int(np.clip(count, 1, total))).round().astype(np.int64)


def share_out(wanted: dict[Field, int], room: int) -> dict[Field, int]:
    """Fields that want little get all of it, and the others share what room is left."""
    given = {}
    for done, field in enumerate(sorted(wanted, key=wanted.__getitem__)):
        given[field] = min(wanted[field], room // (len(wanted) - done))
        room -= given[field]
    return given


def text_changes(view: View, field: Field) -> Iterator[tuple[int, str]]:
    """The first row of a text field in the only episode of `view`, and each row that differs from the one before."""
    reader = FieldReader(view, field)
    [(column, _, starts)] = reader.column.by_part(view.spans.starts(field.kind))
    start = int(starts[0])
    stop = start + reader.rows.total
    if isinstance(column, EncodedColumn):  # equal texts share a file, so repeats need no decoding
        keys = column.read_encoded(start, stop).index[:, :FRAME]
    else:
        keys = column.read(start, stop)[:, None]
    numbers = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]).any(axis=1)))
    for at in range(0, len(numbers), _TEXTS_AT_ONCE):
        part = numbers[at : at + _TEXTS_AT_ONCE]
        yield from zip(part.tolist(), reader.read(part).tolist(), strict=True)


def display_order(fields: dict[str, Field]) -> list[Field]:
    """Observations, actions, rewards, then the rest. Observations after the eighth go behind the rewards."""
    groups = {
        group: [field for name, field in fields.items() if name.partition("/")[0] == group]
        for group in ("observations", "actions", "rewards")
    }
    leading = [*groups["observations"][:8], *groups["actions"][:3], *groups["rewards"]]
    return list(dict.fromkeys([*leading, *groups["observations"], *groups["actions"], *fields.values()]))


def is_image_field(field: Field) -> bool:
    return is_image(field.shape, field.dtype)


def to_frames(rows: Array) -> Array:
    """Return images as [time, height, width] or [time, height, width, 3]. A frame stack gives its newest frame.

    >>> shapes = [(9, 8, 3), (3, 9, 8), (4, 9, 8), (9, 8, 1), (2, 9, 8, 3)]
    >>> [to_frames(np.zeros((5, *shape))).shape[1:] for shape in shapes]
    [(9, 8, 3), (9, 8, 3), (9, 8), (9, 8), (9, 8, 3)]
    """
    if rows.ndim == 5:
        rows = rows[:, -1]
    if rows.ndim == 4:
        rows = rows if has_channels_last(rows.shape[1:]) else np.moveaxis(rows, 1, -1)
        opaque = rows.shape[-1] == 4 and (rows[..., 3] == 255).all()
        rows = rows[..., :3] if rows.shape[-1] == 3 or opaque else rows[..., -1]
    return rows


def to_pixels(frames: Array) -> Array:
    """Return frames as uint8. Depths, floats and small class ids are scaled to 0..255, with one scale for all."""
    if frames.dtype == np.uint8 and frames.max() >= 32:
        return frames
    values = frames.astype(np.float32)
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    scale = 255 / (float(high) - float(low)) if high > low else 0.0
    return (np.where(finite, values - low, 0) * scale).round().astype(np.uint8)
