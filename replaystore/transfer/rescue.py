"""Copying the episodes of a damaged store that still match their checksums."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from replaystore._arrays import Array
from replaystore.dataset import dataset
from replaystore.dataset.opening import building
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.format import records
from replaystore.storage.integrity.salvage import SalvageColumn
from replaystore.storage.integrity.scan import IntegrityScan, inspect
from replaystore.storage.snapshot import METADATA
from replaystore.storage.sources.locations import Location, as_text, is_url, is_zip
from replaystore.storage.sources.uncached import open_uncached
from replaystore.transfer.copying import add_stored, check_private
from replaystore.transfer.verification import Verification, confirm_findings, findings


def rescue(
    source: Location, target: Location, attrs: dict[str, Any] | None = None, private: bool | None = None
) -> Verification:
    """Write a new store of the sound episodes, with their ids, splits and metadata, and return what was damaged.

    The source is only read, and a URL is read from the server, as `verify` does. The copy appears whole or not at all,
    and never reuses the id of a lost episode.
    """
    text = as_text(target)
    check_private(text, private)
    if is_url(text) or is_zip(text):
        with tempfile.TemporaryDirectory(prefix="replaystore-") as scratch:
            found = rescue(source, os.path.join(scratch, "rescued"))
            dataset.open(os.path.join(scratch, "rescued")).save(target, attrs=attrs, private=private)
        return found
    with open_uncached(source) as opened:
        return _rescue_to_folder(inspect(opened), target, attrs)


def _rescue_to_folder(inspection: IntegrityScan, target: Location, attrs: dict[str, Any] | None) -> Verification:
    root = inspection.root
    options = replace(root.options, keep_episodes=None, keep_steps=None)
    with building(target, attrs=root.attrs | (attrs or {}), **vars(options)) as writer:
        add_stored(writer, root.fields.values(), _sound_episodes(inspection))
        with writer._open_store().commit() as commit:
            commit.next_id = root.next_id
            for name in inspection.statistics:
                commit.save_statistics(name, inspection.saved_statistics(name))
        confirm_findings(inspection)
    return findings(inspection)


def _sound_episodes(inspection: IntegrityScan) -> Iterator[tuple[StoredEpisode, int, str]]:
    def blocks(array: str, episode: int, start: int, count: int, checksum: int) -> Iterator[Array]:
        """A failing disk may answer differently the second time, and the copy's new checksums would hide that."""
        column = SalvageColumn(inspection.columns[array])
        hasher = xxhash.xxh3_64()
        for block in column.blocks(start, start + count):
            hasher.update(block.data)
            yield block
        if count and records.signed(hasher.intdigest()) != checksum:
            key = column.layout.key(start // column.layout.shard_rows)
            raise inspection.source.damaged(key, f"gave other bytes for episode {episode} when it was read again")

    root = inspection.root
    for numbers, rows in inspection.sound_episodes():
        runs = {array: np.transpose(inspection.runs(array, numbers, rows)) for array in (*root.fields, METADATA)}
        for k, row in enumerate(rows.tolist()):
            parts = {array: blocks(array, *places[k].tolist()) for array, places in runs.items()}
            metadata = b"".join(block.data for block in parts.pop(METADATA))
            episode = StoredEpisode(parts, row[records.STEPS], row[records.FLAGS], metadata)
            yield episode, row[records.ID], root.splits[row[records.SPLIT]]
