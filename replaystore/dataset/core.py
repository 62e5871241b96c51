"""`WriterCore`: the part of a writer that checks episodes and commits them."""

import itertools
import warnings
from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np

from replaystore._arrays import Ints
from replaystore.dataset.bulk import EpisodeArrays, Reservation
from replaystore.dataset.editing import refuse_outdated
from replaystore.dataset.runs import OpenRuns, choose_split
from replaystore.dataset.validation import EpisodeInput
from replaystore.errors import (
    InvalidTypeError,
    InvalidValueError,
    ReplayStoreError,
    UnknownNameError,
)
from replaystore.schema import Field, is_text
from replaystore.storage.commit import Commit, StoredEpisode, encoded_ahead
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Root
from replaystore.storage.store import Store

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
        before_edit: callbacks that commit the finished episodes which recorders are keeping for a group.
        on_failed_close: those of `on_close` that are called even if the store can no longer be written to.
    """

    def __init__(self, store: Store, dtypes: dict[str, str]) -> None:
        self.store = store
        self.declared = StoreOptions(dtypes=dtypes)
        self.default_attrs: dict[str, Any] = {}
        self.on_close: dict[Callable[[BaseException | None], None], None] = {}
        self.on_failed_close: dict[Callable[[BaseException | None], None], None] = {}
        self.before_edit: dict[Callable[[], None], None] = {}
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
            warn_of_endings(inputs[0].names, stacklevel=4)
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

    def keep_id(self, episode_id: int) -> None:
        """Never give back this reserved id, or a smaller one: a batch may have shown it, though it is not committed."""
        self._reservation.use(episode_id)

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


def warn_of_endings(names: Set[str], stacklevel: int) -> None:
    for name in sorted(names & {"done", "dones", "terminal", "terminals"}):
        message = f"{name!r} is stored like any field. Only terminated= says how an episode ended."
        warnings.warn(message, stacklevel=stacklevel)
