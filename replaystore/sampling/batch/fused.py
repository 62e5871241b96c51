"""Transitions in few calls. For a batch that is made alone, each call costs about as much as copying 50 rows."""

import math
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array, Bytes, Floats, Ints
from replaystore._jit import kernel
from replaystore.sampling.batch.config import SamplerConfig
from replaystore.sampling.batch.hindsight import Relabelled
from replaystore.sampling.batch.plan import TransitionShape
from replaystore.sampling.batch.rewards import PendingSums
from replaystore.stats import Affine
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.joint_gather import JointGather

MAX_ITEMS = 8192  # beyond this, copying is all that counts
_MAX_STEPS = 64
_MAX_JOINT_BYTES = 1024  # of a field in an item. A wider field gets an array of its own, so that no other key holds it
_MAX_LAYOUTS = 64
# What `_plan` writes, in this order.
_LABELS = {"episode_id": "i8", "t": "i8", "discounts": "f4", "terminations": "?", "truncations": "?"}
_KNOWN_OPTIONS = {"items", "initial_items", "paths", "reward_transform", "hindsight"}
_KNOWN_OF_ITEMS = {"horizon", "gamma", "lookback", "summed", "open_rule"}
_BYTES = "/"  # no field has this name


def fusable_shape(config: SamplerConfig) -> TransitionShape | None:
    """None if any option is set that this module does not know, so that it cannot skip one that is added later."""
    for options, known in (config, _KNOWN_OPTIONS), (config.items, _KNOWN_OF_ITEMS):
        others = [value for name, value in vars(options).items() if name not in known]
        if not all(value is None or (isinstance(value, Sized) and not len(value)) for value in others):
            return None
    shape = config.items.transition_shape()
    return shape if shape is not None and shape.n_step <= _MAX_STEPS else None


class _Layout(NamedTuple):
    """Where the parts of a batch of one size lie. A record's fields are the quickest way to many views of one block."""

    labels: np.dtype[Any]
    block: np.dtype[Any]  # of the fields that are gathered jointly
    joint_reads: Ints
    reads: list[
        tuple[str, str, slice, tuple[int, ...]]
    ]  # each field's path and role, and the place and shape of its rows


class FusedTransitions:
    """It plans in one compiled call, and gathers all narrow raw fields in another. Threads may share it.

    `roles` and `columns` are by path, as `BatchBuilder` has them.
    """

    def __init__(
        self,
        config: SamplerConfig,
        shape: TransitionShape,
        roles: Mapping[str, str],
        columns: Mapping[str, Column],
        affines: Mapping[str, Affine],
    ) -> None:
        self._shape = shape
        self._roles = roles
        self._affines = affines
        self._transform = config.reward_transform
        self._runs_user_code = config.runs_user_code
        self._desired = config.hindsight and config.hindsight._desired
        self._powers: Floats = np.cumprod([1.0, *[shape.gamma] * shape.n_step])
        self._narrow = [
            path
            for path, role in roles.items()
            if columns[path].row_bytes * shape.history <= _MAX_JOINT_BYTES and (role == "summed" or path not in affines)
        ]
        self._columns = columns
        self._joint = JointGather(columns, self._narrow)
        self._layouts: dict[int, _Layout] = {}

    def with_columns(self, columns: Mapping[str, Column]) -> "FusedTransitions":
        """For the same fields in another snapshot."""
        new = object.__new__(FusedTransitions)
        vars(new).update(vars(self), _columns=columns, _joint=JointGather(columns, self._narrow))
        if new._joint.names != self._joint.names:
            new._layouts = {}
        return new

    def _new_layout(self, size: int) -> _Layout:
        n_step, _, history = self._shape
        stacked = (size, history) if history > 1 else (size,)
        steps = 2 * size * history
        places = {  # among the rows that `_plan` returns
            "observed": (0, (2, *stacked)),
            "state": (0, (1, *stacked)),
            "step": (steps, (1, size)),
            "summed": (steps + size, (1, size, n_step)),
        }
        reads = []
        joint_reads = []
        arrays = {}
        for path, role in self._roles.items():
            first, shape = places[role]
            reads.append((path, role, slice(first, first + math.prod(shape)), shape))
            if path in self._joint.names:
                column = self._columns[path]
                arrays[path] = np.dtype((column.dtype, shape + column.shape))
                joint_reads.append([first, shape[0], math.prod(shape[1:])])
        block, offsets = _record(arrays, 64)
        labels, _ = _record({key: np.dtype((dtype, (size,))) for key, dtype in _LABELS.items()}, 1)
        described = [[*read, offset] for read, offset in zip(joint_reads, offsets, strict=True)]
        layout = _Layout(labels, block, np.array(described, np.int64).reshape(-1, 4), reads)
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        self._layouts[size] = layout
        return layout

    def make(self, indices: Ints, found: Ints, finished: int, relabelled: Relabelled | None) -> dict[str, Array]:
        """A flat batch of the items that were `found`. Items from `finished` on are of episodes that have not ended.

        With `relabelled`, `set_times` has been applied to `found`, and otherwise not.
        """
        size = len(indices)
        label_record, block_record, joint_reads, reads = self._layouts.get(size) or self._new_layout(size)
        labels, block = np.empty((), label_record), np.empty((), block_record)
        history, joint = self._shape.history, self._joint
        skipped = history - 1 if relabelled is None else 0
        rows = _plan(indices, found, finished, skipped, history, self._powers, labels[_BYTES])
        joint.gather(rows, joint_reads, block[_BYTES])
        batch: dict[str, Array] = {}
        pending = None
        for path, role, place, shape in reads:
            affine = self._affines.get(path)
            if path in joint.names:
                values = block[path]
            else:
                values = self._columns[path].gather(rows[place].reshape(shape), None if role == "summed" else affine)
            if role != "summed":
                if relabelled is not None and path == self._desired:
                    relabelled.write_goals(values, rows[place].reshape(shape), self._columns[path].dtype, affine)
                batch[path] = values[0]
                if role == "observed":
                    batch["next_" + path] = values[1]
            elif self._runs_user_code and path == "rewards":
                terms = rows[place].reshape(shape[1:])
                pending = PendingSums(values[0], terms, self._powers, affine, relabelled, self._transform)
            elif affine is None and values.shape == (1, size, 1) and values.dtype.kind == "f":
                batch[path] = values.ravel().astype(np.float32)
            else:
                batch[path] = PendingSums(values[0], rows[place].reshape(shape[1:]), self._powers, affine).compute(
                    0, size
                )
        batch["discounts"] = labels["discounts"]
        batch["terminations"] = labels["terminations"]
        batch["truncations"] = labels["truncations"]
        batch["index"] = indices
        batch["episode_id"] = labels["episode_id"]
        batch["t"] = labels["t"]
        if relabelled is not None:
            batch["relabeled"] = relabelled.mask
        if pending is not None:
            batch["rewards"] = pending.compute(0, size)
        return batch


