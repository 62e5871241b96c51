"""A `Normalizer` on torch tensors and under JAX's `jit`, beside its results for NumPy arrays."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import replaystore as rs

VALUES = {"observations": ([1e6, -2.0], [0.3, 4.0])}


@pytest.mark.parametrize("clips", [{}, {"clip": 1, "clip_raw": 1e6}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bool])
def test_tensors_give_the_bits_that_arrays_give(dtype, clips):
    normalizer = rs.Normalizer.from_values(VALUES, **clips)
    tensor = torch.from_numpy(np.random.default_rng(0).normal([1e6, 0], [1, 9], (4, 5, 2))).to(dtype)
    before = tensor.clone()
    for function in (normalizer, normalizer.inverse):
        found = function({"next_observations": tensor, "t": tensor})
        assert found["t"] is tensor and torch.equal(tensor, before)
        assert_array_equal(found["next_observations"].numpy(), function(tensor.numpy()), strict=True)


def test_gradients_and_devices():
    normalizer = rs.Normalizer.from_values(VALUES)
    tensor = torch.ones(2, requires_grad=True)
    assert_allclose(torch.autograd.grad(normalizer(tensor).sum(), tensor)[0], [1 / 0.3, 1 / 4])
    assert_allclose(torch.autograd.grad(normalizer.inverse(tensor).sum(), tensor)[0], [0.3, 4])
    result = normalizer(torch.empty(3, 2, device="meta", dtype=torch.bfloat16))
    assert (result.device.type, result.dtype) == ("meta", torch.float32)


def test_bad_tensors():
    normalizer = rs.Normalizer.from_values(VALUES)
    with pytest.raises(ValueError, match=r"has shape \(3,\)"):
        normalizer(torch.ones(3))
    with pytest.raises(TypeError, match="complex"):
        normalizer(torch.ones(2, dtype=torch.complex64))


UNDER_JIT = """
import sys
import numpy as np
import replaystore as rs

normalizer = rs.Normalizer.from_values({"observations": ([1, -2], [0.5, 4])}, clip=3)
values = np.array([[9.0, 2.0], [1.5, 0.0]])
expected = normalizer(values)
assert {"torch", "jax"}.isdisjoint(sys.modules)

import jax

assert np.allclose(jax.jit(normalizer)(values), expected)
assert np.allclose(jax.grad(lambda x: normalizer.inverse(x).sum())(values), [0.5, 4])
assert type(normalizer(jax.numpy.array(values))) is np.ndarray
"""


def test_jax_under_jit():
    subprocess.run([sys.executable, "-c", UNDER_JIT], check=True)  # JAX must not start in a process that forks later
