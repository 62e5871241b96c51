"""Snapshots of several stores, read as one snapshot. Nothing is copied but their episode tables."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import xxhash

from replaystore._arrays import Ints
from replaystore.errors import InvalidValueError, UnknownNameError
from replaystore.schema import Field
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.concat import concat_columns
from replaystore.storage.columns.stored import share_mappings
from replaystore.storage.episode_table import EpisodeTable
from replaystore.storage.format import records
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.format.root import MAX_SPLITS, Counts, Root
from replaystore.storage.snapshot import Snapshot


class ConcatRoot(Root):
    """What a concat has of a root. Its counts and its commit are the stores' sums, and it lists no arrays."""

    @property
    def edits(self) -> tuple[int, ...]:
        """Any commit counts, since an episode that one store gains moves the table rows of the stores after it."""
        return (self.commit,)


class ConcatTable(EpisodeTable):
    """The stores' tables end to end, with the concat's ids, split codes and step rows."""

    def __init__(self, tables: list[EpisodeTable], step_shifts: Ints, split_codes: list[Ints]) -> None:
        self.first = 0
        self.ascending = False
        self.ids = np.concatenate([table.ids * len(tables) + k for k, table in enumerate(tables)])
        shifts = np.repeat(step_shifts, [len(table.ids) for table in tables])
        self.step_starts = np.concatenate([table.step_starts for table in tables]) + shifts
        self.step_stops = np.concatenate([table.step_stops for table in tables]) + shifts
        self.flags = np.concatenate([table.flags for table in tables])
        splits = [codes.astype(np.uint16)[table.splits] for codes, table in zip(split_codes, tables, strict=True)]
        self.splits = np.concatenate(splits)


class ConcatSnapshot:
    """It reads like a `Snapshot`. Episode i of store k has the id i * len(stores) + k, however the stores grow.

    Table rows and the rows of fields hold for this snapshot only. The caller has checked that every store has `fields`,
    apart from their compression, or has no fields yet.
    """

    def __init__(
        self, stores: Sequence[Snapshot], fields: dict[str, Field], attrs: dict[str, Any], options: StoreOptions
    ) -> None:
        self.stores = tuple(stores)
        roots = [store.root for store in stores]
        self.root = ConcatRoot(
            options,
            attrs,
            id=xxhash.xxh3_128_hexdigest("".join(sorted(root.id for root in roots)).encode()),
            commit=sum(root.commit for root in roots),
            next_id=max(root.next_id for root in roots) * len(roots),
            end=Counts(*map(sum, zip(*(root.end for root in roots), strict=True))),
            splits=tuple(dict.fromkeys(name for root in roots for name in root.splits)),
            fields=fields,
        )
        self.table_offsets: Ints = np.cumsum([0, *(len(store.table.ids) for store in stores)])
        # The range of a store is far wider than its rows, so that no reader takes two stores' rows for neighbours.
        most_rows = max(root.end.steps - root.first.steps for root in roots) + int(self.table_offsets[-1])
        self._bits = max(most_rows.bit_length() + 1, 24)
        self._check_limits()
        self._filled = np.flatnonzero([bool(root.fields) for root in roots])  # the stores that have columns
        step_shifts = np.zeros(len(roots), np.int64)
        step_shifts[self._filled] = [(n << self._bits) - roots[k].first.steps for n, k in enumerate(self._filled)]
        self._row_shifts = self.table_offsets[:-1] - [store.table.first for store in stores]
        self._shifts = {"step": step_shifts, "state": step_shifts + self._row_shifts}
        code_of = {name: code for code, name in enumerate(self.root.splits)}
        split_codes = [np.array([code_of[name] for name in root.splits]) for root in roots]
        self.table: EpisodeTable = ConcatTable([store.table for store in stores], step_shifts, split_codes)
        self.columns: dict[str, Column] = {name: self._column(field) for name, field in fields.items()}
        share_mappings([column for store in stores for column in store.arrays.values()])

    def _check_limits(self) -> None:
        if len(self.root.splits) > MAX_SPLITS:
            raise InvalidValueError(f"A concat has up to {MAX_SPLITS} splits, not {len(self.root.splits):,}.")
        if max(self.root.next_id, len(self.stores) << self._bits) > 2**62:
            raise InvalidValueError("These stores have too many ids or rows for one concat, which counts up to 2^62.")

    def _column(self, field: Field) -> Column:
        parts = [self.stores[k].columns[field.name] for k in self._filled]
        return concat_columns(parts, self._shifts[field.kind][self._filled].astype(np.int64), self._bits)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConcatSnapshot, (self.stores, self.root.fields, self.root.attrs, self.root.options)

    def live_rows(self) -> Ints:
        shifts = zip(self.stores, self._row_shifts, strict=True)
        return np.concatenate([store.live_rows() + shift for store, shift in shifts])

    def origins(self, ids: Ints) -> tuple[Ints, Ints]:
        """For each id, the position of its store, and the id that the episode has there."""
        return ids % len(self.stores), ids // len(self.stores)

    def _by_store(self, rows: Ints) -> Iterator[tuple[Snapshot, Ints, Ints]]:
        """Each store that has some of these table rows, their places in `rows`, and its own numbers for them."""
        owners = self.origins(self.table.ids[rows])[0]
        for k in np.unique(owners):
            places = np.flatnonzero(owners == k)
            yield self.stores[k], places, rows[places] - self._row_shifts[k]

    def trimmed_off(self, rows: Ints) -> Ints:
        out = np.empty((2, len(rows)), np.int64)
        for store, places, own in self._by_store(rows):
            out[:, places] = store.trimmed_off(own)
        return out

    def records(self, rows: Ints, *, as_copied: bool = False) -> Ints:
        """The stores' own rows, with the concat's ids and split codes, and checksums in the order of its fields."""
        out = np.empty((len(rows), records.FIELD_CHECKSUMS + len(self.root.fields)), np.int64)
        for store, places, own in self._by_store(rows):
            position = {name: at for at, name in enumerate(store.root.fields, records.FIELD_CHECKSUMS)}
            columns = [*range(records.FIELD_CHECKSUMS), *(position[name] for name in self.root.fields)]
            out[places] = store.records(own, as_copied=as_copied)[:, columns]
        out[:, records.ID] = self.table.ids[rows]
        out[:, records.SPLIT] = self.table.splits[rows]
        return out

    def metadata(self, episodes: Ints) -> list[dict[str, Any]]:
        own = episodes.copy()
        owners, own[:, records.ID] = self.origins(episodes[:, records.ID])
        by_store = {k: iter(self.stores[k].metadata(own[owners == k])) for k in np.unique(owners).tolist()}
        return [next(by_store[k]) for k in owners.tolist()]

    def saved_statistics(self, name: str) -> NoReturn:
        raise UnknownNameError(f"A concat has no saved statistics. Read {name!r} from one of its stores.")

    def mismatch(self, array: str, row: int, episode: int) -> DamagedFileError:
        own_id, k = divmod(episode, len(self.stores))
        return self.stores[k].mismatch(array, row - int(self._shifts[self.root.fields[array].kind][k]), own_id)


AnySnapshot = Snapshot | ConcatSnapshot
