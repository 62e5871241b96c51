"""Flat arrays in an npz file. This is the format of any npz file that no other claims."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaystore.dataset import Dataset
from replaystore.formats.builtin.shared import flat
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.builtin.shared.text import with_fixed_width
from replaystore.formats.builtin.shared.writing import ExportTarget, in_blocks
from replaystore.formats.containers import npz
from replaystore.formats.containers.lazy import BLOCK_BYTES
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import SourceRows


def detect(probe: Probe) -> bool:
    return bool(probe.npz_keys)


def read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with npz.opened(path, log) as arrays:
        yield from flat.read_arrays(arrays, options, log)


def write(data: Dataset, target: ExportTarget, log: ConversionLog) -> None:
    """A zip file is written one member at a time, so each array is first collected in a temporary file."""
    with tempfile.TemporaryDirectory(dir=target.path.parent) as folder:
        paths: dict[str, Path] = {}
        for start, block in in_blocks(with_fixed_width(data, flat.export_arrays(data, log))):
            for key, rows in block.items():
                with paths.setdefault(key, Path(folder, str(len(paths)))).open("ab") as file:
                    if not start:
                        shape = (data.num_steps, *rows.shape[1:])
                        header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(file, header)
                    file.write(rows.tobytes())
        with zipfile.ZipFile(target.path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for key, path in paths.items():
                with path.open("rb") as source, archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    shutil.copyfileobj(source, member, BLOCK_BYTES)
                path.unlink()
