"""`Writer`, and the `WriterCore` behind it, which checks episodes and commits them."""

import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore._messages import counted
from replaystore.dataset import takes
from replaystore.dataset.buffering import EpisodeBuffer
from replaystore.dataset.bulk import EpisodeArrays, Reservation
from replaystore.dataset.dataset import Dataset, from_snapshot, view_of
from replaystore.dataset.editing import Editor, refuse_outdated
from replaystore.dataset.moving import load_small, undecoded_episodes
from replaystore.dataset.rollouts import RolloutInput
from replaystore.dataset.runs import OpenRuns, Receipt, choose_split
from replaystore.dataset.validation import EpisodeInput
from replaystore.errors import (
    InvalidTypeError,
    InvalidValueError,
    ReplayStoreError,
    StaleSnapshotError,
    UnknownNameError,
)
from replaystore.schema import Field, is_encoded, is_text
from replaystore.stats import Stats
from replaystore.storage.commit import Commit, StoredEpisode, encoded_ahead
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Root, check_label
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.store import Store
from replaystore.views import selections, train_statistics
from replaystore.views.view import checked_attrs

_GROUP_BYTES = 32 << 20
_GROUP_EPISODES = 4096
_BUFFER_EPISODES = 16384
_FIRST_GROUP_EPISODES = 128  # once they have fixed a new store's fields, the rest can go through a buffer
_REFUSALS = (InvalidValueError, InvalidTypeError, UnknownNameError)

Group = list[tuple[EpisodeInput, StoredEpisode]]  # episodes for one commit, each as given and as converted


