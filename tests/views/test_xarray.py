import dask.array as da
import numpy as np
import pytest

import replaystore as rs
from replaystore.storage.columns.stored import StoredColumn
from replaystore.views import xarray
from tests.jobs.episodes import episode, store


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    episodes = [episode(seed) for seed in range(12)]
    episodes[3]["observations"] = {name: rows[:-1] for name, rows in episodes[3]["observations"].items()}
    attrs = {"column_names": {"observations/pose": ["x", "y", "z"]}}
    return store(tmp_path_factory.mktemp("xarray") / "store", episodes, val_fraction=0.3, attrs=attrs)


SELECTIONS = {
    "all": lambda data: data,
    "split": lambda data: data.split("val"),
    "shuffled": lambda data: data.select([7, 3, 11, 0]),
    "pieces": lambda data: data.partition({"early": 0.5, "late": 0.5}, along="time")["late"],
    "assigned": lambda data: data[2:5].assign(costs=np.arange(data[2:5].num_steps)),
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_values_and_coordinates_are_those_of_the_episodes(data, select, monkeypatch):
    monkeypatch.setattr(xarray, "_CHUNK_BYTES", 100)
    chosen = select(data)
    lazy, episodes = chosen.to_xarray(), list(chosen)
    first_t = np.where([one["resumed"] for one in episodes], data.select(chosen.ids).lengths - chosen.lengths, 0)
    for name in {"rewards", "costs"} & chosen.fields.keys():
        np.testing.assert_array_equal(lazy[name], np.concatenate([one[name] for one in episodes]))
    poses = [one["observations"]["pose"] for one in episodes]
    np.testing.assert_array_equal(lazy["observations.pose"], np.concatenate(poses))
    for prefix, counts in (("", chosen.lengths), ("state_", list(map(len, poses)))):
        times = [start + t for start, count in zip(first_t, counts, strict=True) for t in range(count)]
        assert lazy[prefix + "episode_id"].values.tolist() == np.repeat(chosen.ids, counts).tolist()
        assert lazy[prefix + "t"].values.tolist() == times
    returns = lazy["rewards"].groupby("episode_id").sum().sel(episode_id=chosen.ids)
    np.testing.assert_allclose(returns, chosen.table()["return"])


def test_a_groupby_reads_nothing_until_it_is_computed(data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StoredColumn, "read", lambda *_: pytest.fail("rows were read"))
        lazy = data.to_xarray()
        means = lazy["observations.pose"].groupby("state_episode_id").mean()
        assert "observations.camera" in repr(lazy) and isinstance(means.data, da.Array)
    np.testing.assert_allclose(means, [one["observations"]["pose"].mean(axis=0) for one in data], atol=1e-6)


def test_features_have_their_names_and_coordinates_can_be_indexed(data):
    lazy = data.to_xarray()
    pose = lazy["observations.pose"].sel({"observations.pose:1": "y"})
    assert pose[0] == data[0]["observations"]["pose"][0, 1]
    for index in (-1, 5, slice(None, None, -3), [4, -2, 0]):
        np.testing.assert_array_equal(data.to_xarray().isel(step=index).t, lazy.t.values[index])


def test_no_episodes_make_empty_arrays(data):
    assert data[:0].to_xarray()["observations.pose"].compute().shape == (0, 3)
    assert not rs.create(None).dataset().to_xarray().data_vars


def test_a_field_may_have_a_coordinates_name(tmp_path):
    lazy = store(tmp_path / "store", [{"observations": [1.0, 2.0], "state_t": [5, 6]}]).to_xarray()
    assert (lazy["state_t"].values.tolist(), lazy["state_t="].values.tolist()) == ([5, 6], [0, 1])


def test_the_attrs_are_a_copy():
    with rs.create(None, attrs={"env": {"id": "a"}}) as writer:
        writer.add_episode(observations=[0, 1])
        data = writer.dataset()
    data.to_xarray().attrs["env"]["id"] = "b"
    assert data.attrs == {"env": {"id": "a"}}
