"""Batches with `rs.deltas`, beside the same batches without."""

from functools import partial

import replaystore as rs
from benchmarks import recordings
from benchmarks.timing import microseconds

FIELDS = ["observations", "actions", "rewards"]


def _times(make, size, normalized):
    plain = make(normalize=normalized or False)
    derived = make(derive=rs.deltas("observations"), normalize=normalized and [*normalized, "deltas"])
    calls = {"plain": partial(plain.sample, size), "deltas": partial(derived.sample, size)}
    return microseconds(calls, rounds=15, turn=0.08)


def cost():
    transitions = partial(rs.Transitions, recordings.half_cheetah(), fields=FIELDS, seed=0)
    windows = partial(rs.Windows, recordings.half_cheetah(), steps=8, fields=FIELDS, seed=0)
    return {
        "256 transitions": _times(transitions, 256, None),
        "256 transitions, normalised": _times(transitions, 256, FIELDS[:2]),
        "32 windows of 8": _times(windows, 32, None),
        "32 windows of 8, normalised": _times(windows, 32, FIELDS[:2]),
    }
