"""`RawBatch`: what `derive=` works on. It knows which axes of each key count rows, and which rows are padding."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array, Floats, Ints
from replaystore._jit import kernel, prefetch
from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.sampling.batch.plan import Items
from replaystore.stats import Affine

MASKS = ("valid", "valid_states")
AHEAD = 4096  # bytes prefetched ahead of a loop, since a group of batches is too large for the nearest caches
_TILE = 512  # about as many values are normalised at a time
_UNROLLED = 32  # a vectorised loop takes up to this many values a turn, and what is left over one by one


@dataclass
class RawBatch:
    """A flat batch that is not yet normalised. Deriving never writes to an array; its key gets a new one instead."""

    items: Items
    values: dict[str, Array]
    paths: Mapping[str, str]  # the stored field behind each key that was read
    rows: dict[str, Ints]  # [batch, *positions]: the stored row of each value, or -1 where it is zeros
    valid: dict[str, Array] | None = None  # likewise, whether it is real. Only statistics need this.
    derived: dict[str, bool] = field(default_factory=dict)  # for each new key, whether it has statistics of its own
    widths: dict[str, int] = field(default_factory=dict)  # of padded keys: how many features are real
    relative: set[str] = field(default_factory=set)  # the keys that `rs.relative` has changed

    def path_of(self, key: str) -> str:
        """The field whose statistics a key shares. That is the key itself, but for next observations and goals."""
        return key.removeprefix("next_") if is_under(key, "next_observations") else self.paths.get(key, key)

    def put(self, key: str, values: Array, has_statistics: bool = True) -> None:
        """Add or replace a key. An array may take the place of a group, and a group that of an array."""
        old = self.values.get(key)
        if old is None:
            for other in [other for other in self.values if overlap(key, other)]:
                del self.values[other]
                self.derived.pop(other, None)
        if old is None or old.shape != values.shape:
            self.widths.pop(key, None)
            if key in self.rows and not self._has_positions(values, self.rows[key]):
                del self.rows[key]
        self.values[key] = values
        self.derived[key] = has_statistics and values.dtype.kind != "T" and not is_under(key, "next_observations")

    def _has_positions(self, values: Array, rows: Array) -> bool:
        """Judged by shape. Beside a history of 4, [batch, 4] is taken for 4 features."""
        is_history = self.items.has_next and rows.ndim > 1
        return values.shape[: rows.ndim] == rows.shape and not (is_history and values.ndim == rows.ndim)

    def _alike(self, key: str) -> dict[str, Array]:
        """The keys whose positions this one has. For one that the user's function added, only its shape can tell."""
        if key in self.rows:
            return {key: self.rows[key]}
        known = self.rows | {name: self.values[name] for name in MASKS if name in self.values}
        alike = {name: rows for name, rows in known.items() if self._has_positions(self.values[key], rows)}
        axes = max((rows.ndim for rows in alike.values()), default=1)
        return {name: rows for name, rows in alike.items() if 1 < rows.ndim == axes}

    def axes(self, key: str) -> int:
        """How many leading axes count rows."""
        return max((rows.ndim for rows in self._alike(key).values()), default=1)

    def is_real(self, key: str) -> Array:
        """[batch, *positions]: which rows are not padding."""
        assert self.valid is not None
        masks = [self.valid[name] for name in self._alike(key)] or [np.ones(len(self.values[key]), np.bool_)]
        return np.asarray(np.logical_and.reduce(masks))

    def affine_of(self, key: str, affines: Mapping[str, Affine]) -> Affine | None:
        if self.derived.get(key) and key in affines:
            return affines[key]
        if key not in self.paths and key not in self.derived:
            return None
        path = self.path_of(key)
        is_replaced = path in self.derived or (path not in self.values and any(overlap(path, n) for n in self.derived))
        if is_replaced != (key in self.derived) and any(overlap(path, name) for name in affines):
            changed, other = (path, key) if is_replaced else (key, path)
            raise InvalidValueError(
                f"derive changed {changed!r} but not {other!r}, and the two are normalised alike. Return both, or "
                "return the new values under another name."
            )
        if key in self.derived and path not in affines:
            self._refuse_lost_statistics(path, affines)
        return affines.get(path)

    def _refuse_lost_statistics(self, path: str, affines: Mapping[str, Affine]) -> None:
        for name in affines:
            if name in self.paths and name not in self.values and overlap(path, name):
                raise InvalidValueError(
                    f"The normalizer is for {name!r}, but derive put {path!r} in its place, which would stay raw. "
                    "Use sampler.stats()."
                )

    def normalized(self, key: str, affine: Affine, may_overwrite: bool) -> Array:
        """Padded features stay zero, and so do the rows that stand for nothing, such as a history before the start."""
        values = self.values[key]
        if values.dtype.kind == "T":
            raise InvalidValueError(f"{key!r} is text, which cannot be normalised. Leave it out of the normalizer.")
        rows = self.rows.get(key)
        blank = None
        if rows is not None and rows.min() < 0:
            blank = rows < 0
            blank[blank] = ~values[blank].reshape(np.count_nonzero(blank), -1).any(axis=1)  # unless they were filled
        width = self.widths.get(key)
        if affine.broadcasts_to(values.shape[1:]):
            result = _mapped(affine, values, may_overwrite)
        elif width is not None and affine.broadcasts_to((width,)):  # statistics of the stored field
            result = np.empty(values.shape, np.float32)
            result[..., :width] = affine(values[..., :width])
        else:
            raise InvalidValueError(
                f"The normalizer has values of shape {affine.shift.shape} for {key!r}, whose items have shape "
                f"{values.shape[1:]} after derive=. Use sampler.stats()."
            )
        if width is not None:
            result[..., width:] = 0
        if blank is not None:
            result[blank] = 0
        return result


def overlap(path: str, other: str) -> bool:
    return is_under(path, other) or is_under(other, path)


def _mapped(affine: Affine, values: Array, may_overwrite: bool) -> Array:
    """`affine(values)`, to the bit, but faster."""
    if values.dtype not in (np.float32, np.float64) or affine.shift.shape != values.shape[-1:] or not values.size:
        return affine(values)
    result = values if may_overwrite and values.flags.c_contiguous else values.copy()
    _normalize(result.reshape(-1), affine.shift, affine.gain, affine.clip_raw, affine.clip)
    return result.astype(np.float32, copy=False)


@kernel
def _normalize(values: NDArray[Any], shift: Floats, gain: Floats, clip_raw: float, clip: float) -> None:
    """In place. The loops run over tiles of many rows, since a loop over one row's few features would not vectorise."""
    rows = -(-_TILE // len(shift))
    if len(shift) < 2 * _UNROLLED:
        rows += -rows % _UNROLLED
    size = rows * len(shift)
    shifts, gains = np.empty(size), np.empty(size)
    for start in range(0, size, len(shift)):
        for j in range(len(shift)):
            shifts[start + j], gains[start + j] = shift[j], gain[j]
    for start in range(0, len(values), size):
        tile = values[start : start + size]
        for offset in range(AHEAD, AHEAD + min(size * values.itemsize, AHEAD), 64):
            prefetch(np.int64(tile.ctypes.data) + offset)
        if clip_raw == clip == np.inf:
            for j in range(len(tile)):
                tile[j] = (np.float64(tile[j]) - shifts[j]) * gains[j]
            continue
        for j in range(len(tile)):
            x: Any = np.float64(tile[j])
            x = ((clip_raw if x > clip_raw else -clip_raw if x < -clip_raw else x) - shifts[j]) * gains[j]
            tile[j] = clip if x > clip else -clip if x < -clip else x
