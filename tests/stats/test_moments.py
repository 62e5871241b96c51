import json
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaystore.errors import InvalidValueError
from replaystore.stats import Moments, feature_shape, moments

DTYPES = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "f2",
    "f4",
    "f8",
    ">f4",
    "g",
]


def assert_describes(found, rows, axis=0):
    values = np.ma.masked_invalid(np.asarray(rows, np.float64))
    count = values.count(axis)
    expected = {
        "count": count,
        "nonfinite": np.ma.getmaskarray(values).sum(axis),
        "mean": np.ma.filled(values.mean(axis), 0),
        "m2": np.ma.filled(values.var(axis), 0) * count,
        "min": values.filled(np.inf).min(axis),
        "max": values.filled(-np.inf).max(axis),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(found, name).ravel(), np.ravel(value), rtol=1e-9, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    rows = (np.random.default_rng(0).random((300, 3)) * 100 - 0.5).astype(int).astype(dtype)
    assert_describes(Moments.of(rows), rows)


@given(st.integers(1, 700), st.sampled_from([(), (1,), (3,), (17,), (2, 5), (256,), (300,)]), st.integers(0, 99))
def test_agrees_with_numpy_whole_and_merged(length, shape, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(3, 2, (length, *shape))
    spoiled = rng.random(rows.shape) < rng.choice([0, 0.01, 0.9])
    rows[spoiled] = rng.choice([np.nan, np.inf, -np.inf], spoiled.sum())
    cut = rng.integers(length + 1)
    assert Moments.of(rows).shape == shape
    assert_describes(Moments.of(rows), rows)
    assert_describes(Moments.of(rows[:cut]) + Moments.of(rows[cut:]), rows)


@pytest.mark.parametrize(
    ("shape", "dtype", "features", "pooled"),
    [
        ((9, 9, 3), "uint8", (3,), (0, 1, 2)),
        ((2, 2, 3), "uint8", (3,), (0, 1, 2)),
        ((16, 16, 12), "uint8", (12,), (0, 1, 2)),
        ((4, 9, 9, 1), "uint16", (1,), (0, 1, 2, 3)),
        ((84, 84), "uint8", (1,), (0, 1, 2)),
        ((2, 64, 64), "uint8", (2, 1, 1), (0, 2, 3)),
        ((2, 3, 16, 16), "uint16", (2, 3, 1, 1), (0, 3, 4)),
        ((128,), "uint8", (128,), 0),
        ((3, 3), "uint8", (3, 3), 0),
        ((9, 9, 3), "int16", (9, 9, 3), 0),
    ],
)
def test_images_are_pooled_by_channel(shape, dtype, features, pooled, monkeypatch):
    monkeypatch.setattr(moments, "_BLOCK_VALUES", 1000)
    rows = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(7, *shape), dtype=dtype)
    found = Moments.of(rows)
    assert found.shape == feature_shape(shape, dtype) == Moments.of(rows[:0]).shape == features
    assert np.broadcast_shapes(features, shape) == shape
    assert_describes(found, rows, pooled)


def test_a_small_spread_around_a_large_mean():
    rows = np.random.default_rng(0).normal(1e6, 0.1, (100_000, 2)).astype(np.float32)
    found = Moments.of(rows)
    np.testing.assert_allclose(found.m2 / found.count, (rows.astype(float) - 1e6).var(0), rtol=1e-8)


def test_a_constant_is_exact():
    found = Moments.of(np.full(100_001, 0.1)) + Moments.of(np.full(7, 0.1))
    assert (found.mean, found.m2) == (0.1, 0)


def test_layout_does_not_change_a_bit_and_the_input_stays_writable():
    rows = np.random.default_rng(0).normal(size=(5000, 6))
    assert Moments.of(rows) == Moments.of(np.asfortranarray(rows)) == Moments.of(np.repeat(rows, 2, 0)[::2])
    assert Moments.of(rows) != Moments.of(rows[1:])
    assert rows.flags.writeable


def test_empty_is_the_identity():
    rows = np.random.default_rng(0).normal(size=(10, 3)) * [1, 1e-200, 1e200]
    some, none = Moments.of(rows), Moments.of(rows[:0])
    assert some + none == some == none + some
    assert none + none == none
    assert Moments.of(np.empty((5, 0))).shape == (0,)


def test_the_input_is_not_copied_whole():
    rows = np.ones((1 << 24, 1), np.float16)
    Moments.of(rows[:1])
    tracemalloc.start()
    try:
        assert Moments.of(rows).count == len(rows)
        assert tracemalloc.get_traced_memory()[1] < rows.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "rows",
    [
        np.random.default_rng(0).normal(size=(9, 2, 3)),
        np.empty((0, 2)),
        np.array([[np.nan, 1.0]]),
        np.array([np.finfo(float).max, -np.finfo(float).max, 3.0]),
    ],
)
def test_json_and_pickle_keep_every_bit(rows):
    found = Moments.of(rows)
    assert Moments.from_dict(json.loads(json.dumps(found.to_dict(), allow_nan=False))) == found
    copy = pickle.loads(pickle.dumps(found))
    assert copy == found
    assert not copy.mean.flags.writeable


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [3]},
        {"shape": [-2]},
        {"shape": [0, 2**70]},
        {"shape": "2"},
        {"count": [1.5, 1]},
        {"count": [-1, 1]},
        {"count": [2**70, 1]},
        {"count": [0, 0]},
        {"mean": [None, 1]},
        {"mean": [float("nan"), 1]},
        {"mean": [10**400, 1]},
        {"mean": ["1", 1]},
        {"mean": [[1], [1]]},
        {"m2": [-1, 0]},
        {"min": [9, 9]},
        {"max": None},
    ],
)
def test_damaged_json_is_refused(change):
    with pytest.raises(InvalidValueError, match="Expected"):
        Moments.from_dict(Moments.of([[1.0, 2.0]]).to_dict() | change)


@pytest.mark.parametrize("rows", [3.0, ["a"], [[1], [1, 2]], [1j], None])
def test_what_is_not_rows_of_numbers_is_refused(rows):
    with pytest.raises(InvalidValueError, match="array"):
        Moments.of(rows)


def test_shapes_must_agree_to_merge():
    with pytest.raises(InvalidValueError, match=r"\(1,\) and \(3,\)"):
        Moments.of(np.ones((2, 1))) + Moments.of(np.ones((2, 3)))


def test_importing_does_not_load_numba():
    subprocess.run(
        [sys.executable, "-c", "import sys, replaystore.stats; assert 'numba' not in sys.modules"], check=True
    )
