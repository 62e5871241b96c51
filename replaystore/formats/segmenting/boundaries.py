"""Where episodes stop among flat rows. Arrays are scanned in blocks, and only the rows of interest are kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import Array
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import successors
from replaystore.formats.segmenting.columns import Columns
from replaystore.formats.source import SourceRows
from replaystore.schema import is_image

Positions = NDArray[np.int64]

_TIME_LIMIT = "If there is a time limit, state it with --episode-steps."
_FILE_END = "A file's end cuts an episode that has no end flag, and it is stored as truncated"
_NOT_NEXT = "If the key is not the next observation, use --column next_observations="


@dataclass
class Boundaries:
    """`stops` are exclusive and increasing. Those in `unmarked` were not given by the source as an episode's end."""

    stops: list[int]
    unmarked: set[int]
    flagged: dict[str, set[int]]  # role -> the rows on which it is set


def find(
    rows: SourceRows, columns: Columns, closing: Positions, extra_row: bool, options: ReadOptions, log: ConversionLog
) -> Boundaries:
    """`closing` are rows with nothing but a last observation. With `extra_row`, T steps take T+1 rows."""
    count = columns.count
    flagged = {role: set_rows(role, flag) for role, flag in columns.flags.items()}
    sets = {role: set(positions.tolist()) for role, positions in flagged.items()}
    jumps = _jumps(columns)
    if rows.ends is not None:
        _note_within(rows.ends, columns, flagged, jumps, log)
        return Boundaries([int(end) for end in rows.ends], set(), sets)

    ending = [role for role in ("done" if "done" in flagged else "terminated", "truncated") if role in flagged]
    by_flag = _union(flagged[role] + 1 for role in ending)
    by_flag = np.unique(by_flag + np.isin(by_flag, closing))  # a closing row belongs to the episode before it
    labels = columns.labels.get("episode", {}).values()
    by_label = _union([*map(changes, labels), flagged.get("first", []), columns.cuts])
    is_labelled = bool(labels or rows.files or "first" in flagged)
    by_label = _union([by_label[by_label > 0], [count] * is_labelled])
    if labels and (early := len(np.setdiff1d(by_flag, by_label))):
        log.found("End flags within one episode id, after which a new episode starts", flags=early)

    marked = _union([by_flag, by_label])
    stops = _union([marked, [count]])
    if options.episode_steps is not None:
        stops = _limited(stops, options.episode_steps + extra_row)
    if len(jumps := np.setdiff1d(jumps, stops)):
        text = "The next observation differs from the next row's, though no end is marked. An episode ends there"
        log.warn(text, f"{_TIME_LIMIT} {_NOT_NEXT}", rows=len(jumps))
    stops = _union([stops, jumps])
    if rows.files and not labels:
        _note_file_ends(columns, _union([by_flag, closing + 1, flagged.get("first", [])]), bool(ending), log)
    if "done" in flagged and "terminated" in flagged:  # d3rlpy may set it on the row before the last, too
        _note_unused_flags("terminated", flagged["terminated"] + 1, _union([stops, stops - 1]), columns, log)

    if not (ending or is_labelled):
        marked = stops if len(stops) == 1 else jumps
    if not (ending or is_labelled or len(stops) > 1):
        advice = "--column episode=KEY, --column done=KEY or --episode-steps N cuts it."
        text = "Nothing marks an episode's end, so all the rows are one episode"
        if _is_one_run(rows, columns, closing, options):
            log.assumed(text, advice, quiet=True)
        else:
            log.assumed(text, f"{advice} If it is one episode, --terminals truncated says so.")
    elif count not in marked and (tail := count - int([0, *stops][-2])) - extra_row != options.episode_steps:
        if "file" in rows.metadata:
            log.assumed(_FILE_END, quiet=len(stops) == 1, episodes=1)
        else:
            log.assumed("The last rows have no end flag, and are a truncated episode", quiet=True, rows=tail)
    if ending == ["terminated"] and not (is_labelled or columns.successors or options.episode_steps):
        text = f"Episodes end only where {columns.keys['terminated'][0]!r:.80} is set"
        advice = f"{_TIME_LIMIT} If there is none, use --terminals terminated."
        log.assumed(text, advice, quiet=options.terminals is not None)
    return Boundaries(stops.tolist(), set(np.setdiff1d(stops, marked).tolist()), sets)


def _note_file_ends(columns: Columns, marked: Positions, has_flags: bool, log: ConversionLog) -> None:
    """Say where a file ends and nothing else marks an end. It is a warning if the next file seems to go on."""
    paths = [path for path in columns.successors if is_under(path, "observations")]
    for stop in np.setdiff1d(columns.cuts, [0, *marked, columns.count]).tolist():
        if paths and all(successors.continues(columns.fields[p], columns.successors[p], stop - 1, stop) for p in paths):
            text = "A file's end cuts an episode, though the next file starts with its next observation"
            log.warn(text, "Name the episodes' ids with --column episode=KEY, or join the files into one.", episodes=1)
        elif has_flags:
            files_hold_episodes = bool(np.isin(marked, columns.cuts).all())
            log.assumed(_FILE_END, quiet=files_hold_episodes or bool(paths), episodes=1)


