"""The pieces of one run stay in one split."""

from functools import partial

import numpy as np
import pytest

import replaystore as rs
from replaystore.jobs import build
from replaystore.views.splits import split_of
from tests.jobs.episodes import store


def pieces(runs=8, count=5):
    """Runs side by side, as a vector environment records them: the first piece of each, then the second of each."""
    return [
        {
            "observations": {"time": np.arange(2 * k, 2 * k + 3), "run": np.full(3, run)},
            "actions": np.zeros(2),
            "resumed": k > 0,
            "terminated": k == count - 1,
        }
        for k in range(count)
        for run in range(runs)
    ]


EXPECTED = [split_of(run, 0.5, 0) for run in range(8)] * 5


@pytest.mark.parametrize("size", [3, 12, 40])
def test_pieces_follow_their_first_piece_across_parts(tmp_path, size):
    parts = [partial(iter, pieces()[at : at + size]) for at in range(0, 40, size)]
    data, _ = build(tmp_path / "built", parts, description="", val_fraction=0.5)
    assert data.table()["split"].tolist() == EXPECTED


def test_runs_stay_whole_when_transform_splits_anew_and_when_merge_gives_new_ids(tmp_path):
    old = store(tmp_path / "old", pieces(), val_fraction=0)
    new = rs.transform(old, lambda one: one | {"split": None}, tmp_path / "new", val_fraction=0.5)
    assert new.table()["split"].tolist() == EXPECTED
    merged = rs.merge([new[3:], new[:3]], tmp_path / "merged")
    assert merged.table()["split"].tolist() == EXPECTED[3:] + EXPECTED[:3]


@pytest.mark.parametrize("val_fraction", [0, 0.5])
@pytest.mark.parametrize("size", [3, 40])
def test_given_splits_are_inherited_as_with_one_writer(tmp_path, size, val_fraction):
    episodes = pieces()
    episodes[1]["split"] = "test"
    episodes[18]["split"] = "held"
    expected = store(tmp_path / "written", episodes, val_fraction=val_fraction).table()["split"].tolist()
    assert (expected.count("test"), expected.count("held")) == (5, 3)
    parts = [partial(iter, episodes[at : at + size]) for at in range(0, 40, size)]
    data, _ = build(tmp_path / "built", parts, description="", val_fraction=val_fraction)
    assert data.table()["split"].tolist() == expected
