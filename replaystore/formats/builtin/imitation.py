"""The npz files of the `imitation` library.

`indices` splits the actions into episodes. Each episode has one more observation than actions, so the k-th split of
the observations is k rows later.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import files, lazy, npz
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import SourceRows, with_progress


def detect(probe: Probe) -> bool:
    return {"obs", "acts", "indices"} <= probe.npz_keys


def read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with npz.opened(path, log) as arrays:
        bounds = [0, *np.asarray(arrays["indices"][:], np.int64).tolist(), arrays["acts"].shape[0]]
        if min(np.diff(bounds)) < 0 or arrays["obs"].shape[0] != bounds[-1] + len(bounds) - 1:
            raise files.damaged_error(path, "its 'indices' do not fit its 'obs' and 'acts'")
        finished = arrays["terminal"][:] if "terminal" in arrays else np.ones(len(bounds) - 1, bool)
        steps = {target: key for target, key in (("actions", "acts"), ("rewards", "rews")) if key in arrays}
        log.read(rows=arrays["acts"].shape[0], keys=arrays)
        log.used(["indices"])
        if others := [key for key in arrays if key not in ("obs", "indices", "terminal", *steps.values())]:
            log.left_out(f"{listed(others)}, which is not part of imitation's layout", keys=others)
        for number in with_progress(range(len(bounds) - 1)):
            start, stop = bounds[number : number + 2]
            episode = {key: lazy.slice_rows(arrays[key], start, stop) for key in steps.values()}
            episode["obs"] = lazy.slice_rows(arrays["obs"], start + number, stop + number + 1)
            episode["terminal"] = (np.arange(start, stop) == stop - 1) & bool(finished[number])
            meaning = {"observations": "obs", **steps, "done": "terminal"}
            yield SourceRows(episode, meaning, ends=[stop - start], terminals="truncated")
