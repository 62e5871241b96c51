"""The tasks of a job: writing a part as a store of its own, and adding episodes to the store that is being built.

A task may be killed at any point, or run twice. So a part is written to a new folder each time, and is added in
a single commit.
"""

import itertools
import os
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Ints
from replaystore.dataset import Dataset, open, view_of
from replaystore.dataset.runs import OpenRuns, Run, choose_split
from replaystore.dataset.validation import EpisodeInput
from replaystore.errors import InvalidValueError, NotFoundError, StorageError
from replaystore.schema import Field, is_encoded
from replaystore.storage.columns.chunk_reuse import reusing_chunks
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Root
from replaystore.storage.sources.folder import Folder
from replaystore.storage.store import Store
from replaystore.transfer.copying import add_stored, add_to_commit, moved_row_bytes, without_ring
from replaystore.views.splits import split_of
from replaystore.views.view import EpisodeEntry, View

_PART_BYTES = 256 << 20  # before zstd
_PART_EPISODES = 1 << 16
_UNDECIDED = "decided by the final id"  # the split of an episode in a part, if none was given

# The id that an episode must keep, and the episode. Further episodes with the same id are pieces, and get new ids.
NumberedEpisode = tuple[int, Any]
Part = Callable[[], Iterable[Mapping[str, Any] | NumberedEpisode]]


class Link(NamedTuple):
    """What connects an episode of a part to its run: hashes of its first and last observations."""

    episode_id: int  # within the part: see `Job.final_id`
    first: int | None  # None unless the episode is resumed
    last: int | None  # None if the episode terminated
    given: str | None  # the split that the episode was given
    is_piece: bool  # whether it was cut from the same episode as the one before


class WrittenPart(NamedTuple):
    path: str
    fields: dict[str, Field]
    episodes: int
    steps: int
    new_ids: int  # how many of its episodes have no id of their own
    links: list[Link]
    result: Any  # what the part's generator returned


@dataclass(frozen=True)
class Job:
    """Parts are written in `scratch`, and the first becomes the store at `target`. See `build` for the rest."""

    scratch: str
    target: str
    options: StoreOptions
    attrs: dict[str, Any]
    next_id: int | None
    like: dict[str, Field]

    def final_id(self, episode_id: int, given_before: int) -> int:
        """Each part gives out the same new ids. They are moved past those that the parts before it have given."""
        return episode_id + given_before if episode_id >= (self.next_id or 0) else episode_id

    def attempt(self, part: Part, first: bool, fields: dict[str, Field]) -> WrittenPart | None:
        """`write`, but return None for a refused episode if the fields were a guess: it may fit the real fields."""
        try:
            return self.write(part, first, fields)
        except InvalidValueError:
            if first or fields:
                raise
            return None

    @reusing_chunks
    def write(self, part: Part, first: bool, fields: dict[str, Field]) -> WrittenPart:
        """Write a part with these fields or, if there are none yet, with those of its own first episode."""
        _require_shared(self.scratch)
        path = os.path.join(self.scratch, uuid.uuid4().hex)
        os.mkdir(path)  # the first part becomes the store, so it must not be private, as a temporary folder is
        options = self.options if first else without_ring(self.options)
        attrs = {key: value for key, value in self.attrs.items() if first or key == "fps"}  # clips play at that rate
        store = Store(Folder(path, syncs_later=first), False, Root(options, attrs), exist_ok=False)
        fields = dict(fields)
        results: list[Any] = []
        links: list[Link] = []

        def episodes() -> Generator[Any, None, None]:
            source: Any = part()
            results.append((yield from source))

        with closing(episodes()) as given:  # so that an error leaves none of the part's files open
            entries = self._entries(given, fields, first, links)
            head = list(itertools.islice(entries, 1))  # fills `fields`, if it is empty
            add_stored(store, fields.values(), itertools.chain(head, entries))
        new_ids = sum(link.episode_id >= (self.next_id or 0) for link in links)
        return WrittenPart(path, fields, store.root.end.episodes, store.root.end.steps, new_ids, links, results[0])

    def _entries(
        self, episodes: Iterator[Any], fields: dict[str, Field], first: bool, links: list[Link]
    ) -> Iterator[EpisodeEntry]:
        """Check and convert a part's episodes. This fills `fields` from the first episode, and appends to `links`."""
        runs = OpenRuns()
        run = Run()
        new_ids = itertools.count(self.next_id or 0)
        previous_id = None
        for given in episodes:
            _require_shared(self.scratch)  # a job that fails elsewhere removes the folder, which stops this task
            source_id, given = (None, given) if self.next_id is None else given
            is_piece = source_id is not None and source_id == previous_id
            episode_id = next(new_ids) if source_id is None or is_piece else source_id
            previous_id = source_id
            try:
                episode_input = EpisodeInput(given, copy=True, like=self.like)
                fields.update(fields or self._fields_of(episode_input))
                episode = episode_input.conform(fields, self.options)
            except InvalidValueError as error:
                if source_id is not None:
                    raise type(error)(f"In what was made of episode {source_id}: {error}") from None
                raise
            # The part may reuse a large buffer while its last rows still wait to be written.
            large = [name for name, rows in episode_input.rows.items() if rows.large and rows.encoded is None]
            copies = {name: (np.array(block) for block in episode.blocks[name]) for name in large}
            episode = episode._replace(blocks={**episode.blocks, **copies})
            start = episode_input.observation_hash(fields, last=False) if episode_input.resumed else None
            run = run if is_piece else runs.find(start)
            split = choose_split(run, episode_input.split, episode_input.resumed or is_piece, episode_id, self.options)
            yield episode, episode_id, split if first or episode_input.split else _UNDECIDED
            end = None if episode_input.terminated else episode_input.observation_hash(fields, last=True)
            runs.leave_open(end, run)
            links.append(Link(episode_id, start, end, episode_input.split, is_piece))

    def _fields_of(self, episode_input: EpisodeInput) -> dict[str, Field]:
        fields = episode_input.fields(self.options, StoreOptions())
        states = next(episode_input.rows[name].count for name, field in fields.items() if field.kind == "state")
        for name in fields.keys() & self.like.keys():
            new, old = fields[name], self.like[name]
            if old.kind == "state" and episode_input.rows[name].count == states:  # also without a last observation
                new = replace(new, kind="state")
            is_inherited = self.options.compression == "auto" or (is_encoded(old) and not self.options.chooses_for(new))
            if is_inherited and (old.shape, old.dtype) == (new.shape, new.dtype):
                new = replace(new, compression=old.compression)
            fields[name] = new
        return fields

    def join(self, written: WrittenPart, start: int, given_before: int, inherited: dict[int, str]) -> None:
        """Add a part after the `start` episodes before it. `inherited` has the splits that runs decide, by id."""

        def renumbered() -> Iterator[EpisodeEntry]:
            for episode, episode_id, split in view_of(open(written.path)).stored_episodes():
                episode_id = self.final_id(episode_id, given_before)
                if split == _UNDECIDED:
                    default = split_of(episode_id, self.options.val_fraction, self.options.split_seed)
                    split = inherited.get(episode_id, default)
                yield episode, episode_id, split

        add_once(self.target, start, written.fields, renumbered())


