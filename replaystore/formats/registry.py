"""The list of formats. Detection, `convert`, `export` and the command line know only the formats listed here.

To add a format, write a module in `builtin` and add an entry to `FORMATS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from replaystore._arguments import one_of
from replaystore.dataset import Dataset
from replaystore.formats.builtin import (
    d3rlpy,
    d4rl,
    diffusion_policy,
    dreamer,
    imitation,
    lerobot,
    maniskill,
    mat,
    minari,
    npy,
    npz,
    ogbench,
    rlds,
    robomimic,
    ros,
    stable_baselines,
    tables,
    tianshou,
)
from replaystore.formats.builtin.shared.folders import FileReader, read_files
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.builtin.shared.writing import ExportTarget
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import SourceDataset


@dataclass(frozen=True)
class Format:
    """How to detect, read and write one format.

    detect:      whether a file or folder is a dataset in this format.
    read:        opens a dataset and says what its keys mean. The module `log` explains what it must report.
    write:       writes a dataset to `target.path`, and logs what the format cannot hold. None if there is no writer.
    suffixes:    the file name endings that choose this format in `export`.
    container:   a key of `folders.SUFFIXES`, if a folder of such files is one dataset.
    own_files:   patterns of files that stand for the dataset folder which holds them.
    is_fallback: whether `detect` accepts a whole kind of file, and so is tried after the other formats and refusals.
    needs_fps:   whether `write` uses `target.fps`.
    searches_folder: whether `read` finds its files at any depth, among any others.
    own_options: which of the options "axes" and "sheet" it takes.
    """

    name: str
    detect: Callable[[Probe], bool]
    read: Callable[[Path, ReadOptions, ConversionLog], SourceDataset]
    write: Callable[[Dataset, ExportTarget, ConversionLog], None] | None = None
    suffixes: tuple[str, ...] = ()
    container: str | None = None
    own_files: tuple[str, ...] = ()
    is_fallback: bool = False
    needs_fps: bool = False
    searches_folder: bool = False
    own_options: tuple[str, ...] = ()


def _file_by_file(name: str, container: str, detect: Callable[[Probe], bool], read: FileReader, **more: Any) -> Format:
    """A format whose `read` yields the rows of one file. A folder of such files is read as one dataset."""
    return Format(name, detect, partial(read_files, read, container), container=container, **more)


_ARRAYS: dict[str, Any] = {"own_options": ("axes",), "is_fallback": True}  # any arrays in a container

# Where several formats accept a source, the first wins.
FORMATS = [
    Format("lerobot", lerobot.detect, lerobot.read, lerobot.write, own_files=("meta/info.json",), needs_fps=True),
    Format("lerobot-v2.1", lerobot.detect, lerobot.read, lerobot.write_version_2, needs_fps=True),
    _file_by_file("mat", "mat", mat.detect, mat.read_file, own_options=("axes",)),
    Format("robomimic", robomimic.detect, robomimic.read),
    Format("minari", minari.detect, minari.read, minari.write),
    Format("maniskill", maniskill.detect, maniskill.read, container="hdf5"),
    _file_by_file("tianshou", "hdf5", tianshou.detect, tianshou.read_file),
    _file_by_file("d3rlpy", "hdf5", d3rlpy.detect, d3rlpy.read_file),
    _file_by_file("d4rl", "hdf5", d4rl.detect, d4rl.read_file, write=d4rl.write, suffixes=(".hdf5", ".h5"), **_ARRAYS),
    Format("rlds", rlds.detect, rlds.read, own_files=("*.tfrecord*", "dataset_info.json", "features.json")),
    Format("diffusion_policy", diffusion_policy.detect, diffusion_policy.read, diffusion_policy.write),
    Format("ros", ros.detect, ros.read, own_files=("metadata.yaml",), searches_folder=True),
    Format("ogbench", ogbench.detect, ogbench.read, container="npz"),
    _file_by_file("stable_baselines", "npz", stable_baselines.detect, stable_baselines.read_file),
    _file_by_file("imitation", "npz", imitation.detect, imitation.read_file),
    Format("dreamer", dreamer.detect, dreamer.read, container="npz"),
    _file_by_file("npz", "npz", npz.detect, npz.read_file, write=npz.write, suffixes=(".npz",), **_ARRAYS),
    Format("npy", npy.detect, npy.read, container="npy", own_options=("axes",)),
    Format("parquet", tables.detect_parquet, tables.read_parquet, tables.write_parquet, (".parquet",), "parquet"),
    Format("xlsx", tables.detect_xlsx, tables.read_xlsx, container="xlsx", own_options=("sheet",)),
    Format("json", tables.detect_json, tables.read_json, container="json", **_ARRAYS),
    Format("csv", tables.detect_csv, tables.read_csv, tables.write_csv, (".csv",), container="csv", is_fallback=True),
]


def format_names(*, writable: bool = False) -> list[str]:
    return sorted(format.name for format in FORMATS if format.write or not writable)


def find_format(name: str, *, writable: bool = False) -> Format:
    """The format called `name`. The error for an unknown name lists the choices."""
    one_of("format", name, format_names(writable=writable))
    return next(format for format in FORMATS if format.name == name)
