"""How the sources of a `Mix` take turns.

Of the first p positions, source 0 gets floor(p * its share), source 1 its share of the rest, and so on.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from replaystore._arrays import Array
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.iteration.batch_sources import BatchSource
from replaystore.sampling.iteration.iterators import Mixing

_PERIOD = 1 << 24  # shares are whole numbers of this many parts


def _shares(weights: Sequence[float]) -> list[int]:
    return [round(_PERIOD * weight / sum(weights[k:])) if weight else 0 for k, weight in enumerate(weights)]


def _counts(weights: Sequence[float], positions: int) -> list[int]:
    """How many of the first `positions` go to each source."""
    counts = []
    for share in _shares(weights):
        counts.append(positions * share // _PERIOD)
        positions -= counts[-1]
    return counts


def rebased(mixing: Mixing, weights: tuple[float, ...], position: int) -> Mixing:
    """Other weights from `position` on. The offsets keep each source where it is, so none repeats or skips a draw."""
    parts = zip(mixing.offsets, _counts(mixing.weights, position), _counts(weights, position), strict=True)
    return Mixing(weights, tuple(offset + old - new for offset, old, new in parts))


def check_alike(batches: Sequence[dict[str, Array]], fields: Mapping[str, str]) -> None:
    """`fields` gives the stored field behind a key."""
    first, *others = batches
    for other in others:
        for key in sorted(first.keys() | other.keys()):
            ours, theirs = (list(batch[key].shape[1:]) if key in batch else "absent" for batch in (first, other))
            if ours != theirs:
                raise refusal("Mix", "unlike batches", f" ({key} is {ours} in one and {theirs} in another)")
    if keys := [key for key in first if any(other[key].dtype != first[key].dtype for other in others)]:
        dtypes = " and ".join(sorted({batch[keys[0]].dtype.name for batch in batches}))
        unscaled = {fields[key]: (0, 1) for key in keys}
        advice = f" To cast them to float32 without scaling, use normalize=rs.Normalizer.from_values({unscaled})"
        raise refusal("Mix", "different dtypes", f" ({keys[0]} is {dtypes})", advice)


class MixBatchSource(BatchSource):
    def __init__(self, feeds: list[BatchSource], mixing: Mixing, fields: Mapping[str, str]) -> None:
        self._feeds, self._fields = feeds, fields
        self.singly = self.calls_back = any(feed.calls_back for feed in feeds)
        self._shares, self._offsets = _shares(mixing.weights), mixing.offsets

    def rows(self, start: int, count: int) -> dict[str, Array]:
        left, sources, parts = np.arange(count), np.empty(count, np.int64), []
        for k, (feed, share) in enumerate(zip(self._feeds, self._shares, strict=True)):
            ours = np.diff((start % _PERIOD + np.arange(len(left) + 1)) * share // _PERIOD).astype(bool)
            before, places = start * share // _PERIOD, left[ours]
            if len(places):
                sources[places] = k
                parts.append((places, feed.rows(before + self._offsets[k], len(places))))
            left, start = left[~ours], start - before
        check_alike([rows for _, rows in parts], self._fields)  # a normalizer that was set since may change a dtype
        batch = {key: np.empty((count, *values.shape[1:]), values.dtype) for key, values in parts[0][1].items()}
        for places, rows in parts:
            for key, values in rows.items():
                batch[key][places] = values
        return batch | {"source": sources}
