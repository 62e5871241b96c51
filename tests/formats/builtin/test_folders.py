"""Folders of .npy files, and a subfolder for each episode."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from tests.formats import makers
from tests.formats.makers import column

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6.0)


def save(folder, **arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for key, array in arrays.items():
        np.save(folder / key, array)


WRITERS = {
    "npz": lambda folder, arrays: makers.npz(folder / "trajectory.npz", **arrays),
    "hdf5": lambda folder, arrays: makers.hdf5(folder / "data.h5", arrays),
    "npy": lambda folder, arrays: save(folder, **arrays),
    "json": lambda folder, arrays: (folder / "steps.json").write_text(
        json.dumps({key: array.tolist() for key, array in arrays.items()})
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_folders_named_as_splits(tmp_path, convert, kind):
    for number, name in enumerate(["train/ep0", "train/ep1", "Validation/ep0", "test/ep0", "test/ep1"]):
        (tmp_path / "logs" / name).mkdir(parents=True)
        WRITERS[kind](tmp_path / "logs" / name, {"obs": N + number, "action": N})
    data = convert(tmp_path / "logs")
    assert data.table()["split"].tolist() == ["train", "train", "val", "test", "test"]
    assert [episode["observations"][0] for episode in data] == [0, 1, 2, 3, 4]


def test_files_whose_columns_are_in_another_order(tmp_path, convert):
    (tmp_path / "logs").mkdir()
    np.savez(tmp_path / "logs/0.npz", x_a=N, x_b=-N, action=N)
    np.savez(tmp_path / "logs/1.npz", x_b=-N, x_a=N, action=N)
    with pytest.warns(UserWarning, match="'x_a', 'x_b' in some files, but of 'x_b', 'x_a' in others"):
        convert(tmp_path / "logs", columns={"observations": "x_*"})
    first, second = column(convert(tmp_path / "logs", columns={"observations": "x_a,x_b"}), "observations")
    assert first == second


@pytest.mark.parametrize(("kind", "key"), [("npz", "file"), ("npy", "episode")])
def test_an_entry_of_a_description_is_not_replaced(tmp_path, convert, kind, key):
    for number in range(2):
        (folder := tmp_path / f"logs/ep{number}").mkdir(parents=True)
        WRITERS[kind](folder, {"obs": N, "action": N})
        (folder / "meta.json").write_text(json.dumps({key: "theirs"}))
    assert convert(tmp_path / "logs")[0]["metadata"][f"source_{key}"] == "theirs"


def test_splits_whose_columns_differ(tmp_path, convert):
    for split, key in (("train", "x_b"), ("val", "x_c")):
        (tmp_path / "logs" / split).mkdir(parents=True)
        pd.DataFrame({"x_a": N, key: N, "action": N}).to_csv(tmp_path / "logs" / split / "log.csv", index=False)
    with pytest.warns(UserWarning, match="'x_b' in some files, but of 'x_a', 'x_c' in others"):
        convert(tmp_path / "logs", columns={"observations": "x_*"})


def test_other_datasets_side_by_side_get_a_command_each(tmp_path, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["my robot", "train"]):
        save(tmp_path / "logs" / name / "ep0", obs=N + number, action=N)
    commands = [shlex.split(line) for line in str(refused(tmp_path / "logs", "several datasets")).splitlines()[1:]]
    assert [CliRunner().invoke(main, command[1:]).exit_code for command in commands] == [0, 0]
    assert [rs.open(command[-1])[0]["observations"][0] for command in commands] == [0, 1]


@pytest.mark.parametrize("kind", WRITERS)
def test_an_episode_in_each_subfolder(tmp_path, convert, kind):
    for number, steps in ((10, 3), (2, 5)):
        (folder := tmp_path / "logs" / f"episode_{number}").mkdir(parents=True)
        WRITERS[kind](folder, {"obs": N[: steps + 1], "actions": N[:steps] + number, "success": np.array([steps > 4])})
        (folder / "meta.json").write_text(json.dumps({"seed": number, "instruction": "lift", "fps": 20}))
    data = convert(tmp_path / "logs")
    assert column(data, "observations") == [N.tolist(), N[:4].tolist()]
    assert (column(data, "actions")[1], data.attrs["fps"]) == ([10, 11, 12], 20)
    metadata = data[1]["metadata"]
    assert (metadata["seed"], metadata["task"], metadata["success"] in (False, [False])) == (10, "lift", True)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_tables_in_subfolders_and_what_else_is_there(tmp_path, convert, suffix):
    for number in range(3):
        (folder := tmp_path / "logs" / f"run{number}").mkdir(parents=True)
        (folder / "info.json").write_text(json.dumps({"seed": number}))
        (folder / "camera.mp4").touch()
        if number != 1:
            getattr(pd.DataFrame({"obs": N, "act": N}), f"to_{suffix}")(folder / f"log.{suffix}", index=False)
    with pytest.warns(UserWarning, match="'run1', which lack|'camera.mp4'") as caught:
        data = convert(tmp_path / "logs")
    assert len(caught) == 2
    assert list(data.table()["metadata"]) == [{"file": f"run{n}/log.{suffix}", "seed": n} for n in (0, 2)]


def test_a_folder_of_flat_arrays(tmp_path, convert, refused):
    save(folder := tmp_path / "download" / "arrays", actions=N.astype(">f4"), timeouts=N % 3 == 2, infos=[{}] * 6)
    save(folder / "obs", arm=N, hand=-N)
    (folder / "config.json").write_text('{"fps": 5}')
    with pytest.warns(UserWarning, match="'infos', which is a pickle"):
        data = convert(folder.parent)
    assert (data[1]["observations"]["hand"].tolist(), column(data, "actions")[1]) == ([-3, -4, -5], [3, 4, 5])
    assert data.attrs["fps"] == 5
    (folder / "actions.npy").write_bytes((folder / "actions.npy").read_bytes()[:-4])
    refused(folder, "actions.npy is cut short")
    save(folder, actions=[{}] * 6)
    refused(folder, "'actions' is a pickle")


def test_nothing_outside_the_folder_is_read(tmp_path, refused):
    for number in range(2):
        save(tmp_path / "logs" / f"ep{number}", obs=N, act=N)
    (tmp_path / "private.json").write_text("{}")
    (tmp_path / "logs/ep1/meta.json").symlink_to(tmp_path / "private.json")
    refused(tmp_path / "logs", "leads out of")


def test_files_that_accompany_a_dataset_are_not_taken_for_it(tmp_path, convert):
    (tmp_path / "download").mkdir()
    makers.npz(tmp_path / "download" / "data" / "a.npz", obs=N, act=N)
    (tmp_path / "download" / "results.json").write_text('{"obs": [1], "act": [2]}')
    assert convert(tmp_path / "download").attrs["source"]["format"] == "npz"


@pytest.mark.parametrize(("header", "format"), [("obs_0,obs_1,act", "csv"), ("run,steps,score", "npz")])
def test_a_table_beside_subfolders_is_the_dataset_unless_it_only_sums_them_up(tmp_path, convert, header, format):
    (tmp_path / "logs").mkdir()
    for number in range(2):
        makers.npz(tmp_path / "logs" / f"run{number}" / "arrays.npz", obs=N, act=N)
    (tmp_path / "logs" / "table.csv").write_text(f"{header}\n0,6,1\n1,6,2\n")
    with pytest.warns(UserWarning, match="other data files"):
        assert convert(tmp_path / "logs").attrs["source"]["format"] == format
