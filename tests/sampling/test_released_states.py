"""States that the first release saved give the batches that it gave next. released_states.json never changes."""

import json
from pathlib import Path

import numpy as np
import pytest

import replaystore as rs

SAVED = json.loads(Path(__file__).with_name("released_states.json").read_text())


def episodes():
    writer = rs.create(None, val_fraction=0)
    for start, steps in ((0, 7), (10, 4), (20, 9)):
        values = np.arange(start, start + steps + 1, dtype=np.float32)
        writer.add_episode(observations=values, actions=values[1:], rewards=values[1:], terminated=steps == 4)
    return writer.dataset()


def sampled(sampler):
    return iter(lambda: sampler.sample(3), None)


def mix(data):
    return rs.Mix([rs.Transitions(data), rs.Transitions(data[:2], gamma=0.5)], [1, 2])


CASES = {
    "transitions": (lambda data: rs.Transitions(data, n_step=3, gamma=0.5, normalize=True), sampled),
    "epoch": (rs.Transitions, lambda sampler: sampler.epoch(3)),
    "windows": (lambda data: rs.Windows(data, steps=2, pad=(1, 1)), lambda sampler: sampler.epoch(3, shuffle="blocks")),
    "mix": (mix, lambda sampler: sampler.batches(3)),
    "mix in order": (mix, lambda sampler: sampler.batches(3, shuffle=False)),
    "prioritized": (lambda data: rs.Prioritized(rs.Transitions(data), alpha=0.5), sampled),
}


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_gives_the_released_batches(name):
    build, way = CASES[name]
    sampler = build(episodes())
    sampler.load_state_dict(SAVED[name]["state"])
    batches = way(sampler)
    for expected in SAVED[name]["next"]:
        batch = next(batches)
        for key, values in expected.items():
            np.testing.assert_allclose(batch[key], values, rtol=1e-6, err_msg=key)
