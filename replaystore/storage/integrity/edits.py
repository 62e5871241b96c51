"""What is left of the edits of a damaged store: its amendments, and the checksums of its added fields."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Ints
from replaystore.storage.amendments import amend_records, amendments_in_bounds, details_in_bounds, pieces
from replaystore.storage.columns.base import BLOCK_BYTES, run_rows
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.format import records
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.records import AMENDED_ROW, Amendment, Detail
from replaystore.storage.format.root import AMENDMENT_BYTES, AMENDMENT_DETAILS, AMENDMENTS, Root, checksums_array
from replaystore.storage.integrity.salvage import Faults, SalvageColumn, intact_rows, is_metadata

Mask = NDArray[np.bool_]


class SalvagedEdits:
    """Both tables of amendments name the episode. So unless both are damaged, it is known which episode lost one.

    Attributes:
        lost: how many amendments cannot be read, and cannot be traced to their episodes either.
    """

    def __init__(self, root: Root, columns: Mapping[str, StoredColumn], faults: Faults) -> None:
        self._root = root
        self._columns = columns
        self._faults = faults
        added = [name for name, stored in root.stored.items() if stored.is_added]
        self._checksums = {name: self._read(checksums_array(name), 2) for name in added}
        numbers, amendments = self._read(AMENDMENTS, Amendment.COLUMNS)
        numbers, amendments = self._keep(AMENDMENTS, numbers, amendments, amendments_in_bounds(root, amendments))
        detailed, details = self._read(AMENDMENT_DETAILS, Detail.COLUMNS)
        is_named = (details[:, AMENDED_ROW] >= 0) & (details[:, AMENDED_ROW] < root.end.episodes)
        detailed, details = self._keep(AMENDMENT_DETAILS, detailed, details, is_named)
        self._numbers = np.union1d(numbers, detailed)
        self.lost = root.end.amendments - root.first.amendments - len(self._numbers)
        self._amendments, has_amendment = _rows_at(self._numbers, numbers, amendments)
        self._details, has_details = _rows_at(self._numbers, detailed, details)
        rows = np.where(has_amendment, self._amendments[:, AMENDED_ROW], self._details[:, AMENDED_ROW])
        kept = rows >= root.first.episodes  # the bytes of the others may have been freed
        agrees = (self._details[:, AMENDED_ROW] == rows) & details_in_bounds(root, self._details)
        self._keep(AMENDMENT_DETAILS, self._numbers, self._details, agrees | ~has_details | ~kept)
        self._sound = has_amendment & has_details & agrees & kept
        for column in (Detail.METADATA, Detail.CHECKSUMS):
            self._check_bytes(column)
        self._order = np.argsort(rows, kind="stable")
        self._sorted_rows = rows[self._order]

    def _read(self, array: str, width: int) -> tuple[Ints, Ints]:
        blocks = [(np.empty(0, np.int64), np.empty((0, width), np.int64))]
        if array in self._columns:
            blocks += intact_rows(self._columns[array], self._faults)
        return np.concatenate([numbers for numbers, _ in blocks]), np.concatenate([rows for _, rows in blocks])

    def _keep(self, array: str, numbers: Ints, rows: Ints, good: Mask) -> tuple[Ints, Ints]:
        if good.all():  # also if the store has no such array
            return numbers, rows
        return self._faults.keep_consistent(self._root.layouts[array], numbers, rows, good)

    def _check_bytes(self, column: int) -> None:
        """Check the metadata, or the checksums, that each amendment points to."""
        wanted = np.flatnonzero(self._sound & (self._details[:, column] != records.AS_WRITTEN))
        sizes = self._details[wanted, column + 1]
        for group in np.split(wanted, np.flatnonzero(np.diff(np.cumsum(sizes) // BLOCK_BYTES)) + 1):
            for k, piece in zip(group.tolist(), self._pieces(self._details[group, column : column + 3]), strict=True):
                if piece is None or (column == Detail.METADATA and piece and not is_metadata(piece)):
                    self._sound[k] = False
                    layout = self._root.layouts[AMENDMENT_BYTES]
                    start, size = self._details[k, column : column + 2].tolist()
                    for shard in layout.shards(start, start + max(size, 1)):
                        self._faults.add(layout.key(shard), f"does not match amendment {self._numbers[k]}")

    def _pieces(self, places: Ints) -> list[bytes | None]:
        if not len(places):
            return []
        with suppress(DamagedFileError):  # the caller names the files
            return pieces(SalvageColumn(self._columns[AMENDMENT_BYTES]), places)
        return [self._pieces(place[None])[0] for place in places] if len(places) > 1 else [None]

    def checksums(self, name: str, numbers: Ints, rows: Ints) -> tuple[Ints, Mask]:
        """The checksums of a field in these `rows` of the episode table, as written, and which of them are known."""
        stored = self._root.stored[name]
        if stored.is_added:
            found, is_known = _rows_at(numbers, *self._checksums[name])
            return found[:, 1], is_known
        return rows[:, records.FIELD_CHECKSUMS + stored.number], numbers < (stored.dropped or self._root.end).episodes

    def amended(self, numbers: Ints, rows: Ints) -> tuple[Ints, Mask, Mask]:
        """`Snapshot.records` of these `rows` of the table, which are sound as amended, and which are trimmed."""
        checksums = [self.checksums(name, numbers, rows)[0] for name in self._root.fields]
        rows = np.column_stack([rows[:, : records.FIELD_CHECKSUMS], *checksums])
        written_steps = rows[:, records.STEPS].copy()
        sound = np.ones(len(rows), bool)
        trimmed = np.zeros(len(rows), bool)
        low, high = (np.searchsorted(self._sorted_rows, numbers, side) for side in ("left", "right"))
        if (amended := np.flatnonzero(high > low)).size:
            episodes = np.repeat(np.arange(len(rows)), high - low)
            every = self._order[run_rows(low, high - low)]  # an earlier version must stay inside the episode too
            stops = self._amendments[every, Amendment.FIRST_T] + self._amendments[every, Amendment.STEPS]
            fits = stops <= rows[episodes, records.STEPS]
            self._keep(AMENDMENTS, self._numbers[every], every, fits)
            self._sound[every] &= fits
            latest = self._order[high[amended] - 1]
            sound[amended] = self._sound[latest]
            amended, latest = amended[sound[amended]], latest[sound[amended]]
            details = self._details[latest]
            rows[amended] = amend_records(self._root, rows[amended], self._amendments[latest], details, self._trimmed)
            trimmed[amended] = details[:, Detail.CHECKSUMS] != records.AS_WRITTEN
        return rows, sound, trimmed | (rows[:, records.STEPS] != written_steps)

    def _trimmed(self, details: Ints) -> list[bytes]:
        return [piece or b"" for piece in self._pieces(details[:, Detail.CHECKSUMS : Detail.END_BYTE])]


def _rows_at(wanted: Ints, numbers: Ints, rows: Ints) -> tuple[Ints, Mask]:
    """The `wanted` rows, given some `rows` and their ascending `numbers`; and which were there. Others are zeros."""
    places = np.searchsorted(numbers, wanted)
    is_there = places < len(numbers)
    is_there[is_there] = numbers[places[is_there]] == wanted[is_there]
    found = np.zeros((len(wanted), rows.shape[1]), np.int64)
    found[is_there] = rows[places[is_there]]
    return found, is_there
