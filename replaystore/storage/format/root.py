"""The root `zarr.json`: one commit of a store. Replacing this file is what makes a change visible."""

import itertools
import json
import math
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from replaystore import _arguments as check
from replaystore import schema
from replaystore.errors import InvalidValueError
from replaystore.schema import MAX_ROW_BYTES, Field, is_encoded, row_bytes
from replaystore.storage.format import descriptions, documents, records
from replaystore.storage.format.damage import damaged_file
from replaystore.storage.format.field_edits import (
    FieldEdit,
    StoredField,
    current_fields,
    entry_of,
    parse_field,
    stored_fields,
)
from replaystore.storage.format.layout import MAX_CHUNKS_PER_SHARD, MAX_SHARDS, ArrayLayout, choose_layout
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
_ADVICE = "Restore it from a copy, or rescue the episodes with `replaystore copy --skip-damaged`."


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

    def with_amendment_arrays(self) -> "Root":
        new = {array: self._new_layout(array, spec) for array, spec in _AMENDMENT_ARRAYS.items()}
        return replace(self, layouts=self.layouts | new)

    def _with_stored(self, stored: dict[str, StoredField], episode_steps: int | None = None) -> "Root":
        """Arrays that exist keep their layouts and their bytes, whatever their fields are now called."""
        root = replace(self, stored=stored, fields=current_fields(stored))
        existing = {layout.name: layout for layout in self.layouts.values()}
        arrays = _all_arrays(stored, has_amendments=AMENDMENTS in self.layouts)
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
        if array.startswith("/"):
            return getattr(self.first, count_name(array)), getattr(self.end, count_name(array))
        if array.endswith(_BYTES):
            return self.byte_extents[array.removesuffix(_BYTES)]
        stored = self.stored[array.removesuffix(_CHECKSUMS)]
        first, last = self.first, stored.dropped or self.end
        if array.endswith(_CHECKSUMS):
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

    def _consolidated(self) -> dict[str, Any]:
        """Dropped fields are left out: their arrays are too short for their dimension, which xarray would refuse."""
        arrays = {}
        for array, layout in self.layouts.items():
            owner = self.owner(array) if self.field_edits else None
            if owner is None or owner.dropped is None:
                arrays[layout.name] = self.zarr_metadata(array)
                attributes = arrays[layout.name]["attributes"]
                attributes.pop("field_edits", None)
                if owner is not None:
                    attributes["name"] = owner.field.name
        return arrays

    def encode(self) -> bytes:
        counts = _count_names(AMENDMENTS in self.layouts)
        state = {
            "format": self.format,
            "id": self.id,
            "commit": self.commit,
            "synced": self.synced,
            "last_eviction": self.last_eviction,
            "next_id": self.next_id,
            "first": dict(zip(counts, self.first, strict=False)),
            "end": dict(zip(counts, self.end, strict=False)),
            "splits": self.splits,
            "statistics": self.statistics,
            "options": vars(self.options),
            "fields": [entry_of(known) for known in (self.first_fields if self.field_edits else self.fields.values())],
            "rows": {layout.name: [layout.chunk_rows, layout.shard_rows] for layout in self.layouts.values()},
        }
        if self.byte_extents:
            state["bytes"] = self.byte_extents
        if self.takes:
            state["takes"] = self.takes
        if self.field_edits:
            state["field_edits"] = [edit.to_json() for edit in self.field_edits]
        arrays = self._consolidated()
        data = documents.seal(
            {
                "attributes": {"replaystore": state, "attrs": self.attrs},
                "zarr_format": 3,
                "node_type": "group",
                "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": arrays},
            }
        )
        if len(data) > MAX_BYTES or max(self.commit, self.next_id, self.last_eviction, *self.end) > MAX_COUNT:
            raise InvalidValueError(
                "A store counts up to 2^56 ids, rows and commits, and has 16 MiB for its names, options and attrs. "
                "This change goes past that, and was not made."
            )
        return data


def decode(data: bytes, location: str) -> Root:
    """Parse an untrusted root. Everything that later code relies on is checked here."""
    document = documents.parse_object(data)
    attributes = (document or {}).get("attributes")
    state = attributes.get("replaystore") if isinstance(attributes, dict) else None
    if document and state is None and b'"checksum":' not in data[:64] and b"replaystore" not in data:
        raise foreign_store(location)
    version = state.get("format") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT and not documents.has_broken_seal(data):
        raise InvalidValueError(
            f"{location} has format version {version}, and this replaystore reads up to {FORMAT}. Upgrade replaystore."
        )
    try:
        if not documents.is_sealed(data) or version not in range(1, FORMAT + 1) or not isinstance(attributes, dict):
            raise ValueError("it is cut short, or was changed by another program")
        return _parse_state(attributes["replaystore"], attributes["attrs"])
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        reason = f"it lacks {error}" if type(error) is KeyError else str(error).rstrip(".")
        raise damaged_file(location, KEY, f"is damaged: {reason:.300}", _ADVICE) from error


def foreign_store(location: str) -> InvalidValueError:
    return InvalidValueError(
        f"{location} is a Zarr store, but not one that replaystore wrote. "
        "Import it with: replaystore convert SOURCE NEW_STORE"
    )


def check_label(what: str, name: Any) -> str:
    """Check the name of a split, or of saved statistics."""
    if not isinstance(name, str) or not 0 < len(name) <= 200:
        raise InvalidValueError(f"{what} must be text of 1 to 200 characters, not {name!r:.80}.")
    return str(name)


