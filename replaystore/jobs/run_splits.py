"""One split for all pieces of a run, also when they are in different parts.

A resumed episode continues the truncated episode that ended in its first observation. Unless it comes with a split, it
takes that episode's.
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
    """How an episode of a part joins others: checksums of its first and last observations, where they matter."""

    number: int
    first: int | None
    last: int | None
    given: str | None  # the split that it came with


class Ends:
    """Notes the first and last observations of an episode while its blocks are written. Write `self.episode`."""

    def __init__(self, episode: StoredEpisode) -> None:
        blocks = dict(episode.blocks)
        firsts = []
        self._lasts: dict[str, bytes] = {}
        for name in sorted(name for name in blocks if is_under(name, "observations")):
            remaining = iter(blocks[name])
            head = next(remaining)
            firsts.append(head[:1].tobytes())
            blocks[name] = self._watched(name, itertools.chain([head], remaining))
        self.episode = episode._replace(blocks=blocks)
        self.first = records.checksum(firsts) if episode.flags & records.RESUMED else None

    def _watched(self, name: str, blocks: Iterable[Array]) -> Iterator[Array]:
        for block in blocks:
            self._lasts[name] = block[-1:].tobytes()
            yield block

    @property
    def last(self) -> int | None:
        """Known once the episode is written. None if nothing can continue it."""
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
        """Go through the next part, and return the splits of its resumed episodes, by id."""
        splits = {}
        for link in links:
            run, split = self.start(link.number + id_offset, link.first, link.given)
            self.leave_open(link.last, run)
            if link.first is not None:
                splits[link.number + id_offset] = split
        return splits
