"""`EncodedRows`: rows that travel as the files that hold them, so that moving them decodes nothing."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._extras import require
from replaystore.errors import ReplayStoreError
from replaystore.schema import TEXT
from replaystore.storage.format import records
from replaystore.storage.format.records import FRAME, INDEX_COLUMNS, NOT_A_CLIP, SIZE, START
from replaystore.storage.media import clips
from replaystore.storage.media.decoding import Decoding, load_table
from replaystore.storage.media.index import File, FileBytes, MemoryBytes, stored_size
from replaystore.storage.media.packet_table import PacketTable

_DECODED_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class EncodedRows:
    """A lazy array. Slicing it gives encoded rows again, and `np.asarray` decodes it.

    Attributes:
        encoding: the `compression` of a new field that is made for these rows.
        numbers: the number of each row where it came from, for errors.
        verify: set if these are exactly one stored episode. It takes the checksum of what was copied, and raises if
            that is not the episode's.
        is_trimmed: whether that episode may have been trimmed, so that its clips can hold frames that it lost.
    """

    encoding: str
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    data: FileBytes
    index: Ints
    numbers: Ints
    verify: Callable[[int], None] | None = None
    is_trimmed: bool = False

    @classmethod
    def from_files(
        cls,
        encoding: str,
        files: Sequence[bytes],
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
        name: str,
        mark: int = NOT_A_CLIP,
    ) -> "EncodedRows":
        """A row for each picture or text. Equal files are kept once. `name` says in errors where they came from."""
        entries: dict[bytes, tuple[int, ...]] = {}
        end = 0
        for file in files:
            if file not in entries:
                entries[file] = (records.checksum([file]), end, len(file), mark)
                end += len(file)
        index = np.array([entries[file] for file in files], np.int64).reshape(-1, INDEX_COLUMNS)
        return cls(encoding, row_shape, dtype, MemoryBytes(b"".join(entries), name), index, np.arange(len(files)))

    @classmethod
    def from_clip(cls, clip: clips.Clip, frames: Ints, row_shape: tuple[int, ...], name: str) -> "EncodedRows":
        """A row for each of these frames of a clip."""
        index = np.empty((len(frames), INDEX_COLUMNS), np.int64)
        index[:, :FRAME] = records.checksum([clip.data[-clip.table_bytes :]]), 0, len(clip.data)
        index[:, FRAME] = frames
        return cls("video", row_shape, np.dtype(np.uint8), MemoryBytes(clip.data, name), index, np.arange(len(frames)))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | Ints) -> "EncodedRows":
        return replace(self, index=self.index[rows], numbers=self.numbers[rows], verify=None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        out = np.empty(self.shape, self.dtype)
        self.decode_into(out, np.arange(len(self)))
        return out if dtype is None else out.astype(dtype, copy=False)

    def decode_into(self, out: Array, places: Ints) -> None:
        """Put row i in `out[places[i]]`. Pictures are resized to fit."""
        Decoding(self.data, self.row_shape, self.index, self.numbers, places, out).run()

    def prefetch(self) -> None:
        """Start fetching the bytes that decoding these rows will need."""
        rows = self[np.flatnonzero(np.diff(self.index, axis=0, prepend=-1).any(axis=1))]  # text repeats for many rows
        out = np.empty((0, *self.row_shape), self.dtype)
        Decoding(self.data, self.row_shape, rows.index, rows.numbers, np.arange(len(rows)), out).request()

    def decoded_blocks(self) -> Iterator[Array]:
        """The decoded rows, in pieces of bounded size."""
        row_bytes = int(np.prod(self.row_shape)) * self.dtype.itemsize
        if self.dtype == TEXT:
            row_bytes += int(self.index[:, SIZE].max(initial=0))
        size = max(_DECODED_BLOCK_BYTES // row_bytes, 1)
        return (np.asarray(self[at : at + size]) for at in range(0, len(self), size))

    def stored_size(self) -> int:
        """The bytes of the files that hold these rows. Raises if the rows disagree about where those lie."""
        size = stored_size(self.index)
        if size is None:
            raise self._error("the index has it overlap another file")
        return size

    def by_file(self) -> Iterator["EncodedRows"]:
        """The runs of consecutive rows that lie in one file."""
        changes = np.flatnonzero(np.diff(self.index[:, :FRAME], axis=0).any(axis=1)) + 1
        edges = [0, *changes.tolist(), len(self)] if len(self) else []
        return (self[low:high] for low, high in itertools.pairwise(edges))

    def file(self, row: int) -> bytes:
        """The file that holds a row, unchecked."""
        start, size = self.index[row, [START, SIZE]].tolist()
        return self.data.read(start, start + size).tobytes()

    def packet_table(self) -> PacketTable:
        """That of the first row's clip. Raises `ValueError` with the reason if it is invalid."""
        return load_table(self.data, File(*self.index[0, :FRAME].tolist()))

    def without_unused_frames(self) -> Iterator["EncodedRows"]:
        """The same rows, in clips that start and end as near to them as keyframes allow. Nothing is decoded."""
        is_whole = self.verify is not None and not self.is_trimmed
        if is_whole or not len(self) or self.index[:, FRAME].min() < 0:
            yield self
            return
        self.stored_size()  # a damaged row must not get a valid check in the new clip
        runs = list(self.by_file())
        is_interleaved = len(runs) > len(np.unique(self.index[:, START]))
        if is_interleaved or not any(run._has_unused_packets() for run in runs):
            yield self
        else:  # every clip, since cutting checks each packet, and `verify` cannot check a part of the episode
            yield from (run._cut() for run in runs)

    def remuxed(self, fps: Fraction, max_bytes: float) -> "EncodedRows | None":
        """These rows of one clip, in a new clip at `fps` of only the packets they need, unless those are too large."""
        with self._naming_errors():
            table = self.packet_table()
            needed = self._needed_packets(table)
        return self._cut(fps) if table.offsets[needed.stop] - table.offsets[needed.start] <= max_bytes else None

    def _error(self, reason: str) -> Exception:
        return self.data.error(int(self.numbers[0]), int(self.index[0, START]), reason)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except ReplayStoreError:
            raise
        except (ValueError, LookupError, require("av", "video").FFmpegError) as error:
            raise self._error(str(error)) from error

    def _needed_packets(self, table: PacketTable) -> range:
        frames = self.index[:, FRAME]
        return range(table.start_of[frames.min()], table.packet_of[frames].max() + 1)

    def _has_unused_packets(self) -> bool:
        with self._naming_errors():
            table = self.packet_table()
            return len(self._needed_packets(table)) < len(table.packets)

    def _cut(self, fps: Fraction | None = None) -> "EncodedRows":
        with self._naming_errors():
            table = self.packet_table()
            needed = self._needed_packets(table)
            clip = clips.shorten(self.file(0), table, needed.start, needed.stop, fps)
        frames = np.searchsorted(clip.times, self.index[:, FRAME])
        return EncodedRows.from_clip(clip, frames, self.row_shape, "a clip")
