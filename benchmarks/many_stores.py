"""A concat against one store with the same episodes, and copies of zstd frames against `cp -r`."""

import os
import subprocess
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import replaystore as rs
from benchmarks import sharing
from benchmarks.goals import at_most, figure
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
    rows = []
    for label, make in {
        "Transitions": rs.Transitions,
        "Windows of 32 steps": partial(rs.Windows, steps=32),
        "Prioritised transitions": lambda data: rs.Prioritized(rs.Transitions(data)),
    }.items():
        few_cost, many_cost = _costs(make, one, eight, many)
        rows += [at_most(f"{label}, 8 stores: cost over one store's", few_cost, 1.3), figure("256 stores", many_cost)]
    [cost] = _costs(rs.Transitions, atari(), rs.concat(_divided("atari", atari(), 8)))
    return [
        *rows,
        at_most("Atari frames in zstd, 8 stores: cost over one store's", cost, 1.3),
        figure("256 stores: open file descriptors", descriptors),
        figure("256 stores: memory mappings", mappings),
        figure("256 stores: ms to open", 1e3 * timed(lambda: rs.concat(paths))),
        figure("256 stores: ms for a refresh that finds nothing", 1e3 * timed(sampler.refresh)),
    ]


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
        "cp": lambda: (subprocess.run(["cp", "-r", source, target], check=True), os.sync()),
        "`merge` of two halves that meet on a chunk border": lambda: rs.merge(halves["on"], target),
        "`merge` of two halves that do not": lambda: rs.merge(halves["off"], target),
        "`transform` of the rewards": lambda: rs.transform(data, lambda e: e | {"rewards": -e["rewards"]}, target),
        "`transform` of every frame": lambda: rs.transform(
            data, lambda e: e | {"observations": ~e["observations"]}, target
        ),
    }
    copied, *ours = seconds_to_write(jobs, target, rounds)
    rows = [figure("`cp -r` and `sync`: MB a second", sharing.stored_bytes(source) / copied / 1e6)]
    return rows + [
        figure(f"{name}: speed, over that", copied / s) for name, s in zip(list(jobs)[1:], ours, strict=True)
    ]
