"""The `metadata=` argument of samplers: values of each episode's metadata, held in arrays for batches."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import AppendOnlyArray, Array
from replaystore._nesting import flatten
from replaystore.dataset.validation import as_text
from replaystore.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from replaystore.sampling.batch.index import ItemLocations
from replaystore.schema import TEXT
from replaystore.views.view import View, metadata_value

Metadata = str | Iterable[str] | Mapping[str, Any] | None
_DTYPES: dict[type | None, Any] = {str: object, bool: np.bool_, int: np.int64, float: np.float64}
_NOUNS: dict[type | None, str] = {str: "text", bool: "a bool", int: "a number", float: "a number"}


class MetadataKey(NamedTuple):
    name: str
    default: Any  # for an episode that lacks the key; None refuses such an episode
    type: type | None  # of the values seen so far, by this sampler or the one that it is a copy of


def checked_keys(metadata: Any) -> tuple[MetadataKey, ...]:
    if metadata is None:
        return ()
    names = [metadata] if isinstance(metadata, str) or not isinstance(metadata, Iterable) else list(metadata)
    if not all(isinstance(name, str) for name in names):
        raise InvalidTypeError(f'metadata must be a list of keys, such as ["task"], not {metadata!r:.80}.')
    defaults = flatten(metadata) if isinstance(metadata, Mapping) else dict.fromkeys(names)
    keys = []
    for name, given in sorted(defaults.items()):
        default = given.item() if isinstance(given, np.generic) else given
        if default is not None and type(default) not in _DTYPES:
            raise InvalidTypeError(f"The default of metadata {name!r} must be text, a number or a bool: {given!r:.80}.")
        if any(other.startswith(name + "/") for other in defaults):
            raise InvalidValueError(f"Metadata {name!r} cannot be both a value and a group of values. Name only one.")
        keys.append(MetadataKey(name, default, None if default is None else type(default)))
    return tuple(keys)


class EpisodeMetadata:
    """Each key's value for each episode of a view. Given those of an `older` snapshot, it reads only new episodes."""

    def __init__(self, keys: tuple[MetadataKey, ...], view: View, older: "EpisodeMetadata | None" = None) -> None:
        spans = view.spans
        if older is not None and older._rows.values[0] <= spans.rows[0]:  # it has all but the newest episodes
            drop = int(np.searchsorted(older._rows.values, spans.rows[0]))
            spans = spans[int(np.searchsorted(spans.rows, older._rows.values[-1], side="right")) :]
            rows = older._rows
            arrays = older._arrays
        else:
            drop = 0
            spans = spans[np.argsort(spans.rows)]
            rows = AppendOnlyArray(np.empty(0, np.int64))
            arrays = [AppendOnlyArray(np.empty(0)) for _ in keys]
        self.keys: tuple[MetadataKey, ...] = keys
        self._rows: AppendOnlyArray = rows.drop_and_append(drop, spans.rows)  # of the episode table, ascending
        self._arrays: list[AppendOnlyArray] = [array.drop_and_append(drop, array.values[:0]) for array in arrays]
        for block in spans.blocks():
            self._add(block.ids.tolist(), replace(view, spans=block).metadata())

    def _add(self, ids: list[int], episodes: list[dict[str, Any]]) -> None:
        keys = []
        for k, key in enumerate(self.keys):
            key, values = checked_values(key, ids, episodes)
            array = self._arrays[k]
            if array.values.dtype != _DTYPES[key.type]:  # the first values, or the first fraction after whole numbers
                array = AppendOnlyArray(as_array(key, array.values.tolist()))
            self._arrays[k] = array.drop_and_append(0, as_array(key, values))
            keys.append(key)
        self.keys = tuple(keys)

    def of(self, locs: ItemLocations) -> dict[str, Array]:
        """The keys that these items add to a flat batch."""
        rows = locs.state - locs.step  # each earlier episode has one more state than steps
        places = np.searchsorted(self._rows.values, rows)
        batch = {}
        for key, array in zip(self.keys, self._arrays, strict=True):
            values = array.values.take(places)
            batch["metadata/" + key.name] = values.astype(TEXT) if key.type is str else values
        return batch


def checked_values(key: MetadataKey, ids: list[int], episodes: list[dict[str, Any]]) -> tuple[MetadataKey, list[Any]]:
    """The key with the type that also fits these episodes, and its value in each."""
    values = [_value(key, episode_id, episode) for episode_id, episode in zip(ids, episodes, strict=True)]
    return key._replace(type=_common_type(key, ids, values)), values


def _value(key: MetadataKey, episode_id: int, episode: dict[str, Any]) -> Any:
    value = metadata_value(episode, key.name)
    if value is None and key.default is None:
        has = [name for name, item in episode.items() if item is not None]
        raise UnknownNameError(
            f"Episode {episode_id} has no metadata {key.name!r}. It has: {has!s:.200}. "
            f"To give such episodes a value, pass metadata={{{key.name!r}: value}}."
        )
    return key.default if value is None else value


def _common_type(key: MetadataKey, ids: list[int], values: list[Any]) -> type | None:
    common = key.type
    for episode_id, value in zip(ids, values, strict=True):
        found = type(value)
        if found is common:
            continue
        problem = f"Metadata {key.name!r} is {value!r:.60} in episode {episode_id}"
        if found not in _DTYPES:
            raise InvalidTypeError(f'{problem}, but a batch takes text, numbers and bools. Name a dict\'s as "a/b".')
        if common is not None and _NOUNS[found] != _NOUNS[common]:
            where = "in other episodes" if key.default is None else "in other episodes, or by default"
            raise InvalidTypeError(f"{problem}, but {_NOUNS[common]} {where}. A key of a batch has one type.")
        common = found if common is None else float
    return common


def as_array(key: MetadataKey, values: list[Any]) -> Array:
    if key.type is str:
        distinct = {text: text for text in values}  # so that a text which many episodes share is held once
        as_text("metadata/" + key.name, list(distinct))  # refuses what a string array cannot hold
        return np.array([distinct[text] for text in values], object)
    limit = 2**53 if key.type is float else 2**63
    for value in values:
        if type(value) is int and not -limit <= value < limit:
            dtype = np.dtype(_DTYPES[key.type])
            raise InvalidValueError(f"Metadata {key.name!r} has the value {value}, which {dtype} cannot hold exactly.")
    return np.array(values, _DTYPES[key.type])
