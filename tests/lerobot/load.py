"""Run by LeRobot's Python, as `load.py FOLDER BACKEND OUT`: iterates a dataset, and saves all that it gives."""

import sys

import numpy as np


def main(folder, backend, out):
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/export", root=folder, video_backend=backend)
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()  # so that it has to seek
    items = [None] * len(order)
    for index in order:
        items[index] = item = dataset[index]
        for key in dataset.meta.camera_keys:
            if item[key].shape[0] == 3:
                item[key] = (item[key] * 255).round().to(torch.uint8)
            item[key] = item[key].permute(1, 2, 0)
    arrays = {key: np.array([np.asarray(item[key]) for item in items]) for key in items[0]}

    windows = {key: [-1 / dataset.fps, 0] for key in ["action", *dataset.meta.video_keys]}
    dataset = LeRobotDataset("local/export", root=folder, video_backend=backend, delta_timestamps=windows)
    arrays["first action window"] = next(iter(torch.utils.data.DataLoader(dataset, batch_size=2)))["action"].numpy()
    np.savez(out, fps=dataset.fps, action_mean=dataset.meta.stats["action"]["mean"], **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
