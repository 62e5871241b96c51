"""A replay buffer that tianshou saved with `save_hdf5`.

Its arrays are under `_meta`. They are a ring, or one ring for each environment, and only part of a ring may be filled.
"""

from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import files, hdf5, lazy
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceRows

_TIME_LIMIT = "info/TimeLimit.truncated"  # from before Gymnasium had two flags


class _Ring(NamedTuple):
    start: int
    oldest: int
    stop: int


def detect(probe: Probe) -> bool:
    return {"act", "rew"} <= probe.hdf5_names("_meta")


def read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with hdf5.opened(path) as file:
        group = hdf5.member(file, "_meta")
        arrays = hdf5.arrays(group, log)
        log.read(keys=arrays)
        pickles = [key for key in arrays if _is_pickle(reduce(hdf5.member, key.split("/"), group))]
        if needed := [key for key in pickles if key in ("obs", "act", "rew")]:
            raise InvalidValueError(
                f"In {path}, {needed[0]!r} is a pickle, which could run any code and is not loaded."
            )
        if pickles:
            log.left_out(f"{listed(pickles)}, which is a pickle and could run any code", keys=pickles)
        arrays = {key: array for key, array in arrays.items() if key not in pickles}
        capacity = arrays["rew"].shape[0]
        rings = _rings(file, log)
        stops = [ring.stop for ring in rings]
        limits = [*(ring.start for ring in rings[1:]), capacity]
        if any(array.shape[:1] != (capacity,) for array in arrays.values()) or np.greater(stops, limits).any():
            raise files.damaged_error(path, f"its arrays and its size do not fit a buffer of {capacity:,} rows")
        log.read(rows=capacity)
        if unused := capacity - sum(ring.stop - ring.start for ring in rings):
            log.left_out("The part of the buffer that was never filled", quiet=True, rows=unused)
        meaning = usual_meaning(arrays)
        if _TIME_LIMIT in arrays:
            meaning.setdefault("truncated", _TIME_LIMIT)
        successors = {key.replace("obs_next", "obs", 1): key for key in arrays if key.startswith("obs_next")}
        for number, (start, oldest, stop) in enumerate(rings):
            if oldest != start:
                log.found("The buffer has wrapped around, and is read from its oldest row")
            ordered = {
                key: lazy.join([lazy.lazy_slice(array, oldest, stop), lazy.lazy_slice(array, start, oldest)])
                for key, array in arrays.items()
            }
            if stop > start:
                metadata = {"buffer": number} if len(rings) > 1 else {}
                yield SourceRows(ordered, dict(meaning), successors=successors, metadata=metadata)


def _is_pickle(dataset: Any) -> bool:
    return plain(dataset.attrs.get("__data_type__", "ndarray")) not in ("ndarray", "Tensor")


def _rings(file: Any, log: ConversionLog) -> list[_Ring]:
    """The filled rows of each ring. A vector buffer lists its rings in arrays, and a plain one has attributes."""

    def numbers(name: str) -> list[int]:
        return [int(number) for number in hdf5.array(hdf5.member(file, name), log)[:]]

    if "_lengths" in file:
        spans = zip(numbers("_offset"), numbers("_lengths"), numbers("last_index"), strict=True)
        return [_Ring(start, start + (last + 1 - start) % max(size, 1), start + size) for start, size, last in spans]
    size = int(file.attrs["_size"])
    names = [name for name in ("_index", "_insertion_idx") if name in file.attrs]
    next_row = int(file.attrs[names[0]]) if names else numbers("last_index")[0] + 1
    return [_Ring(0, next_row % max(size, 1), size)]
