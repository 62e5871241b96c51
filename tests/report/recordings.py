from functools import cache

import ale_py
import gymnasium
import gymnasium_robotics
import numpy as np

import replaystore as rs

gymnasium.register_envs(ale_py)
gymnasium.register_envs(gymnasium_robotics)

MARKUP = "\"'></script></title><img src=x onerror=alert(1)><i id=planted>{{7*7}}$\\oops$"


@cache
def recorded(env_id, episodes=20, seed=0):
    with rs.create(None) as writer, gymnasium.make(env_id) as env:
        rs.gym.collect(env, writer, episodes=episodes, seed=seed)
        return writer.dataset()


def stored(episodes, path=None, **options):
    with rs.create(path, **options) as writer:
        writer.add_episodes(episodes)
        return writer.dataset()


def filmed(seed, steps=40, shape=(24, 32, 3)):
    """An episode of a camera with noise, as every real one has."""
    rng = np.random.default_rng(seed)
    return {
        "observations": {"camera": rng.integers(0, 256, (steps + 1, *shape), np.uint8)},
        "actions": rng.normal(size=(steps, 2)),
        "rewards": rng.normal(size=steps),
    }
