"""What the writers share: where to write, the episodes as flat fields, and blocks of rows."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _progress
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import BLOCK_BYTES, ArrayLike, block_rows
from replaystore.formats.log import ConversionLog, listed
from replaystore.schema import is_encoded, is_text
from replaystore.storage.columns.base import Column
from replaystore.storage.columns.encoded.column import EncodedColumn
from replaystore.storage.columns.encoded.episode import stream_episode
from replaystore.storage.format import records
from replaystore.storage.format.records import NO_LAST_OBSERVATION, RESUMED, TERMINATED
from replaystore.storage.media import pictures
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.system.threads import on_all_cores
from replaystore.views.view import parse_metadata

Block = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ExportTarget:
    path: Path  # a temporary path to write to
    final: Path  # where `path` is moved when the export is complete
    fps: float | None = None  # if the user gave one


@dataclass
class ExportEpisode:
    id: int
    steps: int
    fields: dict[str, ArrayLike]  # large ones are read on demand. Text is an array of `str` objects
    encoded: dict[str, EncodedRows]  # the fields that are stored as video or pictures, not decoded
    has_last_observation: bool
    terminated: bool
    resumed: bool
    split: str
    metadata: dict[str, Any]

    def end_flags(self, terminated_key: str, truncated_key: str) -> dict[str, ArrayLike]:
        """Both flags under these keys, with a row per step. One of the two is set on the last step."""

        def flags(is_set: bool) -> ArrayLike:
            rows = lazy.LazyArray((self.steps,), bool, lambda a, b: (np.arange(a, b) == self.steps - 1) & is_set)
            return rows if self.steps > 1 << 16 else rows[:]

        return {terminated_key: flags(self.terminated), truncated_key: flags(not self.terminated)}

    def picture_files(self, path: str, start: int, stop: int, log: ConversionLog) -> list[bytes]:
        """A file for each of these rows: the stored JPEG or PNG file if it shows the row, or else a new PNG file."""
        rows = self.encoded[path][start:stop] if path in self.encoded else None
        if rows is None:
            return _png_files(self.fields[path][start:stop])
        is_file = rows.index[:, records.FRAME] == records.NOT_A_CLIP
        recoded: Iterator[bytes] = iter(())
        if len(others := np.flatnonzero(~is_file)):
            text = f"{path!r} is written as PNG pictures where it is video, or files with red and blue swapped"
            log.assumed(text, "They lose nothing, but are larger.", frames=len(others))
            recoded = iter(_png_files(np.asarray(rows[others])))
        return [_stored_file(rows, row) if is_file[row] else next(recoded) for row in range(len(rows))]

    def step_rows(self, keys: Mapping[str, str]) -> dict[str, ArrayLike]:
        """Each field under its key in `keys`, without the row after the last action."""
        return {keys[path]: lazy.slice_rows(rows, 0, self.steps) for path, rows in self.fields.items()}


def _png_files(pixels: NDArray[Any]) -> list[bytes]:
    return on_all_cores(partial(pictures.encode, settings=None), list(pixels))


def _stored_file(rows: EncodedRows, row: int) -> bytes:
    file = rows.file(row)
    digest, start = rows.index[row, [records.CHECK, records.START]].tolist()
    if records.checksum([file]) != digest:
        raise rows.data.error(int(rows.numbers[row]), start, "it does not match its checksum")
    return file


def export_episodes(data: Dataset, log: ConversionLog, paths: Sequence[str] = ()) -> Iterator[ExportEpisode]:
    """Yield each episode, with only the fields in `paths` if any are given.

    Each is then counted in `log.lengths`, so a writer that drops steps must reduce `episode.steps`.
    """
    view = view_of(data)
    first_rows = {kind: view.spans.starts(kind) for kind in ("state", "step")}
    with _progress.task("Exporting", data.num_steps) as advance:
        for position, (stored, episode_id, split) in enumerate(view.stored_episodes()):
            has_last = not stored.flags & NO_LAST_OBSERVATION
            fields: dict[str, ArrayLike] = {}
            encoded: dict[str, EncodedRows] = {}
            for path in paths or stored.blocks:
                kind = view.fields[path].kind
                [(column, _, starts)] = view.column(path).by_part(first_rows[kind][position : position + 1])
                count = stored.steps + (has_last and kind == "state")
                if isinstance(column, EncodedColumn):
                    [rows] = stored.blocks[path]
                    assert isinstance(rows, EncodedRows)
                    stream_episode([rows])  # verifies the checksum, and decodes nothing
                    fields[path] = _decoded(rows[:count])
                    if rows.row_shape:
                        encoded[path] = rows[:count]
                elif is_text(view.fields[path]):
                    fields[path] = np.concatenate(list(stored.blocks[path]))[:count].astype(object)
                elif count * column.row_bytes <= lazy.BLOCK_BYTES:
                    fields[path] = np.concatenate(list(stored.blocks[path]))[:count]
                else:
                    deque(stored.blocks[path], maxlen=0)  # reading every block verifies the checksum
                    fields[path] = _lazy_rows(column, int(starts[0]), count)
            episode = ExportEpisode(
                id=episode_id,
                steps=stored.steps,
                fields=fields,
                encoded=encoded,
                has_last_observation=has_last,
                terminated=bool(stored.flags & TERMINATED),
                resumed=bool(stored.flags & RESUMED),
                split=split,
                metadata=parse_metadata(stored.metadata),
            )
            yield episode
            if episode.steps:
                log.lengths[episode.steps] += 1
            advance(stored.steps)


def _decoded(rows: EncodedRows) -> ArrayLike:
    """Pictures are decoded on demand, each once if reads move forward. Equal texts share one `str`."""
    if rows.row_shape:
        return lazy.read_ahead(lazy.LazyArray(rows.shape, rows.dtype, lambda a, b: np.asarray(rows[a:b])))
    _, firsts, places = np.unique(rows.index, axis=0, return_index=True, return_inverse=True)
    return np.asarray(rows[firsts]).astype(object)[places.ravel()]


def _lazy_rows(column: Column, first: int, count: int) -> ArrayLike:
    row = column.read(first, first + 1)
    return lazy.LazyArray((count, *row.shape[1:]), row.dtype, lambda a, b: column.read(first + a, first + b))


def blank_row(rows: ArrayLike) -> NDArray[Any]:
    """One row of zeros, or of empty text, for where a format needs a row that the field does not have."""
    return np.full((1, *rows.shape[1:]), "" if rows.dtype == object else 0, rows.dtype)


def lacks_last_observation(data: Dataset) -> NDArray[np.bool_]:
    return (view_of(data).spans.flags & NO_LAST_OBSERVATION).astype(bool)


def feature_names(data: Dataset) -> dict[str, list[Any]]:
    """The names of each field's columns, where the dataset has them."""
    known = data.attrs.get("column_names")
    return {path: names for path, names in known.items() if isinstance(names, list)} if isinstance(known, dict) else {}


