"""Finds the dataset in a file or folder and detects its format, or explains why it has no known format."""

import itertools
import os
import re
import shlex
from pathlib import Path

from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared import folders
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import files
from replaystore.formats.log import listed
from replaystore.formats.registry import FORMATS, Format, find_format, format_names
from replaystore.formats.segmenting.names import numbered_columns, usual_meaning
from replaystore.formats.source import naturally, split_name

_MAX_DEPTH = 5
_MAX_FOLDERS = 2000
_MAX_COMMANDS = 8
_SPLITS = ("train", "val", "test")
# Kinds of file, in the order in which a folder is searched for them. The later ones often only accompany a dataset.
_SEARCH_ORDER = (("hdf5", "npz", "parquet", "csv"), ("npy", "mat", "xlsx"), ("json",))
_PICKLE = (
    "is a pickle, which is never loaded since it could run any code. If you trust it, load it yourself, and pass its "
    "arrays to convert as a dict."
)
_ARCHIVE = "is an archive. Unpack it, and convert what is inside."
_REFUSED_SUFFIXES = (".pkl", ".npy")
_REFUSED_STARTS = {
    rb"\x80[\x02-\x05]|\(dp0\n|\(lp0\n": _PICKLE,
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar": _ARCHIVE,
    rb"\x93NUMPY": "is a single NumPy array. Convert the folder that holds it and its companions.",
    rb"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as .xlsx or CSV.",
    rb"\s*(?i:<!doctype html|<html|<\?xml)": "is a web page, as a failed download leaves. Download it again.",
    rb"ARROW1|\xff\xff\xff\xff": "is an Arrow file. Read it with pyarrow, and pass it to convert as a pandas frame.",
}


def detect(path: Path, chosen: Format | None) -> tuple[Format, dict[str | None, Path]]:
    """The format, and each split's path, or under None the whole dataset's. A download often holds it some way down.

    A format that the user has `chosen` overrides the detected one.
    """
    if path.is_file():
        files.refuse_pointer(path)
        patterns = [pattern for format in FORMATS for pattern in format.own_files if path.match(pattern)]
        if not patterns:
            return chosen or _file_format(path), {None: path}
        path = path.parents[patterns[0].count("/")]
    elif not path.is_dir():
        raise InvalidValueError(f"{path} is neither a file nor a folder. A pipe cannot be read twice: save it first.")
    if chosen is not None and chosen.searches_folder:
        return chosen, {None: path}
    if chosen is not None and chosen.container and len(folders.data_files(path, chosen.container)) > 1:
        return chosen, {None: path}
    found = next(filter(None, (_search(path, containers) for containers in _SEARCH_ORDER)), [])
    if len(found) == 1:
        [(format, place)] = found
        return chosen or format, {None: place}
    if splits := _splits(found):
        return chosen or found[0][0], splits
    if chosen is not None:
        return chosen, {None: path}
    if found:
        raise _several_datasets_error(path, found)
    for entry in sorted(path.iterdir()):
        if entry.suffix in _REFUSED_SUFFIXES and entry.is_file():
            _file_format(files.path_inside(path, entry.name))  # raises a more exact error for a known kind of file
    contents = listed(sorted(entry.name for entry in path.iterdir())) or "nothing"
    raise InvalidValueError(
        f"{path} is no dataset of a known layout: it holds {contents}. The formats: {', '.join(format_names())}."
    )


def _splits(found: list[tuple[Format, Path]]) -> dict[str | None, Path]:
    """The datasets by split, if they are plain files of one format in sibling folders such as "train" and "val"."""
    if len({format.name for format, _ in found}) != 1 or found[0][0].container is None:
        return {}
    parent = os.path.commonpath([place for _, place in found])
    places = {split_name("".join(place.relative_to(parent).parts[:1]).lower()): place for _, place in found}
    splits: dict[str | None, Path] = {name: places[name] for name in _SPLITS if name in places}
    return splits if len(splits) == len(found) else {}


