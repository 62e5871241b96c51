"""A store's first episode fixes its dtypes. This module widens them to fit other recorders' unfinished episodes too."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from replaystore.dataset import WriterCore
from replaystore.dataset.validation import cast
from replaystore.errors import InvalidTypeError


class EarlyRecorder(Protocol):
    """A recorder of this process that began while its store was empty."""

    _core: WriterCore

    def _waiting_values(self) -> Iterator[tuple[str, Any]]:
        """Each value that is not committed yet, with the name of its field."""


_early_recorders: dict[int, weakref.ref[EarlyRecorder]] = {}


def register(recorder: EarlyRecorder) -> None:
    key = id(recorder)
    _early_recorders[key] = weakref.ref(recorder)
    weakref.finalize(recorder, _early_recorders.pop, key, None)


def widen_first_episode(core: WriterCore, episodes: list[dict[str, Any]]) -> dict[str, Any]:
    """The first of `episodes`, in dtypes that also hold the other episodes and all recorders' uncommitted steps."""
    seen = {(name, values.dtype) for episode in episodes for name, values in episode.items()}
    for reference in list(_early_recorders.values()):
        recorder = reference()
        if recorder is not None and recorder._core.store.root.id == core.store.root.id:
            seen |= {(name, value.dtype) for name, value in recorder._waiting_values() if isinstance(value, np.ndarray)}
    first = dict(episodes[0])
    for name, values in first.items():
        if core.options().declared_dtype(name) is None:
            dtype = np.result_type(*(dtype for other, dtype in seen if other == name))
            with suppress(InvalidTypeError):  # integers too large for a float stay as they are
                first[name] = cast(name, values, dtype, rounding=False)
    return first
