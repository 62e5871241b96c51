"""`export`: writes a dataset in another format."""

import os
from dataclasses import dataclass
from pathlib import Path

from replaystore._messages import counted
from replaystore.dataset import Dataset, view_of
from replaystore.dataset import open as open_store
from replaystore.dataset.takes import warn_of_takes_left_out
from replaystore.errors import InvalidValueError, ReplayStoreError, StorageError
from replaystore.formats.builtin.shared.writing import ExportTarget
from replaystore.formats.log import ConversionLog
from replaystore.formats.registry import FORMATS, find_format, format_names
from replaystore.storage.sources.locations import Location, as_text, is_url
from replaystore.storage.store import staged
from replaystore.views.selections import refuse_repeated_ids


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
        lines = [*(f"Changed: {note}" for note in self.changed), *(f"Left out: {note}" for note in self.left_out)]
        return "\n".join([f"Exported {size} to {self.path} as {self.format}.", *lines])


def export(
    data: Dataset | Location, path: Location, *, format: str | None = None, fps: float | None = None
) -> Exported:
    """Write a dataset, or any selection of one, in another format. The write is atomic, and `path` must not exist.

    `replaystore export --help` lists the names for `format`. It may be left out if the ending of `path` implies one,
    as .hdf5, .h5, .npz, .parquet and .csv do. Rows are streamed in blocks, so no episode has to fit in memory. The
    result has `path`, `format`, `episodes` and `steps`, and sentences on what was `changed` and `left_out`.

    `fps` is the number of steps a second, which LeRobot needs. By default it is `data.attrs["fps"]`.

    Formats:
        lerobot, lerobot-v2.1: joint names come from `attrs["column_names"]`, and the robot from `attrs["robot_type"]`.
            "success" is `next.success`, and any other field "a/b" is `a.b`. If there are rewards or terminations,
            `next.done` marks each last step, with `next.truncated` unless it terminated. Frames that cannot be cut from
            their clip are coded again without loss. Cameras' statistics come from a sample of frames.
        minari: HDF5, with further fields in `infos`. Pictures take Minari 0.5.4 to read. Missing rewards become 0, and
            a terminated episode without its last observation repeats the one before. The dataset's id is its path
            below MINARI_DATASETS_PATH, or else below a folder named "datasets".
        d4rl, npz: a row per step, with `terminals`, `timeouts` and `next_observations`. A field that is named like a
            flag or an id, such as "dones", goes to `infos`.
        diffusion_policy: Zarr v2, as a folder, or as a zip if `path` ends in .zip.
        parquet, csv: a row per step, and a closing row for the last observation. A field "episode" has the column
            "episode (field)". CSV has a column for each number, such as "actions[0]", so brackets in a name are
            escaped as in a URL. Text that a spreadsheet would run as a formula starts with an apostrophe.
    """
    if is_url(text := as_text(path)):
        raise InvalidValueError("Exports are written to a local path, not to a URL.")
    if format is None:
        format = next((known.name for known in FORMATS if Path(text).suffix.lower() in known.suffixes), None)
    if format is None:
        choices = ", ".join(format_names(writable=True))
        raise InvalidValueError(f"The name {text} does not tell a format. Give one: {choices}.")
    chosen = find_format(format, writable=True)
    assert chosen.write is not None
    if fps is not None and not chosen.needs_fps:
        raise InvalidValueError(f"The format {format} has no place for fps. Leave it out.")
    data = data if isinstance(data, Dataset) else open_store(data)
    if not len(data):
        raise InvalidValueError("The dataset has no episodes to export.")
    refuse_repeated_ids(view_of(data).spans, "export")
    warn_of_takes_left_out(view_of(data))
    log = ConversionLog()
    with staged(text) as scratch:
        try:
            chosen.write(data, ExportTarget(Path(scratch), Path(os.path.abspath(text)), fps), log)
        except OSError as error:
            if isinstance(error, ReplayStoreError):
                raise
            raise StorageError(f"{text} could not be written: {error.strerror or error}.") from error
    messages = log.to_json()
    return Exported(text, format, log.lengths.total(), log.total_steps, messages["assumed"], messages["left_out"])
