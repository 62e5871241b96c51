"""The root `zarr.json` as bytes. Replacing this file is what makes a change visible.

Most commits change only its numbers. So a writer makes its text once, as a template with gaps for them.
"""

import operator
import uuid
from typing import Any

from replaystore.errors import InvalidValueError
from replaystore.storage.format import documents
from replaystore.storage.format.field_edits import entry_of
from replaystore.storage.format.next_roots import NextRoots
from replaystore.storage.format.root import AMENDMENTS, MAX_BYTES, MAX_COUNT, Root, listed_counts
from replaystore.storage.format.root_parsing import decode

_unchanging = operator.attrgetter(
    "options", "attrs", "id", "splits", "statistics", "fields", "layouts", "takes", "stored", "field_edits"
)


class RootFile:
    """A root and its bytes. It hands on what it has worked out to the next one, if only the numbers differ."""

    def __init__(
        self, root: Root, data: bytes, template: "_Template | None" = None, parser: NextRoots | None = None
    ) -> None:
        self.root = root
        self.data = data
        self._template = template
        self._parser = parser

    @classmethod
    def of(cls, root: Root) -> "RootFile":
        template = _Template(root)
        return cls(root, template.encode(root), template)

    @classmethod
    def parse(cls, data: bytes, location: str) -> "RootFile":
        return cls(decode(data, location), data)

    def of_next(self, root: Root) -> "RootFile":
        """As `of`, and quicker if `root` is this root with other numbers."""
        if self._template is None or not all(map(operator.is_, _unchanging(root), _unchanging(self.root))):
            return self.of(root)
        return RootFile(root, self._template.encode(root), self._template, self._parser)

    def parse_next(self, data: bytes, location: str) -> "RootFile":
        """As `parse`, and quicker if `data` is this root with larger numbers."""
        if data == self.data:
            return self
        parser = self._parser or NextRoots(self.root, self.data)
        root = parser.decode(data, self.root)
        return self.parse(data, location) if root is None else RootFile(root, data, self._template, parser)


class _Template:
    """The text of a root, with a gap for each number that an append or an eviction changes."""

    def __init__(self, root: Root) -> None:
        gap = uuid.uuid4().hex  # which no text of the user's can hold
        self._listed = len(listed_counts(AMENDMENTS in root.layouts))
        self._arrays = [array for array in root.layouts if not ((owner := root.owner(array)) and owner.dropped)]
        text = documents.to_seal(_document(root, self._arrays, gap)).replace(b"%", b"%%")
        quoted = b'"%b"' % gap.encode()
        self._text = text.replace(b'"synced":' + quoted, b'"synced":%b').replace(quoted, b"%d")

    def encode(self, root: Root) -> bytes:
        values = [root.commit, b"true" if root.synced else b"false", root.last_eviction, root.next_id]
        values += root.first[: self._listed] + root.end[: self._listed]
        for extent in root.byte_extents.values():
            values += extent
        for array in self._arrays:
            values.append(root.extent(array)[1])
        data = documents.sealed(self._text % tuple(values))
        if len(data) > MAX_BYTES or max(root.commit, root.next_id, root.last_eviction, *root.end) > MAX_COUNT:
            raise InvalidValueError(
                "A store counts up to 2^56 ids, rows and commits, and has 16 MiB for its names, options and attrs. "
                "This change goes past that, and was not made."
            )
        return data


def _document(root: Root, arrays: list[str], gap: str) -> dict[str, Any]:
    """Dropped fields are not among `arrays`: theirs are too short for their dimension, which xarray would refuse."""
    counts = dict.fromkeys(listed_counts(AMENDMENTS in root.layouts), gap)
    state = {
        "format": root.format,
        "id": root.id,
        "commit": gap,
        "synced": gap,
        "last_eviction": gap,
        "next_id": gap,
        "first": counts,
        "end": counts,
        "splits": root.splits,
        "statistics": root.statistics,
        "options": vars(root.options),
        "fields": [entry_of(known) for known in (root.first_fields if root.field_edits else root.fields.values())],
        "rows": {layout.name: [layout.chunk_rows, layout.shard_rows] for layout in root.layouts.values()},
    }
    if root.byte_extents:
        state["bytes"] = dict.fromkeys(root.byte_extents, (gap, gap))
    if root.takes:
        state["takes"] = root.takes
    if root.field_edits:
        state["field_edits"] = [edit.to_json() for edit in root.field_edits]
    consolidated = {}
    for array in arrays:
        metadata = consolidated[root.layouts[array].name] = root.zarr_metadata(array)
        metadata["shape"][0] = gap
        metadata["attributes"].pop("field_edits", None)
        if owner := root.owner(array):
            metadata["attributes"]["name"] = owner.field.name
    return {
        "attributes": {"replaystore": state, "attrs": root.attrs},
        "zarr_format": 3,
        "node_type": "group",
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": consolidated},
    }
