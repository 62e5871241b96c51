"""Edited stores in a concat, and under every sampler, against one store that was written as they now are."""

import json

import numpy as np
import pytest

import replaystore as rs
from tests.dataset.test_concatenation import assert_same_batch
from tests.dataset.test_editing import EDITS, episode, filled, size
from tests.edits import contents_of
from tests.helpers import dataset_of

SAMPLERS = [
    lambda data: rs.Transitions(data, n_step=2, metadata={"task": ""}, seed=0),
    lambda data: rs.Windows(data, steps=3, pad=(1, 1), metadata={"k": -1}, seed=0),
    lambda data: rs.Steps(data, offsets={"observations": [-1, 0, 2], "rewards": [0, 3]}, metadata={"k": -1}, seed=0),
    lambda data: rs.Sequences(data, steps=5, metadata={"task": ""}, seed=0),
]


def test_a_concat_follows_the_edits_of_its_stores(tmp_path):
    stores = [filled(tmp_path / "plain"), filled(tmp_path / "ring", 7, keep_episodes=6)]
    data = rs.concat([writer.path for writer, _ in stores])
    samplers = [make(data) for make in SAMPLERS]

    def edit_ring(each):
        each.trim([1, 5], 2)
        each.update([2, 5], {"task": "pour"}, split="other", terminated=False)
        each.add_episode(**episode(7))
        each.trim(7, 1, 3)
        each.add_field("observations/size", size)

    for each in stores[0]:
        for edit in EDITS[:8]:
            edit(each)
    for each in stores[1]:
        edit_ring(each)
    data = data.refresh()
    whole = dataset_of(found for _, model in stores for found in model.episodes())
    assert list(contents_of(data).values()) == list(contents_of(whole).values())
    for make, older in zip(SAMPLERS, samplers, strict=True):
        expected = make(whole).take(range(len(make(whole))))
        assert_same_batch(make(data).take(expected["index"]), expected, data, whole)
        older.refresh()
        del expected["observations"]["size"]  # a sampler keeps the fields that it started with
        expected.get("next_observations", {}).pop("size", None)
        assert_same_batch(older.take(range(len(older))), expected, data, whole)
    assert data.table(True).drop(columns=["id", "store", "id_in_store"]).equals(whole.table(True).drop(columns="id"))
    assert data.stats() == whole.stats()
    for name, expected in whole.stored_stats().items():
        found = data.stored_stats()[name]
        np.testing.assert_allclose([found.mean, found.std, found.max], [expected.mean, expected.std, expected.max])
    data.save(tmp_path / "copy")
    assert contents_of(rs.open(tmp_path / "copy")) == contents_of(data)
    assert rs.open(tmp_path / "copy").fingerprint == data.fingerprint


def priorities_of(sampler):
    """By the first state of each item, which no edit changes."""
    return dict(zip(states_of(sampler).tolist(), np.rint(sampler.state_dict()["raw_priorities"]).tolist(), strict=True))


def states_of(sampler):
    states = sampler.take(range(len(sampler)))["observations"]["state"]
    return states.reshape(len(states), -1)[:, 0]


@pytest.mark.parametrize("in_concat", [False, True])
@pytest.mark.parametrize("make", [rs.Transitions, rs.Steps, lambda data: rs.Sequences(data, steps=1)])
def test_a_priority_never_moves_to_another_step(make, in_concat):
    writer, _ = filled(None)
    writer.trim(4, 1)
    others = [dataset_of([episode(9)])] * in_concat

    def new_sampler():
        return rs.Prioritized(make(rs.concat([*others, writer.dataset()]) if in_concat else writer.dataset()))

    sampler = new_sampler()
    sampler.update(sampler.take(range(len(sampler))), states_of(sampler))
    state = json.loads(json.dumps(sampler.state_dict()))
    largest = max(priorities_of(sampler).values())
    writer.update(2, terminated=False)  # these lack their last observation, so one loses an item and one gains one
    writer.update(5, terminated=True)
    writer.trim(1, 2)
    sampler.refresh()
    loaded = new_sampler()
    loaded.load_state_dict(state, strict=False)
    for found in map(priorities_of, (sampler, loaded)):
        for first, priority in found.items():
            assert priority in {1: [largest], 2: [first, largest], 5: [first, largest]}.get(first // 100, [first])
