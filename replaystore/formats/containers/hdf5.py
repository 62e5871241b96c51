"""Reads HDF5 files as lazy arrays. Links and datasets that may point to another file are refused."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from replaystore._extras import require
from replaystore._nesting import MAX_DEPTH
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import files, lazy, lost_interrupts
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog

# HDF5 need not store a dataset of zeros, such as unset flags. A file may omit its own size, plus this many bytes.
_MAX_UNWRITTEN_BYTES = 16 << 20
_MAX_HARD_LINKS = 4  # a dataset with more counts as unwritten, since each link is read as a copy
# Unwritten bytes by file. Each part of a conversion has its own log, and so its own count.
_unwritten: WeakKeyDictionary[ConversionLog, Counter[str]] = WeakKeyDictionary()


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    h5py = require("h5py", "convert")
    with lost_interrupts.watched(), files.reading(path), h5py.File(path, "r", locking="best-effort") as file:
        yield file


def member(group: Any, name: str) -> Any:
    """`group[name]`, for a name without a slash."""
    h5py = require("h5py", "convert")
    lost_interrupts.check()
    if not isinstance(group.get(name, getlink=True), h5py.HardLink | None):
        raise _outside_error(group, name, "is a link, which may lead to another file")
    return _checked(group[name], name)


def referenced(dataset: Any, log: ConversionLog) -> Iterator[Any]:
    """The groups and datasets that a dataset of references points to."""
    for _, block in lazy.blocks(array(dataset, log)):
        for reference in block.ravel():
            yield _checked(dataset.file[reference], dataset.name)


def _checked(node: Any, name: str) -> Any:
    if isinstance(node, require("h5py", "convert").Dataset) and (node.external or node.is_virtual):
        raise _outside_error(node, name, "keeps its values in other files")
    return node


def _outside_error(node: Any, name: str, problem: str) -> InvalidValueError:
    return InvalidValueError(
        f"In {node.file.filename}, {name!r:.80} {problem}. That is never followed. "
        "If you trust the file, read it with h5py and pass the arrays to convert as a dict."
    )


def is_group(node: Any) -> bool:
    return isinstance(node, require("h5py", "convert").Group)


def arrays(group: Any, log: ConversionLog, prefix: str = "", seen: set[Any] | None = None) -> dict[str, ArrayLike]:
    """Every dataset below `group`, by its path. Single values are read at once, and arrays on demand."""
    seen = set() if seen is None else seen
    if group.id in seen or prefix.count("/") >= MAX_DEPTH:
        raise files.damaged_error(group.file.filename, f"the group {group.name!r:.80} is there twice, or too deep")
    seen.add(group.id)
    found: dict[str, ArrayLike] = {}
    for name in group:
        node = member(group, name)
        if is_group(node):
            found |= arrays(node, log, f"{prefix}{name}/", seen)
        elif getattr(node, "shape", None) is not None:
            found[prefix + name] = array(node, log)
        else:
            log.left_out(f"{prefix + name!r:.80}, which holds no values", keys=[prefix + name], quiet=True)
    return found


def array(dataset: Any, log: ConversionLog) -> ArrayLike:
    path = dataset.file.filename
    files.check_size(path, "a chunk", math.prod(dataset.chunks or ()) * dataset.dtype.itemsize)
    if _is_partly_unwritten(dataset):
        _count_unwritten(dataset, log, f"has the shape {dataset.shape}, but not all was written")
        log.warn(f"Part of {dataset.name!r:.80} was never written, and reads as {dataset.fillvalue!r:.40}")
    elif require("h5py", "convert").h5o.get_info(dataset.id).rc > _MAX_HARD_LINKS:
        _count_unwritten(dataset, log, "is there under many names")
    if not dataset.shape:
        return np.asarray(dataset[()])

    def read(start: int, stop: int) -> Any:
        lost_interrupts.check()
        return dataset[start:stop]

    values = files.on_demand(path, dataset.shape + dataset.dtype.shape, dataset.dtype.base, read)
    rows = dataset.chunks[0] if dataset.chunks else 1
    return lazy.read_ahead(values, rows) if lazy.block_rows(values) < rows else values


def attributes(node: Any, is_wanted: Callable[[str], bool] = bool) -> dict[str, Any]:
    return {name: plain(node.attrs[name]) for name in node.attrs if is_wanted(name)}


def _count_unwritten(dataset: Any, log: ConversionLog, problem: str) -> None:
    """Add `dataset` to the file's unwritten bytes. Refuse a file that declares far more data than it holds."""
    path = dataset.file.filename
    size = dataset.size * dataset.dtype.itemsize
    if dataset.dtype.kind == "O" and isinstance(dataset.fillvalue, bytes | str):
        size += dataset.size * len(dataset.fillvalue)
    totals = _unwritten.setdefault(log, Counter())
    totals[path] += size
    limit = _MAX_UNWRITTEN_BYTES + os.path.getsize(path)
    if totals[path] > limit:
        sizes = f"Such datasets take {totals[path]:,} bytes so far, and the limit for this file is {limit:,}"
        raise files.damaged_error(path, f"{dataset.name!r:.80} {problem}. {sizes}")


def _is_partly_unwritten(dataset: Any) -> bool:
    if dataset.chunks is None:
        return bool(dataset.size and not dataset.id.get_storage_size())
    expected = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() < expected)
