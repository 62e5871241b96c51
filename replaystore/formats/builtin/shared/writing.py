"""What every export needs: where to write, and the episodes with their fields flat."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _progress
from replaystore.dataset import Dataset, view_of
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import Array
from replaystore.formats.log import ConversionLog
from replaystore.storage.columns.base import Column
from replaystore.storage.format.records import NO_LAST_OBSERVATION, RESUMED, TERMINATED
from replaystore.views.view import parse_metadata


@dataclass(frozen=True)
class ExportTarget:
    path: Path  # to write to
    final: Path  # where that will be once it is whole


@dataclass
class ExportEpisode:
    id: int
    steps: int
    fields: dict[str, Array]  # large ones are read on demand
    has_last_observation: bool
    terminated: bool
    resumed: bool
    split: str
    metadata: dict[str, Any]

    def ends(self, terminated: bool) -> Array:
        """A flag for each step, set on the last if the episode ended in that way."""
        flagged = self.steps - 1 if self.terminated == terminated else -1
        flags = lazy.Lazy((self.steps,), bool, lambda start, stop: np.arange(start, stop) == flagged)
        return flags if self.steps > 1 << 16 else flags[:]


def episodes(data: Dataset, notes: ConversionLog) -> Iterator[ExportEpisode]:
    """Each episode, which is counted in `notes` with the steps that the caller has left it."""
    view = view_of(data)
    with _progress.task("Exporting", data.num_steps) as advance:
        for position, (stored, episode_id, split) in enumerate(view.stored_episodes()):
            has_last = not stored.flags & NO_LAST_OBSERVATION
            fields: dict[str, Array] = {}
            for path, blocks in stored.blocks.items():
                kind = view.fields[path].kind
                column = view.column(path)
                count = stored.steps + (has_last and kind == "state")
                if count * column.row_bytes <= lazy.BLOCK_BYTES:
                    fields[path] = np.concatenate(list(blocks))[:count]
                else:
                    deque(blocks, maxlen=0)  # reading every block verifies the checksum
                    first = int(view.spans[position : position + 1].starts(kind)[0])
                    fields[path] = _on_demand(column, first, count)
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
            notes.lengths.update([episode.steps] if episode.steps else [])
            advance(stored.steps)


def _on_demand(column: Column, first: int, count: int) -> Array:
    sample = column.read(first, first + 1)
    shape = (count, *sample.shape[1:])
    return lazy.Lazy(shape, sample.dtype, lambda start, stop: column.read(first + start, first + stop))


def window(array: Array, start: int, stop: int) -> Array:
    """Rows `start` to `stop`, without reading them."""
    if isinstance(array, np.ndarray):
        return array[start:stop]
    return lazy.Lazy((stop - start, *array.shape[1:]), array.dtype, lambda a, b: array[start + a : start + b])


def lacks_last_observation(data: Dataset) -> NDArray[np.bool_]:
    return (view_of(data).spans.flags & NO_LAST_OBSERVATION).astype(bool)


def note_labels(data: Dataset, notes: ConversionLog) -> None:
    """Say what a format that is only arrays loses."""
    table = data.table()
    if set(table["split"]) != {"train"}:
        notes.left_out("Which split an episode is in", "To keep them apart, export each with --split.")
    if any(table["metadata"]):
        notes.left_out("The episodes' metadata")
    if (view_of(data).spans.flags & RESUMED).any():
        notes.left_out("Which episodes resume a longer run")
    note_attrs(data, notes)


def note_attrs(data: Dataset, notes: ConversionLog, kept: tuple[str, ...] = ()) -> None:
    if lost := [key for key in data.attrs if key not in ("source", *kept)]:
        notes.left_out(f"The dataset's attributes: {', '.join(map(repr, lost))}")
