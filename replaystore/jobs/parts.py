"""What workers do: write a part as a store of its own, and add a part to the store that is being built.

Either may be killed at any point, or run twice. A part goes to a new folder each time, and adding one is one commit.
"""

import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from replaystore.dataset import Writer, open, view_of
from replaystore.dataset.validation import EpisodeInput
from replaystore.errors import InvalidValueError, NotFoundError, StorageError
from replaystore.jobs.run_splits import Ends, Link, RunSplits
from replaystore.schema import Field
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import Root
from replaystore.storage.sources.folder import Folder
from replaystore.storage.store import Store
from replaystore.transfer.copying import add_stored
from replaystore.views.splits import split_of

Stored = tuple[StoredEpisode, int, str]
_UNDECIDED = "decided by the final id"  # the split of an episode in a part, if none was given


class Numbered(NamedTuple):
    """An episode that has its id already."""

    id: int
    episode: Any


Part = Callable[[], Iterable[Mapping[str, Any] | Numbered]]


class Written(NamedTuple):
    path: str
    fields: dict[str, Field]
    episodes: int
    steps: int
    links: list[Link]
    result: Any


@dataclass(frozen=True)
class Job:
    """Parts are written in `scratch`, and the first becomes the store at `target`."""

    scratch: str
    target: str
    options: StoreOptions
    attrs: dict[str, Any]
    numbered: bool
    like: dict[str, Field]

    def attempt(self, part: Part, first: bool, fields: dict[str, Field]) -> Written | None:
        """`write`, or None if an episode was refused that might fit the fields which an earlier part will settle."""
        try:
            return self.write(part, first, fields)
        except InvalidValueError:
            if first or fields:
                raise
            return None

    def write(self, part: Part, first: bool, fields: dict[str, Field]) -> Written:
        """Write a part with these fields or, if there are none yet, with those of its own first episode."""
        _require_shared(self.scratch)
        path = os.path.join(self.scratch, uuid.uuid4().hex)
        os.mkdir(path)  # the first part becomes the store, so it must not be private, as a temporary folder is
        options = self.options if first else replace(self.options, keep_episodes=None, keep_steps=None)
        store = Store(Folder(path), False, Root(options, self.attrs if first else {}), exist_ok=False)
        known = dict(fields)
        results: list[Any] = []

        def episodes() -> Iterator[Any]:
            source: Any = part()
            results.append((yield from source))

        lengths: list[int] = []
        links: list[Link] = []

        def counted() -> Iterator[Stored]:
            for item in self._conformed(episodes(), known, first, links):
                lengths.append(item[0].steps)
                yield item

        stored = counted()
        head = list(itertools.islice(stored, 1))  # settles `known`
        add_stored(Writer(store, {}), known.values(), itertools.chain(head, stored))
        return Written(path, known, len(lengths), sum(lengths), links, results[0])

    def _conformed(
        self, episodes: Iterator[Any], fields: dict[str, Field], first: bool, links: list[Link]
    ) -> Iterator[Stored]:
        runs = RunSplits(self.options)
        for position, given in enumerate(episodes):
            _require_shared(self.scratch)  # ends a part whose job has failed elsewhere
            number, given = given if self.numbered else (position, given)
            try:
                offered = EpisodeInput(given, copy=True)
                fields.update(fields or self._fields_of(offered))
                episode = offered.conform(fields, self.options)
            except InvalidValueError as error:
                if self.numbered:
                    raise type(error)(f"In what was made of episode {number}: {error}") from None
                raise
            # The part may reuse a large buffer while its last rows still wait to be written.
            copies = {name: (b.copy() for b in episode.blocks[name]) for name, v in offered.rows.items() if v.large}
            episode = episode._replace(blocks={**episode.blocks, **copies})
            ends = Ends(episode)
            run, split = runs.start(number, ends.first, offered.split)
            yield ends.episode, number, split if first or offered.split else _UNDECIDED
            runs.leave_open(ends.last, run)
            links.append(Link(number, ends.first, ends.last, offered.split))

    def _fields_of(self, offered: EpisodeInput) -> dict[str, Field]:
        fields = offered.fields(self.options, StoreOptions())
        states = next(offered.rows[name].count for name, field in fields.items() if field.kind == "state")
        for name in fields.keys() & self.like.keys():
            new, old = fields[name], self.like[name]
            if old.kind == "state" and offered.rows[name].count == states:  # also without a last observation
                new = replace(new, kind="state")
            if self.options.compression == "auto" and (old.shape, old.dtype) == (new.shape, new.dtype):
                new = replace(new, compression=old.compression)
            fields[name] = new
        return fields

    def join(self, written: Written, start: int, inherited: dict[int, str]) -> None:
        """Add a part after the `start` episodes before it. `inherited` has the splits of resumed episodes, by id."""

        def renumbered() -> Iterator[Stored]:
            for episode, number, split in view_of(open(written.path)).stored_episodes():
                number += 0 if self.numbered else start
                yield episode, number, inherited.get(number, self._split(number)) if split == _UNDECIDED else split

        add_once(self.target, start, written.fields, renumbered())

    def _split(self, number: int) -> str:
        return split_of(number, self.options.val_fraction, self.options.split_seed)


def add_once(target: str, start: int, fields: dict[str, Field], episodes: Iterable[Stored]) -> None:
    """Commit episodes to a store that has `start` so far. If it has more, an earlier attempt has done so."""
    _require_shared(target)
    with Store(Folder(target), False, Root(StoreOptions(), {}), exist_ok=True).commit() as commit:
        if commit.root.end.episodes < start:
            raise _out_of_date(f"A worker sees {commit.root.end.episodes:,} episodes where {start:,} were written")
        if commit.root.end.episodes == start:
            if not commit.root.fields:
                commit.set_fields(list(fields.values()))
            for item in episodes:
                commit.add(*item)


def require_totals(target: str, episodes: int, steps: int) -> None:
    """Refuse a new store that does not hold all that was written to it. What a ring has evicted counts as held."""
    end = view_of(open(target)).totals
    if (end.episodes, end.steps) != (episodes, steps):
        raise _out_of_date(
            f"The new store has {end.episodes:,} episodes and {end.steps:,} steps, "
            f"but {episodes:,} episodes and {steps:,} steps were written"
        )


def _out_of_date(finding: str) -> StorageError:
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
