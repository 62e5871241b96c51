import shutil
import tracemalloc

import dask
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import replaystore as rs
from replaystore.stats import Moments
from replaystore.views import statistics


def dataset(*episodes, **options):
    with rs.create(None, **{"val_fraction": 0} | options) as writer:
        writer.add_episodes(episodes)
        return writer.dataset()


def seen(observations, **more):
    """An episode with exactly these observations and no last one, so that even one will do."""
    return {"observations": np.asarray(observations), "rewards": np.zeros(len(observations))} | more


def random_episodes(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"observations": rng.normal(5, 2, (steps + rng.integers(2), 3)), "rewards": rng.normal(size=steps)}
        for steps in lengths
    ]


def assert_describes(stats, data):
    for name in ("observations", "rewards"):
        rows = np.concatenate([episode[name] for episode in data])
        assert_array_equal(stats[name].count, len(rows))
        for statistic in ("mean", "std", "min", "max"):
            assert_allclose(getattr(stats[name], statistic), getattr(rows, statistic)(axis=0), atol=1e-12)


@pytest.fixture
def small_pieces(monkeypatch):
    """A few hundred rows then take the paths that gigabytes do."""
    monkeypatch.setattr(statistics, "PIECE_BYTES", 240)
    monkeypatch.setattr(statistics, "GROUP_PIECES", 3)


@pytest.fixture
def rows_read(monkeypatch):
    counts, of = [], Moments.of
    monkeypatch.setattr(Moments, "of", lambda rows: counts.append(len(rows)) or of(rows))
    return counts


def test_uint8_frames_do_not_overflow():
    frames = np.stack([np.zeros((32, 32, 3), np.uint8), np.full((32, 32, 3), 200, np.uint8)])
    data = dataset({"observations": frames})
    for found in (data.stats()["observations"], data.stored_stats()["observations"]):
        assert_allclose([found.mean, found.std], np.full((2, 3), 100))
    assert_array_equal(data.stats(quantiles=[0.25, 0.75])["observations"].quantile(0.75), [200] * 3)


@pytest.mark.parametrize("episodes", [1, 3])
def test_float32_does_not_cancel(episodes):
    data = dataset(*map(seen, np.split(np.float32([10000, 10001, 10002]), episodes)))
    assert_allclose(data.stored_stats()["observations"].std, (2 / 3) ** 0.5)


def test_float32_near_a_million(small_pieces):
    rows = np.random.default_rng(0).normal(1e6, 0.1, 3000).astype(np.float32)
    found = dataset(*map(seen, np.split(rows, 10))).stats()["observations"]
    assert_allclose(found.std, (rows.astype(float) - 1e6).std(), rtol=1e-8)


@pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
def test_a_constant_feature(method):
    normalizer = rs.Normalizer(dataset(seen([5.0, 5.0, 5.0])).stats(quantiles=(0.01, 0.99)), method=method)
    assert (normalizer(5.0), normalizer.inverse(normalizer(5.0))) == (0, 5)


def test_quantiles_are_of_the_pooled_rows():
    found = dataset(seen(np.zeros(900)), seen(np.full(100, 100.0))).stats(quantiles=(0.5, 0.99))["observations"]
    assert (found.quantile(0.5), found.quantile(0.99)) == (0, 100)


def test_the_copy_of_a_missing_last_observation_is_left_out():
    found = dataset(seen([0.0, 10.0])).stats(quantiles=[0.5])["observations"]
    assert (found.count, found.mean, found.quantile(0.5)) == (2, 5, 5)


def test_nonfinite_values_are_counted_and_left_out():
    found = dataset(seen([[1.0, np.nan], [np.inf, 4.0], [3.0, -np.inf]])).stored_stats()["observations"]
    assert_array_equal([found.mean, found.count, found.nonfinite], [[2, 4], [2, 1], [1, 2]])


