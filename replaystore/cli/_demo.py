"""The steps of `replaystore demo`: record, sample and fit a model, using only the public interface."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import replaystore as rs
from replaystore._arrays import Array
from replaystore._extras import require

ROLLOUT = 16
UPRIGHT = np.array([1.0, 0.0], np.float32)


def goal_reward(achieved: Array, goal: Array, info: Any) -> Any:
    return (np.linalg.norm(achieved - goal, axis=-1) < 0.1) - 1.0


def pendulum_with_a_goal() -> Any:
    """Gymnasium's pendulum, rewarded only while its tip is at the top."""
    gymnasium = require("gymnasium", "gym")
    env = gymnasium.make("Pendulum-v1")
    tip = gymnasium.spaces.Box(-1, 1, (2,))
    space = gymnasium.spaces.Dict(state=env.observation_space, achieved_goal=tip, desired_goal=tip)
    env = gymnasium.wrappers.TransformObservation(
        env, lambda state: {"state": state, "achieved_goal": state[:2], "desired_goal": UPRIGHT}, space
    )
    pendulum = env.unwrapped
    return gymnasium.wrappers.TransformReward(
        env, lambda _: goal_reward(np.array([np.cos(pendulum.state[0]), np.sin(pendulum.state[0])]), UPRIGHT, {})
    )


def features(states: Array, actions: Array) -> Array:
    """All products of up to three inputs."""
    inputs = np.concatenate([np.ones_like(actions), states, actions], axis=1, dtype=np.float64)
    i, j, k = np.indices((inputs.shape[1],) * 3)
    ordered = (i <= j) & (j <= k)
    products: Array = inputs[:, i[ordered]] * inputs[:, j[ordered]] * inputs[:, k[ordered]]
    return products


def fit(train: rs.Transitions) -> Array:
    """Ridge regression from features to the change of state, in one pass."""
    gram: Any = 0
    moment: Any = 0
    for batch in train.epoch(1024):
        states = batch["observations"]["state"]
        inputs = features(states, batch["actions"])
        gram += inputs.T @ inputs
        moment += inputs.T @ (batch["next_observations"]["state"] - states)
    return np.linalg.solve(gram + 1e-3 * np.eye(len(gram)), moment)


def rollout_errors(val: rs.Windows, weights: Array) -> tuple[float, float]:
    """Mean squared error over each window: of the model, and of a baseline that predicts no change."""
    model = unchanged = count = 0.0
    for batch in val.epoch(256):
        truth = batch["observations"]["state"]
        state = truth[:, 0]
        for t in range(ROLLOUT):
            state = state + features(state, batch["actions"][:, t]) @ weights
            model += np.square(state - truth[:, t + 1]).sum()
            unchanged += np.square(truth[:, 0] - truth[:, t + 1]).sum()
            count += state.size
    return model / count, unchanged / count


def batches_per_second(sampler: rs.Transitions | rs.Windows, size: int) -> float:
    sampler.sample(size)  # compiles or loads the kernels
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.5:
        sampler.sample(size)
        count += 1
    return count / elapsed


def run_demo(path: Path, episodes: int) -> Iterator[str]:
    env = pendulum_with_a_goal()
    yield f"Recording {episodes} episodes of Pendulum-v1 with random actions"
    with rs.create(path) as writer:
        rs.gym.collect(env, writer, episodes=episodes, seed=0)
    data = rs.open(path)
    splits = {name: data.split(name) for name in ("train", "val")}
    yield f"{data}\n"

    yield "Sampling normalised batches from disk (the first run on a machine compiles its kernels)"
    yield f"  {'':22}{'train items':>12}{'val items':>12}{'batches/s':>12}"
    samplers: list[tuple[str, int, Any, dict[str, Any]]] = [
        ("256 with hindsight", 256, rs.Transitions, {"hindsight": rs.Hindsight(goal_reward)}),
        ("256 of 3 steps", 256, rs.Transitions, {"n_step": 3}),
        (f"64 windows of {ROLLOUT}", 64, rs.Windows, {"steps": ROLLOUT}),
    ]
    success_rates = []
    for label, size, sampler_class, options in samplers:
        train, val = (sampler_class(part, **options, normalize=True, seed=0) for part in splits.values())
        success_rates.append(np.mean(val.sample(4096)["rewards"] == 0))
        yield f"  {label:22}{len(train):12,}{len(val):12,}{batches_per_second(train, size):12,.0f}"
    relabelled, _, recorded = success_rates
    yield f"  Steps at their goal: {recorded:.1%} as recorded, {relabelled:.1%} with hindsight\n"

    yield "Fitting a cubic dynamics model on the train split"
    weights = fit(rs.Transitions(splits["train"], normalize=True, seed=0))
    model, unchanged = rollout_errors(rs.Windows(splits["val"], steps=ROLLOUT, normalize=True, seed=0), weights)
    yield f"  Validation error over {ROLLOUT}-step rollouts: {model:.5f} (no-change baseline: {unchanged:.5f})"