def log_decoded(data: Dataset, paths: Iterable[str], log: ConversionLog) -> None:
    """Log which of these fields, all of which are written as arrays, were stored as video or pictures."""
    if decoded := [path for path in paths if is_encoded(data.fields[path]) and not is_text(data.fields[path])]:
        log.assumed(f"The frames of {listed(decoded)} are decoded, so they may take far more space")


def log_lost_last_observations(data: Dataset, log: ConversionLog) -> None:
    if with_last := int((~lacks_last_observation(data)).sum()):
        log.left_out("The observation after each episode's last action", episodes=with_last)


def log_lost_labels(
    data: Dataset, log: ConversionLog, kept_metadata: tuple[str, ...] = (), kept_attrs: tuple[str, ...] = ()
) -> None:
    """Log the splits, metadata and attributes that a format cannot hold."""
    table = data.table()
    if set(table["split"]) != {"train"}:
        log.left_out("Which split an episode is in", "To keep them apart, export each with --split.")
    if lost := {key: None for metadata in table["metadata"] for key in metadata if key not in kept_metadata}:
        log.left_out(f"The episodes' metadata: {listed(lost)}")
    if (view_of(data).spans.flags & RESUMED).any():
        log.left_out("Which episodes resume a longer run")
    log_lost_attrs(data, log, kept_attrs)


def log_lost_attrs(data: Dataset, log: ConversionLog, kept: tuple[str, ...] = ()) -> None:
    if lost := [key for key in data.attrs if key not in ("source", *kept)]:
        log.left_out(f"The dataset's attributes: {', '.join(map(repr, lost))}")


def check_keys(keys: list[str]) -> None:
    """Refuse fields that would overwrite the format's own arrays, or name a place outside the file."""
    for key in keys:
        if keys.count(key) > 1 or {".", ".."} & set(key.replace("\\", "/").split("/")) or "\0" in key:
            raise InvalidValueError(
                f"This format cannot have a field named {key!r}. Rename it with `replaystore edit --rename-field`."
            )


def in_blocks(episodes: Iterable[Mapping[str, ArrayLike]]) -> Iterator[tuple[int, Block]]:
    """Yield (first row number, block) for blocks of a few megabytes. Short episodes are joined, and long ones cut."""
    pending: list[Block] = []
    start = 0
    size = 0
    for arrays in episodes:
        step = block_rows(*arrays.values())
        for first in range(0, next(iter(arrays.values())).shape[0], step):
            pending.append({key: array[first : first + step] for key, array in arrays.items()})
            size += sum(_size(rows) + 256 for rows in pending[-1].values())  # a small array is mostly overhead
            if size >= 2 * BLOCK_BYTES:
                block = _concatenate(pending)
                pending = []
                size = 0
                yield start, block
                start += len(next(iter(block.values())))
    if pending:
        yield start, _concatenate(pending)


def _size(rows: NDArray[Any]) -> int:
    return rows.nbytes + (sum(map(len, filter(None, rows))) if rows.dtype == object else 0)


def _concatenate(blocks: list[Block]) -> Block:
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
