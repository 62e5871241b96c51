"""Assigning to an attribute takes effect with the next batch, or says that it does not."""

import inspect
import json
import pickle
import threading
from typing import Generic, TypeVar

import numpy as np
import pytest

import replaystore as rs
from replaystore.sampling import normalizing
from replaystore.sampling.iteration import block_reader
from tests.helpers import assert_same, counting, dataset_of
from tests.sampling.test_worked_values import goal_episode, sparse


@pytest.fixture(scope="module")
def data():
    return dataset_of([counting(40), counting(7, start=100, terminated=True), counting(53, start=200)])


def transitions(data, **options):
    return rs.Transitions(data, seed=0, **options)


def mix(data, weights=(1, 3), **options):
    return rs.Mix([transitions(data, **options), transitions(data[:2], **options)], weights)


def prioritized(data, alpha=0.6, **options):
    return rs.Prioritized(transitions(data, **options), alpha=alpha)


def sampled(sampler):
    return iter(lambda: sampler.sample(4), None)


WAYS = {
    "sample": sampled,
    "batches": lambda sampler: sampler.batches(4),
    "stored": lambda sampler: sampler.batches(4, shuffle=False),
    "blocks": lambda sampler: sampler.batches(4, shuffle="blocks"),
    "epoch": lambda sampler: sampler.epoch(4),
    "epoch of blocks": lambda sampler: sampler.epoch(4, shuffle="blocks"),
}
CASES = [(transitions, way) for way in WAYS] + [(mix, "sample"), (mix, "batches"), (prioritized, "batches")]


@pytest.mark.parametrize(("build", "way"), CASES)
def test_gamma_and_n_step_change_the_next_batch_but_not_the_items(data, build, way, monkeypatch):
    monkeypatch.setattr(block_reader, "_BLOCK_BYTES", 8)  # so that the default size of a block depends on n_step
    sampler = build(data)
    batches, unchanged = WAYS[way](sampler), WAYS[way](build(data))
    for step in range(24):
        if step % 8 == 5:
            sampler.gamma, sampler.n_step = 1 / step, step
        batch = next(batches)
        assert batch["index"].tolist() == next(unchanged)["index"].tolist()
        expected = transitions(data, gamma=sampler.gamma, n_step=sampler.n_step).take(batch["index"])
        assert_same({key: batch[key] for key in expected}, expected)
    assert (sampler.gamma, sampler.n_step) == (1 / 21, 21)


def test_a_wrapper_follows_its_inner_sampler(data):
    inner = transitions(data[:1])
    wrappers = [sampled(rs.Prioritized(inner)), sampled(rs.Mix([inner], [1]))]
    for gamma in [0.5] * 4 + [0.25]:
        inner.gamma = gamma
        assert [next(batches)["discounts"].tolist() for batches in wrappers] == [[gamma] * 4] * 2


@pytest.mark.parametrize("way", ["sample", "batches", "stored", "blocks"])
def test_each_source_goes_on_where_it_was_when_the_weights_change(data, way):
    sampler = mix(data)
    batches, drawn = WAYS[way](sampler), [[], []]
    for first in [1, 1, 1, 1, 4, 3, 2, 0, 0, 1, 3, 3, 3, 3]:
        sampler.weights = [first, 4 - first]
        batch = next(batches)
        assert np.count_nonzero(batch["source"] == 0) == first
        for source, indices in enumerate(drawn):
            indices += batch["index"][batch["source"] == source].tolist()
    for indices, weights in zip(drawn, ([1, 0], [0, 1]), strict=True):
        alone = WAYS[way](mix(data, weights))
        assert indices == np.concatenate([next(alone)["index"] for _ in range(14)])[: len(indices)].tolist()


@pytest.mark.parametrize("first", [0, 0.6])
def test_a_new_alpha_is_as_if_it_had_been_there_from_the_start(first):
    writer = rs.create(None, keep_steps=60)
    writer.add_episode(**counting(30))
    samplers = changed, built = [prioritized(writer.dataset(), alpha) for alpha in (first, 2)]
    for sampler in samplers:
        sampler.update(sampler.take(range(30)), np.arange(30.0))
    for steps in (10, 15):
        writer.add_episode(**counting(steps))
        for sampler in samplers:
            sampler.refresh()
        changed.alpha = 2
        assert_same(changed.sample(200), built.sample(200))
    np.testing.assert_allclose(changed.state_dict()["priorities"], (np.minimum(np.arange(55), 29) + 1e-6) ** 2)


CHANGES = [
    (transitions, "epoch of blocks", {"gamma": 0.5, "n_step": 9}),
    (mix, "sample", {"weights": [2, 1], "n_step": 9}),
    (mix, "stored", {"weights": [2, 1]}),
    (prioritized, "sample", {"alpha": 1.5, "gamma": 0.5}),
]


