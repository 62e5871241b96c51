"""Finds where episodes end in flat rows: by flags, ids, files, a time limit, or jumps in the observations.

Arrays are scanned in blocks, and only row numbers are kept.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from replaystore._arrays import Ints
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import successors
from replaystore.formats.segmenting.columns import Columns
from replaystore.formats.segmenting.meaning import END_FLAGS
from replaystore.formats.source import SourceRows
from replaystore.schema import is_image

_TIME_LIMIT_ADVICE = "If there is a time limit, state it with --episode-steps."
_FILE_END_TEXT = "A file's end cuts an episode that has no end flag, and it is stored as truncated"
_NOT_NEXT_ADVICE = "If the key is not the next observation, use --column next_observations="


@dataclass
class Boundaries:
    stops: list[int]  # the row after each episode's last, increasing
    unmarked: set[int]  # the stops that the source does not mark as an episode's end
    flagged: dict[str, set[int]]  # role -> the rows on which it is set


def find(
    rows: SourceRows, columns: Columns, closing: Ints, extra_row: bool, options: ReadOptions, log: ConversionLog
) -> Boundaries:
    """`closing` are the rows that hold only a last observation. With `extra_row`, T steps take T+1 rows."""
    count = columns.count
    flagged = {role: flagged_rows(role, flag) for role, flag in columns.flags.items()}
    flagged_sets = {role: set(positions.tolist()) for role, positions in flagged.items()}
    jumps = _union(successors.jumps(columns, path) for path in boundary_paths(columns))
    if rows.ends is not None:
        _log_marks_within_episodes(rows.ends, columns, flagged, jumps, log)
        return Boundaries([int(end) for end in rows.ends], set(), flagged_sets)

    end_roles = [role for role in ("done" if "done" in flagged else "terminated", "truncated") if role in flagged]
    by_flag = _union(flagged[role] + 1 for role in end_roles)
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
        limit = options.episode_steps + extra_row
        stops = _union([stops, *(np.arange(start + limit, stop, limit) for start, stop in pairwise([0, *stops]))])
    jumps = np.setdiff1d(jumps, stops)
    if len(jumps):
        text = "The next observation differs from the next row's, though no end is marked. An episode ends there"
        log.warn(text, f"{_TIME_LIMIT_ADVICE} {_NOT_NEXT_ADVICE}", rows=len(jumps))
    stops = _union([stops, jumps])
    if rows.files and not labels:
        _log_file_ends(columns, _union([by_flag, closing + 1, flagged.get("first", [])]), bool(end_roles), log)
    if "done" in flagged and "terminated" in flagged:  # d3rlpy may set `terminated` one row before the end
        _log_unused_flags("terminated", flagged["terminated"] + 1, _union([stops, stops - 1]), columns, log)

    has_marks = bool(end_roles) or is_labelled
    if not has_marks:
        marked = stops if len(stops) == 1 else jumps
    tail = count - int([0, *stops][-2])  # the rows of the last episode
    if not has_marks and len(stops) == 1:
        advice = "--column episode=KEY, --column done=KEY or --episode-steps N cuts it."
        text = "Nothing marks an episode's end, so all the rows are one episode"
        if _is_plausibly_one_episode(rows, columns, closing, options):
            log.assumed(text, advice, quiet=True)
        else:
            log.assumed(text, f"{advice} If it is one episode, --terminals truncated says so.")
    elif count not in marked and tail - extra_row != options.episode_steps:
        if "file" in rows.metadata:
            log.assumed(_FILE_END_TEXT, quiet=len(stops) == 1, episodes=1)
        else:
            log.assumed("The last rows have no end flag, and are a truncated episode", quiet=True, rows=tail)
    if end_roles == ["terminated"] and not (is_labelled or columns.successors or options.episode_steps):
        text = f"Episodes end only where {columns.keys['terminated'][0]!r:.80} is set"
        advice = f"{_TIME_LIMIT_ADVICE} If there is none, use --terminals terminated."
        log.assumed(text, advice, quiet=options.terminals is not None)
    return Boundaries(stops.tolist(), set(np.setdiff1d(stops, marked).tolist()), flagged_sets)


def _log_file_ends(columns: Columns, marked: Ints, has_flags: bool, log: ConversionLog) -> None:
    """Log the file ends that nothing else marks as an episode's end. Warn if the episode seems to continue."""
    files_hold_episodes = bool(np.isin(marked, columns.cuts).all())
    for stop in np.setdiff1d(columns.cuts, [0, *marked, columns.count]).tolist():
        continues = successors.observations_continue(columns, stop - 1, stop)
        if continues:
            text = "A file's end cuts an episode, though the next file starts with its next observation"
            log.warn(text, "Name the episodes' ids with --column episode=KEY, or join the files into one.", episodes=1)
        elif has_flags:
            log.assumed(_FILE_END_TEXT, quiet=files_hold_episodes or continues is not None, episodes=1)


