"""Tables with a row per step: CSV and Parquet files, folders of them, and pandas frames."""

from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.builtin.tables.reader import read_csv, read_frame, read_parquet
from replaystore.formats.builtin.tables.writer import write_csv, write_parquet

__all__ = ["detect_csv", "detect_parquet", "read_csv", "read_frame", "read_parquet", "write_csv", "write_parquet"]


def detect_csv(probe: Probe) -> bool:
    is_text = b"\0" not in probe.start or probe.path.suffix.lower() in (".csv", ".tsv", ".txt")
    return probe.container is None and is_text


def detect_parquet(probe: Probe) -> bool:
    return probe.container == "parquet"
