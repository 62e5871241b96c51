import numpy as np

import replaystore as rs


def episode(seed, steps=None, **changes):
    rng = np.random.default_rng(seed)
    steps = steps or int(rng.integers(1, 9))
    return {
        "observations": {
            "pose": rng.normal(size=(steps + 1, 3)).astype(np.float32),
            "camera": rng.integers(0, 4, (steps + 1, 20, 20, 3), np.uint8),
        },
        "actions": rng.normal(size=steps),
        "rewards": rng.normal(size=steps),
        "terminated": seed % 2 == 0,
        "metadata": {"seed": seed},
    } | changes


def store(path, episodes, **options):
    with rs.create(path, sync=False, **options) as writer:
        writer.add_episodes(episodes)
    return rs.open(path)
