"""Items by their numbers: indices of any shape, and what torch's `DataLoader` needs of a map-style dataset."""

import sys
from collections.abc import Iterator, Mapping, Set, ValuesView
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._jit import kernel
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.views.selections import checked_positions

_INT = np.dtype(np.int64)


def checked_indices(given: Any, count: int, *, negative: bool) -> Ints:
    """`given` as numbers of items below `count`, in its own shape."""
    if type(given) is np.ndarray and given.dtype is _INT and given.size:  # the usual case, in few calls
        copied = given.copy()
        if _are_below(copied.ravel(), count):
            return copied
    try:
        indices = np.asarray(list(given) if isinstance(given, Set | Iterator | ValuesView) else given)
    except ValueError as error:
        raise InvalidTypeError(f"Indices must be whole numbers in rows of one length, not {given!r:.80}.") from error
    if not indices.size:
        raise InvalidValueError("take needs at least one index.")
    if indices.dtype.kind not in "iu":
        raise InvalidTypeError(f"Indices must be whole numbers, not {given!r:.80}.")
    return checked_positions("item", indices.ravel(), count, negative=negative).reshape(indices.shape)


@kernel
def _are_below(indices: Ints, count: int) -> bool:
    is_outside = False
    for i in range(len(indices)):
        is_outside |= (indices[i] < 0) | (indices[i] >= count)
    return not is_outside


def reshaped(batch: dict[str, Array], shape: tuple[int, ...]) -> dict[str, Array]:
    """A flat batch with these leading axes in place of its first."""
    if len(shape) == 1:
        return batch
    return {key: values.reshape(shape + values.shape[1:]) for key, values in batch.items()}


def collatable(batch: Mapping[str, Array]) -> dict[str, Any]:
    """A flat batch with its text as a string or as lists of strings, since torch refuses arrays of text."""
    return {key: values.tolist() if values.dtype.kind == "T" else values for key, values in batch.items()}


def worker_seed() -> int | None:
    """In a worker of torch's `DataLoader`, the seed that torch drew for it. This never imports torch."""
    module = sys.modules.get("torch.utils.data")
    worker = module.get_worker_info() if module else None
    return None if worker is None else int(worker.seed)
