"""`convert`: makes a store from a dataset in another format."""

import dataclasses
import itertools
import os
import sys
import warnings
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from replaystore._nesting import flatten, nest
from replaystore.dataset import Dataset, Writer, staged_writer
from replaystore.dataset import open as open_store
from replaystore.errors import InvalidTypeError, InvalidValueError, NotFoundError
from replaystore.formats.builtin import tables
from replaystore.formats.builtin.shared import flat
from replaystore.formats.containers import files, lost_interrupts
from replaystore.formats.detection import detect, unread_files
from replaystore.formats.keeping import Keeping
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.registry import FORMATS, Format, find_format
from replaystore.formats.segmenting import facts
from replaystore.formats.segmenting.episodes import episodes
from replaystore.formats.segmenting.sanity_checks import check_end_causes, check_file_ends
from replaystore.formats.segmenting.successors import FalseSuccessors
from replaystore.formats.segmenting.texts import ChangingText
from replaystore.formats.segmenting.timing import FOLLOWS
from replaystore.formats.source import PartReader, SourceDataset, join_splits
from replaystore.jobs import build
from replaystore.storage.format.options import StoreOptions
from replaystore.storage.sources.locations import Location, as_text, is_url, writable_path
from replaystore.storage.store import refuse_occupied
from replaystore.times import TIME_FIELD_ATTRIBUTE, as_duration
from replaystore.views.splits import split_of

_STORE_OPTIONS = ("val_fraction", "split_seed", "dtypes", "compression")
_MAX_REASONS = 3  # that an error lists for having no episode


