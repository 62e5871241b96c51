"""A folder of .npy files. Each file's path is a key, so the folder is read as an npz file would be."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from replaystore.errors import NotFoundError
from replaystore.formats.builtin.shared import flat, folders, subfolders
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import npz
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.names import usual_meaning
from replaystore.formats.source import SourceDataset, SourceRows


def detect(probe: Probe) -> bool:
    """A folder whose arrays have other names is found too, but only if there is no other dataset."""
    if not probe.path.is_dir() or any(folders.own_files(probe.path, kind) for kind in ("hdf5", "npz", "parquet")):
        return False
    places = [probe.path, *subfolders.numbered(probe.path)[:1]]
    names = [path.stem for place in places for path in place.glob("*.npy")]
    return {"observations", "actions"} <= usual_meaning(names).keys()


def read(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    if not (path.is_dir() and (paths := folders.data_files(path, "npy"))):
        raise NotFoundError(f"{path} is no folder of .npy files.")
    others = {
        name
        for folder in {file.parent for file in paths} - {path}
        for name in os.listdir(folder)
        if not name.startswith(".") and not name.endswith((".npy", ".json")) and (folder / name).is_file()
    }
    if others:
        log.left_out(f"The other files in the subfolders: {listed(sorted(others), 4)}")
    return SourceDataset([partial(_rows, path, paths)], details=subfolders.description(path, ConversionLog()))


def _rows(folder: Path, paths: list[Path], options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    arrays = npz.open_files({path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}, log)
    yield from flat.read_arrays(arrays, options, log, lambda group: subfolders.description(folder / group, log))
