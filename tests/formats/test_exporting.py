"""Exports, as other libraries read them, and as `convert` brings them back."""

import csv
import json

import gymnasium as gym
import h5py
import minari
import numpy as np
import pandas as pd
import pytest
import zarr

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.formats.builtin.shared import writing
from tests.formats.makers import column, ends, said

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = {"minari": "rich-v0", "d4rl": "a.hdf5", "npz": "a.npz", "parquet": "a.parquet", "csv": "a.csv"}


def rich(last=(True, True, True), pictures=True):
    """Three episodes with every kind of field. `last` says which have their last observation."""
    random = np.random.default_rng(0)
    attrs = {"column_names": {"observations/joints": ["hip", "knee"]}, "fps": 5}
    with rs.create(None, attrs=attrs, state_fields=["values"]) as writer:
        for k, steps in enumerate((3, 1, 4)):
            states = steps + last[k]
            seen = {"joints": random.normal(size=(states, 2)), "grid": random.integers(0, 9, (states, 2, 3))}
            seen |= {"camera": random.integers(0, 256, (states, 32, 32, 3), np.uint8)} if pictures else {}
            writer.add_episode(
                observations=seen,
                actions=random.integers(0, 4, steps),
                rewards=random.normal(size=steps),
                costs=random.normal(size=steps),
                values=random.normal(size=states),
                infos={"success": random.random(steps) < 0.5},
                terminated=k == 0,
                resumed=k == 1,
                split=["train", "test", "val"][k],
                metadata={"seed": 2**63 + k, "task": '=pick,\n"up"'} if k else None,
            )
        return writer.dataset()


def arrays(data):
    labels = ("metadata", "split", "resumed")
    return [flatten({key: value for key, value in episode.items() if key not in labels}) for episode in data]


@pytest.mark.parametrize("format", ["minari", "parquet", "csv"])
def test_round_trips_that_keep_everything(tmp_path, convert, format):
    data = rich(pictures=format != "csv")
    done = rs.export(data, tmp_path / NAMES[format], format=format)
    back = convert(tmp_path / NAMES[format])
    assert (done.episodes, done.steps) == (3, 8)
    np.testing.assert_equal(list(back), list(data))
    assert (back.fingerprint, back.attrs["column_names"]) == (data.fingerprint, data.attrs["column_names"])


@pytest.mark.parametrize("format", ["d4rl", "npz", "parquet", "csv"])
@pytest.mark.parametrize("last", [True, False])
def test_round_trips_keep_the_arrays(tmp_path, convert, monkeypatch, format, last):
    monkeypatch.setattr(writing, "BLOCK_BYTES", 100)
    data = rich([last] * 3, pictures=format != "csv")
    rs.export(data, tmp_path / NAMES[format])
    np.testing.assert_equal(arrays(convert(tmp_path / NAMES[format])), arrays(data))


@pytest.mark.parametrize("name", ["buffer.zarr", "buffer.zarr.zip"])
def test_diffusion_policy(tmp_path, convert, name):
    done = rs.export(rich(), path := tmp_path / name, format="diffusion_policy")
    assert "observation after each episode's last action (3 episodes)" in " ".join(done.left_out)
    root = zarr.open_group(zarr.storage.ZipStore(path) if "zip" in name else path, mode="r", zarr_format=2)
    assert root["meta/episode_ends"][:].tolist() == [3, 4, 8]
    assert root["data/action"][:].tolist() == np.concatenate(column(rich(), "actions")).tolist()
    cut = [{k: v if k == "terminated" else v[: len(e["actions"])] for k, v in e.items()} for e in arrays(rich())]
    np.testing.assert_equal(arrays(convert(path)), cut)


def test_d4rl_as_its_users_read_it(tmp_path):
    with rs.create(None) as writer:
        writer.add_episode(observations=[0, 1, 2], actions=[5, 6], rewards=[1, 2], terminated=True, metadata={"a": 1})
        writer.add_episode(observations=[10, 11], actions=[7], rewards=[3], split="val")
        done = rs.export(writer.dataset(), tmp_path / "a.hdf5")
        rs.export(writer.dataset(), tmp_path / "a.npz")
    expected = {"observations": [0, 1, 10], "next_observations": [1, 2, 11], "actions": [5, 6, 7]}
    expected |= {"rewards": [1, 2, 3], "terminals": [0, 1, 0], "timeouts": [0, 0, 1]}
    with h5py.File(tmp_path / "a.hdf5") as file, np.load(tmp_path / "a.npz") as archive:
        assert {key: file[key][:].tolist() for key in file} == expected == {k: v.tolist() for k, v in archive.items()}
    assert ["split" in done.left_out[0], "metadata" in done.left_out[1]] == [True, True]


def test_minari_loads_a_recording(tmp_path, monkeypatch):
    with rs.create(None) as writer:
        data = rs.gym.collect(gym.make("CartPole-v1"), writer, episodes=12, seed=0)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert rs.export(data, tmp_path / "cartpole-v0", format="minari").left_out == []
    theirs = minari.load_dataset("cartpole-v0")
    assert (theirs.total_episodes, theirs.total_steps) == (12, data.num_steps)
    for ours, episode in zip(data, theirs, strict=True):
        np.testing.assert_equal([ours["observations"], ours["actions"]], [episode.observations, episode.actions])
        assert (episode.terminations[-1], episode.terminations[:-1].any()) == (ours["terminated"], False)
    env = theirs.recover_environment()
    assert (env.observation_space, env.action_space) == (theirs.observation_space, theirs.action_space)
    seed = next(iter(theirs.storage.get_episode_metadata([0])))["seed"]
    np.testing.assert_equal(env.reset(seed=seed)[0], data[0]["observations"][0])


