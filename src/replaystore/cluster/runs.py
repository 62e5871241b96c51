"""One split for all pieces of a run, also when they are in different parts.

A resumed episode continues the truncated episode that ended in its first observation. This matters only where episodes
come without a split, so that their ids would decide.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from replaystore._nesting import is_under
from replaystore.dataset.splits import split_of
from replaystore.storage import records
from replaystore.storage.columns import Array
from replaystore.storage.commit import Episode
from replaystore.storage.options import Options

_MOST_OPEN_RUNS = 1 << 16


class Link(NamedTuple):
    """How an episode of a part joins others: checksums of its first and last observations, where they matter."""

    number: int
    first: int | None
    last: int | None


class Ends:
    """Notes the first and last observations of an episode while its blocks are written. Write `self.episode`."""

    def __init__(self, episode: Episode) -> None:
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
    """Chooses splits for episodes in their final order."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._open: dict[int, str] = {}  # the splits of the latest truncated episodes, by their last observation

    def choose(self, episode_id: int, first: int | None) -> str:
        if first is not None and first in self._open:
            return self._open[first]
        return split_of(episode_id, self._options.val_fraction, self._options.split_seed)

    def leave_open(self, last: int | None, split: str) -> None:
        if last is None:
            return
        self._open.pop(last, None)  # so that it counts as the newest
        self._open[last] = split
        if len(self._open) > 2 * _MOST_OPEN_RUNS:
            self._open = dict(list(self._open.items())[-_MOST_OPEN_RUNS:])

    def inherited(self, links: Iterable[Link], id_offset: int) -> dict[int, str]:
        """Go through the next part, and return the splits of its resumed episodes, by id."""
        splits = {}
        for link in links:
            split = self.choose(link.number + id_offset, link.first)
            self.leave_open(link.last, split)
            if link.first is not None:
                splits[link.number + id_offset] = split
        return splits
