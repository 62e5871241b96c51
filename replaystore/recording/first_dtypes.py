"""A store's first episode fixes its dtypes. They must also suit the episodes that other recorders have under way."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from replaystore.dataset import Writer
from replaystore.dataset.validation import cast
from replaystore.errors import InvalidTypeError


class Starter(Protocol):
    _writer: Writer

    def _waiting_values(self) -> Iterator[tuple[str, Any]]:
        """Each value that is not committed yet, with the name of its field."""


_starters: dict[int, weakref.ref[Starter]] = {}


def register(recorder: Starter) -> None:
    """Note a recorder of this process that began on an empty store."""
    key = id(recorder)
    _starters[key] = weakref.ref(recorder)
    weakref.finalize(recorder, _starters.pop, key, None)


def widened(writer: Writer, episodes: list[dict[str, Any]]) -> dict[str, Any]:
    """The first of `episodes`, in dtypes that also hold the others, and the steps that recorders have waiting."""
    seen = {(name, values.dtype) for episode in episodes for name, values in episode.items()}
    for reference in list(_starters.values()):
        recorder = reference()
        if recorder is not None and recorder._writer._store.root.id == writer._store.root.id:
            seen |= {(name, value.dtype) for name, value in recorder._waiting_values() if isinstance(value, np.ndarray)}
    first = dict(episodes[0])
    for name, values in first.items():
        if writer._rounded().declared_dtype(name) is None:
            dtype = np.result_type(*(dtype for other, dtype in seen if other == name))
            with suppress(InvalidTypeError):  # integers too large for a float stay as they are
                first[name] = cast(name, values, dtype, rounding=False)
    return first
