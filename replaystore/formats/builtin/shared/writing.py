"""What the writers share: where to write, the episodes as flat fields, and blocks of rows."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _progress
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import BLOCK_BYTES, ArrayLike, block_rows
from replaystore.formats.log import ConversionLog
from replaystore.storage.columns.base import Column
from replaystore.storage.format.records import NO_LAST_OBSERVATION, RESUMED, TERMINATED
from replaystore.views.view import parse_metadata

Block = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ExportTarget:
    path: Path  # a temporary path to write to
    final: Path  # where `path` is moved when the export is complete


@dataclass
class ExportEpisode:
    id: int
    steps: int
    fields: dict[str, ArrayLike]  # large ones are read on demand
    has_last_observation: bool
    terminated: bool
    resumed: bool
    split: str
    metadata: dict[str, Any]

    def end_flags(self, *, terminated: bool) -> ArrayLike:
        """A flag for each step, set on the last step if the episode's own `terminated` equals the argument."""
        flagged = self.steps - 1 if self.terminated == terminated else -1
        flags = lazy.LazyArray((self.steps,), bool, lambda start, stop: np.arange(start, stop) == flagged)
        return flags if self.steps > 1 << 16 else flags[:]


def export_episodes(data: Dataset, log: ConversionLog) -> Iterator[ExportEpisode]:
    """Yield each episode, then count it in `log.lengths`. A writer that drops steps reduces `episode.steps` first."""
    view = view_of(data)
    with _progress.task("Exporting", data.num_steps) as advance:
        for position, (stored, episode_id, split) in enumerate(view.stored_episodes()):
            has_last = not stored.flags & NO_LAST_OBSERVATION
            fields: dict[str, ArrayLike] = {}
            for path, blocks in stored.blocks.items():
                kind = view.fields[path].kind
                column = view.column(path)
                count = stored.steps + (has_last and kind == "state")
                if count * column.row_bytes <= lazy.BLOCK_BYTES:
                    fields[path] = np.concatenate(list(blocks))[:count]
                else:
                    deque(blocks, maxlen=0)  # reading every block verifies the checksum
                    first = int(view.spans[position : position + 1].starts(kind)[0])
                    fields[path] = _lazy_rows(column, first, count)
            episode = ExportEpisode(
                id=episode_id,
                steps=stored.steps,
                fields=fields,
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


def _lazy_rows(column: Column, first: int, count: int) -> ArrayLike:
    sample = column.read(first, first + 1)
    shape = (count, *sample.shape[1:])
    return lazy.LazyArray(shape, sample.dtype, lambda start, stop: column.read(first + start, first + stop))


def slice_rows(array: ArrayLike, start: int, stop: int) -> ArrayLike:
    """Rows `start` to `stop`, without reading them."""
    if isinstance(array, np.ndarray):
        return array[start:stop]
    return lazy.LazyArray((stop - start, *array.shape[1:]), array.dtype, lambda a, b: array[start + a : start + b])


def lacks_last_observation(data: Dataset) -> NDArray[np.bool_]:
    return (view_of(data).spans.flags & NO_LAST_OBSERVATION).astype(bool)


def log_lost_labels(data: Dataset, log: ConversionLog) -> None:
    """Log the splits, metadata and attributes that a format of plain arrays cannot hold."""
    table = data.table()
    if set(table["split"]) != {"train"}:
        log.left_out("Which split an episode is in", "To keep them apart, export each with --split.")
    if any(table["metadata"]):
        log.left_out("The episodes' metadata")
    if (view_of(data).spans.flags & RESUMED).any():
        log.left_out("Which episodes resume a longer run")
    log_lost_attrs(data, log)


def log_lost_attrs(data: Dataset, log: ConversionLog, kept: tuple[str, ...] = ()) -> None:
    if lost := [key for key in data.attrs if key not in ("source", *kept)]:
        log.left_out(f"The dataset's attributes: {', '.join(map(repr, lost))}")


def check_keys(keys: list[str]) -> None:
    """Refuse fields that would overwrite the format's own arrays, or name a place outside the file."""
    for key in keys:
        if keys.count(key) > 1 or {".", ".."} & set(key.replace("\\", "/").split("/")) or "\0" in key:
            raise InvalidValueError(f"This format cannot have a field named {key!r}. Rename it with rs.transform.")


def in_blocks(episodes: Iterable[Mapping[str, ArrayLike]]) -> Iterator[tuple[int, Block]]:
    """Yield (first row number, block) for blocks of a few megabytes. Short episodes are joined, and long ones cut."""
    pending: list[Block] = []
    start = 0
    size = 0
    for arrays in episodes:
        step = block_rows(*arrays.values())
        for first in range(0, next(iter(arrays.values())).shape[0], step):
            pending.append({key: array[first : first + step] for key, array in arrays.items()})
            size += sum(rows.nbytes + 256 for rows in pending[-1].values())  # a small array is mostly overhead
            if size >= 2 * BLOCK_BYTES:
                block = _concatenate(pending)
                pending = []
                size = 0
                yield start, block
                start += len(next(iter(block.values())))
    if pending:
        yield start, _concatenate(pending)


def _concatenate(blocks: list[Block]) -> Block:
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
