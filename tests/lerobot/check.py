"""LeRobot itself loads our exports. `make test-lerobot` runs this file, since it needs LeRobot's environments."""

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
    python = Path(os.environ[ENVIRONMENTS[format]], "bin/python")
    command = [python, "-I", Path(__file__).with_name("load.py"), folder / "export", backend, folder / "items.npz"]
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
