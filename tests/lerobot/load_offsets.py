"""Run by LeRobot's Python, as `load_offsets.py FOLDER OFFSETS OUT`: saves every item, with `delta_timestamps`."""

import json
import sys
from pathlib import Path

import numpy as np


def main(folder, offsets, out):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    fps = json.loads(Path(folder, "meta/info.json").read_text())["fps"]
    seconds = {key: [step / fps for step in steps] for key, steps in json.loads(offsets).items()}
    dataset = LeRobotDataset("local/export", root=folder, delta_timestamps=seconds)
    items = []
    for index in range(len(dataset)):
        item = {key: np.array(value) for key, value in dataset[index].items()}
        for key in dataset.meta.video_keys:  # every eighth pixel each way
            item[key] = np.moveaxis(item[key][..., ::8, ::8] * 255, -3, -1).round().astype(np.uint8)
        items.append(item)
    np.savez(out, **{key: np.array([item[key] for item in items]) for key in items[0]})


if __name__ == "__main__":
    main(*sys.argv[1:])
