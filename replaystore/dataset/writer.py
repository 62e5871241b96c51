"""`Writer`: the public methods that add episodes to a store."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore._messages import counted
from replaystore.dataset import takes
from replaystore.dataset.core import WriterCore, warn_of_endings
from replaystore.dataset.dataset import Dataset, from_snapshot, view_of
from replaystore.dataset.editing import Editor, refuse_outdated
from replaystore.dataset.grouping import Grouping
from replaystore.dataset.rollouts import RolloutInput
from replaystore.dataset.validation import EpisodeInput
from replaystore.errors import (
    InvalidTypeError,
    InvalidValueError,
    ReplayStoreError,
    StaleSnapshotError,
)
from replaystore.stats import Stats
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import check_label
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.store import Store
from replaystore.views import selections, train_statistics
from replaystore.views.view import checked_attrs


class Writer(Editor):
    """Adds episodes to a store, and edits them. Get one from `rs.create` or `rs.append`.

    Each call is a commit: once it returns, every reader can see the change, and a crash cannot undo it. Any number of
    writers, in any processes of one machine, may share a store.
    """

    def __init__(self, store: Store, dtypes: dict[str, str]) -> None:
        self._store = store
        self._core = WriterCore(store, dtypes)

    def _open_store(self) -> Store:
        return self._core.open_store()

    def _store_to_edit(self) -> Store:
        store = self._core.open_store()
        for commit in list(self._core.before_edit):
            commit()
        return store

    @property
    def path(self) -> str:
        return self._store.folder.location

    def add_episode(
        self,
        /,
        *,
        observations: Any,
        actions: Any = None,
        rewards: Any = None,
        terminated: bool = False,
        resumed: bool = False,
        split: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> int:
        """Commit an episode of T steps, and return its id.

        Args:
            observations: T+1 rows, or T if the last observation was never seen. An array, or a dict of them. A last
                observation that is missing is in no statistics and is never a goal, and `data[i]` gives T rows.
            actions, rewards: T rows.
            terminated: whether the task ended. If not, the episode was truncated.
            resumed: whether it starts in the middle of a longer run. If it starts from the observation that one of
                this writer's truncated episodes ended in, it goes to that episode's split.
            split: a name, instead of the train or val that the id decides.
            metadata: a JSON object of up to 1 MiB.
            fields: step fields of T rows, and state fields of as many as `observations`.

        Anything with a shape, a dtype and slices is copied in blocks, and so may be larger than memory.
        """
        fields.update(observations=observations, actions=actions, rewards=rewards)
        fields.update(terminated=terminated, resumed=resumed, split=split, metadata=metadata)
        given = EpisodeInput(fields, copy=False)
        self._core.add([given])
        return given.receipt.planned_id

    def add_episodes(self, episodes: Iterable[Mapping[str, Any]]) -> list[int]:
        """Add dicts of `add_episode`'s arguments, many to a commit, and return their ids.

        If one is refused, or the iterable raises, the episodes before it are committed and the rest are not. A note
        on the exception says how many. Ctrl-C too commits those already taken, up to 32 MiB, unless you press it again.

        Given a dataset, this moves the bytes of its video and pictures, and does not decode them.
        """
        if isinstance(episodes, Mapping) or not isinstance(episodes, Iterable):
            raise InvalidTypeError("add_episodes takes a list of episodes. For one, use add_episode(**episode).")
        core = self._core
        core.open_store().reload()
        options = self._store.root.options
        if isinstance(episodes, Dataset):  # without a last observation, row counts cannot tell states from steps
            options = replace(options, state_fields=[f.name for f in episodes.fields.values() if f.kind == "state"])
            episodes = view_of(episodes).episodes(decode=False)
        grouping = Grouping(core, options)
        try:
            try:
                for episode in episodes:
                    grouping.add(episode)
                grouping.drain()
            finally:
                grouping.drain()  # what an error or an interrupt left: an iterator cannot repeat it
            return [k for r in grouping.committed() for k in range(r.planned_id, r.planned_id + r.count)]
        except BaseException as error:
            count = sum(receipt.count for receipt in grouping.committed())
            error.add_note(f"add_episodes committed the {count} episodes before this.")
            raise

    def add_rollouts(
        self,
        /,
        *,
        observations: Any,
        actions: Any = None,
        rewards: Any = None,
        lengths: Any = None,
        terminated: Any = False,
        resumed: Any = False,
        split: Any = None,
        metadata: Any = None,
        **fields: Any,
    ) -> Ints:
        """Commit N episodes of up to H steps, all or none, and return their ids. Each is stored as by `add_episode`.

        Args:
            observations: of shape [N, H+1, ...], or [N, H, ...] if the last observations were never seen.
            actions, rewards: of shape [N, H, ...].
            lengths: the steps of each rollout, if not H. The rows after those are padding, and are not stored.
            terminated, resumed, split, metadata: one value for all rollouts, or N values.
            fields: step fields and state fields, with the rollouts first and time second.
        """
        fields.update(observations=observations, actions=actions, rewards=rewards)
        given = RolloutInput(fields, lengths, terminated, resumed, split, metadata)
        self._core.open_store().reload()
        root = self._store.root
        refuse_outdated(given.paths, root)
        if not given.count:
            return np.empty(0, np.int64)
        if not root.fields:
            warn_of_endings(fields.keys(), stacklevel=3)
        return self._core.add_arrays(given.episodes(root.fields, root.options, self._core.declared))

    def set_capacity(
        self, *, keep_episodes: int | None = None, keep_steps: int | None = None, evict: bool = False
    ) -> None:
        """Replace both limits of a ring buffer. A capacity below what it holds now is refused, unless `evict`."""
        new = StoreOptions.checked({"keep_episodes": keep_episodes, "keep_steps": keep_steps})
        evict = check.flag("evict", evict)
        with self._core.open_store().commit() as commit:
            count = commit.set_capacity(new.keep_episodes, new.keep_steps)
            if count and not evict:
                raise InvalidValueError(
                    f"That capacity would evict the oldest {counted(count, 'episode')} for good. "
                    "If you mean that, pass evict=True."
                )

    def recover(self) -> list[int]:
        """Commit the takes that background recorders left behind, oldest first, and return their ids.

        A take that was finished gets its true ending and metadata. Any other is stored as truncated, with
        `"recovered": True` in its metadata. The takes of a recorder that is still running are left alone.

        Of a damaged spool, as after a power cut, the steps before the damage are stored, and the file is kept as
        `*.damaged`. A take that does not fit the store goes to one of its own, `STORE.refused-*`. A spool that cannot
        be read stays where it is. Each of these gives a warning.
        """
        self._core.open_store()
        return takes.recover(self._core)

    def delete(self, ids: Iterable[int] | int) -> None:
        """Remove episodes from later versions, atomically. Their bytes stay until `save` makes a compact copy."""
        ids = list(ids) if isinstance(ids, Iterator) else ids  # before taking the lock
        with self._store_to_edit().commit() as commit:
            spans = view_of(self.dataset()).spans
            deleted = spans[np.unique(selections.positions_of_ids(spans, ids))]
            if len(deleted):
                commit.delete(deleted.rows, deleted.ids)

    def save_stats(self, name: str, stats: Stats) -> None:
        """Keep statistics with the data, for `data.stored_stats(name)`. A name is used once, so they never change."""
        check_label("The name of statistics", name)
        if not isinstance(stats, Stats):
            raise InvalidTypeError(f"save_stats takes a Stats, such as data.stats(), not {type(stats).__name__}.")
        with self._core.open_store().commit() as commit:
            if name == "train" or name in commit.root.statistics:
                raise InvalidValueError(f"The store already has statistics named {name!r}. Choose another name.")
            if not commit.root.fields:
                raise InvalidValueError("The store has no episodes yet. Add one before saving statistics.")
            commit.save_statistics(name, json.dumps(stats.to_dict(), separators=(",", ":")).encode())

    def update_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Set these keys of `data.attrs`, and leave the others."""
        new = checked_attrs(attrs)
        with self._core.open_store().commit() as commit:
            commit.set_attrs(checked_attrs(commit.root.attrs | new))

    def dataset(self) -> Dataset:
        """What is committed now, by any writer."""
        latest = self._latest
        self._latest = from_snapshot(Snapshot.open(self._store.folder)) if latest is None else latest.refresh()
        return self._latest

    def close(self) -> None:
        """Update the cached statistics and the metadata that other Zarr tools read. Episodes are safe without this."""
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        with ExitStack() as steps:  # all of them run, the last added first, even if one fails
            steps.callback(self._close, statistics=error is None)  # after Ctrl-C nobody wants to wait for a cache
            for finish in reversed(self._core.on_close if self._store.usable else self._core.on_failed_close):
                steps.callback(finish, error)

    def _close(self, statistics: bool) -> None:
        if self._core.on_close and self._store.usable:
            return  # storing a recording's last steps was interrupted: stay open, so that close() can try again
        was_open = not self._core.closed
        self._core.closed = True
        if was_open and self._store.usable:
            self._core.give_back_ids()
            self._store.tidy()
            if statistics:
                with suppress(StaleSnapshotError):  # another writer evicted these episodes, and will update the cache
                    train_statistics.update_cache(self._store, *view_of(self.dataset()).snapshot.stores)
        self._latest = None
        self._edited = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._end(error)
        except ReplayStoreError as second:
            if error is None:
                raise
            error.add_note(f"Closing the writer failed too: {second}")

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("A writer stays in its process. Pass writer.path, and call rs.append(path) there.")

    def __repr__(self) -> str:
        state = "closed" if self._core.closed else f"next id {self._store.root.next_id}"
        return f"<Writer {self.path!r}, {state}>"


def core_of(writer: Writer) -> WriterCore:
    """The internal interface of a writer."""
    return writer._core
