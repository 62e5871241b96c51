"""Making amendments: new labels for episodes, and trims. The snapshot must be of the commit's own root."""

from collections.abc import Callable, Mapping

import numpy as np

from replaystore._arrays import Ints
from replaystore._messages import counted
from replaystore.errors import InvalidValueError
from replaystore.schema import is_encoded
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.storage.commit import Commit
from replaystore.storage.format import records
from replaystore.storage.format.records import AMENDED_ROW, FLAG_BITS, Amendment, Detail, KeptChecksums
from replaystore.storage.snapshot import Snapshot

_BLOCK_EPISODES = 4096


class Draft:
    """Amendments of some episodes. They start as the episodes are now, and only those that then change are made."""

    def __init__(self, snapshot: Snapshot, rows: Ints) -> None:
        self.records = snapshot.records(rows)
        self._amendments = np.zeros((len(rows), Amendment.COLUMNS), np.int64)
        self._details = np.zeros((len(rows), Detail.COLUMNS), np.int64)
        self._amendments[:, AMENDED_ROW] = self._details[:, AMENDED_ROW] = rows
        self._amendments[:, Amendment.STEPS] = records.UNTRIMMED
        self._details[:, [Detail.METADATA, Detail.CHECKSUMS]] = records.AS_WRITTEN
        latest = snapshot.amendments.latest(rows)
        if (amended := latest >= 0).any():
            self._amendments[amended], self._details[amended] = snapshot.amendments.read(latest[amended])
        self._details[:, Detail.CHANGED] = 0
        self.flags = self.records[:, records.FLAGS].copy()
        self.splits = self.records[:, records.SPLIT].copy()
        self._pieces: list[tuple[int, int, bytes]] = []  # an episode, a column of its details, and the bytes for it

    def set_metadata(self, k: int, metadata: bytes) -> None:
        if records.checksum([metadata]) != self.records[k, records.METADATA_CHECKSUM]:
            self._details[k, Detail.CHANGED] |= records.CHANGED_METADATA
            self._pieces.append((k, Detail.METADATA, metadata))

    def set_checksums(self, k: int, commit: Commit, checksums: Mapping[str, KeptChecksums]) -> None:
        """Give a trimmed episode the checksums of its kept rows of each field."""
        by_number = np.array([checksums.get(name, (0, 0)) for name in commit.root.stored], np.int64)
        self._details[k, Detail.CHANGED] |= records.CHANGED_CHECKSUMS
        self._pieces.append((k, Detail.CHECKSUMS, by_number.tobytes()))

    def keep_steps(self, k: int, start: int, stop: int) -> None:
        if stop < self.records[k, records.STEPS]:
            self.flags[k] &= records.RESUMED  # it is now truncated, at a real observation
        self._amendments[k, Amendment.FIRST_T] += start
        self._amendments[k, Amendment.STEPS] = stop - start
        self._details[k, Detail.CHANGED] |= records.CHANGED_STEPS

    def add_to(self, commit: Commit) -> None:
        details = self._details
        details[self.flags != self.records[:, records.FLAGS], Detail.CHANGED] |= records.CHANGED_ENDING
        details[self.splits != self.records[:, records.SPLIT], Detail.CHANGED] |= records.CHANGED_SPLIT
        self._amendments[:, Amendment.LABELS] = self.splits << FLAG_BITS | self.flags
        changed = details[:, Detail.CHANGED] != 0
        if not changed.any():
            return
        details[:, Detail.END_BYTE] = commit.add_amendment_bytes(b"")
        for k, column, data in sorted(self._pieces):
            end = details[k, Detail.END_BYTE] = commit.add_amendment_bytes(data)
            details[k, column : column + 3] = end - len(data), len(data), records.checksum([data])
        details[:, Detail.END_BYTE] = np.maximum.accumulate(details[:, Detail.END_BYTE])
        commit.amend(self._amendments[changed], details[changed])


def _blocks(rows: Ints) -> list[Ints]:
    return [rows[at : at + _BLOCK_EPISODES] for at in range(0, len(rows), _BLOCK_EPISODES)]


