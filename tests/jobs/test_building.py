import os
from functools import partial

import numpy as np
import pytest

import replaystore as rs
from replaystore.errors import AlreadyExistsError, InvalidValueError
from replaystore.jobs import build
from tests.jobs.episodes import episode


def part(episodes, result=None):
    yield from episodes
    return result


def assert_as_one_writer(tmp_path, groups, **options):
    parts = [partial(part, group, k) for k, group in enumerate(groups)]
    data, results = build(tmp_path / "built", parts, description="Building", **options)
    with rs.create(tmp_path / "plain", **options) as writer:
        writer.add_episodes(one for group in groups for one in group)
    plain = rs.open(tmp_path / "plain")
    assert results == list(range(len(groups)))
    assert (data.fingerprint, data.fields, data.attrs) == (plain.fingerprint, plain.fields, plain.attrs)
    assert data.ids.tolist() == plain.ids.tolist()
    np.testing.assert_equal(list(data), list(plain))
    assert sorted(os.listdir(tmp_path)) == ["built", "plain"]


@pytest.mark.parametrize("sizes", [[], [0], [5], [0, 0, 4, 0, 3], [3, 1, 7], [2] * 25])
def test_parts_make_the_store_of_one_writer(tmp_path, sizes):
    seeds = iter(range(100))
    groups = [[episode(next(seeds)) for _ in range(size)] for size in sizes]
    assert_as_one_writer(tmp_path, groups, val_fraction=0.3, split_seed=4, attrs={"fps": 10})


def test_given_splits_stand_and_the_others_follow_the_final_id(tmp_path):
    names = [None, "train", "test", None, "val"]
    groups = [[episode(5 * k + j, split=name) for j, name in enumerate(names)] for k in range(4)]
    assert_as_one_writer(tmp_path, groups, val_fraction=0.5)


def test_a_ring_keeps_the_newest_of_all_parts(tmp_path):
    assert_as_one_writer(tmp_path, [[episode(9 * k + j) for j in range(9)] for k in range(3)], keep_episodes=4)


def test_the_first_episode_of_all_fixes_dtypes(tmp_path):
    whole, fractional = episode(1, 2, actions=[1, 2]), episode(2, 2, actions=[0.5, 1.5])
    assert_as_one_writer(tmp_path, [[fractional], [whole], [whole, fractional]])


def test_the_first_episode_of_all_fixes_kinds(tmp_path):
    complete = {"observations": np.zeros(3), "actions": np.zeros(2), "values": np.ones(3)}
    lacking_last = {"observations": np.zeros(2), "actions": np.zeros(2), "values": np.ones(2)}
    assert_as_one_writer(tmp_path, [[complete], [lacking_last, complete], [lacking_last]])


def test_a_large_buffer_may_be_reused(tmp_path):
    def reusing():
        frames = np.empty((1026, 96, 96), np.uint8)
        for value in (1, 2):
            frames[:] = value
            yield {"observations": frames}

    data, _ = build(tmp_path / "built", [reusing], description="Building")
    assert [np.unique(one["observations"]).tolist() for one in data] == [[1], [2]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"actions": [0.5, 1.5]}, "'actions' is stored as int64"), ({"costs": [0, 0]}, "adds costs")],
)
def test_a_part_that_does_not_fit_is_named_and_leaves_nothing(tmp_path, changes, message):
    parts = [partial(part, [episode(0, 2, actions=[1, 2])]), partial(part, [episode(1, 2, **changes)])]
    with pytest.raises(InvalidValueError, match=message):
        build(tmp_path / "built", parts, description="Building")
    assert os.listdir(tmp_path) == []


def test_finish_may_describe_or_refuse_the_store(tmp_path):
    def refuse(writer, results):
        raise InvalidValueError("no")

    parts = [partial(part, [episode(k)], k) for k in range(3)]
    with pytest.raises(InvalidValueError, match="no"):
        build(tmp_path / "built", parts, description="Building", finish=refuse)
    assert os.listdir(tmp_path) == []
    data, _ = build(tmp_path / "built", parts, description="", finish=lambda w, r: w.update_attrs({"results": r}))
    assert data.attrs == {"results": [0, 1, 2]}


def test_an_occupied_path_is_refused_before_any_part_runs(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(AlreadyExistsError):
        build(tmp_path, [pytest.fail], description="Building")
