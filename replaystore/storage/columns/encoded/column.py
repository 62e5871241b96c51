"""Reading an encoded field."""

import bisect
from collections.abc import Callable, Hashable

import numpy as np

from replaystore._arrays import Array, Bytes, Ints
from replaystore.schema import MAX_ROW_BYTES, MAX_TEXT_BYTES, is_text
from replaystore.storage.columns.base import Column, run_rows
from replaystore.storage.columns.encoding import open_column
from replaystore.storage.columns.raw import RawColumn
from replaystore.storage.columns.stored import StoredColumn
from replaystore.storage.format import records
from replaystore.storage.format.damage import DamagedFileError
from replaystore.storage.format.records import CHECK, FRAME, SIZE, START
from replaystore.storage.format.root import EPISODES, Root, bytes_array
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.sources.base import ByteSource, Extent
from replaystore.storage.system import buffers
from replaystore.storage.system.memory import address_of, will_need

_MAX_UNCHECKED_SHARDS = 1024  # that one range of bytes may cross


class EncodedColumn(Column):
    """Decodes the rows of a video, picture or text field. `size` is a (height, width) to scale pictures to."""

    def __init__(
        self, root: Root, name: str, index: StoredColumn, data: StoredColumn, size: tuple[int, ...] = ()
    ) -> None:
        self._field = field = root.stored[name].field
        super().__init__(field.dtype, size + field.shape[len(size) :])
        self._root = root
        self.index = index
        self.data = data
        self._files = _StoredFiles(root, name, data)

    def resized(self, size: tuple[int, int]) -> "EncodedColumn":
        return EncodedColumn(self._root, self._field.name, self.index, self.data, size)

    def take(self, rows: Ints) -> Array:
        flat = rows.ravel()
        places = np.flatnonzero(flat != -1)
        out = buffers.empty((len(flat), *self.shape), self.dtype)
        out[flat == -1] = np.zeros((), self.dtype)
        self.take_tasks(flat[places], out, places)
        return out.reshape(rows.shape + self.shape)

    def take_tasks(self, rows: Ints, out: Array, places: Ints) -> list[Callable[[], None]]:
        self.encoded(rows, self.index.take(rows)).decode_into(out, places)
        return []

    def read(self, start: int, stop: int) -> Array:
        out = buffers.empty((stop - start, *self.shape), self.dtype)
        self.read_encoded(start, stop).decode_into(out, np.arange(stop - start))
        return out

    def read_runs(self, starts: Ints, counts: Ints) -> Array:
        return self.take(run_rows(starts, counts))  # decoding the rows between the runs would cost more than it saves

    def read_encoded(self, start: int, stop: int) -> EncodedRows:
        """Rows [start, stop), not decoded."""
        return self.encoded(np.arange(start, stop), self.index.read(start, stop))

    def encoded(self, rows: Ints, stored: Ints) -> EncodedRows:
        """These rows, given their rows of the stored index. All that they point to is checked to be in the array."""
        index = stored.copy()
        index[:, CHECK] -= records.row_checks(stored, rows)
        starts, sizes = index[:, START], index[:, SIZE]
        max_size = MAX_TEXT_BYTES if is_text(self._field) else 2 * MAX_ROW_BYTES
        good = (
            (starts >= self.data.first) & (starts <= self.data.end) & (sizes >= 0) & (sizes <= self.data.end - starts)
        )
        lowest = records.SWAPPED if self._field.shape[2:] == (3,) else records.NOT_A_CLIP
        good &= (index[:, FRAME] >= 0) | ((index[:, FRAME] >= lowest) & (sizes <= max_size))
        if is_text(self._field):
            good &= index[:, FRAME] == records.NOT_A_CLIP
        if not good.all():
            row = int(rows[good.argmin()])
            key = self.index.layout.key(row // self.index.layout.shard_rows)
            episode = _episode_of(self._root, self._field.name, self.index, row)
            raise self.index.source.damaged(key, f"points outside the field's bytes, in episode {episode}")
        return EncodedRows(self._field.compression, self._field.shape, self.dtype, self._files, index, rows)

    def prefetch(self, rows: Ints) -> None:
        self.index.prefetch(rows)  # `take` requests the files itself

    def prefetch_runs(self, starts: Ints, stops: Ints) -> None:
        self.index.prefetch_runs(starts, stops)
        rows = run_rows(starts, stops - starts)
        self.encoded(rows, self.index.take(rows)).prefetch()

    def prepare(self) -> None:
        self.index.prepare()
        self.data.prepare()


def open_field(source: ByteSource, root: Root, name: str) -> EncodedColumn:
    return EncodedColumn(root, name, open_column(source, root, name), open_column(source, root, bytes_array(name)))


class _StoredFiles:
    """An encoded field's array of bytes, as `FileBytes`."""

    def __init__(self, root: Root, name: str, data: StoredColumn) -> None:
        self._root = root
        self._name = name
        self._data = data
        self._is_mapped = isinstance(data, RawColumn) and not data.source.remote
        self.owner: Hashable = (data.source.location, root.id)

    def read(self, start: int, stop: int) -> Bytes:
        return self._data.read(start, stop)

    def view(self, start: int, stop: int) -> Bytes:
        if not self._is_mapped:  # a remote page would fetch far more than these bytes, and a salvaged one may be cut
            return self._data.read(start, stop)
        self._check_long_range(start, stop)
        parts = self._data.mapped_bytes([(start, stop)])
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])

    def prefetch(self, ranges: list[tuple[int, int]]) -> None:
        data, layout = self._data, self._data.layout
        for start, stop in ranges:
            self._check_long_range(start, stop)
        if not data.source.remote:
            for part in data.mapped_bytes(ranges):
                will_need(address_of(part), len(part))
            return
        data.fetch_indexes(shard for start, stop in ranges for shard in layout.shards(start, stop))
        extents = []
        for start, stop in ranges:
            for shard in layout.shards(start, stop):
                base = shard * layout.shard_rows
                low, high = max(start, base), min(stop, base + layout.shard_rows)
                extents.append(Extent(layout.key(shard), layout.index_bytes + low - base, high - low))
        data.source.prefetch(extents)

    def _check_long_range(self, start: int, stop: int) -> None:
        """A forged index could have millions of shards listed before the first is found missing."""
        if stop - start > _MAX_UNCHECKED_SHARDS * self._data.layout.shard_rows:
            for shard in self._data.layout.shards(start, stop):
                self._data.check_shard(shard)

    def error(self, row: int, start: int, reason: str) -> DamagedFileError:
        key = self._data.layout.key(start // self._data.layout.shard_rows)
        episode = _episode_of(self._root, self._name, self._data, row)
        return self._data.source.damaged(key, f"holds a file of episode {episode} that cannot be read: {reason}")


def _episode_of(root: Root, name: str, column: StoredColumn, row: int) -> int:
    """The id of the episode that has this row of a field. It reads the table again, since only errors need it."""
    table = open_column(column.source, root, EPISODES)
    is_state = root.stored[name].field.kind == "state"

    def first_row(number: int) -> int:
        return int(table.read(number, number + 1)[0, records.FIRST_STEP]) + is_state * number

    number = max(bisect.bisect(range(table.end), row, table.first, key=first_row) - 1, table.first)
    return int(table.read(number, number + 1)[0, records.ID])
