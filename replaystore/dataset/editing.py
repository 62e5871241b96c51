"""The methods of `Writer` that correct what a store already holds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore._caller import warn
from replaystore._nesting import expand
from replaystore.dataset.dataset import Dataset, view_of
from replaystore.dataset.new_fields import add_field, check_name
from replaystore.errors import InvalidValueError, UnknownNameError
from replaystore.storage import amending
from replaystore.storage.format import records
from replaystore.storage.format.lossy import Jpeg, Video
from replaystore.storage.format.root import Root, check_label
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.store import Store
from replaystore.times import TIME_FIELD_ATTRIBUTE
from replaystore.views.selections import checked_integers
from replaystore.views.view import encode_metadata, parse_metadata


class Editor(ABC):
    """Each edit is one commit. It keeps ids, writes only what changed, and leaves earlier versions readable."""

    _latest: Dataset | None = None
    _edited: Snapshot | None = None  # unlike a dataset, it catches up with an edit without listing every episode

    @abstractmethod
    def _open_store(self) -> Store: ...

    @abstractmethod
    def _store_to_edit(self) -> Store:
        """The store, once it has every episode that this writer's recorders have finished."""

    def _snapshot(self) -> Snapshot:
        known = [self._edited, None if self._latest is None else view_of(self._latest).snapshot.stores[0]]
        newest = max(filter(None, known), key=lambda snapshot: snapshot.root.commit, default=None)
        self._edited = Snapshot.open(self._open_store().folder, newest)
        return self._edited

    def update(
        self,
        ids: Iterable[int] | int,
        metadata: Mapping[str, Any] | None = None,
        split: str | None = None,
        terminated: bool | None = None,
    ) -> None:
        """Relabel episodes. Each key of `metadata` is set whole, and each episode keeps its others.

        As in `Dataset.table`, "a/b" is a key in a nested dict, unless the episode has a key of that very name.
        """
        wanted = checked_integers("ids", ids)
        if metadata is None and split is None and terminated is None:
            raise InvalidValueError("update needs something to change: metadata=, split= or terminated=.")
        keys = parse_metadata(encode_metadata(dict(metadata) if isinstance(metadata, Mapping) else metadata))
        split = None if split is None else check_label("split", split)
        terminated = None if terminated is None else check.flag("terminated", terminated)
        relabel = (lambda old: encode_metadata(_with_keys(old, keys))) if keys else None
        with self._store_to_edit().commit() as commit:
            snapshot = self._snapshot()
            amending.update(commit, snapshot, _rows_of(snapshot, wanted), relabel, split, terminated)

    def trim(self, ids: Iterable[int] | int, start: int = 0, stop: int | None = None) -> None:
        """Keep only steps [start, stop) of an episode, or of each of several. A negative number counts from the end.

        What is kept is a whole episode: its `t` starts at 0, and it is terminated only if its end was kept.
        The episode is read, and refused if it is damaged. Video needs the `video` extra.
        """
        wanted = checked_integers("ids", ids)
        start = check.integer("start", start, -(2**62))
        stop = None if stop is None else check.integer("stop", stop, -(2**62))
        with self._store_to_edit().commit() as commit:
            snapshot = self._snapshot()
            amending.trim(commit, snapshot, _rows_of(snapshot, wanted), start, stop)

    def add_field(
        self,
        name: str,
        values: Any,
        *,
        fields: str | Iterable[str] | None = None,
        kind: str | None = None,
        compression: str | Video | Jpeg | None = "auto",
    ) -> None:
        """Give every episode a further field. Afterwards, new episodes must have it too.

        Episodes that other writers add meanwhile get it as well. Only a writer that never pauses is made to wait, for
        the last few. If this process is killed, the next writer removes the unfinished field.

        Args:
            values: a function from an episode, such as `data[i]`, to its rows; or a dict of rows by id; or one array
                with the rows of all episodes in order. The function runs on the current `distributed.Client`, or
                else on local threads, and may be called more than once for an episode. The first rows fix the dtype.
            fields: the fields or groups that the function needs. No others are read.
            kind: "state" or "step", where neither the name nor the number of rows can tell.
            compression: as for `rs.create`. Without it nothing is lossy, whatever the store's other fields are.
        """
        store = self._store_to_edit()
        before = self._snapshot().root
        add_field(store, self._snapshot, name, values, fields, kind, compression)
        _warn_of_lost_spaces(before, store.root)

    def drop_field(self, name: str) -> None:
        """Take a field, or a group, out of later versions. Its bytes stay until `save` makes a compact copy."""
        self._rename(name, None)

    def rename_field(self, old: str, new: str) -> None:
        """Rename a field or a group. Its options, column names, space and statistics follow."""
        self._rename(old, check_name(new))

    def _rename(self, old: str, new: str | None) -> None:
        with self._store_to_edit().commit() as commit:
            before = commit.root
            paths = expand([old], before.fields)
            if new != old:
                commit.edit_fields(names={path: new and new + path.removeprefix(old) for path in paths})
        _warn_of_lost_spaces(before, commit.root)
        clock = before.attrs.get(TIME_FIELD_ATTRIBUTE)
        if new not in (None, old) and clock in paths:
            warn(
                f'attrs["{TIME_FIELD_ATTRIBUTE}"] still names {clock!r}, so transitions no longer get a dt. Give the '
                "new name to rs.Transitions as time=, or set it with writer.update_attrs."
            )


def _with_keys(metadata: dict[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which `metadata_value` finds these values. A name with an empty part, such as "/topic", is no path."""
    result = dict(metadata)
    for name, value in keys.items():
        parts = name.split("/")
        *groups, last = [name] if name in result or not all(parts) else parts
        node = result
        for group in groups:
            inner = node.get(group)
            if not isinstance(inner, dict | None):
                raise InvalidValueError(
                    f"{name!r:.80} is a key in a nested dict, but an episode has {inner!r:.60} under {group!r:.80}. "
                    "Nothing was changed."
                )
            node[group] = dict(inner or {})
            node = node[group]
        node[last] = value
    return result


def _rows_of(snapshot: Snapshot, ids: Ints) -> Ints:
    """The table rows of these episodes, ascending and each once."""
    rows = snapshot.written.rows_of(ids)
    unknown = (rows < 0) | np.isin(rows, snapshot.deletions[:, records.DELETED_ROW])
    if unknown.any():
        raise UnknownNameError(
            f"There is no episode with id {ids[unknown][0]} here. It may be deleted or evicted. Nothing was changed."
        )
    return np.unique(rows)


def _warn_of_lost_spaces(before: Root, after: Root) -> None:
    old, new = before.attrs.get("env"), after.attrs.get("env")
    if isinstance(old, dict) and isinstance(new, dict) and (lost := sorted(old.keys() - new.keys())):
        warn(f'attrs["env"] no longer has {" or ".join(lost)}, which would not describe the edited fields.')


def refuse_outdated(paths: Set[str], root: Root) -> None:
    """If an episode has the fields that the store had before an edit, refuse it, and name that edit."""
    if not root.field_edits or paths == root.fields.keys():
        return
    names = set(root.fields)
    for edit in reversed(root.field_edits):
        names = names - {edit.added and edit.added.name, *edit.names.values()} | edit.names.keys()
        if paths == names:
            raise InvalidValueError(
                f"This episode has the fields that the store had before version {edit.commit}, which "
                f"{edit.describe()}. Every episode now needs the fields {', '.join(root.fields)}."
            )