def _is_one_run(rows: SourceRows, columns: Columns, closing: Positions, options: ReadOptions) -> bool:
    """Whether anything supports taking rows without any end mark as one episode."""
    is_stated = options.terminals is not None or options.episode_steps is not None
    has_last_observation = bool(columns.successors) or columns.count - 1 in closing[-1:]
    has_state_rows = any(array.shape[0] > columns.count for array in columns.fields.values())
    is_plain_log = "rewards" not in columns.fields
    is_one_of_many = "file" in rows.metadata or "episode" in rows.metadata
    return is_stated or has_last_observation or has_state_rows or is_plain_log or is_one_of_many


def _note_within(
    ends: Sequence[int], columns: Columns, flagged: dict[str, Positions], jumps: Positions, log: ConversionLog
) -> None:
    """Say what looks like a border within episodes that the source itself delimits."""
    if inside := successors.count_within(jumps, ends):
        text = "The next observation differs from the next row's observation, which was stored"
        log.warn(text, f"The source may be out of order, or skip steps. {_NOT_NEXT}", rows=inside)
    for role in sorted(flagged.keys() & {"terminated", "truncated", "done"}):
        _note_unused_flags(role, flagged[role] + 1, ends, columns, log)
    if "first" in flagged:
        _note_unused_flags("first", flagged["first"], [0, *ends], columns, log)
    for key, label in columns.labels.get("episode", {}).items():
        if inside := successors.count_within(changes(label), ends):
            log.warn(
                f"{key!r:.80} changes within an episode of the source, and only its first value is kept", rows=inside
            )


def _note_unused_flags(
    role: str, borders: Positions, stops: Sequence[int] | Positions, columns: Columns, log: ConversionLog
) -> None:
    """`borders` are where the flags would cut."""
    is_field_too = list(columns.keys.values()).count(columns.keys[role]) > 1
    if not is_field_too and (unused := len(np.setdiff1d(borders, stops))):
        where = "after an episode's first row" if role == "first" else "before an episode's last row"
        text = f"{columns.keys[role][0]!r:.80} {where}, where it ends nothing"
        log.left_out(text, "--column NAME=KEY keeps it as a field.", flags=unused)


def set_rows(role: str, flag: Array) -> Positions:
    """The rows on which `flag` is 1. NaN is a blank cell, and so not set."""
    found = []
    for start, block in lazy.blocks(flag):
        if len(odd := np.flatnonzero((block != 0) & (block != 1) & (block == block))):
            raise InvalidValueError(
                f"{role} must be 0 or 1, or true or false, but is {block[odd[0]]} in row {start + odd[0]:,}. "
                f"Choose another key with --column {role}=KEY, or none with --column {role}="
            )
        found.append(start + np.flatnonzero(block == 1))
    return _union(found)


def blank_rows(flag: Array) -> Positions:
    """The rows in which `flag` is NaN, which stands for a blank cell."""
    if flag.dtype.kind != "f":
        return np.empty(0, np.int64)
    return _union(start + np.flatnonzero(np.isnan(block)) for start, block in lazy.blocks(flag))


def changes(label: Array) -> Positions:
    """The rows on which `label` differs from the row before."""
    found, before = [], label[:0]
    for start, block in lazy.blocks(label):
        both = np.concatenate([before, block])
        differs = (both[1:] != both[:-1]).any(axis=tuple(range(1, both.ndim)))
        found.append(start - len(before) + 1 + np.flatnonzero(differs))
        before = block[-1:]
    return _union(found)


def _jumps(columns: Columns) -> Positions:
    """The rows whose observation is not the next observation of the row before."""
    return _union(successors.jumps(columns.fields[path], columns.successors[path]) for path in deciding_paths(columns))


def deciding_paths(columns: Columns) -> list[str]:
    """The observations whose successors show where episodes end. Pictures decide only if alone."""
    paths = [path for path in columns.successors if path in columns.stated_successors]
    vectors = [path for path in paths if not is_image(columns.fields[path].shape[1:], columns.fields[path].dtype)]
    return vectors or paths[:1]


def _limited(stops: Positions, most: int) -> Positions:
    """`stops`, and more where an episode would have over `most` rows."""
    starts = [0, *stops[:-1]]
    return _union([stops, *(np.arange(a + most, b, most) for a, b in zip(starts, stops, strict=True))])


def _union(positions: Iterable[Positions | list[int]]) -> Positions:
    return np.unique(np.concatenate([np.asarray(some, np.int64) for some in ([], *positions)]))
