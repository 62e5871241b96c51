"""Gathering the episodes of `add_episodes`, so that many share a commit."""

from typing import Any

from replaystore.dataset.buffering import EpisodeBuffer
from replaystore.dataset.core import Group, WriterCore
from replaystore.dataset.editing import refuse_outdated
from replaystore.dataset.moving import load_small
from replaystore.dataset.runs import Receipt
from replaystore.dataset.validation import EpisodeInput
from replaystore.schema import Field, is_encoded
from replaystore.storage.format.options import StoreOptions

_GROUP_BYTES = 32 << 20
_GROUP_EPISODES = 4096
_BUFFER_EPISODES = 16384
_FIRST_GROUP_EPISODES = 128  # once they have fixed a new store's fields, the rest can go through a buffer


class Grouping:
    """The episodes of one call of `add_episodes`. They wait in a buffer if the store allows one, or in a group."""

    def __init__(self, core: WriterCore, options: StoreOptions) -> None:
        self._core = core
        self._options = options  # from which a new store's fields are chosen
        self._fields: dict[str, Field] = {}
        self._receipts: list[Receipt] = []
        self._group: Group = []
        self._size = 0
        self._buffer: EpisodeBuffer | None = None
        self._start_group()

    def committed(self) -> list[Receipt]:
        return [receipt for receipt in self._receipts if receipt.id is not None]

    def add(self, episode: Any) -> None:
        if self._buffer is None or not self._buffer.take_plain(episode):
            self._check_and_add(episode)
        if self._buffer is not None:
            is_full = self._buffer.size >= _GROUP_BYTES or len(self._buffer.episodes) >= _BUFFER_EPISODES
        else:
            limit = _GROUP_EPISODES if self._core.store.root.fields else _FIRST_GROUP_EPISODES
            is_full = self._size >= _GROUP_BYTES or len(self._group) >= limit
        if is_full:
            self.drain()
            self._start_group()

    def _check_and_add(self, episode: Any) -> None:
        core = self._core
        given = EpisodeInput(episode, copy=True)  # a generator may reuse its buffers
        self._fields = self._fields or given.fields(self._options, core.declared)
        refuse_outdated(given.paths, core.store.root)
        stored = given.conform(self._fields, core.options())
        small = load_small(stored)
        if small is not None and self._buffer is None:
            self._receipts.append(given.receipt)
            self._group.append((given, small[0]))
            self._size += small[1]
        elif small is None or self._buffer is None or not self._buffer.take_stored(small[0], given.split):
            self.drain()  # commit it now: the source of a large episode may close at the next one
            self._receipts.append(given.receipt)
            core.commit_group([(given, stored)], self._fields)
            self._start_group()

    def drain(self) -> None:
        """Commit the episodes that wait. After an interrupt this may be called again."""
        if self._buffer is not None:
            self._buffer.drain(self._core.add_arrays)
        self._core.drain(self._group, self._fields)

    def _start_group(self) -> None:
        root = self._core.store.root
        self._fields = root.fields
        self._size = 0
        if root.fields and not any(map(is_encoded, root.fields.values())):
            buffer = EpisodeBuffer(root, self._core.options())
            self._receipts.append(buffer.receipt)
            self._buffer = buffer
