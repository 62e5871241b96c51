"""What goes into a store comes back, and what cannot is refused with the store unchanged."""

import copy
import gc
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import replaystore as rs
from replaystore.schema import DTYPES
from replaystore.views.splits import split_of
from tests.helpers import assert_same, counting, dataset_of, files_in, random_episode


def stored(episode, **more):
    return {"terminated": False, "resumed": False, "split": "train", "metadata": {}} | episode | more


@pytest.mark.parametrize("compression", ["auto", "raw", "zstd", {"observations": "zstd", "observations/camera": "raw"}])
def test_episodes_come_back_as_given(tmp_path, compression):
    rng = np.random.default_rng(0)
    episodes = [
        random_episode(rng, 1 + k % 7, k % 2 == 0, k % 3 == 0, k % 4 == 1) | {"metadata": {f"key {k}": [k, "é", None]}}
        for k in range(20)
    ]
    for part in (episodes[:1], episodes[1:9], episodes[9:]):
        with rs.append(tmp_path / "s", val_fraction=0, compression=compression) as writer:
            for episode in part:
                writer.add_episode(**episode)
    data = rs.open(tmp_path / "s")
    for k, (found, episode) in enumerate(zip(data, episodes, strict=True)):
        assert found.pop("metadata") == episode.pop("metadata") == data[k]["metadata"]
        assert_same(found, stored(episode))
    assert dataset_of(data).fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((48, 64, 3), "uint8"), ((48, 64), "uint16"), ((128,), "uint8"), ((2, 64, 64), "uint8")]
    + [((3,), dtype) for dtype in DTYPES],
)
def test_values_come_back_bit_for_bit(shape, dtype):
    size = 6 * np.prod(shape) * np.dtype(dtype).itemsize
    rows = (
        np.random.default_rng(0)
        .integers(0, 2 if dtype == "bool" else 256, size, np.uint8)
        .view(dtype)
        .reshape(6, *shape)
    )
    data = dataset_of([{"observations": rows}])
    assert (
        data[0]["observations"].tobytes()
        == rs.Windows(data, steps=5).take([0])["observations"].tobytes()
        == rows.tobytes()
    )


def test_kinds_follow_from_row_counts():
    data = dataset_of([counting(2, costs=[1, 2], values=[1, 2, 3])])
    assert [data.fields[name].kind for name in ("costs", "values")] == ["step", "state"]
    data = dataset_of([counting(2, observations=[0, 1], costs=[1, 2], values=[1, 2])], state_fields=["values"])
    assert [data.fields[name].kind for name in ("costs", "values")] == ["step", "state"]
    assert dataset_of([{"observations": np.zeros(5), "depth": np.zeros(5)}]).lengths.tolist() == [4]


def test_a_first_integer_reward_does_not_fix_the_dtype():
    data = dataset_of([counting(1, rewards=[0]), counting(1, rewards=np.array([[0.5]], np.float32))])
    assert [episode["rewards"].tolist() for episode in data] == [[0.0], [0.5]]


def test_lossless_casts_and_declared_rounding(tmp_path):
    with rs.create(tmp_path / "s", dtypes={"observations": "float32"}) as writer:
        writer.add_episode(observations=[0.1, 0.2], actions=np.array([1], ">i2"))
    with rs.append(tmp_path / "s") as writer:
        writer.add_episode(observations=np.arange(4.0)[::2] + 0.1, actions=[2.0])
        with pytest.raises(TypeError, match="cannot hold"):
            writer.add_episode(observations=[1e300, 0], actions=[1])
    episode = rs.open(tmp_path / "s")[1]
    assert (episode["observations"].tolist(), episode["actions"].dtype) == (np.float32([0.1, 2.1]).tolist(), np.int16)


def test_a_generator_may_reuse_its_buffers():
    def episodes():
        episode = {"observations": {"x": np.zeros(2)}, "metadata": {}}
        for value in range(3):
            episode["observations"]["x"][:] = episode["metadata"]["n"] = value
            yield episode

    found = [(e["observations"]["x"][0], e["metadata"]["n"]) for e in dataset_of(episodes())]
    assert found == [(0, 0), (1, 1), (2, 2)]


def test_episodes_before_a_bad_one_are_kept():
    writer = rs.create(None)
    with pytest.raises(ValueError, match="T rows") as caught:
        writer.add_episodes([counting(1), counting(2), counting(3, actions=[0]), counting(4)])
    assert "committed the 2 episodes" in caught.value.__notes__[0]
    assert writer.add_episodes([counting(5)]) == [2]
    assert writer.dataset().lengths.tolist() == [1, 2, 5]


