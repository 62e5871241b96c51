"""Gives all episodes of a run the same split, even when they are in different parts.

A resumed episode continues the truncated episode that ended in its first observation. Unless it is given a split, it
inherits that episode's split.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from replaystore._arrays import Array
from replaystore._nesting import is_under
from replaystore.dataset.runs import OpenRuns, Run, choose_split
from replaystore.storage.commit import StoredEpisode
from replaystore.storage.format import records
from replaystore.storage.format.options import StoreOptions


class Link(NamedTuple):
    """What connects an episode of a part to its run: checksums of its first and last observations."""

    episode_id: int  # within the part, unless the job is numbered
    first: int | None  # None unless the episode is resumed
    last: int | None  # None if the episode terminated
    given: str | None  # the split that the episode was given


class BoundaryChecksums:
    """Checksums an episode's first and last observations while `self.episode` is written."""

    def __init__(self, episode: StoredEpisode) -> None:
        blocks = dict(episode.blocks)
        firsts = []
        self._lasts: dict[str, bytes] = {}
        for name in sorted(name for name in blocks if is_under(name, "observations")):
            remaining = iter(blocks[name])
            head = next(remaining)
            firsts.append(head[:1].tobytes())
            blocks[name] = self._track_last_row(name, itertools.chain([head], remaining))
        self.episode = episode._replace(blocks=blocks)
        self.first = records.checksum(firsts) if episode.flags & records.RESUMED else None

    def _track_last_row(self, name: str, blocks: Iterable[Array]) -> Iterator[Array]:
        for block in blocks:
            self._lasts[name] = block[-1:].tobytes()
            yield block

    @property
    def last(self) -> int | None:
        """Known once the episode is written. None if it terminated, and so cannot be resumed."""
        if self.episode.flags & records.TERMINATED:
            return None
        return records.checksum(self._lasts[name] for name in sorted(self._lasts))


class RunSplits:
    """Chooses splits for episodes in their final order, as one writer would."""

    def __init__(self, options: StoreOptions) -> None:
        self._options = options
        self._open = OpenRuns()

    def start(self, episode_id: int, first: int | None, given: str | None) -> tuple[Run, str]:
        """The run that an episode belongs to, and its split."""
        run = Run() if first is None else self._open.find(first)
        return run, choose_split(run, given, first is not None, episode_id, self._options)

    def leave_open(self, last: int | None, run: Run) -> None:
        if last is not None:
            self._open.leave_open(last, run)

    def inherited(self, links: Iterable[Link], id_offset: int) -> dict[int, str]:
        """Process the next part's links, and return the splits of its resumed episodes, by id."""
        splits = {}
        for link in links:
            run, split = self.start(link.episode_id + id_offset, link.first, link.given)
            self.leave_open(link.last, run)
            if link.first is not None:
                splits[link.episode_id + id_offset] = split
        return splits
