"""What is left of the episode table of a damaged store, and of its deletions."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from replaystore._arrays import Ints
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.episode_table import EpisodeTable, rows_in_bounds
from replaystore.storage.format import records
from replaystore.storage.format import root as roots
from replaystore.storage.format.root import (
    DELETED,
    EPISODES,
)
from replaystore.storage.integrity.salvage import Faults, intact_rows

_MAX_INFERRED_IDS = 1 << 20


class SalvagedTable:
    """`lost_ids` and `unnamed` are known once `valid_rows()` is exhausted.

    Attributes:
        deleted: the table rows that the readable deletions name, sorted.
        lost_ids: the ids of the episodes whose rows are lost, if they can be inferred.
        unnamed: otherwise, how many such episodes there are.
    """

    def __init__(self, root: roots.Root, columns: Mapping[str, StoredColumn], faults: Faults) -> None:
        self._root = root
        self._columns = columns
        self._faults = faults
        self.lost_ids: list[int] = []
        self.unnamed = 0
        blocks = [np.empty(0, np.int64)]
        for numbers, rows in intact_rows(columns[DELETED], faults) if root.fields else ():
            named = rows[:, records.DELETED_ROW]
            inside = (named >= 0) & (named < root.end.episodes)
            blocks.append(faults.keep_consistent(columns[DELETED].layout, numbers, named, inside)[1])
        self.deleted: Ints = np.unique(np.concatenate(blocks))
        self.lost_deletions = root.end.deleted - root.first.deleted - sum(map(len, blocks))

    def valid_rows(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield the table rows that pass their check and do not overlap earlier ones. Count the rest as lost."""
        root, column = self._root, self._columns[EPISODES]
        keep = partial(self._faults.keep_consistent, column.layout)
        next_row = root.first.episodes
        last_id = -1
        ends = np.array([[root.first.steps, root.first.metadata]])  # where the episodes so far end
        gaps: list[range] = []
        ascending = True
        ids_are_rows = root.next_id == root.end.episodes  # if so, the id of a lost row is known
        for numbers, rows in intact_rows(column, self._faults):
            numbers, rows = keep(numbers, rows, rows_in_bounds(root, rows.T))
            starts = rows[:, [records.FIRST_STEP, records.FIRST_BYTE]]
            reach = np.maximum.accumulate(np.vstack([ends, starts + rows[:, [records.STEPS, records.BYTES]]]))
            after_gap = np.diff(numbers, prepend=next_row - 1) > 1
            keep(numbers, rows, after_gap | (starts == reach[:-1]).all(axis=1))
            numbers, rows = keep(numbers, rows, np.asarray((starts >= reach[:-1]).all(axis=1)))
            if len(rows):
                edges, ids = np.append(next_row - 1, numbers), rows[:, records.ID]
                gaps += [range(edges[k] + 1, edges[k + 1]) for k in np.flatnonzero(np.diff(edges) > 1)]
                ascending &= bool((np.diff(ids, prepend=last_id) > 0).all())
                ids_are_rows &= bool((ids == numbers).all())
                next_row, last_id, ends = int(numbers[-1]) + 1, int(ids[-1]), reach[-1:]
                yield numbers, rows
        if next_row < root.end.episodes:
            gaps.append(range(next_row, root.end.episodes))
        elif ends[0].tolist() != [root.end.steps, root.end.metadata]:
            self._faults.add(roots.KEY, "counts more rows than the episode table lists")
        if not ascending and not gaps:
            with self._faults.catching():
                EpisodeTable.read(root, column)  # finds an id that is used twice
        self._count_lost(gaps, ids_are_rows)

    def _count_lost(self, gaps: list[range], ids_are_rows: bool) -> None:
        lost = sum(map(len, gaps))
        if ids_are_rows and lost <= _MAX_INFERRED_IDS:
            self.lost_ids = np.setdiff1d(np.fromiter(itertools.chain(*gaps), np.int64), self.deleted).tolist()
        else:
            deleted = np.diff(np.searchsorted(self.deleted, [(gap.start, gap.stop) for gap in gaps]))
            self.unnamed = lost - int(deleted.sum())