def test_odd_names_are_kept_and_stay_inside(tmp_path):
    names = ["..", "a.b", "a b", "_episodes", "zarr.json", "state", "step", "雪", "<b>", "a\nb", "self", "c:\\x"]
    episode = {"observations": {name: np.arange(2) + k for k, name in enumerate(names)}} | dict.fromkeys(names, (7,))
    assert_same(dataset_of([episode], tmp_path / "s")[0], stored(episode))
    assert os.listdir(tmp_path) == ["s"]


GOOD = {"observations": np.zeros((3, 2), np.float32), "actions": np.zeros(2, np.uint8), "rewards": np.zeros(2)}
BAD_ANYWHERE = [
    ({"observations": np.zeros((5, 2), np.float32)}, "observations has 5"),
    ({"rewards": np.zeros(3)}, "rewards has 3"),
    ({"observations": np.zeros((1, 2), np.float32), "actions": [], "rewards": []}, "at least one step"),
    ({"observations": [[0, 1], [2], [3, 4]]}, "rows of one shape"),
    ({"observations": None}, "needs observations"),
    ({"observations": {}}, "needs observations"),
    ({"observations": {1: np.zeros(3)}}, "must be text"),
    ({"observations": {"": np.zeros(3)}}, "none of them empty"),
    ({"actions": ["left", 1]}, "holds text, but also 1"),
    ({"actions": [None, None]}, "dtype object"),
    ({"actions": np.zeros(2, complex)}, "complex"),
    ({"observations": [{"x": 1}] * 3}, "dict of arrays"),
    ({"rewards": np.ma.array([1, 2], mask=[0, 1])}, "masked"),
    ({"rewards": 1.0}, "single value"),
    ({"rewards": np.zeros((2, 3))}, r"\(3,\)"),
    ({"terminated": np.array([False, True])}, "one bool"),
    ({"terminated": "no"}, "one bool"),
    ({"truncated": True}, "did not terminate was truncated"),
    ({"next_observations": np.zeros((2, 2))}, r"T\+1 observations"),
    ({"discounts": np.zeros(2)}, "another name"),
    ({"Actions": np.zeros(2)}, "differ only in case"),
    ({"actions/x": np.zeros(2)}, "both an array and"),
    ({"split": ""}, "split must be text"),
    ({"metadata": [1]}, "must be a dict"),
    ({"metadata": {"x": object()}}, "must be JSON"),
    ({"metadata": {1: 2}}, "keys must be text"),
]
BAD_LATER = [
    ({"observations": np.zeros((3, 4), np.float32)}, r"shape \(2,\) in this store, not \(4,\)"),
    ({"observations": np.full((3, 2), 0.1)}, "0.1 without loss.*dtypes="),
    ({"actions": [1, -1]}, "value -1"),
    ({"actions": [1, 256]}, "value 256"),
    ({"actions": [0.5, 1]}, "value 0.5"),
    ({"actions": [np.nan, 1]}, "value nan"),
    ({"rewards": None}, "lacks rewards"),
    ({"costs": np.zeros(2)}, "adds costs"),
]


@pytest.mark.parametrize(
    ("before", "change", "message"),
    [(0, *case) for case in BAD_ANYWHERE] + [(1, *case) for case in BAD_ANYWHERE + BAD_LATER],
)
def test_a_bad_episode_changes_nothing(tmp_path, before, change, message):
    writer = rs.create(tmp_path, sync=False)
    writer.add_episodes([GOOD] * before)
    files = files_in(tmp_path)
    with pytest.raises(ValueError, match=message) as caught:
        writer.add_episode(**GOOD | change)
    assert isinstance(caught.value, rs.ReplayStoreError)
    assert files_in(tmp_path) == files
    assert writer.add_episode(**GOOD) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_fraction": 1}, "below 1"),
        ({"val_fraction": -0.1}, "val_fraction"),
        ({"keep_steps": 0}, "keep_steps"),
        ({"compression": "gzip"}, "'zstd'"),
        ({"dtypes": {"observations": "text"}}, "dtype"),
        ({"dtypes": {"rewards": "float32"}}, "always stored as float64"),
        ({"attrs": {"limit": float("inf")}}, "JSON"),
        ({"sync": "yes"}, "sync"),
    ],
)
def test_bad_options_make_nothing(tmp_path, options, message):
    for make in (rs.create, rs.append):
        with pytest.raises(rs.ReplayStoreError, match=message):
            make(tmp_path / "s", **options)
    assert not os.listdir(tmp_path)


