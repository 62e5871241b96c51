"""Decoding rows of an index: each file and each packet once, on all cores."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.errors import ReplayStoreError
from replaystore.storage.format import records
from replaystore.storage.format.records import SWAPPED
from replaystore.storage.media import packet_table, pictures
from replaystore.storage.media.index import File, FileBytes
from replaystore.storage.media.packet_table import BOX_SIZE, PacketTable
from replaystore.storage.media.resizing import resize
from replaystore.storage.media.video_decoder import decode_frames
from replaystore.storage.system.threads import core_count, on_all_cores, raise_if_abandoned

MAX_CACHED_BYTES = 64 << 20  # of packet tables
_FRAME_BYTES = 37  # in a table
_TABLE_BYTES = 1500  # of a table's Python objects
_TASKS_PER_CORE = 8
_tables: dict[tuple[Hashable, File], PacketTable] = {}  # by owner and clip, so a store's snapshots share them
_cached_bytes = 0


class Decoding:
    """One request: fill `out[places[i]]` from `index[i]`, which is row `rows[i]` of a field with this `shape`.

    Pictures are resized if the rows of `out` have another height and width.
    """

    def __init__(self, data: FileBytes, shape: tuple[int, ...], index: Ints, rows: Ints, places: Ints, out: Array):
        self._data = data
        self._shape = shape
        self._out = out
        self._size = (out.shape[1], out.shape[2]) if shape else (0, 0)
        self._places: dict[File, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by file and frame
        self._row_of: dict[File, int] = {}
        for (*columns, frame), row, place in zip(index.tolist(), rows.tolist(), places.tolist(), strict=True):
            file = File(*columns)
            self._places[file][frame].append(place)
            self._row_of[file] = row

    def request(self) -> list[Callable[[], None]]:
        """Start fetching the bytes that the rows need, and return the jobs that decode them."""
        is_text = not self._shape
        singles = [file for file, frames in self._places.items() if is_text or min(frames) < 0]
        clips = sorted(self._places.keys() - singles, key=lambda file: file.start)
        self._data.prefetch([(file.start, file.start + file.size) for file in singles])
        jobs: list[Callable[[], None]] = [partial(self._decode_single, file) for file in singles]
        return jobs + self._clip_jobs(clips) if clips else jobs

    def run(self) -> None:
        jobs = self.request()
        if not self._shape:  # text is too little work for other threads
            _run_all(jobs)
            return
        size = -(-len(jobs) // (_TASKS_PER_CORE * core_count()))
        on_all_cores(_run_all, [jobs[at : at + size] for at in range(0, len(jobs), max(size, 1))])

    def _decode_single(self, file: File) -> None:
        with self._blaming(file):
            data = self._data.view(file.start, file.start + file.size).tobytes()
            if records.checksum([data]) != file.digest or len(self._places[file]) > 1:
                raise ValueError("it does not match its checksum")
            [(mark, places)] = self._places[file].items()
            if self._shape:
                pixels = resize(pictures.decode(data, self._shape, self._out.dtype), self._size)
                self._out[places] = pixels[..., ::-1] if mark == SWAPPED else pixels
            else:
                self._out[places] = np.array(data.decode(), self._out.dtype)

    def _clip_jobs(self, clips: list[File]) -> list[Callable[[], None]]:
        """A job for each group of frames that share a keyframe. The packets that they need are requested here."""
        self._prefetch_tables([file for file in clips if (self._data.owner, file) not in _tables])
        jobs: list[Callable[[], None]] = []
        ranges = []
        for file in clips:
            frames = sorted(self._places[file])
            with self._blaming(file):
                table = load_table(self._data, file)
                self._check_clip(table, frames)
            by_keyframe = defaultdict(list)
            for frame in frames:
                by_keyframe[int(table.start_of[frame])].append(frame)
            for first, group in by_keyframe.items():
                stop = min(group[-1] + 1 + table.delay, len(table.packets))
                ranges.append((file.start + int(table.offsets[first]), file.start + int(table.offsets[stop])))
                jobs.append(partial(self._decode_clip, file, table, group))
        self._data.prefetch(ranges)
        return jobs

    def _prefetch_tables(self, clips: list[File]) -> None:
        """The last bytes of a clip say how large its table is, so this takes two rounds."""
        self._data.prefetch([_last_bytes(file, BOX_SIZE.size) for file in clips])
        self._data.prefetch([_table_range(self._data, file) for file in clips])

    def _check_clip(self, table: PacketTable, frames: list[int]) -> None:
        size = (table.format.height, table.format.width)
        if size != self._shape[:2] or self._shape[2:] not in ((), (1,), (3,)) or self._out.dtype != np.uint8:
            raise ValueError(f"its frames are {size[0]} x {size[1]}, and the field's are {list(self._shape)}")
        if frames[-1] >= len(table.packets):
            raise ValueError(f"it has no frame {frames[-1]}")

    def _decode_clip(self, file: File, table: PacketTable, frames: list[int]) -> None:
        def read(start: int, stop: int) -> Array:
            return self._data.view(file.start + start, file.start + stop)

        with self._blaming(file):
            decoded = decode_frames(self._data.owner, table, read, frames, self._size)
            for pixels, frame in zip(decoded, frames, strict=True):
                if self._shape[2:] != (3,):  # grey is coded as three equal channels
                    pixels = pixels[..., 1].reshape(self._out.shape[1:])
                for place in self._places[file][frame]:
                    self._out[place] = pixels

    @contextmanager
    def _blaming(self, file: File) -> Iterator[None]:
        """Turn the reason why a file is invalid into an error that says which file it is."""
        try:
            yield
        except ReplayStoreError:
            raise
        except ValueError as error:
            raise self._data.error(self._row_of[file], file.start, str(error)) from error


def load_table(data: FileBytes, clip: File) -> PacketTable:
    """A clip's packet table. Raises `ValueError` with the reason if it is invalid."""
    global _cached_bytes
    if (table := _tables.get((data.owner, clip))) is not None:
        return table
    box = data.view(*_table_range(data, clip)).tobytes()
    if records.checksum([box]) != clip.digest:
        raise ValueError("its packet table does not match its checksum")
    table = packet_table.decode(box, clip.size)
    size = _TABLE_BYTES + 2 * len(table.format.config) + _FRAME_BYTES * len(table.packets)
    if _cached_bytes + size > MAX_CACHED_BYTES:  # draws are random, so starting again is as good as any eviction order
        _tables.clear()
        _cached_bytes = 0
    _cached_bytes += size
    _tables[data.owner, clip] = table
    return table


def check_digest(data: FileBytes, row: Ints) -> None:
    """Raise `ValueError` unless one row of an index matches the file that it points to. Nothing is decoded."""
    file = File(*row[: records.FRAME].tolist())
    if row[records.FRAME] >= 0:
        load_table(data, file)
    elif records.checksum([data.view(file.start, file.start + file.size)]) != file.digest:
        raise ValueError("it does not match its checksum")


def _table_range(data: FileBytes, clip: File) -> tuple[int, int]:
    """Where a clip says that its table is. The range is empty if no table can be that large."""
    size = int.from_bytes(data.view(*_last_bytes(clip, BOX_SIZE.size)).tobytes())
    return _last_bytes(clip, size if size <= packet_table.MAX_BOX_BYTES else 0)


def _last_bytes(clip: File, count: int) -> tuple[int, int]:
    end = clip.start + clip.size
    return max(end - count, clip.start), end


def _run_all(jobs: list[Callable[[], None]]) -> None:
    for job in jobs:
        raise_if_abandoned()
        job()
