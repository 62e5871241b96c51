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

    pieces: int  # whole pieces so far
    closed: Moments  # of the whole groups among them
    open: Moments  # of the others
    total: Moments  # of all rows, with those that do not fill a piece yet


def tally(view: View, name: str, earlier: Tally | None = None) -> Tally:
    """The moments of a field. `earlier` is of a leading part of the same rows, which is not read again."""
    column, rows = view.column(name), RowIndex(view.spans, view.fields[name].kind)
    size, nothing = max(PIECE_BYTES // column.row_bytes, 1), _nothing(column)
    whole = rows.total // size
    done, closed, opened, _ = earlier if earlier and earlier.pieces <= whole else (0, nothing, nothing, nothing)
    edges = [done, *range(done - done % GROUP_PIECES + GROUP_PIECES, whole, GROUP_PIECES), whole]
    groups = [range(low, high) for low, high in itertools.pairwise(edges) if high > low]
    carried = opened

    def tasks() -> Iterator[partial[Moments]]:
        for group in groups:
            pieces = [rows.runs(piece * size, (piece + 1) * size) for piece in group]
            yield partial(_fold, column, carried if group.start == done else nothing, pieces)

    in_dask = len(groups) >= _DASK_FROM_GROUPS and name not in view.assigned
    with _progress.task(f"Statistics of {name}", whole - done) as advance:
        for group, moments in zip(groups, run_tasks(tasks()) if in_dask else (task() for task in tasks()), strict=True):
            closed, opened = (closed, moments) if group.stop % GROUP_PIECES else (closed + moments, nothing)
            advance(len(group))
    return Tally(whole, closed, opened, closed + _fold(column, opened, [rows.runs(whole * size, rows.total)]))


def _nothing(column: Column) -> Moments:
    return Moments.of(np.empty((0, *column.shape), column.dtype))


def _fold(column: Column, moments: Moments, pieces: list[tuple[Ints, Ints]]) -> Moments:
    for runs in pieces:
        moments += Moments.of(column.read_runs(*runs))
    return moments


def summarize(view: View, names: Iterable[str], quantiles: Iterable[float] | float) -> Stats:
    levels = [
        check.real("A quantile", q, 0, 1) for q in (quantiles if isinstance(quantiles, Iterable) else [quantiles])
    ]
    if not len(view.spans):
        raise InvalidValueError("There are no episodes here to take statistics of. Check the split or the selection.")
    return Stats({name: _field_stats(view, name, levels) for name in names})


def _field_stats(view: View, name: str, levels: list[float]) -> FieldStats:
    column, rows, moments = view.column(name), RowIndex(view.spans, view.fields[name].kind), tally(view, name).total

    def read(numbers: Ints) -> Array:
        return column.read_runs(rows.stored(numbers), np.ones_like(numbers))

    return FieldStats(
        moments, column.dtype, quantiles_of(read, rows.total, column.shape, column.dtype, levels, moments)
    )
