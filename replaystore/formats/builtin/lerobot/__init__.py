"""LeRobot datasets, versions 2 and 3: Parquet tables, videos, and an index in `meta`."""

from replaystore.formats.builtin.lerobot.reader import read
from replaystore.formats.builtin.lerobot.writer import write, write_version_2
from replaystore.formats.builtin.shared.probe import Probe

__all__ = ["detect", "read", "write", "write_version_2"]


def detect(probe: Probe) -> bool:
    return probe.has("meta/info.json")
