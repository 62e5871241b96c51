"""A normalizer's map for torch tensors, and for the arrays that JAX traces. Neither library is imported here."""

import math
import sys
from typing import Any

from replaystore.errors import InvalidTypeError
from replaystore.stats.affine import Affine


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_traced(value: Any) -> bool:
    """Whether this is a JAX array under `jit`, `grad` or `vmap`. NumPy can read any other."""
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)


def apply(affine: Affine, name: str, values: Any, inverse: bool) -> Any:
    """As `affine(values)` or `affine.inverse(values)`, in float64 wherever the device or JAX's settings allow it."""
    if "complex" in str(values.dtype):
        raise InvalidTypeError(f"{name} must be an array of bools, integers or floats, not of {values.dtype}.")
    constants = affine.shift, affine.scale if inverse else affine.gain
    if is_tensor(values):
        torch = sys.modules["torch"]
        dtype = torch.float32 if values.device.type == "mps" else torch.float64
        shift, factor = (torch.tensor(constant, dtype=dtype, device=values.device) for constant in constants)
        return _mapped(affine, values.to(dtype), shift, factor, inverse).float()
    return _mapped(affine, values.astype(float), *constants, inverse).astype("float32")


def _mapped(affine: Affine, values: Any, shift: Any, factor: Any, inverse: bool) -> Any:
    if inverse:
        return values * factor + shift
    if affine.clip_raw < math.inf:
        values = values.clip(-affine.clip_raw, affine.clip_raw)
    values = (values - shift) * factor
    return values.clip(-affine.clip, affine.clip) if affine.clip < math.inf else values
