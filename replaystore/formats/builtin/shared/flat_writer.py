"""Flat arrays under D4RL's names, in HDF5 or npz: a row per step, `terminals`, `timeouts` and `next_observations`."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.formats.containers.lazy import BLOCK_BYTES, Array, block_rows
from replaystore.formats.exports import hdf5_file
from replaystore.formats.exports.target import ExportTarget, episodes, lacks_last_observation, note_labels, window
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.segmenting.columns import ROLES
from replaystore.formats.segmenting.names import usual_meaning

Block = dict[str, NDArray[Any]]

_ENDS = ("terminals", "timeouts")


def write_hdf5(data: Dataset, target: ExportTarget, notes: ConversionLog) -> None:
    with hdf5_file.created(target.path) as file:
        for start, block in in_blocks(_rows(data, notes)):
            with file.writing() as root:
                for key, rows in block.items():
                    if not start:
                        chunk = min(max(1, (256 << 10) // rows[0].nbytes), data.num_steps)
                        shape = (data.num_steps, *rows.shape[1:])
                        packing = {"chunks": (chunk, *rows.shape[1:]), "compression": "gzip", "compression_opts": 1}
                        root.create_dataset(key, shape, rows.dtype, **packing)
                    root[key][start : start + len(rows)] = rows


def write_npz(data: Dataset, target: ExportTarget, notes: ConversionLog) -> None:
    """A zip takes one member at a time, so the arrays first grow as files beside it."""
    with tempfile.TemporaryDirectory(dir=target.path.parent) as folder:
        paths: dict[str, Path] = {}
        for start, block in in_blocks(_rows(data, notes)):
            for key, rows in block.items():
                with paths.setdefault(key, Path(folder, str(len(paths)))).open("ab") as file:
                    if not start:
                        shape = (data.num_steps, *rows.shape[1:])
                        header = {"descr": rows.dtype.str, "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(file, header)
                    file.write(rows.tobytes())
        with zipfile.ZipFile(target.path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for key, path in paths.items():
                with path.open("rb") as whole, archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    shutil.copyfileobj(whole, member, BLOCK_BYTES)
                path.unlink()


def _rows(data: Dataset, notes: ConversionLog) -> Iterator[dict[str, Array]]:
    note_labels(data, notes)
    states = [path for path, field in data.fields.items() if field.kind == "state"]
    lacking = lacks_last_observation(data)
    if lacking.any() and not lacking.all():
        text = "next_observations, since some episodes lack their last, and so the last observation of the others"
        notes.left_out(text, episodes=int((~lacking).sum()))
    following = [] if lacking.any() else states
    keys = _keys(list(data.fields), notes)
    check_keys([*keys.values(), *_ENDS, *(f"next_{keys[path]}" for path in following)])
    for episode in episodes(data, notes):
        block = {keys[path]: window(rows, 0, episode.steps) for path, rows in episode.fields.items()}
        block |= {f"next_{keys[path]}": window(episode.fields[path], 1, episode.steps + 1) for path in following}
        yield block | {"terminals": episode.ends(True), "timeouts": episode.ends(False)}


def _keys(paths: list[str], notes: ConversionLog) -> dict[str, str]:
    """Each field's key. One named like a flag or an id goes to `infos`, or readers would cut episodes by it.

    >>> _keys(["actions", "dones", "costs"], ConversionLog())
    {'actions': 'actions', 'dones': 'infos/dones', 'costs': 'costs'}
    """
    moved = [path for path in paths if path not in _ENDS and usual_meaning([path]).keys() & ROLES]
    if moved:
        notes.assumed(f"Moved {listed(moved)} to 'infos', since readers would take such a name for episode borders")
    return {path: f"infos/{path}" if path in moved else path for path in paths}


def check_keys(keys: list[str]) -> None:
    """Refuse fields that would overwrite the format's own arrays, or name a place outside the file."""
    for key in keys:
        if keys.count(key) > 1 or {".", ".."} & set(key.replace("\\", "/").split("/")) or "\0" in key:
            raise InvalidValueError(f"This format cannot have a field named {key!r}. Rename it with rs.transform.")


def in_blocks(episodes: Iterable[Mapping[str, Array]]) -> Iterator[tuple[int, Block]]:
    """Blocks of a few megabytes, each after the number of its first row. Short episodes are joined, long ones cut."""
    held: list[Block] = []
    start = 0
    size = 0
    for arrays in episodes:
        step = block_rows(*arrays.values())
        for first in range(0, next(iter(arrays.values())).shape[0], step):
            held.append({key: array[first : first + step] for key, array in arrays.items()})
            size += sum(rows.nbytes + 256 for rows in held[-1].values())  # a small array is mostly overhead
            if size >= 2 * BLOCK_BYTES:
                block = _joined(held)
                held = []
                size = 0
                yield start, block
                start += len(next(iter(block.values())))
    if held:
        yield start, _joined(held)


def _joined(blocks: list[Block]) -> Block:
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