@pytest.mark.parametrize(("build", "way", "changes"), CHANGES)
def test_changed_settings_are_saved_and_pickled(data, build, way, changes, monkeypatch):
    monkeypatch.setattr(block_reader, "_BLOCK_BYTES", 8)
    sampler = build(data)
    batches = WAYS[way](sampler)
    batch = next(batches)
    if build is prioritized:
        sampler.update(batch, batch["t"])
    for name, value in changes.items():
        setattr(sampler, name, value)
        next(batches)
    state = json.loads(json.dumps(sampler.state_dict()))
    assert pickle.loads(pickle.dumps(sampler)).state_dict() == state
    expected = [next(batches) for _ in range(3)]
    for restored in (build(data), build(data, **changes)):
        restored.load_state_dict(state)
        assert restored.state_dict() == state
        for wanted, found in zip(expected, WAYS[way](restored), strict=False):
            assert_same(found, wanted)
    with pytest.raises(rs.ReplayStoreError, match="n_step=2"):
        build(data, n_step=2).load_state_dict(state)


def test_an_earlier_state_takes_the_settings_back(data):
    sampler = transitions(data)
    state = sampler.state_dict()
    sampler.gamma = 0.5
    sampler.load_state_dict(state)
    assert_same(sampler.sample(8), transitions(data).sample(8))


def test_a_state_that_has_only_the_weights_loads_and_can_change_its_alpha(data):
    sampler, restored = prioritized(data), prioritized(data)
    sampler.update(sampler.take(range(50)), np.arange(50.0))
    released = ("sampler", "alpha", "beta", "priorities", "capacity", "first_leaf", "largest")
    restored.load_state_dict({key: sampler.state_dict()[key] for key in released})
    assert_same(restored.sample(64), sampler.sample(64))
    restored.alpha = sampler.alpha = 1
    assert_same(restored.sample(64), sampler.sample(64), exact=False)


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        (transitions, "gamma", 2),
        (transitions, "n_step", 0),
        (mix, "n_step", 1.5),
        (mix, "weights", [1]),
        (mix, "weights", [0, 0]),
        (mix, "weights", 0.5),
        (mix, "weights", {0: 1, 1: 1}),
        (prioritized, "alpha", -1),
    ],
)
def test_a_bad_value_changes_nothing(data, build, name, value):
    sampler = build(data)
    before = sampler.state_dict()
    with pytest.raises(rs.ReplayStoreError, match=name.removesuffix("s")):
        setattr(sampler, name, value)
    assert sampler.state_dict() == before


def test_every_public_attribute_takes_effect_or_says_that_it_does_not(data):
    normalizer = rs.Normalizer(data.stats())
    values = {"gamma": 0.5, "n_step": 3, "weights": (1, 1), "alpha": 1, "beta": 1, "normalizer": normalizer}

    def updated():
        sampler = prioritized(data)
        sampler.update(sampler.take(range(50)), np.arange(50.0))
        return sampler

    makers = [
        lambda: transitions(data),
        lambda: rs.Windows(data, steps=2, seed=0),
        lambda: mix(data),
        updated,
        lambda: rs.Hindsight(sparse),
        lambda: rs.Goals("final"),
        lambda: normalizer,
        data.stats,
        lambda: data.stats()["actions"],
        lambda: transitions(data).epoch(4),
    ]
    classes = (rs.Transitions, rs.Windows, rs.Mix, rs.Prioritized, rs.Hindsight, rs.Goals, rs.Normalizer)
    arguments = {name for kind in classes for name in inspect.signature(kind).parameters}
    effective = set()
    for make in makers:
        own = {name for name in dir(make()) if not name.startswith("_") and not callable(getattr(make(), name))}
        for name in sorted(own | arguments):
            thing = make()
            if callable(getattr(thing, name, None)):
                continue
            if name not in own:
                with pytest.warns(UserWarning, match=f"no setting '{name}'.*make a new object"):
                    setattr(thing, name, 7)
                assert getattr(thing, name) == 7
                continue
            try:
                setattr(thing, name, values.get(name, 1))
            except AttributeError as error:
                assert f"{name} cannot be set" in str(error)
                assert isinstance(error, rs.ReplayStoreError)
            else:
                assert getattr(thing, name) == values[name]
                found, unchanged = thing.sample(64), make().sample(64)
                assert any((found[key] != unchanged[key]).any() for key in found), name
                effective.add(name)
    assert effective == values.keys()


