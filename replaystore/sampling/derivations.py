"""The functions for `derive=` that come with the library. Each row of their results depends on that row alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Array
from replaystore._jit import kernel, prefetch
from replaystore._nesting import flatten, is_under
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.sampling.batch.deriving import Derivation
from replaystore.sampling.batch.raw_batch import AHEAD, RawBatch, overlap
from replaystore.schema import FEATURE_MASK, RESERVED
from replaystore.stats import tensors
from replaystore.stats.features import as_numeric_array


def deltas(field: str, *, name: str = "deltas") -> "Deltas":
    """For `derive=`: `batch[name]` is the next state less this one, as floats. A group gives a dict.

        Transitions   next_observations - observations, of the newest state of a history   [B, ...]
        Windows       for each step, or between neighbouring positions                     [B, steps, ...]
        Steps         between neighbouring offsets, such as [0, 1]                         [B, len(offsets) - 1, ...]
        Sequences     between neighbouring rows; zeros where the first `is_last`           [B, steps - 1, ...]

    A last state that was never observed is a copy of the one before. Changes to it are left out of the statistics.
    """
    if _checked_name("name", name).partition("/")[0] in RESERVED:
        raise InvalidValueError(f"{name!r} is reserved for the sampler. Choose another name.")
    return Deltas(_checked_name("field", field), name)


def relative(field: str, *, to: str, dims: Iterable[int] | None = None) -> "Relative":
    """For `derive=`: subtract the state `to` at t from each row of `field`, such as a chunk of actions.

    Only the features `dims` change, each by the same feature of the state; by default all do. It is a plain
    subtraction, so angles are not wrapped. Normalise the result by `sampler.stats()`. Other statistics are taken to be
    of absolute values, and give a warning.

    >>> relative("actions", to="observations", dims=[0]).inverse([[1.0, 1.0], [2.0, 0.0]], [10.0, 20.0, 30.0]).tolist()
    [[11.0, 1.0], [12.0, 0.0]]
    """
    if not isinstance(dims, Iterable | None):
        raise InvalidTypeError(f"dims must be a list of features, such as range(6), not {dims!r:.80}.")
    checked = None if dims is None else tuple(check.integer("A feature in dims", dim, 0) for dim in dims)
    if checked is not None and (not checked or len(set(checked)) < len(checked)):
        raise InvalidValueError(f"dims must name at least one feature, and each only once, not {list(checked)}.")
    return Relative(_checked_name("field", field), _checked_name("to", to), checked)


def pad_features(sizes: Mapping[str, Any]) -> "PadFeatures":
    """For `derive=`: pad each of these vectors with zeros to its size, as in `{"actions": 32}`.

    `batch["feature_mask"][field]` is [B, size], and true for real features. Padding stays zero when it is normalised,
    and is left out of the statistics. Next observations and goals are padded like their field, and they and the
    deltas of a padded field have masks of their own.

    A padded field can also be normalised by the statistics of the stored one. While acting, then normalise first, and
    pad the result. With the statistics of the padded field, pad, normalise, and set the padding to zero again.
    """
    if not isinstance(sizes, Mapping) or not sizes:
        raise InvalidTypeError(f'pad_features takes a dict such as {{"actions": 32}}, not {sizes!r:.80}.')
    flat = sorted(flatten(sizes).items())
    return PadFeatures({key: check.integer(f"The size of {key!r}", size, 1, 1 << 24) for key, size in flat})


def _checked_name(label: str, name: Any) -> str:
    if isinstance(name, Mapping) and "episode_id" in name:
        raise InvalidTypeError(
            f'{label} must be a key of the batch, not a batch. Give derive=rs.deltas("observations"), not rs.deltas.'
        )
    if not isinstance(name, str) or not name:
        raise InvalidTypeError(f"{label} must be a key of the batch, not {name!r:.80}.")
    return name


def _keys_under(function: Derivation, batch: RawBatch, name: str) -> list[str]:
    """The keys of numbers that were read or derived, at or under `name`."""
    known = [key for key, values in batch.values.items() if values.dtype.kind != "T"]
    known = [key for key in known if key in batch.paths or key in batch.derived]
    keys = [key for key in known if is_under(key, name)]
    if not keys:
        raise UnknownNameError(
            f"{function} needs numbers under {name!r}, but batches have {', '.join(known)}. Check the name and fields=."
        )
    return keys


def _vectors(function: Derivation, batch: RawBatch, key: str) -> Array:
    keys = _keys_under(function, batch, key)
    if keys != [key]:
        raise InvalidValueError(f"{function} needs one field, but {key!r} is a group. Name one of {', '.join(keys)}.")
    shape = batch.values[key].shape[batch.axes(key) :]
    if len(shape) != 1:
        raise InvalidValueError(f"{function} needs a vector in each row of {key!r}, but those have shape {shape}.")
    return batch.values[key]


def _check_is_new(function: Derivation, batch: RawBatch, key: str, advice: str) -> None:
    if taken := [other for other in batch.values if overlap(key, other)]:
        raise InvalidValueError(f"{function} adds {key!r}, but batches already have {taken[0]!r}. {advice}")


def _mark_padding(function: Derivation, batch: RawBatch, key: str, width: int) -> None:
    """Record that only the first `width` features of the key are real, and add its mask."""
    mask_key = f"{FEATURE_MASK}/{key}"
    _check_is_new(function, batch, mask_key, "Pad a field once, and leave a stored one of that name out of fields=.")
    values = batch.values[key]
    mask = np.zeros((len(values), values.shape[-1]), np.bool_)
    mask[:, :width] = True
    batch.values[mask_key] = mask
    batch.widths[key] = width


def _floats(values: Array) -> np.dtype[Any]:
    """The dtype of a difference, which must not wrap around."""
    return np.result_type(values.dtype, np.float32)


@dataclass(frozen=True)
class Deltas(Derivation):
    _field: str
    _name: str

    @property
    def _inputs(self) -> list[str]:
        return [self._field]

    def _apply(self, batch: RawBatch) -> None:
        _check_is_new(self, batch, self._name, "Give it another name=.")
        for key in _keys_under(self, batch, self._field):
            self._add(batch, key, self._name + key[len(self._field) :])

    def _add(self, batch: RawBatch, key: str, name: str) -> None:
        axes = batch.axes(key)
        now: Any
        later: Any
        if batch.items.has_next:
            next_key = "next_" + key
            now = later = np.s_[:, -1] if axes > 1 else np.s_[:]
            fits = is_under(key, "observations") and next_key in batch.values
            fits = fits and (key in batch.derived) == (next_key in batch.derived)
            fits = fits and batch.values[key].shape == batch.values[next_key].shape
        else:
            next_key = key
            now, later = np.s_[:, :-1], np.s_[:, 1:]
            fits = axes == 2 and batch.values[key].shape[1] > 1
        if not fits:
            raise InvalidValueError(
                f"{self} needs two rows of {key!r} in each item. Transitions have those only for observations, with "
                "next_observations to match. Steps need offsets such as [0, 1]."
            )
        values = batch.values[key]
        if batch.items.has_next:
            changes = np.subtract(batch.values[next_key][later], values[now], dtype=_floats(values))
        else:
            floats = values.astype(_floats(values), copy=False)
            changes = np.empty(floats[now].shape, floats.dtype)
            _differences(floats.reshape(len(values), -1), changes.reshape(len(values), -1))
        rows = np.zeros(changes.shape[: 1 if batch.items.has_next else 2], np.int64)
        if batch.items.overhang:  # the row after an episode's last belongs to another episode
            ends = batch.values["is_last"][now]
            changes[ends] = 0
            rows[ends] = -1
        if batch.valid is not None:
            batch.valid[name] = batch.is_real(key)[now] & batch.is_real(next_key)[later] & (rows >= 0)
        batch.put(name, changes)
        batch.rows[name] = rows
        if key in batch.widths:
            _mark_padding(self, batch, name, batch.widths[key])

    def __repr__(self) -> str:
        return f"deltas({self._field!r}" + (")" if self._name == "deltas" else f", name={self._name!r})")


@kernel
def _differences(values: Array, out: Array) -> None:
    """Between neighbouring rows of each item, whose rows lie end to end. NumPy is slow for such short slices."""
    features = values.shape[1] - out.shape[1]
    for i in range(len(values)):
        now, later, changes = values[i], values[i, features:], out[i]
        for offset in range(AHEAD, AHEAD + min(len(now) * values.itemsize, AHEAD), 64):
            prefetch(np.int64(now.ctypes.data) + offset)
            prefetch(np.int64(changes.ctypes.data) + offset)
        for j in range(len(changes)):
            changes[j] = later[j] - now[j]


@dataclass(frozen=True)
class Relative(Derivation):
    _field: str
    _to: str
    _dims: tuple[int, ...] | None

    @property
    def _inputs(self) -> list[str]:
        return [self._field, self._to]

    def _apply(self, batch: RawBatch) -> None:
        values = _vectors(self, batch, self._field)
        state = _vectors(self, batch, self._to)
        if not batch.widths.keys().isdisjoint(self._inputs):
            raise InvalidValueError(f"{self} would count padding as features. Put it before pad_features.")
        if self._to in batch.relative:
            raise InvalidValueError(f"{self} needs absolute values of {self._to!r}. Put it before what changes them.")
        if twins := [key for key in batch.values if key != self._field and batch.path_of(key) == self._field]:
            raise InvalidValueError(f"{self} would leave {twins[0]!r} in other units. Use rs.Steps, without goals.")
        if batch.axes(self._to) > 1:
            position = batch.items.position_of_t(self._to) if self._to in batch.rows else None
            if position is None or batch.axes(self._to) > 2:
                raise InvalidValueError(
                    f"{self} needs {self._to!r} at t. Include 0 in its offsets or positions. A sequence has no one t."
                )
            state = state[:, position]
        result = values.astype(_floats(values))
        dims = self._features(values, state)
        result[..., dims] -= _aligned(state, values)[..., dims]
        rows = batch.rows.get(self._field)
        if rows is not None and rows.min() < 0:
            result[rows < 0] = values[rows < 0]
        batch.put(self._field, result)
        batch.relative.add(self._field)

    def inverse(self, values: Any, state: Any) -> Any:
        """Add `state`, which is `to` at t in its stored units. Undo any normalising of `values` first.

        `state` is [..., features]. `values` has the same leading axes, and perhaps one more for a chunk. Torch tensors
        give a tensor.
        """
        if tensors.is_tensor(values):
            is_double = values.is_floating_point() and values.element_size() == 8
            result = (values if is_double else values.float()).clone()  # half precision would round the state
            state = state.to(result) if tensors.is_tensor(state) else result.new_tensor(np.asarray(state))
        else:
            values = as_numeric_array("values", values)
            result = values.astype(_floats(values))
            state = as_numeric_array("state", state)
        if not 0 < state.ndim <= result.ndim or state.shape[:-1] != result.shape[: state.ndim - 1]:
            raise InvalidValueError(
                f"Values of shape {tuple(result.shape)} do not go with a state of shape {tuple(state.shape)}. "
                "Give one state, that at t, for each chunk."
            )
        dims = self._features(result, state)
        result[..., dims] += _aligned(state, result)[..., dims]
        return result

    def _features(self, values: Any, state: Any) -> slice | list[int]:
        sizes = values.shape[-1], state.shape[-1]
        if (sizes[0] != sizes[1]) if self._dims is None else (max(self._dims) >= min(sizes)):
            raise InvalidValueError(
                f"{self} does not fit: {self._field!r} has {sizes[0]} features and {self._to!r} has {sizes[1]}. "
                "Name features that both have in dims=."
            )
        if self._dims is None or self._dims == tuple(range(len(self._dims))):
            return slice(self._dims and len(self._dims))
        return list(self._dims)

    def __repr__(self) -> str:
        dims = "" if self._dims is None else f", dims={list(self._dims)}"
        return f"relative({self._field!r}, to={self._to!r}{dims})"


def _aligned(state: Any, values: Any) -> Any:
    """`state` with an axis of length 1 for each axis of a chunk."""
    return state.reshape(*state.shape[:-1], *[1] * (values.ndim - state.ndim), state.shape[-1])


@dataclass(frozen=True)
class PadFeatures(Derivation):
    _sizes: Mapping[str, int]

    @property
    def _inputs(self) -> list[str]:
        return list(self._sizes)

    def _apply(self, batch: RawBatch) -> None:
        for name, size in self._sizes.items():
            _vectors(self, batch, name)
            for key in [key for key in batch.values if name in (key, batch.path_of(key))]:
                values = batch.values[key]
                if values.shape[-1] > size:
                    raise InvalidValueError(f"{self} cannot pad {key!r}, which has {values.shape[-1]} features.")
                padded = np.zeros((*values.shape[:-1], size), values.dtype)
                padded[..., : values.shape[-1]] = values
                batch.put(key, padded, has_statistics=key == name)
                _mark_padding(self, batch, key, values.shape[-1])

    def __repr__(self) -> str:
        return f"pad_features({self._sizes})"
