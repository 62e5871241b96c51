"""Merging stores whose arrays fit together, but do not mean the same."""

import numpy as np
import pytest

import replaystore as rs
from replaystore._messages import command_line
from replaystore.errors import InvalidValueError
from replaystore.jobs.merging import MergeWarning
from tests.jobs.episodes import episode, store

pytestmark = pytest.mark.filterwarnings("error::replaystore.jobs.merging.MergeWarning")


def merged_with_warning(tmp_path, datasets, **options):
    with pytest.warns(MergeWarning) as caught:
        merged = rs.merge(datasets, tmp_path / "merged", **options)
    assert [str(warning.message) for warning in caught] == merged.attrs["merged"]["warnings"]
    return merged, "\n".join(merged.attrs["merged"]["warnings"])


@pytest.mark.parametrize(
    ("ours", "theirs", "parts"),
    [
        ({"fps": 30}, {"fps": 15}, ["mixes frame rates", "fps is 30 in 'a', 15 in 'b'"]),
        ({"fps": 30}, {}, ["may mix frame rates", "30 in 'a', not set in 'b'"]),
        (
            {"column_names": {"observations/pose": ["x", "y", "z"]}},
            {"column_names": {"observations/pose": ["y", "x", "z"]}},
            ["mixes different columns in 'observations/pose'", "['x', 'y', 'z'] in 'a', ['y', 'x', 'z'] in 'b'"],
        ),
        (
            {"env": {"id": "Arm-v0", "spec": {"kwargs": {"g": 9.8, "n": 2}}}},
            {"env": {"id": "Arm-v1", "spec": {"kwargs": {"g": 1.6, "n": 2}}}},
            ["mixes environments", "'Arm-v1' in 'b'", "env/spec/kwargs/g is 9.8 in 'a', 1.6 in 'b'"],
        ),
        (
            {"env": {"action_space": {"high": [1, 1, 1, 1]}}},
            {"env": {"action_space": {"high": [1, 1, 5, 1]}}},
            ["mixes action spaces", "high[2] is 1 in 'a', 5 in 'b'"],
        ),
        ({"units": {"actions": "rad"}}, {"units": {"actions": "deg"}}, ["units/actions is 'rad' in 'a', 'deg' in 'b'"]),
        (
            {"source": {"details": {"robot_type": "so100"}}},
            {"source": {"details": {"robot_type": "koch"}}},
            ["mixes robots", "'so100' in 'a', 'koch' in 'b'"],
        ),
    ],
)
def test_the_warning_says_what_is_mixed(tmp_path, ours, theirs, parts):
    a = store(tmp_path / "a", [episode(0)], attrs=ours)
    b = store(tmp_path / "b", [episode(1)], attrs=theirs)
    _, said = merged_with_warning(tmp_path, [a, b])
    for part in parts:
        assert part in said


def test_an_empty_store_takes_no_attrs_away(tmp_path):
    stores = [store(tmp_path / "a", []), store(tmp_path / "b", [episode(0)], attrs={"fps": 30})]
    assert rs.merge(stores, tmp_path / "merged").attrs["fps"] == 30


def tasked(path, texts, episodes, seed, dtype="int64"):
    """A store as `convert` makes it of a LeRobot dataset, from the task indices of each episode."""
    made = []
    for k, indices in enumerate(episodes):
        metadata = {"task": texts[indices[0]]} if texts else {}
        if len(set(indices)) > 1:
            metadata["tasks"] = {str(index): texts[index] for index in indices}
        made.append(episode(seed + k, len(indices), task_index=np.array(indices, dtype), metadata=metadata))
    return store(path, made)


def test_each_task_index_stands_for_one_text(tmp_path):
    a = tasked(tmp_path / "a", ["pick", "pour"], [[0, 0], [1]], 0)
    b = tasked(tmp_path / "b", ["stir", "pick", "wipe"], [[0], [1, 1, 0], [2]], 10)
    c = tasked(tmp_path / "c", None, [[1]], 20)
    merged, said = merged_with_warning(tmp_path, [a, b, c])
    assert "task_index 0 is 'pick' in 'a' and 'stir' in 'b'" in said
    assert [one["task_index"].tolist() for one in merged] == [[0, 0], [1], [3], [0, 0, 3], [2], [4]]
    assert [one["metadata"].get("task") for one in merged] == ["pick", "pour", "stir", "pick", "wipe", None]
    assert merged[3]["metadata"]["tasks"] == {"0": "pick", "3": "stir"}
    assert merged.attrs["merged"]["sources"][1]["task_index"] == {"0": 3, "1": 0}
    assert merged.stored_stats()["task_index"].max == 4


def test_task_indices_that_agree_are_not_touched(tmp_path):
    stores = [tasked(tmp_path / name, ["pick", "pour"], [[1], [0]], seed) for name, seed in [("a", 0), ("b", 10)]]
    assert [one["task_index"][0] for one in rs.merge(stores, tmp_path / "merged")] == [1, 0, 1, 0]


def test_task_indices_without_text_are_reported_and_not_changed(tmp_path):
    stores = [tasked(tmp_path / "a", ["pick"], [[0]], 0), tasked(tmp_path / "b", None, [[0]], 10)]
    merged, said = merged_with_warning(tmp_path, stores)
    assert "'pick' in 'a' and without text in 'b'" in said
    assert [one["task_index"][0] for one in merged] == [0, 0]


def test_duplicates_are_found_by_the_new_task_indices(tmp_path):
    a = tasked(tmp_path / "a", ["pick", "pour"], [[0], [1]], 0)
    b = tasked(tmp_path / "b", ["pour", "stir"], [[1], [0]], 0)
    merged, _ = merged_with_warning(tmp_path, [a, b], duplicates="drop")
    assert [one["metadata"]["task"] for one in merged] == ["pick", "pour", "stir"]


def test_a_dtype_too_small_for_new_task_indices_is_refused_with_advice_that_works(tmp_path):
    a = tasked(tmp_path / "a", {127: "pick"}, [[127]], 0, "int8")
    b = tasked(tmp_path / "b", {127: "pour"}, [[127]], 10, "int8")
    with pytest.raises(InvalidValueError, match="int8 is too small"):
        rs.merge([a, b], tmp_path / "merged")
    with command_line(), pytest.raises(InvalidValueError, match="convert --dtype task_index=int64"):
        rs.merge([a, b], tmp_path / "merged")
    wide = [
        rs.transform(data, dict, tmp_path / str(k), dtypes={"task_index": "int64"}) for k, data in enumerate([a, b])
    ]
    assert [one["task_index"][0] for one in merged_with_warning(tmp_path, wide)[0]] == [127, 128]


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"metadata": {"seed": 0, "task": "pour"}}, "metadata/task is 'pour', not unset"),
        ({"terminated": False}, "terminated is False, not True"),
        ({"resumed": True}, "resumed is True, not False"),
    ],
)
def test_a_dropped_duplicate_whose_labels_differ_is_named(tmp_path, changes, part):
    a = store(tmp_path / "a", [episode(0), episode(1)])
    b = store(tmp_path / "b", [episode(1), episode(0, **changes)])
    merged, said = merged_with_warning(tmp_path, [a, b], duplicates="drop")
    assert f"episode 1 of 'b' against episode 0 of 'a' ({part})" in said
    listed = merged.attrs["merged"]["duplicates"]["episodes"]
    assert len(merged) == 2 and [item.get("differs_in") for item in listed] == [None, [part.split()[0]]]