def test_minari_loads_dicts_tuples_and_pictures(tmp_path):
    rs.export(data := rich(), tmp_path / "rich", format="minari")
    episode = minari.MinariDataset(tmp_path / "rich" / "data")[2]
    np.testing.assert_equal(episode.observations, data[2]["observations"])
    np.testing.assert_equal(episode.infos["costs"][1:], data[2]["costs"])
    with rs.create(None) as writer:
        writer.add_episode(observations={"0": [1, 2], "1": [True, False]}, actions=[0.5])
        done = rs.export(writer.dataset(), tmp_path / "pair", format="minari")
    episode = minari.MinariDataset(tmp_path / "pair" / "data")[0]
    assert ([part.tolist() for part in episode.observations], episode.rewards.tolist()) == ([[1, 2], [1, 0]], [0])
    assert "so they are 0" in done.changed[0]


def test_minari_gets_no_made_up_transition(tmp_path, convert):
    data = rich(last=[False] * 3)
    done = rs.export(data, tmp_path / "rich", format="minari")
    terminated, truncated = minari.MinariDataset(tmp_path / "rich" / "data")
    np.testing.assert_equal(truncated.observations, data[2]["observations"])
    assert (len(terminated.actions), len(truncated.actions), done.episodes, done.steps) == (3, 3, 2, 6)
    assert "(2 steps)" in done.left_out[0]
    np.testing.assert_equal(convert(tmp_path / "rich")[0], data[0])


def test_some_episodes_without_their_last_observation(tmp_path, convert):
    data = rich(last=[False, True, True], pictures=False)
    assert "next_observations" in " ".join(rs.export(data, tmp_path / "a.npz").left_out)
    assert "next_observations/grid" not in np.load(tmp_path / "a.npz")
    rs.export(data, tmp_path / "a.csv")
    with pytest.warns(UserWarning, match="'values' beside a last observation"):
        back = convert(tmp_path / "a.csv")
    assert (column(back, "observations/grid"), ends(back)) == (column(data, "observations/grid"), ends(data))
    assert "'values' beside a last observation" in said(back, "left_out")


def test_tables_as_pandas_reads_them(tmp_path):
    data = rich()
    assert "'observations/camera'" in rs.export(data, tmp_path / "a.csv").left_out[0]
    rs.export(data, tmp_path / "a.parquet")
    text, typed = pd.read_csv(tmp_path / "a.csv"), pd.read_parquet(tmp_path / "a.parquet")
    assert text["observations/joints[knee]"][3] == pytest.approx(typed["observations/joints"][3][1])
    for frame in (text, typed):
        assert frame["t"].tolist() == [0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 4]
        assert frame["actions"].isna().tolist() == [0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 1]
        assert json.loads(frame["metadata"][4]) == data[1]["metadata"]


@pytest.mark.parametrize("text", ["=1+1", "@SUM(A1)", "-2+3", "+x", "'=1"])
def test_text_stays_text_in_a_spreadsheet(tmp_path, convert, text):
    with rs.create(None) as writer:
        writer.add_episode(observations=[-1, -2], actions=[-3], split=text, **{text: [4]})
        rs.export(data := writer.dataset(), tmp_path / "a.csv")
    with (tmp_path / "a.csv").open() as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert {cell for cell in cells if cell.startswith(tuple("=+-@"))} == {"-1", "-2", "-3"}
    assert convert(tmp_path / "a.csv").fingerprint == data.fingerprint


def test_selections_and_pieces(tmp_path, convert):
    late = rich(pictures=False)[2:].partition({"early": 0.5, "late": 0.5}, along="time")["late"]
    rs.export(late, tmp_path / "a.parquet")
    np.testing.assert_equal(list(convert(tmp_path / "a.parquet")), list(late))


def test_refusals_leave_nothing(tmp_path):
    with rs.create(None) as writer:
        writer.add_episodes([{"observations": [0, 1], "terminals": [0], "..": {"x": [1]}}])
        data = writer.dataset()
    for dataset, name, format, match in [
        (data, "a", "minari", "needs actions"),
        (data, "a.npz", None, r"cannot have a field named '\.\./x'"),
        (data, "a.zarr", None, "does not tell a format"),
        (data, "a", "rlds", "format must be one of"),
        (data[:0], "a.npz", None, "no episodes"),
    ]:
        with pytest.raises(rs.ReplayStoreError, match=match):
            rs.export(dataset, tmp_path / name, format=format)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(FileExistsError):
        rs.export(data, tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["a.hdf5", "a.npz"])
@pytest.mark.parametrize("field", ["dones", "Done", "is_terminal", "is_first", "episode_terminals", "traj_id"])
def test_a_field_named_like_a_flag_does_not_cut_episodes(tmp_path, convert, name, field):
    with rs.create(None) as writer:
        episode = {"observations": np.arange(5.0), "actions": [1] * 4, field: [0, 0, 1, 1]}
        writer.add_episodes(episode | {"terminated": terminated} for terminated in (True, False))
        done = rs.export(writer.dataset(), tmp_path / name)
    assert f"Moved {field!r} to 'infos'" in done.changed[0]
    back = convert(tmp_path / name)
    assert back.lengths.tolist() == [4, 4]
    assert back.table()["terminated"].tolist() == [True, False]
    assert back[1]["infos"][field].tolist() == [0, 0, 1, 1]
