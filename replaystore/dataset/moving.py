"""Passing episodes from a dataset to a writer, with video and pictures left as the files that they are."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from replaystore._arrays import Array, Bytes
from replaystore._nesting import nest
from replaystore.schema import TEXT
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.storage.columns.encoded.episode import checked, stream_episode
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.format import records
from replaystore.storage.media.index import MemoryBytes
from replaystore.storage.media.rows import EncodedRows
from replaystore.views.view import View, parse_metadata


def undecoded_episodes(view: View) -> Iterator[dict[str, Any]]:
    """As `View.episodes`, but a field of video or pictures is `EncodedRows`."""
    for episode, _, split in view.stored_episodes():
        arrays = {name: _joined(list(blocks)) for name, blocks in episode.blocks.items()}
        if episode.flags & records.NO_LAST_OBSERVATION:
            arrays = {name: _first_rows(rows, episode.steps) for name, rows in arrays.items()}
        yield nest(arrays) | {
            "terminated": bool(episode.flags & records.TERMINATED),
            "resumed": bool(episode.flags & records.RESUMED),
            "split": split,
            "metadata": parse_metadata(episode.metadata),
        }


def _joined(blocks: list[Any]) -> Array | EncodedRows:
    first = blocks[0]
    if not isinstance(first, EncodedRows):
        return np.concatenate(blocks)
    return np.asarray(first) if first.dtype == TEXT else first


def _first_rows(rows: Array | EncodedRows, count: int) -> Array | EncodedRows:
    if len(rows) == count:
        return rows
    return (checked(rows) if isinstance(rows, EncodedRows) else rows)[:count]


def load_small(episode: StoredEpisode) -> tuple[StoredEpisode, int] | None:
    """The episode with all its blocks in memory, and their size; or None if it is too large for that.

    It can then wait for a commit, even if its source is closed or evicted. Damage in the source shows now.
    """
    blocks = dict(episode.blocks)
    size = 0
    for name, given in episode.blocks.items():
        if not isinstance(given, list):
            return None
        rows = given[0]
        if not isinstance(rows, EncodedRows):
            size += sum(block.nbytes for block in given)
            continue
        if (file_bytes := rows.stored_size() + rows.index.nbytes) > BLOCK_BYTES:
            return None
        size += file_bytes
        blocks[name] = [_loaded(rows, name)]
    return episode._replace(blocks=blocks), size


def _loaded(rows: EncodedRows, name: str) -> EncodedRows:
    pieces: list[Bytes] = []
    index, _ = stream_episode([rows], pieces.append)
    files = pieces[0].data if len(pieces) == 1 else b"".join(piece.data for piece in pieces)
    return replace(rows, data=MemoryBytes(files, repr(name)), index=index)
