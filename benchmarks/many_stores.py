"""A concat against one store with the same episodes, and copies of zstd frames against `cp -r`."""

import os
import subprocess
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import replaystore as rs
from benchmarks.recordings import DATA, atari, half_cheetah, kept
from benchmarks.timing import seconds_per_call, seconds_to_write, timed

BATCH = 256


def _divided(name, data, count):
    """The paths of `count` stores that together hold the episodes of `data`, in order."""
    for k, positions in enumerate(np.array_split(np.arange(len(data)), count)):
        kept(f"{name}_of_{count}/{k}", data[positions].save)
    return [DATA / f"{name}_of_{count}/{k}.zarr" for k in range(count)]


def _costs(make, *datasets):
    """For each dataset after the first, the cost of a batch over the first's."""
    samplers = {k: partial(make(data).sample, BATCH) for k, data in enumerate(datasets)}
    one, *others = seconds_per_call(samplers, rounds=9, turn=0.08).values()
    return [seconds / one for seconds in others]


def _resources():
    return np.array([len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count(str(DATA.resolve()))])


def sampling():
    one = half_cheetah()
    eight = rs.concat(_divided("half_cheetah", one, 8))
    paths = _divided("half_cheetah", one, 256)
    rs.Transitions(eight).sample(BATCH)  # so that what the kernels open is not counted
    before = _resources()
    many = rs.concat(paths)
    sampler = rs.Transitions(many)
    sampler.sample(BATCH)
    descriptors, mappings = (_resources() - before).tolist()
    costs = {8: {}, 256: {}}
    for label, make in {
        "transitions": rs.Transitions,
        "windows of 32": partial(rs.Windows, steps=32),
        "prioritised": lambda data: rs.Prioritized(rs.Transitions(data)),
    }.items():
        costs[8][label], costs[256][label] = _costs(make, one, eight, many)
    [costs[8]["Atari"]] = _costs(rs.Transitions, atari(), rs.concat(_divided("atari", atari(), 8)))
    return {
        "cost over one store": costs,
        "descriptors of 256": descriptors,
        "mappings of 256": mappings,
        "ms to open 256": 1e3 * timed(lambda: rs.concat(paths)),
        "ms for an idle refresh of 256": 1e3 * timed(sampler.refresh),
    }


def copying(rounds=3):
    warnings.simplefilter("ignore")  # `merge` may find episodes that repeat
    data = atari()
    source, target = DATA / "atari.zarr", DATA / "atari_target"
    totals = np.cumsum(data.lengths + 1)
    halves = {}
    for label, is_aligned in (("on", True), ("off", False)):  # a chunk holds four frames
        cut = 1 + int(np.flatnonzero(((totals % 4 == 0) == is_aligned) & (totals > totals[-1] / 2))[0])
        halves[label] = [kept(f"atari_{label}_{k}", half.save) for k, half in enumerate((data[:cut], data[cut:]))]
    jobs = {
        "cp and sync": lambda: (subprocess.run(["cp", "-r", source, target], check=True), os.sync()),
        "merge, aligned": lambda: rs.merge(halves["on"], target),
        "merge, not aligned": lambda: rs.merge(halves["off"], target),
        "transform of rewards": lambda: rs.transform(data, lambda e: e | {"rewards": -e["rewards"]}, target),
        "transform of frames": lambda: rs.transform(data, lambda e: e | {"observations": ~e["observations"]}, target),
    }
    return seconds_to_write(jobs, target, rounds)