def test_an_option_for_a_misspelt_field_is_noticed():
    with pytest.raises(KeyError, match="In dtypes: There is no field 'observation'"):
        dataset_of([counting(1)], dtypes={"observation": "float32"})


def test_paths(tmp_path):
    (tmp_path / "file").write_text("precious")
    dataset_of([counting(1)], tmp_path / "deep" / "er" / "s")
    for make, path in [(rs.create, "deep/er/s"), (rs.create, "file"), (rs.append, "file"), (rs.append, "deep")]:
        with pytest.raises(FileExistsError, match="already exists"):
            make(tmp_path / path)
    for path in ("nothing", "deep"):
        with pytest.raises(FileNotFoundError, match="no store"):
            rs.open(tmp_path / path)
    for call in (
        lambda: rs.open(3),
        lambda: rs.create(""),
        lambda: rs.create("s3://b/k"),
        lambda: rs.create(tmp_path / "file/s"),
    ):
        with pytest.raises(rs.ReplayStoreError):
            call()
    assert (tmp_path / "file").read_text() == "precious"


def test_append_refuses_options_that_contradict_the_store(tmp_path):
    dataset_of([counting(1)], tmp_path, val_fraction=0.2, attrs={"robot": "a"})
    rs.append(tmp_path, val_fraction=0.2, dtypes={"actions": float}, attrs={"robot": "a", "site": 1}).close()
    assert rs.open(tmp_path).attrs == {"robot": "a", "site": 1}
    for options in (
        {"val_fraction": 0.1},
        {"keep_steps": 5},
        {"dtypes": {"actions": "int8"}},
        {"attrs": {"robot": "b"}},
    ):
        with pytest.raises(ValueError, match="contradicts"):
            rs.append(tmp_path, **options)
    with pytest.raises(TypeError, match="no option 'keep'"):
        rs.append(tmp_path, keep=3)


def test_a_closed_writer_says_so():
    writer = rs.create(None)
    writer.close()
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.add_episode(**GOOD)


def test_a_temporary_store_lasts_as_long_as_it_is_used():
    writer = rs.create(None)
    writer.add_episode(**counting(3))
    path, sampler = writer.path, rs.Transitions(writer.dataset(), normalize=True)
    del writer
    gc.collect()
    assert sampler.data[0]["actions"].tolist() == [0, 1, 2]
    del sampler
    gc.collect()
    assert not os.path.exists(path)


@given(st.sampled_from([0, 0.01, 0.1, 0.25, 1 / 3, 0.5, 0.7, 0.99]), st.integers(0, 2**64 - 1))
def test_the_count_in_val_is_always_within_one_of_the_fraction(fraction, seed):
    in_val = np.array([split_of(k, fraction, seed) == "val" for k in range(300)])
    assert not in_val[0]
    assert np.abs(np.cumsum(in_val) - fraction * np.arange(1, 301)).max() <= 1


def test_tasks_recorded_in_turn_all_reach_val():
    val = dataset_of([counting(1)] * 2000, val_fraction=0.1).split("val").ids
    assert len(val) == 200
    assert 8 <= np.bincount(val % 10).min() <= np.bincount(val % 10).max() <= 35
    assert val.tolist() != dataset_of([counting(1)] * 2000, val_fraction=0.1, split_seed=1).split("val").ids.tolist()


def test_a_dataset_brings_its_kinds_along():
    data = dataset_of([counting(2, observations=[0, 1], qpos=[5, 6])], state_fields=["qpos"])
    assert dataset_of(data).fields == data.fields


def test_values_as_people_write_them():
    writer = rs.create(None, keep_steps=1e6)
    with pytest.warns(UserWarning, match="Only terminated="):
        writer.add_episode(**counting(1, dones=[True], terminated=np.array(True)))
    writer.add_episode(**counting(1, dones=[True], terminated=np.float32(1)))
    data = writer.dataset()
    assert data.select({1: None}.keys()).table()["terminated"].tolist() == [True]
    sampler = rs.Windows(data, steps=2, pad=np.array([1, 1]), normalize=np.True_)
    assert next(sampler.epoch(4, shuffle=np.False_))["t"].tolist() == sampler.take(k for k in range(4))["t"].tolist()


def test_a_copy_keeps_a_temporary_store_alive():
    twin = copy.deepcopy(dataset_of([counting(2)]))
    gc.collect()
    assert twin[0]["actions"].tolist() == [0, 1]
