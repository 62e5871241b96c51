"""Holding an episode in memory until its commit, with video and pictures left as the files that they are."""

from dataclasses import replace

from replaystore._arrays import Bytes
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.storage.columns.encoded.episode import stream_episode
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.media.index import MemoryBytes
from replaystore.storage.media.rows import EncodedRows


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
