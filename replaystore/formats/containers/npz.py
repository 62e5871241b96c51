"""Reads NumPy's .npz archives as streams. Members that hold pickles are never loaded."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from replaystore.errors import InvalidValueError
from replaystore.formats.containers import files
from replaystore.formats.containers.lazy import BLOCK_BYTES, ArrayLike
from replaystore.formats.log import ConversionLog

_REQUIRED_KEYS = {"obs", "observations", "observation", "acts", "actions", "action"}  # a pickle here is an error


def keys(path: Path) -> list[str]:
    with files.reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


@contextmanager
def opened(path: Path, log: ConversionLog) -> Iterator[dict[str, ArrayLike]]:
    with files.reading(path), zipfile.ZipFile(path) as archive, ExitStack() as streams:
        arrays = {}
        for info in archive.infolist():
            if not info.filename.endswith(".npy"):
                if not info.is_dir():
                    log.left_out(f"{info.filename!r:.80}, which is no NumPy array", keys=[info.filename])
                continue
            key = info.filename.removesuffix(".npy")
            if key in arrays:
                raise files.damaged_error(path, f"it holds {key!r:.80} twice")
            array = _open_member(path, key, streams.enter_context(archive.open(info)), info.file_size)
            if array is not None:
                arrays[key] = array
            elif key in _REQUIRED_KEYS:
                raise InvalidValueError(
                    f"In {path}, {key!r} is a pickle, which is never loaded since it could run any code. "
                    "Save it as an array of numbers, or as one such array for each key of a dict."
                )
            else:
                log.left_out(f"{key!r:.80}, which is a pickle and could run any code", keys=[key])
        yield arrays


def _open_member(path: Path, key: str, stream: IO[bytes], size: int) -> ArrayLike | None:
    """The array in one .npy member of `size` bytes, or None if it is a pickle."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    if dtype.hasobject:
        return None
    offset = stream.tell()
    declared = math.prod(shape) * dtype.itemsize
    if declared != size - offset or min(shape, default=0) < 0:
        raise files.damaged_error(path, f"{key!r:.80} has the shape {shape}, but {size - offset:,} bytes")
    if declared <= BLOCK_BYTES or fortran or not shape:
        files.check_size(path, "an array in Fortran order", declared)
        values = np.frombuffer(stream.read(declared), dtype).reshape(shape, order="F" if fortran else "C")
        return values.astype(dtype.newbyteorder("="), copy=False)
    row_bytes = declared // shape[0]

    def read(start: int, stop: int) -> NDArray[Any]:
        position = offset + start * row_bytes
        if stream.tell() > position:
            stream.seek(0)
        while gap := position - stream.tell():  # read rather than seek, so that the checksum is checked
            if not stream.read(min(gap, BLOCK_BYTES)):
                raise EOFError(f"{key!r:.80} ends early")
        return np.frombuffer(stream.read((stop - start) * row_bytes), dtype)

    return files.on_demand(path, shape, dtype, read)
