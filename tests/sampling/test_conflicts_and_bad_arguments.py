"""Bad arguments and unsupported pairs are refused at once, by name."""

import numpy as np
import pytest

import replaystore as rs
from replaystore.sampling.conflicts import REFUSED
from tests.helpers import counting, dataset_of
from tests.sampling.test_worked_values import goal_episode, sparse

HINDSIGHT = rs.Hindsight(sparse)


@pytest.fixture(scope="module")
def data():
    return dataset_of([goal_episode(range(6)), goal_episode(range(4))])


def mix(data):
    return rs.Mix([rs.Transitions(data)] * 2, [1, 1])


def prioritized(data):
    return rs.Prioritized(rs.Transitions(data))


def live():
    return rs.Transitions(rs.Recorder(rs.create(None)).live())


PAIRS = {
    ("A live sampler", "epoch"): lambda data: live().epoch(1),
    ("A live sampler", "shuffle"): lambda data: rs.Mix([rs.Transitions(data), live()], [1, 1]).batches(
        1, shuffle=False
    ),
    ("A live sampler", "loader workers"): lambda data: rs.torch.loader(live(), 1, num_workers=1),
    ("Prioritized", "loader workers"): lambda d: rs.torch.loader(prioritized(d), 4, num_workers=1),
    ("Prioritized", "epoch"): lambda d: prioritized(d).epoch(4),
    ("Prioritized", "shuffle"): lambda d: prioritized(d).batches(4, shuffle="blocks"),
    ("Prioritized", "Mix"): lambda d: rs.Mix([prioritized(d)], [1]),
    ("Mix", "epoch"): lambda d: mix(d).epoch(4),
    ("Mix", "take"): lambda d: mix(d).take([0]),
    ("Mix", "unlike batches"): lambda d: rs.Mix([rs.Windows(d, steps=2), rs.Windows(d, steps=3)], [1, 1]),
    ("Mix", "different dtypes"): lambda d: rs.Mix(
        [rs.Transitions(d.assign(x=np.zeros(8, dtype))) for dtype in ("float32", "float64")], [1, 1]
    ),
    ("Mix", "normalize=True on different stores"): lambda d: rs.Mix(
        [rs.Transitions(part, normalize=True) for part in (d, dataset_of([goal_episode(range(3))]))], [1, 1]
    ),
    ("Mix", "samplers that normalise different fields"): lambda d: rs.Mix(
        [rs.Transitions(d, fields=["rewards"], normalize=named) for named in (["rewards"], False)], [1, 1]
    ),
    ("Mix", "unlike scales of one store"): lambda d: rs.Mix(
        [rs.Transitions(train, normalize=True) for train, _ in d.folds(2, along="time")], [1, 1]
    ),
    ("Mix", "unlike statistics of one store"): lambda d: rs.Mix(
        [rs.Transitions(train) for train, _ in d.folds(2)], [1, 1]
    ).stats(),
    ("Mix", "pooled statistics of overlapping concats"): lambda d: rs.Mix(
        [rs.Transitions(part) for part in (d, rs.concat([d, dataset_of([goal_episode(range(3))])]))], [1, 1]
    ).stats(),
    ("Mix", "different types"): lambda d: rs.Mix([rs.Transitions(d, metadata={"x": x}) for x in (0, "")], [1, 1]),
    ("resize", "statistics for each pixel"): lambda d: rs.Transitions(
        dataset_of([{"observations": np.zeros((2, 16, 16, 3))}]), normalize=True, resize=(8, 8)
    ),
    ("Prioritized", "indexing"): lambda d: prioritized(d)[0],
    ("Mix", "indexing"): lambda d: mix(d)[0],
    ("Steps", "hindsight"): lambda d: rs.Steps(d, hindsight=HINDSIGHT),
    ("Sequences", "hindsight"): lambda d: rs.Sequences(d, steps=2, hindsight=HINDSIGHT),
    ("Sequences", "goals"): lambda d: rs.Sequences(d, steps=2, goals={"goal": rs.Goals("final")}),
    ("hindsight", "frameskip"): lambda d: rs.Windows(d, steps=2, frameskip=2, hindsight=HINDSIGHT),
    ("hindsight", "pad"): lambda d: rs.Windows(d, steps=2, pad=(0, 1), hindsight=HINDSIGHT),
    ("hindsight", "positions in fields"): lambda d: rs.Windows(
        d, steps=2, fields={"actions": [0]}, hindsight=HINDSIGHT
    ),
}


