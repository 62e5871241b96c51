"""Turns the rows of any source into episodes, as `add_episode` takes them."""

import copy
import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from replaystore import _progress
from replaystore._nesting import is_under, nest
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting import boundaries, gaps, successors, texts
from replaystore.formats.segmenting.alignment import Alignment, state_fields
from replaystore.formats.segmenting.columns import Columns, describe_mapping
from replaystore.formats.segmenting.interleaving import group_by_episode
from replaystore.formats.segmenting.labels import Labels
from replaystore.formats.segmenting.names import is_step_field
from replaystore.formats.segmenting.resolving import resolve
from replaystore.formats.segmenting.sanity_checks import check_episodes, check_order
from replaystore.formats.segmenting.timing import Timing, is_whole_source
from replaystore.formats.source import SourceRows


def episodes(rows: SourceRows, options: ReadOptions, log: ConversionLog) -> Iterator[dict[str, Any]]:
    """The episodes in `rows`. Large fields are read on demand, so use each episode before requesting the next.

    >>> arrays = {"x": np.arange(3), "u": np.zeros(3), "end": np.array([0, 1, 0])}
    >>> rows = SourceRows(arrays, {"observations": "x", "actions": "u", "terminated": "end"})
    >>> [(episode["observations"], episode["terminated"]) for episode in episodes(rows, ReadOptions(), ConversionLog())]
    [(array([0, 1]), True), (array([2]), False)]
    """
    if rows.is_timed:
        options = copy.copy(options)
        options.time = options.rate = options.max_gap = None
    log.fills_blanks = options.fills_blanks
    segmenter = _Segmenter(rows, options, log)
    columns = segmenter.columns
    stops = segmenter.boundaries.stops
    closing = segmenter.alignment.closing
    timing = Timing(rows, columns, stops, closing, options, log) if options.time_options() else None
    if not (options.is_timed or rows.is_timed):
        gaps.check(columns, stops, is_whole_source(rows), log)
    check_order(columns, stops, log)
    may_be_late = segmenter.alignment.name == "steps" and options.alignment is None and not columns.successors
    bar = _progress.task("Reading", stops[-1]) if len(stops) > 1 else nullcontext(lambda rows: None)
    with bar as advance:
        for episode in check_episodes(segmenter.episodes(advance), columns, may_be_late, log):
            yield from timing.pieces(episode, segmenter.latest_rows) if timing else [episode]
    segmenter.labels.record_ids(segmenter.boundaries)


