"""The default split of an episode id, and the ways in which `Dataset.partition` divides episodes."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from replaystore import _arguments as check
from replaystore._arrays import Ints
from replaystore.errors import InvalidValueError, UnknownNameError
from replaystore.views.runs import Runs
from replaystore.views.spans import Spans
from replaystore.views.view import metadata_value

_ABSENT = object()


@cache
def _ratio(fraction: float) -> tuple[int, int]:
    return Fraction(repr(fraction)).as_integer_ratio()  # 0.1 as one tenth, not as the nearest double


def split_of(episode_id: int, val_fraction: float, seed: int) -> str:
    """Ids fall into consecutive blocks of 1 / `val_fraction`, and a hash picks one id of each block for "val".

    So the size of "val" is always within one episode of its share, and its ids follow no regular pattern.
    """
    numerator, denominator = _ratio(val_fraction)
    if numerator == 0:
        return "train"
    block = episode_id * numerator // denominator
    start = max(-(-block * denominator // numerator), 1)  # rounded up; episode 0 is always train
    stop = -(-(block + 1) * denominator // numerator)
    chosen = start + xxhash.xxh3_64_intdigest(block.to_bytes(8, "little"), seed) % (stop - start)
    return "val" if episode_id == chosen else "train"


def are_val(ids: Ints, val_fraction: float, seed: int) -> NDArray[np.bool_]:
    """For which of many ids `split_of` gives "val"."""
    numerator, denominator = _ratio(val_fraction)
    if numerator == 0 or not len(ids):
        return np.zeros(len(ids), np.bool_)
    fits = (int(ids.max()) + 1) * numerator + denominator < 2**63
    block_of = ids.astype(np.int64 if fits else object, copy=False) * numerator // denominator
    firsts = np.flatnonzero(np.diff(block_of, prepend=-1))  # of each run of ids in one block
    blocks = block_of[firsts]
    starts = np.maximum(-(-blocks * denominator // numerator), 1)
    stops = -(-(blocks + 1) * denominator // numerator)
    keys = blocks.astype("<i8").view("V8").tolist()
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, keys, itertools.repeat(seed)), np.uint64, len(keys))
    offsets = hashes % (stops - starts).astype(np.uint64 if fits else object)
    chosen = starts + offsets.astype(starts.dtype)
    return np.asarray(ids == np.repeat(chosen, np.diff(firsts, append=len(ids))))


def cumulative_shares(fractions: Any) -> NDArray[np.float64]:
    """The boundaries between the parts, from 0 to 1."""
    if not isinstance(fractions, Mapping) or not fractions:
        raise InvalidValueError(f'partition takes fractions such as {{"train": 0.8, "val": 0.2}}, not {fractions!r}.')
    shares = [check.real(f"The fraction of {name!r}", share, 0, 1) for name, share in fractions.items()]
    if not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise InvalidValueError(f"The fractions must add up to 1, not {sum(shares):g}.")
    boundaries = np.cumsum([0, *shares])
    return np.asarray(boundaries / boundaries[-1])


def along_time(spans: Spans, boundaries: NDArray[np.float64]) -> list[Spans]:
    """Cut every span at the same shares of its steps. Neighbouring pieces meet in one state."""
    return [pieces(spans, low, high) for low, high in itertools.pairwise(_edges(spans.steps, boundaries))]


def along_runs(spans: Spans, runs: Runs, boundaries: NDArray[np.float64]) -> list[Spans]:
    """As `along_time`, but the spans of a run are cut as one."""
    return [pieces(spans, low, high) for low, high in itertools.pairwise(edges_in_runs(spans, runs, boundaries))]


def _edges(steps: Ints, boundaries: NDArray[np.float64]) -> Ints:
    return np.floor(boundaries[:, None] * steps + 0.5).astype(np.int64)


def edges_in_runs(spans: Spans, runs: Runs, boundaries: NDArray[np.float64]) -> Ints:
    """[boundaries, spans]: how many steps of each span come before each boundary of its run."""
    edges: Ints = np.clip(_edges(runs.steps, boundaries) - runs.offset, 0, spans.steps)
    return edges


def pieces(spans: Spans, starts: Ints, stops: Ints) -> Spans:
    """Steps [start, stop) of each span. Empty pieces are left out."""
    return Spans(spans.table, spans.rows, np.stack([spans.first_t + starts, stops - starts], axis=1))[stops > starts]


def group_labels(spans: Spans, metadata: Sequence[dict[str, Any]], key: str) -> list[str]:
    """Equal values under `key`, which is a name for `metadata_value`, give equal labels. None is a value too."""
    plain = []
    for episode_id, values in zip(spans.ids.tolist(), metadata, strict=True):
        plain.append(metadata_value(values, key, _ABSENT) if isinstance(key, str) else _ABSENT)
        if plain[-1] is _ABSENT:
            raise UnknownNameError(
                f"Episode {episode_id} has no metadata {key!r} to partition by. It has: {list(values)}."
            )
    return [json.dumps(int(v) if isinstance(v, float) and v.is_integer() else v, sort_keys=True) for v in plain]


def along_episodes(spans: Spans, boundaries: NDArray[np.float64], seed: int, labels: Sequence[str]) -> list[Spans]:
    """Shuffle the groups of equal label, and cut where the count of episodes comes nearest to each share.

    A part with a share above zero gets at least one group, if there are enough.
    """
    keys = np.array([xxhash.xxh3_64_intdigest(label.encode(), seed) for label in labels], np.uint64)
    _, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    episodes_before = np.concatenate([[0], np.cumsum(sizes)])
    has_share = np.diff(boundaries) > 0
    cuts = [0]
    for part, boundary in enumerate(boundaries[1:]):
        nearest = int(np.abs(episodes_before - boundary * len(spans)).argmin())
        nearest = min(nearest, len(sizes) - int(has_share[part + 1 :].sum()))  # leave a group for each later part
        cuts.append(min(max(nearest, cuts[-1] + 1), len(sizes)) if has_share[part] else cuts[-1])
    return [spans[(group_of >= low) & (group_of < high)] for low, high in itertools.pairwise(cuts)]
