"""Reads NumPy's .npz archives and .npy files as streams. Arrays that hold pickles are never loaded."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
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


def shape_of(path: Path, key: str) -> tuple[int, ...]:
    with files.reading(path), zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as stream:
        return _read_header(stream)[0]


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
            else:
                _leave_pickle(path, key, log)
        yield arrays


def open_files(paths: Mapping[str, Path], log: ConversionLog) -> dict[str, ArrayLike]:
    """The arrays in .npy files, by their keys. A file is open only while it is read, since there may be thousands."""
    arrays: dict[str, ArrayLike] = {}
    for key, path in paths.items():
        with files.reading(path), path.open("rb") as stream:
            shape, fortran, dtype = _read_header(stream)
            if dtype.hasobject:
                _leave_pickle(path, key, log)
                continue
            _check_size(path, key, shape, dtype, path.stat().st_size - stream.tell())
            mapped = partial(_mapped_rows, path, dtype, stream.tell(), shape, fortran)
            arrays[key] = files.on_demand(path, shape, dtype, mapped) if shape else np.fromfile(stream, dtype)[0, ...]
    return arrays


def _mapped_rows(
    path: Path, dtype: np.dtype[Any], offset: int, shape: tuple[int, ...], fortran: bool, start: int, stop: int
) -> NDArray[Any]:
    return np.array(np.memmap(path, dtype, "r", offset, shape, "F" if fortran else "C")[start:stop])


def _leave_pickle(path: Path, key: str, log: ConversionLog) -> None:
    if key in _REQUIRED_KEYS:
        raise InvalidValueError(
            f"In {path}, {key!r} is a pickle, which is never loaded since it could run any code. "
            "Save it as an array of numbers, or as one such array for each key of a dict."
        )
    log.left_out(f"{key!r:.80}, which is a pickle and could run any code", keys=[key])


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The array's shape, whether it is in Fortran order, and its dtype."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return read_header(stream)


def _check_size(path: Path, key: str, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> None:
    if math.prod(shape) * dtype.itemsize != size or min(shape, default=0) < 0:
        raise files.damaged_error(path, f"{key!r:.80} has the shape {shape}, but {size:,} bytes")


def _open_member(path: Path, key: str, stream: IO[bytes], size: int) -> ArrayLike | None:
    """The array in one .npy member of `size` bytes, or None if it is a pickle."""
    shape, fortran, dtype = _read_header(stream)
    if dtype.hasobject:
        return None
    offset = stream.tell()
    declared = size - offset
    _check_size(path, key, shape, dtype, declared)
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
