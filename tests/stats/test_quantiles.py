import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaystore.errors import InvalidValueError
from replaystore.stats import Moments, quantiles, quantiles_of

LEVELS = [0, 0.01, 0.3, 0.5, 0.99, 1]


def found_for(rows, levels=LEVELS, read=None):
    found = quantiles_of(read or rows.__getitem__, len(rows), rows.shape[1:], rows.dtype, levels, Moments.of(rows))
    return np.stack([found[q] for q in levels])


@given(
    st.integers(1, 3000),
    st.sampled_from([(), (3,), (2, 3)]),
    st.sampled_from(["f8", "f4", "f2", "int8", "uint8", "uint16", "int64", "bool"]),
    st.sampled_from([64, 5000, 1 << 28]),
)
def test_exact_on_small_data_whatever_the_memory(length, shape, dtype, budget):
    rows = np.random.default_rng(length).normal(0, 40, (length, *shape))
    rows = rows.astype(dtype) if dtype[0] == "f" else rows.astype(int).astype(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantiles, "_MEMORY_BYTES", budget)
        patch.setattr(quantiles, "_BLOCK_BYTES", max(budget, 1000))
        np.testing.assert_allclose(found_for(rows), np.quantile(rows.astype(float), LEVELS, 0), atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "dtype", "pooled"),
    [((16, 16, 3), "uint8", (0, 1, 2)), ((2, 64, 64), "uint8", (0, 2, 3)), ((128, 128), "uint16", (0, 1, 2))],
)
def test_images_take_one_pass_in_small_blocks(shape, dtype, pooled, monkeypatch):
    monkeypatch.setattr(quantiles, "_BLOCK_BYTES", 1 << 16)
    rows = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(40, *shape), dtype=dtype, endpoint=True)
    asked = []
    found = found_for(rows, read=lambda numbers: asked.append(numbers) or rows[numbers])
    np.testing.assert_allclose(found.ravel(), np.quantile(rows.astype(float), LEVELS, pooled).ravel())
    np.testing.assert_array_equal(np.concatenate(asked), np.arange(40))
    assert max(map(len, asked)) * rows[0].nbytes <= 1 << 16


def test_nonfinite_values_are_left_out():
    rows = np.array([[1, np.nan], [-np.inf, np.inf], [3, np.nan], [np.nan, np.nan], [np.inf, -np.inf]])
    np.testing.assert_array_equal(found_for(rows, [0, 0.25, 1]), [[1, np.nan], [1.5, np.nan], [3, np.nan]])
    assert np.isnan(found_for(rows[:0])).all()


def test_a_huge_periodic_field_is_within_a_thousandth_in_rank():
    total, period = 1 << 40, 1 << 17  # the period is exactly the distance between evenly spaced samples

    def read(numbers):
        return np.stack([numbers % period / period, numbers / total], axis=1).astype(np.float32)

    levels = [0.01, 0.25, 0.5, 0.99]
    found = quantiles_of(read, total, (2,), np.float32, levels, Moments.of([[0.0, 0.0], [1.0, 1.0]]))
    for q in levels:
        assert np.abs(found[q] - q).max() < 0.001


def sample_rows(total, row_shape, dtype):
    return np.concatenate(
        list(quantiles.sample_blocks(total, min(total, quantiles._SAMPLE_ROWS), row_shape, np.dtype(dtype)))
    )


def test_the_sample_is_sorted_distinct_and_independent_of_block_size(monkeypatch):
    monkeypatch.setattr(quantiles, "_SAMPLE_ROWS", 1000)
    np.testing.assert_array_equal(sample_rows(1000, (3,), "f4"), np.arange(1000))
    for total in (1001, 12_345, 2**62):
        rows = sample_rows(total, (3,), "f4")
        assert len(rows) == 1000
        assert (np.diff(rows) > 0).all()
        assert 0 <= rows[0] < rows[-1] < total
        np.testing.assert_array_equal(rows, sample_rows(total, (256, 256, 3), "uint8"))


def test_the_extremes_are_exact_under_sampling(monkeypatch):
    monkeypatch.setattr(quantiles, "_SAMPLE_ROWS", 10)
    np.testing.assert_array_equal(found_for(np.arange(10_000.0), [0, 1]), [0, 9999])


@pytest.mark.parametrize("q", [-0.1, 99, float("nan"), "0.5"])
def test_bad_levels_are_refused(q):
    with pytest.raises(InvalidValueError, match="quantile must be"):
        found_for(np.ones(3), [q])
