"""`Steps` and `Sequences`, beside `Windows` that read the same rows."""

from functools import partial

import replaystore as rs
from benchmarks import recordings
from benchmarks.goals import at_most, figure
from benchmarks.timing import microseconds

FIELDS = ["observations", "actions", "rewards"]


def _rows(label, size, sampler, windows):
    calls = {"ours": partial(sampler.sample, size), "windows": partial(windows.sample, size)}
    times = microseconds(calls, rounds=15, turn=0.08)
    return [figure(f"{label}: µs", times["ours"]), at_most("Over `Windows`", times["ours"] / times["windows"], 1)]


def _sequences(label, data, steps):
    sequences = rs.Sequences(data, steps=steps, fields=FIELDS, seed=0)
    return _rows(label, 16, sequences, rs.Windows(data, steps=steps, fields=FIELDS, seed=0))


def cost():
    long, short = recordings.half_cheetah(), recordings.fetch_reach()
    offsets = {"observations": [-1, 0], "actions": range(16)}
    steps = rs.Steps(long, offsets=offsets, fields=list(offsets), seed=0)
    positions = {"observations": [0, 1], "actions": range(1, 17)}
    windows = rs.Windows(long, steps=17, pad=(1, 15), fields=positions, seed=0)
    return [
        *_rows("`Steps`, 256 of 2 states and 16 actions", 256, steps, windows),
        *_sequences("`Sequences`, 16 of 64 rows, in episodes of 1,000 steps", long, 64),
        *_sequences("`Sequences`, 16 of 48 rows, in episodes of 50 steps", short, 48),
    ]
