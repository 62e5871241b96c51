"""Each learning example runs from end to end. Whether it reaches its target is for examples/learning_curves.py."""

import ctypes.util
import importlib
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import replaystore as rs

EXAMPLES = Path(__file__).parents[1] / "examples"
SHORT = {
    "ddpg_hindsight": {"cycles": 5, "hindsight": True, "test_episodes": 1},
    "koopman": {"epochs": 3, "episodes": 10, "features": 5, "shuffle": "blocks"},
    "dqn": {"steps": 2000, "history": 2, "test_episodes": 1},
    "ppo_lagrangian": {"rounds": 2, "limit": 25, "test_episodes": 2},
}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)  # spawned collectors import by name too
    threads = torch.get_num_threads()
    yield importlib.import_module
    torch.set_num_threads(threads)


@pytest.mark.parametrize("example", SHORT)
def test_prints_what_the_curves_need(example, load, capsys):
    curves = load("learning_curves")
    load(example).main(seed=0, **SHORT[example])
    run = curves.parse(capsys.readouterr().out)
    panels = [panel for panel in curves.PANELS if panel.example == example]
    assert panels
    for panel in panels:
        assert run["curve"][-1][panel.x] > 0
        assert all(math.isfinite(point[panel.y]) for point in [*run["curve"], run["final"]])
    if example == "koopman":
        first, *_, last = run["curve"]
        assert last["windows"] == 2 * first["windows"]
        assert last["error"] < first["error"]


@pytest.mark.parametrize(
    ("example", "options"),
    [("ddpg_hindsight", {"hindsight": False, "cycles": 1}), ("koopman", {"features": 0}), ("dqn", {"history": 1})],
)
def test_baselines_run(example, options, load, capsys):
    load(example).main(seed=0, **SHORT[example] | options)
    assert all(map(math.isfinite, load("learning_curves").parse(capsys.readouterr().out)["final"].values()))


def test_curves_are_drawn_from_kept_runs(load, tmp_path, capsys):
    curves = load("learning_curves")
    assert curves.RUNS.keys() == SHORT.keys()
    for example, labels in curves.RUNS.items():
        for label in labels:
            for seed in curves.SEEDS:
                text = f"steps=1 epoch=1 success=1 error=1 return=1 cost=1\nfinal error={seed}.5\n"
                (tmp_path / f"{example} {label} {seed}.txt").write_text(text)
    curves.main(tmp_path, tmp_path / "curves.png")
    assert "| koopman | linear model | final error | 0.5 | 1.5 | 2.5 |" in capsys.readouterr().out
    with Image.open(tmp_path / "curves.png") as picture:
        assert picture.format == "PNG"


def test_dqn_acts_on_the_stacks_that_it_learns_from(load):
    dqn = load("dqn")
    with rs.create(None) as writer:
        env = dqn.stacked(rs.gym.record(dqn.cartpole(), writer), 3)
        stacks, terminated = [env.reset(seed=0)[0]], False
        while not terminated:
            stack, _, terminated, _, _ = env.step(0)
            stacks.append(stack)
        batch = rs.Transitions(writer.dataset(), history=3).take(range(len(stacks) - 1))
    np.testing.assert_array_equal(batch["observations"], stacks[:-1])
    np.testing.assert_array_equal(batch["next_observations"], stacks[1:])


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa to render: apt install libosmesa6")
def test_instructed_reach_scores_each_store():
    """In a process of its own, since MuJoCo chooses its renderer when it is first imported."""
    command = [sys.executable, EXAMPLES / "instructed_reach.py", "--episodes=3", "--updates=20", "--test-episodes=3"]
    output = subprocess.check_output(command, text=True, env=os.environ | {"MUJOCO_GL": "osmesa"})
    rows = {
        label: {name: float(number) for name, number in (word.split("=") for word in words)}
        for label, *words in map(str.split, output.splitlines())
    }
    assert list(rows) == ["lossless", "shuffled", "video", "video:crf=40"]
    assert all(math.isfinite(number) for row in rows.values() for number in row.values())
    assert rows["video"]["psnr"] > 30 > rows["video:crf=40"]["psnr"]


def test_a_learner_outlives_a_collector_that_is_killed(tmp_path):
    command = [sys.executable, EXAMPLES / "many_collectors.py", f"--folder={tmp_path}", "--workers=2", "--episodes=3"]
    *progress, last = subprocess.check_output(command, text=True, timeout=120).splitlines()
    started, restarted = (dict(word.split("=") for word in line.split()[1:]) for line in progress)
    before, after = (np.array(report["episodes"].split(","), int) for report in (started, restarted))
    assert after[0] >= before[0] + 3 and after[1] > before[1]
    assert float(restarted["error"]) < 0.05
    assert last == "intact=True"
    killed = rs.open(tmp_path / "collector0.zarr")
    assert killed.ids.tolist() == list(range(len(killed)))


@pytest.mark.parametrize("library", ["torchrl", "d3rlpy"])
def test_another_library_trains_on_every_step(library, tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES / f"with_{library}.py"], text=True, cwd=tmp_path)
    counts = dict(word.split("=") for word in output.splitlines()[-1].split())
    assert int(counts["transitions"]) == int(counts["steps"]) > 0
