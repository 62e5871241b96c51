"""Statistics of a dataset's rows, streamed in bounded memory.

Floating-point sums depend on their order, so the order is fixed by the rows alone: pieces of equal size are merged one
by one into groups, and groups one by one into the total. The result is then the same to the bit on any scheduler, for
any chunks or compression, and whether it was computed at once or brought up to date as episodes arrived.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from replaystore import _arguments as check
from replaystore import _progress
from replaystore._arrays import Array, Ints
from replaystore._nesting import expand
from replaystore.errors import InvalidValueError
from replaystore.schema import Field, is_encoded, is_text
from replaystore.stats import FieldStats, Moments, Stats, quantiles_of
from replaystore.stats.quantiles import sample_blocks
from replaystore.storage.columns.base import Column
from replaystore.storage.tasks import run_tasks
from replaystore.views.spans import RowIndex
from replaystore.views.view import View

PIECE_BYTES = 2 << 20
GROUP_PIECES = 16
SAMPLE_FRAMES = 1000  # of a video or picture field, which is too slow to decode whole
_DASK_FROM_GROUPS = 3  # a smaller field, of up to 64 MiB, is read by the caller itself


class Tally(NamedTuple):
    """Moments of a field, in a form that more rows can be added to."""

    pieces: int  # the number of full pieces so far
    closed: Moments  # of the full groups of pieces
    open: Moments  # of the full pieces after the last full group
    total: Moments  # of all rows, including those after the last full piece


def tally(view: View, name: str, earlier: Tally | None = None) -> Tally:
    """The moments of a field. `earlier` is the tally of a prefix of the same rows, which is then not read again."""
    column = view.column(name)
    rows = RowIndex(view.spans, view.fields[name].kind)
    piece_rows = max(PIECE_BYTES // column.row_bytes, 1)
    full_pieces = rows.total // piece_rows
    empty = Moments.of(np.empty((0, *column.shape), column.dtype))
    start = earlier if earlier and earlier.pieces <= full_pieces else Tally(0, empty, empty, empty)
    next_group = start.pieces - start.pieces % GROUP_PIECES + GROUP_PIECES
    edges = [start.pieces, *range(next_group, full_pieces, GROUP_PIECES), full_pieces]
    groups = [range(low, high) for low, high in itertools.pairwise(edges) if high > low]

    def tasks() -> Iterator[partial[Moments]]:
        for group in groups:
            pieces = [rows.runs(piece * piece_rows, (piece + 1) * piece_rows) for piece in group]
            yield partial(_fold, column, start.open if group.start == start.pieces else empty, pieces)

    use_dask = len(groups) >= _DASK_FROM_GROUPS and name not in view.assigned
    closed, unclosed = start.closed, start.open
    with _progress.task(f"Statistics of {name}", full_pieces - start.pieces) as advance:
        results = run_tasks(tasks()) if use_dask else (task() for task in tasks())
        for group, moments in zip(groups, results, strict=True):
            if group.stop % GROUP_PIECES:
                unclosed = moments
            else:
                closed, unclosed = closed + moments, empty
            advance(len(group))
    tail = _fold(column, unclosed, [rows.runs(full_pieces * piece_rows, rows.total)])
    return Tally(full_pieces, closed, unclosed, closed + tail)


def _fold(column: Column, moments: Moments, pieces: list[tuple[Ints, Ints]]) -> Moments:
    for runs in pieces:
        moments += Moments.of(column.read_runs(*runs))
    return moments


def numeric_paths(names: str | Iterable[str] | None, fields: Mapping[str, Field]) -> list[str]:
    """The fields that `names` select, or all, without text. A name that selects only text is refused."""
    if names is None:
        return [path for path, field in fields.items() if not is_text(field)]
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    for name in listed:
        if all(is_text(fields[path]) for path in expand([name], fields)):
            raise InvalidValueError(
                f"{name!r} is text, which has no statistics and cannot be normalised. Leave it out."
            )
    return [path for path in expand(listed, fields) if not is_text(fields[path])]


def summarize(view: View, names: Iterable[str], quantiles: Iterable[float] | float) -> Stats:
    given = quantiles if isinstance(quantiles, Iterable) else [quantiles]
    levels = [check.real("A quantile", level, 0, 1) for level in given]
    if not len(view.spans):
        raise InvalidValueError("There are no episodes here to take statistics of. Check the split or the selection.")
    return Stats({name: _field_stats(view, name, levels) for name in names})


def _field_stats(view: View, name: str, levels: list[float]) -> FieldStats:
    column = view.column(name)
    rows = RowIndex(view.spans, view.fields[name].kind)

    def read(numbers: Ints) -> Array:
        return column.read_runs(rows.stored_rows(numbers), np.ones_like(numbers))

    if is_encoded(view.fields[name]) and rows.total > SAMPLE_FRAMES:
        return _sampled_stats(view.fields[name], read, rows.total, levels)
    moments = tally(view, name).total
    quantiles = quantiles_of(read, rows.total, column.shape, column.dtype, levels, moments)
    return FieldStats(moments, column.dtype, quantiles)


def _sampled_stats(field: Field, read: Callable[[Ints], Array], total: int, levels: list[float]) -> FieldStats:
    """Estimates from `SAMPLE_FRAMES` of `total` frames. The counts are of all, so that pooling weighs them rightly."""
    blocks = list(sample_blocks(total, SAMPLE_FRAMES, field.shape, field.dtype))
    moments = Moments.of(np.empty((0, *field.shape), field.dtype))
    with _progress.task(f"Statistics of {field.name}", SAMPLE_FRAMES) as advance:
        for numbers in blocks:
            moments += Moments.of(read(numbers))
            advance(len(numbers))
    sample = np.concatenate(blocks)
    quantiles = quantiles_of(lambda part: read(sample[part]), len(sample), field.shape, field.dtype, levels, moments)
    scaled = replace(moments, count=moments.count // len(sample) * total, m2=moments.m2 * (total / len(sample)))
    return FieldStats(scaled, field.dtype, quantiles, sampled=True)
