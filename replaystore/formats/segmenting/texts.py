"""Columns of text. Text that holds for a whole episode is metadata, and text that changes is a field as well."""

import functools
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Ints
from replaystore.errors import ReplayStoreError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog
from replaystore.schema import MAX_TEXT_BYTES, TEXT
from replaystore.storage.media.rows import EncodedRows

_FIRST_CELLS = 100  # of a column, by which its kind is judged
Cells = list[str | None]  # "" for a blank cell, and None for one that holds something other than text


class ChangingText(ReplayStoreError):
    """The keys in `args` turned out to change within an episode. All episodes need that field: `convert` restarts."""


class TextColumn(NamedTuple):
    """Where a column of text came from, and the field that holds it, if any."""

    key: str
    path: str | None
    successor_key: str | None = None


def read_cells(array: ArrayLike, start: int, stop: int) -> Cells:
    """Equal cells share one string, since a small file can repeat a long text in every row."""
    cells: Cells = []
    as_text = functools.cache(_as_text)
    for _, block in lazy.blocks(lazy.slice_rows(array, start, stop)):
        cells += [as_text(cell) if isinstance(cell, str | bytes | None) else None for cell in block.tolist()]
    return cells


def _as_text(cell: str | bytes | None) -> str | None:
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else cell or ""
    return None if "\0" in text else text


def blank_cells(array: ArrayLike) -> Ints:
    return np.concatenate([start + np.flatnonzero(~block.astype(bool)) for start, block in lazy.blocks(array)])


def constant_text(cells: Cells) -> str | None:
    """The one text in all cells that are not blank. None if they differ, or if one holds no text."""
    distinct = set(cells) - {""}
    return None if len(distinct) > 1 else next(iter(distinct), "")


def changes(cells: Cells) -> bool:
    """Whether the cells are text that one value cannot stand for. That may be given in the first row alone.

    >>> changes(["go", "", ""]), changes(["go", "go", ""]), changes(["go", "stop"]), changes(["", "", "hit", ""])
    (False, False, True, True)
    """
    if None in cells:
        return False
    return constant_text(cells) is None or (any(cells[1:]) and not all(cells[1:-1]))


def encoded(cells: Cells, key: str, log: ConversionLog) -> EncodedRows:
    """The rows of a text field."""
    files = {cell: _as_file(cell) for cell in set(cells)}
    if count := sum(files[cell] is None for cell in cells):
        log.left_out(f"What is not text, or is over 1 MiB, in {key!r:.80}. It is stored as ''", cells=count)
    if any(cell and "\N{REPLACEMENT CHARACTER}" in cell for cell in files):
        log.warn(f"{key!r:.80} has bytes that are not UTF-8, which are stored as U+FFFD", episodes=1)
    return EncodedRows.from_files("text", [files[cell] or b"" for cell in cells], (), TEXT, key)


def _as_file(cell: str | None) -> bytes | None:
    file = None if cell is None else cell.encode(errors="replace")
    return file if file is not None and len(file) <= MAX_TEXT_BYTES else None


def holds_words(array: ArrayLike) -> bool:
    """Whether a column starts with text, and not with other bytes or objects."""
    if not lazy.is_text(array):
        return False
    cells = read_cells(array, 0, min(array.shape[0], _FIRST_CELLS))
    return any(cells) and not any(cell is None or "\N{REPLACEMENT CHARACTER}" in cell for cell in cells)


def all_have_digits(array: ArrayLike) -> bool:
    """Whether a column of text may be numbers in a notation that is not read, such as "0x10" or "3 kg"."""
    return all(any(map(str.isdigit, cell)) for cell in read_cells(array, 0, min(array.shape[0], _FIRST_CELLS)) if cell)


def has_numbers(array: ArrayLike) -> bool:
    """Whether a column of text starts like one of numbers, in which some cell is faulty."""
    return any(map(_is_number, np.asarray(array[:_FIRST_CELLS]).tolist()))


def _is_number(cell: Any) -> bool:
    try:
        float(cell.replace(",", "").strip("[]() ").partition(" ")[0] if isinstance(cell, str) else "")
    except ValueError:
        return False
    return True
