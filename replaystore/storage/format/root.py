"""What the root `zarr.json` says: the state of a store at one commit, and the arrays that it has."""

import math
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from replaystore.errors import InvalidValueError
from replaystore.schema import Field, is_encoded, row_bytes
from replaystore.storage.format import descriptions, documents, records
from replaystore.storage.format.field_edits import (
    FieldEdit,
    StoredField,
    current_fields,
    entry_of,
    stored_fields,
)
from replaystore.storage.format.layout import ArrayLayout, choose_layout
from replaystore.storage.format.options import StoreOptions

FORMAT = 2  # the newest. A store is written as format 1 until it has an encoded field or an edit
KEY = "zarr.json"
MAX_BYTES = 16 << 20
MAX_COUNT = 1 << 56
MAX_ARRAY_BYTES = 1 << 48
MAX_SPLITS = 4096
MAX_SAVED_STATISTICS = 1024
MAX_STATISTICS_BYTES = 1 << 30
TAKE_ID = "[0-9a-f]{32}"  # a pattern
CACHE_KEY = "_cache/zarr.json"  # cached statistics, which are no part of any commit
MAX_CACHE_BYTES = 64 << 20
# The store's own arrays, as keys of `Root.layouts`. The slash keeps them apart from field names.
EPISODES, METADATA, DELETED, STATISTICS = "/_episodes", "/_metadata", "/_deleted", "/_statistics"
AMENDMENTS, AMENDMENT_DETAILS, AMENDMENT_BYTES = "/_amendments", "/_amendment_details", "/_amendment_bytes"
CHECKSUMS_SUFFIX = "=sums"  # of the array that holds the checksums of an added field
_BYTES = "//bytes"  # no field name has an empty part
_CHECKSUMS = "//checksums"
_COUNT_NAMES = {AMENDMENT_DETAILS: "amendments"}  # any other array has a count of its own name


def bytes_array(name: str) -> str:
    """The key in `Root.layouts` of an encoded field's files. The field's own name is the key of its index."""
    return name + _BYTES


def checksums_array(name: str) -> str:
    """The key in `Root.layouts` of an added field's checksums. It has a row for each row of the episode table."""
    return name + _CHECKSUMS


def count_name(array: str) -> str:
    """Which of the `Counts` is that of one of the store's own arrays."""
    return _COUNT_NAMES.get(array, array[2:])


