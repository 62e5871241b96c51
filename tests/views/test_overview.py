import json

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset.dataset import view_of
from replaystore.views.overview import SplitOverview, Spread, overview


def overview_of(data, **options):
    return overview(view_of(data), **options)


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
    assert overview_of(data).fields["observations"].nonfinite == 3
    assert overview_of(data, scan=False).fields["observations"].nonfinite is None
    found = overview_of(data[1:].assign(extra=[np.nan, 1.0]))
    assert (found.fields["observations"].nonfinite, found.fields["extra"].nonfinite) == (2, 1)
    assert found.returns == Spread(mean=7, std=2, min=5, median=7, max=9)
    assert found.splits == {"train": SplitOverview(1, 1, 9), "val": SplitOverview(1, 1, 5)}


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
    assert found.fields["observations"].column_names is None
