"""Checking every checksum of a store, without stopping at damage. `verify` and rescues both use this."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from replaystore import _progress
from replaystore._arrays import Ints
from replaystore.errors import InvalidValueError
from replaystore.storage.amendments import AMENDED_METADATA
from replaystore.storage.columns.encoded.column import EncodedColumn
from replaystore.storage.columns.encoded.episode import ReadBudget
from replaystore.storage.columns.encoding import open_column
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.format import descriptions, documents, records
from replaystore.storage.format import root as roots
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.field_edits import FieldEdit
from replaystore.storage.format.root import (
    CACHE_KEY,
    EPISODES,
    MAX_CACHE_BYTES,
    METADATA,
    STATISTICS,
    bytes_array,
)
from replaystore.storage.integrity.checks import Findings, Runs, check_encoded, check_runs, check_shards, group_by_size
from replaystore.storage.integrity.edits import SalvagedEdits
from replaystore.storage.integrity.lost_root import LOSSES, Rootless, rebuilt_root
from replaystore.storage.integrity.salvage import Faults, SalvageColumn
from replaystore.storage.integrity.table import SalvagedTable
from replaystore.storage.sources.base import ByteSource
from replaystore.storage.sources.folder import Folder
from replaystore.storage.sources.locations import read_root
from replaystore.storage.tasks import run_tasks

_TASK_BYTES = 64 << 20
_TASK_SHARDS = 64
ParseStatistics = Callable[[dict[str, Any]], object]  # raises InvalidValueError if they are invalid


class _Check(NamedTuple):
    """One task of a group: the `runs` of the episodes that are `covered`. It can spoil only those that are `needed`."""

    array: str
    runs: Runs
    covered: NDArray[np.bool_]
    needed: NDArray[np.bool_]


class _Group(NamedTuple):
    numbers: Ints
    records: Ints
    good: NDArray[np.bool_]  # so far
    checks: list[_Check]


class IntegrityScan:
    """The constructor checks documents, shard indexes and statistics. Exhaust `sound_episodes()` to check the data."""

    def __init__(self, source: ByteSource, root: roots.Root, parse_statistics: ParseStatistics) -> None:
        self.source = source
        self.root = root
        self._parse_statistics = parse_statistics
        self.columns = {array: open_column(source, root, array) for array in root.layouts}
        self.faults = Faults()
        self.sound = 0  # how many episodes match their checksums
        self.damaged: list[int] = []  # the ids of those that do not
        self.unnamed = 0  # episodes whose id is lost with their row of the table
        self.statistics: list[str] = []  # the names of the saved statistics that can be read
        self.lost_statistics: list[str] = []
        self._check_documents()
        if root.fields:
            self._check_shards()
            self._check_statistics()
        self._table = SalvagedTable(root, self.columns, self.faults)
        self.lost_deletions = self._table.lost_deletions
        self._edits = SalvagedEdits(root, self.columns, self.faults)
        self.lost_amendments = self._edits.lost

    def runs(self, array: str, numbers: Ints, rows: Ints) -> Runs:
        """Locate episodes in `array`, given their row `numbers` in the episode table and their records."""
        if array == METADATA:
            columns = (records.ID, records.FIRST_BYTE, records.BYTES, records.METADATA_CHECKSUM)
            return Runs(*(rows[:, index] for index in columns))
        return self._field_runs(
            array, numbers, rows, rows[:, records.FIELD_CHECKSUMS + list(self.root.fields).index(array)]
        )

    def _field_runs(self, name: str, numbers: Ints, rows: Ints, checksums: Ints) -> Runs:
        starts, counts = rows[:, records.FIRST_STEP], rows[:, records.STEPS]
        if self.root.stored[name].field.kind == "state":
            starts, counts = starts + numbers, counts + 1
        return Runs(rows[:, records.ID], starts, counts, checksums)

    def encoded_column(self, name: str) -> EncodedColumn:
        """An encoded field, read in a way that gets past damage elsewhere in its shards."""
        index, data = (SalvageColumn(self.columns[array]) for array in (name, bytes_array(name)))
        return EncodedColumn(self.root, name, cast(StoredColumn, index), cast(StoredColumn, data))

    def sound_episodes(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield (row numbers, records) in groups, for episodes that are intact as they are now, and not deleted.

        What only earlier versions hold is checked too. Damage there is a fault of its file, but costs no episode.
        """
        if not self.root.fields:
            return
        waiting: deque[_Group] = deque()  # groups whose tasks have been handed out

        def tasks() -> Iterator[partial[Findings]]:
            for numbers, rows in self._groups():
                waiting.append(group := self._plan(numbers, rows))
                for array, runs, _, _ in group.checks:
                    if array in self.root.byte_extents:
                        yield partial(check_encoded, self.encoded_column(array), runs)
                    else:
                        yield partial(check_runs, self.columns[array], runs, array == METADATA)

        budgets = {name: ReadBudget(self.columns[bytes_array(name)]) for name in self.root.byte_extents}
        results = run_tasks(tasks())
        with _progress.task("Checking episodes", self.root.end.steps - self.root.first.steps) as advance:
            for first in results:
                numbers, rows, good, checks = waiting.popleft()
                for check, findings in zip(checks, itertools.chain([first], results), strict=False):
                    self._add_faults(findings.faults)
                    for episode, size in findings.claims:
                        budgets[check.array].charge(episode, size)
                    good[check.covered] &= findings.good | ~check.needed[check.covered]
                live = ~np.isin(numbers, self._table.deleted)
                self.damaged += rows[live & ~good, records.ID].tolist()
                self.sound += int(np.count_nonzero(live & good))
                yield numbers[live & good], rows[live & good]
                advance(int(rows[:, records.STEPS].sum()))
        self.damaged += self._table.lost_ids
        self.unnamed = self._table.unnamed

    def _plan(self, numbers: Ints, written: Ints) -> _Group:
        rows, good, trimmed = self._edits.amended(numbers, written)
        trimmed &= ~np.isin(numbers, self._table.deleted)  # those have no checksums for the fields added since
        every = np.ones(len(rows), bool)
        as_written = rows[:, records.FIRST_BYTE] < AMENDED_METADATA
        checks = [_Check(METADATA, self.runs(METADATA, numbers, written), every, as_written)]
        for name in self.root.stored:
            checksums, is_known = self._edits.checksums(name, numbers, written)
            needed = ~trimmed & (name in self.root.fields)
            good &= is_known | ~needed
            if is_known.any():
                checks.append(
                    _Check(name, self._field_runs(name, numbers, written, checksums).part(is_known), is_known, needed)
                )
            if name in self.root.fields and trimmed.any():
                checks.append(_Check(name, self.runs(name, numbers, rows).part(trimmed), trimmed, every))
        return _Group(numbers, rows, good, checks)

    def _groups(self) -> Iterator[tuple[Ints, Ints]]:
        steps = max(self.root.end.steps - self.root.first.steps, 1)
        encoded = [(end - first) / steps for first, end in self.root.byte_extents.values()]
        row_bytes = max([self.columns[name].row_bytes for name in self.root.fields] + encoded)
        for numbers, rows in self._table.valid_rows():
            sizes = (rows[:, records.STEPS] + 1) * float(row_bytes) + rows[:, records.BYTES]
            for low, high in group_by_size(sizes, _TASK_BYTES):
                yield numbers[low:high], rows[low:high]

    def _check_shards(self) -> None:
        def tasks() -> Iterator[partial[Faults]]:
            for column in self.columns.values():
                shards = column.layout.shards(column.first, column.end)
                for at in range(0, len(shards), _TASK_SHARDS):
                    yield partial(check_shards, column, shards[at : at + _TASK_SHARDS])

        for faults in run_tasks(tasks()):
            self._add_faults(faults)

    def _check_statistics(self) -> None:
        for name in self.root.statistics:
            with self.faults.catching():
                self.saved_statistics(name)
                self.statistics.append(name)
        self.lost_statistics = [name for name in self.root.statistics if name not in self.statistics]

    def saved_statistics(self, name: str) -> bytes:
        (start, size, checksum), column = self.root.statistics[name], self.columns[STATISTICS]
        data = b"".join(block.data for block in SalvageColumn(column).blocks(start, start + size))
        if records.checksum([data]) == checksum:
            with suppress(InvalidValueError):
                self._parse_statistics(documents.parse_object(data) or {})
                return descriptions.statistics_after(data, start, self.root.field_edits)
        key = column.layout.key(start // column.layout.shard_rows)
        raise self.source.damaged(key, f"holds damaged statistics {name!r}")

    def _check_documents(self) -> None:
        """Check each array's `zarr.json` and the statistics cache. The next writer repairs these."""
        for array, layout in self.root.layouts.items():
            key, expected = f"{layout.name}/{roots.KEY}", self.root.zarr_metadata(array)
            with self.faults.catching():
                data = self.source.document(key, roots.MAX_BYTES)
                document = documents.parse_object(data or b"") or {}
                shape, attributes = document.get("shape"), document.get("attributes")
                if array == EPISODES and isinstance(attributes, dict):  # its field edits are written after the root's
                    expected["attributes"].pop("field_edits", None)
                    with suppress(KeyError, TypeError, ValueError, AttributeError):
                        edits = [FieldEdit.parse(entry).to_json() for entry in attributes["field_edits"]]
                        expected["attributes"]["field_edits"] = edits
                if isinstance(shape, list) and shape and type(shape[0]) is int:
                    expected["shape"][0] = shape[0]  # brought up to date only when a writer opens or closes
                if data != documents.seal(expected):
                    self.faults.add(key, "is missing" if data is None else "is cut short, or was changed")
        with self.faults.catching():
            data = self.source.document(CACHE_KEY, MAX_CACHE_BYTES)
            if data is not None and not documents.is_sealed(data):
                self.faults.add(CACHE_KEY, "is cut short, or was changed")

    def _add_faults(self, faults: Faults) -> None:
        for key, fault in faults.items():
            self.faults.add(key, fault)


def start_scan(source: ByteSource, parse_statistics: ParseStatistics) -> IntegrityScan:
    """Start a scan. If a local store has lost its root, the scan uses a rebuilt one where possible."""
    try:
        root = read_root(source)
    except DamagedFileError as error:
        folder = Rootless(source.location) if isinstance(source, Folder) else None
        if folder is None or (rebuilt := rebuilt_root(folder)) is None:
            raise
        scan = IntegrityScan(folder, rebuilt, parse_statistics)
        scan.faults[roots.KEY] = f"{error.fault}; {LOSSES}"
        return scan
    return IntegrityScan(source, root, parse_statistics)
