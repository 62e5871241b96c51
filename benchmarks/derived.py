"""Batches with `rs.deltas`, beside the same batches without."""

from functools import partial

import replaystore as rs
from benchmarks import recordings
from benchmarks.goals import at_most, figure
from benchmarks.timing import microseconds

FIELDS = ["observations", "actions", "rewards"]


def _rows(label, make, size, normalized):
    plain = make(normalize=normalized or False)
    derived = make(derive=rs.deltas("observations"), normalize=normalized and [*normalized, "deltas"])
    calls = {"plain": partial(plain.sample, size), "deltas": partial(derived.sample, size)}
    times = microseconds(calls, rounds=15, turn=0.08)
    return [
        figure(f"{label}: µs", times["deltas"]),
        at_most("Over a plain batch", times["deltas"] / times["plain"], 1.3),
    ]


def cost():
    transitions = partial(rs.Transitions, recordings.half_cheetah(), fields=FIELDS, seed=0)
    windows = partial(rs.Windows, recordings.half_cheetah(), steps=8, fields=FIELDS, seed=0)
    return [
        *_rows("256 transitions with deltas", transitions, 256, None),
        *_rows("With observations, actions and deltas normalised", transitions, 256, FIELDS[:2]),
        *_rows("32 windows of 8 steps with deltas", windows, 32, None),
        *_rows("Those, normalised", windows, 32, FIELDS[:2]),
    ]
