"""Check for a stream that went stale: a feature that usually keeps changing, and then repeats one value for long."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._nesting import is_under
from replaystore.report.health.findings import Finding, join_first
from replaystore.report.reading import FieldReader, is_image_field
from replaystore.schema import Field, is_text
from replaystore.times import TIME_FIELD_ATTRIBUTE
from replaystore.views.view import View

_MIN_REPEATS = 20
_FACTOR = 10  # times as long as a feature usually keeps a value
_RARE_SHARE = 0.005  # of a feature's values, that may be kept for longer than is usual
_RARE_COUNT = 3  # or this many, if that is more
_SETTLING = 1e-6  # of a feature's range. A change this small before a run means that it came to rest
_MIN_CHANGES = 50  # of a feature. With fewer, nothing is usual
_MAX_USUAL = 128  # rows for which a feature may usually keep a value
_MAX_RUNS = 100  # the longest of each feature, that are remembered
_MAX_FEATURES = 4096


class _Run(NamedTuple):
    """The rows after `first` up to `last` repeat the `value` of that row."""

    first: int
    last: int
    value: float


def check(view: View, reader: FieldReader) -> Iterator[Finding]:
    """Runs that may be rest or saturation do not count. See `_repeats` and `_stops_at_once`."""
    if reader.size > _MAX_FEATURES:
        return
    counts, runs, low, high = _repeats(reader)
    rarer = np.cumsum(counts[:, ::-1], axis=1)[:, ::-1] - counts  # how many values were kept for longer
    usual = 1 + np.argmax(rarer <= np.maximum(_RARE_SHARE * counts.sum(axis=1, keepdims=True), _RARE_COUNT), axis=1)
    stale: dict[int, list[_Run]] = {}
    held: dict[int, list[_Run]] = {}
    for feature, found in sorted(runs.items()):
        if counts[feature].sum() < _MIN_CHANGES or usual[feature] > _MAX_USUAL:
            continue
        values = Counter(run.value for run in found)  # a value with several runs is a place of rest
        found = [run for run in found if run.last - run.first >= _FACTOR * usual[feature] and values[run.value] == 1]
        found = [run for run in found if _stops_at_once(reader, feature, run, low[feature], high[feature])]
        if whole_rows := [run for run in found if _is_held_row(view, reader, run)]:
            held[feature] = whole_rows
        found = [run for run in found if run not in whole_rows and _actions_go_on(view, reader, run)]
        if found and len(_spans_of(reader, found)) <= max(len(reader.spans) / 2, 1):
            stale[feature] = found
    if stale:
        advice = "Its sensor or topic probably stopped, and the last value was repeated."
        yield _finding(reader, stale, advice)
    if held:
        advice = (
            "So do the other observations and the actions: the log probably has a gap, in which its last row was "
            "repeated. Convert the source again with --max-gap, which cuts episodes there."
        )
        yield _finding(reader, held, advice)


def _finding(reader: FieldReader, runs: dict[int, list[_Run]], advice: str) -> Finding:
    found = [run for some in runs.values() for run in some]
    names = join_first(reader.feature_names(np.array(list(runs))))
    longest = max(run.last - run.first for run in found)
    message = f"{names} usually keeps changing, but stays exactly the same for up to {longest:,} steps."
    ids = reader.spans.ids[_spans_of(reader, found)].tolist()
    return Finding("stale", "warning", reader.field.name, message, advice, ids)


def _spans_of(reader: FieldReader, runs: list[_Run]) -> Ints:
    return np.unique(reader.rows.spans_of(np.array([run.first for run in runs], np.int64)))


def _repeats(reader: FieldReader) -> tuple[Ints, dict[int, list[_Run]], Array, Array]:
    """For each feature: how many of its values are repeated 0, 1, 2... times, its long runs, and its extremes.

    Runs of 0 and of an episode's first value are not listed.
    """
    counts = np.zeros((reader.size, _MAX_USUAL + 1), np.int64)
    runs: dict[int, list[_Run]] = {}
    low = np.full(reader.size, np.inf)
    high = -low
    carried = np.zeros(reader.size, np.int64)  # the repeats up to the block's first row, which was the last one's last
    start = 0
    for block in reader.blocks(overlap=1):
        values = block.values
        low = np.fmin(low, np.fmin.reduce(values))
        high = np.fmax(high, np.fmax.reduce(values))
        is_last = np.ones(values.shape, bool)  # of a run
        np.not_equal(values[1:], values[:-1], out=is_last[:-1])
        is_last[block.starts[1:] - 1] = True
        is_last[-1] = start + len(values) == reader.rows.total
        repeating = np.flatnonzero(~is_last[:-1].all(axis=0) | (carried > 0))
        counts[:, 0] += is_last.sum(axis=0)
        for feature in repeating.tolist():
            lasts = np.flatnonzero(is_last[:, feature])
            repeats = np.diff(lasts, prepend=-1 - carried[feature], append=len(values)) - 1
            carried[feature] = max(repeats[-1] - 1, 0)
            repeats = repeats[:-1]
            counts[feature] += np.bincount(repeats.clip(max=_MAX_USUAL), minlength=_MAX_USUAL + 1)
            counts[feature, 0] -= len(repeats)
            long = np.flatnonzero((repeats >= _MIN_REPEATS) & (values[lasts, feature] != 0))
            long = long[~np.isin(start + lasts[long] - repeats[long], reader.rows.offsets[block.spans])]
            if len(long):
                ends = zip(lasts[long].tolist(), repeats[long].tolist(), strict=True)
                new = [_Run(start + at - count, start + at, values[at, feature]) for at, count in ends]
                runs[feature] = sorted(runs.get(feature, []) + new, key=lambda run: run.first - run.last)[:_MAX_RUNS]
        start += len(values) - 1
    return counts, runs, low, high


def _stops_at_once(reader: FieldReader, feature: int, run: _Run, low: float, high: float) -> bool:
    """Whether the feature stopped without settling, and away from its extremes."""
    before = reader.table(np.array([run.first - 1]))[0, feature]
    return low < run.value < high and not abs(run.value - before) < _SETTLING * (high - low)


def _actions_go_on(view: View, reader: FieldReader, run: _Run) -> bool:
    """Whether the actions, if any, went on changing."""
    fields = _numeric_fields(view, "actions")
    return not fields or _any_changes(view, reader, fields, run)


def _is_held_row(view: View, reader: FieldReader, run: _Run) -> bool:
    """Whether nothing changed in a log with times. Elsewhere that is rest, but `rate=` fills a gap in this way."""
    if TIME_FIELD_ATTRIBUTE not in view.attrs or "fps" not in view.attrs:
        return False
    fields = [*_numeric_fields(view, "observations"), *_numeric_fields(view, "actions")]
    return not _any_changes(view, reader, [field for field in fields if not is_image_field(field)], run)


def _numeric_fields(view: View, group: str) -> list[Field]:
    return [field for name, field in view.fields.items() if is_under(name, group) and not is_text(field)]


def _any_changes(view: View, reader: FieldReader, fields: list[Field], run: _Run) -> bool:
    """Whether any of `fields` changes during the run, going by a sample of its steps."""
    span = int(_spans_of(reader, [run])[0])
    steps = np.linspace(run.first + 1, run.last - 1, _MIN_REPEATS).astype(np.int64) - reader.rows.offsets[span]
    samples = (FieldReader(view, field, reader.spans[span : span + 1]).read(steps) for field in fields)
    return any((values != values[0]).any() for values in samples)
