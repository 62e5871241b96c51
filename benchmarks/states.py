"""Warm sampling of state vectors, beside buffers that hold the same transitions in RAM. Results are microseconds."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

import replaystore as rs
from benchmarks import floor, peers, recordings
from benchmarks.timing import microseconds, timed

SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)


def ours(size, kind, data, label="", **options):
    return {
        f"replaystore sample{label}": partial(kind(data, seed=0, **options).sample, size),
        f"replaystore batches{label}": kind(data, seed=0, **options).batches(size).__next__,
    }


def at(size, samplers):
    return {name: partial(sample, size) for name, sample in samplers.items()}


def rows_of(flat, observations, actions, rewards):
    rewards64 = flat["rewards"].astype(np.float64)
    return [(flat["observations"], observations), (flat["actions"], actions), (rewards64, rewards)]


def transitions():
    data = recordings.half_cheetah()
    flat = recordings.in_memory(data)
    others = {
        "NumPy a[idx]": peers.numpy_indexing(flat),
        "cpprb": peers.cpprb_buffer(flat).sample,
        "Stable-Baselines3": peers.stable_baselines(flat),
        "TorchRL": peers.torchrl_buffer(flat),
        "flashbax": peers.flashbax_buffer(flat, 2),
        "d3rlpy": peers.d3rlpy_dataset(flat).sample_transition_batch,
    }
    results = {}
    for size in SIZES:
        contestants = ours(size, rs.Transitions, data) | at(size, others)
        contestants["floor"] = floor.copying(rows_of(flat, 2, 1, 1), size)
        if size == 256:
            contestants |= ours(size, rs.Transitions, data, ", normalised", normalize=True)
            alone, rng = rs.Transitions(data), np.random.default_rng(0)
            contestants["replaystore take"] = lambda s=alone, rng=rng: s.take(rng.integers(len(s), size=256))
        results[size] = microseconds(contestants, **({"rounds": 21} if size == 256 else {"rounds": 5, "turn": 0.06}))
    results[256] |= after_an_episode(data, flat)
    return results


def after_an_episode(data, flat, rounds=15, turn=8):
    """The median time of the first batch of 256 after an episode was added. Adding and refreshing are not timed."""
    episode, buffer = data[0], peers.cpprb_buffer(flat)
    rows = {name: flat[name][: len(episode["rewards"])] for name in peers.FIVE}
    with tempfile.TemporaryDirectory(dir=recordings.DATA) as folder:
        data.save(Path(folder, "copy"))
        with rs.append(Path(folder, "copy"), sync=False) as writer:
            sampler = rs.Transitions(rs.open(writer.path), seed=0)
            for _ in sampler.epoch(1 << 16, shuffle=False):  # warm
                pass

            def append_and_refresh():
                writer.add_episode(**{name: episode[name] for name in data.fields})
                sampler.refresh()

            contestants = {
                "replaystore after refresh": (append_and_refresh, partial(sampler.sample, 256)),
                "cpprb after add": (partial(buffer.add, **rows), partial(buffer.sample, 256)),
                "cpprb after refresh": (append_and_refresh, partial(buffer.sample, 256)),  # with caches as cold
            }
            times = {name: [] for name in contestants}
            for _ in range(rounds):
                for name, (add, sample) in contestants.items():
                    for _ in range(turn):
                        add()
                        times[name].append(timed(sample))
    return {name: statistics.median(values) * 1e6 for name, values in times.items()}


def three_steps():
    data = recordings.half_cheetah()
    flat = recordings.in_memory(data)
    others = {
        "cpprb": peers.cpprb_n_step(flat, 3),
        "Stable-Baselines3": peers.stable_baselines(flat, 3),
        "d3rlpy": peers.d3rlpy_dataset(flat, 3).sample_transition_batch,
    }
    bare = floor.copying([*rows_of(flat, 1, 1, 3), (flat["observations"][3:], 1)], 256)
    return microseconds(ours(256, rs.Transitions, data, n_step=3) | at(256, others) | {"floor": bare})


def hindsight():
    import gymnasium_robotics

    gymnasium.register_envs(gymnasium_robotics)
    data, make_env = recordings.fetch_reach(), partial(gymnasium.make, "FetchReach-v4")
    flat, reward_fn = recordings.in_memory(data), make_env().unwrapped.compute_reward
    others = {
        "Stable-Baselines3": peers.stable_baselines_hindsight(flat, make_env),
        "TorchRL": peers.torchrl_hindsight(flat),
    }
    observed = [(flat[name], 2) for name in data.fields if name.startswith("observations/")]
    goals = (flat["observations/achieved_goal"][20:], 1)
    bare = floor.copying([*observed, goals, (flat["actions"], 1), (flat["rewards"].astype(np.float64), 1)], 256)
    fields = ["observations", "actions", "rewards"]
    contestants = ours(256, rs.Transitions, data, hindsight=rs.Hindsight(reward_fn), fields=fields)
    ending = rs.Hindsight(reward_fn, terminated_fn=lambda *arguments: reward_fn(*arguments) == 0)  # at the goal
    contestants["replaystore with terminated_fn"] = partial(
        rs.Transitions(data, hindsight=ending, fields=fields, seed=0).sample, 256
    )
    return microseconds(contestants | at(256, others) | {"floor": bare})


def windows():
    data = recordings.half_cheetah()
    flat = recordings.in_memory(data)
    with tempfile.TemporaryDirectory() as folder:
        others = {
            "TorchRL": peers.torchrl_windows(flat, 64),
            "d3rlpy": partial(peers.d3rlpy_dataset(flat).sample_trajectory_batch, length=64),
            "Minari": peers.minari_windows(folder, data, 64),
            "flashbax": peers.flashbax_buffer(flat, 64),
        }
        bare = floor.copying(rows_of(flat, 64, 63, 63), 64)
        return microseconds(ours(64, rs.Windows, data, steps=63) | at(64, others) | {"floor": bare})


def priorities():
    data = recordings.half_cheetah()
    flat, errors = recordings.in_memory(data), np.random.default_rng(0).exponential(size=256)
    sampler, buffer = rs.Prioritized(rs.Transitions(data, seed=0)), peers.cpprb_buffer(flat, prioritized=True)
    contestants = {
        "replaystore sample": lambda: sampler.update(sampler.sample(256), errors),
        "cpprb": lambda: buffer.update_priorities(buffer.sample(256, beta=0.4)["indexes"], errors),
        "floor": floor.copying(rows_of(flat, 2, 1, 1), 256),
    }
    return microseconds(contestants)