def _count_names(has_amendments: bool) -> tuple[str, ...]:
    return Counts._fields if has_amendments else Counts._fields[: Counts._fields.index("amendments")]


def _all_arrays(stored: dict[str, StoredField], has_amendments: bool) -> Iterator[tuple[str, _Array]]:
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


def _parse_state(state: dict[str, Any], attrs: Any) -> Root:
    def count(name: str, value: Any) -> int:
        return check.integer(name, value, 0, MAX_COUNT)

    documents.encode_user_json("attrs", attrs, finite=True)
    counts = _count_names(AMENDMENTS[1:] in state["rows"])
    first, end = (Counts(*(count(name, state[part][name]) for name in counts)) for part in ("first", "end"))
    if state["end"].keys() - counts:
        raise ValueError("it counts the rows of arrays that it does not list")
    splits = tuple(check_label("A split", name) for name in state["splits"])
    if not re.fullmatch("[0-9a-f]{32}", state["id"]):
        raise ValueError("its id is not 32 hexadecimal digits")
    if any(a > b for a, b in zip(first, end, strict=True)) or (any(end) and not state["fields"]):
        raise ValueError("its counts contradict each other")
    if len(set(splits)) != len(splits) or len(splits) > MAX_SPLITS or splits[:2] != ("train", "val"):
        raise ValueError(f"it must list up to {MAX_SPLITS} distinct splits, train and val first")
    takes = tuple(state.get("takes", ()))
    if not all(re.fullmatch(TAKE_ID, take) for take in takes):
        raise ValueError("the id of a take is not 32 hexadecimal digits")
    statistics = {
        check_label("A name of statistics", name): (
            check.integer("the start of statistics", start, first.statistics),
            check.integer("the size of statistics", size, 1, min(MAX_STATISTICS_BYTES, end.statistics - start)),
            check.integer("a checksum", checksum, -(2**63), 2**63),
        )
        for name, (start, size, checksum) in state["statistics"].items()
    }
    stored, layouts, edits = _parse_arrays_cached(
        json.dumps([state["fields"], state["rows"], state.get("field_edits", [])])
    )
    byte_extents = {}
    for name in (name for name, each in stored.items() if is_encoded(each.field)):
        first_byte, end_byte = state["bytes"][name]
        byte_extents[name] = count("first", first_byte), check.integer("end", end_byte, first_byte, MAX_COUNT)
    root = Root(
        options=StoreOptions.checked(state["options"]),
        attrs=attrs,
        id=state["id"],
        commit=count("commit", state["commit"]),
        synced=check.flag("synced", state["synced"]),
        last_eviction=count("last_eviction", state["last_eviction"]),
        next_id=count("next_id", state["next_id"]),
        first=first,
        end=end,
        splits=splits,
        statistics=statistics,
        fields=current_fields(stored),
        layouts=dict(layouts),
        byte_extents=byte_extents,
        takes=takes,
        stored=dict(stored),
        field_edits=edits,
    )
    moments = [(edit.commit, edit.episodes, edit.steps) for edit in edits] + [(root.commit, end.episodes, end.steps)]
    if any(a > b for pair in itertools.pairwise(moments) for a, b in zip(*pair, strict=True)):
        raise ValueError("its field edits are out of order")
    if root.format > state["format"]:
        raise ValueError("it uses encodings or edits that its format does not have")
    for array, layout in layouts.items():
        start, stop = root.extent(array)
        if len(layout.shards(start, stop)) > MAX_SHARDS or (stop - start) * layout.row_bytes > MAX_ARRAY_BYTES:
            raise ValueError(f"{layout.name} would have more than {MAX_SHARDS:,} shards, or more than 256 TiB")
    return root


_Arrays = tuple[dict[str, StoredField], dict[str, ArrayLayout], tuple[FieldEdit, ...]]


@lru_cache(maxsize=8)
def _parse_arrays_cached(text: str) -> _Arrays:
    """Most commits of a store list the same arrays, and checking them is most of the cost of reading a root."""
    return parse_arrays(*json.loads(text))


def parse_arrays(entries: list[Any], rows: dict[str, Any], edit_entries: list[Any]) -> _Arrays:
    """What the "fields", "rows" and "field_edits" of an untrusted root describe."""

    def layout(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], encoding: str) -> ArrayLayout:
        chunk_rows, shard_rows = (check.integer(f"The rows of {name}", number) for number in rows[name])
        result = ArrayLayout(name, dtype, shape, encoding, chunk_rows, shard_rows)
        if chunk_rows.bit_count() != 1 or shard_rows.bit_count() != 1 or result.chunk_bytes > MAX_ROW_BYTES:
            raise ValueError(f"{name} needs chunks of up to 256 MiB, and a power of two rows in chunks and shards")
        if not 1 <= shard_rows // chunk_rows <= MAX_CHUNKS_PER_SHARD:
            raise ValueError(f"{name} needs 1 to {MAX_CHUNKS_PER_SHARD} chunks in a shard")
        return result

    names = [entry["name"] for entry in entries]
    schema.check_names(names)
    has_amendments = AMENDMENTS[1:] in rows
    if names != sorted(names) or ((edit_entries or has_amendments) and not names):
        raise ValueError("its fields must be sorted by name, and include observations")
    edits = tuple(map(FieldEdit.parse, edit_entries))
    stored = stored_fields(map(parse_field, entries), edits)
    return stored, {array: layout(*spec) for array, spec in _all_arrays(stored, has_amendments)}, edits
