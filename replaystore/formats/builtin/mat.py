"""MATLAB's .mat files. Their variables are read as the keys of an npz file are, once steps are on the first axis.

`y` and `u` are observations and actions too, and a sampling time or rate such as `Ts` or `fs` gives "fps".
"""

import math
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from replaystore._nesting import is_under
from replaystore.formats.builtin.shared import flat, one_episode
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import lazy, matlab
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import normalize, usual_meaning
from replaystore.formats.source import SourceRows

_SIGNALS = {"observations": ("y", "output", "outputs"), "actions": ("u", "input", "inputs")}
_PERIOD_NAMES = ("ts", "t_s", "dt", "tsamp", "sampletime", "sample_time", "sampling_time", "sampling_period")
_RATE_NAMES = ("fs", "f_s", "sample_rate", "sampling_rate", "sampling_frequency")


def detect(probe: Probe) -> bool:
    return probe.start.startswith(b"MATLAB ") and probe.start[126:128] in (b"IM", b"MI")


def read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with matlab.opened(path, Probe(path).container == "hdf5", log) as variables:
        arrays = _with_steps_first(variables, options, log)
        rate = _rate(arrays, log)
        for rows in flat.read_arrays(arrays, options, log, meaning_of=_meaning):
            one_episode.take_single_values(rows, options, log)
            rows.attributes = rows.attributes | rate
            yield rows


def _meaning(keys: Collection[str]) -> dict[str, str]:
    """The usual names, also within a struct, and those of system identification."""
    meaning = usual_meaning(keys)
    if any(is_under(target, "observations") for target in meaning):
        return meaning
    last_names = [key.rpartition("/")[2] for key in keys]
    unique = {name: key for name, key in zip(last_names, keys, strict=True) if last_names.count(name) == 1}
    found = usual_meaning(unique)
    for target, spellings in _SIGNALS.items():
        if signal := next((name for name in unique if normalize(name) in spellings), None):
            found.setdefault(target, signal)
    return {target: unique[name] for target, name in found.items()} | meaning


def _with_steps_first(
    variables: dict[str, matlab.Variable], options: ReadOptions, log: ConversionLog
) -> dict[str, ArrayLike]:
    """MATLAB has only matrices. Make vectors of rows and columns, and turn a matrix that has a column for each step."""
    shapes = {key: array.shape for key, array in variables.items()}
    lengths = {max(shape) for shape in shapes.values() if len(shape) == 2 and min(shape) == 1}
    lengths |= {length + 1 for length in lengths if length > 1}
    stacked = {shape[:2] for shape in shapes.values() if len(shape) > 2}
    has_episode_axis = min(shapes.get(_meaning(shapes).get("rewards", ""), (1,))) > 1
    arrays: dict[str, ArrayLike] = {}
    for key, array in variables.items():
        arrays[key] = array
        if len(array.shape) != 2:
            continue
        height, width = array.shape
        if min(height, width) == 1:
            arrays[key] = lazy.squeeze(array if width == 1 else array.T)
        elif options.axes or has_episode_axis or array.shape in stacked:
            continue
        elif width > height and (width in lengths or height not in lengths):
            text = f"{key!r:.80} has a column for each step"
            log.assumed(text, "If it has a row for each, use --axes steps.", quiet=width in lengths)
            arrays[key] = array.T
    return arrays


def _rate(arrays: dict[str, ArrayLike], log: ConversionLog) -> dict[str, float]:
    """The entry "fps", if the file's sampling times and rates all give the same."""
    rates = {}
    for key, array in arrays.items():
        name = normalize(key.rpartition("/")[2])
        if name in _PERIOD_NAMES + _RATE_NAMES and one_episode.is_single(array) and lazy.is_numeric(array):
            value = float(np.asarray(array).item())
            if 0 < value < math.inf:
                rates[key] = float(f"{1 / value if name in _PERIOD_NAMES else value:.7g}")
    if len(set(rates.values())) > 1:
        log.warn("The file states different sampling times, so the store has no 'fps'")
    if len(set(rates.values())) != 1:
        return {}
    key, rate = next(iter(rates.items()))
    log.assumed(f"{key!r:.80} is in seconds or hertz, which makes {rate:g} steps a second", quiet=True)
    return {"fps": rate}
