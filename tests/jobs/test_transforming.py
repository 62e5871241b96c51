import os

import numpy as np
import pytest

import replaystore as rs
from replaystore.errors import InvalidTypeError, InvalidValueError
from tests.jobs.episodes import episode, store


@pytest.fixture
def data(tmp_path):
    attrs = {
        "fps": 5,
        "column_names": {"observations/pose": ["x", "y", "z"]},
        "env": {"id": "Arm-v0", "observation_space": "states", "action_space": "torques"},
    }
    return store(tmp_path / "old", map(episode, range(30)), val_fraction=0.3, attrs=attrs)


def test_the_identity_gives_a_faithful_copy(data, tmp_path):
    new = rs.transform(data, lambda one: one, tmp_path / "new")
    assert (new.fingerprint, new.fields, new.attrs) == (data.fingerprint, data.fields, data.attrs)
    np.testing.assert_array_equal(new.stored_stats()["actions"].mean, data.stored_stats()["actions"].mean)


def test_episodes_keep_order_ids_and_splits_when_some_are_left_out(data, tmp_path):
    def double_the_terminated(one):
        one["rewards"] *= 2
        return one if one["terminated"] else None

    new = rs.transform(data[::-1], double_the_terminated, tmp_path / "new")
    assert new.ids.tolist() == list(range(28, -1, -2))
    np.testing.assert_equal(list(new), [one | {"rewards": one["rewards"] * 2} for one in data.select(new.ids)])
    with rs.append(tmp_path / "new") as writer:
        assert writer.add_episode(**data[0]) == 30


def test_flags_splits_and_metadata_are_inherited_unless_returned(data, tmp_path):
    bare = rs.transform(data, lambda one: {"observations": one["observations"]["pose"]}, tmp_path / "bare")
    assert bare.table().drop(columns="return").equals(data.table().drop(columns="return"))
    changes = {"split": "test", "metadata": {"a": 1}, "terminated": False}
    changed = rs.transform(data, lambda one: one | changes, tmp_path / "changed")
    assert all(changes.items() <= {key: one[key] for key in changes}.items() for one in changed)


def test_attrs_lose_what_is_no_longer_true(data, tmp_path):
    def planar(one):
        return one | {"observations": {"pose": one["observations"]["pose"][:, :2]}}

    new = rs.transform(data, planar, tmp_path / "new", attrs={"fps": 6})
    names = {"observations/pose": ["x", "y"]}
    assert new.attrs == {"fps": 6, "column_names": names, "env": {"id": "Arm-v0", "action_space": "torques"}}


def test_kinds_and_compressions_carry_over(tmp_path):
    lacking_last = {"observations": np.zeros(2), "actions": np.zeros(2), "values": np.ones(2)}
    data = store(tmp_path / "old", [lacking_last], state_fields=["values"], compression={"actions": "zstd"})
    assert rs.transform(data, dict, tmp_path / "new").fields == data.fields
    assert rs.transform(data, dict, tmp_path / "raw", compression="raw").fields["actions"].compression == "raw"


def test_pieces_and_assigned_fields_are_written_as_they_are_seen(data, tmp_path):
    late = data.partition({"early": 0.5, "late": 0.5}, along="time")["late"]
    late = late.assign(costs=np.arange(late.num_steps))
    np.testing.assert_equal(list(rs.transform(late, dict, tmp_path / "new")), list(late))


def test_an_empty_selection_gives_an_empty_store(data, tmp_path):
    assert len(rs.transform(data[:0], dict, tmp_path / "new")) == 0


def fail_at_17(one):
    return one if one["metadata"]["seed"] != 17 else 1 / 0


@pytest.mark.parametrize(
    ("fn", "kind", "message"),
    [
        (fail_at_17, ZeroDivisionError, "episode with id 17"),
        (lambda one: None, InvalidValueError, "None for every episode"),
        (lambda one: one["rewards"], InvalidTypeError, "episode 0: An episode is a dict"),
        (lambda one: one | {"x": one["rewards"]} if one["metadata"]["seed"] > 20 else one, InvalidValueError, "21.*x"),
        ("rewards * 2", InvalidTypeError, "takes a function"),
    ],
)
def test_a_failure_names_the_episode_and_leaves_nothing(data, tmp_path, fn, kind, message):
    with pytest.raises(kind, match=message):
        rs.transform(data, fn, tmp_path / "new")
    assert os.listdir(tmp_path) == ["old"]


def test_the_function_is_given_the_id_on_request(data, tmp_path):
    def label(one, number):
        return one | {"metadata": {"id": number}}

    new = rs.transform(data[::-7], label, tmp_path / "new", with_id=True)
    assert [one["metadata"]["id"] for one in new] == [29, 22, 15, 8, 1]
    with pytest.raises(InvalidTypeError, match="with_id=True"):
        rs.transform(data, label, tmp_path / "other")


def test_a_second_parameter_with_a_default_is_left_alone(data, tmp_path):
    new = rs.transform(data, lambda one, scale=2: one | {"rewards": one["rewards"] * scale}, tmp_path / "new")
    np.testing.assert_allclose(new.table()["return"], 2 * data.table()["return"])
