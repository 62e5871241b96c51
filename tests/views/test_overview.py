import json

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset.dataset import view_of
from replaystore.views.overview import Overview, SplitOverview, Spread
from replaystore.views.view import View


def overview_of(data, **options):
    return Overview(view_of(data), **options)


def dataset(*episodes, **options):
    with rs.create(None, **options) as writer:
        writer.add_episodes(episodes)
        return writer.dataset()


def test_a_selection_is_described_alone():
    data = dataset(
        {"observations": [np.nan, 0, 0], "rewards": [1, 2], "split": "train"},
        {"observations": [np.inf, np.inf], "rewards": [5], "split": "val"},
        {"observations": [0.0, 0.0], "rewards": [9], "split": "train"},
    )
    assert overview_of(data).nonfinite["observations"] == 3
    assert overview_of(data, scan=False).nonfinite["observations"] is None
    found = overview_of(data[1:].assign(extra=[np.nan, 1.0]))
    assert (found.nonfinite["observations"], found.nonfinite["extra"]) == (2, 1)
    assert found.returns == Spread(mean=7, std=2, min=5, median=7, max=9)
    assert found.splits == {
        "train": SplitOverview(1, 1, Spread(9, 0, 9, 9, 9)),
        "val": SplitOverview(1, 1, Spread(5, 0, 5, 5, 5)),
    }


def test_a_repr_reads_no_data_and_the_rewards_are_read_once(monkeypatch):
    data = dataset({"observations": [0.0, 1.0], "rewards": [2]})
    read, column = [], View.column
    monkeypatch.setattr(View, "column", lambda view, name: read.append(name) or column(view, name))
    assert "1 episode" in repr(data) and "1 episode" in data._repr_html_()
    found = overview_of(data)
    assert (found.steps, found.lengths.max, read) == (1, 1, [])
    assert (found.returns.mean, found.splits["train"].mean_return, read) == (2, 2, ["rewards"])


@pytest.mark.parametrize("rewards", [[np.nan, np.inf], [1.7e308, -1.7e308], [0, 0]])
def test_it_is_strict_json_whatever_the_rewards(rewards):
    found = overview_of(dataset(*({"observations": [0, 1], "rewards": [reward]} for reward in rewards)))
    returns = json.loads(json.dumps(found.to_dict(), allow_nan=False))["returns"]
    assert (returns and returns["std"]) == (rewards[0] if np.isfinite(rewards[0]) else None)


@pytest.mark.parametrize("odd", [3, [], {"id": 3, "observations": ["too", "many"]}, {"observations": "a"}, None])
def test_attributes_of_another_form_are_passed_over(odd):
    attrs = dict.fromkeys(["env", "column_names", "description", "license"], odd) | {"fps": "fast"}
    found = overview_of(dataset({"observations": [0, 1]}, attrs=attrs))
    assert {found.environment, found.description, found.license, found.fps, found.returns} == {None}
    assert found.to_dict()["fields"]["observations"]["column_names"] is None