class _Array(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    encoding: str = "raw"


_INT64, _UINT8 = np.dtype(np.int64), np.dtype(np.uint8)
_AMENDMENT_ARRAYS = {
    AMENDMENTS: _Array(AMENDMENTS[1:], _INT64, (records.Amendment.COLUMNS,)),
    AMENDMENT_DETAILS: _Array(AMENDMENT_DETAILS[1:], _INT64, (records.Detail.COLUMNS,)),
    AMENDMENT_BYTES: _Array(AMENDMENT_BYTES[1:], _UINT8, ()),
}


class Counts(NamedTuple):
    """A row number in each kind of array. For a state field it is `steps + episodes`."""

    episodes: int = 0
    steps: int = 0
    metadata: int = 0
    deleted: int = 0
    statistics: int = 0
    amendments: int = 0
    amendment_bytes: int = 0


_COUNT_OF = {
    array: Counts._fields.index(count_name(array))
    for array in (EPISODES, METADATA, DELETED, STATISTICS, *_AMENDMENT_ARRAYS)
}


@dataclass(frozen=True)
class Root:
    """The state of a store at one commit. It holds rows [first, end). `first` is zero until a ring buffer evicts."""

    options: StoreOptions
    attrs: dict[str, Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    commit: int = 0
    synced: bool = True
    last_eviction: int = 0
    next_id: int = 0
    first: Counts = Counts()  # noqa: RUF009
    end: Counts = Counts()  # noqa: RUF009
    splits: tuple[str, ...] = ("train", "val")
    statistics: dict[str, tuple[int, int, int]] = field(default_factory=dict)  # start, size and checksum
    fields: dict[str, Field] = field(default_factory=dict)
    layouts: dict[str, ArrayLayout] = field(default_factory=dict)  # of the fields' arrays, and of the store's own
    byte_extents: dict[str, tuple[int, int]] = field(default_factory=dict)  # first and end, for each encoded field
    takes: tuple[str, ...] = ()  # the ids of committed takes whose spools may still exist
    stored: dict[str, StoredField] = field(default_factory=dict)  # the fields, and those that were dropped
    field_edits: tuple[FieldEdit, ...] = ()

    def with_fields(self, fields: list[Field], episode_steps: int | None = None) -> "Root":
        """This root with the arrays for its first episode laid out. `episode_steps` is a typical length, if known."""
        return self._with_stored(stored_fields(fields), episode_steps)

    def with_field_edit(
        self, added: Field | None = None, choice: str = "auto", names: Mapping[str, str | None] | None = None
    ) -> "Root":
        """This root with a field added, whose `compression=` is `choice`, or with fields renamed or dropped."""
        end = self.end
        edit = FieldEdit(self.commit + 1, end.episodes, end.steps, end.statistics, added, dict(names or {}))
        attrs = descriptions.attrs_after(self.attrs, self.fields, edit)
        edit = replace(edit, attrs=descriptions.replaced_attrs(self.attrs, attrs))
        for what in (attrs, edit.attrs):
            documents.encode_user_json("attrs", what, finite=True)
        options = descriptions.options_after(self.options, self.fields, edit.names)
        if added is not None and choice != "auto":
            choices = options.compression if isinstance(options.compression, dict) else {}
            options = replace(options, compression=choices | {added.name: choice})
        return replace(self.with_field_edits((*self.field_edits, edit)), attrs=attrs, options=options)

    def with_field_edits(self, edits: tuple[FieldEdit, ...]) -> "Root":
        """This root with the fields and arrays that its first fields and `edits` give."""
        return replace(self._with_stored(stored_fields(self.first_fields, edits)), field_edits=edits)

    def with_counts(self, **counts: Any) -> "Root":
        """As `dataclasses.replace`, which is too slow for what changes at every commit."""
        root = object.__new__(Root)
        object.__setattr__(root, "__dict__", self.__dict__ | counts)
        return root

    def with_amendment_arrays(self) -> "Root":
        new = {array: self._new_layout(array, spec) for array, spec in _AMENDMENT_ARRAYS.items()}
        return replace(self, layouts=self.layouts | new)

    def _with_stored(self, stored: dict[str, StoredField], episode_steps: int | None = None) -> "Root":
        """Arrays that exist keep their layouts and their bytes, whatever their fields are now called."""
        root = replace(self, stored=stored, fields=current_fields(stored))
        existing = {layout.name: layout for layout in self.layouts.values()}
        arrays = all_arrays(stored, has_amendments=AMENDMENTS in self.layouts)
        layouts = {
            array: existing.get(spec.name) or root._new_layout(array, spec, episode_steps) for array, spec in arrays
        }
        by_number = {self.stored[name].number: extent for name, extent in self.byte_extents.items()}
        extents = {name: by_number.get(each.number, (0, 0)) for name, each in stored.items() if is_encoded(each.field)}
        return replace(root, layouts=layouts, byte_extents=extents)

    def _new_layout(self, array: str, spec: _Array, episode_steps: int | None = None) -> ArrayLayout:
        size = spec.dtype.itemsize * math.prod(spec.shape)
        if array in self.stored:
            return choose_layout(*spec, self.options.max_shard_rows(size))
        if array.endswith(_BYTES):  # a low guess at the bytes of a step: too high a one would waste a ring's space
            per_step = max(row_bytes(self.stored[array.removesuffix(_BYTES)].field) // 128, 4)
            return choose_layout(*spec, self.options.max_shard_rows(per_step) * per_step)
        scale = 8 if array in _AMENDMENT_ARRAYS else 1  # smaller chunks and shards, so that a first edit writes little
        max_rows = (32 << 20) / scale / size
        if array != STATISTICS:  # a ring buffer never frees those
            episode_steps = episode_steps or self.end.steps // max(self.end.episodes, 1)
            max_rows = min(max_rows, self.options.max_shard_rows(size, 1 if spec.shape else 32, episode_steps))
        layout = choose_layout(*spec, max_rows)
        return replace(layout, chunk_rows=max(layout.chunk_rows // scale, 1))

    @property
    def first_fields(self) -> list[Field]:
        """The fields as the first episode had them, which are those that the episode table has checksums for."""
        return [each.first_field for each in self.stored.values() if not each.is_added]

    @property
    def format(self) -> int:
        is_edited = self.field_edits or AMENDMENTS in self.layouts
        return 2 if is_edited or self.byte_extents or self.options.needs_format_2 else 1

    @property
    def edits(self) -> tuple[int, ...]:
        """How many edits of each kind the store has had."""
        return self.end.deleted, self.end.amendments, len(self.field_edits)

    @property
    def record_arrays(self) -> list[str]:
        """The arrays that hold the labels and the checksums of episodes."""
        arrays = [EPISODES, METADATA, *_AMENDMENT_ARRAYS, *map(checksums_array, self.fields)]
        return [array for array in arrays if array in self.layouts]

    def owner(self, array: str) -> StoredField | None:
        """The field that an array belongs to."""
        return self.stored.get(array) or self.stored.get(array.rpartition("//")[0])

    def extent(self, array: str) -> tuple[int, int]:
        """The first row of an array that is still kept, and how many rows it has."""
        if array in _COUNT_OF:
            return self.first[_COUNT_OF[array]], self.end[_COUNT_OF[array]]
        is_field = array in self.stored
        if not is_field and array.endswith(_BYTES):
            return self.byte_extents[array.removesuffix(_BYTES)]
        stored = self.stored[array if is_field else array.removesuffix(_CHECKSUMS)]
        first, last = self.first, stored.dropped or self.end
        if not is_field:
            start, end = first.episodes, last.episodes
        elif stored.field.kind == "step":
            start, end = first.steps, last.steps
        else:
            start, end = first.steps + first.episodes, last.steps + last.episodes
        return self.freed_extent(array, end) if stored.dropped and start >= end else (start, end)

    def freed_extent(self, array: str, end: int) -> tuple[int, int]:
        """The extent of a dropped field's array once all its episodes are evicted: empty, and past its last shard."""
        end += -end % self.layouts[array].shard_rows
        return end, end

    def zarr_metadata(self, array: str) -> dict[str, Any]:
        """An array's own `zarr.json`. With these, a lost root can be rebuilt."""
        layout, owner = self.layouts[array], self.owner(array)
        dimension = self.stored[array].field.kind if array in self.stored else f"{layout.name}:0"
        attributes: dict[str, Any] = {"name": layout.name if owner is None else owner.first_name}
        if array in self.byte_extents:
            attributes["field"] = entry_of(self.stored[array].first_field)
        if owner is not None and owner.is_added:
            attributes["added"] = True
        if array == EPISODES and self.field_edits:
            attributes["field_edits"] = [edit.to_json() for edit in self.field_edits]
        return layout.zarr_metadata(self.extent(array)[1], dimension, attributes)


def check_label(what: str, name: Any) -> str:
    """Check the name of a split, or of saved statistics."""
    if not isinstance(name, str) or not 0 < len(name) <= 200:
        raise InvalidValueError(f"{what} must be text of 1 to 200 characters, not {name!r:.80}.")
    return str(name)


def listed_counts(has_amendments: bool) -> tuple[str, ...]:
    """Those of the `Counts` that the file lists."""
    return Counts._fields if has_amendments else Counts._fields[: Counts._fields.index("amendments")]


def all_arrays(stored: dict[str, StoredField], has_amendments: bool) -> Iterator[tuple[str, _Array]]:
    """Each array of a store with these fields, after its key in `Root.layouts`."""
    for name, each in stored.items():
        if is_encoded(each.field):
            yield name, _Array(f"{each.array}=index", _INT64, (records.INDEX_COLUMNS,))
            yield bytes_array(name), _Array(f"{each.array}=bytes", _UINT8, ())
        else:
            yield name, _Array(each.array, each.field.dtype, each.field.shape, each.field.compression)
        if each.is_added:
            yield checksums_array(name), _Array(each.array + CHECKSUMS_SUFFIX, _INT64, (2,))
    if stored:
        columns = records.FIELD_CHECKSUMS + sum(not each.is_added for each in stored.values())
        yield EPISODES, _Array(EPISODES[1:], _INT64, (columns,))
        yield METADATA, _Array(METADATA[1:], _UINT8, ())
        yield DELETED, _Array(DELETED[1:], _INT64, (records.DELETION_COLUMNS,))
        yield STATISTICS, _Array(STATISTICS[1:], _UINT8, ())
    if has_amendments:
        yield from _AMENDMENT_ARRAYS.items()
