"""d3rlpy's HDF5 files: flat arrays up to version 1, and arrays for each episode since. No last observations."""

from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.formats.containers import hdf5, lazy
from replaystore.formats.containers.lazy import Array
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceRows, counting


def rows(path: Path, options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    with hdf5.opened(path) as file:
        if "num_episodes" not in file:
            yield _flat(hdf5.arrays(file, notes), options, notes)
            return
        notes.read(keys=file)
        used = {"num_episodes", "columns", "version"}
        for number in counting(range(int(hdf5.member(file, "num_episodes")[()]))):
            yield _episode(file, number, used, notes)
        notes.used(used)
        if others := [key for key in file if key not in used]:
            notes.left_out(f"{listed(others)}, which is no part of the episodes that the file declares", keys=others)


def _flat(arrays: dict[str, Array], options: ReadOptions, notes: ConversionLog) -> SourceRows:
    """`episode_terminals` marks every end, and `terminals` those at which the task was over."""
    if np.asarray(arrays.get("discrete_action", False)).any():
        arrays["actions"] = lazy.squeezed(arrays["actions"], np.int64)
    if options.alignment is None:
        text = "A row's reward follows its action"
        notes.assumed(
            text, "Early versions of d3rlpy stored it a row later: for those, use --alignment late-rewards.", quiet=True
        )
    notes.read(rows=arrays["actions"].shape[0], keys=arrays)
    notes.used(["discrete_action", "version"])
    steps = {key: array for key, array in arrays.items() if key not in ("discrete_action", "version")}
    return SourceRows(steps, usual_meaning(steps))


def _episode(file: Any, number: int, used: set[str], notes: ConversionLog) -> SourceRows:
    def read(name: str) -> Array:
        used.add(name)
        return hdf5.array(hdf5.member(file, name), notes)

    places = takewhile(lambda place: f"observations_{number}_{place}" in file, count())
    arrays = {f"observations/{place}": read(f"observations_{number}_{place}") for place in places}
    arrays = arrays or {"observations": read(f"observations_{number}")}
    actions = read(f"actions_{number}")
    steps = actions.shape[0]
    notes.read(rows=steps)
    arrays["actions"] = lazy.squeezed(actions) if actions.dtype.kind in "iu" else actions
    arrays["rewards"] = read(f"rewards_{number}")
    arrays["terminated"] = (np.arange(steps) == steps - 1) & np.asarray(read(f"terminated_{number}")).any()
    return SourceRows(arrays, usual_meaning(arrays), ends=[steps], sure=True)
