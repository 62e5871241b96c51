"""ManiSkill's trajectories, tianshou's buffers and DreamerV3's chunks."""

import json

import numpy as np
import pytest

from tests.formats import makers
from tests.formats.makers import column, ends

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(12)


@pytest.mark.parametrize("observed", ["obs", "env_states"])
def test_maniskill(tmp_path, convert, observed):
    arrays = {}
    for n, steps in ((2, 4), (10, 3)):
        episode = {f"{key}/cube": N[: steps + 1] + n for key in {observed, "env_states"}}
        episode |= {"actions": N[:steps], "terminated": N[:steps] > 1 + n // 10, "truncated": N[:steps] < 0}
        arrays |= {f"traj_{n}/{key}": array for key, array in episode.items()}
    path = makers.hdf5(tmp_path / "trajectory.h5", arrays)
    episodes = [{"episode_id": n, "episode_seed": -n} for n in (2, 10)]
    path.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": "PickCube-v1"}, "episodes": episodes}))
    data = convert(path)
    assert column(data, "observations/cube") == [[2, 3, 4, 5, 6], [10, 11, 12, 13]]
    assert (ends(data), data[1]["metadata"]["episode_seed"]) == ([True, False], -10)
    assert data.attrs["source"]["details"] == {"env_info": {"env_id": "PickCube-v1"}}


def buffer(path, steps, attributes, **arrays):
    """Episodes terminate with the steps 2, 5, 8 and so on. Step 0 is a row that is not filled."""
    steps = np.array(steps)
    done = steps % 3 == 2
    meta = {"obs": steps, "obs_next": steps + 1, "act": -steps, "rew": steps, "done": done, "terminated": done}
    meta |= {"truncated": steps < 0, "info/note": np.zeros(5, np.int8)}
    arrays |= {f"_meta/{key}": array for key, array in meta.items()}
    return makers.hdf5(path, arrays, {"/": attributes, "_meta/info/note": {"__data_type__": "pickled_ndarray"}})


@pytest.mark.filterwarnings("ignore:.*'info/note', which is a pickle")
def test_tianshou(tmp_path, convert, refused):
    data = convert(buffer(tmp_path / "a.h5", [1, 2, 3, 0, 0], {"_size": 3, "_index": 3}))
    assert (column(data, "observations"), ends(data)) == ([[1, 2, 3], [3, 4]], [True, False])
    assert data.attrs["source"]["rows"] == {"read": 5, "stored": 3, "left_out": 2}
    data = convert(buffer(tmp_path / "b.h5", [6, 7, 3, 4, 5], {"_size": 5, "_insertion_idx": 2}))
    assert column(data, "actions") == [[-3, -4, -5], [-6, -7]]
    rings = {"_offset": [0, 3, 6], "_lengths": [1, 3, 0], "last_index": [0, 3, 6]}
    data = convert(buffer(tmp_path / "c.h5", [1, 0, 0, 8, 6, 7, 0, 0, 0], {"_size": 0}, **rings))
    assert column(data, "observations") == [[1, 2], [6, 7, 8, 9]]
    refused(buffer(tmp_path / "d.h5", [1, 2], {"_size": 3, "_index": 0}), "do not fit a buffer of 2 rows")


def chunk(steps):
    """Episodes take the rows 0 to 4, 5 to 9 and so on, and the first terminates."""
    flags = {"is_first": steps % 5 == 0, "is_last": steps % 5 == 4, "is_terminal": steps == 4}
    return {"vector": steps, "action": -steps, "reward": steps * 1.0, "dyn/deter": steps, **flags}


def test_dreamer_chunks(tmp_path, convert):
    def save(time, name, successor, steps, filled):
        path = tmp_path / "replay" / f"20240101T00000{time}F000-{name}-{successor}-{filled}.npz"
        return makers.npz(path, **chunk(steps), stepid=np.zeros((len(steps), 20), np.uint8))

    first = save(0, "z", "y", N[:3], 3)
    save(1, "other", "0", N[:4] + 100, 2)
    save(2, "y", "0", N[3:7], 1)
    save(2, "y", "x", N[3:7], 4)
    save(3, "x", "w", N[7:], 5)
    data = convert(tmp_path / "replay")
    assert column(data, "observations/vector") == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10, 11], [100, 101]]
    assert (column(data, "actions")[1], column(data, "rewards")[1]) == ([-5, -6, -7, -8], [6, 7, 8, 9])
    assert set(data.fields) == {"observations/vector", "actions", "rewards", "infos/dyn/deter"}
    assert ends(data) == [True, False, False, False]
    first.unlink()
    with pytest.warns(UserWarning, match="start is in a chunk that is not there"):
        assert convert(tmp_path / "replay").lengths.tolist() == [1, 1, 4, 1]


def test_a_dreamer_chunk_under_another_name(tmp_path):
    stores = makers.suggested(makers.npz(tmp_path / "a.npz", **chunk(N)), tmp_path / "s.zarr")
    assert [column(data, "actions")[1] for data in stores] == [[-5, -6, -7, -8], [-6, -7, -8, -9]]
