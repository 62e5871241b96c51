"""What an edit costs, and what many of them cost a reader."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import replaystore as rs
from benchmarks.recordings import DATA
from benchmarks.timing import microseconds, timed
from replaystore.dataset import core_of
from replaystore.dataset.bulk import EpisodeArrays

EPISODES = 100_000
STEPS = 4


def _store(path, count):
    rng = np.random.default_rng(0)
    rows = {
        "observations": rng.random((count * (STEPS + 1), 3), np.float32),
        "actions": rng.random((count * STEPS, 1), np.float32),
        "rewards": rng.random(count * STEPS),
    }
    with rs.create(path, sync=False) as writer:
        core_of(writer).add_arrays(EpisodeArrays(rows, np.full(count, STEPS), np.ones(count, np.int64)))
    return path


def _bytes_written():
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def _edit_costs(path):
    """For each edit, the median milliseconds of 20, with syncing, and the most kilobytes that one wrote."""
    writer = rs.append(path)
    writer.update_attrs({"synced": True})  # the first synced commit syncs every file
    names = ["actions", "torques"]
    edits = {
        "update": lambda k: writer.update(k, {"task": "wipe"}, split="test"),
        "trim": lambda k: writer.trim(k, 1, 3),
        "rename_field": lambda k: writer.rename_field(names[k % 2], names[1 - k % 2]),
    }
    costs = {}
    for name, edit in edits.items():
        seconds, sizes = [], []
        for k in range(20):
            before = _bytes_written()
            seconds.append(timed(partial(edit, k)))
            sizes.append(_bytes_written() - before)
        costs[name] = {"ms": statistics.median(seconds) * 1e3, "kB": max(sizes) / 1e3}
    return costs


def _first_batch(path):
    return rs.Transitions(rs.open(path).split("train"), seed=0).sample(256)


def run():
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        costs = {count: _edit_costs(_store(Path(folder, str(count)), count)) for count in (100, EPISODES)}
        paths = {name: _store(Path(folder, name), EPISODES) for name in ("plain", "updates", "trims")}
        with rs.append(paths["updates"], sync=False) as updater, rs.append(paths["trims"], sync=False) as trimmer:
            for ids in np.split(np.random.default_rng(0).permutation(EPISODES), 50):
                updater.update(ids, {"task": "wipe"}, terminated=False)
                trimmer.trim(ids, 1)
        samplers = {name: rs.Transitions(rs.open(path), seed=0) for name, path in paths.items()}
        uses = {
            "open": {name: partial(rs.open, path) for name, path in paths.items()},
            "first batch": {name: partial(_first_batch, path) for name, path in paths.items()},
            "sample": {name: partial(sampler.sample, 256) for name, sampler in samplers.items()},
        }
        return costs | {use: microseconds(contestants, rounds=9, turn=0.05) for use, contestants in uses.items()}
