import json
import os

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.errors import InvalidValueError
from tests.jobs.episodes import episode, store

pytestmark = pytest.mark.filterwarnings("error::replaystore.jobs.merging.MergeWarning")


def test_episodes_keep_splits_and_say_where_they_came_from(tmp_path):
    left = store(tmp_path / "left" / "run", map(episode, range(6)), val_fraction=0.5, attrs={"fps": 5})
    right = store(
        tmp_path / "right" / "run", [episode(9), episode(8, split="test")], compression="raw", attrs={"fps": 5}
    )
    merged = rs.merge([left[2:], tmp_path / "right" / "run"], tmp_path / "both")
    expected = [
        one | {"metadata": one["metadata"] | {"origin_store": name, "origin_id": old}}
        for name, data in [("left/run", left[2:]), ("right/run", right)]
        for old, one in zip(data.ids.tolist(), data, strict=True)
    ]
    np.testing.assert_equal(list(merged), expected)
    assert (merged.ids.tolist(), merged.attrs["fps"], merged.fields) == (list(range(6)), 5, left.fields)
    again = rs.merge({"second": merged}, tmp_path / "again")
    assert again.fingerprint == merged.fingerprint  # the first origin stands


def test_an_empty_store_adds_nothing(tmp_path):
    merged = rs.merge([store(tmp_path / "a", []), store(tmp_path / "b", [episode(0)])], tmp_path / "both")
    assert [one["metadata"]["origin_store"] for one in merged] == ["b"]


@pytest.mark.parametrize(("choice", "seeds"), [("keep", [0, 1, 1, 2, 2]), ("drop", [0, 1, 2])])
def test_duplicates_are_reported(tmp_path, choice, seeds):
    a = store(tmp_path / "a", [episode(0), episode(1)])
    b = store(tmp_path / "b", [episode(1, split="val"), episode(2), episode(2)], compression="raw")
    with pytest.warns(UserWarning, match="2 episodes repeat.*episode 0 of 'b'.*copy of episode 1.*In 1 of these"):
        merged = rs.merge([a, b], tmp_path / "both", duplicates=choice)
    assert [one["metadata"]["seed"] for one in merged] == seeds
    listed = merged.attrs["merged"]["duplicates"]["episodes"]
    assert [seeds[item["copy_of"]] for item in listed] == [1, 2]
    assert [item.get("id") for item in listed] == ([2, 4] if choice == "keep" else [None, None])


def test_a_piece_is_a_duplicate_only_of_the_same_values(tmp_path):
    whole = store(tmp_path / "whole", [episode(0, 8)])
    early = whole.partition({"early": 0.5, "late": 0.5}, along="time")["early"]
    with pytest.warns(UserWarning, match="1 episode repeats"):
        merged = rs.merge([whole, early, store(tmp_path / "copy", early)], tmp_path / "all", duplicates="drop")
    assert merged.lengths.tolist() == [8, 4]


def test_attrs_that_differ_are_named_and_left_out(tmp_path):
    a = store(tmp_path / "a", [episode(0)], attrs={"license": "MIT", "env": {"id": "Arm-v0", "spec": 1}})
    b = store(tmp_path / "b", [episode(1)], attrs={"env": {"id": "Arm-v0", "spec": 2}})
    with pytest.warns(UserWarning, match="env/spec"):
        attrs = rs.merge([a, b], tmp_path / "both").attrs
    assert sorted(attrs.pop("merged")["differing_attrs"]) == ["env/spec", "license"]
    assert attrs == {"env": {"id": "Arm-v0"}}


def test_every_field_that_differs_is_named(tmp_path):
    a = store(tmp_path / "a", [episode(0, 2, values=np.zeros(3))])
    b = store(tmp_path / "b", [episode(1, 2, values=np.zeros(2), actions=np.zeros(2, "f4"), costs=[0, 0])])
    with pytest.raises(InvalidValueError) as caught:
        rs.merge([a, b], tmp_path / "both")
    for fault in [
        "'actions' is a step field of float64[] in 'a', but a step field of float32[] in 'b'",
        "'costs' is missing in 'a'",
        "'values' is a state field",
    ]:
        assert fault in str(caught.value)
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("datasets", [[], "a.zarr", 3, [3]])
def test_what_is_no_list_of_datasets_is_refused(tmp_path, datasets):
    with pytest.raises(InvalidValueError):
        rs.merge(datasets, tmp_path / "both")


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store("a", [episode(0, 2), episode(1, 3)])
    store("b", [episode(1, 3)])
    said = CliRunner().invoke(main, ["merge", "a", "b", "kept"])
    assert said.exit_code == 0 and "Episodes: 3" in said.output and "--duplicates drop" in said.output
    summary = json.loads(CliRunner().invoke(main, ["merge", "a", "b", "new", "--duplicates", "drop", "--json"]).stdout)
    assert (summary["episodes"], summary["steps"], summary["duplicates"]["count"]) == (2, 5, 1)
    without_target = CliRunner().invoke(main, ["merge", "a", "b"])
    assert without_target.exit_code == 1 and "already exists" in without_target.output


def test_the_command_gives_advice_about_dtypes_that_a_command_can_follow(tmp_path, monkeypatch):
    def run(line):
        return CliRunner().invoke(main, line.split())

    monkeypatch.chdir(tmp_path)
    for dtype in ("float32", "float64"):
        np.savez(f"{dtype}.npz", observations=np.arange(5, dtype=dtype), actions=np.arange(4))
        assert run(f"convert {dtype}.npz {dtype}").exit_code == 0
    refused = run("merge float32 float64 both")
    assert refused.exit_code == 1 and "--dtype FIELD=TYPE" in refused.output and "rs." not in refused.output
    with pytest.raises(InvalidValueError, match=r"rs\.transform"):
        rs.merge(["float32", "float64"], "both")
    assert run("convert float32.npz wide --dtype observations=float64").exit_code == 0
    assert run("merge wide float64 both").exit_code == 0


def test_a_built_store_is_as_open_to_other_users_as_the_umask_says(tmp_path):
    before = os.umask(0o027)
    try:
        both = rs.merge([store(tmp_path / "a", [episode(0)]), store(tmp_path / "b", [episode(1)])], tmp_path / "both")
        rs.transform(both, dict, tmp_path / "again")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}
