"""A store that the first release wrote opens whole, and gives the same seeded batches, in every later one.

`write` shows how format_1.zarr was made. Neither that store nor the values pinned here may ever change.
"""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import replaystore as rs
from replaystore._nesting import flatten
from replaystore.schema import DTYPES
from tests.helpers import assert_same

STORE = Path(__file__).with_name("format_1.zarr")
IDS = [k for k in range(20, 40) if k != 33]


def episode(k):
    steps = 3 + k % 5
    states = np.arange(steps + (k % 4 != 1)) + 10 * k
    observations = {
        "achieved_goal": (states[:, None] % 7).astype(np.float32),
        "desired_goal": np.full((len(states), 1), k % 7, np.float32),
        "left cam": (states[:, None, None] + np.arange(1024).reshape(32, 32) // 64).astype(np.uint8),
    }
    return {
        "observations": observations,
        "state": states / 8,
        "actions": {dtype: (np.arange(steps) + k % 3).astype(dtype) for dtype in DTYPES},
        "rewards": np.arange(steps) / 4 - k,
        "terminated": k % 2 == 1,
        "resumed": k % 3 == 0,
        "split": "test" if k % 9 == 0 else None,
        "metadata": {"task": f"töö {k}"} if k % 2 else {},
    }


def write(path):
    options = {"val_fraction": 0.25, "split_seed": 7, "state_fields": ["state"], "dtypes": {"state": "float64"}}
    with rs.create(path, keep_steps=100, attrs={"description": "Every feature."}, **options) as writer:
        for k in range(40):
            writer.add_episode(**episode(k))
        writer.delete([33])
        writer.save_stats("frozen", writer.dataset().stats("rewards", quantiles=[0.5]))


def test_it_opens_whole():
    data = rs.open(STORE)
    assert (data.ids.tolist(), data.version, data.attrs) == (IDS, 42, {"description": "Every feature."})
    for k, found in zip(IDS, data, strict=True):
        assert found.pop("metadata") == episode(k)["metadata"]
        assert_same(
            found | {"split": None},
            {key: value for key, value in episode(k).items() if key != "metadata"} | {"split": None},
        )
    assert [data.split(name).ids.tolist() for name in ("val", "test")] == [[23, 25, 30, 32], [27, 36]]
    assert data.fingerprint == "262a368bedb32cf6362d30c329230ae4"
    assert rs.open(STORE, version=40).ids.tolist() == list(range(20, 40))
    assert data.stored_stats() == data.split("train").stats()
    assert data.stored_stats("frozen")["rewards"].quantile(0.5) == np.median(
        np.concatenate([e["rewards"] for e in data])
    )
    assert rs.verify(STORE).ok
    assert zarr.open_group(STORE, mode="r")["rewards"][-7:].tolist() == episode(39)["rewards"].tolist()


def test_it_takes_more_episodes(tmp_path):
    shutil.copytree(STORE, tmp_path / "copy")
    with rs.append(tmp_path / "copy") as writer:
        assert writer.add_episode(**episode(40)) == 40
    assert rs.verify(tmp_path / "copy").ok


def reached(achieved, goal, info):
    return (achieved == goal).all(-1)


def transitions(data):
    hindsight = rs.Hindsight(reached, terminated_fn=reached, strategy={"future": 2, "episode": 1, "random": 1})
    return rs.Transitions(data, n_step=2, gamma=0.5, history=2, hindsight=hindsight, seed=0)


def windows(data):
    return rs.Windows(data, steps=3, pad=(1, 1), goals={"goals": rs.Goals("geometric", discount=0.5)}, seed=1)


DRAWS = {
    "sample": lambda data: transitions(data).sample(32),
    "take": lambda data: transitions(data).take(range(32)),
    "epoch": lambda data: next(windows(data).epoch(32)),
    "rank": lambda data: next(windows(data).batches(32, rank=1, world_size=2)),
    "blocks": lambda data: next(windows(data).epoch(32, shuffle="blocks", block_items=4, pool_blocks=3)),
    "priorities": lambda data: rs.Prioritized(windows(data)).sample(32),
    "mix": lambda data: rs.Mix([windows(data), windows(data.split("val"))], [1, 2], seed=2).sample(32),
    "partition": lambda data: windows(data.partition({"a": 0.5, "b": 0.5}, seed=3)["a"]).sample(32),
}
DIGESTS = {
    "sample": "e29f50f5e8c0b8b8",
    "take": "036dcd93db0bf7c6",
    "epoch": "e90ec176c19cf1f5",
    "rank": "67d8e04996cb968a",
    "blocks": "862384de9c256e31",
    "priorities": "3a23ddfe3a4effb7",
    "mix": "06686ea78d58270e",
    "partition": "7aed49690f0af121",
}


def digest(batch):
    return hashlib.sha256(
        repr([(k, v.dtype.name, v.tolist()) for k, v in sorted(flatten(batch).items())]).encode()
    ).hexdigest()[:16]


@pytest.mark.parametrize("name", DRAWS)
def test_it_gives_the_same_seeded_batches(name):
    assert digest(DRAWS[name](rs.open(STORE))) == DIGESTS[name]
