"""Changing the capacity of a ring buffer."""

import numpy as np
import pytest

import replaystore as rs
from tests.storage.durability.episodes import OPTIONS, check_batch, contents, episode, files_of, shrink_shards


def test_samplers_and_other_writers_follow_a_ring_that_grows_and_shrinks(tmp_path, monkeypatch):
    shrink_shards(monkeypatch)
    writer = rs.create(tmp_path / "ring", keep_steps=12, sync=False, **OPTIONS)
    other = rs.append(writer.path, sync=False)
    other.add_episodes(episode(tag, steps=4) for tag in range(5))
    sampler = rs.Prioritized(rs.Transitions(writer.dataset(), seed=0))

    def check(ids):
        sampler.refresh()
        assert contents(sampler.data) == {tag: tag for tag in ids}
        batch = sampler.sample(512)
        check_batch(batch, contents(sampler.data))
        assert set(batch["episode_id"].tolist()) == set(ids)
        assert rs.verify(writer.path).ok

    writer.set_capacity(keep_steps=4e1)
    check(range(2, 5))
    other.add_episodes(episode(tag, steps=4) for tag in range(5, 14))
    check(range(4, 14))
    files = files_of(tmp_path / "ring")
    with pytest.raises(ValueError, match=r"evict the oldest 8 episodes.*evict=True"):
        writer.set_capacity(keep_episodes=2)
    check(range(4, 14))
    writer.set_capacity(keep_episodes=2, evict=True)
    assert set(files_of(tmp_path / "ring")) < set(files)
    check(range(12, 14))
    rs.append(writer.path, keep_episodes=2, keep_steps=None, sync=False).add_episode(**episode(14, steps=50))
    check(range(13, 15))
    with pytest.raises(ValueError, match=r"keep_episodes=2.*set_capacity"):
        rs.append(writer.path, keep_episodes=20)


def test_capacities_that_do_not_suit_the_store_are_refused():
    with pytest.raises(ValueError, match="not a ring buffer"):
        rs.create(None).set_capacity(keep_steps=10)
    writer = rs.create(None, keep_steps=10**9)
    writer.set_capacity(keep_steps=10_000)  # an empty store has no files yet
    writer.add_episode(observations=np.zeros((3, 17)))
    for capacity, message in ((None, "needs keep_steps"), (0, "at least 1"), (10**7, "thousands")):
        with pytest.raises(ValueError, match=message):
            writer.set_capacity(keep_steps=capacity)
    writer.set_capacity(keep_steps=10**6)
    assert rs.append(writer.path, keep_steps=10**6).add_episode(observations=np.zeros((3, 17))) == 1
