"""Parsing a root `zarr.json`, which is untrusted. Everything that later code relies on is checked here."""

import itertools
import json
import re
from functools import lru_cache
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore import schema
from replaystore.errors import InvalidValueError
from replaystore.schema import MAX_ROW_BYTES, is_encoded
from replaystore.storage.format import documents
from replaystore.storage.format.damage import damaged_file
from replaystore.storage.format.field_edits import FieldEdit, StoredField, current_fields, parse_field, stored_fields
from replaystore.storage.format.layout import MAX_CHUNKS_PER_SHARD, MAX_SHARDS, ArrayLayout
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import (
    AMENDMENTS,
    FORMAT,
    KEY,
    MAX_ARRAY_BYTES,
    MAX_COUNT,
    MAX_SPLITS,
    MAX_STATISTICS_BYTES,
    TAKE_ID,
    Counts,
    Root,
    all_arrays,
    check_label,
    listed_counts,
)

_ADVICE = "Restore it from a copy, or rescue the episodes with `replaystore copy --skip-damaged`."


def decode(data: bytes, location: str) -> Root:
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


def _parse_state(state: dict[str, Any], attrs: Any) -> Root:
    def count(name: str, value: Any) -> int:
        return check.integer(name, value, 0, MAX_COUNT)

    documents.encode_user_json("attrs", attrs, finite=True)
    counts = listed_counts(AMENDMENTS[1:] in state["rows"])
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
    return stored, {array: layout(*spec) for array, spec in all_arrays(stored, has_amendments)}, edits
