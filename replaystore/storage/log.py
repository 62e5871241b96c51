"""What each version of a store did, worked out from its tables and its root."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Ints
from replaystore._messages import counted
from replaystore.storage.episode_table import checked_rows
from replaystore.storage.format import records
from replaystore.storage.format.records import Detail
from replaystore.storage.format.root import EPISODES
from replaystore.storage.snapshot import Snapshot

_LISTED_IDS = 8
_ADDED, _DELETED = -1, -2  # kinds of change, beside the CHANGED bits of amendments
_LABELS = {records.CHANGED_METADATA: "metadata", records.CHANGED_SPLIT: "split", records.CHANGED_ENDING: "ending"}


class Change(NamedTuple):
    """What the versions from `first` to `last` did, to how many episodes, and the first few of their ids."""

    first: int
    last: int
    what: str
    episodes: int = 0
    ids: tuple[int, ...] = ()


def changes(snapshot: Snapshot) -> list[Change]:
    """Every version that can still be opened, oldest first. Neighbours that did the same are one change."""
    root = snapshot.root
    found = [Change(edit.commit, edit.commit, edit.describe()) for edit in root.field_edits]
    found += _changes_to_episodes(snapshot)
    found = sorted(change for change in found if change.last >= root.last_eviction)
    listed = [] if root.last_eviction else [Change(0, 0, "created the store")]
    for change in [*found, Change(root.commit + 1, root.commit + 1, "")]:
        start = listed[-1].last + 1 if listed else root.last_eviction
        if start < change.first:
            listed.append(Change(start, change.first - 1, "changed attrs, options, saved statistics or reserved ids"))
        listed.append(change._replace(first=max(change.first, root.last_eviction)))
    return listed[:-1]


def _changes_to_episodes(snapshot: Snapshot) -> Iterator[Change]:
    commits, kinds, ids = _events(snapshot)
    order = np.argsort(commits, kind="stable")
    commits, kinds, ids = commits[order], kinds[order], ids[order]
    edges = np.flatnonzero((np.diff(commits) > 1) | (np.diff(kinds) != 0)) + 1
    for run in np.split(np.arange(len(commits)), edges) if len(commits) else ():
        distinct = np.unique(ids[run])
        what = _describe(int(kinds[run[0]]), counted(len(distinct), "episode"))
        yield Change(
            int(commits[run[0]]), int(commits[run[-1]]), what, len(distinct), tuple(distinct[:_LISTED_IDS].tolist())
        )


def _events(snapshot: Snapshot) -> tuple[Ints, Ints, Ints]:
    """For each episode that a commit added, deleted or amended: that commit, the kind of change, and the id."""
    root, table = snapshot.root, snapshot.written
    deletions = snapshot.deletions
    events = [(deletions[:, records.DELETED_COMMIT], np.full(len(deletions), _DELETED), deletions[:, records.ID])]
    for _, rows in checked_rows(snapshot.arrays.get(EPISODES), root.first.episodes, root.end.episodes):
        events.append((rows[:, records.COMMIT].copy(), np.full(len(rows), _ADDED), rows[:, records.ID].copy()))
    details = np.concatenate(
        [np.empty((0, Detail.COLUMNS), np.int64), *snapshot.amendments.details_from(root.first.amendments)]
    )
    entries = snapshot.amendments.rows - table.first
    shown = (entries >= 0) & (details[:, Detail.CHANGED] != records.CHANGED_CHECKSUMS)  # that is part of adding a field
    versions, of_version = np.unique(details[shown, Detail.COMMIT], return_inverse=True)
    changed = np.zeros(len(versions), np.int64)
    np.bitwise_or.at(changed, of_version, details[shown, Detail.CHANGED] & 0xFF)
    changed[changed & records.CHANGED_STEPS != 0] = records.CHANGED_STEPS
    events.append((versions[of_version], changed[of_version], table.ids[entries[shown]]))
    commits, kinds, ids = (np.concatenate(parts) for parts in zip(*events, strict=True))
    kept = commits >= root.last_eviction
    return commits[kept], kinds[kept], ids[kept]


def _describe(kind: int, episodes: str) -> str:
    verb = {_ADDED: "added", _DELETED: "deleted", records.CHANGED_STEPS: "trimmed"}.get(kind)
    verb = verb or f"updated the {' and '.join(label for bit, label in _LABELS.items() if kind & bit)} of"
    return f"{verb} {episodes}"
