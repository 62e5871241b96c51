"""Brings together the rows of each episode id: those that a log interleaves, and those that run across files."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaystore._nesting import is_under
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import Array, Lazy
from replaystore.formats.log import ConversionLog
from replaystore.formats.segmenting import boundaries, successors
from replaystore.formats.segmenting.columns import Columns
from replaystore.formats.source import SourceRows


class _Run(NamedTuple):
    """Consecutive rows of one file that have one episode id."""

    id: tuple[str, ...]
    file: int
    start: int
    stop: int


def grouped(rows: SourceRows, columns: Columns, log: ConversionLog) -> Columns:
    """`columns` with the rows of each episode together, in the order in which they came, and with `cuts` set."""
    file_stops = np.array([*rows.files.values()], np.int64)
    if rows.files:
        files = Lazy((columns.count,), np.int64, lambda a, b: np.searchsorted(file_stops, np.arange(a, b), "right"))
        columns.labels["file"] = {"file": files}
    labels = list(columns.labels.get("episode", {}).values())
    if not labels or rows.ends is not None or not columns.count:
        columns.cuts = file_stops.tolist()
        return columns

    runs = _runs(labels, file_stops, columns.count)
    ended = _ended_rows(columns)
    numbers = _episode_numbers(runs, ended, columns, log)
    of_rows = np.repeat(numbers, [run.stop - run.start for run in runs])
    columns.cuts = np.cumsum(np.bincount(of_rows)).tolist()
    if (np.diff(numbers) >= 0).all():
        return columns

    text = "Episode ids come back after others. Rows with the same id were put together, in their order"
    advice = "If ids start again in each run, name both: --column episode=RUN,EPISODE."
    takes_turns = 2 * len(runs) > columns.count  # as the environments of a vector do
    if columns.flags and (takes_turns or all(run.stop - 1 in ended for run in runs[:-1])):
        log.found(text, advice)
    else:
        log.warn(text, advice)
    return _in_order(columns, np.argsort(of_rows, kind="stable"))


def _runs(labels: list[Array], file_stops: NDArray[np.int64], count: int) -> list[_Run]:
    starts = np.unique(np.concatenate([[0], *map(boundaries.changes, labels), file_stops])).astype(np.int64)
    starts = starts[starts < count]
    ids = zip(*(map(str, _gather(label, starts).tolist()) for label in labels), strict=True)
    files = np.searchsorted(file_stops, starts, "right").tolist()
    return list(map(_Run, ids, files, starts.tolist(), [*starts[1:].tolist(), count]))


def _ended_rows(columns: Columns) -> set[int]:
    roles = [role for role in ("terminated", "truncated", "done") if role in columns.flags]
    return {row for role in roles for row in boundaries.set_rows(role, columns.flags[role]).tolist()}


def _episode_numbers(runs: list[_Run], ended: set[int], columns: Columns, log: ConversionLog) -> list[int]:
    """For each run, the number of its episode. An id that comes back in another file may be a new episode's."""
    first_ids = {run.file: run.id for run in reversed(runs)}
    same_first_id = len(set(first_ids.values())) == 1
    id_changes = sum(before.id != run.id for before, run in itertools.pairwise(runs))
    ids_never_restart = not same_first_id and id_changes + 1 == len({run.id for run in runs})

    numbers = []
    latest: dict[tuple[str, ...], tuple[_Run, int]] = {}
    unused = itertools.count()
    for run in runs:
        before, number = latest.get(run.id, (None, 0))
        if before is None:
            number = next(unused)
        elif before.file != run.file:
            goes_on = False if before.stop - 1 in ended else _data_continues(columns, before.stop - 1, run.start)
            if goes_on or (goes_on is None and ids_never_restart):
                log.found("Episodes run on from one file into another, going by their ids", times=1)
            else:
                number = next(unused)
                if goes_on is None:
                    text = "An episode id comes back in another file, and is a new episode there"
                    advice = "If the file's end cut one episode in two, join the files into one."
                    log.assumed(text, advice, quiet=same_first_id, episodes=1)
        numbers.append(number)
        latest[run.id] = (run, number)
    return numbers


def _data_continues(columns: Columns, last_row: int, first_row: int) -> bool | None:
    """Whether `first_row` is the step after `last_row`. None if the data does not tell."""
    if paths := [path for path in columns.successors if is_under(path, "observations")]:
        return all(successors.continues(columns.fields[p], columns.successors[p], last_row, first_row) for p in paths)
    actions = [blank for path, blank in columns.blanks.items() if is_under(path, "actions")]
    if any(last_row in blank or first_row in blank for blank in actions):  # a closing or an opening row
        return False
    for clock in columns.labels.get("clock", {}).values():
        if lazy.is_numeric(clock):
            last, first = _gather(clock, np.array([last_row, first_row])).tolist()
            if first <= last:
                return False
            if clock.dtype.kind in "iu" and first == last + 1:
                return True
    return None


def _in_order(columns: Columns, order: NDArray[np.int64]) -> Columns:
    def ordered(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: _reordered(array, order) for name, array in arrays.items()}

    def moved(blanks: dict[str, NDArray[np.int64]]) -> dict[str, NDArray[np.int64]]:
        return {path: np.flatnonzero(np.isin(order, blank)) for path, blank in blanks.items()}

    return dataclasses.replace(
        columns,
        fields=ordered(columns.fields),
        successors=ordered(columns.successors),
        texts=ordered(columns.texts),
        flags=ordered(columns.flags),
        labels={role: ordered(arrays) for role, arrays in columns.labels.items()},
        blanks=moved(columns.blanks),
        successor_blanks=moved(columns.successor_blanks),
    )


def _reordered(array: Array, order: NDArray[np.int64]) -> Array:
    return lazy.read_ahead(Lazy(array.shape, array.dtype, lambda start, stop: _gather(array, order[start:stop])))


def _gather(array: Array, positions: NDArray[np.int64]) -> NDArray[Any]:
    """`array[positions]`, reading only the blocks that they lie in."""
    size = lazy.block_rows(array)
    found = np.empty((len(positions), *array.shape[1:]), array.dtype)
    for block in np.unique(positions // size).tolist():
        here = positions // size == block
        found[here] = np.asarray(array[block * size : (block + 1) * size])[positions[here] - block * size]
    return found