@settings(max_examples=40)
@given(st.lists(st.integers(2, 40), min_size=1, max_size=8), st.sampled_from(["all", "reversed", "early", "late"]))
def test_selections_describe_exactly_their_episodes(lengths, selection):
    data = dataset(*random_episodes(lengths))
    data = (data.partition({"early": 0.5, "late": 0.5}, along="time") | {"all": data, "reversed": data[::-2]})[
        selection
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "PIECE_BYTES", 240)
        found = data.stats(quantiles=[0.3])
    assert_describes(found, data)
    rows = np.concatenate([episode["observations"] for episode in data])
    assert_allclose(found["observations"].quantile(0.3), np.quantile(rows, 0.3, axis=0))


def test_fields_groups_and_assigned_fields():
    data = dataset({"observations": {"a": [0.0, 2.0], "b": [1, 1]}, "rewards": [1]}).assign(weight=[7.0])
    assert list(data.stats("observations")) == ["observations/a", "observations/b"]
    assert data.stats(["weight"])["weight"].mean == 7
    with pytest.raises(KeyError, match="no field 'obs'"):
        data.stats("obs")
    with pytest.raises(ValueError, match="no episodes"):
        data[:0].stats()


def test_stored_statistics_are_of_the_train_split_whatever_is_selected():
    data = dataset(seen([0.0, 2.0]), seen([100.0], split="val"), seen([4.0]))
    assert data.stored_stats()["observations"].mean == 2
    assert data.split("val").stored_stats() == data[:1].stored_stats() == data.split("train").stats()
    with pytest.raises(ValueError, match="no episodes in its train split"):
        dataset(seen([1.0], split="val")).stored_stats()


def test_updates_equal_a_fresh_computation_to_the_bit(tmp_path, small_pieces):
    for seed, lengths in enumerate([[3], [7, 1], [40, 2, 9], [1], [200, 30], [10]]):
        with rs.append(tmp_path / "s", sync=False, val_fraction=0.3) as writer:
            writer.add_episodes(random_episodes(lengths, seed))
            before_closing = rs.open(tmp_path / "s").stored_stats()
        data = rs.open(tmp_path / "s")
        assert data.stored_stats() == before_closing == data.split("train").stats()
    assert_describes(data.stored_stats(), data.split("train"))


def test_only_new_episodes_are_read(tmp_path, small_pieces, rows_read):
    with rs.create(tmp_path / "s", sync=False, val_fraction=0) as writer:
        writer.add_episodes(random_episodes([500, 500]))
    rows_read.clear()
    rs.open(tmp_path / "s").stored_stats()
    assert sum(rows_read) == 0
    with rs.append(tmp_path / "s", sync=False) as writer:
        writer.add_episodes(random_episodes([20]))
        assert rs.open(tmp_path / "s").stored_stats()["rewards"].count == 1020
        assert 40 <= sum(rows_read) <= 41 + 10 + 30  # of two fields, and each one's unfinished piece


@pytest.mark.parametrize("ring", [False, True])
def test_deleted_and_evicted_episodes_are_forgotten(tmp_path, small_pieces, ring):
    with rs.create(tmp_path / "s", sync=False, val_fraction=0, keep_episodes=3 if ring else None) as writer:
        writer.add_episodes([seen(np.full((50, 3), 1e12)), *random_episodes([30, 30])])
    old = rs.open(tmp_path / "s")
    with rs.append(tmp_path / "s", sync=False) as writer:
        writer.add_episodes(random_episodes([60], seed=1))
        if not ring:
            writer.delete([0])
        assert_describes(writer.dataset().stored_stats(), writer.dataset())
    new = rs.open(tmp_path / "s")
    assert new.ids.tolist() == [1, 2, 3]
    assert new.stored_stats() == new.stats()
    if not ring:
        assert old.stored_stats() == old.stats() == rs.open(tmp_path / "s", version=old.version).stored_stats()


