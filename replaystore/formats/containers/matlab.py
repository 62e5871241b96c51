"""Reads MATLAB's .mat files as named arrays, with the axes that MATLAB shows.

A struct is a group, and the elements of a cell array or a struct array are numbered from 0. Version 7.3 is an HDF5 file
with every array's axes reversed, and is read on demand. SciPy reads earlier versions, all at once.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._extras import require
from replaystore._nesting import MAX_DEPTH
from replaystore.formats.containers import files, hdf5
from replaystore.formats.containers.lazy import LazyArray
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog

_NUMBER_CLASSES = ("double", "single", "logical", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


class Reversed(LazyArray):
    """An HDF5 dataset with its axes reversed. As in NumPy, `T` reverses them again."""

    def __init__(self, dataset: Any, dtype: Any, log: ConversionLog) -> None:
        stored = hdf5.array(dataset, log)
        self.T = LazyArray(stored.shape, dtype, lambda start, stop: stored[start:stop])
        rows = files.on_demand(dataset.file.filename, stored.shape[::-1], dtype, lambda a, b: dataset[..., a:b].T)
        super().__init__(rows.shape, dtype, lambda start, stop: rows[start:stop])


Variable = NDArray[Any] | Reversed
_Variables = Iterator[tuple[str, Variable | None]]  # None for a value that is no array of real numbers or of text


@contextmanager
def opened(path: Path, is_hdf5: bool, log: ConversionLog) -> Iterator[dict[str, Variable]]:
    if is_hdf5:
        with hdf5.opened(path) as file:
            yield _collect(_hdf5_values("", file, set(), log), log)
    else:
        with files.reading(path):
            variables = [(name, value) for name, value in _load(path).items() if not name.startswith("__")]
            yield _collect((entry for name, value in variables for entry in _values(name, value)), log)


def _collect(variables: _Variables, log: ConversionLog) -> dict[str, Variable]:
    found = {}
    for key, array in variables:
        if array is None:
            advice = "Save what you need of a table, an object or a sparse or complex matrix as plain arrays."
            log.left_out(f"{key!r:.80}, which is no array of real numbers", advice, keys=[key])
        elif 0 in array.shape:
            log.left_out(f"{key!r:.80}, which holds no values", keys=[key], quiet=True)
        else:
            found[key] = array
    return found


def _load(path: Path) -> dict[str, Any]:
    """MATLAB saves whole numbers in a smaller type. `mat_dtype` restores theirs, but would drop imaginary parts."""
    loadmat = require("scipy.io", "convert").loadmat
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        try:
            return dict(loadmat(file, mat_dtype=True))
        except np.exceptions.ComplexWarning:
            return dict(loadmat(file))


def _values(key: str, value: Any) -> _Variables:
    if not isinstance(value, np.ndarray) or type(value).__name__ in ("MatlabOpaque", "MatlabFunction"):
        yield key, None
    elif value.dtype.names and value.size:
        for number, record in enumerate(value.ravel("F")):
            for name in value.dtype.names:
                yield from _values(f"{key}/{name}" if value.size == 1 else f"{key}/{number}/{name}", record[name])
    elif value.dtype.kind == "O" and value.size:
        yield from _cells(key, [list(_values(f"{key}/{n}", cell)) for n, cell in enumerate(value.ravel("F"))])
    else:
        yield key, value if value.dtype.kind in "biufU" or not value.size else None


def _cells(key: str, cells: list[list[tuple[str, Variable | None]]]) -> _Variables:
    """A cell array of texts is one column of text. Any other gives a key for each cell."""
    entries = [entry for cell in cells for entry in cell]
    texts = [array for _, array in entries if array is not None and array.dtype.kind == "U" and array.shape == (1,)]
    if len(texts) == len(entries) == len(cells):
        yield key, np.concatenate(texts)
    else:
        yield from entries


def _hdf5_values(key: str, node: Any, seen: set[Any], log: ConversionLog) -> _Variables:
    kind = plain(node.attrs.get("MATLAB_class", "struct" if hdf5.is_group(node) else "cell"))
    if node.attrs.get("MATLAB_empty"):
        yield key, np.empty(0)
        return
    if node.id in seen or key.count("/") >= MAX_DEPTH:
        raise files.damaged_error(node.file.filename, f"{key!r:.80} is there twice, or too deep")
    seen.add(node.id)
    if hdf5.is_group(node) and kind == "struct":
        for name in [name for name in node if not name.startswith("#")]:
            member = hdf5.member(node, name)
            if hdf5.is_group(member) or "MATLAB_class" in member.attrs:
                yield from _hdf5_values(f"{key}/{name}".lstrip("/"), member, seen, log)
            else:  # a field of a struct array, with a reference for each element
                for number, element in enumerate(hdf5.referenced(member, log)):
                    yield from _hdf5_values(f"{key}/{number}/{name}", element, seen, log)
    elif hdf5.is_group(node):
        yield key, None
    elif kind == "cell":
        cells = enumerate(hdf5.referenced(node, log))
        yield from _cells(key, [list(_hdf5_values(f"{key}/{number}", cell, seen, log)) for number, cell in cells])
    elif kind == "char":
        codes = Reversed(node, "<u2", log)[:]
        yield key, np.array([line.astype("<u2").tobytes().decode("utf-16-le", "replace") for line in codes])
    elif kind in _NUMBER_CLASSES and node.dtype.kind in "biuf":
        yield key, Reversed(node, bool if kind == "logical" else node.dtype, log)
    else:
        yield key, None
