"""The root `zarr.json`: one commit of a store. Replacing this file is what makes a change visible."""

import json
import math
import re
import uuid
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from replaystore import _arguments as check
from replaystore import schema
from replaystore.errors import InvalidValueError
from replaystore.schema import DTYPES, MAX_ROW_BYTES, Field, array_name, dtype_name, is_encoded, row_bytes
from replaystore.storage.format import documents, records
from replaystore.storage.format.damage import damaged_file
from replaystore.storage.format.layout import ENCODINGS, MAX_CHUNKS_PER_SHARD, MAX_SHARDS, ArrayLayout, choose_layout
from replaystore.storage.format.options import StoreOptions

FORMAT = 2  # the newest. A store that has no encoded field, and whose options ask for none, is written as format 1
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
_BYTES = "//bytes"  # no field name has an empty part
_ADVICE = "Restore it from a copy, or rescue the episodes with `replaystore copy --skip-damaged`."


def bytes_array(name: str) -> str:
    """The key in `Root.layouts` of an encoded field's files. The field's own name is the key of its index."""
    return name + _BYTES


class Counts(NamedTuple):
    """A row number in each kind of array. For a state field it is `steps + episodes`."""

    episodes: int = 0
    steps: int = 0
    metadata: int = 0
    deleted: int = 0
    statistics: int = 0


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

    def with_fields(self, fields: list[Field], episode_steps: int | None = None) -> "Root":
        """This root with the arrays for its first episode laid out. `episode_steps` is a typical length, if known."""
        layouts = {}
        for new in fields:
            for array, (name, dtype, shape, encoding) in _arrays_of(new).items():
                max_rows = self.options.max_shard_rows(dtype.itemsize * math.prod(shape))
                if array != new.name:  # a low guess at the bytes of a step: too high a one would waste a ring's space
                    per_step = max(row_bytes(new) // 128, 4)
                    max_rows = self.options.max_shard_rows(per_step) * per_step
                layouts[array] = choose_layout(name, dtype, shape, encoding, max_rows)
        for array, (dtype, shape) in _own_arrays(len(fields)).items():
            size = dtype.itemsize * math.prod(shape)
            max_rows = (32 << 20) / size
            if array != STATISTICS:  # a ring buffer never frees those
                per_episode = 32 if array == METADATA else 1
                max_rows = min(max_rows, self.options.max_shard_rows(size, per_episode, episode_steps))
            layouts[array] = choose_layout(array[1:], dtype, shape, "raw", max_rows)
        extents = {new.name: (0, 0) for new in fields if is_encoded(new)}
        return replace(self, fields={new.name: new for new in fields}, layouts=layouts, byte_extents=extents)

    @property
    def format(self) -> int:
        return 2 if self.byte_extents or self.options.needs_format_2 else 1

    @property
    def edits(self) -> tuple[int, ...]:
        """How many edits of each kind the store has had."""
        return (self.end.deleted,)

    def extent(self, array: str) -> tuple[int, int]:
        """The first row of an array that is still kept, and how many rows it has."""
        if array.startswith("/"):
            return getattr(self.first, array[2:]), getattr(self.end, array[2:])
        if array.endswith(_BYTES):
            return self.byte_extents[array.removesuffix(_BYTES)]
        if self.fields[array].kind == "step":
            return self.first.steps, self.end.steps
        return self.first.steps + self.first.episodes, self.end.steps + self.end.episodes

    def zarr_metadata(self, array: str) -> dict[str, Any]:
        layout = self.layouts[array]
        dimension = self.fields[array].kind if array in self.fields else f"{layout.name}:0"
        attributes: dict[str, Any] = {"name": array.lstrip("/").removesuffix(_BYTES)}
        if array in self.byte_extents:
            attributes["field"] = entry_of(self.fields[array])
        return layout.zarr_metadata(self.extent(array)[1], dimension, attributes)

    def encode(self) -> bytes:
        state = {
            "format": self.format,
            "id": self.id,
            "commit": self.commit,
            "synced": self.synced,
            "last_eviction": self.last_eviction,
            "next_id": self.next_id,
            "first": self.first._asdict(),
            "end": self.end._asdict(),
            "splits": self.splits,
            "statistics": self.statistics,
            "options": vars(self.options),
            "fields": [entry_of(known) for known in self.fields.values()],
            "rows": {layout.name: [layout.chunk_rows, layout.shard_rows] for layout in self.layouts.values()},
        }
        if self.byte_extents:
            state["bytes"] = self.byte_extents
        if self.takes:
            state["takes"] = self.takes
        arrays = {layout.name: self.zarr_metadata(array) for array, layout in self.layouts.items()}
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


def entry_of(known: Field) -> dict[str, Any]:
    return vars(known) | {"dtype": dtype_name(known.dtype)}


def parse_field(entry: dict[str, Any]) -> Field:
    """The inverse of `entry_of`, for an untrusted entry whose name was checked."""
    found = Field(
        entry["name"],
        check.one_of("kind", entry["kind"], ("state", "step")),
        tuple(check.integer("An axis", size, 1, MAX_ROW_BYTES) for size in entry["shape"][:64]),
        schema.TEXT if entry["dtype"] == "string" else np.dtype(check.one_of("dtype", entry["dtype"], DTYPES)),
        check.one_of("compression", entry["compression"], (*ENCODINGS, *schema.ENCODED)),
    )
    schema.check_field(found)
    return found


def _arrays_of(known: Field) -> dict[str, tuple[str, np.dtype[Any], tuple[int, ...], str]]:
    """The name, dtype, row shape and encoding of each array of a field, by its key in `Root.layouts`."""
    name = array_name(known.name)
    if not is_encoded(known):
        return {known.name: (name, known.dtype, known.shape, known.compression)}
    return {
        known.name: (f"{name}=index", np.dtype(np.int64), (records.INDEX_COLUMNS,), "raw"),
        bytes_array(known.name): (f"{name}=bytes", np.dtype(np.uint8), (), "raw"),
    }


def _own_arrays(field_count: int) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
    return {
        EPISODES: (np.dtype(np.int64), (records.FIELD_CHECKSUMS + field_count,)),
        METADATA: (np.dtype(np.uint8), ()),
        DELETED: (np.dtype(np.int64), (records.DELETION_COLUMNS,)),
        STATISTICS: (np.dtype(np.uint8), ()),
    }


def _parse_state(state: dict[str, Any], attrs: Any) -> Root:
    def count(name: str, value: Any) -> int:
        return check.integer(name, value, 0, MAX_COUNT)

    documents.encode_user_json("attrs", attrs, finite=True)
    first, end = (Counts(*(count(name, state[part][name]) for name in Counts._fields)) for part in ("first", "end"))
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
    fields, layouts = _parse_arrays_cached(json.dumps([state["fields"], state["rows"]]))
    byte_extents = {}
    for name in (name for name, known in fields.items() if is_encoded(known)):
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
        fields=dict(fields),
        layouts=dict(layouts),
        byte_extents=byte_extents,
        takes=takes,
    )
    if root.format > state["format"]:
        raise ValueError("it uses encodings that its format does not have")
    for array, layout in layouts.items():
        start, stop = root.extent(array)
        if len(layout.shards(start, stop)) > MAX_SHARDS or (stop - start) * layout.row_bytes > MAX_ARRAY_BYTES:
            raise ValueError(f"{layout.name} would have more than {MAX_SHARDS:,} shards, or more than 256 TiB")
    return root


