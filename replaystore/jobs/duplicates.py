"""Finding episodes with the same values, from the checksums that stores hold already."""

from collections.abc import Iterator, Sequence

import numpy as np

from replaystore._arrays import Ints
from replaystore.storage.format import records
from replaystore.views.view import View


def first_copies(views: Sequence[View], names: Sequence[str]) -> Ints:
    """For each episode of these views, end to end, the position of the first that equals it in these fields.

    Flags, splits and metadata may differ. Only pieces and assigned fields have to be read.
    """
    keys = np.concatenate([np.empty(0, np.int64), *(block for view in views for block in _keys(view, names))])
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    return first[which]


def groups_of(first: Ints) -> list[Ints]:
    """The positions in each set of copies, given `first_copies`.

    >>> groups_of(np.array([0, 1, 0, 3, 1, 0]))
    [array([0, 2, 5]), array([1, 4])]
    """
    members = np.flatnonzero(np.bincount(first)[first] > 1)
    members = members[np.argsort(first[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(first[members])) + 1) if len(members) else []


def _keys(view: View, names: Sequence[str]) -> Iterator[Ints]:
    if view.spans.cuts is not None or view.assigned:
        for episode, _, _ in view.stored_episodes():
            sums = [records.checksum(block.data for block in episode.blocks[name]) for name in names]
            yield _combined(np.array([sums], np.int64))
        return
    for block in view.spans.blocks():
        yield _combined(view.field_checksums(block, names))


def _combined(checksums: Ints) -> Ints:
    return np.array([records.checksum([row.tobytes()]) for row in checksums], np.int64)