def _several_datasets_error(path: Path, found: list[tuple[Format, Path]]) -> InvalidValueError:
    places = listed(f"{place.relative_to(path)} ({format.name})" for format, place in found)
    lines = [f"{path} holds several datasets: {places}. Convert one at a time:"]
    for _, place in found[:_MAX_COMMANDS]:
        store = "-".join([path.name, *place.relative_to(path).parts]) + ".zarr"
        lines.append(f"  {shlex.join(['replaystore', 'convert', str(place), store])}")
    return InvalidValueError("\n".join(lines))


def unread_files(given: Path, places: list[Path], format: Format) -> list[str]:
    """The data files in the folder `given` that are not part of the dataset at `places`."""
    if not given.is_dir():
        return []
    read = set()
    for place in places:
        if place.is_file():
            read.add(place)
        elif format.container is not None:
            read.update(folders.data_files(place, format.container))
        else:
            return []  # the format has a folder layout of its own, which its reader checks
    suffixes = {suffix for some in folders.SUFFIXES.values() for suffix in some} - {".json"}
    unread = []
    for folder, subfolders, names in itertools.islice(os.walk(given), _MAX_FOLDERS):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        unread += [path for path in paths if path.suffix.lower() in suffixes and path not in read]
    return [path.relative_to(given).as_posix() for path in unread]


def _search(top: Path, containers: tuple[str, ...]) -> list[tuple[Format, Path]]:
    """Search breadth first, and return the datasets of the first level that has any."""
    level = [top]
    for _ in range(_MAX_DEPTH):
        if found := [dataset for folder in level[:_MAX_FOLDERS] for dataset in _datasets_in(folder, containers)]:
            return found
        below = (entry for folder in level[:_MAX_FOLDERS] for entry in sorted(folder.iterdir(), key=naturally))
        level = [entry for entry in below if entry.is_dir() and not (entry.is_symlink() or entry.name.startswith("."))]
    return []


def _datasets_in(folder: Path, containers: tuple[str, ...]) -> list[tuple[Format, Path]]:
    probe = Probe(folder)
    if format := _first_match(probe, is_fallback=False):
        return [(format, folder)]
    if probe.is_hugging_face_dataset:
        raise InvalidValueError(
            f"{folder} was saved by Hugging Face's datasets. Load it with that, and write it with rs.create."
        )
    if probe.is_store:
        raise InvalidValueError(f"{folder} is a store already. Open it with rs.open, or use `replaystore copy`.")
    own = [container for container in containers if folders.own_files(folder, container)]
    may_be_summary = own == ["csv"] and not _names_observations(folders.own_files(folder, "csv")[0])  # of subfolders
    for container in containers if may_be_summary or not own else own:
        if paths := folders.data_files(folder, container):
            has_several = len(paths) > 1 or paths[0].parent != folder
            format = find_format("npy") if container == "npy" and has_several else _file_format(paths[0])
            return [(format, folder)] if has_several and format.container else [(format, path) for path in paths]
    entries = [files.path_inside(folder, entry.name) for entry in folder.iterdir() if not entry.name.startswith(".")]
    later = [suffix for some in _SEARCH_ORDER[1:] for container in some for suffix in folders.SUFFIXES[container]]
    is_one_file = len(entries) == 1 and entries[0].is_file() and entries[0].suffix.lower() not in later
    return [(_file_format(entries[0]), entries[0])] if is_one_file else []


def _names_observations(path: Path) -> bool:
    """Whether the first line of a CSV file has a usual name for observations, or for their numbered columns."""
    header = Probe(path).start.decode("utf-8-sig", "replace").partition("\n")[0]
    keys = [key.strip('" \r') for key in re.split(r"[,;|\t]", header)]
    return any(is_under(target, "observations") for target in usual_meaning([*keys, *numbered_columns(keys)]))


def _file_format(path: Path) -> Format:
    probe = Probe(path)
    if not probe.start:
        raise InvalidValueError(f"{path} is empty.")
    if format := _first_match(probe, is_fallback=False):
        return format
    if reason := _why_unsupported(probe):
        raise InvalidValueError(f"{path} {reason}")
    for container, suffixes in folders.SUFFIXES.items():
        if probe.container is None and container not in ("csv", "json") and path.suffix.lower() in suffixes:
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
        return "is a spreadsheet. Save it as .xlsx or CSV."
    return _ARCHIVE if probe.container == "zip" and not probe.npz_keys else None