@lru_cache(maxsize=8)
def _parse_arrays_cached(text: str) -> tuple[dict[str, Field], dict[str, ArrayLayout]]:
    """Every commit of a store lists the same arrays, and checking them is most of the cost of reading a root."""
    return parse_arrays(*json.loads(text))


def parse_arrays(entries: list[Any], rows: dict[str, Any]) -> tuple[dict[str, Field], dict[str, ArrayLayout]]:
    """The fields and layouts that the "fields" and "rows" of an untrusted root describe."""

    def layout(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], encoding: str) -> ArrayLayout:
        chunk_rows, shard_rows = (check.integer(f"The rows of {name}", number) for number in rows[name])
        result = ArrayLayout(name, dtype, shape, encoding, chunk_rows, shard_rows)
        if chunk_rows.bit_count() != 1 or shard_rows.bit_count() != 1 or result.chunk_bytes > MAX_ROW_BYTES:
            raise ValueError(f"{name} needs chunks of up to 256 MiB, and a power of two rows in chunks and shards")
        if not 1 <= shard_rows // chunk_rows <= MAX_CHUNKS_PER_SHARD:
            raise ValueError(f"{name} needs 1 to {MAX_CHUNKS_PER_SHARD} chunks in a shard")
        return result

    schema.check_names([entry["name"] for entry in entries])
    fields = {}
    layouts: dict[str, ArrayLayout] = {}
    for entry in entries:
        new = fields[entry["name"]] = parse_field(entry)
        layouts |= {array: layout(*description) for array, description in _arrays_of(new).items()}
    if fields:
        if list(fields) != sorted(fields) or not any(name.partition("/")[0] == "observations" for name in fields):
            raise ValueError("its fields must be sorted by name, and include observations")
        layouts |= {array: layout(array[1:], *row, "raw") for array, row in _own_arrays(len(fields)).items()}
    return fields, layouts
