"""d3rlpy's HDF5 files: flat arrays up to version 1, then arrays for each episode. Neither has last observations."""

from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import hdf5, lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceRows, with_progress


def detect(probe: Probe) -> bool:
    return not probe.hdf5_names().isdisjoint({"num_episodes", "discrete_action", "episode_terminals"})


def read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with hdf5.opened(path) as file:
        if "num_episodes" not in file:
            yield _read_flat(hdf5.arrays(file, log), options, log)
            return
        log.read(keys=file)
        used = {"num_episodes", "columns", "version"}
        for number in with_progress(range(int(hdf5.member(file, "num_episodes")[()]))):
            yield _read_episode(file, number, used, log)
        log.used(used)
        if others := [key for key in file if key not in used]:
            log.left_out(f"{listed(others)}, which is not part of the episodes that the file declares", keys=others)


def _read_flat(arrays: dict[str, ArrayLike], options: ReadOptions, log: ConversionLog) -> SourceRows:
    """`episode_terminals` marks every end, and `terminals` those at which the task was over."""
    if np.asarray(arrays.get("discrete_action", False)).any():
        arrays["actions"] = lazy.squeeze(arrays["actions"], np.int64)
    if options.alignment is None:
        advice = "Early versions of d3rlpy stored it a row later: for those, use --alignment late-rewards."
        log.assumed("A row's reward follows its action", advice, quiet=True)
    log.read(rows=arrays["actions"].shape[0], keys=arrays)
    log.used(["discrete_action", "version"])
    steps = {key: array for key, array in arrays.items() if key not in ("discrete_action", "version")}
    return SourceRows(steps, usual_meaning(steps))


def _read_episode(file: Any, number: int, used: set[str], log: ConversionLog) -> SourceRows:
    def read(name: str) -> ArrayLike:
        used.add(name)
        return hdf5.array(hdf5.member(file, name), log)

    positions = takewhile(lambda position: f"observations_{number}_{position}" in file, count())
    arrays = {f"observations/{position}": read(f"observations_{number}_{position}") for position in positions}
    arrays = arrays or {"observations": read(f"observations_{number}")}
    actions = read(f"actions_{number}")
    steps = actions.shape[0]
    log.read(rows=steps)
    arrays["actions"] = lazy.squeeze(actions) if actions.dtype.kind in "iu" else actions
    arrays["rewards"] = read(f"rewards_{number}")
    arrays["terminated"] = (np.arange(steps) == steps - 1) & np.asarray(read(f"terminated_{number}")).any()
    return SourceRows(arrays, usual_meaning(arrays), ends=[steps], sure=True)
