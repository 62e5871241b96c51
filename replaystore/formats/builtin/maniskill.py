"""ManiSkill's trajectories: an HDF5 file with a group `traj_<n>` for each episode, and a JSON file of the same name.

Observations have T+1 rows. The flags do not end an episode, since `terminated` is set on every successful step.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaystore._nesting import is_under
from replaystore.formats.builtin.shared import one_episode
from replaystore.formats.builtin.shared.folders import read_files
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import files, hdf5
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows, naturally, with_progress


def detect(probe: Probe) -> bool:
    names = probe.hdf5_names()
    if not names or not all(re.fullmatch("traj_[0-9]{1,9}", name) for name in names):
        return False
    members = probe.hdf5_names(min(names))
    return "actions" in members and ("env_states" in members or "env_info" in _description(probe.path))


def read(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    dataset = read_files(_read_file, "hdf5", path, options, log)
    if path.is_file():
        dataset.details = {key: value for key, value in _description(path).items() if key != "episodes"}
    return dataset


def _description(path: Path) -> dict[str, Any]:
    beside = path.with_suffix(".json")
    found = plain(files.read_json(path.parent, beside.name)) if beside.exists() else {}
    return found if isinstance(found, dict) else {}


def _read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    description = _description(path)
    entries = {entry["episode_id"]: entry for entry in description.get("episodes", [])}
    with hdf5.opened(path) as file:
        if absent := [number for number in entries if f"traj_{number}" not in file]:
            log.warn("The JSON file lists episodes that the HDF5 file lacks", episodes=len(absent))
        for name in with_progress(sorted(file, key=naturally)):
            arrays = hdf5.arrays(hdf5.member(file, name), log)
            meaning = usual_meaning(arrays)
            states = [key for key in arrays if is_under(key, "env_states")]
            if states and not any(is_under(target, "observations") for target in (*meaning, *options.columns)):
                text = "There is no 'obs', so the simulator's 'env_states' are the observations"
                log.assumed(text, "ManiSkill's replay_trajectory records others.", quiet=True)
                meaning |= {key.replace("env_states", "observations", 1): key for key in states}
            meaning |= {f"infos/{flag}": flag for flag in ("terminated", "truncated") if flag in arrays}
            number = int(name.removeprefix("traj_"))
            metadata = {"episode": number, **entries.get(number, {})}
            rows = SourceRows(arrays, meaning, sure=True, metadata=metadata, attributes=description.get("env_info", {}))
            rows.ends = [one_episode.step_count(rows, options)]
            log.read(rows=rows.ends[0])
            yield rows
