"""LeRobot loads our exports, and gives what `Steps` gives. `make test-lerobot` builds its environments."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import replaystore as rs
from replaystore._nesting import flatten
from tests.lerobot import stores
from tests.storage.media.videos import FOREIGN

ENVIRONMENTS = {"lerobot": "LEROBOT", "lerobot-v2.1": "LEROBOT21"}
READERS = [(format, backend) for format in ENVIRONMENTS for backend in ("torchcodec", "pyav")]
# What a backend gets wrong in the original video too: a frame near the end, and the colours (with PyAV 15).
MISREAD = {"torchcodec": "hevc", "pyav": "h264 in BT.709"}


def loaded(data, folder, format, backend):
    rs.export(data, folder / "export", format=format)
    return run_in_lerobot(folder, format, "load.py", folder / "export", backend)


def run_in_lerobot(folder, format, script, *arguments):
    python = Path(os.environ[ENVIRONMENTS[format]], "bin/python")
    command = [python, "-I", Path(__file__).with_name(script), *arguments, folder / "items.npz"]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache")})
    with np.load(folder / "items.npz") as items:
        return dict(items)


def steps_of(data, path):
    return np.concatenate([flatten(episode)[path][: len(episode["actions"])] for episode in data])


def assert_same_frames(found, expected):
    """Builds of FFmpeg round colours differently. The next frame differs by far more."""
    assert found.shape == expected.shape
    assert max(np.abs(a.astype(np.int16) - b).max() for a, b in zip(found, expected, strict=True)) <= 3


@pytest.mark.parametrize("format", ENVIRONMENTS)
def test_every_kind_of_field(tmp_path, format):
    data = stores.robot()
    items = loaded(data, tmp_path, format, "torchcodec")
    items["observation.depth.top"] = items["observation.depth.top"].squeeze()  # as a camera, it has a channel
    for name in ("state", "grid", "sign", "images/wrist", "images/side", "depth/top"):
        key = "observation." + name.replace("/", ".")
        assert items[key].tolist() == steps_of(data, f"observations/{name}").tolist(), key
    for key, path in {"action": "actions", "next.reward": "rewards", "task": "task"}.items():
        assert items[key].tolist() == steps_of(data, path).tolist(), key
    assert_same_frames(items["observation.images.top"], steps_of(data, "observations/images/top"))
    assert items["first action window"].tolist() == data[0]["actions"][[[0, 0], [0, 1]]].tolist()
    assert items["action_mean"] == pytest.approx(steps_of(data, "actions").mean(axis=0, dtype=float))
    assert (items["fps"], np.flatnonzero(items["next.done"]).tolist()) == (20, [4, 7, 11])


@pytest.mark.parametrize(("format", "backend"), READERS)
def test_episodes_cut_from_foreign_videos(tmp_path, format, backend):
    data = stores.foreign([kind for kind in FOREIGN if kind != MISREAD[backend]], fps=29.97)
    items = loaded(data, tmp_path, format, backend)
    assert_same_frames(items["observation.images.top"], steps_of(data, "observations/images/top"))


@pytest.mark.parametrize("format", ENVIRONMENTS)
def test_a_dataset_that_lerobot_wrote(tmp_path, sample_files, format):
    data = rs.convert(sample_files / "lerobot/made-here-v3", tmp_path / "store.zarr")[1:]
    items = loaded(data, tmp_path, format, "torchcodec")
    assert_same_frames(items["observation.images.top"], steps_of(data, "observations/images/top"))
    assert items["task"].tolist() == [e["metadata"]["task"] for e in data for _ in e["actions"]]


def assert_steps_are_lerobots_items(source, folder, format, offsets):
    keys = {path: path.replace("/", ".").replace("observations", "observation").removesuffix("s") for path in offsets}
    given = json.dumps({keys[path]: list(steps) for path, steps in offsets.items()})
    items = run_in_lerobot(folder, format, "load_offsets.py", source, given)
    sampler = rs.Steps(rs.convert(source, folder / "store.zarr"), offsets=offsets, fields=list(offsets))
    assert len(sampler) == len(items["index"])
    for batch in map(flatten, sampler.epoch(8, shuffle=False)):
        theirs = {key: values[batch["index"]] for key, values in items.items()}
        assert batch["t"].tolist() == theirs["frame_index"].tolist()
        for path, key in keys.items():
            assert (~batch[f"valid/{path}"]).tolist() == theirs[f"{key}_is_pad"].tolist(), key
            if "images" in path:
                assert_same_frames(batch[path][:, :, ::8, ::8], theirs[key])
            else:
                assert batch[path].tolist() == theirs[key].tolist(), key


OFFSETS = {"observations/images/top": [-1, 1], "observations/state": [-4, 0, 1, 3], "actions": range(-1, 16)}


@pytest.mark.parametrize("format", ENVIRONMENTS)
def test_steps_of_short_episodes_are_delta_timestamps(tmp_path, format):
    rs.export(stores.robot(), tmp_path / "export", format=format)
    assert_steps_are_lerobots_items(tmp_path / "export", tmp_path, format, OFFSETS)


def test_steps_of_a_dataset_that_lerobot_wrote_are_delta_timestamps(tmp_path, sample_files):
    assert_steps_are_lerobots_items(sample_files / "lerobot/made-here-v3", tmp_path, "lerobot", OFFSETS)
