"""Gathers the short episodes of `add_episodes` into arrays, with as little Python for each as the checks allow."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._nesting import flatten
from replaystore.dataset.bulk import EpisodeArrays
from replaystore.dataset.runs import Receipt
from replaystore.dataset.validation import cast, may_round
from replaystore.errors import ReplayStoreError
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.format import records
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import MAX_SPLITS, Root
from replaystore.views.view import encode_metadata

_BOOLS = (bool, np.bool_)
# Conversions that change no value, whatever the values are.
_WIDENINGS = {(np.dtype(narrow), np.dtype(wide)) for narrow, wide in ("ef", "ed", "fd", "il", "id")}


class EpisodeBuffer:
    """Copies of the episodes for one commit, to a store that has fields, of which none is encoded.

    It takes only episodes that the commit cannot refuse, and each with one `append`, which an interrupt cannot split.
    """

    def __init__(self, root: Root, options: StoreOptions) -> None:
        self.receipt = Receipt()
        self.size = 0
        self._fields = root.fields
        self._options = options
        self._expected = [(f.name, f.dtype, f.shape, int(f.kind == "state")) for f in root.fields.values()]
        self._is_nested = any("/" in name for name in root.fields)
        self._splits: dict[str | None, int] = {None: -1} | {name: k for k, name in enumerate(root.splits)}
        self.episodes: list[tuple[Any, ...]] = []  # steps, flags, split, metadata, and the bytes of each field

    def take_plain(self, episode: Any) -> bool:
        """Take a dict of small NumPy arrays with all their rows. Anything else, right or wrong, is left alone."""
        if type(episode) is not dict:
            return False
        values = episode.copy()
        terminated = values.pop("terminated", False)
        resumed = values.pop("resumed", False)
        split = values.pop("split", None)
        metadata = values.pop("metadata", None)
        if type(terminated) not in _BOOLS or type(resumed) not in _BOOLS:
            return False
        if split is not None and (type(split) is not str or split not in self._splits):
            return False
        if self._is_nested:
            values = flatten(values)
        if len(values) != len(self._expected):
            return False
        steps = 0
        parts = []
        for name, dtype, shape, extra_rows in self._expected:
            rows = values.get(name)
            if type(rows) is not np.ndarray or not rows.ndim or rows.nbytes > BLOCK_BYTES:
                return False
            steps = steps or len(rows) - extra_rows
            if steps < 1 or rows.shape != (steps + extra_rows, *shape):
                return False
            if rows.dtype != dtype:
                if rows.dtype.kind not in "biuf" or rows.itemsize > 8:
                    return False
                is_wider = (rows.dtype, dtype) in _WIDENINGS
                rows = rows.astype(dtype) if is_wider else cast(name, rows, dtype, may_round(name, self._options))
            parts.append(rows.tobytes())
        flags = (records.TERMINATED if terminated else 0) | (records.RESUMED if resumed else 0)
        self._add(steps, flags, split, b"" if metadata is None else encode_metadata(metadata), parts)
        return True

    def take_stored(self, episode: StoredEpisode, split: str | None) -> bool:
        """Take an episode that `load_small` gave, unless the store has no room for its split."""
        if split not in self._splits:
            if len(self._splits) > MAX_SPLITS:
                return False
            self._splits[split] = len(self._splits) - 1
        parts = [b"".join(np.asarray(rows).data for rows in episode.blocks[name]) for name in self._fields]
        self._add(episode.steps, episode.flags, split, episode.metadata, parts)
        return True

    def _add(self, steps: int, flags: int, split: str | None, metadata: bytes, parts: list[bytes]) -> None:
        self.episodes.append((steps, flags, self._splits[split], metadata, *parts))
        self.size += sum(map(len, parts), len(metadata))

    def drain(self, add_arrays: Callable[[EpisodeArrays], Ints]) -> None:
        """Commit the episodes. After an interrupt this may be called again."""
        if self.episodes and not self.receipt.published:
            self.receipt.count = len(self.episodes)
            try:
                self.receipt.planned_id = int(add_arrays(self._arrays())[0])
            except ReplayStoreError:
                self.episodes = []
                raise

    def _arrays(self) -> EpisodeArrays:
        steps, flags, splits, metadata, *columns = zip(*self.episodes, strict=True)
        rows: dict[str, Array] = {}
        for (name, field), parts in zip(self._fields.items(), columns, strict=True):
            rows[name] = np.frombuffer(b"".join(parts), field.dtype).reshape(-1, *field.shape)
        names = [name for name in self._splits if name is not None]
        lengths = np.array(steps)
        published = self.receipt.published
        return EpisodeArrays(rows, lengths, np.array(flags), np.array(splits), names, None, metadata, published)