def split_into_parts(data: Dataset, at_least: int = 1) -> list[Dataset]:
    """Consecutive, non-empty selections of about equal size, one per task: `at_least` if the episodes allow."""
    if not len(data):
        return []
    sizes = (data.lengths + 1.0) * moved_row_bytes(view_of(data))
    sizes = np.maximum(sizes, _PART_BYTES / _PART_EPISODES)
    size = min(_PART_BYTES, sizes.sum() / at_least)
    edges = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // size)) + 1
    edges = _on_chunk_borders(view_of(data), edges)
    return [data[low:high] for low, high in itertools.pairwise([0, *edges.tolist(), len(data)])]


def _on_chunk_borders(view: View, edges: Ints) -> Ints:
    """Move each edge on to where compressed chunks end, if that is before the next edge, so that they stay whole."""
    is_border = np.ones(len(view.spans), bool)
    for name, field in view.fields.items():
        if (rows := view.column(name).parts[0].rows_coded_together) > 1:
            is_border &= np.cumsum(view.spans.counts(field.kind, with_copy=True)) % rows == 0
    borders = np.append(np.flatnonzero(is_border) + 1, len(view.spans))
    moved = borders[np.searchsorted(borders, edges)]
    return np.where(moved < np.append(edges[1:], len(view.spans)), moved, edges)


def add_once(target: str, start: int, fields: dict[str, Field], episodes: Iterable[EpisodeEntry]) -> None:
    """Commit episodes to a store that has `start` episodes. If it has more, an earlier attempt committed them."""
    _require_shared(target)
    with Store(Folder(target, syncs_later=True), False, Root(StoreOptions(), {}), exist_ok=True).commit() as commit:
        if commit.root.end.episodes < start:
            raise _stale_root_error(f"A worker sees {commit.root.end.episodes:,} episodes where {start:,} were written")
        if commit.root.end.episodes == start:
            add_to_commit(commit, fields.values(), episodes)


def require_totals(target: str, episodes: int, steps: int) -> None:
    """Refuse a new store that lacks episodes that were written to it. Episodes evicted by a ring buffer count."""
    end = view_of(open(target)).totals
    if (end.episodes, end.steps) != (episodes, steps):
        raise _stale_root_error(
            f"The new store has {end.episodes:,} episodes and {end.steps:,} steps, "
            f"but {episodes:,} episodes and {steps:,} steps were written"
        )


def _stale_root_error(finding: str) -> StorageError:
    return StorageError(
        f"{finding}, so no store was made. A network file system may be serving old copies of files. "
        "Run the job on one machine, or turn off the file system's caching (for NFS, mount with noac)."
    )


def _require_shared(folder: str) -> None:
    if not os.path.isdir(folder):
        raise NotFoundError(
            f"A worker cannot see {folder}, where the new store is being built. "
            "Write to a file system that the client and every worker have at the same path."
        )
