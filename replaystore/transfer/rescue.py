"""Copying the episodes of a damaged store that still match their checksums."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaystore.stats import Stats
from replaystore.storage.amendments import AMENDED_METADATA
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.format import records
from replaystore.storage.format.root import AMENDMENT_BYTES, METADATA
from replaystore.storage.integrity.salvage import SalvageColumn
from replaystore.storage.integrity.scan import IntegrityScan, start_scan
from replaystore.storage.sources.locations import Location, as_text, is_url, is_zip, open_uncached
from replaystore.transfer.copying import add_stored, finish_copy, open_copy, staged_copy
from replaystore.transfer.saving import check_private, save
from replaystore.transfer.verification import Verification, refuse_changed_store, verification_of
from replaystore.views.view import EpisodeEntry, checked_attrs, verified


def rescue(
    source: Location, target: Location, attrs: dict[str, Any] | None = None, private: bool | None = None
) -> Verification:
    """Write a new store of the intact episodes, with their ids, splits and metadata, and return what was damaged.

    The source is only read, and a URL is read from the server, as `verify` does. The copy is created atomically,
    and never reuses the id of a lost episode.
    """
    target = as_text(target)
    check_private(target, private)
    if is_url(target) or is_zip(target):
        with tempfile.TemporaryDirectory(prefix="replaystore-") as scratch:
            folder = os.path.join(scratch, "rescued")
            verification = rescue(source, folder)
            save(open_copy(folder), target, attrs, private)
        return verification
    with open_uncached(source) as opened:
        scan = start_scan(opened, Stats.from_dict)
        root = scan.root
        with staged_copy(target, root.options, checked_attrs(root.attrs | (attrs or {}))) as store:
            add_stored(store, root.fields.values(), _intact_episodes(scan))
            finish_copy(store, root.next_id, scan.statistics, scan.saved_statistics)
            refuse_changed_store(scan)
        return verification_of(scan)


def _intact_episodes(scan: IntegrityScan) -> Iterator[EpisodeEntry]:
    may_be_trimmed = scan.root.end.amendments > 0

    def blocks(array: str, episode: int, start: int, count: int, checksum: int) -> Iterator[Any]:
        """Check the rows again: a failing disk may now return other bytes, and the copy would get valid checksums."""
        if start >= AMENDED_METADATA:
            array, start = AMENDMENT_BYTES, start - AMENDED_METADATA
        column = SalvageColumn(scan.columns[array])

        def check(found: int) -> None:
            if count and found != checksum:
                key = column.layout.key(start // column.layout.shard_rows)
                raise scan.source.damaged(key, f"gave other bytes for episode {episode} when it was read again")

        if array in scan.root.byte_extents:
            return verified([scan.encoded_column(array).read_encoded(start, start + count)], check, may_be_trimmed)
        return verified(column.blocks(start, start + count), check)

    root = scan.root
    for table_rows, rows in scan.sound_episodes():
        runs = {array: np.transpose(scan.runs(array, table_rows, rows)) for array in (*root.fields, METADATA)}
        for k, row in enumerate(rows.tolist()):
            parts = {array: blocks(array, *extents[k].tolist()) for array, extents in runs.items()}
            metadata = b"".join(block.data for block in parts.pop(METADATA))
            episode = StoredEpisode(parts, row[records.STEPS], row[records.FLAGS], metadata)
            yield episode, row[records.ID], root.splits[row[records.SPLIT]]
