"""From another format to a store."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from replaystore._arguments import one_of
from replaystore._nesting import flatten
from replaystore.dataset import Dataset, Writer, building
from replaystore.dataset import open as open_store
from replaystore.errors import InvalidTypeError, InvalidValueError, NotFoundError
from replaystore.formats.builtin import READERS, flat, tables
from replaystore.formats.containers import files, lost_interrupts
from replaystore.formats.detection import recognise, unread_files
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.episodes import episodes
from replaystore.formats.segmenting.sanity_checks import check_end_causes, check_file_ends
from replaystore.formats.segmenting.successors import FalseSuccessors
from replaystore.formats.source import Reading, SourceDataset
from replaystore.jobs import build
from replaystore.storage.sources.locations import Location, as_text, is_url, writable_path
from replaystore.storage.store import refuse_occupied

_STORE_OPTIONS = ("val_fraction", "split_seed", "dtypes", "compression")


def convert(source: Any, path: Location, *, format: str | None = None, **options: Any) -> Dataset:
    """Make a store from a dataset in another format. It appears whole or not at all, and only where nothing is yet.

    The result's `attrs["source"]` says what was found, assumed and left out, and how many rows and keys were read and
    stored. A guess that may change the data's meaning is also a warning, and so is a loss that you did not ask for.

    Args:
        source: a file or a folder, a pandas frame, or a dict of flat arrays.
        format: one of "minari", "d4rl", "robomimic", "d3rlpy", "diffusion_policy", "lerobot", "ogbench", "dreamer",
            "stable_baselines", "imitation", "npz", "rlds", "csv" and "parquet". By default the contents tell.
        columns: field -> the names, patterns or positions of its columns or keys, or None to leave it out. Besides
            any field's path: "next_observations", "episode", "terminated", "truncated", "done" (an end of either
            kind), "first" (an episode's first row), "split" and "metadata".
        episode_steps: a time limit that the source does not record.
        terminals: "truncated" if the source's ends are time limits, "terminated" if they mean that the task is over.
        alignment: what a row holds beside its observation. "steps": the action taken there and the reward that
            followed. "closing-row": the same, but an episode's last row has only an observation. "opening-row": the
            action and the reward that led there. "late-rewards": the action taken there, and the reward that led there.
        videos: False leaves out videos and pictures.
        partial: convert the whole episodes of an incomplete download.
        fill_chunks: read a Zarr array's missing chunks as its fill value.
        separator, decimal, header, encoding: of a CSV file. `header` is a line's number, or 0 for none.
        val_fraction, split_seed: for a source without splits, which is otherwise all train.
        dtypes, compression: as for `rs.create`.
    """
    store_options: dict[str, Any] = {"val_fraction": 0.0}
    store_options |= {name: options.pop(name) for name in _STORE_OPTIONS if name in options}
    known = [field.name for field in dataclasses.fields(ReadOptions) if field.init]
    if unknown := [name for name in options if name not in known]:
        raise InvalidTypeError(
            f"There is no option {unknown[0]!r}. Choose from: {', '.join([*known, *_STORE_OPTIONS])}."
        )
    reading = ReadOptions(**options)
    refuse_occupied(writable_path(path))
    one_of("format", format, (None, *READERS))
    while True:
        try:
            with lost_interrupts.watched():
                _write(source, path, format, reading, store_options)
            break
        except FalseSuccessors as error:
            if reading.false_successors.issuperset(error.args):
                raise
            reading.false_successors |= set(error.args)
    data = open_store(path)
    for warning in data.attrs["source"]["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return data


def _write(
    source: Any, path: Location, format: str | None, reading: ReadOptions, store_options: dict[str, Any]
) -> None:
    notes = ConversionLog()
    format, name, found = _open(source, format, reading, notes)
    if reading.false_successors:
        keys = listed(sorted(reading.false_successors))
        notes.found(f"Despite the name, {keys} is not another key's value one step later")

    def finish(writer: Writer, results: list[ConversionLog]) -> None:
        for result in results:
            notes.merge(result)
        if not notes.lengths:
            raise InvalidValueError(" ".join([f"{name or 'The source'} has no episode.", *notes.to_json()["left_out"]]))
        stored = writer.dataset()
        totals = notes.ledger.totals(name or "The source", stored.num_steps, stored.fields)
        check_end_causes(notes)
        check_file_ends(notes)
        if store_options["val_fraction"] and not notes.unsplit:
            notes.warn("--val-fraction changed nothing, since the source's own splits are kept")
        about = {"format": format, "name": name, **totals, **notes.to_json(), "details": found.details}
        names = {"column_names": notes.column_names} if notes.column_names else {}
        writer.update_attrs(found.attrs | names | {"source": about})

    store_options["state_fields"] = found.state_fields
    if name is None:  # what is in memory here is not sent to a cluster
        with building(path, **store_options) as writer:
            writer.add_episodes(_episodes(found.parts[0], reading, "The source", own := ConversionLog()))
            finish(writer, [own])
    else:
        parts = [partial(_part, read, reading, name) for read in found.parts]
        build(path, parts, description="Converting", finish=finish, **store_options)


def _open(
    source: Any, format: str | None, options: ReadOptions, notes: ConversionLog
) -> tuple[str, str | None, SourceDataset]:
    """The source's format, its name without the folders above it, and its parts."""
    is_frame = "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)
    if is_frame or isinstance(source, Mapping):
        if format is not None:
            raise InvalidValueError("format is for files. Say what keys mean with columns= and alignment= instead.")
        read = tables.frame_rows if is_frame else flat.in_memory
        return "frame" if is_frame else "arrays", None, SourceDataset([partial(read, source)])
    if not isinstance(source, str | os.PathLike) or not source:
        raise InvalidTypeError(
            f"The source must be a path, a pandas frame or a dict of flat arrays, not {source!r:.80}. "
            "Write a list of episodes with rs.create and add_episodes."
        )
    if is_url(text := as_text(source)):
        raise InvalidValueError("Only local files are converted. Download the dataset, and give its path.")
    if not os.path.exists(text):
        raise NotFoundError(f"There is nothing to convert at {text}.")
    with files.reading(text):
        format, place = recognise(Path(os.path.abspath(text)), format)
        if unread := unread_files(Path(os.path.abspath(text)), place, format):
            notes.left_out(f"The other data files in the folder: {listed(unread, 4)}", "Convert those separately.")
        return format, os.path.basename(os.path.abspath(text)), READERS[format](place, options, notes)


def _part(read: Reading, options: ReadOptions, name: str) -> Generator[dict[str, Any], None, ConversionLog]:
    """The episodes of one part, and then its notes."""
    yield from _episodes(read, options, name, notes := ConversionLog())
    return notes


def _episodes(read: Reading, options: ReadOptions, name: str, notes: ConversionLog) -> Iterator[dict[str, Any]]:
    first = None
    with files.reading(name):
        for rows in read(options, notes):
            for episode in episodes(rows, options, notes):
                arrays = flatten({key: value for key, value in episode.items() if key != "metadata"})
                shapes = {path: array.shape[1:] for path, array in arrays.items() if hasattr(array, "shape")}
                if odd := sorted(dict(shapes.items() ^ (first := first or shapes).items())):
                    raise InvalidValueError(
                        f"The episodes of {name} must have the same fields, of the same shapes, but that with the "
                        f"metadata {episode['metadata']!r:.120} differs from those before it in {listed(odd)}. "
                        "Leave a field or a group out with an empty --column NAME="
                    )
                notes.unsplit |= episode["split"] is None
                yield episode
