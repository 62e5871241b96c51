"""Folds, runs divided along time, and bootstraps. Every state here has a value of its own, so a leak shows."""

import pickle
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replaystore as rs
from tests.helpers import assert_same, counting, dataset_of

RUNS = {0: [4, 3, 5], 100: [2, 7], 200: [6], 300: [1, 1, 1, 1], 400: [9], 500: [3]}  # first state: lengths of pieces


@pytest.fixture(scope="module")
def data():
    """The pieces of the runs take turns, as when several environments are recorded."""
    episodes = []
    for k in range(4):
        for start, lengths in RUNS.items():
            if k < len(lengths):
                ends = k == len(lengths) - 1 and start % 200 == 0
                metadata = {"robot": start // 200, "piece": len(episodes)}
                first = start + sum(lengths[:k])
                episodes.append(counting(lengths[k], first, resumed=k > 0, terminated=ends, metadata=metadata))
    return dataset_of(episodes, val_fraction=0.3)


def values(data, field="actions"):
    return sorted(int(value) for episode in data for value in episode[field])


@pytest.mark.parametrize(
    ("count", "by", "size"), [(2, None, 100), (6, None, 100), (3, "robot", 200), (6, "piece", 100)]
)
def test_folds_keep_runs_and_groups_together(data, count, by, size):
    folds = data.folds(count, by=by)
    assert len(folds) == count
    assert sorted(step for _, val in folds for step in values(val)) == values(data)
    for train, val in folds:
        assert len(val) and sorted(values(train) + values(val)) == values(data)
        assert {step // size for step in values(train)}.isdisjoint(step // size for step in values(val))


def test_folds_follow_the_seed_and_not_the_order(data):
    def vals(data, **options):
        return [sorted(val.ids) for _, val in data.folds(3, **options)]

    assert vals(data) == vals(data[::-1]) != vals(data, seed=1)


@pytest.mark.parametrize("compression", ["raw", "png"])
def test_a_run_whose_observations_cannot_be_compared(compression):
    def piece(value, resumed):
        frames = np.full((2 + (compression == "png"), 8, 8), value, np.uint8)  # raw ones lack the last observation
        return {"observations": frames, "actions": [0, 0], "resumed": resumed}

    data = dataset_of([piece(k, k % 2 == 1) for k in range(4)], compression={"observations": compression})
    assert sorted(val.ids.tolist() for _, val in data.folds(2)) == [[0, 1], [2, 3]]


def test_rollouts_that_resume_nothing_here_are_apart():
    assert len(dataset_of([counting(2, 10 * k, resumed=True) for k in range(4)]).folds(4)) == 4


def test_the_ends_of_episodes_do_not_resume_each_other():
    episodes = [counting(8, 100 * k) for k in range(3)]
    data = dataset_of([each | {"observations": each["observations"][:-1]} for each in episodes])
    ends = data.partition({"early": 0.5, "late": 0.5}, along="time")["late"]
    assert sorted(val.ids.tolist() for _, val in ends.folds(3)) == [[0], [1], [2]]
    assert values(ends.folds(2, along="run")[0][1]) == [4, 5, 104, 105, 204, 205]


def stretch(low, high):
    """The steps between these shares of each run."""
    edges = {start: [start + int(share * sum(RUNS[start]) + 0.5) for share in (low, high)] for start in RUNS}
    return [step for start in RUNS for step in range(*edges[start])]


@pytest.mark.parametrize("count", [2, 4])
def test_folds_along_runs_divide_each_as_one(data, count):
    for k, (train, val) in enumerate(data[::-1].folds(count, along="run")):
        assert values(val) == stretch(k / count, (k + 1) / count)
        assert sorted(values(train) + values(val)) == values(data)
        shared = set(values(train, "observations")) & set(values(val, "observations"))
        assert max(Counter(state // 100 for state in shared).values()) <= 2  # one state at each cut
        windows = rs.Windows(train, steps=2, pad=(1, 1), metadata=["robot"])
        batch = windows.take(range(len(windows)))
        assert set(batch["actions"].ravel()) == set(values(train))
        assert_array_equal(batch["metadata"]["robot"], batch["actions"][:, 0] // 200)


@pytest.mark.parametrize("along", ["time", "run"])
def test_folds_cut_where_a_partition_does(data, along):
    parts = data.partition(dict.fromkeys("abcd", 0.25), along=along).values()
    for part, (train, val) in zip(parts, data.folds(4, along=along), strict=True):
        assert values(val) == values(part) and sorted(values(train) + values(val)) == values(data)


def test_partition_along_runs(data):
    parts = data.partition({"a": 0.75, "b": 0.25}, along="run")
    assert (values(parts["a"]), values(parts["b"])) == (stretch(0, 0.75), stretch(0.75, 1))
    assert [episode["terminated"] for episode in parts["a"]].count(True) == 0


def test_select_gives_both_pieces_of_an_episode():
    train, _ = dataset_of([counting(9), counting(9, 100)]).folds(3, along="time")[1]
    assert values(train.select([1])) == [100, 101, 102, 106, 107, 108]


@pytest.mark.parametrize(
    "divide",
    [
        lambda data: data.folds(3)[1],
        lambda data: data.folds(3, along="time")[1],
        lambda data: data.partition({"train": 0.6, "test": 0.4}).values(),
        lambda data: rs.concat([data]).folds(2)[0][0].folds(2, along="time")[0],
    ],
)
def test_samplers_use_the_statistics_of_the_train_part(data, divide):
    def squared(batch):
        return {"squares": batch["actions"] ** 2}

    train, val = divide(data.assign(early=np.concatenate([episode["actions"] for episode in data])))
    steps = np.array(values(train))
    for part in (train, val, val[:1], train.bootstrap(0), pickle.loads(pickle.dumps(val))):
        stats = rs.Transitions(part, derive=squared).stats()
        assert_allclose([stats[key].mean for key in ("actions", "early")], steps.mean())
        assert_allclose(stats["squares"].mean, (steps**2).mean())
    assert rs.Transitions(val, normalize=True).normalizer == rs.Normalizer(train.stats())
    assert rs.Transitions(train.assign(late=np.ones(train.num_steps))).stats()["late"].count == len(steps)
    for options in ({"normalize": ["late"]}, {"normalize": ["squares"], "derive": squared}):
        with pytest.raises(ValueError, match=r"train_sampler\.normalizer"):
            rs.Transitions(val.assign(late=np.ones(val.num_steps)), **options)


@pytest.mark.parametrize("along", ["episode", "time"])
def test_a_concat_of_folds_uses_the_statistics_of_their_train_parts(data, along):
    more = dataset_of([counting(4, 1000 * k) for k in (1, 2, 3)], val_fraction=0)
    first, second = data.folds(3, along=along)[1], more.folds(3, along=along)[1]
    train, val = map(rs.concat, zip(first, second, strict=True))
    for part in (train, val, val[1:], pickle.loads(pickle.dumps(val))):
        assert rs.Transitions(part).stats() == train.stats()
    assert rs.Transitions(rs.concat([first[1], more])).stats() == rs.concat([first[0], more]).stats()
    assert rs.Transitions(train.assign(x=np.ones(train.num_steps))).stats()["x"].count == train.num_steps
    with pytest.raises(ValueError, match=r"train_sampler\.normalizer"):
        rs.Transitions(val.assign(x=np.ones(val.num_steps)), normalize=["x"])
    with pytest.raises(ValueError, match="would leak"):
        rs.Transitions(rs.concat([first[0], more.partition({"a": 0.5, "b": 0.5})["a"]]), normalize=True)


def test_a_mix_of_one_store_has_one_train_part(data):
    (train, val), (other_train, _) = data.folds(2)

    def mix(parts, **options):
        return rs.Mix([rs.Transitions(part, **options) for part in parts], [1, 1])

    assert mix([train, val], normalize=True).stats() == train.stats()
    for parts in ([train, data], [data, train], [train, other_train]):
        with pytest.raises(ValueError, match="unlike statistics of one store"):
            mix(parts).stats()
        with pytest.raises(ValueError, match="unlike scales of one store"):
            mix(parts, normalize=True)


def test_bootstraps_draw_uniformly_with_replacement(data):
    draws = np.array([data.bootstrap(seed).ids for seed in range(300)])
    assert draws.shape == (300, len(data))
    assert_allclose(np.bincount(draws.ravel()), 300, rtol=0.2)
    assert_allclose(np.mean([len(set(ids)) for ids in draws]), 12 * (1 - (11 / 12) ** 12), rtol=0.03)
    assert_array_equal(data.bootstrap(7).ids, draws[7])


def test_a_bootstrap_acts_as_a_store_with_its_episodes(data):
    drawn = data.bootstrap(0)
    assert len(set(drawn.ids)) < len(drawn)
    copy = dataset_of([data[int(episode_id)] for episode_id in drawn.ids])
    assert drawn.stats(quantiles=[0.3]) == copy.stats(quantiles=[0.3])
    assert drawn.table().drop(columns="id").equals(copy.table().drop(columns="id"))
    assert_array_equal(drawn.to_xarray()["observations"], copy.to_xarray()["observations"])
    assert_array_equal(rs.returns_to_go(drawn), rs.returns_to_go(copy))
    for make, options in [(rs.Transitions, {"n_step": 2}), (rs.Sequences, {"steps": 5})]:
        samplers = [make(each, metadata=["piece"], seed=0, **options) for each in (drawn, copy)]
        found, expected = (sampler.sample(64) for sampler in samplers)
        assert_same(found, expected | {"episode_id": drawn.ids[expected["episode_id"]]})
    for along in ("episode", "time", "run"):
        for train, val in drawn.folds(2, along=along):
            assert set(values(train)).isdisjoint(values(val))


REPEATING = [lambda data: data.bootstrap(0), lambda data: data.folds(3, along="time")[1][0]]


@pytest.mark.parametrize("select", REPEATING)
def test_priorities_where_ids_repeat(data, select):
    replay = rs.Prioritized(rs.Transitions(select(data), seed=0), alpha=1)
    priorities = np.arange(len(replay)) + 1.0
    replay.update(replay.take(range(len(replay))), priorities)
    replay.normalizer = None  # a copy then has the priorities' episodes apart from the sampler's
    resumed = rs.Prioritized(rs.Transitions(select(data)), alpha=1)
    resumed.load_state_dict(replay.state_dict())
    for each in (pickle.loads(pickle.dumps(replay)), resumed, replay):
        assert_allclose(each.state_dict()["raw_priorities"], priorities, atol=1e-5)


@pytest.mark.parametrize("select", REPEATING)
@pytest.mark.filterwarnings("ignore:.*repeat an earlier one")
def test_only_merge_writes_repeated_ids(data, select, tmp_path):
    chosen = select(data)
    for write in (chosen.save, lambda path: rs.transform(chosen, dict, path), lambda path: rs.export(chosen, path)):
        with pytest.raises(ValueError, match=r"more than once.*rs\.merge"):
            write(tmp_path / "out.npz")
    assert not list(tmp_path.iterdir())
    assert values(rs.merge([chosen], tmp_path / "merged")) == values(chosen)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.folds(1), "count"),
        (lambda d: d.folds(7), "only 6 groups for 7 folds"),
        (lambda d: d[:0].folds(2), "only 0 groups"),
        (lambda d: d.folds(50, along="run"), "the longest run has 12"),
        (lambda d: d.folds(50, along="time"), "the longest episode has 9"),
        (lambda d: d.folds(2, by="robot", along="time"), "Give only one"),
        (lambda d: d.folds(2, by="day"), "no metadata 'day'"),
        (lambda d: d.bootstrap(-1), "seed"),
        (lambda d: d.bootstrap(0).assign(x=[]), "Assign before bootstrap"),
        (lambda d: d.bootstrap(0).refresh(), "a bootstrap"),
    ],
)
def test_refused(data, call, message):
    with pytest.raises(rs.ReplayStoreError, match=message):
        call(data)


def test_a_bootstrap_of_one_episode_warns_that_it_never_differs():
    with rs.create(None) as writer:
        writer.add_episode(observations=np.arange(4.0))
        with pytest.warns(UserWarning, match="every bootstrap of it is the same"):
            assert writer.dataset().bootstrap(0).lengths.tolist() == [3]
