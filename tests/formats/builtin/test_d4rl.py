"""Reading flat HDF5 files."""

import numpy as np
import pytest

from tests.formats import makers
from tests.formats.makers import column, ends

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6)


def test_dsrl(tmp_path, convert):
    arrays = {"observations": N[:, None] * 1.0, "next_observations": N[:, None] + 1.0, "actions": N[:, None]}
    arrays |= {"rewards": N[:, None], "costs": N[:, None] * 2, "terminals": N[:, None] == 1, "timeouts": N == 5}
    data = convert(makers.hdf5(tmp_path / "safe.hdf5", arrays | {"metadata/policy/weight": np.ones((6, 2))}))
    assert set(data.fields) == {"observations", "actions", "rewards", "costs"}
    assert (column(data, "costs"), ends(data)) == ([[0, 2], [4, 6, 8, 10]], [True, False])
    assert column(data, "observations")[1] == [[2], [3], [4], [5], [6]]


def test_a_folder_with_a_file_for_each_episode(tmp_path, convert, refused):
    (folder := tmp_path / "aloha").mkdir()
    for k in (10, 2):
        makers.hdf5(folder / f"episode_{k}.hdf5", {"observations/qpos": N + k, "action": N})
    data = convert(folder)
    assert [episode["metadata"]["file"] for episode in data] == ["episode_2.hdf5", "episode_10.hdf5"]
    makers.hdf5(folder / "episode_11.hdf5", {"observations/qpos": N, "action": N, "effort": N})
    refused(folder, "episode_11.hdf5.*differs.*'effort'")
