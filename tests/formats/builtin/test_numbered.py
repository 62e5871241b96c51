"""Flat sources whose keys or files are numbered, and so may be episodes."""

import numpy as np
import pandas as pd
import pytest

from tests.formats import makers
from tests.formats.makers import said

pytestmark = pytest.mark.usefixtures("no_other_warnings")
N = np.arange(6.0)


def numbered(*templates, lengths=(4, 4, 4)):
    return {name.format(n): np.full((rows, 2), n) for name in templates for n, rows in enumerate(lengths)}


@pytest.mark.parametrize("lengths", [(4, 4, 4), (4, 5, 3)])
@pytest.mark.parametrize(
    "templates",
    [
        ("observations/episode_{}",),
        ("observations/episode_{}", "actions/episode_{}"),
        ("obs/{}", "act/{}"),
        ("ep{}_obs", "ep{}_act"),
        ("data/traj_{}/obs", "data/traj_{}/act"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Each number in the keys 'obs/0'", "ignore:.*Each number in the keys 'act/0'")
def test_an_episodes_number_may_be_anywhere_in_its_keys(tmp_path, convert, templates, lengths):
    arrays = numbered(*templates, lengths=lengths)
    for source in (makers.hdf5(tmp_path / "a.h5", arrays), arrays):
        data = convert(source)
        assert set(data.fields) == set(("observations", "actions")[: len(templates)])
        assert makers.column(data, "observations") == [[[n, n]] * rows for n, rows in enumerate(lengths)]


@pytest.mark.parametrize("name", ["2024-03-0{}_10-30-00", "run_2024030{}_103000", "2024-03-05T10:3{}"])
def test_a_date_and_a_time_number_an_episode(tmp_path, convert, name):
    for key, array in numbered(f"{name}/obs", f"{name}/acs", lengths=(4, 5, 3)).items():
        path = tmp_path / "runs" / f"{key}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, array)
    data = convert(tmp_path / "runs")
    assert makers.column(data, "actions") == [[[n, n]] * rows for n, rows in enumerate((4, 5, 3))]


def test_groups_keep_their_attributes_and_single_values(tmp_path, convert):
    arrays = {"gamma": 0.9}
    for n, steps in enumerate([1, 3]):
        arrays |= {f"ep{n}/obs": N[: steps + 1], f"ep{n}/act": N[:steps], f"ep{n}/success": [n], f"ep{n}/terminated": n}
    data = convert(makers.hdf5(tmp_path / "a.h5", arrays, {"ep1": {"seed": 7}}))
    assert (set(data.fields), makers.ends(data)) == ({"observations", "actions"}, [False, True])
    assert data[0]["metadata"] == {"episode": 0, "gamma": 0.9, "success": 0}
    assert data[1]["metadata"] == {"episode": 1, "gamma": 0.9, "success": 1, "seed": 7}
    assert convert({"traj_0/obs": N, "traj_0/act": N[:5]}).lengths.tolist() == [5]


def test_columns_say_that_numbers_are_features(convert):
    assert convert(numbered("episode_{}/observations", "episode_{}/actions")).lengths.tolist() == [4, 4, 4]
    with pytest.warns(UserWarning, match="features of the same steps"):
        data = convert(numbered("obs/{}"), columns={"observations": "obs/0,obs/1,obs/2"})
    assert data.fields["observations"].shape == (6,)


@pytest.mark.parametrize(
    "arrays", [numbered("obs/{}") | {"act": N[:4]}, numbered("obs/cam{}"), numbered("obs/agent_{}", "act/agent_{}")]
)
def test_numbered_features_stay_features(convert, arrays):
    data = convert(arrays)
    assert (len(data), len(data[0]["observations"])) == (1, 3)


def test_rows_without_any_end_are_a_warning_in_every_container(tmp_path, convert):
    arrays = {"obs": N, "act": N, "reward": N}
    pd.DataFrame(arrays).to_csv(tmp_path / "a.csv", index=False)
    for source in (
        tmp_path / "a.csv",
        makers.hdf5(tmp_path / "a.h5", arrays),
        makers.npz(tmp_path / "a.npz", **arrays),
    ):
        with pytest.warns(UserWarning, match="Nothing marks an episode's end"):
            convert(source)


def test_the_summary_of_numbered_and_other_keys_agrees_with_itself(convert):
    with pytest.warns(UserWarning, match="'time', 'actions', which belongs to no numbered episode"):
        data = convert(numbered("traj_{}/obs", "traj_{}/actions") | {"time": N, "actions": N})
    assert data.attrs["source"]["keys"] == {"read": 4, "stored": 2, "left_out": 2}
    assert "is an episode (3 episodes)" in said(data, "assumed")
    assert "all the rows are one episode" not in said(data, "assumed")


@pytest.mark.parametrize("suffix", ["npz", "h5"])
@pytest.mark.parametrize(("key", "columns"), [("timeouts", {}), ("over", {"truncated": "over"})])
def test_an_episode_that_runs_on_into_the_next_file(tmp_path, convert, suffix, key, columns):
    (folder := tmp_path / "run").mkdir()
    for number, flags in enumerate([N < 0, N == 5, N < 0]):
        arrays = {"obs": N, "act": N, key: flags}
        path = folder / f"{number}.{suffix}"
        makers.npz(path, **arrays) if suffix == "npz" else makers.hdf5(path, arrays)
    with pytest.warns(UserWarning, match=r"may go on in the next file.*\(1 file\)"):
        convert(folder, columns=columns)
    assert convert(folder, columns=columns, episode_steps=6).attrs["source"]["warnings"] == []
