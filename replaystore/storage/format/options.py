"""The choices that are made when a store is created. Only a ring buffer's capacity can change later."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore._caller import warn
from replaystore._messages import advice
from replaystore._nesting import expand, flatten, is_under
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.schema import ENCODED, TEXT, Field, can_encode, dtype_name, is_image, storable_dtype
from replaystore.storage.format import lossy
from replaystore.storage.format.layout import ENCODINGS
from replaystore.storage.format.lossy import Jpeg, Video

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

    @property
    def needs_format_2(self) -> bool:
        choices = [self.compression] if isinstance(self.compression, str) else self.compression.values()
        return any(choice.partition(":")[0] in ENCODED for choice in choices)

    def compression_of(self, path: str, shape: tuple[int, ...], dtype: np.dtype[Any], kept: str | None = None) -> str:
        """The compression of a new field. `kept` is the encoding in which its first rows arrive, if any."""
        choice = self._choice(path, shape, dtype).partition(":")[0]
        if choice != "auto":
            return choice
        return kept or ("text" if dtype == TEXT else "zstd" if _is_worth_compressing(shape, dtype) else "raw")

    def choice_for(self, field: Field) -> str:
        """What `compression` says of this field, with any settings."""
        return self._choice(field.name, field.shape, field.dtype)

    def chooses_for(self, field: Field) -> bool:
        """Whether `compression` names an encoding for this field, and does not leave it to "auto"."""
        return self.choice_for(field) != "auto"

    def lossy_settings(self, field: Field) -> Video | Jpeg | None:
        """None unless the user asked for this field to be coded with loss."""
        return lossy.from_text(self.choice_for(field))

    def check_names(self, paths: Collection[str]) -> None:
        """Refuse an option that names a field or a group that is not there."""
        by_field = self.compression if isinstance(self.compression, dict) else ()
        named_in = {"state_fields": self.state_fields, "dtypes": self.dtypes, "compression": by_field}
        for option, names in named_in.items():
            try:
                expand(names, paths)
            except UnknownNameError as error:
                raise UnknownNameError(f"In {option}: {error}") from None

    def check_lossy_choices(self, fields: Collection[Field]) -> None:
        """Refuse a lossy choice that would have no effect, or that its encoder cannot carry out.

        Warn of a camera that the choice for its group passes over, since it will be far larger than expected.
        """
        choices = {"": self.compression} if isinstance(self.compression, str) else self.compression
        for group, choice in choices.items():
            covered = [known for known in fields if not group or is_under(known.name, group)]
            if lossy.from_text(choice) and not any(map(self.lossy_settings, covered)):
                images = [
                    f" {known.name!r} has rows of {known.dtype.name}{list(known.shape)}."
                    for known in covered
                    if is_image(known.shape, known.dtype)
                ]
                raise InvalidValueError(
                    f"The compression {choice.partition(':')[0]!r} applies to no field"
                    + (f" under {group!r}" if group else "")
                    + ": none holds RGB images, of uint8[height, width, 3]."
                    + "".join(images[:3])
                    + " Name a field to code grey images."
                )
            for known in covered if lossy.from_text(choice) else ():
                is_rgb = len(known.shape) == 3 and 3 in (known.shape[0], known.shape[2])
                if is_rgb and is_image(known.shape, known.dtype) and not self.chooses_for(known):
                    warn(
                        f"{known.name!r} has rows of {known.dtype.name}{list(known.shape)}, so it is stored without "
                        f"loss, and not as {choice.partition(':')[0]}. That needs uint8[height, width, 3]."
                    )
        for known in fields:
            settings = self.lossy_settings(known)
            is_av1 = isinstance(settings, Video) and settings.codec == "av1"
            if is_av1 and any(side % 2 or side < 64 for side in known.shape[:2]):
                raise InvalidValueError(
                    f"AV1 needs an even height and width of at least 64, but {known.name!r} has rows of shape "
                    f'{known.shape}. Use codec="h264".'
                )

    def _choice(self, path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
        """A choice for a group, or for all fields, skips those that it does not suit: lossy ones suit only RGB."""
        by_name = {} if isinstance(self.compression, str) else self.compression
        if path in by_name:
            return by_name[path]
        choice = self.compression if isinstance(self.compression, str) else _most_specific(by_name, path) or "auto"
        name = choice.partition(":")[0]
        suits = can_encode(name, shape, dtype)
        if name in ENCODED and dtype != TEXT:
            suits = suits and is_image(shape, dtype) and (name not in lossy.LOSSY or shape[2:] == (3,))
        return choice if suits else "auto"

    def max_shard_rows(self, row_bytes: int, per_episode: int | None = None, episode_steps: int | None = None) -> float:
        """A ring buffer frees whole shards, so a shard holds about an eighth of the ring, and at least a few KiB.

        Give `per_episode` for an array that grows by about that many rows per episode, and not by one per step.
        Such an array gets larger shards if episodes are known to have only `episode_steps`.
        """
        rows = math.inf
        scale = (per_episode or _ASSUMED_STEPS) / _ASSUMED_STEPS
        if self.keep_steps is not None:
            shortness = max(_ASSUMED_STEPS / episode_steps, 1) if episode_steps else 1
            rows = max(self.keep_steps * scale * shortness / 8, (4 << 10) / row_bytes)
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
    dtypes = {path: dtype_name(storable_dtype(path, dtype)) for path, dtype in flatten(value or {}).items()}
    if "string" in dtypes.values():
        raise InvalidValueError("A field is text if its values are strings. Leave it out of dtypes.")
    if dtypes.get("rewards", "float64") != "float64":
        raise InvalidValueError(
            "Rewards are always stored as float64, and sampled as float32. Leave them out of dtypes."
        )
    return dtypes


def _compression(name: str, value: Any) -> str | dict[str, str]:
    def choice(label: str, item: Any) -> str:
        if isinstance(item, str) and item in ("h264", "av1"):
            raise InvalidValueError(f'{item} is a codec of the compression "video". Give "video:codec={item}".')
        settings = lossy.from_text(item) if isinstance(item, str) else item
        if isinstance(settings, Video | Jpeg):
            return lossy.to_text(settings)
        return "raw" if item is None else str(check.one_of(label, item, ("auto", *ENCODINGS, *ENCODED)))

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
