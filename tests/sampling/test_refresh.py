"""Samplers on a store that keeps changing."""

import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import replaystore as rs
from tests.helpers import assert_same, counting, dataset_of, random_episode

SELECTIONS = [
    lambda data: data,
    lambda data: data.split("train"),
    lambda data: data.latest(episodes=4),
    lambda data: data.split("train").latest(steps=60),
    lambda data: data.latest(steps=90).split("train"),
]
changes = st.lists(st.just("delete") | st.lists(st.sampled_from([1, 2, 3, 7, 40, 300]), max_size=5), max_size=10)


def priorities(sampler):
    batch = sampler.take(range(len(sampler)))
    keys = zip(batch["episode_id"].tolist(), batch["t"].tolist(), strict=True)
    return dict(zip(keys, sampler.state_dict()["priorities"], strict=True))


@settings(max_examples=40)
@given(changes, st.sampled_from(SELECTIONS), st.sampled_from([{}, {"keep_steps": 400}, {"keep_episodes": 5}]))
def test_a_refreshed_sampler_is_a_new_one_that_remembers_its_priorities(changes, select, ring):
    writer, options = rs.create(None, val_fraction=0.3, **ring), {"steps": 3, "stride": 2}
    writer.add_episode(**counting(5))
    sampler = rs.Prioritized(rs.Windows(select(writer.dataset()), **options, seed=0), alpha=1)
    model, largest = priorities(sampler), 1 + 1e-6
    for turn, change in enumerate(changes):
        stale = sampler.sample(6)
        if change == "delete":
            writer.delete(writer.dataset().ids[-2:-1])
        else:
            writer.add_episodes(counting(steps, start=turn) for steps in change)
        writer.add_episode(**counting(4, split="train"))
        sampler.refresh()
        fresh = rs.Windows(select(rs.open(writer.path)), **options)
        assert len(sampler) == len(fresh)
        assert_same(sampler.take(range(len(fresh))), rs.Prioritized(fresh).take(range(len(fresh))))
        model = {key: model.get(key, largest) for key in priorities(sampler)}
        sampler.update(stale, turn + np.arange(6))
        for key, value in zip(
            zip(stale["episode_id"], stale["t"], strict=True), turn + np.arange(6) + 1e-6, strict=True
        ):
            if key in model:
                model[key], largest = value, max(largest, value)
        assert priorities(sampler) == pytest.approx(model)
        assert sampler.sample(50)["index"].max() < len(fresh)


def test_running_batches_follow_a_refresh_but_an_epoch_finishes_its_snapshot():
    writer = rs.create(None, keep_episodes=1)
    writer.add_episode(**counting(400))
    sampler = rs.Transitions(writer.dataset(), goals={"g": rs.Goals("random")})
    stream, epoch = sampler.batches(4), sampler.epoch(4)
    for _ in range(10):
        next(stream), next(epoch), sampler.sample(4)
    writer.add_episode(**counting(9, start=1000))
    sampler.refresh()
    for batch in (next(stream), sampler.sample(4)):
        assert set(batch["episode_id"]) == {1}
        assert batch["g"].min() >= 1000
    assert [set(batch["episode_id"]) for batch in epoch] == [{0}] * 90


def test_refresh_keeps_the_normalizer_unless_it_is_told_to_refit():
    writer = rs.create(None, val_fraction=0)
    writer.add_episode(**counting(4))
    normalizer = rs.Normalizer(writer.dataset().stats(quantiles=(0.01, 0.99)), method="quantile", clip=0.9)
    sampler = rs.Transitions(writer.dataset(), normalize=normalizer)
    writer.add_episode(**counting(4, start=50))
    sampler.refresh()
    assert sampler.normalizer is normalizer
    sampler.refresh(renormalize=True)
    assert sampler.normalizer == rs.Normalizer(
        writer.dataset().stats(quantiles=(0.01, 0.99)), method="quantile", clip=0.9
    )


def test_a_mix_refreshes_the_sources_that_can_be():
    writer = rs.create(None)
    writer.add_episode(**counting(4))
    mix = rs.Mix([rs.Transitions(dataset_of([counting(3)])[:1]), rs.Transitions(writer.dataset())], [1, 1])
    writer.add_episode(**counting(5))
    mix.refresh()
    assert len(mix) == 3 + 9


@pytest.mark.filterwarnings("ignore:Most steps are in no")
def test_episodes_that_arrive_one_at_a_time_are_numbered_as_in_a_new_sampler():
    kinds = [
        partial(rs.Transitions, history=3, goals={"goal": rs.Goals("random")}),
        partial(rs.Windows, steps=2, stride=2),
        partial(rs.Windows, steps=3, per_episode=2, pad=(1, 1)),
        partial(rs.Sequences, steps=3),
        rs.Steps,
    ]
    rng = np.random.default_rng(0)
    with rs.create(None, keep_episodes=6) as writer:
        writer.add_episode(**random_episode(rng, 5, True, False, False))
        samplers = [kind(writer.dataset(), fields=["actions"], seed=0) for kind in kinds]
        for flags, steps in zip([*itertools.product([False, True], repeat=3)] * 2, itertools.cycle([1, 7, 2, 30, 4])):
            writer.add_episode(**random_episode(rng, steps, *flags))
            for kind, sampler in zip(kinds, samplers, strict=True):
                sampler.refresh()
                fresh = kind(sampler.data, fields=["actions"])
                fresh.load_state_dict(sampler.state_dict())
                assert_same(sampler.take(range(len(sampler))), fresh.take(range(len(fresh))))
