import json
import pickle

import numpy as np
import pytest

import replaystore as rs
from replaystore.errors import InvalidValueError, UnknownNameError
from replaystore.stats import FieldStats, Moments, Stats
from tests.helpers import counting, dataset_of


def with_quantiles(rows, levels):
    return FieldStats(Moments.of(rows), rows.dtype, {q: np.quantile(rows, q, axis=0) for q in levels})


@pytest.fixture
def stats():
    rows = np.array([[0.0, 1.0], [4.0, 1.0]], np.float32)
    return Stats({"observations/arm": with_quantiles(rows, [0.01, 0.5]), "rewards": with_quantiles(rows[:, 0], [])})


def test_it_is_a_read_only_mapping_with_groups(stats):
    assert list(stats) == ["observations/arm", "rewards"]
    assert stats["observations"] == Stats({"arm": stats["observations/arm"]})
    assert "observations" in stats
    assert "observation" not in stats
    assert 3 not in stats
    with pytest.raises(UnknownNameError, match="Choose from: observations/arm, rewards"):
        stats["actions"]
    with pytest.raises(ValueError, match="read-only"):
        stats["observations/arm"].count[0] = 1


def test_a_quantile_must_have_been_computed(stats):
    np.testing.assert_allclose(stats["observations/arm"].quantile(1 - 0.99), [0.04, 1])
    with pytest.raises(UnknownNameError, match=r"quantiles=\[0.9\]"):
        stats["observations/arm"].quantile(0.9)


def test_adding_pools_moments_and_drops_quantiles(stats):
    pooled = stats + Stats.of({"observations": {"arm": [[8.0, 1.0]]}})
    np.testing.assert_array_equal(pooled["observations/arm"].mean, [4, 1])
    assert pooled["rewards"].count == 2
    assert sum([stats, stats]) == stats + stats != stats
    with pytest.raises(UnknownNameError, match="have none"):
        pooled["observations/arm"].quantile(0.5)
    with pytest.raises(InvalidValueError, match=r"'rewards'.*\(\) and \(2,\)"):
        stats + Stats.of({"rewards": np.ones((3, 2))})


def test_a_feature_without_finite_values_is_nan():
    field = Stats.of(np.array([[np.nan, 1.0], [np.inf, 3.0]]))["observations"]
    np.testing.assert_array_equal([field.mean, field.std, field.min, field.max], [[np.nan, x] for x in (2, 1, 1, 3)])
    np.testing.assert_array_equal([field.count, field.nonfinite], [[0, 2], [2, 0]])


def test_json_and_pickle_keep_everything(stats):
    stats = Stats({**stats, "lost": FieldStats(Moments.of([np.nan]), "f2", {0.5: np.nan})})
    assert Stats.from_dict(json.loads(json.dumps(stats.to_dict(), allow_nan=False))) == stats
    assert pickle.loads(pickle.dumps(stats)) == stats


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "O"},
        {"relative": 1},
        {"quantiles": [3]},
        {"quantiles": [{"q": 2, "values": [1]}]},
        {"quantiles": [{"q": 0.5}]},
    ],
)
def test_damaged_json_is_refused(stats, change):
    with pytest.raises(InvalidValueError, match="Expected"):
        Stats.from_dict({"fields": {"rewards": stats.to_dict()["fields"]["rewards"] | change}})


def test_of_an_episode():
    episode = {"observations": [[0.0], [1.0], [5.0]], "rewards": [1, 2], "terminated": True, "metadata": {"a": "b"}}
    found = Stats.of(episode | {"split": "train", "resumed": False})
    assert {path: float(field.mean.item()) for path, field in found.items()} == {"observations": 2, "rewards": 1.5}


def test_of_windows_leaves_padding_out():
    found = Stats.of(
        {
            "observations": np.array([[[1.0], [3.0], [99.0]], [[5.0], [7.0], [9.0]]]),
            "rewards": np.array([[1.0, 99.0], [2.0, 3.0]]),
            "goal": np.array([[10.0], [20.0]]),
            "goal_offset": np.array([1, -1]),
            "valid": np.array([[True, False], [True, True]]),
            "valid_states": np.array([[True, True, False], [True, True, True]]),
            "episode_id": np.arange(2),
        }
    )
    assert {path: field.mean.tolist() for path, field in found.items()} == {
        "observations": [5],
        "rewards": 2,
        "goal": [15],
    }


