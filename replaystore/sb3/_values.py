"""Converting between the values that Stable-Baselines3 gives a buffer and the fields of a store."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from replaystore import _spaces
from replaystore._arrays import Array
from replaystore._nesting import flatten
from replaystore.errors import InvalidValueError
from replaystore.gym._infos import InfoFields
from replaystore.recording.slots import numbers_or_text

_ADDED_TO_INFO = ("TimeLimit.truncated", "terminal_observation", "episode")  # by `VecEnv` and `Monitor`


class StepValues:
    """`info_fields` is None to store all of each `info`.

    Attributes:
        fields: the shape and dtype of each field of observations and actions.
        description: the value of `attrs["env"]`.
    """

    def __init__(self, observation_space: Any, action_space: Any, info_fields: InfoFields | None) -> None:
        self._is_dict = isinstance(observation_space, spaces.Dict)
        self._observed = flatten({"observations": observation_space})
        self._info_fields = info_fields
        is_scaled = isinstance(action_space, spaces.Box) and action_space.is_bounded()
        self._bounds = (action_space.low, 0.5 * (action_space.high - action_space.low)) if is_scaled else None
        self.fields = {path: (space.shape, space.dtype) for path, space in self._observed.items()}
        dtype = np.promote_types(action_space.dtype, np.float32) if is_scaled else action_space.dtype
        self.fields["actions"] = action_space.shape, dtype
        self.description = {
            "id": None,
            "spec": None,
            "observation_space": _spaces.to_json(observation_space),
            "action_space": _spaces.to_json(action_space),
        }

    def observations(self, given: Any, count: int) -> dict[str, Array]:
        """Copies in the dtypes of the space, by path."""
        if not self._is_dict:
            return {"observations": self._rows("observations", given, count)}
        values = flatten({"observations": given})
        if values.keys() != self._observed.keys():
            raise InvalidValueError(f"An observation must have {sorted(self._observed)}, not {sorted(values)}.")
        return {path: self._rows(path, value, count) for path, value in values.items()}

    def _rows(self, path: str, value: Any, count: int) -> Array:
        shape, dtype = self.fields[path]
        rows = np.array(value, dtype, order="C")
        if rows.shape != (count, *shape):
            if rows.size != count * np.prod(shape) or (path != "actions" and len(shape) > 1 and rows.shape != shape):
                raise InvalidValueError(f"{path} must have the shape {(count, *shape)}, not {rows.shape}.")
            rows = rows.reshape(count, *shape)
        return rows

    def unscaled_actions(self, scaled: Any, count: int) -> Array:
        """What the environments received. A policy's `unscale_action` gives the same values."""
        actions = self._rows("actions", scaled, count)
        if self._bounds is None:
            return actions
        low, half_range = self._bounds
        unscaled: Array = low + (actions + 1.0) * half_range
        return unscaled

    def scaled_actions(self, actions: Array) -> Array:
        if self._bounds is not None:
            low, half_range = self._bounds
            actions = (actions - low) / half_range - 1.0
        return actions.astype(np.float32) if actions.dtype == np.float64 else actions

    def infos(self, infos: list[dict[str, Any]]) -> dict[str, Array]:
        """The fields under `infos`, with a row for each environment."""
        if self._info_fields is None:
            rows = [_all_fields(info) for info in infos]
        elif self._info_fields:
            rows = [self._info_fields.fields(info) for info in infos]
        else:
            return {}
        for row in rows:
            if differing := row.keys() ^ rows[0].keys():
                raise InvalidValueError(
                    f"Only some environments report {min(differing)}. Choose keys, with defaults, in infos=."
                )
        return {path: numbers_or_text(path, [row[path] for row in rows]) for path in rows[0]}


def _all_fields(info: Mapping[str, Any]) -> dict[str, Any]:
    return flatten({key: value for key, value in info.items() if key not in _ADDED_TO_INFO}, "infos/")
