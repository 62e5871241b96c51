import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main


def run(*arguments, status=0, env=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def has_line(output, *cells):
    return re.search(r"(?m)^\s*" + r"\s+".join(map(re.escape, cells)) + r"\s*$", output)


@pytest.fixture
def store(tmp_path):
    attrs = {
        "description": "Two short\nepisodes.",
        "license": "CC0-1.0",
        "env": {"id": "Toy-v0"},
        "column_names": {"observations/arm": ["angle", "speed"]},
    }
    with rs.create(tmp_path / "toy.zarr", attrs=attrs, sync=False) as writer:
        for arm, rewards, split in [([[0, 1], [2, 1], [4, 1]], [1, 2], "train"), ([[10, np.nan]], [7], "val")]:
            observations = {"arm": np.float32(arm), "camera": np.full((len(arm), 32, 32, 3), 9, np.uint8)}
            writer.add_episode(observations=observations, rewards=rewards, split=split, terminated=split == "val")
    return tmp_path / "toy.zarr"


def test_info(store):
    output = run("info", store)
    assert has_line(output, "description", "Two short episodes.")
    assert has_line(output, "environment", "Toy-v0")
    assert has_line(output, "episodes", "2 (1 terminated, 1 truncated; 1 without a last observation)")
    assert has_line(output, "return", "mean 5, std 2, min 3, median 5, max 7")
    assert has_line(output, "fingerprint", rs.open(store).fingerprint)
    assert has_line(output, "val", "1", "1", "7")
    assert has_line(output, "observations/arm", "angle, speed")
    assert re.search(r"observations/arm +\[T\+1, 2\] +float32 +raw .* 1 *\n", output)
    assert " \n" not in output
    assert "--scan counts them" in run("info", store, "--no-scan")


def test_info_as_json(store):
    facts = json.loads(run("info", store, "--json"))
    assert (facts["episodes"], facts["steps"], facts["license"]) == (2, 3, "CC0-1.0")
    assert facts["version"] == rs.open(store).version
    assert facts["bytes_on_disk"] == sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
    assert facts["splits"]["train"] == {"episodes": 1, "steps": 2, "mean_return": 3}
    assert facts["fields"]["observations/camera"] == {
        "kind": "state",
        "shape": [32, 32, 3],
        "dtype": "uint8",
        "compression": "zstd",
        "lossy": None,
        "column_names": None,
        "bytes_decoded": 4 * 32 * 32 * 3,
        "bytes_on_disk": sum(file.stat().st_size for file in (store / "observations.camera").iterdir()),
        "nonfinite": 0,
    }


def test_an_empty_store(tmp_path):
    rs.create(tmp_path / "s").close()
    assert has_line(run("info", tmp_path / "s"), "episodes", "0")
    assert json.loads(run("info", tmp_path / "s", "--json"))["fields"] == {}
    assert "no episodes" in run("stats", tmp_path / "s", status=1)


@pytest.mark.parametrize("command", ["info", "stats"])
@pytest.mark.parametrize("env", [{}, {"FORCE_COLOR": "1", "COLUMNS": "200"}])
def test_a_stores_text_stays_text(tmp_path, command, env):
    odd = "[/b]:cat:\x1b[2J\x9b\u202e"
    name = odd.replace("/", "")
    attrs = {"description": odd, "license": odd, "env": {"id": odd}, "column_names": {name: [odd]}}
    with rs.create(tmp_path / "s", attrs=attrs, sync=False) as writer:
        writer.add_episode(observations=[0.0, 1.0], split="[red]", **{name: [1.0]})
    output = run(command, tmp_path / "s", env=env)
    assert r"[/b]:cat:\x1b[2J\x9b\u202e" in output
    assert r"[b]:cat:\x1b[2J" in output
    output += run("stats", tmp_path / "s", "--field", "absent", env=env, status=1)
    assert not re.search("\x1b\\[2J|\x9b|\u202e", output)  # neither in tables, nor progress bars, nor errors


def test_stats(store):
    output = run("stats", store, "--quantile", 0.5)
    assert has_line(output, "All splits: 2 episodes, 3 steps")
    assert has_line(output, "observations/arm", "angle", "4", "3.742", "0", "3", "10", "0")
    assert has_line(output, "speed", "1", "0", "1", "1", "1", "1")
    assert has_line(output, "channel 2", "9", "0", "9", "9", "9", "0")


def test_one_step_is_singular(store):
    assert has_line(run("stats", store, "--split", "val"), "Split val: 1 episode, 1 step")
    assert "1 episode, 1 step, from" in repr(rs.open(store).split("val"))


def test_stats_as_json(store):
    found = json.loads(
        run("stats", store, "--split", "val", "--field", "observations/arm", "--quantile", 0.5, "--json")
    )
    known = [10, None]
    arm = {"count": [1, 0], "nonfinite": [0, 1], "mean": known, "std": [0, None], "min": known, "max": known}
    assert found["fields"] == {"observations/arm": arm | {"quantiles": {"0.5": known}}}
    assert json.loads(run("stats", store, "--json"))["fields"]["rewards"]["max"] == 7


def test_a_wide_field_is_shown_whole_only_when_named(tmp_path):
    with rs.create(tmp_path / "s", sync=False) as writer:
        writer.add_episode(observations=np.ones((2, 100)))
    assert has_line(run("stats", tmp_path / "s"), "36 more")
    assert has_line(run("stats", tmp_path / "s", "--field", "observations"), "99", "1", "0", "1", "1")


def test_saving(store):
    assert "Saved as 'v1'" in run("stats", store, "--split", "train", "--quantile", 0.99, "--save", "v1")
    data = rs.open(store)
    assert data.stored_stats("v1") == data.split("train").stats(quantiles=[0.99])
    assert has_line(run("info", store), "saved stats", "v1")
    assert "Choose another name" in run("stats", store, "--save", "v1", status=1)
    assert rs.open(store).version == data.version


def test_mistakes_get_one_message(store, tmp_path):
    assert "Choose from: train, val" in run("stats", store, "--split", "test", status=1)
    assert "no field 'obs'" in run("stats", store, "--field", "obs", status=1)
    assert "0<=x<=1" in run("stats", store, "--quantile", 99, status=2)
    assert "no store at" in run("info", tmp_path / "absent", status=1)
    assert "no store at" in run("stats", tmp_path / "absent", "--save", "v1", status=1)
    assert not (tmp_path / "absent").exists()


def test_info_shows_the_tasks_and_the_keys_of_metadata(tmp_path):
    with rs.create(tmp_path / "a.zarr") as writer:
        for metadata in ({"task": "lift"}, {"task": "[b]wipe", "seed": 1}, {"task": "[b]wipe"}, None):
            writer.add_episode(observations=[0, 1], metadata=metadata)
    output = CliRunner().invoke(main, ["info", str(tmp_path / "a.zarr")]).output
    assert "seed, task" in output
    assert "[b]wipe (2); lift (1)" in output
