import copy
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from replaystore.errors import InvalidValueError
from replaystore.stats import FieldStats, Moments, Normalizer, Stats

METHODS = ["standard", "minmax", "quantile"]


def stats_of(**fields):
    arrays = {name.replace("__", "/"): np.asarray(rows) for name, rows in fields.items()}
    return Stats(
        {
            path: FieldStats(Moments.of(rows), rows.dtype, {q: np.quantile(rows, q, axis=0) for q in (0.01, 0.99)})
            for path, rows in arrays.items()
        }
    )


@pytest.fixture
def stats():
    return stats_of(
        observations__arm=[[0.0, 10.0], [4.0, 30.0]],
        observations__mode=[1, 3],
        actions=[[-2.0], [6.0]],
        rewards=[0.0, 1.0],
    )


@pytest.mark.parametrize(
    ("method", "expected"),
    [("standard", np.array([-50, 0, 49]) / 850**0.5), ("minmax", [-1, 0, 0.98]), ("quantile", [-50 / 49, 0, 1])],
)
def test_methods(method, expected):
    normalizer = Normalizer(stats_of(observations=np.arange(101.0)), method=method)
    found = normalizer(np.array([0, 50, 99]))
    assert found.dtype == np.float32
    assert_allclose(found, expected, rtol=1e-6)
    assert_allclose(normalizer.inverse(found), [0, 50, 99], atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_constant_feature_goes_to_zero_and_back(method):
    normalizer = Normalizer(stats_of(observations=[5.0, 5.0, 5.0]), method=method)
    assert_array_equal(normalizer([5.0, 6.0]), [0, 1])
    assert normalizer.inverse(normalizer(5.0)) == 5


def test_min_std_and_both_clips():
    normalizer = Normalizer(stats_of(observations=[[0.0, -100.0], [0.0, 100.0]]), clip_raw=200, min_std=0.01, clip=5)
    found = normalizer([[0.02, 1000], [-1, -np.inf], [np.nan, 50]])
    assert_array_equal(found, [[2, 2], [-5, -2], [np.nan, 0.5]])


def test_the_arithmetic_is_in_float64():
    rows = np.random.default_rng(0).normal(1e6, 0.1, 1000).astype(np.float32)
    found = Normalizer(Stats.of(rows))(rows)
    assert_allclose([found.mean(), found.std()], [0, 1], atol=1e-6)


def test_a_feature_that_was_never_finite_is_left_alone():
    assert_array_equal(Normalizer(Stats.of([[np.nan, 0.0], [np.nan, 4.0]]))([3.0, 4.0]), [3, 1])


def test_images_are_normalised_only_when_named():
    frames = np.stack([np.zeros((8, 8, 3), np.uint8), np.full((8, 8, 3), 200, np.uint8)])
    assert Normalizer(Stats.of(frames))({"observations": frames})["observations"] is frames
    assert_array_equal(Normalizer(Stats.of(frames), fields="observations")(frames)[:, 0, 0, 0], [-1, 1])


def test_a_batch_keeps_its_layout_and_is_not_changed(stats):
    observation = {"arm": np.array([[4.0, 10.0]]), "mode": np.array([1])}
    batch = {"observations": observation, "next_observations": observation, "actions": np.ones((1, 1)), 3: "other"}
    before = copy.deepcopy(batch)
    found = Normalizer(stats)(batch)
    normalised = {"arm": [[1, -1]], "mode": [1]}
    np.testing.assert_equal(found, batch | {"observations": normalised, "next_observations": normalised})
    np.testing.assert_equal(batch, before)
    np.testing.assert_equal(Normalizer(stats).inverse(found), before)


def test_flat_dicts_single_observations_and_named_arrays(stats):
    normalizer = Normalizer(stats, fields=["observations/arm", "actions"])
    np.testing.assert_equal(normalizer({"next_observations/arm": [4, 10]}), {"next_observations/arm": [1, -1]})
    np.testing.assert_equal(normalizer({"arm": [4, 10], "mode": 3}), {"arm": [1, -1], "mode": 3})
    assert_array_equal(normalizer.inverse(np.ones((2, 3, 1)), field="actions"), np.full((2, 3, 1), 6))
    with pytest.raises(InvalidValueError, match="field="):
        normalizer(np.ones(2))
    with pytest.raises(KeyError, match="no field 'rewards'"):
        normalizer(np.ones(2), field="rewards")


def test_an_observation_of_a_tuple_space():
    normalizer = Normalizer(stats_of(observations__0=[0.0, 4.0], observations__1=[1, 2]))
    assert normalizer({"observations": (4.0, 2)}) == {"observations": (1.0, 2)}


def test_methods_by_field(stats):
    normalizer = Normalizer(stats, method={"actions": "quantile", "observations": "minmax"})
    assert list(normalizer._affines) == ["observations/arm", "actions"]
    assert_allclose(normalizer._affines["actions"].gain, 1 / 3.92)
    assert (normalizer._quantiles_needed, Normalizer(stats)._quantiles_needed) == ((0.01, 0.99), ())
    specific = Normalizer(
        stats, fields="observations", method={"observations/arm": "minmax", "observations": "quantile"}
    )
    assert_allclose(specific._affines["observations/arm"].scale, [2, 10])
    assert_allclose(specific._affines["observations/mode"].scale, 0.98)


def test_from_values():
    normalizer = Normalizer.from_values({"observations": {"arm": ([1, 2], 2)}}, clip=3)
    assert_array_equal(normalizer([3, 100]), [1, 3])
    assert Normalizer.from_dict(normalizer.to_dict()) == normalizer
    with pytest.raises(InvalidValueError, match="from_values"):
        normalizer._refit(stats_of(observations__arm=[[1.0, 2.0]]))


def test_a_pickle_of_the_first_release_still_works(stats):
    normalizer, older = Normalizer(stats), Normalizer.__new__(Normalizer)
    vars(older).update({name: vars(normalizer)[name] for name in ("_options", "_clips", "_affines")})
    assert pickle.loads(pickle.dumps(older)) == normalizer


def test_json_and_pickle_keep_values_and_options(stats):
    options = {"fields": ("actions", "rewards"), "method": {"rewards": "quantile"}, "clip": 5, "min_std": 7}
    normalizer = Normalizer(stats, **options)
    other = stats_of(actions=[[0.1], [0.7]], rewards=[3.0, 4.0])
    through_json = Normalizer.from_dict(json.loads(json.dumps(normalizer.to_dict(), allow_nan=False)))
    for restored in (through_json, pickle.loads(pickle.dumps(normalizer))):
        assert restored == normalizer
        assert restored._refit(other) == Normalizer(other, **options) != normalizer
    assert "clip=5.0" in repr(normalizer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "robust"}, "one of 'standard'"),
        ({"method": {"actions": "robust"}}, "one of 'standard'"),
        ({"method": {"action": "minmax"}}, "no field 'action'"),
        ({"method": {"actions": "minmax"}, "fields": ["rewards"]}, "Add it to fields="),
        ({"fields": ["observation"]}, "no field 'observation'"),
        ({"fields": 3}, "names of fields"),
        ({"clip": 0}, "above 0"),
        ({"clip": (-1, 1)}, "must be a number"),
        ({"clip_raw": float("nan")}, "clip_raw must be"),
        ({"min_std": -1}, "min_std must be"),
    ],
)
def test_bad_options_are_refused(stats, options, message):
    with pytest.raises(InvalidValueError, match=message):
        Normalizer(stats, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda stats: Normalizer(dict(stats)), "must be a Stats"),
        (lambda stats: Normalizer(stats["observations"]), "no field 'observations'"),
        (lambda stats: Normalizer(stats + stats, method="quantile"), r"quantiles=\(0.01, 0.99\)"),
        (lambda stats: Normalizer(Stats.of(np.empty((0, 2)))), "no rows"),
        (lambda stats: Normalizer(stats)(np.ones((5, 1))), r"must match \(2,\)"),
        (lambda stats: Normalizer(stats)(["a", "b"]), "array of bools"),
        (lambda stats: Normalizer(stats)({"observations": np.ones(2)}), "must be a dict"),
        (lambda stats: Normalizer.from_values({"a": (0, 0)}), "above 0"),
        (lambda stats: Normalizer.from_values({"a": (np.nan, 1)}), "finite shift"),
        (lambda stats: Normalizer.from_values({"a": ([0, 0], [1, 1, 1])}), "has shape"),
        (lambda stats: Normalizer.from_values({"a": 1}), r"\(shift, scale\)"),
        (lambda stats: Normalizer.from_values({"next_observations": (0, 1)}), "like observations"),
        (lambda stats: Normalizer.from_dict(stats.to_dict()), "Expected"),
        (lambda stats: Normalizer.from_dict([]), "Expected"),
    ],
)
def test_bad_inputs_are_refused(stats, call, message):
    with pytest.raises(InvalidValueError, match=message):
        call(stats)