def _is_plausibly_one_episode(rows: SourceRows, columns: Columns, closing: Ints, options: ReadOptions) -> bool:
    """Whether anything supports taking rows without any end mark as one episode."""
    is_stated = options.terminals is not None or options.episode_steps is not None
    has_last_observation = bool(columns.successors) or columns.count - 1 in closing[-1:]
    has_state_rows = any(array.shape[0] > columns.count for array in columns.fields.values())
    is_plain_log = "rewards" not in columns.fields
    is_one_of_many = "file" in rows.metadata or "episode" in rows.metadata
    return is_stated or has_last_observation or has_state_rows or is_plain_log or is_one_of_many


def _log_marks_within_episodes(
    ends: Sequence[int], columns: Columns, flagged: dict[str, Ints], jumps: Ints, log: ConversionLog
) -> None:
    """The source lists its episodes' `ends`. Log any flag, id or jump that suggests a boundary between those."""
    if len(jumps) and (inside := len(np.setdiff1d(jumps, ends))):
        text = "The next observation differs from the next row's observation, which was stored"
        log.warn(text, f"The source may be out of order, or skip steps. {_NOT_NEXT_ADVICE}", rows=inside)
    for role in sorted(flagged.keys() & set(END_FLAGS)):
        _log_unused_flags(role, flagged[role] + 1, ends, columns, log)
    if "first" in flagged:
        _log_unused_flags("first", flagged["first"], [0, *ends], columns, log)
    for key, label in columns.labels.get("episode", {}).items():
        if inside := len(np.setdiff1d(changes(label), ends)):
            text = f"{key!r:.80} changes within an episode of the source, and only its first value is kept"
            log.warn(text, rows=inside)


def _log_unused_flags(role: str, cuts: Ints, stops: Sequence[int] | Ints, columns: Columns, log: ConversionLog) -> None:
    """Log the flags that are ignored: those whose `cuts` are not among the episodes' `stops`."""
    is_field_too = list(columns.keys.values()).count(columns.keys[role]) > 1
    if not is_field_too and (unused := len(np.setdiff1d(cuts, stops))):
        where = "after an episode's first row" if role == "first" else "before an episode's last row"
        text = f"{columns.keys[role][0]!r:.80} {where}, where it ends nothing"
        log.left_out(text, "--column NAME=KEY keeps it as a field.", flags=unused)


def flagged_rows(role: str, flag: ArrayLike) -> Ints:
    """The rows on which `flag` is 1. NaN stands for a blank cell, and counts as 0."""
    found = []
    for start, block in lazy.blocks(flag):
        if len(invalid := np.flatnonzero((block != 0) & (block != 1) & (block == block))):
            raise InvalidValueError(
                f"{role} must be 0 or 1, or true or false, but is {block[invalid[0]]} in row {start + invalid[0]:,}. "
                f"Choose another key with --column {role}=KEY, or none with --column {role}="
            )
        found.append(start + np.flatnonzero(block == 1))
    return _union(found)


def blank_rows(flag: ArrayLike) -> Ints:
    """The rows in which `flag` is NaN, which stands for a blank cell."""
    blocks = lazy.blocks(flag) if flag.dtype.kind == "f" else ()
    return _union(start + np.flatnonzero(np.isnan(block)) for start, block in blocks)


def changes(label: ArrayLike) -> Ints:
    """The rows on which `label` differs from the row before."""
    return lazy.compare_with_previous(label, operator.ne)


def boundary_paths(columns: Columns) -> list[str]:
    """The observations whose successors show where episodes end. A picture is used only if there is no vector."""
    paths = [path for path in columns.successors if path in columns.stated_successors]
    vectors = [path for path in paths if not is_image(columns.fields[path].shape[1:], columns.fields[path].dtype)]
    return vectors or paths[:1]


def _union(positions: Iterable[Ints | list[int]]) -> Ints:
    found = np.concatenate([np.asarray(some, np.int64) for some in ([], *positions)])
    return np.unique(found) if len(found) > 1 else found
