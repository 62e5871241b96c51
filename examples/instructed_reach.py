"""Behaviour cloning from pixels and an instruction, once from a lossless store and once from each video copy of it.

    MUJOCO_GL=osmesa python examples/instructed_reach.py
    MUJOCO_GL=osmesa python examples/instructed_reach.py --copies video:codec=av1 jpeg

Shows `Recorder`, `save(compression=)` and `metadata=`. Needs the extras robotics, torch and video, and OpenGL: without
a display, Debian's libosmesa6.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import mujoco
import numpy as np
import torch
from torch import nn

import replaystore as rs

TASKS = [f"go to the {colour} block" for colour in ("red", "green", "blue")]
STEPS = 10
SCENE = """
<mujoco>
  <option timestep="0.01" integrator="implicitfast"/>
  <visual><quality shadowsize="0" offsamples="0" numslices="8" numstacks="4" numquads="1"/></visual>
  <default><geom type="box" size=".035 .035 .01" contype="0"/><velocity kv="100" ctrlrange="-1 1"/></default>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" rgb1=".3 .25 .2" rgb2=".4 .35 .3" width="64" height="64"/>
    <material name="tiles" texture="tiles" texrepeat="5 5"/>
  </asset>
  <worldbody>
    <light pos=".3 .3 1" dir="-.3 -.3 -1" directional="true"/>
    <camera pos="0 0 1.2" fovy="30"/>
    <geom type="plane" size=".4 .4 .1" material="tiles"/>
    <body mocap="true"><geom rgba=".8 .2 .2 1"/></body>
    <body mocap="true"><geom rgba=".2 .7 .2 1"/></body>
    <body mocap="true"><geom rgba=".2 .3 .8 1"/></body>
    <body pos="0 0 .03">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <geom type="sphere" size=".02" mass="1" rgba="1 1 1 1"/>
    </body>
  </worldbody>
  <actuator><velocity joint="x"/><velocity joint="y"/></actuator>
</mujoco>
"""


class Table:
    """A ball among three blocks, seen from above at about 1 cm a pixel. An action is its velocity for 0.1 s."""

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(SCENE)
        self.state = mujoco.MjData(self.model)
        self.renderer = mujoco.Renderer(self.model, 64, 64)

    def reset(self, rng):
        places = np.zeros((4, 2))
        while any(np.linalg.norm(a - b) < 0.1 for a, b in itertools.combinations(places, 2)):
            places = rng.uniform(-0.25, 0.25, (4, 2))
        mujoco.mj_resetData(self.model, self.state)
        self.state.qpos = places[0]
        self.state.mocap_pos[:, :2] = places[1:]
        self.task = TASKS[rng.integers(3)]
        return self.step([0, 0])

    def step(self, action):
        self.state.ctrl = action
        mujoco.mj_step(self.model, self.state, 10)
        mujoco.mj_forward(self.model, self.state)  # or the picture would lag the state
        self.renderer.update_scene(self.state, camera=0)
        return self.renderer.render()

    def offset(self):
        """From the ball to the block that the task names, in metres. Only the expert and the score see it."""
        return self.state.mocap_pos[TASKS.index(self.task), :2] - self.state.qpos


class Policy(nn.Module):
    """Picks two points in the picture, as the instruction directs, and moves by their difference."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 8, 4, 2), nn.ReLU(), nn.Conv2d(16, 16, 1))
        self.film = nn.Embedding(len(TASKS), 2 * 16)
        self.heatmaps = nn.Conv2d(16, 2, 1)
        axis = torch.linspace(-1.8, 1.8, 16)
        self.grid = torch.stack(torch.meshgrid(axis, -axis, indexing="xy"), -1).flatten(0, 1)  # x is right, y is up

    def forward(self, frames, tasks):
        features = self.features(frames.permute(0, 3, 1, 2) / 64 - 1.5)
        scale, shift = self.film(torch.tensor([TASKS.index(task) for task in tasks]))[..., None, None].chunk(2, 1)
        heatmaps = self.heatmaps(torch.relu(features * (1 + scale) + shift))
        keypoints = heatmaps.flatten(2).softmax(-1) @ self.grid  # a spatial softmax
        return keypoints[:, 0] - keypoints[:, 1]


def record(table, path, episodes, rng):
    """The expert's actions are taken with noise, so that the data also shows how to correct a miss."""
    with rs.create(path, val_fraction=0, attrs={"fps": 10}, sync=False) as writer, rs.Recorder(writer) as recorder:
        for _ in range(episodes):
            frame = table.reset(rng)
            recorder.reset(frame, metadata={"task": table.task})
            for step in range(1, STEPS + 1):
                expert = np.float32(6 * table.offset())
                action = np.clip(expert + rng.normal(0, 0.2, 2), -1, 1)
                frame = table.step(action)
                recorder.step(action, -np.linalg.norm(table.offset()), frame, truncated=step == STEPS, expert=expert)
    return rs.open(path)


def train(data, updates, seed):
    """For one seed, every store gives the same first weights and the same order of items."""
    torch.manual_seed(seed)
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, updates, pct_start=0.1)
    sampler = rs.Transitions(data, fields=["observations", "expert"], metadata=["task"], seed=seed)
    for batch in itertools.islice(rs.torch.loader(sampler, 16), updates):
        actions = policy(batch["observations"], batch["metadata"]["task"])
        optimizer.zero_grad()
        nn.functional.mse_loss(actions, batch["expert"]).backward()
        optimizer.step()
        schedule.step()
    return policy


@torch.no_grad()
def score(table, policy, episodes, seed, shuffled=False):
    """How far from its block the ball ends, on the simulator's own frames. `shuffled` gives random instructions."""
    rng = np.random.default_rng([seed, 1])  # other layouts than the recorded ones
    distances = np.zeros(episodes)
    for episode, random_task in enumerate(rng.choice(TASKS, episodes)):
        frame = table.reset(rng)
        for _ in range(STEPS):
            action = policy(torch.from_numpy(frame[None]), [random_task if shuffled else table.task])
            frame = table.step(action[0].numpy())
        distances[episode] = 1000 * np.linalg.norm(table.offset())
    return f"success={np.mean(distances < 10):.2f} median_mm={np.median(distances):.1f}"


def psnr(data, original):
    errors = [np.square(a["observations"] / 255 - b["observations"] / 255) for a, b in zip(data, original, strict=True)]
    return -10 * np.log10(np.mean(errors))


def megabytes(path):
    """On disk: a store's files can be sparse."""
    return sum(512 * file.stat().st_blocks for file in path.rglob("*") if file.is_file()) / 1e6


def main(seed, copies, episodes, updates, test_episodes):
    torch.set_num_threads(1)
    table = Table()
    with table.renderer, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lossless.zarr")
        lossless = record(table, path, episodes, np.random.default_rng(seed))
        policy = train(lossless, updates, seed)
        print(f"lossless {score(table, policy, test_episodes, seed)} megabytes={megabytes(path):.2f}", flush=True)
        print(f"shuffled {score(table, policy, test_episodes, seed, shuffled=True)}", flush=True)

        for number, compression in enumerate(copies):
            path = Path(folder, f"copy{number}.zarr")
            lossless.save(path, compression=compression)  # "video" is rs.Video()
            copy = rs.open(path)
            result = score(table, train(copy, updates, seed), test_episodes, seed)
            print(f"{compression} {result} megabytes={megabytes(path):.2f} psnr={psnr(copy, lossless):.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--copies", nargs="*", default=["video", "video:crf=40"])
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--updates", type=int, default=800)
    parser.add_argument("--test-episodes", type=int, default=100)
    main(**vars(parser.parse_args()))
