"""Adding episodes to a store."""

import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from types import TracebackType
from typing import Any, NoReturn, Self

import numpy as np

from replaystore.dataset.dataset import Dataset
from replaystore.dataset.runs import OpenRuns, Receipt, Run, choose_split
from replaystore.dataset.validation import EpisodeInput
from replaystore.errors import (
    InvalidTypeError,
    InvalidValueError,
    ReplayStoreError,
    StaleSnapshotError,
    UnknownNameError,
)
from replaystore.schema import Field
from replaystore.stats import Stats
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.format.documents import encode_user_json
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import check_label
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.store import Store
from replaystore.views import selections, train_statistics

_GROUP_BYTES = 32 << 20
_GROUP_EPISODES = 4096
_REFUSALS = (InvalidValueError, InvalidTypeError, UnknownNameError)

Group = list[tuple[EpisodeInput, StoredEpisode]]


class Writer:
    """Adds episodes to a store. Get one from `rs.create` or `rs.append`.

    Each call is a commit: once it returns, every reader can see the change, and a crash cannot undo it. Any number of
    writers, in any processes of one machine, may share a store.
    """

    def __init__(self, store: Store, dtypes: dict[str, str]) -> None:
        self._store = store
        self._declared = StoreOptions(dtypes=dtypes)  # beyond the store's own: floats may be rounded to these too
        self._latest: Dataset | None = None
        self._closed = False
        self._open_runs = OpenRuns()
        self._unfinished: dict[Callable[[BaseException | None], None], None] = {}  # ends each open recording, in order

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
        offered = EpisodeInput(fields, copy=False)
        self._add([offered])
        return offered.receipt.planned_id

    def add_episodes(self, episodes: Iterable[Mapping[str, Any]]) -> list[int]:
        """Add dicts of `add_episode`'s arguments, many to a commit, and return their ids.

        If one is refused, or the iterable raises, the episodes before it are committed and the rest are not.
        """
        if isinstance(episodes, Mapping) or not isinstance(episodes, Iterable):
            raise InvalidTypeError("add_episodes takes a list of episodes. For one, use add_episode(**episode).")
        known, size = self._open_store().root.fields, 0
        receipts: list[Receipt] = []
        options = self._store.root.options
        if isinstance(episodes, Dataset):  # without a last observation, row counts would not tell its kinds
            options = replace(options, state_fields=[f.name for f in episodes.fields.values() if f.kind == "state"])
        group: Group = []
        try:
            try:
                for given in episodes:
                    offered = EpisodeInput(given, copy=True)  # a generator may reuse its buffers
                    known = known or offered.fields(options, self._declared)
                    pair = offered, offered.conform(known, self._rounded())
                    receipts.append(offered.receipt)
                    if any(rows.large for rows in offered.rows.values()):  # its source may close at the next episode
                        self._drain(group, known)
                        self._commit([pair], known)
                        continue
                    group.append(pair)
                    size += sum(rows.nbytes for rows in offered.rows.values())
                    if size >= _GROUP_BYTES or len(group) >= _GROUP_EPISODES:
                        self._drain(group, known)
                        size = 0
                self._drain(group, known)
            finally:
                self._drain(group, known)  # what an error or an interrupt left: an iterator cannot give it again
            return [receipt.planned_id for receipt in receipts]
        except BaseException as error:
            count = sum(receipt.id is not None for receipt in receipts)
            error.add_note(f"add_episodes committed the {count} episodes before this.")
            raise

    def _add(self, offers: list[EpisodeInput]) -> None:
        """Commit episodes together. If one is refused, its receipt says so, and those before it are committed."""
        known = self._open_store().root.fields
        if not known:
            for name in sorted(offers[0].names & {"done", "dones", "terminal", "terminals"}):
                message = f"{name!r} is stored like any field. Only terminated= says how an episode ended."
                warnings.warn(message, stacklevel=3)
        group: Group = []
        try:
            for offered in offers:
                known = known or offered.fields(self._store.root.options, self._declared)
                group.append((offered, offered.conform(known, self._rounded())))
        except _REFUSALS:
            self._commit(group, known)
            offers[len(group)].receipt.refused = True
            raise
        self._commit(group, known)

    def _drain(self, group: Group, fields: dict[str, Field]) -> None:
        """Commit a group and empty it. After an interrupt it is left as it is, and may be drained again."""
        try:
            self._commit([pair for pair in group if pair[0].receipt.id is None], fields)
        except ReplayStoreError:
            group.clear()
            raise
        group.clear()

    def _commit(self, group: Group, fields: dict[str, Field]) -> None:
        """Commit all of a group, or those before the episode that is refused."""
        if not group:
            return
        try:
            self._commit_whole(group, fields)
        except _REFUSALS:
            offers = [offered for offered, _ in group]
            before = list(itertools.takewhile(lambda offered: not offered.receipt.refused, offers))
            if len(before) < len(group):  # conform them again: the blocks of a large array can be read only once
                self._commit([(offered, offered.conform(fields, self._rounded())) for offered in before], fields)
            raise

    def _commit_whole(self, group: Group, fields: dict[str, Field]) -> None:
        with self._open_store().commit() as commit:
            options = commit.root.options
            if not commit.root.fields:
                declared = {name: f.dtype.name for name, f in fields.items() if self._declared.declared_dtype(name)}
                commit.root = replace(commit.root, options=replace(options, dtypes=declared | options.dtypes))
                commit.set_fields(list(fields.values()))
            is_outdated = commit.root.fields != fields  # another writer's first episode came first
            for offered, episode in group:
                receipt = offered.receipt
                receipt.planned_id = commit.next_id
                receipt.published = commit.published
                run = receipt.run or self._run_of(offered)
                split = choose_split(run, offered.split, offered.resumed, commit.next_id, options)
                try:
                    stored = offered.conform(commit.root.fields, self._rounded()) if is_outdated else episode
                    commit.add(stored, commit.next_id, split)
                except _REFUSALS:
                    receipt.refused = True
                    raise
                if receipt.run is None and not offered.terminated:
                    self._open_runs.leave_open(offered.observation_hash(last=True), run)

    def _run_of(self, offered: EpisodeInput) -> Run:
        return self._open_runs.find(offered.observation_hash(last=False)) if offered.resumed else Run()

    def _rounded(self) -> StoreOptions:
        options = self._store.root.options
        return replace(options, dtypes=self._declared.dtypes | options.dtypes) if self._declared.dtypes else options

    def _declare(self, dtypes: Mapping[str, Any]) -> None:
        """Declare dtypes for a store that has no episode yet. The user's own `dtypes` go first."""
        if not self._store.root.fields:
            given = StoreOptions.checked({"dtypes": dtypes}).dtypes
            new = {name: dtype for name, dtype in given.items() if not self._rounded().declared_dtype(name)}
            self._declared = StoreOptions(dtypes=new | self._declared.dtypes)

    def delete(self, ids: Iterable[int] | int) -> None:
        """Take episodes out of later versions, all or none. Their bytes stay until `save` makes a compact copy."""
        ids = list(ids) if isinstance(ids, Iterator) else ids  # before taking the lock
        with self._open_store().commit() as commit:
            spans = self.dataset()._view.spans
            doomed = spans[np.unique(selections.positions_of_ids(spans, ids))]
            if len(doomed):
                commit.delete(doomed.rows, doomed.ids)

    def save_stats(self, name: str, stats: Stats) -> None:
        """Keep statistics with the data, for `data.stored_stats(name)`. A name is used once, so they never change."""
        check_label("The name of statistics", name)
        if not isinstance(stats, Stats):
            raise InvalidTypeError(f"save_stats takes a Stats, such as data.stats(), not {type(stats).__name__}.")
        with self._open_store().commit() as commit:
            if name == "train" or name in commit.root.statistics:
                raise InvalidValueError(f"The store already has statistics named {name!r}. Choose another name.")
            if not commit.root.fields:
                raise InvalidValueError("The store has no episodes yet. Add one before saving statistics.")
            commit.save_statistics(name, json.dumps(stats.to_dict(), separators=(",", ":")).encode())

    def update_attrs(self, attrs: Mapping[str, Any]) -> None:
        """Set these keys of `data.attrs`, and leave the others."""
        new = checked_attrs(attrs)
        with self._open_store().commit() as commit:
            commit.set_attrs(checked_attrs(commit.root.attrs | new))

    def dataset(self) -> Dataset:
        """What is committed now, by any writer."""
        self._latest = (
            self._latest.refresh() if self._latest is not None else Dataset._of(Snapshot.open(self._store.folder))
        )
        return self._latest

    def close(self) -> None:
        """Bring the stored statistics, and what other Zarr tools read, up to date. No episode depends on it."""
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        with ExitStack() as steps:  # all of them run, the last added first, even if one fails
            steps.callback(self._close, statistics=error is None)  # after Ctrl-C nobody wants to wait for a cache
            for finish in reversed(self._unfinished if self._store.usable else {}):
                steps.callback(finish, error)

    def _close(self, statistics: bool) -> None:
        if self._unfinished and self._store.usable:
            return  # storing a recording's last steps was interrupted, and closing again must still be able to
        was_open, self._closed = not self._closed, True
        if was_open and self._store.usable:
            self._store.tidy()
            try:
                if statistics:
                    train_statistics.update_cache(self._store, self.dataset()._view.snapshot)
            except StaleSnapshotError:
                pass  # another writer has moved the ring on, and will do this when it closes
        self._latest = None

    def _open_store(self) -> Store:
        if self._closed:
            raise InvalidValueError(f"This writer is closed. Add more with rs.append({self.path!r}).")
        return self._store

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
        return f"<Writer {self.path!r}, {'closed' if self._closed else f'next id {self._store.root.next_id}'}>"


def checked_attrs(attrs: Mapping[str, Any] | None) -> dict[str, Any]:
    given = dict(attrs) if isinstance(attrs, Mapping) else attrs
    plain: dict[str, Any] = json.loads(encode_user_json("attrs", {} if given is None else given, finite=True))
    return plain
