from collections import deque

import numpy as np
import pytest

import replaystore as rs
from tests.jobs.episodes import store

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
POSE = ["x", "y", "z"]
JOINTS = ["hip", "knee", "grip"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng = np.random.default_rng(0)
    episodes = [{"observations": rng.normal(size=(6, 3)), "actions": rng.normal(size=(6, 3))} for _ in range(3)]
    episodes[0]["actions"][:] = 0  # where all columns look alike
    episodes[1]["actions"][2, 1] = np.nan
    attrs = {"column_names": {"observations": POSE, "actions": JOINTS}, "env": {"action_space": "torques"}}
    return store(tmp_path_factory.mktemp("named") / "old", episodes, attrs=attrs)


def swap_in_place(pose, joints):
    joints[:, [0, 1]] = joints[:, [1, 0]]
    return {"observations": pose, "actions": joints}


CASES = {
    "renamed": (lambda p, j: {"observations": {"pose": p}, "sent": j[1:]}, {"observations/pose": POSE, "sent": JOINTS}),
    "renamed and cast": (lambda p, j: {"observations": {"a": p.astype("f4")}}, {"observations/a": POSE}),
    "renamed and subsampled": (lambda p, j: {"observations": {"a": p[::2]}}, {"observations/a": POSE}),
    "exchanged": (lambda p, j: {"observations": j, "actions": p}, {"observations": JOINTS, "actions": POSE}),
    "reversed and cropped": (lambda p, j: {"observations": p[1:, ::-1]}, {"observations": POSE[::-1]}),
    "swapped in place": (swap_in_place, {"observations": POSE, "actions": ["knee", "hip", "grip"]}),
    "joined": (lambda p, j: {"observations": np.hstack([j[:, 2:], p])}, {"observations": ["grip", *POSE]}),
    "not arrays": (lambda p, j: {"observations": deque(p), "time": range(6)}, {"observations": POSE}),
    "scaled": (lambda p, j: {"observations": p * 2, "actions": j / 2}, {"observations": POSE, "actions": JOINTS}),
}


@pytest.mark.parametrize("case", CASES)
def test_names_follow_their_values(data, tmp_path, case):
    change, expected = CASES[case]
    new = rs.transform(data, lambda one: change(one["observations"], one["actions"]), tmp_path / "new")
    assert new.attrs["column_names"] == expected
    assert ("action_space" in new.attrs["env"]) == (case == "scaled")


@pytest.mark.parametrize(
    "change",
    [
        lambda pose: {"renamed": pose + 1},
        lambda pose: pose[:, :2] * 2,
        lambda pose: np.stack([pose[:, 1], pose[:, 0] + 1, pose[:, 2]], axis=1),
        lambda pose: np.column_stack([pose, np.zeros(len(pose))]),
    ],
)
def test_names_in_doubt_are_left_out_with_advice_that_works(data, tmp_path, change):
    def fn(one):
        return one | {"observations": change(one["observations"])}

    with pytest.warns(UserWarning, match=r"names of \['observations'\] were left out.*attrs="):
        assert rs.transform(data, fn, tmp_path / "new").attrs["column_names"] == {"actions": JOINTS}
    given = {"column_names": {"actions": ["a", "b", "c"]}}
    assert rs.transform(data, fn, tmp_path / "named", attrs=given).attrs["column_names"] == given["column_names"]