def convert(source: Any, path: Location, *, format: str | None = None, **options: Any) -> Dataset:
    """Make a store from a dataset in another format. The write is atomic, and `path` must not exist.

    The result's `attrs["source"]` says what was found, assumed and left out, and how many rows and keys were read and
    stored. A guess that may change the data's meaning is also a warning, and so is a loss that you did not ask for.

    Sources are read in blocks. These must fit in memory: an RLDS record and a Zarr or HDF5 chunk, of up to 1 GiB each;
    an Excel sheet; a JSON record; a .mat file before v7.3; one episode of arrays that have an axis of episodes; and an
    episode's times, text, and kept video or picture files. A table of over 32 MiB is mapped from a temporary file, so
    its pages count as resident until the system needs them. Minari, robomimic, RLDS, folders of HDF5 or npz files, and
    LeRobot unless its video is kept, are converted in parallel parts. With a `distributed.Client` those run on its
    workers, which must see the source and the store at the same paths.

    Args:
        source: a file or a folder, a pandas frame, or a dict of flat arrays.
        format: a name that `replaystore convert --help` lists. By default it is detected from the contents.
        columns: field -> its columns or keys, or None to leave it out. A value is a name, a group such as "infos", a
            pattern with * and ?, a position from 0, a range such as "3:7", or a list of these. Letter case, spaces and
            hyphens do not matter. Besides any field's path: "next_observations", "episode" (one or more ids),
            "terminated", "truncated", "done" (an end of either kind), "first" (an episode's first row), "split" and
            "metadata" (taken from an episode's first row). A key "next_X" other than the next observation becomes the
            last row of X only if it equals X one step later throughout the dataset. For RLDS, "next_observations": None
            leaves out the closing rows.
        episode_steps: a time limit that the source does not record. Flat rows are cut after this many steps. An end
            after exactly this many is a truncation, unless the source tells the two kinds of end apart.
        terminals: "truncated" if the source's ends are time limits, "terminated" if they mean that the task is over.
        alignment: what a row holds beside its observation. "steps": the action taken there and the reward that
            followed. "closing-row": the same, but an episode's last row has only an observation. "opening-row": the
            action and the reward that led there. "late-rewards": the action taken there, and the reward that led there.
        time: the column or key of numbers, dates or durations to store as the state field "time", in float64 seconds.
            Dates count from 1970, to within 0.3 us. "Date,Time" joins two keys. After a colon may follow a unit (ns,
            us, ms, s, min, h or d), "excel" or "datenum" for their counts of days, or a format such as "%d/%m/%Y". A
            last observation without a time comes one usual step after the last row. `rate` and `max_gap` find the key
            themselves if only one looks like times. For a ROS bag, it is "stamp" or "received".
        rate: resample to this many steps a second. Each takes the latest values at or before it, as in `rs.align`, and
            the sum of "rewards" and of "costs". A terminated episode keeps its end. Without a key of times, rows are
            counted from 0 at the rate that the source states.
        max_gap: cut an episode where time goes back, or jumps by more seconds than this. Infinity accepts all gaps. The
            later pieces are `resumed`, and only the one with the episode's end can be terminated.
        missing: "cut" leaves out the rows with a blank or NaN outside pictures, and cuts there. "keep" stores NaN.
        axes: what the first axes of the arrays count: "steps", "episodes,steps" or "steps,episodes". By default an
            extra observation, the next observations, or the axis along which observations change least decides. An
            array with one value for each episode is metadata.
        videos: False leaves out videos and pictures: colour, grey, depth and stacks of frames.
        partial: convert the complete episodes of an incomplete download.
        fill_chunks: read a Zarr array's missing chunks as its fill value, for a writer that omits empty chunks.
        separator, decimal, header, encoding: of a CSV file. `header` is a line's number, or 0 for none.
        sheet: the name of the one sheet to read in an Excel workbook.
        val_fraction, split_seed: for a source without splits, which is otherwise all train.
        compression: "keep", the default, stores the source's video, JPEG and PNG as they are, without decoding them.
            "auto" decodes them. Anything else is as for `rs.create`, and the fields that it does not cover are kept.
        dtypes: as for `rs.create`.
    """
    store_options: dict[str, Any] = {"val_fraction": 0.0}
    store_options |= {name: options.pop(name) for name in _STORE_OPTIONS if name in options}
    known = [field.name for field in dataclasses.fields(ReadOptions) if field.init]
    if unknown := [name for name in options if name not in known]:
        choices = ", ".join([*known, *_STORE_OPTIONS])
        raise InvalidTypeError(f"There is no option {unknown[0]!r}. Choose from: {choices}.")
    read_options = ReadOptions(**options)
    keeping = Keeping(store_options.get("compression", "keep"), store_options.get("dtypes"))
    read_options.keeps_files = keeping.keeps_all
    store_options["compression"] = keeping.store_compression
    refuse_occupied(writable_path(path))
    chosen = None if format is None else find_format(format)
    while True:  # start again whenever an episode shows that the store needs other fields
        try:
            with lost_interrupts.watched():
                _write(source, path, chosen, read_options, keeping, store_options)
            break
        except FalseSuccessors as error:
            if read_options.false_successors.issuperset(error.args):
                raise
            read_options.false_successors |= set(error.args)
        except ChangingText as error:
            read_options.changing_texts |= set(error.args)
    data = open_store(path)
    for warning in data.attrs["source"]["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return data


def _write(
    source: Any,
    path: Location,
    chosen: Format | None,
    read_options: ReadOptions,
    keeping: Keeping,
    store_options: dict[str, Any],
) -> None:
    log = ConversionLog()
    format, name, dataset = _open(source, chosen, read_options, log)
    read_options.source_rate = facts.search({"attrs": dataset.attrs, "details": dataset.details}).rate
    if read_options.false_successors:
        keys = listed(sorted(read_options.false_successors))
        log.found(f"Despite the name, {keys} is not another key's value one step later")

    def finish(writer: Writer, part_logs: list[ConversionLog]) -> None:
        for part_log in part_logs:
            log.merge(part_log)
        stored = writer.dataset()
        if not len(stored):
            raise _no_episode_error(name or "The source", log)
        totals = log.ledger.totals(name or "The source", stored.num_steps, stored.fields)
        check_end_causes(log)
        check_file_ends(log)
        if store_options["val_fraction"] and not log.unsplit:
            log.warn("--val-fraction changed nothing, since the source's own splits are kept")
        elif store_options["val_fraction"] and not len(stored.split("val")):
            advice = 'To hold out a stretch of a long log, use data.partition or data.folds with along="time".'
            log.warn("--val-fraction left val empty, since it takes whole episodes and there are too few", advice)
        if log.ages:
            ages = "; ".join(f"{stream} {as_duration(age)}" for stream, age in list(log.ages.items())[:20])
            log.found(f"The oldest values at a tick: {ages}")
        rate = _frame_rate(dataset, read_options, log)
        rate |= {TIME_FIELD_ATTRIBUTE: "time"} if read_options.is_timed else {}
        summary = {"format": format, "name": name, **totals, **log.to_json(), "details": dataset.details}
        names = {"column_names": log.column_names} if log.column_names else {}
        writer.update_attrs(dataset.attrs | rate | names | {"source": summary})

    store_options["state_fields"] = [*dataset.state_fields, *["time"] * read_options.is_timed]
    store_options["attrs"] = _frame_rate(dataset, read_options, ConversionLog())  # new clips play at this rate
    splitting = StoreOptions.checked(
        {key: value for key, value in store_options.items() if key in ("val_fraction", "split_seed")}
    )
    splits = [_Splits(splitting, number, len(dataset.parts)) for number in range(len(dataset.parts))]
    if name is None:  # a source in this process's memory is not sent to a cluster
        with staged_writer(path, **store_options) as writer:
            try:
                writer.add_episodes(_episodes(dataset.parts[0], read_options, keeping, splits[0], "The source", log))
            except BaseException as error:  # what was committed is removed with the staged store
                notes = getattr(error, "__notes__", [])
                error.__notes__ = [note for note in notes if not note.startswith("add_episodes committed")]
                raise
            finish(writer, [])
    else:
        parts = [
            partial(_part, read, read_options, keeping, own, name)
            for read, own in zip(dataset.parts, splits, strict=True)
        ]
        build(path, parts, description="Converting", finish=finish, **store_options)


@dataclasses.dataclass(frozen=True)
class _Splits:
    """The splits of a part's episodes, where those may be cut. Pieces have ids of their own, which cannot decide it."""

    options: StoreOptions
    part: int
    parts: int

    def __iter__(self) -> Iterator[str]:
        numbers = itertools.count(self.part, self.parts)
        return (split_of(number, self.options.val_fraction, self.options.split_seed) for number in numbers)


def _frame_rate(dataset: SourceDataset, options: ReadOptions, log: ConversionLog) -> dict[str, Any]:
    """The attribute "fps", if there is one rate: the user's, the whole dataset's, or else that of its episodes."""
    if options.rate is not None:
        return {"fps": int(options.rate) if options.rate.is_integer() else options.rate}
    rate = dataset.attrs.get("fps") or options.source_rate
    rates = [rate] if rate else sorted(log.frame_rates)
    if len(rates) > 1:
        log.warn(f"Episodes have different frame rates, from {rates[0]:g} to {rates[-1]:g}, so the store has no 'fps'")
    return {"fps": rates[0]} if len(rates) == 1 else {}


def _open(
    source: Any, chosen: Format | None, options: ReadOptions, log: ConversionLog
) -> tuple[str, str | None, SourceDataset]:
    """The name of the source's format, its file or folder name (None if it is in memory), and the opened dataset."""
    is_frame = "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)
    if is_frame or isinstance(source, Mapping):
        if chosen is not None:
            raise InvalidValueError("format is for files. Say what keys mean with columns= and alignment= instead.")
        _refuse_foreign_options(options, () if is_frame else ("axes",), "a frame" if is_frame else "a dict")
        read = tables.read_frame if is_frame else flat.read_dict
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
    given = Path(os.path.abspath(text))
    with files.reading(text):
        format, places = detect(given, chosen)
        _refuse_foreign_options(options, format.own_options, f"the format {format.name}")
        if unread := unread_files(given, list(places.values()), format):
            log.left_out(f"The other data files in the folder: {listed(unread, 4)}", "Convert those separately.")
        datasets = {split: format.read(place, options, log) for split, place in places.items()}
        return format.name, given.name, datasets[None] if None in datasets else join_splits(datasets, log)


def _refuse_foreign_options(options: ReadOptions, own_options: tuple[str, ...], source: str) -> None:
    for name in ("axes", "sheet"):
        if getattr(options, name) is not None and name not in own_options:
            formats = ", ".join(format.name for format in FORMATS if name in format.own_options)
            raise InvalidValueError(f"--{name} does not apply to {source}. It is for these formats: {formats}.")


def _part(
    read: PartReader, options: ReadOptions, keeping: Keeping, splits: _Splits, name: str
) -> Generator[dict[str, Any], None, ConversionLog]:
    """Yield the episodes of one part, and return the part's log."""
    log = ConversionLog()
    yield from _episodes(read, options, keeping, splits, name, log)
    return log


def _episodes(
    read: PartReader, options: ReadOptions, keeping: Keeping, splits: _Splits, name: str, log: ConversionLog
) -> Iterator[dict[str, Any]]:
    """Cut one part's rows into episodes, and check that all have the same fields and shapes."""
    first_shapes = None
    new_splits = iter(splits)
    split = None
    with files.reading(name):
        for rows in read(options, log):
            for number, episode in enumerate(episodes(rows, options, log)):
                arrays = flatten({key: value for key, value in episode.items() if key != "metadata"})
                shapes = {path: array.shape[1:] for path, array in arrays.items() if hasattr(array, "shape")}
                first_shapes = first_shapes or shapes
                if differing := sorted({path for path, _ in shapes.items() ^ first_shapes.items()}):
                    raise InvalidValueError(
                        f"The episodes of {name} must have the same fields, of the same shapes, but the one with the "
                        f"metadata {episode['metadata']!r:.120} differs from those before it in {listed(differing)}. "
                        "Leave a field or a group out with an empty --column NAME="
                    )
                log.unsplit |= episode["split"] is None
                if FOLLOWS in arrays or rows.is_timed:
                    follows = arrays.pop(FOLLOWS, False) or (rows.is_timed and rows.resumed and number == 0)
                    split = split if follows and split else next(new_splits)
                    arrays["split"] = episode["split"] or split
                values = {path: keeping.rows(path, value, log) for path, value in arrays.items()}
                yield nest(values) | {"metadata": episode["metadata"]}


def _no_episode_error(name: str, log: ConversionLog) -> InvalidValueError:
    left_out = log.to_json()["left_out"]
    if not left_out:
        return InvalidValueError(f"{name} has no episode.")
    lines = [f"{name} has no episode that can be converted. Left out:"]
    lines += [f"  - {sentence}" for sentence in left_out[:_MAX_REASONS]]
    if len(left_out) > _MAX_REASONS:
        lines.append("  - And more.")
    return InvalidValueError("\n".join(lines))
