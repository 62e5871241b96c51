"""Adding, renaming and dropping fields. The root lists the first fields and these edits, and the rest follows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from replaystore import _arguments as check
from replaystore import schema
from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.schema import DTYPES, MAX_ROW_BYTES, Field, array_name, dtype_name
from replaystore.storage.format import documents
from replaystore.storage.format.layout import ENCODINGS

MAX_FIELD_EDITS = 1024


@dataclass(frozen=True)
class FieldEdit:
    """One commit's change to the fields.

    Attributes:
        episodes, steps, statistics: where those rows ended at the time.
        names: the new name of each field that was renamed, and None for each that was dropped.
        attrs: for each attr that describes fields, the old values of its keys that changed. None is for a new key.
    """

    commit: int
    episodes: int
    steps: int
    statistics: int
    added: Field | None = None
    names: dict[str, str | None] = field(default_factory=dict)
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"added": self.added and entry_of(self.added)}

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> "FieldEdit":
        """From an untrusted root."""
        counts = [check.integer(key, plain[key], 0, 1 << 56) for key in ("commit", "episodes", "steps", "statistics")]
        names = dict(plain["names"].items())
        attrs = {key: dict(old.items()) for key, old in plain["attrs"].items()}
        documents.encode_user_json("attrs", attrs, finite=True)
        if not all(isinstance(new, str | None) for new in names.values()):
            raise ValueError("a field's new name is not text")
        added = None if plain["added"] is None else parse_field(plain["added"])
        return cls(counts[0], counts[1], counts[2], counts[3], added, names, attrs)

    def describe(self) -> str:
        changes = [
            f"dropped {old!r}" if new is None else f"renamed {old!r} to {new!r}" for old, new in self.names.items()
        ]
        return ", ".join([f"added the field {self.added.name!r}"] if self.added else changes)


class StoredField(NamedTuple):
    """A field that the store has or once had. Only its name and `dropped` ever change.

    Attributes:
        field: under today's name. Once it is dropped, that is `NAME//NUMBER`, which no field can have.
        number: counts the store's fields in the order in which they were made.
        array: the name on disk of its array, or what the names of its arrays start with.
        is_added: whether it came after the first episode, and so has no column in the episode table.
    """

    field: Field
    first_name: str
    number: int
    array: str
    is_added: bool = False
    dropped: FieldEdit | None = None

    @property
    def first_field(self) -> Field:
        return replace(self.field, name=self.first_name)


def entry_of(known: Field) -> dict[str, Any]:
    return vars(known) | {"dtype": dtype_name(known.dtype)}


def parse_field(entry: Mapping[str, Any]) -> Field:
    """From an untrusted root."""
    schema.check_names([entry["name"]])
    new = Field(
        entry["name"],
        check.one_of("kind", entry["kind"], ("state", "step")),
        tuple(check.integer("An axis", size, 1, MAX_ROW_BYTES) for size in entry["shape"][:64]),
        schema.TEXT if entry["dtype"] == "string" else np.dtype(check.one_of("dtype", entry["dtype"], DTYPES)),
        check.one_of("compression", entry["compression"], (*ENCODINGS, *schema.ENCODED)),
    )
    schema.check_field(new)
    return new


def stored_fields(first: Iterable[Field], edits: Sequence[FieldEdit] = ()) -> dict[str, StoredField]:
    """Every field that these edits leave or drop, by name, in the order of their numbers. The result is checked."""
    if len(edits) > MAX_FIELD_EDITS:
        raise InvalidValueError(
            f"A store's fields can be edited {MAX_FIELD_EDITS:,} times. Save a copy, which has no history, to go on."
        )
    stored = {known.name: StoredField(known, known.name, k, array_name(known.name)) for k, known in enumerate(first)}
    for edit in edits:
        stored = _edited(stored, edit)
    fields = current_fields(stored)
    if edits:
        schema.check_names(fields)
        for known in fields.values():
            schema.check_field(known)
    if stored and not any(is_under(name, "observations") for name in fields):
        raise InvalidValueError("A store needs observations, and this would leave it none.")
    return stored


def current_fields(stored: Mapping[str, StoredField]) -> dict[str, Field]:
    return {name: stored[name].field for name in sorted(stored) if stored[name].dropped is None}


def _edited(stored: dict[str, StoredField], edit: FieldEdit) -> dict[str, StoredField]:
    result = list(stored.values())
    for name, new_name in edit.names.items():
        old = stored[name]
        if old.dropped is not None:
            raise ValueError("a field is edited after it was dropped")
        key = f"{name}//{old.number}" if new_name is None else new_name
        result[old.number] = old._replace(
            field=replace(old.field, name=key), dropped=edit if new_name is None else None
        )
    if edit.added is not None:
        array = array_name(edit.added.name)
        if any(other.array.lower() == array.lower() for other in result):
            array += f"=v{len(result)}"
        result.append(StoredField(edit.added, edit.added.name, len(result), array, is_added=True))
    by_name: dict[str, StoredField] = {}
    for each in result:
        if by_name.setdefault(each.field.name, each) is not each:
            raise InvalidValueError(f"The store already has a field {each.field.name!r}. Drop it, or use another name.")
    return by_name
