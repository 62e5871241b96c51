"""Flat HDF5 files, such as those of D4RL, DSRL and ALOHA. This is the format of any HDF5 file that no other claims.

Every array with a row per step is kept, such as `infos` and `costs`. `metadata` describes the policy, and is left out.
"""

from collections.abc import Iterator
from pathlib import Path

from replaystore._nesting import is_under
from replaystore.dataset import Dataset
from replaystore.formats.builtin.shared import flat, hdf5_writer
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.builtin.shared.text import survey_text
from replaystore.formats.builtin.shared.writing import ExportTarget, in_blocks
from replaystore.formats.containers import hdf5
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.containers.pictures import Pictures, holds_encoded_pictures
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import facts
from replaystore.formats.source import SourceRows


def detect(probe: Probe) -> bool:
    return probe.container == "hdf5"


def read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with hdf5.opened(path) as file:
        arrays = hdf5.arrays(file, log)
        if policy_keys := [key for key in arrays if is_under(key, "metadata")]:
            log.left_out("'metadata', which describes the policy and not the steps", keys=policy_keys, quiet=True)
        attributes = hdf5.attributes(file, lambda name: facts.is_instruction(name) or facts.is_rate(name))
        if others := [name for name in file.attrs if name not in attributes]:
            log.left_out(f"The file's attributes {listed(others)}, which describe no step", quiet=True)
        arrays = {key: array for key, array in arrays.items() if key not in policy_keys}
        is_aloha = "compress" in file.attrs or "compress_len" in arrays
        if "compress_len" in arrays and any(map(holds_encoded_pictures, arrays.values())):
            log.left_out("'compress_len', which only gives the pictures' sizes", keys=["compress_len"], quiet=True)
            del arrays["compress_len"]
        if options.videos:
            encoded = [key for key, array in arrays.items() if holds_encoded_pictures(array)]
            arrays |= {key: _pictures(path, key, arrays[key], is_aloha, log) for key in encoded}
        for rows in flat.read_arrays(arrays, options, log, lambda group: hdf5.attributes(file[group])):
            rows.metadata = attributes | rows.metadata
            yield rows


def _pictures(path: Path, key: str, encoded: ArrayLike, is_aloha: bool, log: ConversionLog) -> ArrayLike:
    """ALOHA passes RGB frames to `cv2.imencode`, which expects BGR, so red and blue are swapped in the JPEG files.

    ACT's loader gets RGB back from `cv2.imdecode`. Pillow returns what the file says, so the files are marked.
    """
    pictures = Pictures.of(path, encoded)
    if not (is_aloha and pictures.shape[3:] == (3,)):
        return pictures
    text = "As in ALOHA, the pictures were encoded with OpenCV, and have the channel order that cv2.imdecode gives"
    log.assumed(text, "If red and blue look swapped, reverse the last axis with rs.transform.")
    return Pictures(path, encoded, pictures.shape[1:], pictures.dtype, is_swapped=True)


def write(data: Dataset, target: ExportTarget, log: ConversionLog) -> None:
    survey_text(data)  # refuses what HDF5 cannot hold
    with hdf5_writer.create(target.path) as file:
        for start, block in in_blocks(flat.export_arrays(data, log)):
            with file.writing() as root:
                for key, rows in block.items():
                    if not start:
                        chunk_rows = min(max(1, (256 << 10) // rows[:1].nbytes), data.num_steps)
                        storage = hdf5_writer.compressed(chunk_rows, rows.shape[1:])
                        dtype = hdf5_writer.stored_dtype(rows.dtype)
                        root.create_dataset(key, (data.num_steps, *rows.shape[1:]), dtype, **storage)
                    root[key][start : start + len(rows)] = rows
