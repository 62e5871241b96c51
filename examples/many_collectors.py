"""Collectors on dask workers each write their own store, while one learner samples all the stores as they grow.

    python examples/many_collectors.py

Part of the way through, a worker is killed. Its store keeps every committed episode, the learner goes on, and dask
runs the task on another worker, where it appends to the same store. On a real cluster, the stores must be on a file
system that the learner and the workers share. Needs the extras gym and cluster.
"""

import argparse
import os
import signal
import tempfile
import time

import numpy as np
from distributed import Client, Event, LocalCluster

import replaystore as rs


def collect(path, stop):
    """Dask runs this again if its worker dies, so it opens the store with `append`."""
    import gymnasium

    with rs.append(path) as writer:
        while not stop.is_set():
            rs.gym.collect(gymnasium.make("Pendulum-v1", max_episode_steps=50), writer, episodes=1)
            time.sleep(0.05)  # stands for a slow simulator, or a robot


class Learner:
    """Fits the next angular velocity as a linear function of the observation and the action."""

    def __init__(self, paths):
        self.paths = paths
        data = rs.concat(paths).split("train")
        while not len(data):
            time.sleep(0.05)
            data = data.refresh()
        self.sampler = rs.Transitions(data, normalize=True, seed=0)
        self.weights = np.zeros(5)

    def train(self):
        self.sampler.refresh(renormalize=True)
        for _ in range(20):
            batch = self.sampler.sample(256)
            inputs = np.column_stack([batch["observations"], batch["actions"], np.ones(256)])
            errors = inputs @ self.weights - batch["next_observations"][:, 2]
            self.weights -= 0.1 * errors @ inputs / 256
        return np.mean(errors**2)

    def train_until(self, label, episodes, futures):
        """Until each store has this many train episodes. Return how many each has."""
        while True:
            error = self.train()
            counts = np.bincount(self.sampler.data.ids % len(self.paths), minlength=len(self.paths))
            if (counts >= episodes).all():
                print(f"{label} episodes={','.join(map(str, counts))} error={error:.4f}", flush=True)
                return counts
            for future in futures:
                if future.done():
                    future.result()  # raises the collector's error
            time.sleep(0.05)


def main(folder, workers=3, episodes=20):
    paths = [os.path.join(folder, f"collector{k}.zarr") for k in range(workers)]
    for path in paths:
        rs.create(path).close()  # empty, so that the learner can open them before any collector starts
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    # Each worker has a spare thread, for the task of one that dies.
    with LocalCluster(n_workers=workers, threads_per_worker=2, **loopback) as cluster, Client(cluster) as client:
        stop = Event()
        victim = client.submit(os.getpid, workers=[0], pure=False).result()
        futures = [
            client.submit(collect, path, stop, workers=[k], allow_other_workers=True) for k, path in enumerate(paths)
        ]
        learner = Learner(paths)
        learner.train_until("started", episodes, futures)
        os.kill(victim, signal.SIGKILL)
        at_death = len(rs.open(paths[0]).split("train"))
        learner.train_until("restarted", at_death + episodes, futures)
        stop.set()
        client.gather(futures)
    print(f"intact={all(rs.verify(path).ok for path in paths)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="where the stores are kept; by default they are temporary")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=20, help="from each worker before the kill, and again after it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.folder or temporary, arguments.workers, arguments.episodes)
