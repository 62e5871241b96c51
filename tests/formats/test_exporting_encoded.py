"""Video, picture and text fields in the exports other than LeRobot's, as other libraries read them."""

import csv

import h5py
import minari
import numpy as np
import pandas as pd
import pytest
import zarr

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.formats.containers import lazy
from replaystore.storage.media.rows import EncodedRows
from tests.lerobot import stores
from tests.lerobot.check import steps_of
from tests.storage.media.videos import frames

CAMERAS = ["observations/images/top", "observations/images/wrist"]


@pytest.fixture(scope="module")
def robot():
    return stores.robot()


@pytest.fixture(params=[100, lazy.BLOCK_BYTES], ids=["row by row", "whole"], autouse=True)
def block_bytes(request, monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_BYTES", request.param)


def test_formats_of_arrays(tmp_path, robot):
    for name, format in [("a.hdf5", None), ("a.npz", None), ("a.zarr", "diffusion_policy")]:
        assert "are decoded" in " ".join(rs.export(robot, tmp_path / name, format=format).changed)
    buffer = zarr.open_group(tmp_path / "a.zarr/data", mode="r")
    with h5py.File(tmp_path / "a.hdf5") as file, np.load(tmp_path / "a.npz") as archive:
        for path in CAMERAS:
            for found in (file[path], archive[path], buffer[f"images_{path.rpartition('/')[2]}"]):
                np.testing.assert_array_equal(found[:], steps_of(robot, path))
        np.testing.assert_array_equal(file[f"next_{CAMERAS[0]}"][:5], robot[0]["observations"]["images"]["top"][1:])
        for found in (file["task"].asstr(), archive["task"], buffer["task"]):
            assert found[:].tolist() == steps_of(robot, "task").tolist()


def test_tables(tmp_path, robot):
    rs.export(robot, tmp_path / "a.parquet")
    assert "'observations/images/top'" in rs.export(robot, tmp_path / "a.csv").left_out[0]
    table = pd.read_parquet(tmp_path / "a.parquet")
    assert table["task"].dropna().tolist() == steps_of(robot, "task").tolist()
    assert table["observations/sign"][5] == "exit 5"
    assert [np.stack(row).tolist() for row in table[CAMERAS[0]][6]] == steps_of(robot, CAMERAS[0])[5].tolist()
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as file:
        assert [row["task"] for row in csv.DictReader(file)][5:10] == ["", "'=open", "'=open", 'café,\n"hot"', ""]


@pytest.mark.parametrize("name", ["a.hdf5", "a.npz", "a.parquet", "a.csv", "minari-v0"])
def test_text_comes_back(tmp_path, convert, robot, name):
    rs.export(robot, tmp_path / name, format=None if "." in name else "minari")
    back = convert(tmp_path / name)
    assert steps_of(back, "task").tolist() == steps_of(robot, "task").tolist()
    assert back[0]["observations"]["sign"].tolist() == robot[0]["observations"]["sign"].tolist()


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_text_of_steps_and_of_states_stays_so_in_a_table(tmp_path, convert, name):
    with rs.create(None, state_fields=["seen"]) as writer:
        for last in "", "z":
            writer.add_episode(observations=[0, 1, 2], actions=[0, 1], hint=["a", last], seen=["b", "c", last])
        rs.export(writer.dataset(), tmp_path / name)
    back = convert(tmp_path / name)
    assert [episode["hint"].tolist() for episode in back] == [["a", ""], ["a", "z"]]
    assert [episode["seen"].tolist() for episode in back] == [["b", "c", ""], ["b", "c", "z"]]


@pytest.mark.parametrize("last", ["", "z"])
def test_csv_says_when_the_text_of_states_will_read_back_as_that_of_steps(tmp_path, convert, last):
    with rs.create(None, state_fields=["seen"]) as writer:
        writer.add_episode(observations={"x": [0, 1], "sign": ["a", ""]}, actions=[0], seen=["b", last])
        done = rs.export(writer.dataset(), tmp_path / "a.csv")
    fields = convert(tmp_path / "a.csv").fields
    assert (fields["observations/sign"].kind, fields["seen"].kind) == ("state", "state" if last else "step")
    assert ("'seen' has no text in any last state" in " ".join(done.changed)) == (not last)


def test_minari_keeps_jpeg_files(tmp_path, robot):
    rs.export(robot, tmp_path / "a-v0", format="minari")
    dataset = minari.MinariDataset(tmp_path / "a-v0/data")
    np.testing.assert_equal(dataset[1].observations["images"], robot[1]["observations"]["images"])
    assert dataset[1].observations["sign"] == ["exit 0", "exit 1", "exit 2", "exit 3"]
    assert "exit 5" in dataset.observation_space["sign"]
    assert dataset[0].infos["task"].tolist() == [b"", *[b"lift"] * 5]
    with h5py.File(tmp_path / "a-v0/data/main_data.hdf5") as file:
        stored = view_of(robot).column(CAMERAS[1]).read_encoded(0, 1).file(0)
        assert file[f"episode_0/{CAMERAS[1]}"][0].tobytes() == stored


@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_minari_decodes_pictures_of_any_channels(tmp_path, channels):
    pictures = np.random.default_rng(0).integers(256, size=(3, 32, 32, *channels), dtype=np.uint8)
    with rs.create(None, compression={"observations": "png"}) as writer:
        writer.add_episode(observations=pictures, actions=[1, 2])
        rs.export(writer.dataset(), tmp_path / "a-v0", format="minari")
    np.testing.assert_array_equal(minari.MinariDataset(tmp_path / "a-v0/data")[0].observations, pictures, strict=True)


@pytest.mark.parametrize("compression", ["jpeg", "video"])
def test_minari_without_last_observations(tmp_path, compression):
    with rs.create(None, compression={"observations": compression}) as writer:
        for terminated in (True, False):
            writer.add_episode(observations=frames(3, 32, 32), actions=[1, 2, 3], terminated=terminated)
        rs.export(data := writer.dataset(), tmp_path / "a-v0", format="minari")
    terminated, truncated = minari.MinariDataset(tmp_path / "a-v0/data")
    np.testing.assert_array_equal(terminated.observations, data[0]["observations"][[0, 1, 2, 2]])
    np.testing.assert_array_equal(truncated.observations, data[1]["observations"])


@pytest.mark.parametrize("format", ["d4rl", "npz", "diffusion_policy", "minari"])
def test_text_is_never_cut_short(tmp_path, format):
    with rs.create(None) as writer:
        writer.add_episode(observations=[0, 1], actions=[0], note=["a\0b"])
        with pytest.raises(rs.ReplayStoreError, match="NUL, which 'note' has in episode 0"):
            rs.export(writer.dataset(), tmp_path / "a", format=format)


@pytest.mark.parametrize("format", ["d4rl", "diffusion_policy", "minari"])
def test_a_long_video_is_decoded_once_and_in_blocks(tmp_path, monkeypatch, format):
    with rs.create(None, compression={"observations": "video"}) as writer:
        writer.add_episode(observations=frames(41, 32, 32), actions=np.zeros(40))
        data = writer.dataset()
    sizes = []
    decode = EncodedRows.decode_into
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 4 * 32 * 32 * 3)
    monkeypatch.setattr(EncodedRows, "decode_into", lambda rows, *args: (sizes.append(len(rows)), decode(rows, *args)))
    rs.export(data, tmp_path / "a", format=format)
    assert max(sizes) <= 4
    assert 40 <= sum(sizes) <= 41
