"""What a reader returns: a dataset in independent parts, each of which yields rows and says what their keys mean."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from replaystore import _progress
from replaystore.errors import InvalidValueError
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions

T = TypeVar("T")

PART_BYTES = 16 << 20  # the least size of source files that is worth a task of its own
_MAX_PARTS = 1024


@dataclass
class SourceRows:
    """Arrays with a row per step, under the source's own keys, of one episode or of many end to end.

    meaning:    field or role (see `meaning.ROLES`) -> key, or list of keys. The user's `columns` override it.
    others:     the group that takes keys without a meaning: "" for the top level, None to leave them out.
    successors: key -> the key that holds its value one step later, where that is not "next_" and the key.
    ends:       where each episode stops, if the source says so. Flags then give only the cause.
    files:      file name -> where its rows stop, if the rows come from several files.
    file_metadata: file name -> the metadata of its episodes.
    alignment:  see `convert`. None decides it from blank cells.
    step_fields: whether extra fields have a value per step, and so none in a row with only an observation.
    step_texts: the keys of text that have none there, whatever `step_fields` says.
    terminals:  "terminated" or "truncated", for an end of unknown cause. None decides from the flags.
    sure:       True if the format's `terminated` flag never stands for a time limit.
    blanks:     key -> the rows in which it has no value, and holds 0 or NaN.
    complaints: key -> why it cannot be a field. This is shown if the user asks for that key.
    names:      key -> a name for each of its features.
    stored_as:  field -> its name in the store, where `meaning` would take that name for a role.
    is_export:  True for one of our own exports. Its columns of text are fields, and its metadata is complete.
    is_timed:   True if the reader has applied the options about time itself, and `arrays` has the field "time".
                If these rows are `resumed` too, their first episode is a piece of the one before, and shares its split.
    attributes: what else the source says about these rows. The instruction and the frame rate are taken from it.
    """

    arrays: dict[str, ArrayLike]
    meaning: dict[str, Any]
    others: str | None = ""
    successors: dict[str, str] = field(default_factory=dict)
    ends: Sequence[int] | None = None
    files: dict[str, int] = field(default_factory=dict)
    file_metadata: dict[str, dict[str, Any]] = field(default_factory=dict)
    alignment: str | None = "steps"
    step_fields: bool = False
    step_texts: set[str] = field(default_factory=set)
    terminals: str | None = None
    sure: bool = False
    blanks: dict[str, Any] = field(default_factory=dict)
    complaints: dict[str, str] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)
    stored_as: dict[str, str] = field(default_factory=dict)
    is_export: bool = False
    is_timed: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    split: str | None = None
    resumed: bool = False


PartReader = Callable[[ReadOptions, ConversionLog], Iterator[SourceRows]]


@dataclass
class SourceDataset:
    """An opened dataset, before any rows are read.

    parts:   picklable and independent, in the order of their episodes.
    attrs:   for the store.
    details: the source's other metadata, for `attrs["source"]`.
    """

    parts: list[PartReader]
    attrs: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    state_fields: list[str] = field(default_factory=list)


def split_into_parts(read: Callable[..., Iterator[SourceRows]], items: Sequence[Any], size: int) -> list[PartReader]:
    """Parts that each call `read(some_items, options, log)`, with about `PART_BYTES` or more of the `size` in all."""
    count = max(1, min(size // PART_BYTES, len(items), _MAX_PARTS))
    return [partial(read, items[len(items) * k // count : len(items) * (k + 1) // count]) for k in range(count)]


def join_splits(splits: dict[str | None, SourceDataset], log: ConversionLog) -> SourceDataset:
    """One dataset of those that were opened for each split."""
    first, *others = splits.values()
    if any((other.attrs, other.state_fields) != (first.attrs, first.state_fields) for other in others):
        raise InvalidValueError(f"The splits {listed(splits)} differ in their attributes. Convert one at a time.")
    log.found(f"The splits {listed(splits)}, each from the folder of that name")
    parts: list[PartReader] = [partial(_in_split, name, read) for name, some in splits.items() for read in some.parts]
    details = {str(name): some.details for name, some in splits.items() if some.details}
    return SourceDataset(parts, first.attrs, details, first.state_fields)


def _in_split(split: str | None, read: PartReader, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    for rows in read(options, log):
        rows.split = rows.split or split
        yield rows


def with_progress(items: Sequence[T]) -> Iterator[T]:
    """Yield `items`, and advance a progress bar after each."""
    with _progress.task("Reading", len(items)) as advance:
        for item in items:
            yield item
            advance(1)


def naturally(name: object) -> list[Any]:
    """A sort key that orders names by the numbers in them.

    >>> sorted(["demo_10", "demo_2"], key=naturally)
    ['demo_2', 'demo_10']
    """
    return [int(run) if place % 2 else run for place, run in enumerate(re.split(r"([0-9]{1,30})", str(name)))]


def split_name(name: str) -> str:
    """The store's name for a source's split."""
    return "val" if name in ("valid", "validation") else name