class _Segmenter:
    """The constructor resolves the columns and finds the boundaries. `episodes` then cuts the rows there."""

    def __init__(self, rows: SourceRows, options: ReadOptions, log: ConversionLog) -> None:
        self.rows = rows
        self.options = options
        self.log = log
        self.latest_rows = range(0)  # of the episode that was yielded last
        log.read(keys=rows.arrays)
        self.columns = columns = resolve(rows, options, log)
        group_by_episode(rows, columns, log)
        log.ledger.rows_received += columns.count
        if mapping := describe_mapping(columns, is_table=rows.alignment is None):
            log.found(f"Took {mapping}")
        if (options.alignment or rows.alignment) not in (None, "steps"):
            _reject_successors(columns, columns.successors.keys() - columns.stated_successors)
        self.alignment = alignment = Alignment.choose(rows, columns, options)
        extra_row = alignment.name != "steps" or columns.count - 1 in alignment.closing[-1:]
        self.boundaries = boundaries.find(rows, columns, alignment.closing, extra_row, options, log)
        self.blank_successors = {path: set(blank.tolist()) for path, blank in columns.successor_blanks.items()}
        self.blank_flags = {role: boundaries.blank_rows(flag) for role, flag in columns.flags.items()}
        self._check_successors()
        self.labels = Labels(rows, columns, log)
        self.labels.check_splits(self.boundaries.stops)
        self.extra_rows = alignment.extra_rows(self.boundaries.stops)
        self.states = state_fields(rows, columns, alignment, self.boundaries.stops, log)
        self.has_steps = any(map(is_step_field, columns.fields))
        self._check_last_observations()
        self._warn_of_unconfirmed_successors()
        self._record_keys()
        if rows.alignment is None and options.alignment is None and self.has_steps:
            self._log_alignment()
        if len(self.boundaries.stops) > 1:
            columns.wrap_arrays(lazy.read_ahead)

    def episodes(self, advance: Callable[[int], object]) -> Iterator[dict[str, Any]]:
        stops = self.boundaries.stops
        for start, stop, extra_row in zip([0, *stops], stops, self.extra_rows.tolist(), strict=False):
            if episode := self.episode(start, stop, extra_row):
                self.latest_rows = range(start, stop)
                yield episode
            advance(stop - start)

    def episode(self, start: int, stop: int, extra_row: bool) -> dict[str, Any] | None:
        """The episode on these rows, unless it has no step."""
        columns = self.columns
        has_successor = self._has_successor(stop - 1)
        has_last_observation = has_successor or any(a.shape[0] > columns.count for a in columns.fields.values())
        has_observation_row = extra_row or not (self.has_steps or has_last_observation)
        steps = stop - start - has_observation_row
        if steps < 1:
            self.log.left_out("Episodes without a step", quiet=stop == start, episodes=1, rows=stop - start)
            self.log.ledger.rows_without_step += stop - start
            return None
        self.log.ledger.observation_rows += has_observation_row
        self._warn_of_blank_flags(start + self.alignment.skips_first("rewards"), steps)
        fields = {path: self._field(path, start, stop, extra_row, has_successor) for path in columns.fields}
        states = next(array for path, array in fields.items() if is_under(path, "observations")).shape[0]
        cells = self._text_cells(start, stop, has_successor)
        for path in [path for path, array in fields.items() if lazy.is_text(array)]:
            cells[path] = texts.read_cells(fields[path], 0, fields[path].shape[0])
            fields[path] = texts.encoded(cells[path], columns.keys[path][0], self.log)
        for name, column in columns.text_columns.items():
            if column.path is not None:
                fields[column.path] = self._text_field(name, cells[name], steps, states)
        if states == steps:
            text = "No observation after an episode's last action, which samplers allow for"
            self.log.found(text, episodes=1)
        self.log.lengths[steps] += 1
        return {
            **nest({self.rows.stored_as.get(path, path): array for path, array in fields.items()}),
            "terminated": self._terminated(start, stop, steps),
            "resumed": (self.rows.resumed and start == 0) or start in self.boundaries.flagged.get("resumed", ()),
            "split": self.labels.split(start),
            "metadata": self.labels.metadata(start, cells),
        }

    def _check_successors(self) -> None:
        """Compare each field with its successor, unless the search for boundaries has. Reject guesses that differ."""
        columns = self.columns
        checked = boundaries.boundary_paths(columns)
        rejected = []
        for path in [path for path in columns.successors if path not in checked]:
            differing = len(np.setdiff1d(successors.jumps(columns, path), self.boundaries.stops))
            if differing and path in columns.stated_successors:
                keys = listed(columns.successor_keys[path])
                text = f"{keys} differs from the next row's {path!r:.80}, which was stored"
                self.log.warn(text, "--column NAME=KEY keeps it as a field too.", rows=differing)
            elif differing:
                rejected.append(path)
        _reject_successors(columns, rejected)

    def _warn_of_unconfirmed_successors(self) -> None:
        """A successor is checked against the next row of its episode, and an episode of one step has no such row."""
        columns = self.columns
        if not columns.successors or np.diff([0, *self.boundaries.stops]).max(initial=0) != 1:
            return
        for path in sorted(columns.successors.keys() - columns.stated_successors):
            keys = columns.successor_keys[path]
            group = f"{self.rows.others}/" if self.rows.others else ""
            flags = " ".join(f"--column {shlex.quote(f'{group}{key}={key}')}" for key in keys)
            text = f"{listed(keys)} is {path!r:.80} one step later, which episodes of one step cannot confirm"
            self.log.assumed(text, f"{flags} keeps it as a separate field.", episodes=columns.count)

    def _warn_of_blank_flags(self, first_row: int, steps: int) -> None:
        """A step's flags are in the row of its reward. The extra row of an episode needs no flags."""
        for role, blank in self.blank_flags.items():
            if count := bisect_left(blank, first_row + steps) - bisect_left(blank, first_row):
                text = f"A blank or NaN in {self.columns.keys[role][0]!r:.80} means false"
                self.log.assumed(text, "Fill those cells with 0 or 1.", rows=count)

    def _has_successor(self, row: int) -> bool:
        """Whether `row` has successor values. A table may leave them blank on an episode's last row."""
        blank = [path for path, rows in self.blank_successors.items() if row in rows]
        if blank and self.columns.successors.keys() - set(blank):
            text = f"The observation after an episode's last action, since the next {blank[0]!r:.80} is blank"
            self.log.left_out(text, episodes=1)
        return bool(self.columns.successors) and not blank

    def _record_keys(self) -> None:
        """Tell the ledger which keys the episodes are made of. `Labels` does so for the keys that hold text."""
        columns = self.columns
        for target, keys in columns.keys.items():
            if target in columns.fields:
                later = columns.successor_keys[target] if target in columns.successors else []
                path = self.rows.stored_as.get(target, target)
                self.log.ledger.keys_of_fields.setdefault(path, set()).update(keys, later)
            elif target in columns.flags or target in columns.labels:
                self.log.used(keys)

    def _check_last_observations(self) -> None:
        """Keep the values after an episode's last action only if every observation has one."""
        columns = self.columns
        longer = [path for path, array in columns.fields.items() if array.shape[0] > columns.count]
        if longer and (len(self.boundaries.stops) > 1 or self.extra_rows.any()):
            raise InvalidValueError(
                f"{longer[0]} has one row more than the {columns.count:,} steps, which fits a single episode with a "
                "row per step, but not these. Give the last observations as next_observations, or leave that row out."
            )
        observed = [path for path in columns.fields if is_under(path, "observations")]
        lacking = [path for path in observed if path not in columns.successors and path not in longer]
        if lacking and (others := [*longer, *columns.successors]):
            text = f"The value of {listed(others, 3)} after an episode's last action, since {lacking[0]!r:.80} has none"
            self.log.left_out(text, keys=[key for keys in columns.successor_keys.values() for key in keys])
            columns.successors.clear()
            columns.fields.update({path: lazy.slice_rows(columns.fields[path], 0, columns.count) for path in longer})

    def _log_alignment(self) -> None:
        if self.alignment.name != "steps":
            self.alignment.confirm(self.columns, self.boundaries.stops)
            text = f"The blanks in an episode's first row mean the alignment {self.alignment.name!r}"
            advice = "If values are just missing there, use --alignment steps."
            self.log.assumed(text, advice, quiet=len(self.boundaries.stops) > 1)  # several episodes agree on it
        elif closed := int(self.extra_rows.sum()):
            self.log.found("A last row without an action holds the last observation", episodes=closed)
        elif not self.columns.successors:
            text = "A row holds an observation, the action taken there and the reward that followed"
            self.log.assumed(text, "If it holds the action that led there, use --alignment opening-row.", quiet=True)

    def _field(self, path: str, start: int, stop: int, extra_row: bool, has_successor: bool) -> ArrayLike:
        array = self.columns.fields[path]
        if has_successor and (later := self.columns.successors.get(path)) is not None:
            return lazy.concatenate(lazy.slice_rows(array, start, stop), lazy.slice_rows(later, stop - 1, stop))
        if array.shape[0] > self.columns.count:
            return lazy.slice_rows(array, start, stop + 1)
        if path in self.states or not extra_row:
            return lazy.slice_rows(array, start, stop)
        if self.alignment.skips_first(path):
            return lazy.slice_rows(array, start + 1, stop)
        if path == "rewards":
            rewards = np.asarray(array[start:stop])
            if abs(rewards[-1]) > 0:
                text = "The row with an episode's last observation has a reward, which was left out"
                self.log.warn(text, "If it belongs to the action before, use --alignment late-rewards.", episodes=1)
            return rewards[:-1]
        return lazy.slice_rows(array, start, stop - 1)

    def _text_cells(self, start: int, stop: int, has_successor: bool) -> dict[str, texts.Cells]:
        """Each column of text in these rows, and after them if the source has that. Text that changes needs a field."""
        columns = self.columns
        cells = {}
        for name, array in columns.texts.items():
            cells[name] = texts.read_cells(array, start, stop + (array.shape[0] > columns.count))
            if has_successor and name in columns.text_successors:
                cells[name] += texts.read_cells(columns.text_successors[name], stop - 1, stop)
        lacking = [name for name, column in columns.text_columns.items() if column.path is None]
        if keys := [columns.text_columns[name].key for name in lacking if texts.changes(cells[name])]:
            raise texts.ChangingText(*keys)
        return cells

    def _text_field(self, name: str, cells: texts.Cells, steps: int, states: int) -> ArrayLike:
        key, path, successor_key = self.columns.text_columns[name]
        assert path is not None
        self.log.ledger.keys_of_fields.setdefault(path, set()).update(filter(None, (key, successor_key)))
        self.log.found(f"The text in {key!r:.80} is the field {path!r:.80}")
        is_longer = self.columns.texts[name].shape[0] > self.columns.count
        is_per_step = self.rows.step_fields or key in self.rows.step_texts
        has_extra = is_longer or not self.has_steps or (self.extra_rows.all() and not is_per_step)
        is_state = is_under(path, "observations") or (has_extra and not is_step_field(path))
        first = int(not is_state and len(cells) > steps and self.alignment.skips_first(path))
        count = states if is_state else steps
        kept = cells[first : first + count]
        if set(cells) - {"", *kept}:
            self.log.left_out(f"The text in {key!r:.80} beside an observation that has no action", episodes=1)
        if len(kept) < count:
            self.log.found(f"{path!r:.80} has no text after an episode's last action, so that is ''", episodes=1)
        return texts.encoded(kept + [""] * (count - len(kept)), key, self.log)

    def _terminated(self, start: int, stop: int, steps: int) -> bool:
        """Whether the task ended. A flag counts on the last step, and on the row of the last observation.

        Guesses give no warning here. `check_end_causes` warns about them once the lengths of all episodes are known.
        """
        flagged = self.boundaries.flagged
        last = {start + steps - 1, stop - 1} if self.alignment.name in ("steps", "closing-row") else {stop - 1}
        ended = {role for role, positions in flagged.items() if not positions.isdisjoint(last)}
        if self.options.terminals == "truncated":
            return False
        if "terminated" in flagged and (self.rows.sure or "truncated" in flagged or "done" in flagged):
            return "terminated" in ended
        role = next((role for role in ("terminated", "done") if role in flagged), None)
        if (role and role not in ended) or "truncated" in ended or stop in self.boundaries.unmarked:
            return False
        if steps == self.options.episode_steps:
            self.log.assumed(f"An end after exactly {steps:,} steps is the time limit", quiet=True, episodes=1)
            return False
        if self.options.terminals or (role and "truncated" in flagged):
            return True
        if role is None or self.rows.terminals == "truncated":
            text = "The source does not say why an episode ends, so it is truncated"
            self.log.assumed(text, "If the task was over, use --terminals terminated.", quiet=True, episodes=1)
            if "rewards" in self.columns.fields:  # without rewards, the cause changes no training target
                self.log.assumed_truncated[steps] += 1
            return False
        text = f"{self.columns.keys[role][0]!r:.80} means that the task was over"
        self.log.assumed(text, "If it marks a time limit, use --terminals truncated.", quiet=True, episodes=1)
        if self.options.episode_steps is None:
            self.log.assumed_terminated[steps] += 1
        return True


def _reject_successors(columns: Columns, paths: Iterable[str]) -> None:
    if keys := [key for path in paths for key in columns.successor_keys[path]]:
        raise successors.FalseSuccessors(*keys)
