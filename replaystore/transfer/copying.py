"""Copying episodes in their stored form into another store. Saving, rescuing, merging and building all use this."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from replaystore import _progress
from replaystore._interrupts import contextmanager
from replaystore.schema import Field
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.chunk_reuse import reusing_chunks
from replaystore.storage.columns.encoded.column import EncodedColumn
from replaystore.storage.commit import Commit
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Root
from replaystore.storage.snapshot import Snapshot
from replaystore.storage.sources.folder import Folder
from replaystore.storage.sources.locations import Location, as_text, writable_path
from replaystore.storage.store import Store, staged
from replaystore.transfer.recoding import CopyPlan
from replaystore.views.spans import Spans
from replaystore.views.train_statistics import update_cache
from replaystore.views.view import EpisodeEntry, View

_EPISODES_PER_COMMIT = 1 << 14


@reusing_chunks
def add_to_commit(commit: Commit, fields: Collection[Field], entries: Iterable[EpisodeEntry]) -> int:
    """Add episodes with the given ids and splits, and return their count. A store without fields gets `fields`."""
    if fields and not commit.root.fields:
        commit.set_fields(list(fields))
    count = 0
    for episode, episode_id, split in entries:
        commit.add(episode, episode_id, split)
        count += 1
    return count


def add_stored(store: Store, fields: Collection[Field], entries: Iterable[EpisodeEntry]) -> None:
    """`add_to_commit` for any number of episodes. It makes several commits, since a commit's records are in memory."""
    remaining = iter(entries)
    count = _EPISODES_PER_COMMIT
    while count == _EPISODES_PER_COMMIT:
        with store.commit() as commit:
            count = add_to_commit(commit, fields, itertools.islice(remaining, _EPISODES_PER_COMMIT))


def copy_view(plan: CopyPlan, store: Store, parts: list[Spans]) -> None:
    """Add the `parts` of the plan's view that `store` lacks, committing after each, and finish the copy."""

    def entries(part: Spans) -> Iterator[EpisodeEntry]:
        for entry in plan.episodes(part):
            yield entry
            advance(1)

    with _progress.task("Copying episodes", sum(map(len, parts))) as advance:
        for part in parts:
            add_stored(store, plan.fields.values(), entries(part))
    finish_copy(store, plan.view.next_id, plan.view.statistics_names, plan.statistics)


def moved_row_bytes(view: View) -> float:
    """About how many bytes a copy handles for each step. An encoded field counts with its files, not its pixels."""

    def size(column: Column) -> float:
        if isinstance(column, EncodedColumn):
            files = (column.data.end - column.data.first) / max(column.index.end - column.index.first, 1)
            return files + column.index.row_bytes
        return column.row_bytes

    return sum(max(map(size, view.column(name).parts)) for name in view.fields)


def without_ring(options: StoreOptions) -> StoreOptions:
    """The options of a copy: the copy of a ring buffer is an ordinary store."""
    return replace(options, keep_episodes=None, keep_steps=None)


@contextmanager
def staged_copy(path: Location, options: StoreOptions, attrs: dict[str, Any]) -> Iterator[Store]:
    """An empty store for a copy. It appears at `path`, synced, only if the block ends without an error."""
    with staged(writable_path(path)) as folder:
        yield Store(Folder(folder, syncs_later=True), False, Root(without_ring(options), attrs), exist_ok=False)


def open_copy(folder: Location) -> View:
    return View.of_snapshot(Snapshot.open(Folder(as_text(folder))))


def finish_copy(store: Store, next_id: int, statistics: Iterable[str], read_statistics: Callable[[str], bytes]) -> None:
    """Take over the source's next id and saved statistics, then update the files that a closing writer updates."""
    with store.commit() as commit:
        commit.next_id = next_id
        for name in statistics:
            if name not in commit.root.statistics:  # a resumed copy may have them already
                commit.save_statistics(name, read_statistics(name))
    store.tidy()
    update_cache(store, Snapshot.open(store.folder))
