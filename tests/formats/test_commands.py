"""`replaystore convert` and `replaystore export`, also on a cluster."""

import json
import shlex

import distributed
import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import convert as convert_module
from replaystore.cli import main
from replaystore.formats import options, source
from tests.formats import makers


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


def test_the_commands_offer_what_the_library_has():
    assert convert_module.ALIGNMENTS == options.ALIGNMENTS


def test_the_suggested_command_works(run, tmp_path):
    rows = "".join(f"{k},{k},{k % 2},1,{int(k % 3 == 2)},0\n" for k in range(9))
    (tmp_path / "log.csv").write_text("x1,x2,action,reward,done,\x1b[31mred\n" + rows)
    refusal = run("convert log.csv log.zarr")
    assert (refusal.exit_code, "\x1b" in refusal.output) == (1, False)
    [line] = [line for line in refusal.output.splitlines() if "replaystore convert" in line]
    result = run(line.replace("replaystore", ""))
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.output.startswith("Converted 3 episodes, 9 steps from csv to log.zarr.")
    assert "  Rows    9 read, 9 stored, 0 left out\n  Keys    6 read, 5 stored, 1 left out\n" in result.output
    for part in ("3 terminated, 0 truncated", "Assumed", "--terminals truncated", r"\x1b[31mred", "--episode-steps 3"):
        assert part in result.output


def test_json_there_and_back(run, tmp_path):
    n = np.arange(8.0)
    makers.npz(tmp_path / "a.npz", x=n, u=n, v=-n, rew=n)
    flags = "--column observations=x --column actions=u --column actions=v --dtype actions=float32"
    summary = json.loads(run(f"convert a.npz a.zarr {flags} --episode-steps 2 --val-fraction 0.5 --json").output)
    assert (summary["episodes"], summary["reward"], summary["splits"]) == (4, 28, {"train": 2, "val": 2})
    assert summary["fields"]["actions"] == {"kind": "step", "dtype": "float32", "shape": [2]}
    assert json.loads(run("export a.zarr val.hdf5 --split val --json").output)["steps"] == 4
    assert "Left out\n  - Which split" in run("export a.zarr all.hdf5").output
    assert run("export a.zarr all.hdf5").exit_code == 1
    assert run("convert a.npz b.zarr --column observations").exit_code == 2


def test_any_scheduler_gives_the_same_store(run, tmp_path, monkeypatch):
    makers.lerobot(tmp_path / "robot", "v3.0")
    for k in range(6):
        rows = np.arange(k + 2.0)
        makers.npz(tmp_path / "dreams" / f"{k}.npz", image=rows, action=rows, reward=rows, discount=rows * 0 + k % 2)
    rs.export(rs.convert(tmp_path / "dreams", tmp_path / "plain.zarr"), tmp_path / "minari", format="minari")
    sources = {"robot": "--val-fraction 0.4", "dreams": "--val-fraction 0.4", "minari": ""}

    def convert_all(suffix, more=""):
        for name, flags in sources.items():
            assert run(f"convert {name} {name}-{suffix}.zarr {flags} {more}").exit_code == 0
        stores = [rs.open(tmp_path / f"{name}-{suffix}.zarr") for name in sources]
        return [(store.fingerprint, store.ids.tolist(), store.attrs) for store in stores]

    whole = convert_all("whole")
    monkeypatch.setattr(source, "PART_BYTES", 1)
    assert convert_all("threads") == whole
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**settings) as cluster:
        flag = f"--scheduler {cluster.scheduler_address}"
        assert convert_all("cluster", flag) == whole
        assert cluster.scheduler.n_tasks >= 3 + 6 + 6
        (tmp_path / "dreams" / "4.npz").write_bytes(b"PK\x03\x04")
        result = run(f"convert dreams broken.zarr {flag}")
    assert (result.exit_code, "4.npz is cut short" in result.output) == (1, True)
    assert not list(tmp_path.glob("*broken*"))
