"""From a store to another format. Each module's `write(data, path, notes)` makes one, and notes what it cannot hold."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from replaystore._arguments import one_of
from replaystore._messages import counted
from replaystore.dataset import Dataset
from replaystore.dataset import open as open_store
from replaystore.errors import InvalidValueError, ReplayStoreError, StorageError
from replaystore.formats.exports import diffusion_policy, flat, minari, tables
from replaystore.formats.exports.target import ExportTarget
from replaystore.formats.log import ConversionLog
from replaystore.storage.sources.locations import Location, as_text, is_url
from replaystore.storage.store import staged

WRITERS: dict[str, Callable[[Dataset, ExportTarget, ConversionLog], None]] = {
    "minari": minari.write,
    "d4rl": flat.write_hdf5,
    "diffusion_policy": diffusion_policy.write,
    "npz": flat.write_npz,
    "parquet": tables.write_parquet,
    "csv": tables.write_csv,
}
_SUFFIXES = {".hdf5": "d4rl", ".h5": "d4rl", ".npz": "npz", ".parquet": "parquet", ".csv": "csv"}


@dataclass(frozen=True)
class Exported:
    """What `export` wrote. `changed` and `left_out` say what the format could not hold as it was."""

    path: str
    format: str
    episodes: int
    steps: int
    changed: list[str]
    left_out: list[str]

    def __str__(self) -> str:
        size = f"{counted(self.episodes, 'episode')}, {counted(self.steps, 'step')}"
        notes = [*(f"Changed: {note}" for note in self.changed), *(f"Left out: {note}" for note in self.left_out)]
        return "\n".join([f"Exported {size} to {self.path} as {self.format}.", *notes])


def export(data: Dataset | Location, path: Location, *, format: str | None = None) -> Exported:
    """Write a dataset, or any selection of one, in another format: whole or not at all, and only where nothing is yet.

    `format` is "minari", "d4rl", "diffusion_policy", "npz", "parquet" or "csv". It may be left out if `path` ends in
    .hdf5, .h5, .npz, .parquet or .csv. Rows are streamed in blocks, so no episode has to fit in memory.
    """
    if is_url(text := as_text(path)):
        raise InvalidValueError("Exports are written to a local path, not to a URL.")
    if (format := _SUFFIXES.get(Path(text).suffix.lower()) if format is None else format) is None:
        raise InvalidValueError(f"The name {text} does not tell a format. Give one: {', '.join(WRITERS)}.")
    write = WRITERS[one_of("format", format, WRITERS)]
    data = data if isinstance(data, Dataset) else open_store(data)
    if not len(data):
        raise InvalidValueError("The dataset has no episodes to export.")
    notes = ConversionLog()
    with staged(text) as scratch:
        try:
            write(data, ExportTarget(Path(scratch), Path(os.path.abspath(text))), notes)
        except OSError as error:
            if isinstance(error, ReplayStoreError):
                raise
            raise StorageError(f"{text} could not be written: {error.strerror or error}.") from error
    said, steps = notes.to_json(), sum(length * count for length, count in notes.lengths.items())
    return Exported(text, format, notes.lengths.total(), steps, said["assumed"], said["left_out"])
