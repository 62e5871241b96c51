"""Selections, tables, partitions, fingerprints and copies."""

import numpy as np
import pytest

import replaystore as rs
from tests.helpers import assert_same, counting, dataset_of


def episodes():
    return [counting(k + 1, start=100 * k, terminated=k % 2 == 1, metadata={"operator": k % 4}) for k in range(12)]


@pytest.fixture(scope="module")
def data():
    return dataset_of(episodes(), val_fraction=0.25, attrs={"robot": "arm"})


def test_selections_are_by_position_and_keep_ids(data):
    assert (len(data), data.num_steps, data.version) == (12, 78, 1)
    assert data[-1]["observations"][0] == data[np.int64(11)]["observations"][0] == 1100
    assert data[2:8][::2].ids.tolist() == [2, 4, 6]
    assert data[[5, -1, 0]].ids.tolist() == [5, 11, 0]
    for positions in ({1, 2}, iter([1, 2]), {"a": 1, "b": 2}.values(), range(1, 3)):
        assert data[positions].ids.tolist() == [1, 2]
    assert data[data.lengths > 10].ids.tolist() == data[data.table()["length"] > 10].ids.tolist() == [10, 11]
    assert data[3:].select(ids=[9, 4])[0]["observations"][0] == 900
    assert len(data[[]]) == len(data[5:5].table()) == 0
    assert sorted([*data.split("train").ids, *data.split("val").ids]) == list(range(12))


def test_latest_is_whole_episodes_within_the_limits(data):
    found = [
        data.latest(**limits).ids.tolist() for limits in ({"episodes": 2}, {"steps": 32}, {"steps": 33}, {"steps": 1})
    ]
    assert found == [[10, 11], [10, 11], [9, 10, 11], [11]]
    assert data.latest(episodes=1, steps=99).ids.tolist() == [11]
    assert len(dataset_of([counting(2)] * 500).latest(steps=801)) == 400


def test_table(data):
    row = data[1:].table().iloc[0].to_dict()
    split = data[1]["split"]
    counts = {"id": 1, "length": 2, "return": 201}
    assert row == {**counts, "terminated": True, "split": split, "metadata": {"operator": 1}, "resumed": False}
    pieces = data.partition({"early": 0.5, "late": 0.5}, along="time")
    assert pieces["late"].table()["resumed"].all()
    assert not pieces["early"].table()["resumed"].any()
    assert np.isnan(dataset_of([{"observations": [0, 1]}]).table()["return"][0])


def test_partition_of_episodes(data):
    parts = data.partition({"train": 0.75, "val": 0.24, "test": 0.01}, seed=1)
    assert [len(part) for part in parts.values()] == [9, 2, 1]
    assert sorted(k for part in parts.values() for k in part.ids) == list(range(12))
    halves = [data.partition({"a": 0.5, "b": 0.5}, seed=seed)["a"].ids.tolist() for seed in (0, 0, 1)]
    assert halves[0] == halves[1] != halves[2]


def test_partition_by_metadata_keeps_groups_together(data):
    parts = data.partition({"train": 0.75, "val": 0.25}, by="operator")
    train, val = (set(part.ids % 4) for part in parts.values())
    assert (len(train), len(val), train & val) == (3, 1, set())


def test_groups_may_be_named_by_a_path_into_the_metadata():
    names = ["ann", None, "ann", "bob", None, "bob"]
    data = dataset_of([counting(2, metadata={"by": {"name": name}, "name": name}) for name in names])
    for key in ("by/name", "name"):
        parts = data.partition({"a": 1 / 3, "b": 1 / 3, "c": 1 / 3}, by=key).values()
        for found in (parts, [val for _, val in data.folds(3, by=key)]):
            assert sorted(part.ids.tolist() for part in found) == [[0, 2], [1, 4], [3, 5]]
    for key in ("by/age", "name/first"):
        with pytest.raises(KeyError, match=f"Episode 0 has no metadata '{key}'"):
            data.partition({"a": 1}, by=key)


def test_partition_along_time():
    early, late = dataset_of([counting(10, terminated=True)]).partition({"a": 0.8, "b": 0.2}, along="time").values()
    assert (early[0]["actions"].tolist(), early[0]["terminated"], early[0]["resumed"]) == (list(range(8)), False, False)
    assert (late[0]["observations"].tolist(), late[0]["terminated"], late[0]["resumed"]) == ([8, 9, 10], True, True)
    assert rs.Transitions(late).take([0, 1])["t"].tolist() == [8, 9]
    assert late.table()["return"].tolist() == [17]