class WriterCore:
    """The internal interface of a writer, for recorders and jobs. Get one from `core_of(writer)`.

    Attributes:
        store: the store, even after the writer is closed. Use `open_store` to change it.
        declared: dtypes declared to this writer, in addition to those in the store's options.
        default_attrs: set with the store's first episode, where the store has no such attr.
        on_close: callbacks of unfinished recordings, used as an ordered set. Closing the writer calls each with the
            exception that ended its `with` block, or None. A callback removes itself once its episodes are stored.
            It is a plain dict, because an interrupt cannot split a change to one.
        on_failed_close: those of `on_close` that are called even if the store can no longer be written to.
    """

    def __init__(self, store: Store, dtypes: dict[str, str]) -> None:
        self.store = store
        self.declared = StoreOptions(dtypes=dtypes)
        self.default_attrs: dict[str, Any] = {}
        self.on_close: dict[Callable[[BaseException | None], None], None] = {}
        self.on_failed_close: dict[Callable[[BaseException | None], None], None] = {}
        self.closed = False
        self._open_runs = OpenRuns()
        self._reservation = Reservation()

    def open_store(self) -> Store:
        """The store. Raises if the writer is closed."""
        if self.closed:
            raise InvalidValueError(f"This writer is closed. Add more with rs.append({self.store.folder.location!r}).")
        return self.store

    def options(self) -> StoreOptions:
        """The store's options with this writer's declared dtypes. Floats may be rounded to any declared dtype."""
        options = self.store.root.options
        return replace(options, dtypes=self.declared.dtypes | options.dtypes) if self.declared.dtypes else options

    def declare_dtypes(self, dtypes: Mapping[str, Any]) -> None:
        """Declare dtypes for a store that has no episode yet. Earlier declarations, such as the user's, win."""
        if not self.store.root.fields:
            given = StoreOptions.checked({"dtypes": dtypes}).dtypes
            new = {name: dtype for name, dtype in given.items() if not self.options().declared_dtype(name)}
            self.declared = StoreOptions(dtypes=new | self.declared.dtypes)

    def add(self, inputs: list[EpisodeInput]) -> None:
        """Commit episodes together. If one is refused, its receipt says so, and those before it are committed."""
        fields = self.open_store().root.fields
        if not fields:
            _warn_of_endings(inputs[0].names, stacklevel=4)
        group: Group = []
        try:
            for given in inputs:
                fields = fields or given.fields(self.store.root.options, self.declared)
                refuse_outdated(given.paths, self.store.root)
                group.append((given, given.conform(fields, self.options())))
        except _REFUSALS:
            if fields and not group and self.store.reload():  # another writer has edited the fields
                return self.add(inputs)
            self.commit_group(group, fields)
            inputs[len(group)].receipt.refused = True
            raise
        self.commit_group(group, fields)

    def add_arrays(self, episodes: EpisodeArrays) -> Ints:
        """Commit all of these episodes or none, and return their ids."""
        store = self.open_store()
        if not len(episodes.lengths):
            return np.empty(0, np.int64)
        fields = store.root.fields or episodes.fields(store.root.options, self.declared)
        try:
            refuse_outdated(episodes.rows.keys(), store.root)
            stored = episodes.conform(fields, self.options())
        except _REFUSALS:
            if store.reload():  # another writer has edited the fields
                return self.add_arrays(episodes)
            raise
        encoded = stored.encoded(fields, self._root_for_encoding())
        with store.commit() as commit:
            commit.published = episodes.published
            self._set_first_fields(commit, fields, int(stored.steps.mean()))
            if commit.root.fields != fields:  # another writer's first episode, or edit, came first
                refuse_outdated(episodes.rows.keys(), commit.root)
                stored = episodes.conform(commit.root.fields, self.options())
                encoded = stored.encoded(commit.root.fields, commit.root)
            ids = episodes.ids_in(commit)
            self._reservation.use(int(ids.max()))
            commit.add_many(stored, encoded, ids, episodes.split_codes(commit, stored, ids, self._open_runs))
        return ids

    def reserve_ids(self, count: int) -> range:
        """Ids that no other episode will get, for `add_arrays`. This is a commit, so reserve many at a time.

        Closing the writer gives back those above the largest that it has committed, unless later ids were given out.
        """
        with self.open_store().commit() as commit:
            ids = range(commit.next_id, commit.next_id + count)
            commit.next_id = ids.stop
        self._reservation.extend(ids)
        return ids

    def give_back_ids(self) -> None:
        if self._reservation.has_unused():
            with self.store.commit() as commit:
                self._reservation.give_back(commit)

    def drain(self, group: Group, fields: dict[str, Field]) -> None:
        """Commit a group and empty it. After an interrupt the group is unchanged, and may be drained again."""
        try:
            self.commit_group([(given, stored) for given, stored in group if given.receipt.id is None], fields)
        except ReplayStoreError:
            group.clear()
            raise
        group.clear()

    def commit_group(self, group: Group, fields: dict[str, Field]) -> None:
        """Commit all of a group or, if an episode is refused, the episodes before it."""
        if not group:
            return
        try:
            self._commit_all([(given, self._encoded(given, episode, fields)) for given, episode in group], fields)
        except _REFUSALS:
            before = list(itertools.takewhile(lambda given: not given.receipt.refused, [given for given, _ in group]))
            if len(before) < len(group):  # convert them again: the blocks of a large array can be read only once
                self.commit_group([(given, given.conform(fields, self.options())) for given in before], fields)
            raise

    def _root_for_encoding(self) -> Root:
        root = self.store.root
        return root if root.fields else replace(root, attrs=self.default_attrs | root.attrs)

    def _encoded(self, given: EpisodeInput, episode: StoredEpisode, fields: dict[str, Field]) -> StoredEpisode:
        try:
            return encoded_ahead(episode, fields, self._root_for_encoding())
        except _REFUSALS:
            given.receipt.refused = True
            raise

    def _set_first_fields(self, commit: Commit, fields: dict[str, Field], episode_steps: int | None = None) -> None:
        if not commit.root.fields:
            options = commit.root.options
            numeric = {name: f.dtype.name for name, f in fields.items() if not is_text(f)}
            declared = {name: dtype for name, dtype in numeric.items() if self.declared.declared_dtype(name)}
            commit.root = replace(commit.root, options=replace(options, dtypes=declared | options.dtypes))
            commit.set_fields(list(fields.values()), episode_steps)
            commit.set_attrs(self.default_attrs | commit.root.attrs)

    def _commit_all(self, group: Group, fields: dict[str, Field]) -> None:
        with self.open_store().commit() as commit:
            options = commit.root.options
            self._set_first_fields(commit, fields)
            is_outdated = commit.root.fields != fields  # another writer's first episode, or edit, came first
            for given, episode in group:
                receipt = given.receipt
                if receipt.claim is not None:
                    receipt.claim(commit)
                receipt.planned_id = commit.next_id
                receipt.published = commit.published
                needs_run = given.resumed and receipt.run is None
                first = given.observation_hash(commit.root.fields, last=False) if needs_run else None
                run = receipt.run or self._open_runs.find(first)
                split = choose_split(run, given.split, given.resumed, commit.next_id, options)
                try:
                    refuse_outdated(given.paths, commit.root)
                    stored = given.conform(commit.root.fields, self.options()) if is_outdated else episode
                    commit.add(stored, commit.next_id, split)
                except _REFUSALS:
                    receipt.refused = True
                    raise
                if receipt.run is None and not given.terminated:
                    self._open_runs.leave_open(given.observation_hash(commit.root.fields, last=True), run)


def _warn_of_endings(names: Set[str], stacklevel: int) -> None:
    for name in sorted(names & {"done", "dones", "terminal", "terminals"}):
        message = f"{name!r} is stored like any field. Only terminated= says how an episode ended."
        warnings.warn(message, stacklevel=stacklevel)


class _Grouping:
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
            observations: T+1 rows, or T if the last observation was never seen. An array, or a dict of them.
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

        If one is refused, or the iterable raises, the episodes before it are committed and the rest are not.
        Given a dataset, this moves the bytes of its video and pictures, and does not decode them.
        """
        if isinstance(episodes, Mapping) or not isinstance(episodes, Iterable):
            raise InvalidTypeError("add_episodes takes a list of episodes. For one, use add_episode(**episode).")
        core = self._core
        core.open_store().reload()
        options = self._store.root.options
        if isinstance(episodes, Dataset):  # without a last observation, row counts cannot tell states from steps
            options = replace(options, state_fields=[f.name for f in episodes.fields.values() if f.kind == "state"])
            episodes = undecoded_episodes(view_of(episodes))
        grouping = _Grouping(core, options)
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
            _warn_of_endings(fields.keys(), stacklevel=3)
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
        """
        self._core.open_store()
        return takes.recover(self._core)

    def delete(self, ids: Iterable[int] | int) -> None:
        """Remove episodes from later versions, atomically. Their bytes stay until `save` makes a compact copy."""
        ids = list(ids) if isinstance(ids, Iterator) else ids  # before taking the lock
        with self._core.open_store().commit() as commit:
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
