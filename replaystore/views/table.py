"""`Dataset.table`: a data frame with a row for each episode."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from replaystore.errors import InvalidTypeError, UnknownNameError
from replaystore.storage.concat import ConcatSnapshot
from replaystore.views.view import View, metadata_value


def episode_table(view: View, keys: Any) -> pd.DataFrame:
    spans = view.spans
    metadata = view.metadata()
    defaults = _defaults_by_key(keys, metadata)
    columns: dict[str, Any] = {"id": spans.ids, "length": spans.steps, "return": view.returns()}
    columns |= {"terminated": spans.terminated, "split": np.array(view.split_names, object)[spans.splits]}
    columns |= {"metadata": pd.Series(metadata, dtype=object), "resumed": spans.resumed}
    if isinstance(view.snapshot, ConcatSnapshot):
        stores, ids = view.snapshot.origins(spans.ids)
        columns |= {"store": np.array(view.locations, object)[stores], "id_in_store": ids}
    for key, default in defaults.items():
        label = key
        while label in columns:
            label = "metadata/" + label
        values = [metadata_value(episode, key) for episode in metadata]
        columns[label] = _series([default if value is None else value for value in values])
    return pd.DataFrame(columns)


def _defaults_by_key(keys: Any, metadata: list[dict[str, Any]]) -> dict[str, Any]:
    if keys is None or keys is False:
        return {}
    known = dict.fromkeys(sorted({key for episode in metadata for key in episode}))
    if keys is True:
        return known
    names = [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)
    if not all(isinstance(name, str) for name in names):
        raise InvalidTypeError(f'metadata must be True, or a list of keys such as ["task"], not {keys!r:.80}.')
    defaults = dict(keys) if isinstance(keys, Mapping) else dict.fromkeys(names)
    for name, default in defaults.items():
        is_known = name in known or any(metadata_value(episode, name) is not None for episode in metadata)
        if metadata and default is None and not is_known:
            raise UnknownNameError(f"No episode has the metadata {name!r}. They have: {list(known)!s:.300}.")
    return defaults


def _series(values: list[Any]) -> "pd.Series[Any]":
    """Of the dtype that pandas chooses, unless that would round a whole number."""
    has_large = any(type(value) is int and abs(value) > 2**53 for value in values)
    is_exact = not has_large or all(type(value) is int for value in values)
    return pd.Series(values, dtype=None if values and is_exact else object)
