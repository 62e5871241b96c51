"""`edit` and `log`, and the commands that health checks give as advice."""

import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

import replaystore as rs
from replaystore.cli import main
from tests.helpers import counting, dataset_of, files_in


def run(line):
    return CliRunner().invoke(main, shlex.split(line))


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rs.create("a", sync=False, val_fraction=0) as writer:
        for k in range(12):
            writer.add_episode(**counting(4, 10 * k, terminated=True))


def test_each_edit_is_made_and_logged():
    for edit in (
        """--ids 1,3-4 --set task=wipe --set tries=3 --set 'name="3"' --split test --truncated""",
        "--ids 0 --trim 1:-1",
        "--ids 2 --trim :2",
        "--ids 5-11 --delete",
        "--rename-field actions torque",
        "--drop-field rewards",
    ):
        assert run(f"edit a {edit}").output == f"The store is now at version {rs.open('a').version}.\n"
    assert run("edit a --ids 1 --split test").output == "Nothing had to be changed.\n"
    data = rs.open("a")
    assert [found["torque"].tolist()[:2] for found in data] == [[1, 2], [10, 11], [20, 21], [30, 31], [40, 41]]
    assert (data.lengths.tolist(), list(data.fields)) == ([2, 4, 2, 4, 4], ["observations", "torque"])
    assert [found["metadata"] for found in data.split("test")] == [{"task": "wipe", "tries": 3, "name": "3"}] * 3
    with rs.append("a") as writer:
        writer.update_attrs({"a": 1})
        writer.add_field("x", np.ones(16))
    assert [" ".join(line.split()) for line in run("log a").output.splitlines()[2:]] == [
        "0 created the store",
        "1-12 added 12 episodes 0, 1, 2, 3, 4, 5, 6, 7, ...",
        "13 updated the metadata and split and ending of 3 episodes 1, 3, 4",
        "14-15 trimmed 2 episodes 0, 2",
        "16 deleted 7 episodes 5, 6, 7, 8, 9, 10, 11",
        "17 renamed 'actions' to 'torque'",
        "18 dropped 'rewards'",
        "19 changed attrs, options, saved statistics or reserved ids",
        "20 added the field 'x'",
    ]


def test_the_log_of_a_ring_starts_at_its_oldest_whole_version():
    with rs.create("ring", sync=False, keep_episodes=2) as writer:
        assert [change["what"] for change in json.loads(run("log ring --json").output)] == ["created the store"]
        for k in range(4):
            writer.add_episode(**counting(2))
            writer.update(k, terminated=True)
    assert json.loads(run("log ring --json").output) == [
        {"first": 7, "last": 7, "what": "added 1 episode", "episodes": 1, "ids": [3]},
        {"first": 8, "last": 8, "what": "updated the ending of 1 episode", "episodes": 1, "ids": [3]},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a", "Give one edit"),
        ("a --ids 1 --delete --trim 1:", "Give one edit"),
        ("a --ids 1 --ids 2 --delete", "Give --ids once"),
        ("a --drop-field rewards --drop-field actions", "Give --drop-field once"),
        ("a --ids 1 --terminated --truncated", "Give --terminated or --truncated once"),
        ("a --ids 1 --set success=False", "Write false"),
        ("a --delete", "Name the episodes"),
        ("a --ids 1 --drop-field rewards", "Leave --ids out"),
        ("a --ids 3-1 --delete", "written like"),
        ("a --ids 0-999999999999 --delete", "written like"),
        ("a --ids 1 --set task", "KEY=VALUE"),
        ("a --ids 1 --trim 3", "START:STOP"),
        ("a --ids 1 --trim 3:9", "has 4 steps"),
        ("a --ids 11-12 --truncated", "no episode with id 12"),
        ("a --ids 11-12 --delete", "The ids go from 0 to 11. Give only ids that the store has."),
        ("nowhere --ids 1 --delete", "nowhere"),
    ],
)
def test_a_refusal_changes_nothing(line, message):
    before = files_in(".")
    result = run(f"edit {line}")
    assert result.exit_code and message in result.stderr
    assert files_in(".") == before


def walks(**labels):
    rng = np.random.default_rng(0)
    return [{"observations": {"x": np.cumsum(rng.random((20 + 3 * k, 2)), 0)}} | labels for k in range(8)]


def plant_nan(episodes):
    episodes[2]["observations"]["x"][3] = np.nan


def plant_time_limit(episodes):
    for episode in episodes:
        episode.update(observations={"x": episode["observations"]["x"][:20]}, terminated=True)


def plant_resets(episodes):
    for episode in episodes[:5]:
        episode["observations"]["x"][-1] = 0.5


def plant_dead_camera(episodes):
    for episode in episodes:
        episode["observations"]["left 'cam'"] = np.zeros((len(episode["observations"]["x"]), 8, 8), np.uint8)


@pytest.mark.parametrize(
    ("plant", "ending"),
    [
        (plant_nan, "--ids 2 --delete"),
        (lambda episodes: episodes.extend(episodes[:2]), "--ids 8-9 --delete"),
        (plant_time_limit, "--ids 0-7 --truncated"),
        (plant_resets, "--ids 0-4 --trim :-1"),
        (plant_dead_camera, "'\"'\"''"),
    ],
)
def test_the_advice_of_a_check_can_be_pasted(plant, ending):
    episodes = walks()
    plant(episodes)
    dataset_of(episodes, "my $store; x")
    result = run("info --check 'my $store; x'")
    [command] = [line.strip() for line in result.output.splitlines() if "replaystore edit" in line]
    assert result.exit_code == 1 and command.endswith(ending)
    rs.open("my $store; x").save("copy.zip")
    assert "replaystore edit" not in run("info --check copy.zip").output
    assert run(command.removeprefix("replaystore ")).exit_code == 0
    assert run("info --check 'my $store; x'").exit_code == 0


def test_metadata_that_is_named_like_an_option_gets_a_hint():
    assert "You may mean --split." in run("edit a --ids 0 --set split=val").stderr
    assert run("edit a --ids 0 --set task=wipe").stderr == ""
