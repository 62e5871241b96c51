"""Minari datasets, versions 0.4 and 0.5."""

from replaystore.formats.builtin.minari.reader import MAIN, read
from replaystore.formats.builtin.minari.writer import write
from replaystore.formats.builtin.shared.probe import Probe

__all__ = ["detect", "read", "write"]


def detect(probe: Probe) -> bool:
    if probe.path.is_file():
        return probe.path.name == "metadata.json" or "terminations" in probe.hdf5_names("episode_0")
    return probe.has(MAIN, f"data/{MAIN}", "data/metadata.json") or (probe.has("metadata.json") and probe.has("0"))
