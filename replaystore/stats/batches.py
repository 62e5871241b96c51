"""Extract each field's rows from a batch or an episode, without padding."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replaystore import _arguments, _nesting
from replaystore._arrays import Array
from replaystore.errors import InvalidValueError
from replaystore.schema import BATCH_KEYS, EPISODE_KEYS, FEATURE_MASK, SEQUENCE_KEYS, TEXT
from replaystore.stats.features import as_numeric_array

_MASK_OF_GROUP = {"observations": "valid_states", "actions": "valid", "rewards": "valid"}


class Rows(NamedTuple):
    values: Array  # [N, *row_shape]
    is_real: Array | None  # of the same shape, if features are padded


def rows_in(batch: Any, leading: int | Mapping[str, int] | None) -> dict[str, Rows]:
    """Return the rows of each field of `batch`, without padding in time. `Stats.of` documents the rules."""
    if not isinstance(batch, Mapping):
        batch = {"observations": batch}
    goals = [key for key in batch if f"{key}_offset" in batch] if "episode_id" in batch else []
    skipped = BATCH_KEYS | EPISODE_KEYS | {f"{goal}_offset" for goal in goals}
    named = batch["valid"] if isinstance(batch.get("valid"), Mapping) else {}  # the masks of `Steps`
    mask_keys = [key for key in ("valid", "valid_states") if key in batch and not named]
    masks = {key: as_numeric_array(key, batch[key]).astype(bool) for key in mask_keys}
    if mask_keys == ["valid_states"] and all(key in batch for key in SEQUENCE_KEYS):
        skipped |= set(SEQUENCE_KEYS)
        named = {"actions": np.logical_not(batch["is_last"]), "rewards": np.logical_not(batch["is_first"])}
    fields = _nesting.flatten({key: value for key, value in batch.items() if key not in skipped})
    padded = [path for path in fields if f"{FEATURE_MASK}/{path}" in fields] if "episode_id" in batch else []
    feature_masks = {path: fields.pop(f"{FEATURE_MASK}/{path}") for path in padded}
    own_masks = {
        path: as_numeric_array(name, mask).astype(bool)
        for name, mask in _nesting.flatten(named).items()
        for path in fields
        if _nesting.is_under(path, name)
    }

    goal_axes = {goal: as_numeric_array(goal, batch[f"{goal}_offset"]).ndim for goal in goals}
    item_axes = as_numeric_array("index", batch["index"]).ndim if "index" in batch and "episode_id" in batch else 1
    leading_axes = dict.fromkeys(fields, next(iter(masks.values())).ndim if masks else item_axes)
    leading_axes |= {path: mask.ndim for path, mask in own_masks.items()}
    if leading is not None and not isinstance(leading, Mapping):
        leading = dict.fromkeys(fields, leading)
    for name, count in [*goal_axes.items(), *(leading or {}).items()]:
        leading_axes |= dict.fromkeys(_nesting.expand(name, fields), _arguments.integer("leading", count, minimum=0))

    rows = {}
    goal_paths = _nesting.expand(goals, fields)  # a window has one goal, which is never padding
    for path, value in fields.items():
        if isinstance(value, np.ndarray) and value.dtype == TEXT:
            continue
        array, axes = as_numeric_array(repr(path), value), leading_axes[path]
        if array.ndim < axes:
            raise InvalidValueError(
                f"{path!r} has shape {array.shape}, but {axes} of its axes should count rows. "
                "Say how many do with leading=; a single row has 0."
            )
        row_shape = array.shape[axes:]
        candidates = {"valid": own_masks[path]} if path in own_masks else masks
        mask = None if path in goal_paths else _mask_for(path, array.shape[:axes], candidates)
        is_real = _flat(_spread(feature_masks[path], array), mask, row_shape) if path in feature_masks else None
        rows[path] = Rows(_flat(array, mask, row_shape), is_real)
    return rows


def _flat(array: Array, mask: Array | None, row_shape: tuple[int, ...]) -> Array:
    if mask is not None:
        array = array[mask]
    return array.reshape(math.prod(array.shape[: array.ndim - len(row_shape)]), *row_shape)


def _spread(feature_mask: Any, array: Array) -> Array:
    """Repeat each item's mask of features along the time axes of `array`."""
    mask = as_numeric_array(FEATURE_MASK, feature_mask).astype(bool)
    return np.broadcast_to(np.expand_dims(mask, tuple(range(mask.ndim - 1, array.ndim - 1))), array.shape)


def _mask_for(path: str, leading_shape: tuple[int, ...], masks: Mapping[str, Array]) -> Array | None:
    """Return the mask of a field's real rows: chosen by the field's name if that is known, and otherwise by shape."""
    own = _MASK_OF_GROUP.get(path.partition("/")[0])
    candidates = {own: masks[own]} if own and own in masks else masks
    for mask in candidates.values():
        if leading_shape[: mask.ndim] == mask.shape:
            return mask
    for name, mask in candidates.items():
        if len(leading_shape) >= mask.ndim and not mask.all():
            raise InvalidValueError(
                f"This batch has padding, but {path!r} has only some positions of the window, and the batch does not "
                "say which. Use data.stats(), or leave the padding out yourself: "
                f"Stats.of({{{path!r}: values[batch[{name!r}][:, positions]]}})."
            )
    return None
