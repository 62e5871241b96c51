"""Parsing a root that differs from the one before only in its numbers, as it does after an append or an eviction."""

import json
import operator
import re

from replaystore.storage.format import documents
from replaystore.storage.format.layout import MAX_SHARDS
from replaystore.storage.format.root import AMENDMENTS, MAX_ARRAY_BYTES, Counts, Root, listed_counts

_NUMBER = rb"(0|[1-9][0-9]{0,15})"  # which is below MAX_COUNT
_EXTENT = re.compile(rb"\[%b,%b\]" % (_NUMBER, _NUMBER))
_AFTER_ATTRIBUTES = b'},"zarr_format":3,"node_type":"group","consolidated_metadata":'


def _numbers_pattern(has_amendments: bool) -> bytes:
    counts = b",".join(b'"%b":%b' % (name.encode(), _NUMBER) for name in listed_counts(has_amendments))
    pattern = rb'"commit":#,"synced":(true|false),"last_eviction":#,"next_id":#,"first":\{%b\},"end":\{%b\}'
    return pattern.replace(b"#", _NUMBER) % (counts, counts)


class NextRoots:
    """It knows the text around the numbers of a sound root, up to the consolidated metadata, which we never read."""

    def __init__(self, root: Root, data: bytes) -> None:
        self._numbers = re.compile(_numbers_pattern(AMENDMENTS in root.layouts))
        self._listed = len(listed_counts(AMENDMENTS in root.layouts))
        self._before = b'"replaystore":{"format":%d,"id":"%b",' % (root.format, root.id.encode())
        self._after: list[bytes] = []  # parted by the byte extents. Empty if another program laid the text out
        numbers = self._numbers.match(data, documents.SEAL_BYTES + len(self._before))
        if numbers and _AFTER_ATTRIBUTES in data:
            rest = data[numbers.end() : data.rindex(_AFTER_ATTRIBUTES) + len(_AFTER_ATTRIBUTES)]
            self._after = _parted_at_extents(rest, root)
        limits = (
            min((MAX_SHARDS - 1) * layout.shard_rows, MAX_ARRAY_BYTES // layout.row_bytes)
            for layout in root.layouts.values()
        )
        self._max_rows = min(limits, default=0)  # which any of its arrays may have

    def decode(self, data: bytes, older: Root) -> Root | None:
        """What `root_parsing.decode` would return, or None if it takes that to tell."""
        numbers = self._numbers.match(data, documents.SEAL_BYTES + len(self._before))
        if not (numbers and self._after and data.startswith(self._before, documents.SEAL_BYTES)):
            return None
        at = numbers.end()
        extents = {}
        for name, text in zip(older.byte_extents, self._after, strict=False):
            extent = _EXTENT.match(data, at + len(text))
            if not (extent and data.startswith(text, at) and int(extent[1]) <= int(extent[2]) <= self._max_rows):
                return None
            extents[name] = int(extent[1]), int(extent[2])
            at = extent.end()
        if not (data.startswith(self._after[-1], at) and documents.is_sealed(data)):
            return None
        commit, synced, *others = numbers.groups()
        commit, last_eviction, next_id, *counts = map(int, (commit, *others))
        first, end = Counts(*counts[: self._listed]), Counts(*counts[self._listed :])
        has_grown = commit >= older.commit and all(map(operator.le, first + older.end, end + end))
        if not has_grown or first.statistics != older.first.statistics or sum(end) > self._max_rows:
            return None
        return older.with_counts(
            commit=commit,
            synced=synced == b"true",
            last_eviction=last_eviction,
            next_id=next_id,
            first=first,
            end=end,
            byte_extents=extents,
        )


def _parted_at_extents(text: bytes, root: Root) -> list[bytes]:
    """The pieces of `text` around the byte extents, or none if it is not clear where those are."""
    if not root.byte_extents:
        return [text]
    whole = b'"bytes":' + json.dumps(root.byte_extents, separators=(",", ":")).encode()
    if text.count(whole) != 1:
        return []
    before, _, after = text.partition(whole)
    names = [json.dumps(name).encode() + b":" for name in root.byte_extents]
    return [before + b'"bytes":{' + names[0], *(b"," + name for name in names[1:]), b"}" + after]
