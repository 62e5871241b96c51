"""Tables with a row per step: CSV, Parquet, JSON and Excel files, folders of them, and pandas frames."""

import re

from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.builtin.tables.reader import read_csv, read_frame, read_json, read_parquet, read_xlsx
from replaystore.formats.builtin.tables.writer import write_csv, write_parquet

__all__ = [
    "detect_csv",
    "detect_json",
    "detect_parquet",
    "detect_xlsx",
    "read_csv",
    "read_frame",
    "read_json",
    "read_parquet",
    "read_xlsx",
    "write_csv",
    "write_parquet",
]


def detect_csv(probe: Probe) -> bool:
    is_text = b"\0" not in probe.start or probe.path.suffix.lower() in (".csv", ".tsv", ".txt")
    return probe.container is None and is_text


def detect_json(probe: Probe) -> bool:
    is_named = probe.path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return probe.container is None and (is_named or bool(re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*"', probe.start)))


def detect_xlsx(probe: Probe) -> bool:
    return "xl/workbook.xml" in probe.zip_names


def detect_parquet(probe: Probe) -> bool:
    return probe.container == "parquet"
