"""Reading an untrusted spool as one episode, whose rows stay in the file until they are copied."""

from array import array
from collections.abc import Callable, Hashable
from fractions import Fraction
from typing import Any

import numpy as np

from replaystore._arguments import integer
from replaystore._arrays import Array, Bytes, Ints
from replaystore.errors import InvalidValueError, StorageError
from replaystore.schema import DTYPES, MAX_TEXT_BYTES, Field, check_names, is_encoded, is_text
from replaystore.storage.columns.zstd import codec
from replaystore.storage.format import documents, records
from replaystore.storage.format.field_edits import parse_field
from replaystore.storage.media import packet_stream, packet_table
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.spool.files import FILE_ENTRY, MAX_RECORD_BYTES, DamagedRecordError, Kind, Record, SpoolFile
from replaystore.storage.spool.writing import FORMAT

Convert = Callable[[Array], Array]


class SpooledTake:
    """The steps that all fields of a spool have. Raises `InvalidValueError` for sound records that make no sense.

    Attributes:
        field_edits: how often the store's fields had been edited when it had those of the take.
        labels: the `split` and `metadata`, and `terminated` if the take is finished.
        is_finished: whether its ending and all its steps are there.
        damage: why reading stopped before the end of the file. A last record that is cut short is no damage.
    """

    def __init__(self, spool: SpoolFile) -> None:
        self.store_id: str | None = None
        self.field_edits = 0
        self.labels: dict[str, Any] = {}
        self.damage: str | None = None
        self.arrays: dict[str, SpooledArray] = {}
        self._spool = spool
        self._columns: list[SpooledArray | _SpooledFiles] = []
        self._ending: dict[str, Any] | None = None
        try:
            for record, offset in spool.records():
                self._add(record, offset)
        except DamagedRecordError as error:
            self.damage = str(error)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            reason = f"it lacks {error}" if type(error) is KeyError else str(error).rstrip(".")
            raise InvalidValueError(f"It is not a spool that this replaystore can read: {reason:.300}.") from error
        self.steps = max(min((c.count - (c.field.kind == "state") for c in self._columns), default=0), 0)
        self.is_finished = self._ending is not None and self._ending["steps"] == self.steps
        if self._ending is not None and self.is_finished:
            self.labels |= {"terminated": self._ending["terminated"], "metadata": self._ending["metadata"]}
        for column in self._columns:
            column.count = self.steps + (column.field.kind == "state")

    def encoded_rows(self, fps: Fraction) -> dict[str, EncodedRows]:
        """The fields that are not among `arrays`."""
        return {column.field.name: column.rows(fps) for column in self._columns if isinstance(column, _SpooledFiles)}

    def _add(self, record: Record, offset: int) -> None:
        if (record.kind == Kind.START) != (self.store_id is None):
            raise ValueError("it must have one start, as its first record")
        if record.kind == Kind.START:
            self._start(documents.parse_object(record.body) or {})
        elif record.kind == Kind.END:
            ending = documents.parse_object(record.body) or {}
            self._ending = {key: ending[key] for key in ("steps", "terminated", "metadata")}
        else:
            self._columns[record.field].add(record, offset)

    def _start(self, start: dict[str, Any]) -> None:
        if start["format"] != FORMAT:
            raise ValueError(f"its format is {start['format']!r:.20}, and not {FORMAT}")
        check_names([entry["name"] for entry in start["fields"]])
        for field in map(parse_field, start["fields"]):
            if is_encoded(field):
                self._columns.append(_SpooledFiles(self._spool, field))
            else:
                self.arrays[field.name] = SpooledArray(self._spool, field)
                self._columns.append(self.arrays[field.name])
        self.field_edits = integer("field_edits", start["field_edits"], 0)
        self.labels = {"split": start["split"], "metadata": dict(start["metadata"])}
        self.store_id = str(start["store"])


class SpooledArray:
    """A lazy array. In a store that has no episode yet its records may differ in dtype, and `dtype` holds them all."""

    def __init__(self, spool: SpoolFile, field: Field) -> None:
        self.field = field
        self.count = 0
        self.dtype = field.dtype
        self._spool = spool
        self._values_in_row = int(np.prod(field.shape))
        self._blocks = array("q")  # the first row, rows, offset, size and dtype of each record

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count, *self.field.shape)

    def add(self, record: Record, offset: int) -> None:
        dtype = np.dtype(DTYPES[record.dtype])
        size = record.rows * self._values_in_row * dtype.itemsize
        is_raw = self.field.compression == "raw"
        if record.kind != Kind.ROWS or not 0 < size <= MAX_RECORD_BYTES or (is_raw and size != len(record.body)):
            raise ValueError(f"a record does not fit {self.field!r}")
        self._blocks.extend((self.count, record.rows, offset, len(record.body), record.dtype))
        self.dtype = np.promote_types(self.dtype, dtype)
        self.count += record.rows

    def read(self, start: int, stop: int, convert: Convert) -> Array:
        """Rows [start, stop), which exist. `convert` gives the rows of each record one dtype."""
        blocks = np.frombuffer(self._blocks, np.int64).reshape(-1, 5)
        low, high = np.searchsorted(blocks[:, 0], [start + 1, stop])
        parts = []
        for first, rows, offset, size, code in blocks[low - 1 : high].tolist():
            dtype = np.dtype(DTYPES[code])
            data: Any = self._spool.read(offset, size)
            if self.field.compression != "raw":
                chunks = codec.decompress([data], rows * self._values_in_row * dtype.itemsize)
                if chunks is None:
                    raise StorageError(f"{self._spool.path} holds invalid rows of {self.field.name!r}.")
                data = chunks[0]
            block = np.frombuffer(data, dtype).reshape(rows, *self.field.shape)
            parts.append(convert(block[max(start - first, 0) : stop - first]))
        return np.concatenate(parts)


