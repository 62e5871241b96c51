"""Sources that are one file, or a folder of files of one kind, which may each lie in a numbered subfolder."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from replaystore._messages import counted
from replaystore.errors import NotFoundError
from replaystore.formats.builtin.shared import one_episode, subfolders
from replaystore.formats.builtin.shared.one_episode import source_keys
from replaystore.formats.containers import files, lazy
from replaystore.formats.json_values import with_label
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows, naturally, split_into_parts, with_progress

SUFFIXES = {
    "hdf5": (".hdf5", ".h5", ".hdf"),
    "npz": (".npz",),
    "parquet": (".parquet", ".pq"),
    "csv": (".csv", ".tsv"),
    "npy": (".npy",),
    "mat": (".mat",),
    "xlsx": (".xlsx", ".xlsm"),
    "json": (".jsonl", ".ndjson", ".json"),
}

FileReader = Callable[[Path, ReadOptions, ConversionLog], Iterator[SourceRows]]


def own_files(folder: Path, container: str) -> list[Path]:
    """The files of one kind directly in `folder`, in the order of the numbers in their names."""
    names = [entry.name for entry in folder.iterdir() if entry.suffix.lower() in SUFFIXES[container]]
    names = [name for name in names if not name.startswith((".", "~$"))]  # Excel marks an open file with "~$"
    if container == "json":
        lines = [name for name in names if not name.lower().endswith(".json")]
        names = lines or [name for name in names if not subfolders.is_description(name)]
    paths = [files.path_inside(folder, name) for name in sorted(names, key=naturally)]
    return [path for path in paths if not path.is_dir()]


def data_files(folder: Path, container: str) -> list[Path]:
    """The files of one kind that make the dataset in `folder`: its own, or else one in each numbered subfolder."""
    if container == "npy":
        return _npy_files(folder)
    if paths := own_files(folder, container):
        return paths
    found = [own_files(files.path_inside(folder, sub.name), container) for sub in subfolders.numbered(folder)]
    paths = [path for some in found for path in some]
    is_enough = len(paths) > 1 or any(subfolders.names_episode(path.parent) for path in paths)
    return paths if is_enough and all(len(some) < 2 for some in found) else []


def _npy_files(folder: Path) -> list[Path]:
    """Arrays also lie anywhere below the subfolders that are numbered or have a usual name, such as "obs"."""
    groups = [entry for entry in sorted(folder.iterdir()) if entry.is_dir() and usual_meaning([entry.name])]
    below = (path for group in (*groups, *subfolders.numbered(folder)) for path in group.rglob("[!.]*.npy"))
    names = sorted((path.relative_to(folder) for path in below), key=naturally)
    return [*own_files(folder, "npy"), *(files.path_inside(folder, name) for name in names)]


def file_metadata(source: Path, path: Path, log: ConversionLog) -> dict[str, Any]:
    """The name of a file of `source` under "file", and if it has a subfolder to itself, what describes it there."""
    if source in (path, path.parent):
        return {"file": path.name}
    return with_label(subfolders.description(path.parent, log, path), "file", path.relative_to(source).as_posix())


def list_files(path: Path, container: str, log: ConversionLog) -> list[Path]:
    """The files to read: `path` itself, or those in it if it is a folder."""
    if not path.is_dir():
        return [path]
    if not (paths := data_files(path, container)):
        raise NotFoundError(f"{path} holds no file that ends in {' or '.join(SUFFIXES[container])}.")
    log.found(f"{counted(len(paths), 'file')}, taken in the order of their names")
    if paths[0].parent != path:
        _log_subfolders(path, paths, log)
    return paths


def _log_subfolders(folder: Path, paths: list[Path], log: ConversionLog) -> None:
    first = paths[0].parent
    text = f"The subfolders {first.name!r:.80} and so on are parts of one dataset"
    log.assumed(text, "If not, convert one at a time.", quiet=subfolders.names_episode(first))
    if lacking := sorted(set(subfolders.numbered(folder)) - {path.parent for path in paths}):
        log.left_out(f"The subfolders {listed((path.name for path in lacking), 4)}, which lack such a file")
    known = {suffix for some in SUFFIXES.values() for suffix in some}  # detection reports those
    others = {entry.name for path in paths for entry in path.parent.glob("[!.]*") if entry.suffix.lower() not in known}
    if others:
        log.left_out(f"What else is in the subfolders: {listed(sorted(others), 4)}")


def read_files(read: FileReader, container: str, path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    """Open a file, or a folder of files, with a reader of one file."""
    paths = list_files(path, container, log)
    if len(paths) == 1 and path in (paths[0], paths[0].parent):
        return SourceDataset([partial(read, paths[0])])
    size = sum(path.stat().st_size for path in paths)
    return SourceDataset(split_into_parts(partial(_read_part, read, path, paths[-1]), paths, size))


def _read_part(
    read: FileReader, folder: Path, last_path: Path, paths: Sequence[Path], options: ReadOptions, log: ConversionLog
) -> Iterator[SourceRows]:
    single_keys: set[str] = set()
    for path in with_progress(paths):
        metadata = file_metadata(folder, path, log)
        for rows in read(path, options, log):
            rows.metadata = with_label(metadata | rows.metadata, "file", metadata["file"])
            if rows.others == "" and rows.alignment == "steps":
                single_keys.update(one_episode.take_single_values(rows, options, log, single_keys))
                if rows.ends is None and path.parent != folder:
                    one_episode.keep_whole(rows, options)
            yield rows
            if path != last_path and _has_only_unset_end_flags(rows, options):
                text = "A file's end cuts an episode that may go on in the next file, since no end flag is set"
                advice = "If it does, join the arrays and convert a dict. If it is a time limit, use --episode-steps."
                log.warn(text, advice, files=1)


def _has_only_unset_end_flags(rows: SourceRows, options: ReadOptions) -> bool:
    """Whether a file has end flags but sets none. Segmenting warns of the rows that follow a flag which is set."""
    if rows.ends is not None or "episode" in rows.metadata or source_keys(["episode", "first"], rows, options):
        return False
    flags = [rows.arrays[key] for key in source_keys(["terminated", "truncated", "done"], rows, options)]
    if not flags or flags[0].shape[0] == options.episode_steps:
        return False
    return not any((block == 1).any() for flag in flags for _, block in lazy.blocks(flag))
