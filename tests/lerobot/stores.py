"""Datasets with every kind of camera, for the tests of exports."""

import numpy as np

import replaystore as rs
from tests.storage.media.videos import cut, foreign_video, frames

JOINTS = ["shoulder", "elbow", "grip"]
ATTRS = {"fps": 20, "robot_type": "arm", "column_names": {"observations/state": JOINTS, "actions": JOINTS}}
# Episodes as (start, stop) in a video of 30 frames: from a keyframe, between keyframes, of one frame, and to the end.
CUTS = [(0, 7), (7, 16), (16, 17), (17, 30), (0, 30)]


def robot(path=None, attrs=ATTRS):
    """Three episodes with video, JPEG, plain pictures, depth and text. The second changes its task."""
    random = np.random.default_rng(0)
    compression = {"observations/images/top": rs.Video(), "observations/images/wrist": rs.Jpeg()}
    with rs.create(path, attrs=attrs, compression=compression) as writer:
        for k, tasks in enumerate((["lift"] * 5, ["=open", "=open", 'café,\n"hot"'], ["lift"] * 4)):
            steps = len(tasks)
            pixels = frames(steps + 1, 32, 48, start=7 * k)
            observations = {
                "state": random.normal(size=(steps + 1, 3)).astype(np.float32),
                "images": {"top": pixels, "wrist": pixels[:, ::-1], "side": pixels[:, :, ::-1]},
                "depth": {"top": random.integers(0, 1 << 16, (steps + 1, 32, 32), np.uint16)},
                "grid": random.normal(size=(steps + 1, 2, 3)).astype(np.float32),
                "sign": [f"exit {t}" for t in range(steps + 1)],
            }
            writer.add_episode(
                observations=observations,
                actions=random.normal(size=(steps, 3)).astype(np.float32),
                rewards=random.integers(0, 9, steps) / 2,
                task=tasks,
                terminated=k == 1,
                split="val" if k == 2 else "train",
                metadata={"task": tasks[0], "seed": k},
            )
        return writer.dataset()


def foreign(kinds, cuts=CUTS, fps=20):
    """For each kind of video that other programs write, episodes that keep its packets."""
    with rs.create(None, attrs={"fps": fps}) as writer:
        for kind in kinds:
            video = foreign_video(kind, frames(30, 64, 64))
            for start, stop in cuts:
                observations = {"images": {"top": cut(video, start, stop)}}
                writer.add_episode(observations=observations, actions=np.arange(start, stop), metadata={"task": kind})
        return writer.dataset()
