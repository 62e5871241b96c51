"""Finding the rows in a batch or an episode."""

import math
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from replaystore import _arguments, _nesting
from replaystore.errors import InvalidValueError
from replaystore.schema import BATCH_KEYS, EPISODE_KEYS
from replaystore.stats.features import numbers

_OWN_MASK = {"observations": "valid_states", "actions": "valid", "rewards": "valid"}


def rows_in(batch: Any, leading: int | Mapping[str, int] | None) -> dict[str, NDArray[Any]]:
    """Each field of `batch` as [N, *row_shape], without padding. `Stats.of` gives the rules."""
    if not isinstance(batch, Mapping):
        batch = {"observations": batch}
    goals = [key for key in batch if f"{key}_offset" in batch] if "episode_id" in batch else []
    skipped = BATCH_KEYS | EPISODE_KEYS | {f"{goal}_offset" for goal in goals}
    fields = _nesting.flatten({key: value for key, value in batch.items() if key not in skipped})
    masks = {key: numbers(key, batch[key]).astype(bool) for key in ("valid", "valid_states") if key in batch}

    axes = dict.fromkeys(fields, next(iter(masks.values())).ndim if masks else 1)
    for goal in goals:
        axes |= dict.fromkeys(_nesting.expand(goal, fields), numbers(goal, batch[f"{goal}_offset"]).ndim)
    if leading is not None:
        for name, count in leading.items() if isinstance(leading, Mapping) else dict.fromkeys(fields, leading).items():
            axes |= dict.fromkeys(_nesting.expand(name, fields), _arguments.integer("leading", count, least=0))

    rows = {}
    for path, value in fields.items():
        array = numbers(repr(path), value)
        if array.ndim < axes[path]:
            raise InvalidValueError(
                f"{path!r} has shape {array.shape}, but {axes[path]} of its axes should count rows. "
                "Say how many do with leading=; a single row has 0."
            )
        front, row_shape = array.shape[: axes[path]], array.shape[axes[path] :]
        mask = _mask_for(path, front, masks)
        if mask is not None:
            array = array[mask]
        rows[path] = array.reshape(math.prod(array.shape[: array.ndim - len(row_shape)]), *row_shape)
    return rows


def _mask_for(path: str, front: tuple[int, ...], masks: Mapping[str, NDArray[Any]]) -> NDArray[Any] | None:
    """The mask of the rows that are not padding, for a field whose row axes have the shape `front`."""
    for mask in masks.values():
        if front[: mask.ndim] == mask.shape:
            return mask
    own = _OWN_MASK.get(path.partition("/")[0])
    for name, mask in masks.items():
        applies = own not in masks or name == own
        if applies and len(front) >= mask.ndim and not mask.all():
            raise InvalidValueError(
                f"This batch has padding, but {path!r} has only some positions of the window, and the batch does not "
                "say which. Use data.stats(), or leave the padding out yourself: "
                f"Stats.of({{{path!r}: values[batch[{name!r}][:, positions]]}})."
            )
    return None
