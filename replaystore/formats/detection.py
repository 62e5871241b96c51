"""Tells a source's format from its contents, and says what is wrong with one that has none."""

import itertools
import os
import re
import zipfile
from pathlib import Path
from typing import Any

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin import READERS, folders
from replaystore.formats.builtin.npz import dialect
from replaystore.formats.containers import files, hdf5, npz
from replaystore.formats.log import listed
from replaystore.formats.source import naturally

_DEPTH = 5
_MOST_FOLDERS = 2000
_PICKLE = (
    "is a pickle, which is never loaded since it could run any code. If you trust it, load it yourself, and pass its "
    "arrays to convert as a dict."
)
_PACKED = "is an archive. Unpack it, and convert what is inside."
_JSON = (
    "is JSON, which is not read. If it has a step on each line, pass pandas.read_json(path, lines=True, "
    "precise_float=True) to convert. Otherwise, load it yourself and pass its arrays as a dict."
)
_EXPORT = "Export the values that you need as CSV, with a row per step, and convert that."
_ROS = "is a ROS bag or an MCAP file, which is not read. " + _EXPORT
_REFUSED_SUFFIXES = (".bag", ".mcap", ".db3", ".jsonl", ".pkl", ".npy")
_OWN_LAYOUT = ("minari", "lerobot", "rlds", "diffusion_policy")
_REFUSED = {
    rb"\x80[\x02-\x05]|\(dp0\n|\(lp0\n": _PICKLE,
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": _PACKED,
    rb"\x93NUMPY": "is a single NumPy array. Save it and its companions with np.savez, or pass them as a dict.",
    rb"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV.",
    rb"\s*(?i:<!doctype html|<html|<\?xml)": "is a web page, as a failed download leaves. Download it again.",
    rb'\s*(\[\s*)?\{\s*"': _JSON,
    rb"#ROSBAG V|\x89MCAP": _ROS,
    rb"SQLite format 3\x00": "is an SQLite file, such as a ROS 2 bag, which is not read. " + _EXPORT,
    rb"ARROW1|\xff\xff\xff\xff": "is an Arrow file. Read it with pyarrow, and pass it to convert as a pandas frame.",
}


def recognise(path: Path, format: str | None) -> tuple[str, Path]:
    """The format, and where the dataset is: a download often holds it some folders down."""
    if path.is_file():
        files.refuse_pointer(path)
        if ".tfrecord" in path.name or path.name in ("dataset_info.json", "features.json"):
            path = path.parent
        elif path.name == "info.json" and path.parent.name == "meta":
            path = path.parent.parent
        else:
            return format or _of_file(path), path
    elif not path.is_dir():
        raise InvalidValueError(f"{path} is neither a file nor a folder. A pipe cannot be read twice: save it first.")
    found = _search(path)
    if len(found) == 1:
        return format or found[0][0], found[0][1]
    if format is not None:
        return format, path
    if found:
        places = listed(f"{place.relative_to(path)} ({name})" for name, place in found)
        raise InvalidValueError(f"{path} holds several datasets: {places}. Convert one at a time.")
    for entry in sorted(path.iterdir()):
        if entry.suffix in _REFUSED_SUFFIXES and entry.is_file():
            _of_file(files.inside(path, entry.name))  # names the cause, if it knows this kind of file
    held = listed(sorted(entry.name for entry in path.iterdir())) or "nothing"
    raise InvalidValueError(
        f"{path} is no dataset of a known layout: it holds {held}. The formats: {', '.join(READERS)}."
    )


def unread_files(given: Path, place: Path, format: str) -> list[str]:
    """The data files in the folder `given` that are not read, when the dataset at `place` is."""
    if not given.is_dir() or format in _OWN_LAYOUT:
        return []
    container = {"d4rl": "hdf5", "d3rlpy": "hdf5", "csv": "csv", "parquet": "parquet"}.get(format, "npz")
    read = {place} if place.is_file() else set(folders.members(place, container))
    suffixes = {suffix for some in folders.SUFFIXES.values() for suffix in some}
    unread = []
    for folder, subfolders, names in itertools.islice(os.walk(given), _MOST_FOLDERS):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        unread += [path for path in paths if path.suffix.lower() in suffixes and path not in read]
    return [path.relative_to(given).as_posix() for path in unread]


