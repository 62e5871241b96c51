"""Committing a take from its spool exactly once, and recovering the takes that no recorder holds any more.

A commit lists its take's id in the root, where it stays until the spool is gone. So whoever finds a spool can tell
whether it is in the store, even if the episode was deleted or evicted since.
"""

import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from replaystore._arrays import Array
from replaystore._caller import warn
from replaystore._messages import advice, counted
from replaystore._nesting import nest
from replaystore.dataset.runs import Receipt
from replaystore.dataset.validation import EpisodeInput, cast
from replaystore.errors import AlreadyExistsError, InvalidValueError
from replaystore.storage.commit import Commit
from replaystore.storage.format.field_edits import FieldEdit
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Root
from replaystore.storage.media.clips import frame_rate
from replaystore.storage.sources.folder import Folder
from replaystore.storage.spool.files import SpoolFile, list_takes, open_if_abandoned, spool_path
from replaystore.storage.spool.reading import SpooledArray, SpooledTake
from replaystore.storage.store import Store, staged
from replaystore.storage.system import disk
from replaystore.views.view import View

Dtypes = Iterable[tuple[str, np.dtype[Any]]]  # each with the name of a field


class Core(Protocol):
    """What this module needs of a `WriterCore`."""

    store: Store

    def __init__(self, store: Store, dtypes: dict[str, str]) -> None: ...

    def add(self, inputs: list[EpisodeInput]) -> None: ...

    def options(self) -> StoreOptions: ...


class SetAsideError(InvalidValueError):
    """The store refused a take, which is now in a store of its own."""


class _AlreadyCommittedError(Exception):
    pass


class _DroppedFieldError(InvalidValueError):
    pass


class _Converted:
    """A spooled array in one dtype, for `EpisodeInput`."""

    def __init__(self, rows: SpooledArray, dtype: np.dtype[Any]) -> None:
        self._rows = rows
        self.shape = rows.shape
        self.dtype = dtype

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        return self._rows.read(start, stop, lambda block: cast(self._rows.field.name, block, self.dtype, False))


def commit_take(core: Core, spool: SpoolFile, take: SpooledTake, *, is_own: bool, others: Dtypes = ()) -> int | None:
    """Commit the take and return its id, or None if that was done before. The caller then removes the spool.

    Its fields follow the renames that the store has had since the take began.

    Args:
        is_own: whether the caller recorded it. Otherwise a spool that is gone was committed by another process.
        others: dtypes that a store's first episode must hold too.
    """
    store = core.store
    root = store.root
    location = store.folder.location

    def claim(commit: Commit) -> None:
        if spool.take in commit.root.takes or not (is_own or os.path.lexists(spool.path)):
            raise _AlreadyCommittedError
        if len(commit.root.field_edits) != len(root.field_edits):
            raise InvalidValueError("Another writer has edited the store's fields.")
        kept = [other for other in commit.root.takes if os.path.lexists(spool_path(location, other))]
        if store.durable and len(kept) < len(commit.root.takes):
            disk.sync_path(os.path.dirname(location))  # or a power cut could bring back a spool that is not listed
        commit.root = replace(commit.root, takes=(*kept, spool.take))

    if spool.take in root.takes:
        return None
    if take.store_id != root.id:
        raise _set_aside(core, spool, take, "It was recorded for another store at this path.")
    wider = [] if root.fields else [pair for pair in others if not core.options().declared_dtype(pair[0])]
    receipt = Receipt(claim=claim)
    try:
        core.add([_episode(take, root, root.field_edits[take.field_edits :], wider, receipt)])
    except _AlreadyCommittedError:
        return None
    except InvalidValueError as error:
        if len(store.root.field_edits) != len(root.field_edits):
            return commit_take(core, spool, take, is_own=is_own, others=others)
        if not (receipt.refused or isinstance(error, _DroppedFieldError)):
            raise
        raise _set_aside(core, spool, take, str(error)) from error
    return receipt.id


