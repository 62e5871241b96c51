"""`Steps` and `Sequences`, beside `Windows` that read the same rows."""

from functools import partial

import replaystore as rs
from benchmarks import recordings
from benchmarks.timing import microseconds

FIELDS = ["observations", "actions", "rewards"]


def _times(size, sampler, windows):
    calls = {"ours": partial(sampler.sample, size), "windows": partial(windows.sample, size)}
    return microseconds(calls, rounds=15, turn=0.08)


def _sequences(data, steps):
    sequences = rs.Sequences(data, steps=steps, fields=FIELDS, seed=0)
    return _times(16, sequences, rs.Windows(data, steps=steps, fields=FIELDS, seed=0))


def cost():
    long, short = recordings.half_cheetah(), recordings.fetch_reach()
    offsets = {"observations": [-1, 0], "actions": range(16)}
    steps = rs.Steps(long, offsets=offsets, fields=list(offsets), seed=0)
    positions = {"observations": [0, 1], "actions": range(1, 17)}
    windows = rs.Windows(long, steps=17, pad=(1, 15), fields=positions, seed=0)
    return {
        "256 steps of 2 states and 16 actions": _times(256, steps, windows),
        "16 sequences of 64, in episodes of 1,000": _sequences(long, 64),
        "16 sequences of 48, in episodes of 50": _sequences(short, 48),
    }
