"""Transitions of raw fields in two compiled calls. A live sampler makes each batch alone, so every call counts."""

import math
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.sampling.batch.builder import SamplerConfig
from replaystore.sampling.batch.plan import RewardTransform, TransitionShape
from replaystore.sampling.batch.rewards import PendingSums
from replaystore.sampling.live.index import LiveIndex
from replaystore.stats import Affine
from replaystore.storage.columns.joined import JoinedRawColumn, JointGather

# What `LiveIndex.plan_transitions` writes at the start of the block, in this order.
_PLANNED = {"episode_id": "i8", "t": "i8", "discounts": "f4", "terminations": "?", "truncations": "?"}
_KNOWN_OPTIONS = {"items", "initial_items", "paths", "reward_transform"}
_KNOWN_OF_ITEMS = {"horizon", "gamma", "lookback", "summed", "open_rule"}
_BLOCK = "/"  # no field has this name
MAX_BYTES = 8 << 20  # of a batch. Beyond this, copying is all that counts


def fusable_shape(config: SamplerConfig) -> TransitionShape | None:
    """None if any option is set that this module does not know, so that it cannot skip one that is added later."""
    for options, known in (config, _KNOWN_OPTIONS), (config.items, _KNOWN_OF_ITEMS):
        others = [value for name, value in vars(options).items() if name not in known]
        if not all(value is None or (isinstance(value, Sized) and not len(value)) for value in others):
            return None
    return config.items.transition_shape()


class FusedTransitions:
    """The batches of one size. `outputs` are the path, column and role of each field, as `BatchBuilder` has them."""

    def __init__(
        self,
        outputs: Sequence[tuple[str, JoinedRawColumn, str]],
        shape: TransitionShape,
        affines: Mapping[str, Affine],
        transform: RewardTransform | None,
        size: int,
    ) -> None:
        self._shape = shape
        self._weights: Array = np.cumprod([1.0, *[shape.gamma] * shape.n_step])
        self._parts: dict[str, tuple[np.dtype[Any], int]] = {}  # each key of a batch, and its offset in one block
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
        summed = [path for path, _, role in outputs if role == "summed"]
        self._summed = [(path, affines.get(path), transform if path == "rewards" else None) for path in summed]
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
        self._record = np.dtype(
            {
                "names": [_BLOCK, *self._parts],
                "formats": [(np.uint8, (self._bytes,)), *(dtype for dtype, _ in self._parts.values())],
                "offsets": [0, *(offset for _, offset in self._parts.values())],
            }
        )

    def _add(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._parts[key] = np.dtype((dtype, shape)), self._bytes
        self._bytes += math.prod(shape) * dtype.itemsize

    def make(self, index: LiveIndex, indices: Ints) -> dict[str, Array] | None:
        """None if a page of the store is not mapped."""
        record = np.empty((), self._record)  # its fields are the quickest way to many views of one block
        block = record[_BLOCK]
        index.plan_transitions(indices, self._shape.history, self._weights, self._rows, block)
        if not self._gather(self._rows, block):
            return None
        batch: dict[str, Array] = {key: record[key] for key in self._parts}
        batch["index"] = indices
        for path, affine, transform in self._summed:
            terms = batch[path]
            if affine is None and transform is None and self._shape.n_step == 1 and terms.dtype.kind == "f":
                batch[path] = terms[:, 0].astype(np.float32)
            else:
                sums = PendingSums(terms, self._terms, self._weights, affine, transform=transform)
                batch[path] = sums.compute(0, len(indices))
        for key, affine, rows in self._normalized:
            batch[key] = affine(batch[key])
            if rows is not None:
                batch[key][rows < 0] = 0
        return batch
