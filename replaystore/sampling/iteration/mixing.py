"""How the sources of a `Mix` are interleaved.

Of the first p positions, source 0 gets floor(p * its share), source 1 its share of the rest, and so on.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from replaystore._arrays import Array
from replaystore.sampling.conflicts import refusal
from replaystore.sampling.iteration.batch_sources import BatchSource
from replaystore.sampling.iteration.iterators import MixState

_SHARE_SCALE = 1 << 24  # a share is an integer fraction with this denominator


def _shares(weights: Sequence[float]) -> list[int]:
    return [round(_SHARE_SCALE * weight / sum(weights[k:])) if weight else 0 for k, weight in enumerate(weights)]


def _counts(weights: Sequence[float], positions: int) -> list[int]:
    """How many of the first `positions` go to each source."""
    counts = []
    for share in _shares(weights):
        counts.append(positions * share // _SHARE_SCALE)
        positions -= counts[-1]
    return counts


def reweighted(mixing: MixState, weights: tuple[float, ...], position: int) -> MixState:
    """Switch to `weights` at `position`. The offsets keep each source in place, so none repeats or skips a draw."""
    parts = zip(mixing.offsets, _counts(mixing.weights, position), _counts(weights, position), strict=True)
    return MixState(weights, tuple(offset + old - new for offset, old, new in parts))


def check_compatible(batches: Sequence[dict[str, Array]], key_paths: Mapping[str, str]) -> None:
    """Refuse batches whose keys, shapes or dtypes differ. `key_paths` gives the stored field behind each key."""
    first, *others = batches
    for other in others:
        for key in sorted(first.keys() | other.keys()):
            ours, theirs = (list(batch[key].shape[1:]) if key in batch else "absent" for batch in (first, other))
            if ours != theirs:
                raise refusal("Mix", "unlike batches", f" ({key} is {ours} in one and {theirs} in another)")
    if keys := [key for key in first if any(other[key].dtype != first[key].dtype for other in others)]:
        dtypes = " and ".join(sorted({batch[keys[0]].dtype.name for batch in batches}))
        unscaled = {key_paths[key]: (0, 1) for key in keys}
        advice = f" To cast them to float32 without scaling, use normalize=rs.Normalizer.from_values({unscaled})"
        raise refusal("Mix", "different dtypes", f" ({keys[0]} is {dtypes})", advice)


class MixBatchSource(BatchSource):
    def __init__(self, sources: list[BatchSource], mixing: MixState, key_paths: Mapping[str, str]) -> None:
        self._sources, self._key_paths = sources, key_paths
        self.one_batch_at_a_time = self.runs_user_code = any(source.runs_user_code for source in sources)
        self._shares, self._offsets = _shares(mixing.weights), mixing.offsets

    def rows(self, start: int, count: int) -> dict[str, Array]:
        unassigned = np.arange(count)  # the rows of the batch that no source has taken yet
        source_numbers = np.empty(count, np.int64)
        parts = []
        for k, (source, share) in enumerate(zip(self._sources, self._shares, strict=True)):
            positions = start % _SHARE_SCALE + np.arange(len(unassigned) + 1)
            taken = np.diff(positions * share // _SHARE_SCALE).astype(bool)
            position = start * share // _SHARE_SCALE  # of this source
            slots = unassigned[taken]
            if len(slots):
                source_numbers[slots] = k
                parts.append((slots, source.rows(position + self._offsets[k], len(slots))))
            unassigned = unassigned[~taken]
            start -= position
        check_compatible([rows for _, rows in parts], self._key_paths)  # a new normalizer may change a dtype
        batch = {key: np.empty((count, *values.shape[1:]), values.dtype) for key, values in parts[0][1].items()}
        for slots, rows in parts:
            for key, values in rows.items():
                batch[key][slots] = values
        return batch | {"source": source_numbers}