@pytest.mark.parametrize("damage", ["missing", "cut", "changed"])
def test_the_cache_is_never_needed(tmp_path, damage):
    with rs.create(tmp_path / "s", sync=False) as writer:
        writer.add_episode(**seen([1234.0, 1234.0]))
    cache = tmp_path / "s" / "_cache" / "zarr.json"
    text = cache.read_text()
    assert "1234.0" in text
    if damage == "missing":
        shutil.rmtree(cache.parent)
    else:
        cache.write_text(text[:40] if damage == "cut" else text.replace("1234.0", "4321.0"))
    assert rs.open(tmp_path / "s").stored_stats()["observations"].mean == 1234


def test_an_interrupted_recording_has_matching_statistics(tmp_path):
    with pytest.raises(KeyboardInterrupt), rs.create(tmp_path / "s", sync=False, val_fraction=0) as writer:
        writer.add_episodes(random_episodes([5, 6]))
        raise KeyboardInterrupt
    data = rs.open(tmp_path / "s")
    assert len(data) == 2
    assert_describes(data.stored_stats(), data)


def test_saved_statistics_keep_their_quantiles_and_never_change(tmp_path):
    with rs.create(tmp_path / "s", sync=False) as writer:
        writer.add_episodes(random_episodes([9]))
        saved = writer.dataset().stats(quantiles=[0.01, 0.99])
        writer.save_stats("v1", saved)
        writer.add_episodes(random_episodes([9], seed=1))
        with pytest.raises(ValueError, match="already has statistics named 'v1'"):
            writer.save_stats("v1", writer.dataset().stats())
    rs.open(tmp_path / "s").save(tmp_path / "copy")
    assert rs.open(tmp_path / "s").stored_stats("v1") == rs.open(tmp_path / "copy").stored_stats("v1") == saved
    with pytest.raises(KeyError, match="Choose from: train, v1"):
        rs.open(tmp_path / "s").stored_stats("v2")


def test_large_fields_go_through_dask_and_give_the_same_bits(small_pieces, monkeypatch):
    episodes = random_episodes([300, 5, 700])
    data, graphs = dataset(*episodes), []

    def scheduler(graph, keys, **options):
        graphs.append(keys)
        return dask.get(graph, keys)

    with dask.config.set(scheduler=scheduler):
        data[1:2].stats()
        assert not graphs
        found = data.stats()
        assert graphs
    assert_describes(found, data)
    assert found == data.stats() == dataset(*episodes, compression="zstd").stats()
    monkeypatch.setattr(statistics, "_DASK_FROM_GROUPS", 10**9)
    assert found == data.stats()


def test_memory_does_not_grow_with_the_field():
    frames = np.zeros((100, 128, 128, 3), np.uint8)
    data = dataset(*[{"observations": frames}] * 12)
    data[:1].stats(quantiles=[0.5])
    tracemalloc.start()
    try:
        assert data.stats(quantiles=[0.5])["observations"].count[0] == 1200 * 128 * 128
        assert tracemalloc.get_traced_memory()[1] < 12 * frames.nbytes * 0.6
    finally:
        tracemalloc.stop()


def test_hindsight_refits_quantiles_on_the_mixture_of_goals():
    rng = np.random.default_rng(0)
    achieved, desired = rng.normal(0, 1, (10_000, 1)), rng.normal(0, 3, (10_000, 1))
    data = dataset({"observations": {"achieved_goal": achieved, "desired_goal": desired}, "rewards": np.zeros(9999)})
    normalizer = rs.Normalizer(data.stats(quantiles=(0.01, 0.99)), method="quantile")
    sampler = rs.Transitions(data, hindsight=rs.Hindsight(lambda a, g, info: np.zeros(len(a))), normalize=normalizer)
    sampler.refresh(renormalize=True)
    mixture = np.concatenate([achieved] * 4 + [desired])
    for name in ("achieved_goal", "desired_goal"):
        found = sampler.normalizer(mixture, field=f"observations/{name}")
        assert_allclose([(found < -1).mean(), (found > 1).mean()], 0.01, atol=0.001)
