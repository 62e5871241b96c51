"""Windows of rows are copied as runs, wherever those break."""

import numpy as np
import pytest

from replaystore.dataset import view_of
from replaystore.storage.columns.base import Runs, run_rows
from replaystore.storage.columns.raw import RawColumn
from tests.helpers import dataset_of
from tests.storage.durability.episodes import shrink_shards


@pytest.mark.parametrize("shape", [(), (3,)])
def test_runs_that_jump_repeat_cross_pages_or_hold_row_minus_one(shape, monkeypatch):
    shrink_shards(monkeypatch)
    values = np.random.default_rng(0).normal(size=(100, *shape))
    column = view_of(dataset_of([{"observations": values}])).column("observations")
    assert column.page_rows == 16
    rng = np.random.default_rng(0)
    moves = rng.choice([1, 0, 2, -7], (1, 300, 10), p=[0.88, 0.04, 0.04, 0.04])
    rows = (rng.integers(-5, 100, (1, 300, 1)) + moves.cumsum(axis=2)).clip(-1, 99)
    rows[rng.random(rows.shape) < 0.02] = -1
    np.testing.assert_array_equal(column.gather(rows), np.concatenate([values, np.zeros((1, *shape))])[rows])
    with pytest.raises(IndexError):
        column.gather(np.arange(93, 101).reshape(1, 1, 8))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_known_runs_that_are_empty_cross_pages_or_are_row_minus_one(shape, monkeypatch):
    shrink_shards(monkeypatch)
    values = np.random.default_rng(0).normal(size=(100, *shape))
    column = view_of(dataset_of([{"observations": values}])).column("observations")
    starts, counts = np.array([15, -1, 100, 3, -1, 32, 99, -1]), np.array([2, 1, 0, 60, 0, 16, 1, 1])
    expected = np.concatenate([values, np.zeros((1, *shape))])[run_rows(starts, counts).reshape(3, 27)]
    column.take(np.array([0]))  # so that some pages are mapped, and others are not
    np.testing.assert_array_equal(column.gather_runs(Runs(starts, counts, (3, 27))), expected)
    for start in (93, 100, -9):
        with pytest.raises(IndexError):
            column.gather_runs(Runs(np.array([start]), np.array([8]), (1, 8)))
    monkeypatch.delattr(Runs, "rows")  # with all pages mapped, no row is listed
    np.testing.assert_array_equal(column.gather_runs(Runs(starts, counts, (3, 27))), expected)


def test_a_later_root_that_keeps_earlier_shards_moves_the_page_table(monkeypatch):
    """No writer makes such a root. But a root is untrusted, and the kernels index the table from the first page."""
    shrink_shards(monkeypatch)
    values = np.arange(100.0)
    snapshot = view_of(dataset_of([{"observations": values}])).snapshot
    source, root = snapshot.source, snapshot.root
    older = RawColumn(source, root.with_counts(first=root.first._replace(steps=16)), "observations")
    older.prepare()
    column = older.at(source, root, "observations")
    np.testing.assert_array_equal(column.take(np.arange(96)), values[:96])