def _search(top: Path) -> list[tuple[str, Path]]:
    """The datasets at the least depth that has any."""
    level = [top]
    for _ in range(_DEPTH):
        if found := [item for folder in level[:_MOST_FOLDERS] for item in _in_folder(folder)]:
            return found
        below = (entry for folder in level[:_MOST_FOLDERS] for entry in sorted(folder.iterdir(), key=naturally))
        level = [entry for entry in below if entry.is_dir() and not (entry.is_symlink() or entry.name.startswith("."))]
    return []


def _in_folder(folder: Path) -> list[tuple[str, Path]]:
    def has(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    if has("meta/info.json"):
        return [("lerobot", folder)]
    if has("main_data.hdf5", "data/main_data.hdf5", "data/metadata.json") or (has("metadata.json") and has("0")):
        return [("minari", folder)]
    if has("dataset_info.json") and has("state.json"):
        raise InvalidValueError(
            f"{folder} was saved by Hugging Face's datasets. Load it with that, and write it with rs.create."
        )
    if has("dataset_info.json", "features.json"):
        return [("rlds", folder)]
    if has("zarr.json") and b'"replaystore"' in files.inside(folder, "zarr.json").read_bytes():
        raise InvalidValueError(f"{folder} is a store already. Open it with rs.open, or use `replaystore copy`.")
    if has(".zgroup", "zarr.json", "meta/episode_ends"):
        return [("diffusion_policy", folder)]
    for container in folders.SUFFIXES:
        if paths := folders.members(folder, container):
            format = _of_file(paths[0])
            alone = len(paths) == 1 or format in ("robomimic", "minari")
            return [(format, path) for path in paths] if alone else [(format, folder)]
    entries = [files.inside(folder, entry.name) for entry in folder.iterdir() if not entry.name.startswith(".")]
    return [(_of_file(entries[0]), entries[0])] if len(entries) == 1 and entries[0].is_file() else []


def _of_file(path: Path) -> str:
    with files.reading(path), path.open("rb") as file:
        start = file.read(1024)
    if not start:
        raise InvalidValueError(f"{path} is empty.")
    if b"\x89HDF\r\n\x1a\n" in (start[:8], start[512:520]):
        return _of_hdf5(path)
    if start.startswith(b"PK\x03\x04"):
        return _of_zip(path)
    if start.startswith(b"PAR1"):
        return "parquet"
    if path.name == "metadata.json":
        return "minari"
    for signature, reason in _REFUSED.items():
        if re.match(signature, start, re.DOTALL):
            raise InvalidValueError(f"{path} {reason}")
    for container, suffixes in folders.SUFFIXES.items():
        if container != "csv" and path.suffix.lower() in suffixes:
            raise files.damaged(path, f"it does not start as {container} files do")
    if b"\0" in start and path.suffix.lower() not in (*folders.SUFFIXES["csv"], ".txt"):
        raise InvalidValueError(f"{path} is in no known format. The formats: {', '.join(READERS)}.")
    return "csv"


def _of_hdf5(path: Path) -> str:
    with hdf5.opened(path) as file:
        names = set(file)
        if any(name.startswith("demo") for name in _names_in(file, "data")):
            return "robomimic"
        if "terminations" in _names_in(file, "episode_0"):
            return "minari"
    return "d3rlpy" if names & {"num_episodes", "discrete_action", "episode_terminals"} else "d4rl"


def _names_in(file: Any, group: str) -> list[str]:
    return list(node) if group in file and hdf5.is_group(node := hdf5.member(file, group)) else []


def _of_zip(path: Path) -> str:
    if not zipfile.is_zipfile(path):
        raise files.damaged(path, "it starts as a zip or npz file, but lacks the list of contents at the end")
    with files.reading(path), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any("meta/episode_ends/" in name for name in names):
        return "diffusion_policy"
    if any(name.endswith("data.pkl") for name in names):
        raise InvalidValueError(f"{path} {_PICKLE}")
    if "zarr.json" in names:
        raise InvalidValueError(f"{path} is no replay buffer. If it is a store, open it with rs.open as it is.")
    if "[Content_Types].xml" in names or "content.xml" in names:
        raise InvalidValueError(f"{path} is a spreadsheet. Save it as CSV.")
    if keys := npz.keys(path):
        return dialect(keys)
    raise InvalidValueError(f"{path} {_PACKED}")
