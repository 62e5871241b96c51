"""Sources that are one file, or a folder of files of one kind."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from replaystore._messages import counted
from replaystore._nesting import is_under
from replaystore.errors import NotFoundError
from replaystore.formats.containers import files, lazy
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import as_list, select
from replaystore.formats.source import SourceDataset, SourceRows, naturally, split_into_parts, with_progress

SUFFIXES = {
    "hdf5": (".hdf5", ".h5", ".hdf"),
    "npz": (".npz",),
    "parquet": (".parquet", ".pq"),
    "csv": (".csv", ".tsv"),
}

FileReader = Callable[[Path, ReadOptions, ConversionLog], Iterator[SourceRows]]


def data_files(folder: Path, container: str) -> list[Path]:
    """The files of one kind in `folder`, in the order of the numbers in their names."""
    names = [entry.name for entry in folder.iterdir() if entry.suffix.lower() in SUFFIXES[container]]
    paths = [files.path_inside(folder, name) for name in sorted(names, key=naturally) if not name.startswith(".")]
    return [path for path in paths if not path.is_dir()]


def list_files(path: Path, container: str, log: ConversionLog) -> list[Path]:
    """The files to read: `path` itself, or those in it if it is a folder."""
    if not path.is_dir():
        return [path]
    if not (paths := data_files(path, container)):
        raise NotFoundError(f"{path} holds no file that ends in {' or '.join(SUFFIXES[container])}.")
    log.found(f"{counted(len(paths), 'file')}, taken in the order of their names")
    return paths


def read_files(read: FileReader, container: str, path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    """Open a file, or a folder of files, with a reader of one file."""
    paths = list_files(path, container, log)
    if len(paths) == 1:
        return SourceDataset([partial(read, paths[0])])
    size = sum(path.stat().st_size for path in paths)
    return SourceDataset(split_into_parts(partial(_read_part, read, paths[-1]), paths, size))


def _read_part(
    read: FileReader, last_path: Path, paths: Sequence[Path], options: ReadOptions, log: ConversionLog
) -> Iterator[SourceRows]:
    for path in with_progress(paths):
        for rows in read(path, options, log):
            rows.metadata["file"] = path.name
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


def source_keys(targets: Sequence[str], rows: SourceRows, options: ReadOptions) -> list[str]:
    """The keys that these fields or roles are read from. The user's `columns` override the format's meaning."""
    keys = []
    for target in targets:
        meaning = {path: key for path, key in rows.meaning.items() if is_under(path, target)}
        if target in options.columns:
            meaning = select(target, options.columns[target], list(rows.arrays))
        keys += [key for some in meaning.values() for key in as_list(some)]
    return keys
