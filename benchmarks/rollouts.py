"""Adding the rollouts of a model, of HalfCheetah's shapes, to a full ring buffer."""

import statistics

import cpprb
import numpy as np

import replaystore as rs
from benchmarks.timing import timed

COUNT = 100_000
ROUNDS = 7


def _contestants(steps):
    rng = np.random.default_rng(0)
    rollouts = {
        "observations": rng.random((COUNT, steps + 1, 17), np.float32),
        "actions": rng.random((COUNT, steps, 6), np.float32),
        "rewards": rng.random((COUNT, steps), np.float32),
    }
    transitions = {
        "observations": rollouts["observations"][:, :-1].reshape(-1, 17).copy(),
        "next_observations": rollouts["observations"][:, 1:].reshape(-1, 17).copy(),
        "actions": rollouts["actions"].reshape(-1, 6),
        "rewards": rollouts["rewards"].reshape(-1, 1),
        "terminations": np.zeros((COUNT * steps, 1), np.float32),
    }
    episodes = [{name: rows[k] for name, rows in rollouts.items()} for k in range(COUNT)]
    capacity = 2 * COUNT * steps
    writer = rs.create(None, keep_steps=capacity)
    buffer = cpprb.ReplayBuffer(capacity, {name: {"shape": rows.shape[1]} for name, rows in transitions.items()})
    return {
        "add_rollouts": lambda: writer.add_rollouts(**rollouts),
        "cpprb": lambda: buffer.add(**transitions),
        "add_episodes": lambda: writer.add_episodes(episodes),
    }


def _milliseconds(contestants):
    """The median of each one's turns, after three that fill the buffers."""
    times = {name: [] for name in contestants}
    for _ in range(ROUNDS + 3):
        for name, function in contestants.items():
            times[name].append(timed(function))
    return {name: 1e3 * statistics.median(values[3:]) for name, values in times.items()}


def adding():
    """Milliseconds, by the steps in a rollout."""
    return {steps: _milliseconds(_contestants(steps)) for steps in (1, 5)}
