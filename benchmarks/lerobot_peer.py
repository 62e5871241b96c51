"""LeRobot's side of benchmarks/video.py. It runs in LeRobot's own environment, and does not import replaystore.

lerobot_peer.py write FRAMES.npy N ROOT    record the frames as N episodes, with LeRobot's default settings
lerobot_peer.py repeat ROOT TIMES NEW      join copies of a dataset
lerobot_peer.py load ROOT                  for each number of seconds on stdin, print the items loaded a second
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERA, FPS, BATCH = "observation.images.top", 30, 32


def write(frames, episodes, root):
    frames = np.load(frames)
    joints = {"dtype": "float32", "shape": (6,), "names": None}
    camera = {"dtype": "video", "shape": frames.shape[1:], "names": ["height", "width", "channels"]}
    features = {CAMERA: camera, "observation.state": joints, "action": joints}
    dataset = LeRobotDataset.create("local/small", FPS, features, root)
    rng = np.random.default_rng(0)
    for episode in np.array_split(frames, int(episodes)):
        for frame in episode:
            state, action = rng.random((2, 6), np.float32)
            dataset.add_frame({CAMERA: frame, "observation.state": state, "action": action, "task": "move"})
        dataset.save_episode()
    dataset.finalize()


def repeat(root, times, new):
    names, roots = ["local/small"] * int(times), [Path(root)] * int(times)
    aggregate_datasets(names, "local/large", roots, Path(new), video_files_size_in_mb=50)  # joining is quadratic


def load(root):
    offsets = {CAMERA: [-1 / FPS, 0], "observation.state": [-1 / FPS, 0], "action": [k / FPS for k in range(16)]}
    dataset = LeRobotDataset("local/small", root, delta_timestamps=offsets, return_uint8=True)
    endless = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**8)
    loader = torch.utils.data.DataLoader(dataset, BATCH, sampler=endless, num_workers=2)
    batches = iter(loader)
    for line in sys.stdin:
        for _ in range(2 * loader.prefetch_factor + 2):  # use up what was read ahead during the others' turns
            next(batches)
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < float(line) or count % 2:  # the workers finish in pairs
            next(batches)
            count += 1
        print(count * BATCH / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    {"write": write, "repeat": repeat, "load": load}[sys.argv[1]](*sys.argv[2:])