def _episode(
    take: SpooledTake, root: Root, edits: Sequence[FieldEdit], wider: Dtypes, receipt: Receipt | None
) -> EpisodeInput:
    columns: dict[str, Any] = dict(take.encoded_rows(frame_rate(root.attrs.get("fps"))))
    for name, rows in take.arrays.items():
        columns[name] = _Converted(
            rows, np.result_type(rows.dtype, *(dtype for other, dtype in wider if other == name))
        )
    columns = {_name_after(edits, name): rows for name, rows in columns.items()}
    labels = take.labels if take.is_finished else take.labels | {"metadata": cut_metadata(take.labels["metadata"])}
    return EpisodeInput(nest(columns) | labels, copy=False, receipt=receipt)


def _name_after(edits: Sequence[FieldEdit], name: str) -> str:
    """A dropped field is refused, even if its name is in use again: the new field holds other values."""
    for edit in edits:
        new = edit.names.get(name, name)
        if new is None:
            raise _DroppedFieldError(f"It was recorded before version {edit.commit}, which {edit.describe()}.")
        name = new
    return name


def cut_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """The metadata of a take that was cut off."""
    return metadata | {"recovered": True}


def _set_aside(core: Core, spool: SpoolFile, take: SpooledTake, reason: str) -> SetAsideError:
    """Write a refused take to a store of its own, and return the error that says so."""
    path = f"{core.store.folder.location}.refused-{spool.take[-8:]}"
    with suppress(AlreadyExistsError), staged(path) as scratch:  # it exists if an earlier recovery got this far
        store = Store(Folder(scratch), False, Root(StoreOptions(), {}), exist_ok=False)
        type(core)(store, {}).add([_episode(take, core.store.root, (), (), None)])
        store.tidy()
    return SetAsideError(f"{reason} What was refused is not lost: open it with rs.open, at {path}.")


def recover(core: Core) -> list[int]:
    """See `Writer.recover`."""
    location = core.store.folder.location
    ids = []
    for name in list_takes(location):
        try:
            with open_if_abandoned(location, name) as spool:
                if spool is not None and (episode_id := _recover_one(core, spool)) is not None:
                    ids.append(episode_id)
        except (InvalidValueError, OSError) as error:
            if not core.store.usable:
                error.add_note(f"Before this, {counted(len(ids), 'take')} had been recovered. The others are kept.")
                raise
            warn(f"Could not recover {spool_path(location, name)}, which is left as it is: {error}")
    return ids


def _recover_one(core: Core, spool: SpoolFile) -> int | None:
    take = SpooledTake(spool)
    episode_id = None
    messages = []
    try:
        episode_id = commit_take(core, spool, take, is_own=False) if take.steps else None
    except SetAsideError as error:
        messages.append(f"The store refused the take in {spool.path}. {error}")
    if take.damage is None:
        disk.remove(spool.path)
    else:
        with suppress(FileNotFoundError):
            os.rename(spool.path, spool.path + ".damaged")
        messages.append(
            f"Only {counted(take.steps, 'step')} of a take could be read: {take.damage}. After a power cut, that is "
            f"where the take ended. The file is kept as {spool.path}.damaged, and may be deleted."
        )
    for message in messages:
        warn(message)
    return episode_id


def count_abandoned_takes(location: str, root: Root) -> int:
    return sum(_is_abandoned(location, name) for name in list_takes(location) if name not in root.takes)


def warn_of_takes_left_out(view: View) -> None:
    """For whoever inspects or publishes a dataset, and so would not learn that a recording is missing from it."""
    for store in view.snapshot.stores:
        if not store.source.remote:
            warn_of_abandoned_takes(store.source.location, store.root)


def warn_of_abandoned_takes(location: str, root: Root) -> None:
    if count := count_abandoned_takes(location, root):
        warn(f"{location} has {counted(count, 'take')} that a recording left uncommitted. {how_to_recover(location)}")


def _is_abandoned(location: str, name: str) -> bool:
    try:
        with open_if_abandoned(location, name) as spool:
            return spool is not None and os.fstat(spool.file.fileno()).st_size > 0
    except OSError:  # recovering it will say what is wrong
        return True


def how_to_recover(location: str) -> str:
    command = f"replaystore recover {shlex.quote(location)}"
    return advice(
        python=f"To store what was recorded, call writer.recover(), or run: {command}", command=f"Run: {command}"
    )
