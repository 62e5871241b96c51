"""Stable-Baselines' expert npz files: flat rows, with a flag on the first row of each episode."""

from collections.abc import Iterator
from pathlib import Path

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import lazy, npz
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import SourceRows


def detect(probe: Probe) -> bool:
    return {"obs", "actions", "episode_starts"} <= probe.npz_keys


def read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with npz.opened(path, log) as arrays:
        if lazy.is_text(arrays["obs"]):
            raise InvalidValueError(
                f"The observations in {path} are the names of image files, which are not followed. "
                "Load the pictures yourself, and pass the arrays to convert as a dict."
            )
        log.read(rows=arrays["episode_starts"].shape[0], keys=arrays)
        if arrays.pop("episode_returns", None) is not None:
            text = "'episode_returns', which has one number for each episode"
            log.left_out(text, keys=["episode_returns"], quiet="rewards" in arrays)
        if arrays["actions"].dtype.kind in "iu":
            arrays["actions"] = lazy.squeeze(arrays["actions"])
        meaning = {"observations": "obs", "actions": "actions", "rewards": "rewards", "first": "episode_starts"}
        yield SourceRows(arrays, {target: key for target, key in meaning.items() if key in arrays})
