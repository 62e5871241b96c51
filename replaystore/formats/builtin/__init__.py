"""One module for each family of formats. A reader opens a source and says what its keys mean, and no more."""

from collections.abc import Callable
from pathlib import Path

from replaystore.formats.builtin import d3rlpy, diffusion_policy, flat, lerobot, minari, npz, rlds, robomimic, tables
from replaystore.formats.builtin.folders import file_by_file
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import SourceDataset

READERS: dict[str, Callable[[Path, ReadOptions, ConversionLog], SourceDataset]] = {
    "minari": minari.read,
    "d4rl": file_by_file(flat.d4rl, "hdf5"),
    "robomimic": robomimic.read,
    "d3rlpy": file_by_file(d3rlpy.rows, "hdf5"),
    "diffusion_policy": diffusion_policy.read,
    "lerobot": lerobot.read,
    "ogbench": npz.read_ogbench,
    "dreamer": file_by_file(npz.dreamer, "npz"),
    "stable_baselines": file_by_file(npz.stable_baselines, "npz"),
    "imitation": file_by_file(npz.imitation, "npz"),
    "npz": file_by_file(flat.plain_npz, "npz"),
    "rlds": rlds.read,
    "csv": tables.read_csv,
    "parquet": tables.read_parquet,
}