def _record(arrays: Mapping[str, np.dtype[Any]], alignment: int) -> tuple[np.dtype[Any], list[int]]:
    """A record of these arrays, with one more field for all of its bytes; and the offset of each array."""
    offsets = []
    size = 0
    for dtype in arrays.values():
        offsets.append(size + -size % alignment)
        size = offsets[-1] + dtype.itemsize
    formats = [np.dtype((np.uint8, (size,))), *arrays.values()]
    return np.dtype({"names": [_BYTES, *arrays], "formats": formats, "offsets": [0, *offsets]}), offsets


@kernel
def _plan(indices: Ints, found: Ints, finished: int, skipped: int, history: int, powers: Floats, labels: Bytes) -> Ints:
    """`set_times` and `plan` of transitions. Returns the rows of observations, next observations, steps and rewards.

    `skipped` is added to the times of resumed episodes, and `powers` are gamma^0 to gamma^n_step.
    """
    size, n = len(indices), len(powers) - 1
    state, step, numbers, ends, last = found[0], found[1], found[2], found[3], found[4]
    terminated, resumed, ids, first_t = found[5], found[6], found[7], found[8]
    episode_id, times = labels[: 8 * size].view(np.int64), labels[8 * size : 16 * size].view(np.int64)
    discounts = labels[16 * size : 20 * size].view(np.float32)
    terminations, truncations = labels[20 * size : 21 * size], labels[21 * size : 22 * size]
    rows = np.empty(size * (2 * history + 1 + n), np.int64)
    states, next_states = rows[: size * history], rows[size * history : 2 * size * history]
    steps, terms = rows[2 * size * history :], rows[2 * size * history + size :]
    reach = np.empty(size, np.int64)
    for i in range(size):
        t = numbers[i] + skipped * resumed[i]
        end = ends[i] if terminated[i] else min(ends[i], last[i])
        m = min(n, end - t)
        at_end = (t + m == end) & (indices[i] < finished)
        is_terminal = at_end & (terminated[i] == 1)
        episode_id[i], times[i], steps[i], reach[i] = ids[i], first_t[i] + t, step[i] + t, m
        terminations[i], truncations[i] = is_terminal, at_end & (terminated[i] == 0)
        discounts[i] = 0.0 if is_terminal else powers[np.uint64(m)]
    for j in range(n):  # the short loops are outside, since starting a loop costs more than one of its rounds
        for i in range(size):
            terms[np.uint64(i * n + j)] = steps[i] + j if j < reach[i] else -1
    for j in range(history):
        for i in range(size):
            time, at = steps[i] - step[i] - history + 1 + j, np.uint64(i * history + j)
            states[at] = state[i] + time if time >= 0 else -1
            next_states[at] = state[i] + time + reach[i] if time + reach[i] >= 0 else -1
    return rows
