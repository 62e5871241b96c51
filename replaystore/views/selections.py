"""Choosing episodes: by a rule that can be applied again to a newer snapshot, or once, by position or id."""

from collections.abc import Iterator, Set, ValuesView
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaystore._arrays import AppendOnlyArray, Ints
from replaystore._caller import warn
from replaystore._messages import advice
from replaystore.errors import InvalidTypeError, InvalidValueError, OutOfRangeError, UnknownNameError
from replaystore.storage.columns.base import run_rows
from replaystore.storage.snapshot import Snapshot
from replaystore.views.spans import Spans


@dataclass(frozen=True)
class InSplit:
    code: int

    def __call__(self, spans: Spans) -> Spans:
        keep = [block.splits == self.code for block in spans.blocks()]
        return spans[np.concatenate(keep)] if keep else spans


@dataclass(frozen=True)
class Latest:
    """The last whole episodes within both limits, and never fewer than one."""

    episodes: int | None
    steps: int | None

    def __call__(self, spans: Spans) -> Spans:
        spans = spans[-min(limit for limit in (self.episodes, self.steps) if limit is not None) :]
        if self.steps is None:
            return spans
        size = 64
        while size < len(spans) and spans[-size:].steps.sum() <= self.steps:  # examine only the newest episodes
            size *= 4
        fitting = int(np.searchsorted(np.cumsum(spans[-size:].steps[::-1]), self.steps, side="right"))
        return spans[-max(fitting, 1) :]


Rule = InSplit | Latest


class LiveSelection:
    """The episodes that `rules` select from a snapshot. Given the `older` selection, only new episodes are examined."""

    def __init__(self, snapshot: Snapshot, rules: tuple[Rule, ...] = (), older: "LiveSelection | None" = None) -> None:
        self.snapshot = snapshot
        self.rules = rules
        self.end = snapshot.root.end
        self.edits = snapshot.root.edits
        if older is not None and older.edits != self.edits:
            older = None
        table = snapshot.table
        split = rules[0].code if rules and isinstance(rules[0], InSplit) else None  # it tests each episode by itself
        if older is None:
            self._rows = AppendOnlyArray(snapshot.live_rows(0, split))
        else:
            start = max(older.end.episodes, table.first)
            rows: Ints | list[int]
            if self.end.episodes - start == 1:  # no new episode is deleted, and one is quicker to test without NumPy
                rows = [start] if split is None or table.splits.item(-1) == split else []
            else:
                rows = snapshot.live_rows(start, split)
            has_evicted = table.first > older.spans.table.first
            evicted = int(older._rows.values.searchsorted(table.first)) if has_evicted else 0
            self._rows = older._rows.drop_and_append(evicted, rows)
        self.spans: Spans = Spans(table, self._rows.values)
        for rule in rules:
            if not (isinstance(rule, InSplit) and rule.code == split):
                self.spans = rule(self.spans)


def checked_integers(what: str, given: Any) -> Ints:
    try:
        values = np.asarray(list(given) if isinstance(given, Set | Iterator | ValuesView) else given)
    except ValueError:
        values = np.asarray(None)
    if values.ndim > 1 or (values.size and values.dtype.kind not in "iu"):
        if values.ndim == 1 and values.dtype.kind == "b" and what == "ids":
            raise InvalidTypeError("ids must be a list of whole numbers, not a mask. Its ids are data[mask].ids.")
        raise InvalidTypeError(f"{what} must be a list of whole numbers, not {given!r:.80}.")
    if values.dtype == np.uint64:
        values = np.minimum(values, np.uint64(2**62))  # stays out of range, instead of wrapping around
    return values.astype(np.int64).reshape(-1)


def checked_positions(what: str, given: Any, count: int, *, negative: bool) -> Ints:
    """`given` as positions in [0, count). With `negative`, negative positions count from the end."""
    values = checked_integers(f"Positions of {what}s", given)
    outside = (values >= count) | (values < (-count if negative else 0))
    if outside.any():
        raise OutOfRangeError(f"There is no {what} at position {values[outside][0]}: there are {count:,}, from 0 on.")
    return np.where(values < 0, values + count, values)