def test_assigned_fields_follow_their_steps_through_selections(data):
    chosen = data[[7, 2, 9]]
    assigned = chosen.assign(copy=np.concatenate([episode["actions"] for episode in chosen]))
    for part in (assigned[1:], assigned.partition({"a": 0.5, "b": 0.5}, along="time")["b"]):
        batch = rs.Windows(part, steps=2, pad=(1, 1)).sample(50)
        assert (batch["copy"] == batch["actions"]).all()
        assert part[0]["copy"].tolist() == part[0]["actions"].tolist()
        assert part.stats()["copy"] == part.stats()["actions"]


def test_a_snapshot_stays_and_refresh_follows_split_and_latest():
    writer = rs.create(None, val_fraction=0)
    writer.add_episodes([counting(1), counting(1, split="test"), counting(1)])
    recent = writer.dataset().split("train").latest(episodes=2)
    writer.add_episodes([counting(1), counting(1, split="test")])
    assert (recent.ids.tolist(), recent.refresh().ids.tolist()) == ([0, 2], [2, 3])
    assert recent.refresh().ids.tolist() == [2, 3]


def test_the_fingerprint_covers_contents_but_not_their_storage(data):
    assert dataset_of(episodes(), val_fraction=0.25, compression="zstd").fingerprint == data.fingerprint
    changes = [
        {},
        {"terminated": True},
        {"resumed": True},
        {"split": "val"},
        {"metadata": {"a": 1}},
        {"rewards": [0, 2]},
    ]
    changes += [{"actions": np.zeros(2, np.float32)}, {"observations": [0.0, 1.0]}, {"observations": [0.0, 1.0, 1.0]}]
    assert len({dataset_of([counting(2) | change]).fingerprint for change in changes}) == len(changes)
    assert data[::-1].fingerprint != data.fingerprint
    assert data[5:].fingerprint == dataset_of(data[5:]).fingerprint


@pytest.mark.parametrize(
    "select",
    [
        lambda data: data,
        lambda data: data[[7, 0, 3]],
        lambda data: data[:0],
        lambda data: data.partition({"a": 0.5, "b": 0.5}, along="time")["b"],
        lambda data: data.assign(advantages=np.arange(data.num_steps)),
    ],
)
def test_a_saved_copy_is_faithful(data, tmp_path, select):
    chosen = select(data)
    chosen.save(tmp_path / "copy")
    copy = rs.open(tmp_path / "copy")
    assert (copy.fingerprint, copy.ids.tolist(), copy.attrs) == (chosen.fingerprint, chosen.ids.tolist(), data.attrs)
    for found, expected in zip(copy, chosen, strict=True):
        assert_same(found, expected)
    with pytest.raises(FileExistsError):
        chosen.save(tmp_path / "copy")
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def test_a_copy_keeps_saved_statistics_and_never_reuses_an_id(tmp_path):
    writer = rs.create(None)
    writer.add_episodes(episodes())
    writer.save_stats("frozen", stats := writer.dataset().stats(quantiles=[0.5]))
    writer.dataset()[:2].save(tmp_path / "copy")
    assert rs.open(tmp_path / "copy").stored_stats("frozen") == stats
    assert rs.append(tmp_path / "copy").add_episode(**counting(1)) == 12


BAD = [
    (lambda d: d[12], IndexError, "position 12: there are 12"),
    (lambda d: d[-13], IndexError, "position -13"),
    (lambda d: d["observations"], TypeError, r"data\[0\]\[name\]"),
    (lambda d: d[1.0], TypeError, "whole numbers"),
    (lambda d: d[::0], ValueError, "zero"),
    (lambda d: d[[True, False]], IndexError, "each of 12"),
    (lambda d: d[d.table().sort_values("return", ascending=False)["length"] > 3], ValueError, "sort_index"),
    (lambda d: d[[1, 1]], ValueError, "twice"),
    (lambda d: d[:3].select(ids=[5]), KeyError, "id 5"),
    (lambda d: d.select(ids=[-1]), KeyError, "id -1"),
    (lambda d: d.split("validation"), KeyError, "train, val"),
    (lambda d: d.latest(), ValueError, "needs a limit"),
    (lambda d: d.partition({"a": 0.8, "b": 0.1}), ValueError, "add up to 1"),
    (lambda d: d.partition({"a": 1}, by="robot"), KeyError, "no metadata 'robot'"),
    (lambda d: d.partition({"a": 1}, along="steps"), ValueError, "along"),
    (lambda d: d.assign(values=np.zeros(5)), ValueError, "each of 78 steps"),
    (lambda d: d.assign(actions=np.zeros(78)), ValueError, "already has"),
    (lambda d: d.assign(weights=np.zeros(78)), ValueError, "another name"),
    (lambda d: d.stored_stats("other"), KeyError, "Choose from: train"),
]


@pytest.mark.parametrize(("call", "builtin", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_arguments(data, call, builtin, message):
    with pytest.raises(builtin, match=message) as caught:
        call(data)
    assert isinstance(caught.value, rs.ReplayStoreError)