@pytest.mark.parametrize("pair", REFUSED, ids=" with ".join)
def test_refused_pairs(data, pair):
    with pytest.raises(rs.ReplayStoreError, match=" does not work with ".join(pair)):
        PAIRS[pair](data)


def resumed_otherwise(data):
    sampler = rs.Transitions(data, seed=0)
    next(sampler.epoch(2))
    sampler.load_state_dict(sampler.state_dict())
    sampler.epoch(2, rank=0, world_size=2)


BAD = [
    (lambda d: rs.Transitions("store.zarr"), TypeError, "takes a Dataset"),
    (lambda d: rs.Transitions(d.split("val")), ValueError, "split is empty"),
    (lambda d: rs.Transitions(rs.create(None).dataset()), ValueError, "no episodes"),
    (lambda d: rs.Transitions(d, n_step=0), ValueError, "n_step must be at least 1, not 0"),
    (lambda d: rs.Transitions(d, n_step=2.5), TypeError, "n_step"),
    (lambda d: rs.Transitions(d, gamma=1.5), ValueError, "gamma"),
    (lambda d: rs.Transitions(d, gamma=float("nan")), ValueError, "gamma"),
    (lambda d: rs.Transitions(d, history=0), ValueError, "history"),
    (lambda d: rs.Transitions(d, seed=-1), ValueError, "seed"),
    (lambda d: rs.Transitions(d, fields=["obs"]), KeyError, "no field 'obs'.*observations/achieved_goal"),
    (lambda d: rs.Transitions(d, fields={"actions": [0]}), ValueError, "for Windows"),
    (lambda d: rs.Transitions(d, summed=["costs"]), KeyError, "no field 'costs'"),
    (lambda d: rs.Transitions(d, summed=["observations"]), ValueError, "state field"),
    (lambda d: rs.Transitions(d, normalize=1.5), TypeError, "normalize must be"),
    (lambda d: rs.Transitions(d, normalize=dataset_of([counting(2)]).stats()), ValueError, "normalizer is for"),
    (
        lambda d: rs.Transitions(d, normalize=rs.Normalizer.from_values({"actions": (np.zeros(3), np.ones(3))})),
        ValueError,
        r"shape \(3,\) for 'actions'",
    ),
    (lambda d: rs.Transitions(d.partition({"a": 1})["a"][:1], normalize=True), ValueError, r"\.stats\(\)"),
    (lambda d: rs.Transitions(d, reward_transform=2), TypeError, "reward_transform"),
    (lambda d: rs.Transitions(d, reward_transform=np.sum).sample(3), ValueError, "must return that shape"),
    (lambda d: rs.Transitions(d, hindsight=sparse), TypeError, "rs.Hindsight"),
    (lambda d: rs.Transitions(dataset_of([counting(2)]), hindsight=HINDSIGHT), KeyError, "Set achieved="),
    (lambda d: rs.Transitions(d, hindsight=rs.Hindsight(lambda a, g, i: 0.0)).sample(99), ValueError, "axis=-1"),
    (lambda d: rs.Hindsight(sparse, strategy="geometric"), ValueError, "'future', 'final'"),
    (lambda d: rs.Hindsight(sparse, strategy={"future": 0}), ValueError, "weight above zero"),
    (lambda d: rs.Hindsight(sparse, k=-1), ValueError, "k must"),
    (lambda d: rs.Hindsight(None), TypeError, "reward_fn"),
    (lambda d: rs.Goals("geometric", discount=1), ValueError, "discount"),
    (lambda d: rs.Transitions(d, goals={"actions": rs.Goals("final")}), ValueError, "no other key"),
    (lambda d: rs.Transitions(d, goals={"g": rs.Goals("final", field="actions")}), ValueError, "state field"),
    (lambda d: rs.Windows(d, steps=6), ValueError, "the longest has 5"),
    (lambda d: rs.Windows(d, steps=3, pad=(3, 0)), ValueError, r"pad\[0\] must be at most 2"),
    (lambda d: rs.Windows(d, steps=3, pad=1), ValueError, "pair"),
    (lambda d: rs.Windows(d, steps=3, stride=2, per_episode=2), ValueError, "only one"),
    (lambda d: rs.Windows(d, steps=3, fields={"actions": [3]}), IndexError, "position 3"),
    (lambda d: rs.Steps(d, offsets=[0, 1]), TypeError, "offsets must be a dict"),
    (lambda d: rs.Steps(d, offsets={"actions": 16}), TypeError, "must be a list"),
    (lambda d: rs.Steps(d, offsets={"actions": [-0.1, 0]}), TypeError, "steps and not seconds"),
    (lambda d: rs.Steps(d, offsets={"actions": []}), ValueError, "has no offsets"),
    (lambda d: rs.Steps(d, offsets={"action": [0]}), KeyError, "no field 'action'"),
    (lambda d: rs.Steps(d, offsets={"actions": [0]}, fields=["rewards"]), ValueError, "does not read"),
    (lambda d: rs.Steps(d, offsets={"observations": [0], "observations/achieved_goal": [1]}), ValueError, "its group"),
    (
        lambda d: rs.Steps(
            dataset_of([counting(1, x={"a": [0], "b": [0, 1]})], state_fields=["x/b"]), offsets={"x": [1]}
        ),
        ValueError,
        "both state",
    ),
    (lambda d: rs.Steps(d, fields={"actions": [0]}), ValueError, "and offsets="),
    (lambda d: rs.Sequences(d, steps=11), ValueError, "together have 10 rows"),
    (lambda d: rs.Sequences(d, steps=2, fields={"actions": [0]}), ValueError, "Give Sequences a list"),
    (lambda d: rs.Sequences(d.assign(is_last=np.zeros(8)), steps=2), ValueError, "name of a flag"),
    (lambda d: rs.Sequences(d, steps=4).take([7]), IndexError, "position 7: there are 7"),
    (lambda d: rs.Transitions(d).take([[0, 1], [2]]), TypeError, "rows of one length"),
    (lambda d: rs.Transitions(d).take([[0], [8]]), IndexError, "position 8"),
    (lambda d: rs.Transitions(d)["actions"], TypeError, "whole numbers, not 'actions'"),
    (lambda d: rs.Transitions(d).sample(0), ValueError, "batch_size"),
    (lambda d: rs.Transitions(d).sample(2.0), TypeError, "batch_size"),
    (lambda d: rs.Transitions(d).take([8]), IndexError, "position 8: there are 8"),
    (lambda d: rs.Transitions(d).take([-1]), IndexError, "position -1"),
    (lambda d: rs.Transitions(d).take([0.5]), TypeError, "whole numbers"),
    (lambda d: rs.Transitions(d).take([2**70]), TypeError, "whole numbers"),
    (lambda d: rs.Transitions(d).batches(2, shuffle="random"), ValueError, "shuffle"),
    (lambda d: rs.Transitions(d).batches(2, block_items=4), ValueError, "blocks"),
    (lambda d: rs.Transitions(d).epoch(2, rank=0, world_size=2), ValueError, "same seed"),
    (lambda d: rs.Transitions(d, seed=0).epoch(2, rank=2, world_size=2), ValueError, "rank must be at most 1"),
    (lambda d: rs.Transitions(d, seed=0).epoch(5, rank=0, world_size=2), ValueError, "Lower batch_size"),
    (lambda d: rs.Transitions(d[:1]).refresh(), ValueError, "selection by position"),
    (lambda d: rs.Transitions(d.select([0])).refresh(), ValueError, "selection by id"),
    (lambda d: rs.Transitions(d.partition({"a": 1})["a"]).refresh(), ValueError, "partition"),
    (lambda d: rs.Transitions(d.assign(x=np.zeros(8))).refresh(), ValueError, "assigned"),
    (lambda d: rs.Transitions(d).load_state_dict(rs.Transitions(d[:1]).state_dict()), ValueError, "fingerprint"),
    (lambda d: rs.Transitions(d).load_state_dict(rs.Transitions(d, n_step=2).state_dict()), ValueError, "n_step=2"),
    (lambda d: rs.Transitions(d).load_state_dict({}), ValueError, "state_dict"),
    (resumed_otherwise, ValueError, "mid-pass"),
    (lambda d: rs.Mix([rs.Transitions(d)], [1, 2]), ValueError, "one weight for each"),
    (lambda d: rs.Prioritized(mix(d)), ValueError, "Mix"),
    (lambda d: prioritized(d).update(prioritized(d).sample(2), [1]), ValueError, "one priority for each"),
    (lambda d: prioritized(d).update(prioritized(d).sample(2), [1, np.nan]), ValueError, "finite"),
]


@pytest.mark.parametrize(("call", "builtin", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_arguments(data, call, builtin, message):
    with pytest.raises(builtin, match=message) as caught:
        call(data)
    assert isinstance(caught.value, rs.ReplayStoreError)
