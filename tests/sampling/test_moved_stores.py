"""`load_state_dict(strict=False)`: resuming on a store that has grown and evicted since the state was saved."""

import json

import numpy as np
import pytest

import replaystore as rs
from replaystore.sampling.item_names import ItemNames

SAMPLERS = {
    "transitions": lambda data, seed: rs.Transitions(data, n_step=2, seed=seed),
    "strided windows": lambda data, seed: rs.Windows(data, steps=3, stride=2, pad=(1, 1), seed=seed),
    "spread windows": lambda data, seed: rs.Windows(data, steps=2, per_episode=3, seed=seed),
    "mix": lambda data, seed: rs.Mix([rs.Transitions(data), rs.Transitions(data.latest(steps=9))], [1, 2], seed=seed),
}


def add(writer, *lengths):
    writer.add_episodes({"observations": np.arange(n + 1.0), "rewards": np.arange(n) / n} for n in lengths)


@pytest.fixture
def writer():
    writer = rs.create(None, keep_episodes=5, val_fraction=0)
    add(writer, 4, 7, 5, 1, 9)
    return writer


def saved(sampler):
    return json.loads(json.dumps(sampler.state_dict()))


def priorities(sampler):
    batch = sampler.take(range(len(sampler)))
    names = zip(batch["episode_id"].tolist(), batch["t"].tolist(), strict=True)
    return dict(zip(names, sampler.state_dict()["raw_priorities"], strict=True))


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_goes_on_as_after_a_refresh(name, writer):
    sampler = SAMPLERS[name](writer.dataset(), 1)
    sampler.sample(5)
    state = saved(sampler)
    add(writer, 6, 3)
    resumed = SAMPLERS[name](writer.dataset(), 2)
    with pytest.raises(ValueError, match=r"fingerprint.*strict=False"):
        resumed.load_state_dict(state)
    resumed.load_state_dict(state, strict=False)
    sampler.refresh()
    np.testing.assert_equal(resumed.sample(32), sampler.sample(32))


def test_an_epoch_is_resumed_only_on_the_same_episodes(writer):
    sampler = rs.Transitions(writer.dataset())
    epoch = sampler.epoch(1)
    next(epoch)
    state = saved(sampler)
    sampler.load_state_dict(state, strict=False)
    assert len(sampler.epoch(1)) == len(sampler) - 1
    add(writer, 6)
    sampler.refresh()
    sampler.load_state_dict(state, strict=False)
    assert len(sampler.epoch(1)) == len(sampler)
    with pytest.raises(ValueError, match="saved with arguments"):
        rs.Transitions(writer.dataset(), n_step=3).load_state_dict(state, strict=False)


@pytest.mark.parametrize("name", list(SAMPLERS)[:3])
@pytest.mark.parametrize("added", [(), (6, 3), (4,) * 6])
def test_priorities_stay_with_their_items(name, added, writer):
    sampler = rs.Prioritized(SAMPLERS[name](writer.dataset(), 1))
    sampler.update(sampler.take(range(len(sampler))), np.arange(len(sampler)) + 2.0)
    before = priorities(sampler)
    state = saved(sampler)
    add(writer, *added)
    writer.delete(writer.dataset().ids[2])
    resumed = rs.Prioritized(SAMPLERS[name](writer.dataset()[::-1], 2))
    resumed.load_state_dict(state, strict=False)
    after = priorities(resumed)
    assert after == {item: before.get(item, max(before.values())) for item in after}
    np.testing.assert_allclose(resumed.state_dict()["priorities"], np.array(list(after.values())) ** 0.6)


def test_a_state_that_does_not_name_its_items_needs_the_same_episodes(writer):
    sampler = rs.Prioritized(rs.Transitions(writer.dataset()))
    sampler.update(sampler.sample(8), np.arange(8))
    state = saved(sampler)
    assert state.pop("items") == {"episode_id": [0, 1, 2, 3, 4], "t": [0] * 5, "count": [4, 7, 5, 1, 9], "stride": 1}
    resumed = rs.Prioritized(rs.Transitions(writer.dataset()))
    resumed.load_state_dict(state, strict=False)
    np.testing.assert_equal(resumed.sample(32), sampler.sample(32))
    add(writer, 4)
    resumed.refresh()
    with pytest.raises(ValueError, match="does not name its items"):
        resumed.load_state_dict(state, strict=False)
    for count in ([26], [2**62] * 4 + [26], [-1, 27, 0, 0, 0], [4.5, 6.5, 5, 1, 9], None):
        items = {"episode_id": [0, 1, 2, 3, 4], "t": [0] * 5, "count": count, "stride": 1}
        with pytest.raises(ValueError, match="not what state_dict"):
            resumed.load_state_dict(state | {"items": items}, strict=False)


def test_names_survive_json_and_are_found_in_any_order():
    rng = np.random.default_rng(0)
    for _ in range(200):
        old, new = (ItemNames(*rng.integers(-2, 3, (2, rng.integers(12)))) for _ in range(2))
        np.testing.assert_array_equal(ItemNames.from_json(old.to_json(), len(old.t)), old)
        known = list(zip(*old, strict=True))
        expected = [known.index(name) if name in known else -1 for name in zip(*new, strict=True)]
        assert new.positions_in(old).tolist() == expected
