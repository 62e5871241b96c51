"""What `transform` does with video and pictures: decode them only if they are read, and keep their files if it can.

The function gets real arrays, from dicts that decode a field when it is first looked up. Frames that come back
unchanged are recognised by their hashes, so it does not matter whether they were copied, sliced or renamed.
"""

import sys
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np
import xxhash

from replaystore._arrays import Array
from replaystore.storage.columns.encoded.episode import checked
from replaystore.storage.media.rows import EncodedRows

_TREE_LIBRARIES = ("jax", "optree", "torch")  # their `tree_map` takes a subclass of dict for a leaf


def _allows_lazy_dicts() -> bool:
    return not any(name in sys.modules for name in _TREE_LIBRARIES)


class _Pictures:
    """One episode's rows of one field."""

    def __init__(self, rows: EncodedRows) -> None:
        self.rows = rows
        self.array: Array | None = None  # once it is decoded
        self._hashes: list[bytes] = []  # taken before the function can change the array

    def decoded(self) -> Array:
        if self.array is None:
            array = np.asarray(checked(self.rows))
            self._hashes = list(map(_hash, array))
            self.array = array
        return self.array

    def find(self, array: Array) -> EncodedRows | None:
        """The encoded rows that decode to `array`, if each of its frames is one of this field's."""
        if not self._hashes or (array.shape[1:], array.dtype) != (self.rows.row_shape, self.rows.dtype):
            return None
        first_row = {digest: row for row, digest in reversed(list(enumerate(self._hashes)))}
        rows: list[int] = []
        for digest in map(_hash, array):
            if digest not in first_row:
                return None
            following = rows[-1] + 1 if rows else 0  # preferred among equal frames, to keep a run whole
            rows.append(following if self._hashes[following : following + 1] == [digest] else first_row[digest])
        return self.rows if rows == list(range(len(self.rows))) else self.rows[np.array(rows, np.int64)]


def _hash(frame: Array) -> bytes:
    return xxhash.xxh3_128_digest(np.ascontiguousarray(frame).data)


def _decoded(value: Any) -> Any:
    return value.decoded() if isinstance(value, _Pictures) else value


class _LazyDict(dict[str, Any]):
    """A dict that holds `_Pictures`, and gives their arrays. Copies of it and unions with it decode nothing."""

    def __getitem__(self, key: str) -> Any:
        return _decoded(super().__getitem__(key))

    def __iter__(self) -> Iterator[str]:
        """Overriding this makes `dict(x)` and `**x` use `__getitem__`."""
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return _decoded(super().get(key, default))

    def pop(self, key: str, *default: Any) -> Any:
        return _decoded(super().pop(key, *default))

    def popitem(self) -> tuple[str, Any]:
        key, value = super().popitem()
        return key, _decoded(value)

    def setdefault(self, key: str, default: Any = None) -> Any:
        return _decoded(super().setdefault(key, default))

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def copy(self) -> "_LazyDict":
        return _LazyDict(dict.items(self))

    __copy__ = copy

    def __or__(self, other: Any) -> Any:
        if not isinstance(other, dict):
            return NotImplemented
        return _LazyDict([*dict.items(self), *dict.items(other)])

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return repr(dict(self))


class DecodingRows:
    """Encoded rows that a writer takes for a large array, and so decodes block by block."""

    def __init__(self, rows: EncodedRows) -> None:
        self._rows = checked(rows)
        self.shape = rows.shape
        self.dtype = rows.dtype

    def __getitem__(self, rows: slice) -> Array:
        return np.asarray(self._rows[rows])


class LazyEpisode:
    """`given` is the episode for the user's function, made from one of `View.episodes(decode=False)`."""

    def __init__(self, episode: dict[str, Any]) -> None:
        self._fields: list[_Pictures] = []
        self._is_lazy = _allows_lazy_dicts()
        self.given = self._wrapped(episode)

    @property
    def is_outdated(self) -> bool:
        """Whether a library that misreads lazy dicts was imported after they were made, as the function may do."""
        return bool(self._fields) and self._is_lazy and not _allows_lazy_dicts()

    def _wrapped(self, group: dict[str, Any]) -> dict[str, Any]:
        """Only a dict that itself holds encoded rows is replaced."""
        group |= {key: self._wrapped(value) for key, value in group.items() if isinstance(value, dict)}
        cameras = {key: _Pictures(value) for key, value in group.items() if isinstance(value, EncodedRows)}
        if not cameras:
            return group
        self._fields += cameras.values()
        lazy = _LazyDict(group | cameras)
        return lazy if self._is_lazy else dict(lazy)

    def with_files(self, value: Any) -> Any:
        """The function's result, with `EncodedRows` for every field whose frames are all among those it was given."""
        if isinstance(value, _Pictures):
            return value.rows if value.array is None else self.with_files(value.array)
        if isinstance(value, Mapping) and self._fields:
            items = dict.items(value) if isinstance(value, _LazyDict) else value.items()
            return {key: self.with_files(item) for key, item in items}
        if type(value) is np.ndarray and value.ndim > 2 and len(value):
            return next((rows for field in self._fields if (rows := field.find(value)) is not None), value)
        return value