def update(
    commit: Commit,
    snapshot: Snapshot,
    rows: Ints,
    relabel: Callable[[dict[str, object]], bytes] | None,
    split: str | None,
    terminated: bool | None,
) -> None:
    """`relabel` takes an episode's metadata, and returns the new metadata as it is stored."""
    for block in _blocks(rows):
        draft = Draft(snapshot, block)
        if relabel is not None:
            for k, metadata in enumerate(snapshot.metadata(draft.records)):
                draft.set_metadata(k, relabel(metadata))
        if split is not None:
            draft.splits[:] = commit.split_code(split)
        if terminated is not None:
            draft.flags[:] = draft.flags & ~records.TERMINATED | records.TERMINATED * terminated
        draft.add_to(commit)


def trim(commit: Commit, snapshot: Snapshot, rows: Ints, start: int, stop: int | None) -> None:
    """Keep steps [start, stop) of each episode. A negative number counts from its end."""
    for block in _blocks(rows):
        draft = Draft(snapshot, block)
        steps = draft.records[:, records.STEPS]
        lows = np.full_like(steps, start) + steps * (start < 0)
        highs = steps if stop is None else np.full_like(steps, stop) + steps * (stop < 0)
        if (wrong := np.flatnonzero((lows < 0) | (lows >= highs) | (highs > steps))).size:
            raise InvalidValueError(
                f"Episode {draft.records[wrong[0], records.ID]} has {counted(int(steps[wrong[0]]), 'step')}, so "
                f"it cannot be trimmed to those from {start} up to {'its end' if stop is None else stop}. "
                "Keep at least one step, and stay within the episode."
            )
        cut = np.flatnonzero(highs - lows < steps)
        kept = np.stack([lows, highs], axis=1)[cut]
        by_field = [
            _kept_checksums(snapshot, name, block[cut], draft.records[cut], kept) for name in snapshot.root.fields
        ]
        for k, edges, checksums in zip(cut.tolist(), kept.tolist(), zip(*by_field, strict=True), strict=True):
            draft.set_checksums(k, commit, dict(zip(snapshot.root.fields, checksums, strict=True)))
            draft.keep_steps(k, *edges)
        draft.add_to(commit)


def _kept_checksums(snapshot: Snapshot, name: str, rows: Ints, episodes: Ints, kept: Ints) -> list[KeptChecksums]:
    """The checksums of a field in the `kept` steps, [start, stop), of each episode, given as its record.

    The whole episode is compared with its old checksum too, so that damaged rows do not get a valid one.
    """
    field, column = snapshot.root.fields[name], snapshot.columns[name]
    is_state = field.kind == "state"
    firsts = episodes[:, records.FIRST_STEP] + is_state * rows
    counts = episodes[:, records.STEPS] + is_state
    old = episodes[:, records.FIELD_CHECKSUMS + list(snapshot.root.fields).index(name)]
    read_together = not is_encoded(field) and counts.sum() * float(column.row_bytes) <= BLOCK_BYTES
    values = column.read_runs(firsts, counts) if read_together else None

    def checksum(start: int, stop: int) -> int:
        return snapshot.checksum(name, start, stop) if values is None else records.checksum([values[start:stop]])

    def kept_checksums(start: int, stop: int) -> KeptChecksums:
        if values is None:
            return snapshot.kept_checksums(name, start, stop)
        found = checksum(start, stop)
        return KeptChecksums(found, found)

    starts = np.cumsum(counts) - counts if read_together else firsts
    checksums = []
    for k, (at, count, low, high) in enumerate(np.column_stack([starts, counts, kept]).tolist()):
        checksums.append(kept_checksums(at + low, at + high + is_state))
        if checksum(at, at + count) != old[k]:
            raise snapshot.mismatch(name, int(firsts[k]), int(episodes[k, records.ID]))
    return checksums


def add_checksums(commit: Commit, snapshot: Snapshot, name: str, checksums: Mapping[int, KeptChecksums]) -> None:
    """Give trimmed episodes, by table row, their checksums of the field `name`, which this commit adds."""
    for block in _blocks(np.array(sorted(checksums), np.int64)):
        draft = Draft(snapshot, block)
        both = np.stack([draft.records, snapshot.records(block, as_copied=True)], axis=2)[:, records.FIELD_CHECKSUMS :]
        for k, (row, pairs) in enumerate(zip(block.tolist(), both.tolist(), strict=True)):
            known = dict(zip(snapshot.root.fields, map(KeptChecksums._make, pairs), strict=True))
            draft.set_checksums(k, commit, known | {name: checksums[row]})
        draft.add_to(commit)
