"""Every error and warning of the health checks has a command, and the command runs."""

import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from replaystore.report.health import CHECKS, check
from tests.helpers import dataset_of

ATTRS = {"env": {"action_space": {"type": "Box", "low": -1, "high": 1}}, "time_field": "time"}


def walk(seed):
    rng = np.random.default_rng(seed)
    steps = 60 + 9 * seed
    x = np.arange(steps + 1.0) + rng.uniform(0, 0.5, steps + 1)
    observations = {"x": x, "y": rng.normal(size=steps + 1), "eye": rng.integers(0, 256, (steps + 1, 8, 8), np.uint8)}
    return {"observations": observations, "actions": rng.uniform(-1, 1, steps), "time": np.arange(steps + 1.0)}


def plant(kind, episode):
    seen, actions, time = episode["observations"], episode["actions"], episode["time"]
    match kind:
        case "non_finite":
            seen["y"][3] = np.nan
        case "blank":
            seen["y"][1:] = np.nan
        case "outliers":
            seen["y"][3] = 1e9
        case "actions_outside":
            actions[3] = 1.5
        case "actions_stuck":
            actions[1:] = 1
        case "frozen_frames":
            seen["eye"][:] = 0
        case "last_step_jump":
            seen["x"][-1] = 0.25
        case "time_gaps":
            time[9:] += 20
        case "time_backwards":
            time[9:] -= 1.5
        case "time_jitter":
            time[::2] += 0.4
            time[::3] -= 0.3
        case "stale":
            seen["y"][9:11] = 2, 0.1
            seen["y"][11:50] = 0.1


def follow(kind, stores):
    """Run the command of this check's finding, and return the finding."""
    [finding] = [each for each in check(rs.concat(stores), paths=stores).findings if each.check == kind]
    for command in finding.command.split(" && "):
        result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    if finding.command.startswith("replaystore edit"):
        assert kind not in [each.check for each in check(rs.concat(stores)).findings]
    return finding


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", sorted(CHECKS.keys() - {"constant", "idle", "duplicates", "time_limit"}))
def test_a_fault_in_one_episode_of_two_stores(kind):
    episodes = [walk(seed) for seed in range(4)]
    plant(kind, episodes[3])
    dataset_of(episodes[:2], "a", attrs=ATTRS)
    dataset_of(episodes[2:], "b c", attrs=ATTRS)
    finding = follow(kind, ["a", "b c"])
    assert finding.command.startswith(("replaystore edit 'b c' --ids 1 ", "replaystore report a 'b c' --episodes 3 "))
    assert ("Delete" in finding.advice) == finding.command.endswith("--delete")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("fault", "kind", "command"),
    [
        ("blank", "non_finite", "edit a --drop-field=observations/y"),
        ("non_finite", "non_finite", "stats a --field=observations/y"),
        ("frozen_frames", "frozen_frames", "edit a --drop-field=observations/eye"),
        ("actions_stuck", "actions_stuck", "stats a --field=actions"),
    ],
)
def test_a_fault_in_every_episode_is_the_fields(fault, kind, command, count):
    episodes = [walk(seed) for seed in range(count)]
    for episode in episodes:
        plant(fault, episode)
    dataset_of(episodes, "a", attrs=ATTRS)
    finding = follow(kind, ["a"])
    assert finding.command == f"replaystore {command}" and "delete" not in finding.advice.lower()
    assert len(rs.open("a")) == count


@pytest.mark.parametrize(
    ("kind", "field", "value", "count"),
    [
        ("non_finite", "observations", np.nan, 5),  # most episodes
        ("non_finite", "battery", np.nan, 1),
        ("outliers", "rewards", 1000, 1),  # the only success
        ("actions_stuck", "actions", 1, 1),  # a gripper
    ],
)
def test_episodes_that_may_be_good_are_not_deleted(kind, field, value, count):
    rng = np.random.default_rng(0)
    names = ("observations", "actions", "rewards", "battery")
    episodes = [{name: rng.uniform(-1, 1, 30) for name in names} | {"terminated": False} for _ in range(6)]
    for episode in episodes[:count]:
        episode[field][0 if kind == "actions_stuck" else -1 :] = value
    dataset_of(episodes, "a", attrs=ATTRS)
    [finding] = [each for each in check(rs.open("a"), paths=["a"]).findings if each.check == kind]
    assert finding.command.startswith("replaystore report a --episodes 0") and "Delete" not in finding.advice


def test_a_store_that_cannot_be_edited_is_shown():
    dataset_of([{"observations": [0.5, k]} for k in (1, np.nan)]).save("a.zip")
    assert follow("non_finite", ["a.zip"]).command == "replaystore report a.zip --episodes 1 -o episodes.html"


@pytest.mark.parametrize(("steps", "cause", "other"), [(1, "end flag", "seed"), (2, "seed", "end flag")])
def test_copies_of_one_step_are_not_blamed_on_a_seed(steps, cause, other):
    dataset_of([{"observations": np.arange(steps + 1.0)}] * 2, "a", val_fraction=0)
    advice = follow("duplicates", ["a"]).advice
    assert cause in advice and other not in advice


@pytest.mark.parametrize("label", [lambda task: {"metadata": {"task": task}}, lambda task: {"goal": [task] * 2}])
def test_a_copy_with_another_task_is_moved_and_never_deleted(label):
    copies = [("lift", "train"), ("raise", "train"), ("grasp", "val"), ("raise", "train")]
    dataset_of([{"observations": [0.5, 1, 3], "split": split} | label(task) for task, split in copies], "a")
    found = [(f.severity, f.ids, f.command) for f in check(rs.open("a"), paths=["a"]).findings]
    assert found == [
        ("warning", [3], "replaystore edit a --ids 3 --delete"),
        ("warning", [2], "replaystore edit a --ids 2 --split=train"),
        ("note", [1], None),
    ]


def test_a_stored_reset_is_trimmed_off_where_the_last_observation_has_an_action():
    episodes = [walk(seed) for seed in range(4)]
    for episode in episodes:
        episode["actions"] = np.append(episode["actions"], 0)
    plant("last_step_jump", episodes[3])
    dataset_of(episodes, "a")
    assert follow("last_step_jump", ["a"]).command == "replaystore edit a --ids 3 --trim :-2"


def test_findings_as_json():
    dataset_of([{"observations": [0.5, k]} for k in (1, np.nan)], "a")
    result = CliRunner().invoke(main, ["info", "a", "--check", "--json"])
    [finding] = json.loads(result.stdout)["findings"]
    assert list(finding) == ["check", "severity", "field", "message", "advice", "ids", "command", "keep"]
    assert (result.exit_code, finding["check"], finding["ids"]) == (1, "non_finite", [1])
