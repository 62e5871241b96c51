"""Reading robomimic and Isaac Lab files."""

import json

import numpy as np
import pytest

from tests.formats import makers
from tests.formats.makers import column, ends, said

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6)


def robomimic(path, **more):
    arrays, attrs = {}, {"data": {"env_args": json.dumps({"env_name": "Lift"}), "total": 18}}
    for k, steps in ((0, 3), (2, 4), (10, 2)):
        n = np.arange(steps) + 10.0 * k
        demo = {"actions": n[:, None], "rewards": n, "dones": (np.arange(steps) >= 1) * (k == 0), "states": np.empty(0)}
        demo |= {"obs/pos": n[:, None], "next_obs/pos": n[:, None] + 1, "obs/grip": -n, "next_obs/grip": -n - 1}
        arrays |= {f"data/demo_{k}/{key}": value for key, value in demo.items()}
        attrs[f"data/demo_{k}"] = {"num_samples": steps, "model_file": "<mujoco/>"}
    return makers.hdf5(path, arrays | more, attrs)


def test_robomimic(tmp_path, convert):
    masks = {"mask/train": [b"demo_0"], "mask/valid": [b"demo_10"], "mask/better": [b"demo_0", b"demo_2"]}
    data = convert(robomimic(tmp_path / "lift.hdf5", **masks))
    assert column(data, "observations/grip") == [[0, -1, -2, -3], [-20, -21, -22, -23, -24], [-100, -101, -102]]
    assert (column(data, "dones")[0], ends(data)) == ([0, 1, 1], [True, False, False])
    assert data.table()["split"].tolist() == ["train", "unused", "val"]
    assert data[0]["metadata"] == {"demo": "demo_0", "model_file": "<mujoco/>", "masks": ["better", "train"]}
    assert data.attrs["source"]["details"]["env_args"] == {"env_name": "Lift"}


def test_chosen_observations_keep_their_last(tmp_path, convert):
    data = convert(robomimic(tmp_path / "lift.hdf5"), columns={"observations": ["obs/pos", "obs/grip"]})
    assert column(data, "observations")[2] == [[100, -100], [101, -101], [102, -102]]
    assert set(data.fields) == {"observations", "actions", "rewards", "dones"}


def test_robomimic_splits_that_overlap(tmp_path, convert):
    with pytest.warns(UserWarning, match="both train and val"):
        convert(robomimic(tmp_path / "lift.hdf5", **{"mask/train": [b"demo_0"], "mask/valid": [b"demo_0"]}))


def test_raw_robomimic_has_only_states(tmp_path, convert):
    data = convert(makers.hdf5(tmp_path / "demo.hdf5", {"data/demo_1/actions": N, "data/demo_1/states": N + 1}))
    assert column(data, "observations") == [(N + 1).tolist()]
    assert "'states' are the observations" in said(data, "assumed")


@pytest.mark.filterwarnings("ignore:.*after an episode's last action")
def test_isaac_lab_states_are_moved_in_line_with_observations(tmp_path, convert):
    demo = {"actions": N[:3], "obs/joint": N[:3], "states/robot/joint": N[1:4], "initial_state/robot/joint": N[:1]}
    arrays = {f"data/demo_0/{key}": value for key, value in demo.items()}
    data = convert(makers.hdf5(tmp_path / "lab.hdf5", arrays, {"data/demo_0": {"success": True, "seed": 4}}))
    assert column(data, "observations/joint") == column(data, "states/robot/joint") == [[0, 1, 2]]
    assert data[0]["metadata"] == {"demo": "demo_0", "seed": 4, "success": True}