@pytest.mark.parametrize(
    ("name", "positions", "mask"),
    [
        ("observations", [1, 2, 3], "valid_states"),
        ("actions", [0, 0, 1, 2], "valid"),
        ("rewards", [0, 1, 2, 2], "valid"),
    ],
)
def test_positions_that_fit_the_other_mask_do_not_get_it(name, positions, mask):
    windows = rs.Windows(dataset_of([counting(5)]), steps=3, pad=(2, 2), fields={name: positions})
    with pytest.raises(InvalidValueError, match=rf"padding.*batch\['{mask}'\]"):
        Stats.of(windows.take(range(len(windows))))
    assert Stats.of(windows.take([2, 3]))[name].count == 2 * len(positions)  # these have no padding


def test_a_missing_last_observation_is_not_counted_through_the_step_mask():
    data = dataset_of([{"observations": [1.0, 2.0], "actions": [0, 0], "terminated": True}])
    batch = rs.Windows(data, steps=2, fields={"observations": [1, 2]}).take([0])
    assert batch["valid"].all()
    with pytest.raises(InvalidValueError, match="padding"):
        Stats.of(batch)


def test_a_goal_is_not_masked_whatever_its_shape():
    batch = {"goal": [[1.0, 3.0]], "goal_offset": [1], "valid": [[True, False]], "episode_id": [0]}
    assert Stats.of(batch, leading=2)["goal"].mean == 2


@pytest.mark.parametrize("make", [rs.Transitions, rs.Steps])
def test_the_axes_of_the_indices_count_rows(make):
    sampler = make(dataset_of([{"observations": np.arange(10.0).reshape(5, 2)}]))
    assert Stats.of(sampler.take([[0, 1], [2, 3]])) == Stats.of(sampler.take([0, 1, 2, 3]))
    assert Stats.of(sampler[1]) == Stats.of(sampler.take([1]))


def test_leading_says_which_axes_are_rows():
    batch = {"observations": np.ones((5, 4, 3)), "actions": np.ones((5, 2))}
    assert Stats.of(batch)["observations"].count.shape == (4, 3)
    found = Stats.of(batch, leading={"observations": 2})
    assert (found["observations"].count.tolist(), found["actions"].count.tolist()) == ([20] * 3, [5] * 2)
    assert Stats.of(np.ones(3), leading=0)["observations"].count.tolist() == [1] * 3
    with pytest.raises(InvalidValueError, match="leading="):
        Stats.of({"rewards": 1.0})


@pytest.mark.parametrize(("weight", "repeats"), [(0.8, (1, 2)), (0.0, (1, 0)), (1.0, (0, 1))])
def test_sharing_describes_the_mixture(weight, repeats):
    rng = np.random.default_rng(0)
    a, b = rng.normal(0, 1, (2000, 2)), rng.normal(1, 3, (4000, 2))
    levels = np.arange(1, 100) / 100
    fields = {"g/a": with_quantiles(a, levels), "g/b": with_quantiles(b, levels), "other": with_quantiles(a, [])}
    shared = Stats(fields)._with_mixture("g/a", "g/b", weight)
    mixture = np.concatenate([a] * repeats[0] + [b] * repeats[1])
    assert shared["g/a"] == shared["g/b"]
    assert shared["other"] == fields["other"]
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(shared["g/a"], name), getattr(mixture, name)(axis=0))
    for q in (0.01, 0.5, 0.99):
        np.testing.assert_allclose((mixture <= shared["g/a"].quantile(q)).mean(0), q, atol=0.01)


def test_names_stay_text_when_shown(stats):
    assert "0 .. 2" in repr(stats)
    assert "mean=2" in repr(stats["rewards"])
    odd = Stats({"<b>\x1b[31m": stats["rewards"]})
    assert "<td>&lt;b&gt;" in odd._repr_html_()
    assert "\x1b" not in repr(odd)
