"""What a reader hands over: a source in independent parts, each of which yields rows and says what their keys mean."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from replaystore import _progress
from replaystore.formats.containers.lazy import Array
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions

T = TypeVar("T")

PART_BYTES = 16 << 20  # of a source's files: less is not worth a task
_MOST_PARTS = 1024


@dataclass
class SourceRows:
    """Arrays with a row per step, under the source's own keys, of one episode or of many end to end.

    meaning:    field or role (see `meaning.ROLES`) -> key, or list of keys. The user's `columns` override it.
    others:     the group that takes keys without a meaning: "" for the top level, None to leave them out.
    successors: key -> the key that holds its value one step later, where that is not "next_" and the key.
    ends:       where each episode stops, if the source says so. Flags then only tell why.
    files:      name -> where its rows stop, if these are the rows of several files.
    alignment:  see `convert`. None decides it from blank cells.
    step_fields: whether further fields describe steps, even where a row has only an observation.
    terminals:  what an end of unknown cause is taken for; None leaves that to the flags there are.
    sure:       whether the format's `terminated` flag never stands for a time limit.
    blanks:     key -> the rows in which it has no value, and holds 0 or NaN.
    complaints: key -> why it cannot be a field, for the user who asks for it.
    names:      key -> a name for each of its features.
    stored_as:  field -> its name in the store, where `meaning` would take that name for a role.
    """

    arrays: dict[str, Array]
    meaning: dict[str, Any]
    others: str | None = ""
    successors: dict[str, str] = field(default_factory=dict)
    ends: Sequence[int] | None = None
    files: dict[str, int] = field(default_factory=dict)
    alignment: str | None = "steps"
    step_fields: bool = False
    terminals: str | None = None
    sure: bool = False
    blanks: dict[str, Any] = field(default_factory=dict)
    complaints: dict[str, str] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)
    stored_as: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    split: str | None = None
    resumed: bool = False


Reading = Callable[[ReadOptions, ConversionLog], Iterator[SourceRows]]


@dataclass
class SourceDataset:
    """A dataset as its reader understood it, before any rows are read.

    parts:   picklable and independent, in the order of their episodes.
    attrs:   for the store.
    details: what else the source says of itself, for `attrs["source"]`.
    """

    parts: list[Reading]
    attrs: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    state_fields: list[str] = field(default_factory=list)


def in_parts(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """`items`, which take `size` bytes in all, in runs that are each worth a task."""
    count = max(1, min(size // PART_BYTES, len(items), _MOST_PARTS))
    return [items[len(items) * part // count : len(items) * (part + 1) // count] for part in range(count)]


def counting(items: Sequence[T]) -> Iterator[T]:
    """`items`, with their progress reported."""
    with _progress.task("Reading", len(items)) as advance:
        for item in items:
            yield item
            advance(1)


def naturally(name: object) -> list[Any]:
    """A key that sorts names by the numbers in them.

    >>> sorted(["demo_10", "demo_2"], key=naturally)
    ['demo_2', 'demo_10']
    """
    return [int(run) if place % 2 else run for place, run in enumerate(re.split(r"([0-9]{1,30})", str(name)))]


def split_name(name: str) -> str:
    return "val" if name in ("valid", "validation") else name


def plain(value: Any) -> Any:
    """`value` as strict JSON, in which numbers that are not finite become text.

    >>> plain({"goal": np.array([1, np.inf]), "task": b"push"})
    {'goal': [1.0, 'inf'], 'task': 'push'}
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
