"""robomimic's HDF5 files, and Isaac Lab's, which have no rewards, `dones` or `next_obs`.

Each group `data/demo_<n>` is an episode. `dones` does not end one, since it may mark every successful state.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaystore._nesting import is_under, nest
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import files, hdf5, lazy
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import facts
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows, naturally, split_into_parts, with_progress


class _Demo(NamedTuple):
    name: str
    split: str | None
    masks: list[str]  # the masks that list it


def detect(probe: Probe) -> bool:
    return any(name.startswith("demo") for name in probe.hdf5_names("data"))


def read(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    with hdf5.opened(path) as file:
        data = hdf5.member(file, "data")
        names = sorted(data, key=naturally)
        details = hdf5.attributes(data)
        if isinstance(details.get("env_args"), str):
            details["env_args"] = plain(json.loads(details["env_args"]))
        masks = hdf5.arrays(hdf5.member(file, "mask"), log) if "mask" in file else {}
        members = {mask: _demos_in(array) for mask, array in masks.items()}
        if others := [name for name in file if name not in ("data", "mask")]:
            log.left_out(f"{listed(others)}, which is outside 'data' and 'mask'", keys=others)
    if absent := sorted(set().union(*members.values()).difference(names), key=naturally):
        log.warn(f"The masks list {listed(absent, 3)}, which the file lacks")
    if members:
        log.found(f"The masks {listed(members)}, which each episode's metadata lists")
    demos = [_Demo(name, _split_of(name, members, log), [m for m in members if name in members[m]]) for name in names]
    is_libero = "problem_info" in details or "bddl_file_name" in details
    if details.get("macros_image_convention") == "opengl":
        log.found("Pictures follow OpenGL's convention, with the bottom row first, and are stored that way")
    parts = split_into_parts(
        partial(_read_demos, path, is_libero, facts.search(details).instruction), demos, path.stat().st_size
    )
    return SourceDataset(parts, details=details)


def _demos_in(mask: lazy.ArrayLike) -> set[str]:
    return {name for _, block in lazy.blocks(mask) for name in plain(block)}


def _split_of(name: str, masks: dict[str, set[str]], log: ConversionLog) -> str | None:
    splits = {"train": "train", "valid": "val", "val": "val", "test": "test"}
    if masks.keys().isdisjoint(splits):
        return None
    found = [split for mask, split in splits.items() if name in masks.get(mask, ())]
    if len(found) > 1:
        log.warn(f"Demonstrations are in both {found[0]} and {found[1]}, and were put in {found[0]}", episodes=1)
    elif not found:
        text = "Demonstrations that neither the train nor the valid mask lists are 'unused'"
        log.assumed(text, quiet=True, episodes=1)
    return found[0] if found else "unused"


def _read_demos(
    path: Path,
    is_libero: bool,
    instruction: str | None,
    demos: Sequence[_Demo],
    options: ReadOptions,
    log: ConversionLog,
) -> Iterator[SourceRows]:
    with hdf5.opened(path) as file:
        data = hdf5.member(file, "data")
        for name, split, masks in with_progress(demos):
            group = hdf5.member(data, name)
            found = hdf5.arrays(group, log)
            arrays = {key: array for key, array in found.items() if array.shape[:1] != (0,)}
            log.read(keys=found)
            if empty := [key for key in found if key not in arrays]:
                log.left_out(f"{listed(empty)}, where it has no rows", keys=empty, quiet=True)
            metadata = {"demo": name, **hdf5.attributes(group), **({"masks": masks} if masks else {})}
            declared = metadata.pop("num_samples", None)
            if not arrays:
                log.left_out("Episodes without a step", quiet=not declared, episodes=1)
                continue
            if "actions" not in arrays:
                raise InvalidValueError(f"{name!r:.80} in {path} has no 'actions', only {listed(arrays)}.")
            steps = arrays["actions"].shape[0]
            if declared not in (None, steps):
                raise files.damaged_error(path, f"{name!r:.80} has {steps} of {declared!r:.20} actions")
            log.read(rows=steps)
            rows = _demo_rows(arrays, metadata, split, log)
            rows.attributes["instruction"] = instruction
            if is_libero and any(is_under(key, "obs") for key in arrays):
                _align_libero(rows, options, log)
            yield rows


def _align_libero(rows: SourceRows, options: ReadOptions, log: ConversionLog) -> None:
    """LIBERO records 'obs' and 'robot_states' after a row's action, but 'states' before it."""
    if options.alignment is None and not any(is_under(key, "next_obs") for key in rows.arrays):
        log.warn(
            "LIBERO records 'obs' after the action of the same row, so each action is one step off its observation",
            "--alignment opening-row pairs each observation with the action taken there. "
            "--alignment steps keeps the rows as LIBERO's own training code reads them.",
        )
    elif options.alignment == "opening-row":
        rows.step_fields = True  # drops the first row of 'states', which then describes the same moment as 'obs'
        if (after := rows.arrays.get("robot_states")) is not None:
            rows.arrays["robot_states"] = lazy.concatenate(after[:1], lazy.slice_rows(after, 0, after.shape[0] - 1))
        log.found("'states' and 'robot_states' are those before each stored action")


def _demo_rows(
    arrays: dict[str, lazy.ArrayLike], metadata: dict[str, Any], split: str | None, log: ConversionLog
) -> SourceRows:
    # Isaac Lab records the state after each step, and the one before the first separately.
    initial_keys = [key for key in arrays if key.startswith("initial_state/") and arrays[key].shape[:1] == (1,)]
    initial = {key.removeprefix("initial_state/"): arrays.pop(key) for key in initial_keys}
    log.used(initial_keys)
    for key in [key for key in initial if f"states/{key}" in arrays]:
        arrays[f"states/{key}"] = lazy.concatenate(initial.pop(key), arrays[f"states/{key}"])
    if initial:
        metadata["initial_state"] = plain(nest({key: np.asarray(array[:1])[0] for key, array in initial.items()}))
    meaning = usual_meaning([key for key in arrays if key != "dones"])
    if not any(is_under(key, "obs") for key in arrays) and any(is_under(key, "states") for key in arrays):
        text = "There is no 'obs', so the simulator's 'states' are the observations"
        log.assumed(text, "robomimic's dataset_states_to_obs.py extracts others.", quiet=True)
    if "dones" in arrays:
        meaning |= {"done": "dones", "dones": "dones"}  # the cause of the episode's end, and a field too
    return SourceRows(arrays, meaning, ends=arrays["actions"].shape[:1], metadata=metadata, split=split)
