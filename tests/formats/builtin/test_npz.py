"""Reading the formats that are stored as npz."""

import numpy as np
import pytest

from replaystore.formats.containers import lazy
from replaystore.formats.containers import npz as npz_container
from tests.formats import makers
from tests.formats.makers import column, ends, said

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6)


def test_ogbench(tmp_path, convert):
    arrays = {"observations": N * 1.0, "actions": N + 10, "terminals": N % 3 == 2, "qpos": -N}
    path = makers.npz(tmp_path / "og" / "maze-v0.npz", **arrays)
    makers.npz(tmp_path / "og" / "maze-v0-val.npz", **{key: value[:3] for key, value in arrays.items()})
    data = convert(path)
    assert column(data, "observations") == [[0, 1, 2], [3, 4, 5], [0, 1, 2]]
    assert (column(data, "actions")[1], column(data, "qpos")[1], ends(data)) == ([13, 14], [-3, -4, -5], [False] * 3)
    assert data.table()["split"].tolist() == ["train", "train", "val"]
    assert convert(path.parent).fingerprint == data.fingerprint
    compact = makers.npz(tmp_path / "compact.npz", **arrays | {"terminals": N % 3 > 0, "valids": N % 3 < 2})
    assert convert(compact).fingerprint == data[:2].fingerprint


def test_exorl(tmp_path, convert):
    for k, last in ((0, 1), (1, 0)):
        arrays = {"observation": N[:3, None], "action": N[:3, None], "reward": N[:3, None] * 1.0, "physics": N[:3]}
        makers.npz(tmp_path / "buffer" / f"episode_{k:06}_2.npz", **arrays, discount=[[1], [1], [last]])
    data = convert(tmp_path / "buffer")
    assert (column(data, "actions")[0], column(data, "rewards")[0], ends(data)) == ([[1], [2]], [1, 2], [False, True])
    assert column(data, "infos/physics")[0] == [0, 1, 2]


def test_dreamer(tmp_path, convert, refused):
    arrays = {"image": N, "velocity": N, "log_x": N, "action": N, "reward": N, "is_last": N == 5, "is_terminal": N == 5}
    data = convert(makers.npz(tmp_path / "episode.npz", **arrays, is_first=N == 0))
    assert set(data.fields) == {"observations/image", "observations/velocity", "infos/log_x", "actions", "rewards"}
    assert (column(data, "actions"), ends(data)) == ([[1, 2, 3, 4, 5]], [True])
    refused(makers.npz(tmp_path / "chunk.npz", **arrays, is_first=N % 3 == 0), "DreamerV3")


@pytest.mark.filterwarnings("ignore:.*shorter than the longest")
def test_stable_baselines(tmp_path, convert, refused):
    arrays = {"actions": N[:, None], "rewards": N, "episode_starts": N % 4 == 0, "episode_returns": [6, 9]}
    assert column(convert(makers.npz(tmp_path / "a.npz", obs=N, **arrays)), "actions") == [[0, 1, 2, 3], [4, 5]]
    refused(makers.npz(tmp_path / "b.npz", obs=["a.jpg"] * 6, **arrays), "names of image files")


@pytest.mark.filterwarnings("ignore:.*is a pickle", "ignore:.*shorter than the longest")
def test_imitation(tmp_path, convert, refused):
    arrays = {"obs": np.arange(9), "acts": N, "rews": N, "terminal": [True, False, True], "infos": [{}] * 6}
    data = convert(path := makers.npz(tmp_path / "a.npz", **arrays, indices=[1, 4]))
    assert column(data, "observations") == [[0, 1], [2, 3, 4, 5], [6, 7, 8]]
    assert (column(data, "actions"), ends(data)) == ([[0], [1, 2, 3], [4, 5]], [False] * 3)
    assert "'infos', which is a pickle" in said(data, "left_out")
    assert ends(convert(path, terminals="terminated")) == [True, False, True]
    refused(makers.npz(tmp_path / "b.npz", **arrays, indices=[1]), "'indices' do not fit")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_members_are_streamed_right(tmp_path, convert, monkeypatch, save):
    seen = np.random.default_rng(0).normal(size=(51, 3))
    arrays = {"obs": seen[:-1].astype(">f8"), "next_obs": seen[1:], "timeouts": np.arange(50) % 7 == 6}
    save(tmp_path / "a.npz", **arrays, actions=np.asfortranarray(seen[1:]))
    expected = convert(arrays | {"actions": seen[1:]}).fingerprint
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 100)
    monkeypatch.setattr(npz_container, "BLOCK_BYTES", 100)
    assert convert(tmp_path / "a.npz").fingerprint == expected
