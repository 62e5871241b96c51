"""Folders with a numbered subfolder for each episode, and the JSON files that describe an episode."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from replaystore.formats.builtin.shared.numbered import EPISODE_WORD
from replaystore.formats.containers import files
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog
from replaystore.formats.source import naturally

_NUMBERED = re.compile(r"(?P<stem>\D*?)[0-9][0-9_T:-]*")  # a number, or a date and a time
_VERSION = re.compile(r"(.*[^a-z])?v(ersion_?)?", re.IGNORECASE)
_DESCRIPTION = re.compile(r"(.*[_.-])?(meta|metadata|info|config|params|args|stats|summary|zarr)\.json", re.IGNORECASE)


def numbered(folder: Path) -> list[Path]:
    """The largest family of subfolders whose names differ only in a number, in order."""
    families = defaultdict(list)
    for entry in sorted(folder.iterdir(), key=naturally):
        match = _NUMBERED.fullmatch(entry.name)
        if match and entry.is_dir() and not (entry.name.startswith(".") or _VERSION.fullmatch(match["stem"])):
            families[match["stem"]].append(entry)
    family: list[Path] = max(families.values(), key=len, default=[])
    return family if len(family) > 1 or (family and names_episode(family[0])) else []


def names_episode(path: Path) -> bool:
    return bool(re.match(rf"({EPISODE_WORD}|(run|trial)[_-]?)[0-9]", path.name, re.IGNORECASE))


def is_description(name: str) -> bool:
    """Whether a file's name says that it describes data, as meta.json does."""
    return bool(_DESCRIPTION.fullmatch(name))


def description(folder: Path, log: ConversionLog, data: Path | None = None) -> dict[str, Any]:
    """The entries of the JSON files in an episode's `folder`, other than the file `data`."""
    metadata: dict[str, Any] = {}
    for path in sorted(folder.glob("[!.]*.json")):
        if path != data and path.is_file():
            entries = plain(files.read_json(folder, path.name))
            is_mergeable = isinstance(entries, dict) and metadata.keys().isdisjoint(entries)
            metadata |= entries if is_mergeable else {path.name: entries}
            log.found(f"The entries of {path.name!r:.80} are in each episode's metadata")
    return metadata
