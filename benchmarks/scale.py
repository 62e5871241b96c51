"""How costs grow with the number of episodes, and how long a process takes to start."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import replaystore as rs
from benchmarks import recordings
from benchmarks.timing import microseconds, timed
from replaystore.dataset import core_of
from replaystore.transfer.copying import add_stored
from replaystore.views.splits import split_of


def short_episode(episode, t):
    """Four steps of three joints."""
    cut = {name: episode[name][t : t + 4] for name in ("actions", "rewards")}
    return cut | {"observations": episode["observations"][t : t + 5, :3], "actions": cut["actions"][:, :1]}


def many(count):
    def make(path):
        episode, sample = recordings.half_cheetah()[0], rs.create(None)
        sample.add_episodes(short_episode(episode, t) for t in range(996))
        view = sample.dataset()._view
        stored = [e._replace(blocks={k: list(v) for k, v in e.blocks.items()}) for e, _, _ in view.stored_episodes()]
        with rs.create(path, sync=False) as writer:  # in stored form, which skips the checks of add_episodes
            items = ((e, k, split_of(k, 0.1, 0)) for k, e in zip(range(count), itertools.cycle(stored)))
            add_stored(core_of(writer).store, view.fields.values(), items)

    return recordings.kept(f"short_{count}", make)


def growth():
    """Median microseconds to append a short episode, unsynced, and to refresh a sampler after that."""
    episode = short_episode(recordings.half_cheetah()[0], 0)
    with tempfile.TemporaryDirectory(dir=recordings.DATA) as folder:
        sides, times = {}, {}
        for count in (100, 100_000):
            many(count).save(Path(folder, str(count)))
            writer = rs.append(Path(folder, str(count)), sync=False)
            sides[count] = writer, rs.Transitions(rs.open(writer.path).split("train"))
        os.sync()
        for _, (count, (writer, sampler)) in itertools.product(range(100), sides.items()):
            times.setdefault(f"append at {count}", []).append(timed(partial(writer.add_episode, **episode)))
            times.setdefault(f"refresh at {count}", []).append(timed(sampler.refresh))
    return {name: statistics.median(values) * 1e6 for name, values in times.items()}


_OPENING = """
import json, re, sys, time
import replaystore as rs
rs.Transitions(rs.open(sys.argv[1]).split("train")).sample(1)
start = time.perf_counter()
sampler = rs.Transitions(rs.open(sys.argv[2]).split("train"))
seconds, peak = time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps({"seconds": seconds, "megabytes": int(peak) * 1024 / 1e6}))
"""


def ten_million():
    """Opening and building a sampler in a new process, with its peak memory; then sample(256) in microseconds."""
    small, large = many(100), many(10_000_000)
    command = [sys.executable, "-c", _OPENING, *(data._view.snapshot.source.location for data in (small, large))]
    runs = [json.loads(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(3)]
    samplers = {"sample at 100": rs.Transitions(small), "sample at 10 million": rs.Transitions(large)}
    for _ in samplers["sample at 10 million"].epoch(1 << 16, shuffle=False):  # warm
        pass
    opening = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    return opening | microseconds({name: partial(sampler.sample, 256) for name, sampler in samplers.items()})


def start_up():
    """Median seconds for a whole process, with kernels and bytecode cached."""
    path = recordings.half_cheetah()._view.snapshot.source.location
    first = f"import os, replaystore as rs; rs.Transitions(rs.open({path!r}), normalize=True).sample(256); os._exit(0)"
    commands = {
        "first batch": [sys.executable, "-c", first],
        "--help": [Path(sys.executable).with_name("replaystore"), "--help"],
    }
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    run = partial(subprocess.run, capture_output=True, check=True, env=environment)
    return {
        name: float(np.median([timed(partial(run, command)) for _ in range(7)])) for name, command in commands.items()
    }
