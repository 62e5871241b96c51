"""Threads may share a sampler, as an actor and a learner do."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaystore as rs
from tests.helpers import counting, dataset_of


@pytest.fixture
def pool():
    """Threads that are switched as often as can be."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def test_one_thread_refreshes_while_another_samples_and_updates(pool):
    writer = rs.create(None, keep_steps=300)
    writer.add_episode(**counting(50))
    inner = rs.Transitions(writer.dataset())
    sampler = rs.Prioritized(inner)

    def act():
        for k in range(1, 150):
            writer.add_episode(**counting(1 + k * 37 % 290, start=1000 * k))
            (sampler if k % 2 else inner).refresh()

    actor = pool.submit(act)
    while not actor.done():
        batch = sampler.sample(64)
        assert (batch["observations"] == 1000 * batch["episode_id"] + batch["t"]).all()
        assert (batch["weights"] > 0).all()
        sampler.update(batch, batch["t"])
    actor.result()
    assert len(sampler.state_dict()["priorities"]) == len(sampler)


def test_threads_with_their_own_iterators_share_one_stream_of_draws(pool):
    data = dataset_of([counting(10_000)])
    sampler = rs.Transitions(data, seed=0)
    parts = pool.map(lambda _: [b["index"] for b in itertools.islice(sampler.batches(8), 50)], range(4))
    expected = rs.Transitions(data, seed=0).sample(1600)["index"]
    assert np.sort(np.concatenate(list(parts)), axis=None).tolist() == np.sort(expected).tolist()


@pytest.mark.filterwarnings("ignore:This epoch is over")
def test_threads_share_an_epoch(pool):
    epoch = rs.Transitions(dataset_of([counting(5000)])).epoch(8)
    parts = pool.map(lambda _: [index for batch in epoch for index in batch["index"]], range(4))
    assert sorted(itertools.chain(*parts)) == list(range(5000))


def test_a_second_loop_over_one_epoch_is_not_silently_empty():
    epoch = rs.Transitions(dataset_of([counting(5)])).epoch(2)
    assert len(list(epoch)) == 3
    with pytest.warns(UserWarning, match="epoch is over"):
        assert list(epoch) == []


def test_an_epoch_that_starts_during_a_refresh_has_each_item_of_one_snapshot(monkeypatch):
    writer = rs.create(None)
    writer.add_episode(**counting(4))
    sampler = rs.Transitions(writer.dataset())
    writer.add_episode(**counting(4, 10))
    epoch_stop = rs.Transitions._epoch_stop

    def refresh_first(*arguments):
        sampler.refresh()  # as another thread may
        return epoch_stop(*arguments)

    monkeypatch.setattr(rs.Transitions, "_epoch_stop", refresh_first)
    epoch = sampler.epoch(2)
    batches = [next(epoch)]
    state = sampler.state_dict()
    assert sorted(np.concatenate([batch["actions"] for batch in [*batches, *epoch]])) == [0, 1, 2, 3]
    sampler.load_state_dict(state)  # it is of the new snapshot, so it must not resume the old one's epoch
    assert len(sampler.epoch(2)) == 4
