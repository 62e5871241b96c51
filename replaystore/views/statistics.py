"""Statistics of a dataset's rows, streamed in bounded memory.

Floating-point sums depend on their order, so the order is fixed by the rows alone: pieces of equal size are merged one
by one into groups, and groups one by one into the total. The result is then the same to the bit on any scheduler, for
any chunks or compression, and whether it was computed at once or brought up to date as episodes arrived.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from replaystore import _arguments as check
from replaystore import _progress
from replaystore._arrays import Array, Ints
from replaystore.errors import InvalidValueError
from replaystore.stats import FieldStats, Moments, Stats, quantiles_of
from replaystore.storage.columns.base import Column
from replaystore.storage.tasks import run_tasks
from replaystore.views.spans import RowIndex
from replaystore.views.view import View

PIECE_BYTES = 2 << 20
GROUP_PIECES = 16
_DASK_FROM_GROUPS = 3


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


def summarize(view: View, names: Iterable[str], quantiles: Iterable[float] | float) -> Stats:
    given = quantiles if isinstance(quantiles, Iterable) else [quantiles]
    levels = [check.real("A quantile", level, 0, 1) for level in given]
    if not len(view.spans):
        raise InvalidValueError("There are no episodes here to take statistics of. Check the split or the selection.")
    return Stats({name: _field_stats(view, name, levels) for name in names})


def _field_stats(view: View, name: str, levels: list[float]) -> FieldStats:
    column = view.column(name)
    rows = RowIndex(view.spans, view.fields[name].kind)
    moments = tally(view, name).total

    def read(numbers: Ints) -> Array:
        return column.read_runs(rows.stored_rows(numbers), np.ones_like(numbers))

    quantiles = quantiles_of(read, rows.total, column.shape, column.dtype, levels, moments)
    return FieldStats(moments, column.dtype, quantiles)
