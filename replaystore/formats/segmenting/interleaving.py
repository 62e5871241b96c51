"""Groups rows by episode id, for logs that interleave episodes and for episodes that continue in another file."""

import itertools
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Ints
from replaystore._nesting import is_under
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike, LazyArray
from replaystore.formats.log import ConversionLog
from replaystore.formats.segmenting import boundaries, successors
from replaystore.formats.segmenting.columns import Columns
from replaystore.formats.segmenting.meaning import END_FLAGS
from replaystore.formats.source import SourceRows


class _Run(NamedTuple):
    """Consecutive rows of one file that have one episode id."""

    id: tuple[str, ...]
    file: int
    start: int
    stop: int


def group_by_episode(rows: SourceRows, columns: Columns, log: ConversionLog) -> None:
    """Reorder `columns` so that each episode's rows are adjacent and in their original order, and set its `cuts`."""
    file_stops = np.array([*rows.files.values()], np.int64)
    if rows.files:
        files = LazyArray((columns.count,), np.int64, lambda a, b: file_stops.searchsorted(np.arange(a, b), "right"))
        columns.labels["file"] = {"file": files}
    labels = list(columns.labels.get("episode", {}).values())
    if not labels or rows.ends is not None or not columns.count:
        columns.cuts = file_stops.tolist()
        return

    runs = _runs(labels, file_stops, columns.count)
    flags = columns.flags
    ended = {row for role in END_FLAGS if role in flags for row in boundaries.flagged_rows(role, flags[role]).tolist()}
    numbers = _episode_numbers(runs, ended, columns, log)
    episode_of_row = np.repeat(numbers, [run.stop - run.start for run in runs])
    columns.cuts = np.cumsum(np.bincount(episode_of_row)).tolist()
    if (np.diff(numbers) >= 0).all():
        return

    text = "Episode ids come back after others. Rows with the same id were put together, in their order"
    advice = "If ids start again in each run, name both: --column episode=RUN,EPISODE."
    is_alternating = 2 * len(runs) > columns.count  # as in the log of a vector environment
    if flags and (is_alternating or all(run.stop - 1 in ended for run in runs[:-1])):
        log.found(text, advice)
    else:
        log.warn(text, advice)
    order = np.argsort(episode_of_row, kind="stable")
    columns.wrap_arrays(lambda array: lazy.read_ahead(lazy.in_order(array, order)))
    for blanks in (columns.blanks, columns.successor_blanks):
        blanks.update({path: np.flatnonzero(np.isin(order, blank)) for path, blank in blanks.items()})


def _runs(labels: list[ArrayLike], file_stops: Ints, count: int) -> list[_Run]:
    starts = np.unique(np.concatenate([[0], *map(boundaries.changes, labels), file_stops])).astype(np.int64)
    starts = starts[starts < count]
    ids = zip(*(map(str, lazy.gather(label, starts).tolist()) for label in labels), strict=True)
    files = np.searchsorted(file_stops, starts, "right").tolist()
    return list(map(_Run, ids, files, starts.tolist(), [*starts[1:].tolist(), count]))


def _episode_numbers(runs: list[_Run], ended: set[int], columns: Columns, log: ConversionLog) -> list[int]:
    """For each run, the number of its episode. An id that appears again in another file may start a new episode."""
    first_ids = {run.file: run.id for run in reversed(runs)}
    same_first_id = len(set(first_ids.values())) == 1
    id_changes = sum(before.id != run.id for before, run in itertools.pairwise(runs))
    ids_never_restart = not same_first_id and id_changes + 1 == len({run.id for run in runs})

    numbers = []
    latest: dict[tuple[str, ...], tuple[_Run, int]] = {}
    new_numbers = itertools.count()
    for run in runs:
        before, number = latest.get(run.id, (None, 0))
        if before is None:
            number = next(new_numbers)
        elif before.file != run.file:
            continues = before.stop - 1 not in ended and _data_continues(columns, before.stop - 1, run.start)
            if continues or (continues is None and ids_never_restart):
                log.found("Episodes run on from one file into another, going by their ids", times=1)
            else:
                number = next(new_numbers)
                if continues is None:
                    text = "An episode id comes back in another file, and is a new episode there"
                    advice = "If the file's end cut one episode in two, join the files into one."
                    log.assumed(text, advice, quiet=same_first_id, episodes=1)
        numbers.append(number)
        latest[run.id] = (run, number)
    return numbers


def _data_continues(columns: Columns, last_row: int, first_row: int) -> bool | None:
    """Whether `first_row` is the step after `last_row`. None if the data does not tell."""
    if (continues := successors.observations_continue(columns, last_row, first_row)) is not None:
        return continues
    actions = [blank for path, blank in columns.blanks.items() if is_under(path, "actions")]
    if any(last_row in blank or first_row in blank for blank in actions):  # a closing or an opening row
        return False
    for clock in columns.labels.get("clock", {}).values():
        if lazy.is_numeric(clock):
            last, first = lazy.gather(clock, np.array([last_row, first_row])).tolist()
            if first <= last:
                return False
            if clock.dtype.kind in "iu" and first == last + 1:
                return True
    return None
