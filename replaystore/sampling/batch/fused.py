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
_PREFIXES = "", "next_"  # of the key of each group of rows
_BYTE, _INT, _FLOAT = np.dtype(np.uint8), np.dtype(np.int64), np.dtype(np.float32)  # quicker to pass than types


def fusable_shape(config: SamplerConfig) -> TransitionShape | None:
    """None if any option is set that this module does not know, so that it cannot skip one that is added later."""
    for options, known in (config, _KNOWN_OPTIONS), (config.items, _KNOWN_OF_ITEMS):
        others = [value for name, value in vars(options).items() if name not in known]
        if not all(value is None or (isinstance(value, Sized) and not len(value)) for value in others):
            return None
    shape = config.items.transition_shape()
    return shape if shape is not None and shape.n_step <= _MAX_STEPS else None


class _Read(NamedTuple):
    path: str
    role: str
    place: slice  # among the rows of `_plan`
    shape: tuple[int, ...]  # of those rows: [groups, batch, ...]
    is_joint: bool


class _Layout(NamedTuple):
    """Where the parts of a batch of one size lie. A record's fields are the quickest way to many views of one block."""

    labels: np.dtype[Any]  # a block of their own, since a program may keep them long after it has dropped the rest
    block: np.dtype[Any]  # of the fields that are gathered jointly
    joint_reads: Ints
    views: list[str]  # the keys that are ready in the block
    rewards: list[str]  # the keys that only need to become float32
    others: list[_Read]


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
        self._desired = None if config.hindsight is None else config.hindsight._desired
        self._powers: Floats = np.cumprod([1.0, *[shape.gamma] * shape.n_step], dtype=np.float64)
        self._narrow = [
            path
            for path, role in roles.items()
            if columns[path].row_bytes * shape.history <= _MAX_JOINT_BYTES and (role == "summed" or path not in affines)
        ]
        keys = [prefix + path for path, role in roles.items() for prefix in _PREFIXES[: 1 + (role == "observed")]]
        keys += ["discounts", "terminations", "truncations", "index", "episode_id", "t"]
        keys += ["relabeled"] * (config.hindsight is not None)
        if config.runs_user_code and "rewards" in keys:
            keys.remove("rewards")
        self._empty_batch: dict[str, Any] = dict.fromkeys(keys)  # in the order in which the general way gives them
        self._columns = columns
        self._joint = JointGather(columns, self._narrow)
        self._layouts: dict[int, _Layout] = {}

    def with_columns(self, columns: Mapping[str, Column]) -> "FusedTransitions":
        """For the same fields, with the same dtypes, in another snapshot."""
        new = object.__new__(FusedTransitions)
        new.__dict__ = self.__dict__ | {"_columns": columns, "_joint": JointGather(columns, self._narrow)}
        if new._joint.names != self._joint.names:
            new._layouts = {}
        return new

    def _new_layout(self, size: int) -> _Layout:
        n_step, _, history = self._shape
        stacked = (size, history) if history > 1 else (size,)
        steps = 2 * size * history
        places = {  # among the rows of `_plan`
            "observed": (0, (2, *stacked)),
            "state": (0, (1, *stacked)),
            "step": (steps, (1, size)),
            "summed": (steps + size, (1, size, n_step)),
        }
        block = _Record()
        joint_reads: list[list[int]] = []
        views: list[str] = []
        rewards: list[str] = []
        others: list[_Read] = []
        for path, role in self._roles.items():
            column, (first, shape) = self._columns[path], places[role]
            read = _Read(path, role, slice(first, first + math.prod(shape)), shape, path in self._joint.names)
            if not read.is_joint:
                others.append(read)
                continue
            joint_reads.append([first, shape[0], math.prod(shape[1:]), block.align()])
            if role != "summed" and path != self._desired:
                for prefix in _PREFIXES[: shape[0]]:
                    block.add(prefix + path, column.dtype, shape[1:] + column.shape)
                    views.append(prefix + path)
            elif role == "summed" and self._is_one_term(path):
                block.add(path, column.dtype, (size,))
                rewards.append(path)
            else:
                block.add(path, column.dtype, shape + column.shape)
                others.append(read)
        labels = _Record()
        for key, dtype in _LABELS.items():
            labels.add(key, np.dtype(dtype), (size,))
        described = np.array(joint_reads, np.int64).reshape(-1, 4)
        layout = _Layout(labels.dtype(), block.dtype(), described, views, rewards, others)
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        self._layouts[size] = layout
        return layout

    def _is_one_term(self, path: str) -> bool:
        """Whether the sum of this field is its one stored number."""
        column = self._columns[path]
        is_changed = path in self._affines or (path == "rewards" and self._runs_user_code)
        return self._shape.n_step == 1 and column.dtype.kind == "f" and not column.shape and not is_changed

    def read(
        self, indices: Ints, found: Ints, finished: int, relabelled: Relabelled | None
    ) -> tuple[dict[str, Array], PendingSums | None]:
        """A flat batch of the items that were `found`, and apart its rewards if they need the user's functions.

        Items from `finished` on are of episodes that have not ended.
        With `relabelled`, `set_times` has been applied to `found`, and otherwise not.
        """
        size = len(indices)
        layout = self._layouts.get(size) or self._new_layout(size)
        label_record, block_record, joint_reads, views, rewards, others = layout
        label_bytes, block_bytes = np.empty(label_record.itemsize, _BYTE), np.empty(block_record.itemsize, _BYTE)
        labels, block = np.ndarray((), label_record, label_bytes), np.ndarray((), block_record, block_bytes)
        n_step, _, history = self._shape
        skipped = history - 1 if relabelled is None else 0
        rows = np.empty(size * (2 * history + 1 + n_step), _INT)
        _plan(indices, found, finished, skipped, history, self._powers, label_bytes, rows)
        batch = self._empty_batch.copy()
        batch["index"] = indices
        for key in _LABELS:
            batch[key] = labels[key]
        for key in views:
            batch[key] = block[key]
        self._joint.gather(rows, joint_reads, block_bytes)
        for key in rewards:
            batch[key] = block[key].astype(_FLOAT)
        if relabelled is not None:
            batch["relabeled"] = relabelled.mask
        pending = None
        for path, role, place, shape, is_joint in others:
            column, affine, own_rows = self._columns[path], self._affines.get(path), rows[place].reshape(shape)
            values = block[path] if is_joint else column.gather(own_rows, None if role == "summed" else affine)
            if path == "rewards" and self._runs_user_code:
                pending = PendingSums(values[0], own_rows[0], self._powers, affine, relabelled, self._transform)
            elif role == "summed":
                batch[path] = PendingSums(values[0], own_rows[0], self._powers, affine).compute(0, size)
            else:
                if relabelled is not None and path == self._desired:
                    relabelled.write_goals(values, own_rows, column.dtype, affine)
                batch[path] = values[0]
                if role == "observed":
                    batch["next_" + path] = values[1]
        return batch, pending


