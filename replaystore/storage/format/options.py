"""The choices that are fixed when a store is created."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore._messages import advice
from replaystore._nesting import flatten, is_under
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.schema import storable_dtype
from replaystore.storage.format.layout import ENCODINGS

_ASSUMED_STEPS = 32  # per episode, to size the shards of a ring that counts episodes


@dataclass(frozen=True)
class StoreOptions:
    val_fraction: float = 0.1
    split_seed: int = 0
    keep_episodes: int | None = None
    keep_steps: int | None = None
    state_fields: list[str] = field(default_factory=list)
    dtypes: dict[str, str] = field(default_factory=dict)
    compression: str | dict[str, str] = "auto"

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "StoreOptions":
        """Options as a user or a root document gives them, in one canonical form."""
        for name in given:
            if name not in _CHECKS:
                raise InvalidTypeError(f"There is no option {name!r}. Choose from: {', '.join(_CHECKS)}, attrs, sync.")
        return cls(**{name: _CHECKS[name](name, value) for name, value in given.items()})

    @property
    def is_ring(self) -> bool:
        return self.keep_episodes is not None or self.keep_steps is not None

    def declared_dtype(self, path: str) -> str | None:
        return _most_specific(self.dtypes, path)

    def compression_of(self, path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
        choice = self.compression if isinstance(self.compression, str) else _most_specific(self.compression, path)
        if choice not in (None, "auto"):
            return str(choice)
        return "zstd" if _is_worth_compressing(shape, dtype) else "raw"

    def max_shard_rows(self, row_bytes: int, per_episode: int | None = None) -> float:
        """A ring buffer frees whole shards, so a shard holds about an eighth of the ring, and at least a few KiB.

        Give `per_episode` for an array that grows by about that many rows per episode, and not by one per step.
        """
        rows = math.inf
        scale = (per_episode or _ASSUMED_STEPS) / _ASSUMED_STEPS
        if self.keep_steps is not None:
            rows = max(self.keep_steps * scale / 8, (4 << 10) / row_bytes)
        if self.keep_episodes is not None:
            min_rows = (4 << 10 if per_episode else 32 << 10) / row_bytes
            rows = min(rows, max(self.keep_episodes * _ASSUMED_STEPS * scale / 8, min_rows))
        return rows


def _is_worth_compressing(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Large grids of small integers, such as frames, masks and maps, shrink enough to pay for decoding them."""
    return dtype.kind != "f" and dtype.itemsize <= 2 and len(shape) >= 2 and math.prod(shape) >= 1024


def _most_specific(by_name: dict[str, str], path: str) -> str | None:
    names = [name for name in by_name if is_under(path, name)]
    return by_name[max(names, key=len)] if names else None


def _fraction(name: str, value: Any) -> float:
    if check.real(name, value, 0, 1) == 1:
        python = f'{name} must be below 1. To put every episode in val, add each with split="val".'
        raise InvalidValueError(advice(python=python, command="--val-fraction must be below 1."))
    return float(value)


def _capacity(name: str, value: Any) -> int | None:
    if isinstance(value, float) and value.is_integer():  # a buffer's size is often written 1e6
        value = int(value)
    return None if value is None else check.integer(name, value)


def _names(name: str, value: Any) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in names):
        raise InvalidTypeError(f"{name} must be field names, not {value!r}.")
    return sorted(set(names))


def _dtypes(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping | None):
        raise InvalidTypeError(f'{name} must be a dict such as {{"observations": "float32"}}, not {value!r}.')
    dtypes = {path: storable_dtype(path, dtype).name for path, dtype in flatten(value or {}).items()}
    if dtypes.get("rewards", "float64") != "float64":
        raise InvalidValueError(
            "Rewards are always stored as float64, and sampled as float32. Leave them out of dtypes."
        )
    return dtypes


def _compression(name: str, value: Any) -> str | dict[str, str]:
    def choice(label: str, item: Any) -> str:
        return "raw" if item is None else str(check.one_of(label, item, ("auto", *ENCODINGS)))

    if isinstance(value, Mapping):
        return {path: choice(f"{name}[{path!r}]", item) for path, item in flatten(value).items()}
    return choice(name, value)


_CHECKS: dict[str, Any] = {
    "val_fraction": _fraction,
    "split_seed": lambda name, value: check.integer(name, value, 0, 2**64 - 1),
    "keep_episodes": _capacity,
    "keep_steps": _capacity,
    "state_fields": _names,
    "dtypes": _dtypes,
    "compression": _compression,
}
