"""Finding episodes whose arrays equal those of an earlier one, and what `merge` says about them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Ints
from replaystore.dataset import Dataset, view_of
from replaystore.storage.format import records
from replaystore.views.view import View

Sources = list[tuple[str, Dataset]]  # each dataset with its name
_MAX_LISTED = 1000  # in attrs, whose size is limited
_MAX_SHOWN = 5
_FLAGS = {
    "terminated": records.TERMINATED,
    "resumed": records.RESUMED,
    "lacks its last observation": records.NO_LAST_OBSERVATION,
}


def first_copies(views: Sequence[View], names: Sequence[str]) -> Ints:
    """For each episode of these views, concatenated, the position of the first episode equal to it in these fields.

    Flags, splits and metadata may differ. It uses the stored checksums, so only pieces and assigned fields are read.
    """
    checksums = (row for view in views for block in view.field_checksums(names) for row in block)
    hashes = np.fromiter((records.checksum([row.tobytes()]) for row in checksums), np.int64)
    _, first, which = np.unique(hashes, return_index=True, return_inverse=True)
    return first[which]


def describe_duplicates(sources: Sources, first: Ints, kept: NDArray[np.bool_]) -> tuple[dict[str, Any], list[str]]:
    """A summary for attrs, and warnings. `first` is from `first_copies`; `kept` marks what the new store gets."""
    views = [view_of(data) for _, data in sources]
    source_of = np.repeat(np.arange(len(sources)), [len(data) for _, data in sources])
    ids = np.concatenate([view.spans.ids for view in views])
    splits = np.concatenate([np.array(view.split_names, object)[view.spans.splits] for view in views])
    copies = np.flatnonzero(first != np.arange(len(first)))
    new_ids = np.cumsum(kept) - 1

    def describe(position: int) -> str:
        return f"episode {ids[position]} of {sources[source_of[position]][0]!r}"

    def entry(k: int) -> dict[str, Any]:
        listed = {"origin_store": sources[source_of[k]][0], "origin_id": int(ids[k]), "copy_of": int(new_ids[first[k]])}
        if kept[k]:
            listed["id"] = int(new_ids[k])
        if k in differences:
            listed["differs_in"] = [f"{key:.80}" for key in differences[k]][:20]
        return listed

    labels = _flags_and_metadata(sources, np.union1d(copies, first[copies]))
    compared = ((k, _differences(labels[k], labels[first[k]])) for k in copies.tolist())
    differences = {k: found for k, found in compared if found}
    across_splits = int(np.count_nonzero(splits[copies] != splits[first[copies]]))
    summary = {
        "count": len(copies),
        "across_splits": across_splits,
        "differing": len(differences),
        "dropped": not kept.all(),
        "episodes": [entry(k) for k in copies[:_MAX_LISTED].tolist()],
    }
    if not len(copies):
        return summary, []
    text = (
        f"{len(copies):,} {'episode repeats' if len(copies) == 1 else 'episodes repeat'} an earlier one, such as "
        f"{describe(copies[0])}, which is a copy of episode {new_ids[first[copies[0]]]} of the new store. "
    )
    if across_splits:
        text += f"In {across_splits:,} of these the splits differ. "
    # The text is stored in the new store's attrs, so its advice is for both Python and the command line.
    text += 'Leave them out with duplicates="drop" (--duplicates drop).' if kept.all() else "They were left out."
    if differences:
        counts = Counter(key for found in differences.values() for key in found)
        rarest_first = sorted(differences, key=lambda k: min(counts[key] for key in differences[k]))
        text += f" In {len(differences):,} of them only the arrays are equal, and the metadata or the ending differs:"
        for k in rarest_first[:_MAX_SHOWN]:
            details = "; ".join(f"{key:.80} is {values}" for key, values in list(differences[k].items())[:_MAX_SHOWN])
            text += f" {describe(k)} against {describe(first[k])} ({details}),"
        text += ' as listed in attrs["merged"]["duplicates"].'
        if not kept.all():
            text += ' To keep both, merge with duplicates="keep" (--duplicates keep).'
    return summary, [text]


def _flags_and_metadata(sources: Sources, positions: Ints) -> dict[int, dict[str, Any]]:
    """The flags and metadata of these episodes, by their position in the concatenated datasets."""
    labels = {}
    start = 0
    for _, data in sources:
        own = positions[(positions >= start) & (positions < start + len(data))]
        view = view_of(data[own - start])
        for position, flags, metadata in zip(own.tolist(), view.spans.flags.tolist(), view.metadata(), strict=True):
            labels[position] = {name: bool(flags & bit) for name, bit in _FLAGS.items()} | {
                f"metadata/{key}": value for key, value in metadata.items() if key not in ("origin_store", "origin_id")
            }
        start += len(data)
    return labels


def _differences(copy: dict[str, Any], original: dict[str, Any]) -> dict[str, str]:
    """
    >>> _differences({"task": "pour", "score": float("nan")}, {"task": "stir", "score": float("nan"), "seed": 1})
    {'task': "'pour', not 'stir'", 'seed': 'unset, not 1'}
    """
    found = {}
    for key in copy | original:
        ours, theirs = (repr(labels[key]) if key in labels else "unset" for labels in (copy, original))
        if ours != theirs and not (key in copy and key in original and copy[key] == original[key]):
            found[key] = f"{ours:.80}, not {theirs:.80}"
    return found