class _Record:
    """Lays out arrays one after another, as the fields of a record."""

    def __init__(self) -> None:
        self._fields: dict[str, tuple[np.dtype[Any], int]] = {}
        self._size = 0

    def align(self) -> int:
        """The offset of the next array."""
        self._size += -self._size % 64
        return self._size

    def add(self, key: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._fields[key] = np.dtype((dtype, shape)), self._size
        self._size += math.prod(shape) * dtype.itemsize

    def dtype(self) -> np.dtype[Any]:
        formats = [dtype for dtype, _ in self._fields.values()]
        offsets = [offset for _, offset in self._fields.values()]
        return np.dtype({"names": list(self._fields), "formats": formats, "offsets": offsets, "itemsize": self._size})


@kernel
def _plan(
    indices: Ints, found: Ints, finished: int, skipped: int, history: int, powers: Floats, labels: Bytes, rows: Ints
) -> None:
    """`set_times` and `plan` of transitions. `rows` gets those of observations, next ones, steps and rewards.

    `skipped` is added to the times of resumed episodes, and `powers` are gamma^0 to gamma^n_step.
    """
    size, n = len(indices), len(powers) - 1
    state, step, numbers, ends, last = found[0], found[1], found[2], found[3], found[4]
    terminated, resumed, ids, first_t = found[5], found[6], found[7], found[8]
    episode_id, times = labels[: 8 * size].view(np.int64), labels[8 * size : 16 * size].view(np.int64)
    discounts = labels[16 * size : 20 * size].view(np.float32)
    terminations, truncations = labels[20 * size : 21 * size], labels[21 * size : 22 * size]
    states, next_states = rows[: size * history], rows[size * history : 2 * size * history]
    steps, terms = rows[2 * size * history :], rows[2 * size * history + size :]
    reach = np.empty(size, np.int64)
    for i in range(size):
        t = numbers[i] + skipped * resumed[i]
        end = ends[i] if terminated[i] else min(ends[i], last[i])
        m = min(n, end - t)
        at_end = t + m == end
        is_terminal = at_end & (terminated[i] == 1)
        episode_id[i], times[i], steps[i], reach[i] = ids[i], first_t[i] + t, step[i] + t, m
        terminations[i], truncations[i] = is_terminal, at_end & (terminated[i] == 0) & (indices[i] < finished)
        discounts[i] = 0.0 if is_terminal else powers[np.uint64(m)]
    for j in range(n):  # the short loops are outside, since starting a loop costs more than one of its rounds
        for i in range(size):
            terms[np.uint64(i * n + j)] = steps[i] + j if j < reach[i] else -1
    for j in range(history):
        for i in range(size):
            time, at = steps[i] - step[i] - history + 1 + j, np.uint64(i * history + j)
            states[at] = state[i] + time if time >= 0 else -1
            next_states[at] = state[i] + time + reach[i] if time + reach[i] >= 0 else -1
