"""Transitions of raw fields in two compiled calls. A live sampler makes each batch alone, so every call counts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.sampling.batch.plan import TransitionShape
from replaystore.sampling.batch.rewards import PendingSums
from replaystore.sampling.live.index import LiveIndex
from replaystore.stats import Affine
from replaystore.storage.columns.joined import JoinedRawColumn, JointGather

# What `LiveIndex.plan_transitions` writes at the start of the block, in this order.
_PLANNED = {"episode_id": "i8", "t": "i8", "discounts": "f4", "terminations": "?", "truncations": "?"}
MAX_BYTES = 8 << 20  # of a batch. Beyond this, copying is all that counts


class _Part(NamedTuple):
    """The arguments of `np.ndarray` for one key of a batch, but for the block of memory that all keys share."""

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


class FusedTransitions:
    """The batches of one size. `outputs` are the path, column and role of each field, as `BatchBuilder` has them."""

    def __init__(
        self,
        outputs: Sequence[tuple[str, JoinedRawColumn, str]],
        shape: TransitionShape,
        affines: Mapping[str, Affine],
        size: int,
    ) -> None:
        self._shape = shape
        self._weights = np.cumprod([1.0, *[shape.gamma] * shape.n_step])
        self._parts: list[_Part] = []
        self._bytes = 0
        for key, dtype in _PLANNED.items():
            self._add(key, (size,), np.dtype(dtype))
        states = size * shape.history
        self._rows = np.empty(2 * states + size + size * shape.n_step, np.int64)  # of each role, in the order below
        self._terms = self._rows[2 * states + size :].reshape(size, shape.n_step)
        stacked = (size, shape.history) if shape.history > 1 else (size,)
        roles = {
            "observed": (0, 2, stacked),
            "state": (0, 1, stacked),
            "step": (2 * states, 1, (size,)),
            "summed": (2 * states + size, 1, self._terms.shape),
        }
        reads = []
        self._summed = [(path, affines.get(path)) for path, _, role in outputs if role == "summed"]
        self._normalized: list[tuple[str, Affine, Ints | None]] = []  # with the rows, if some may be -1
        for path, column, role in outputs:
            first, groups, leading = roles[role]
            count = math.prod(leading)
            self._bytes += -self._bytes % 64
            reads.append((column, first, groups, count, self._bytes))
            for group, key in enumerate((path, "next_" + path)[:groups]):
                self._add(key, leading + column.shape, column.dtype)
                if role != "summed" and path in affines:
                    rows = self._rows[group * count :][:count].reshape(leading) if len(leading) > 1 else None
                    self._normalized.append((key, affines[path], rows))
        self._gather = JointGather(reads)

    def _add(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._parts.append(_Part(key, shape, dtype, self._bytes))
        self._bytes += math.prod(shape) * dtype.itemsize

    def make(self, index: LiveIndex, indices: Ints) -> dict[str, Array] | None:
        """None if a page of the store is not mapped."""
        block = np.empty(self._bytes, np.uint8)
        index.plan_transitions(indices, self._shape.history, self._weights, self._rows, block)
        if not self._gather(self._rows, block):
            return None
        batch: dict[str, Array] = {key: np.ndarray(shape, dtype, block, at) for key, shape, dtype, at in self._parts}
        batch["index"] = indices
        for path, affine in self._summed:
            if affine is None and self._shape.n_step == 1 and batch[path].dtype == np.float64:
                batch[path] = batch[path][:, 0].astype(np.float32)
            else:
                batch[path] = PendingSums(batch[path], self._terms, self._weights, affine).compute(0, len(indices))
        for key, affine, rows in self._normalized:
            batch[key] = affine(batch[key])
            if rows is not None:
                batch[key][rows < 0] = 0
        return batch
