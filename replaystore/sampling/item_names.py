"""Items by their lasting names, (episode_id, t): writing those into a saved state, and finding them again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replaystore import _arguments as check
from replaystore._arrays import Ints


class ItemNames(NamedTuple):
    episode_id: Ints
    t: Ints

    def to_json(self) -> dict[str, Any]:
        """Runs of items of one episode whose `t` rises by `stride`: the first item of each run, and its count."""
        gaps = np.diff(self.t)
        same_episode = np.diff(self.episode_id) == 0
        stride = int(gaps[same_episode.argmax()]) if same_episode.any() else 1
        is_first = np.ones(len(self.t), np.bool_)
        is_first[1:] = ~same_episode | (gaps != stride)
        firsts = np.flatnonzero(is_first)
        return {
            "episode_id": self.episode_id[firsts].tolist(),
            "t": self.t[firsts].tolist(),
            "count": np.diff(firsts, append=len(self.t)).tolist(),
            "stride": stride,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], total: int) -> "ItemNames":
        """The names of `total` items. Raises `KeyError`, `TypeError` or `ValueError` if `saved` is anything else."""
        runs = np.array([saved["episode_id"], saved["t"], saved["count"]])
        if runs.ndim != 2 or (runs.size and runs.dtype != np.int64) or sum(saved["count"]) != total:
            raise ValueError(f"it does not name {total} items")
        ids, times, counts = runs.astype(np.int64)
        stride = check.integer("stride", saved["stride"], -(2**62))
        starts = np.repeat(np.cumsum(counts) - counts, counts)
        return cls(np.repeat(ids, counts), np.repeat(times, counts) + (np.arange(total) - starts) * stride)

    def without_episodes(self, ids: list[int]) -> "ItemNames":
        """The same names in the same places, except that those of these episodes match no item."""
        return ItemNames(np.where(np.isin(self.episode_id, ids), -1, self.episode_id), self.t)

    def positions_in(self, saved: "ItemNames") -> Ints:
        """The position of each of these items among `saved`, or -1 if it is not there."""
        positions = np.full(len(self.t), -1)
        if not len(self.t):
            return positions
        ids = np.unique(self.episode_id)
        low, high = self.t.min(), self.t.max()
        candidates = np.flatnonzero(np.isin(saved.episode_id, ids) & (saved.t >= low) & (saved.t <= high))

        def keys(episode_id: Ints, t: Ints) -> Ints:
            numbers: Ints = np.searchsorted(ids, episode_id) * (high - low + 1) + (t - low)
            return numbers

        known, firsts = np.unique(keys(saved.episode_id[candidates], saved.t[candidates]), return_index=True)
        wanted = keys(self.episode_id, self.t)
        places = np.searchsorted(known, wanted)
        found = np.append(known, -1)[places] == wanted
        positions[found] = candidates[firsts[places[found]]]
        return positions
