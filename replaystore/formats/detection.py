"""Finds the dataset in a file or folder and detects its format, or explains why it has no known format."""

import itertools
import os
import re
from pathlib import Path

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared import folders
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import files
from replaystore.formats.log import listed
from replaystore.formats.registry import FORMATS, Format, format_names
from replaystore.formats.source import naturally

_MAX_DEPTH = 5
_MAX_FOLDERS = 2000
_PICKLE = (
    "is a pickle, which is never loaded since it could run any code. If you trust it, load it yourself, and pass its "
    "arrays to convert as a dict."
)
_ARCHIVE = "is an archive. Unpack it, and convert what is inside."
_JSON = (
    "is JSON, which is not read. If it has a step on each line, pass pandas.read_json(path, lines=True, "
    "precise_float=True) to convert. Otherwise, load it yourself and pass its arrays as a dict."
)
_EXPORT_AS_CSV = "Export the values that you need as CSV, with a row per step, and convert that."
_ROS = "is a ROS bag or an MCAP file, which is not read. " + _EXPORT_AS_CSV
_REFUSED_SUFFIXES = (".bag", ".mcap", ".db3", ".jsonl", ".pkl", ".npy")
_REFUSED_STARTS = {
    rb"\x80[\x02-\x05]|\(dp0\n|\(lp0\n": _PICKLE,
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": _ARCHIVE,
    rb"\x93NUMPY": "is a single NumPy array. Save it and its companions with np.savez, or pass them as a dict.",
    rb"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV.",
    rb"\s*(?i:<!doctype html|<html|<\?xml)": "is a web page, as a failed download leaves. Download it again.",
    rb'\s*(\[\s*)?\{\s*"': _JSON,
    rb"#ROSBAG V|\x89MCAP": _ROS,
    rb"SQLite format 3\x00": "is an SQLite file, such as a ROS 2 bag, which is not read. " + _EXPORT_AS_CSV,
    rb"ARROW1|\xff\xff\xff\xff": "is an Arrow file. Read it with pyarrow, and pass it to convert as a pandas frame.",
}


def detect(path: Path, chosen: Format | None) -> tuple[Format, Path]:
    """The format, and the dataset's path: a download often holds the dataset some folders down.

    A format that the user has `chosen` overrides the detected one.
    """
    if path.is_file():
        files.refuse_pointer(path)
        patterns = [pattern for format in FORMATS for pattern in format.own_files if path.match(pattern)]
        if not patterns:
            return chosen or _file_format(path), path
        path = path.parents[patterns[0].count("/")]
    elif not path.is_dir():
        raise InvalidValueError(f"{path} is neither a file nor a folder. A pipe cannot be read twice: save it first.")
    found = _search(path)
    if len(found) == 1:
        [(format, place)] = found
        return chosen or format, place
    if chosen is not None:
        return chosen, path
    if found:
        places = listed(f"{place.relative_to(path)} ({format.name})" for format, place in found)
        raise InvalidValueError(f"{path} holds several datasets: {places}. Convert one at a time.")
    for entry in sorted(path.iterdir()):
        if entry.suffix in _REFUSED_SUFFIXES and entry.is_file():
            _file_format(files.path_inside(path, entry.name))  # raises a more exact error for a known kind of file
    contents = listed(sorted(entry.name for entry in path.iterdir())) or "nothing"
    raise InvalidValueError(
        f"{path} is no dataset of a known layout: it holds {contents}. The formats: {', '.join(format_names())}."
    )


def unread_files(given: Path, place: Path, format: Format) -> list[str]:
    """The data files in the folder `given` that are not part of the dataset at `place`."""
    if not given.is_dir():
        return []
    if place.is_file():
        read = {place}
    elif format.container is not None:
        read = set(folders.data_files(place, format.container))
    else:
        return []  # the format has a folder layout of its own, which its reader checks
    suffixes = {suffix for some in folders.SUFFIXES.values() for suffix in some}
    unread = []
    for folder, subfolders, names in itertools.islice(os.walk(given), _MAX_FOLDERS):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        unread += [path for path in paths if path.suffix.lower() in suffixes and path not in read]
    return [path.relative_to(given).as_posix() for path in unread]


def _search(top: Path) -> list[tuple[Format, Path]]:
    """Search breadth first, and return the datasets of the first level that has any."""
    level = [top]
    for _ in range(_MAX_DEPTH):
        if found := [dataset for folder in level[:_MAX_FOLDERS] for dataset in _datasets_in(folder)]:
            return found
        below = (entry for folder in level[:_MAX_FOLDERS] for entry in sorted(folder.iterdir(), key=naturally))
        level = [entry for entry in below if entry.is_dir() and not (entry.is_symlink() or entry.name.startswith("."))]
    return []


def _datasets_in(folder: Path) -> list[tuple[Format, Path]]:
    probe = Probe(folder)
    if format := _first_match(probe, is_fallback=False):
        return [(format, folder)]
    if probe.is_hugging_face_dataset:
        raise InvalidValueError(
            f"{folder} was saved by Hugging Face's datasets. Load it with that, and write it with rs.create."
        )
    if probe.is_store:
        raise InvalidValueError(f"{folder} is a store already. Open it with rs.open, or use `replaystore copy`.")
    for container in folders.SUFFIXES:
        if paths := folders.data_files(folder, container):
            format = _file_format(paths[0])
            is_one_dataset = len(paths) > 1 and format.container is not None
            return [(format, folder)] if is_one_dataset else [(format, path) for path in paths]
    entries = [files.path_inside(folder, entry.name) for entry in folder.iterdir() if not entry.name.startswith(".")]
    return [(_file_format(entries[0]), entries[0])] if len(entries) == 1 and entries[0].is_file() else []


def _file_format(path: Path) -> Format:
    probe = Probe(path)
    if not probe.start:
        raise InvalidValueError(f"{path} is empty.")
    if format := _first_match(probe, is_fallback=False):
        return format
    if reason := _why_unsupported(probe):
        raise InvalidValueError(f"{path} {reason}")
    for container, suffixes in folders.SUFFIXES.items():
        if probe.container is None and container != "csv" and path.suffix.lower() in suffixes:
            raise files.damaged_error(path, f"it does not start as {container} files do")
    if format := _first_match(probe, is_fallback=True):
        return format
    raise InvalidValueError(f"{path} is in no known format. The formats: {', '.join(format_names())}.")


def _first_match(probe: Probe, *, is_fallback: bool) -> Format | None:
    return next((format for format in FORMATS if format.is_fallback == is_fallback and format.detect(probe)), None)


def _why_unsupported(probe: Probe) -> str | None:
    """The reason and some advice, if this is a known kind of file that is not read."""
    if probe.container is None:
        return next((text for start, text in _REFUSED_STARTS.items() if re.match(start, probe.start, re.DOTALL)), None)
    if any(name.endswith("data.pkl") for name in probe.zip_names):
        return _PICKLE
    if "zarr.json" in probe.zip_names:
        return "is no replay buffer. If it is a store, open it with rs.open as it is."
    if "[Content_Types].xml" in probe.zip_names or "content.xml" in probe.zip_names:
        return "is a spreadsheet. Save it as CSV."
    return _ARCHIVE if probe.container == "zip" and not probe.npz_keys else None