class _SpooledFiles:
    """The texts, pictures or video packets of a field, one for each row."""

    def __init__(self, spool: SpoolFile, field: Field) -> None:
        self.field = field
        self.count = 0
        self._spool = spool
        self._stream: packet_stream.Stream | None = None
        self._files = array("q")  # the checksum, offset and size of each, and whether it is a keyframe

    def add(self, record: Record, offset: int) -> None:
        if record.kind == Kind.STREAM and not self.count and not is_text(self.field):
            self._stream = packet_stream.parse_description(record.body, self.field.shape)
            return
        entries = np.frombuffer(record.body, FILE_ENTRY, record.rows)
        at = entries.nbytes
        sizes = entries["size"].astype(np.int64)
        low, high = (0, MAX_TEXT_BYTES) if is_text(self.field) else (1, packet_table.MAX_PACKET_BYTES)
        fits = at + sizes.sum() == len(record.body) and low <= sizes.min() <= sizes.max() <= high
        if record.kind != Kind.FILES or not fits or not (self.count or entries["is_key"][0]):
            raise ValueError(f"a record does not fit {self.field!r}")
        for size, is_key in entries.tolist():
            data = memoryview(record.body)[at : at + size]
            if is_text(self.field):
                str(data, "utf-8")  # raises if it is not valid
            self._files.extend((records.checksum([data]), offset + at, size, bool(is_key)))
            at += size
        self.count += record.rows

    def rows(self, fps: Fraction) -> EncodedRows:
        checksums, offsets, sizes, is_key = np.frombuffer(self._files, np.int64).reshape(-1, 4)[: self.count].T
        data = _JoinedBytes(self._spool)
        index = np.empty((self.count, records.INDEX_COLUMNS), np.int64)
        if self._stream is None:
            _, firsts, file_of = np.unique(checksums, return_index=True, return_inverse=True)  # equal files, once
            starts = data.add_ranges(offsets[firsts], sizes[firsts])
            index[:] = np.column_stack([checksums, starts[file_of], sizes, np.full_like(sizes, records.NOT_A_CLIP)])
        else:
            for clip in packet_stream.wrap(self._stream, sizes, checksums, is_key != 0, fps):
                start = data.size
                data.add_bytes(clip.head)
                data.add_ranges(offsets[clip.packets], sizes[clip.packets])
                data.add_bytes(clip.tail)
                index[clip.packets, : records.FRAME] = clip.digest, start, data.size - start
                index[clip.packets, records.FRAME] = np.arange(clip.packets.stop - clip.packets.start)
        field = self.field
        return EncodedRows(field.compression, field.shape, field.dtype, data, index, np.arange(self.count))


class _JoinedBytes:
    """`FileBytes` that are pieces end to end, each either in memory or a range of a spool."""

    def __init__(self, spool: SpoolFile) -> None:
        self.owner: Hashable = object()
        self._spool = spool
        self._edges: Ints = np.zeros(1, np.int64)
        self._offsets: Ints = np.empty(0, np.int64)  # of each piece in the spool
        self._in_memory: dict[int, bytes] = {}  # by the number of the piece

    @property
    def size(self) -> int:
        return int(self._edges[-1])

    def add_ranges(self, offsets: Ints, sizes: Ints) -> Ints:
        """Returns where each of them starts here."""
        ends = self.size + np.cumsum(sizes)
        self._edges = np.append(self._edges, ends)
        self._offsets = np.append(self._offsets, offsets)
        return ends - sizes

    def add_bytes(self, data: bytes) -> None:
        self._in_memory[len(self._offsets)] = data
        self.add_ranges(np.array([0]), np.array([len(data)]))

    def read(self, start: int, stop: int) -> Bytes:
        parts = []
        piece = int(np.searchsorted(self._edges, start, "right")) - 1
        while start < stop:
            skip = start - int(self._edges[piece])
            size = min(stop, int(self._edges[piece + 1])) - start
            if piece in self._in_memory:
                parts.append(self._in_memory[piece][skip : skip + size])
            else:
                parts.append(self._spool.read(int(self._offsets[piece]) + skip, size))
            start += size
            piece += 1
        return np.frombuffer(b"".join(parts), np.uint8)

    view = read

    def prefetch(self, ranges: list[tuple[int, int]]) -> None:
        pass

    def error(self, row: int, start: int, reason: str) -> Exception:
        return InvalidValueError(f"Row {row} of {self._spool.path} cannot be read: {reason}.")