def test_an_unknown_attribute_is_stored_with_a_warning(data):
    sampler = transitions(data)
    with pytest.warns(UserWarning, match="no setting 'nstep'.*gamma, n_step, normalizer") as caught:
        sampler.nstep = 3
    assert (sampler.nstep, sampler.n_step, caught[0].filename) == (3, 1, __file__)


@pytest.mark.filterwarnings("error")
def test_a_subclass_has_attributes_of_its_own():
    class Replay(rs.Transitions):
        def __init__(self, data):
            self.gamma = 0.5
            super().__init__(data, gamma=self.gamma, hindsight=rs.Hindsight(sparse))
            self.seed, self.name = 1, "replay"

    replay = Replay(dataset_of([goal_episode(range(6))]))
    assert (replay.take([0])["discounts"], replay.seed, replay.name) == (0.5, 1, "replay")
    replay.gamma = 0.25
    assert replay.take([0])["discounts"] == replay.gamma == 0.25


@pytest.mark.parametrize("wrap", [rs.Prioritized, lambda inner: rs.Mix([inner], [1])])
def test_gamma_on_wrapped_windows_is_stored_with_a_warning(data, wrap):
    sampler = wrap(rs.Windows(data, steps=2))
    assert not hasattr(sampler, "gamma")
    with pytest.warns(UserWarning, match="no setting 'gamma'") as caught:
        sampler.gamma = 0.5
    assert sampler.gamma == 0.5
    assert "n_step" not in str(caught[0].message)


@pytest.mark.filterwarnings("error")
def test_a_subclass_keeps_values_that_it_does_not_pass_on(data):
    class Replay(rs.Prioritized):
        def __init__(self, inner):
            self.alpha, self.gamma = 0.5, 0.25
            super().__init__(inner, alpha=self.alpha)
            self._lock = threading.Lock()

    replay, other = Replay(transitions(data)), prioritized(data, alpha=0.5)
    assert replay.gamma == 0.25
    assert_same(replay.sample(4), other.sample(4))
    other.alpha = 1
    replay.load_state_dict(other.state_dict())
    assert replay.alpha == 1


def test_a_subclass_can_have_other_bases(data):
    assigned = []

    class Watched:
        def __setattr__(self, name, value):
            assigned.append(name)
            super().__setattr__(name, value)

    kind = TypeVar("kind")

    class Replay(rs.Transitions, Watched, Generic[kind]):
        pass

    Replay[int](data).note = 1
    assert "note" in assigned


def test_a_new_gamma_does_not_request_the_pool_again(data, monkeypatch):
    requested = []
    monkeypatch.setattr(block_reader, "_request_runs", lambda builder, runs: requested.append(runs))
    sampler = transitions(data)
    batches = sampler.batches(4, shuffle="blocks")
    for gamma in (0.25, 0.5, 0.75):
        sampler.gamma = gamma
        assert (next(batches)["discounts"] <= gamma).all()
    assert len(requested) == 1


@pytest.mark.parametrize("alpha", [0, 0.5, 2])
def test_a_new_alpha_weighs_only_the_items_of_a_ring_that_has_turned(alpha):
    writer = rs.create(None, keep_steps=30)
    writer.add_episodes([counting(10)] * 3)
    sampler = prioritized(writer.dataset())
    for _ in range(6):
        writer.add_episode(**counting(10))
        sampler.refresh()
        errors = np.arange(1.0, len(sampler) + 1)
        sampler.update(sampler.take(range(len(sampler))), errors)
        sampler.alpha = alpha
        np.testing.assert_allclose(sampler.state_dict()["priorities"], (errors + 1e-6) ** alpha)
        rebuilt = pickle.loads(pickle.dumps(sampler))
        assert_same(sampler.sample(200), rebuilt.sample(200))
        sampler.alpha = 1


@pytest.mark.parametrize("wrap", [lambda inner: inner, rs.Prioritized, lambda inner: rs.Mix([inner], [1])])
@pytest.mark.parametrize("renormalize", [False, True])
def test_what_is_set_during_a_refresh_is_kept(wrap, renormalize, monkeypatch):
    writer = rs.create(None, val_fraction=0)
    writer.add_episode(**counting(5))
    sampler = wrap(transitions(writer.dataset(), normalize=True))
    writer.add_episode(**counting(5))
    mine = rs.Normalizer.from_values({"observations": (1, 2)})
    owner, step = (normalizing, "default_stats") if renormalize else (rs.Dataset, "refresh")
    original = getattr(owner, step)

    def interrupted(*arguments):
        sampler.normalizer, sampler.gamma = mine, 0.5
        return original(*arguments)

    monkeypatch.setattr(owner, step, interrupted)
    sampler.refresh(renormalize)
    assert (sampler.normalizer, sampler.gamma, len(sampler)) == (mine, 0.5, 10)