def by_position(spans: Spans, index: Any) -> Spans:
    if isinstance(index, slice):
        try:
            return spans[index]
        except (TypeError, ValueError) as error:
            raise InvalidValueError(f"Cannot select episodes by {index}: {error}.") from error
    if isinstance(index, str | tuple | bool | np.bool_):
        raise InvalidTypeError(
            f"Index a dataset by a position, a slice, a list of positions or a mask, not {index!r:.80}. "
            "A field of one episode is data[0][name], and a split is data.split(name)."
        )
    if _is_mask(index):
        if np.shape(index) != (len(spans),):
            raise OutOfRangeError(f"A mask needs one bool for each of {len(spans)} episodes, not {np.shape(index)}.")
        if not getattr(getattr(index, "index", None), "is_monotonic_increasing", True):
            raise InvalidValueError("This mask is from a reordered table. Put it back in order with .sort_index().")
        return spans[np.asarray(index)]
    if _is_mask_with_gaps(index):
        raise InvalidTypeError(
            "This mask has missing values, as where episodes lack a key of the metadata. Give those a default: "
            'data.table({"success": False}).'
        )
    positions = checked_positions("episode", index, len(spans), negative=True)
    if getattr(index, "name", None) == "id" and (spans.ids[positions] != positions).any():
        warn('The column "id" is taken as positions, where episodes have other ids. By id, use data.select(ids).')
    return _select_unique(spans, positions)


def _is_mask_with_gaps(index: Any) -> bool:
    """Whether `index` is a table's column of bools and missing values."""
    return hasattr(index, "dropna") and index.ndim == 1 and index.hasnans and _is_mask(index.dropna().tolist())


def _is_mask(index: Any) -> bool:
    if isinstance(index, list):
        return bool(index) and all(isinstance(item, bool | np.bool_) for item in index)
    array = np.asarray(index)
    return array.ndim > 0 and array.dtype.kind == "b"


def positions_of_ids(spans: Spans, ids: Any) -> Ints:
    wanted = checked_integers("ids", ids)
    known = spans.ids
    order = np.argsort(known, kind="stable")
    places = np.searchsorted(known, wanted, sorter=order)
    found = (np.append(known[order], -1)[places] == wanted) & (wanted >= 0)
    if not found.all():
        held = f"The ids go from {known.min()} to {known.max()}." if len(known) else "There are no episodes."
        what_to_do = advice(python="data.ids lists them.", command="Give only ids that the store has.")
        raise UnknownNameError(
            f"There is no episode with id {wanted[~found][0]} here. It may be deleted, evicted or in another split. "
            f"{held} {what_to_do}"
        )
    return order[places]


def by_id(spans: Spans, ids: Any) -> Spans:
    """An episode that is there several times, or in several pieces, is selected with all of them."""
    chosen = _select_unique(spans, positions_of_ids(spans, ids))
    order = np.argsort(spans.rows, kind="stable")
    starts = np.searchsorted(spans.rows, chosen.rows, sorter=order)
    stops = np.searchsorted(spans.rows, chosen.rows, side="right", sorter=order)
    return spans[order[run_rows(starts, stops - starts)]]


def refuse_repeated_ids(spans: Spans, action: str) -> None:
    """For what writes episodes under their ids."""
    ids = np.sort(spans.ids)
    repeated = ids[1:][np.diff(ids) == 0]
    if len(repeated):
        raise InvalidValueError(
            f"{action} keeps ids, but episode {repeated[0]} is here more than once, as it can be in a bootstrap or in "
            "a fold along time. rs.merge([data], path) writes a store in which each has an id of its own."
        )


def _select_unique(spans: Spans, positions: Ints) -> Spans:
    ordered = np.sort(positions)
    twice = ordered[1:][np.diff(ordered) == 0]
    if len(twice):
        raise InvalidValueError(f"The episode with id {spans[twice[:1]].ids[0]} is selected twice. Name each once.")
    return spans[positions]
