"""Check for duplicate episodes and for frozen camera frames."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore.jobs.duplicates import first_copies
from replaystore.report.health.findings import Finding, Severity
from replaystore.report.health.frames import ComparingReader
from replaystore.report.reading import FieldReader
from replaystore.schema import is_text
from replaystore.views.view import View

_MIN_FROZEN_STEPS = 8
_METADATA_AT_ONCE = 1024


def duplicates(view: View, discrete: bool) -> Iterator[Finding]:
    """List the copies that can be deleted. Each set of equal episodes keeps its first, in train if possible.

    A copy with another task is never deleted. With `discrete` observations, as in a small grid world, episodes may be
    equal without being copies.
    """
    names = [name for name in view.fields if name.partition("/")[0] in ("observations", "actions", "rewards")]
    first = first_copies([view], names)
    ids, splits = view.spans.ids, view.spans.splits
    positions = np.arange(len(ids))
    original = _kept(_first_with_task(view, first), splits)
    source = _kept(first, splits)
    is_copy = original != positions
    is_relabelled = ~is_copy & (source != positions)

    def finding(found: Array, severity: Severity, message: str, advice: str, edits: list[str]) -> Finding:
        if discrete:
            advice += " With discrete observations, short episodes may be equal by chance."
            return Finding("duplicates", "note", None, message, advice, ids[found].tolist())
        return Finding("duplicates", severity, None, message, advice, ids[found].tolist(), edits=edits)

    def example(found: Array, of: Ints) -> str:
        copy = int(found.argmax())
        return " equals ".join(f"{ids[k]} in {view.split_names[splits[k]]}" for k in (copy, of[copy]))

    leak = "Validation on training episodes looks too good."
    delete = "Delete the listed copies; one of each stays."
    if (found := splits != splits[original]).any():
        message = f"Episodes are in two splits at once: {example(found, original)}."
        yield finding(found, "error", message, f"{leak} {delete}", ["--delete"] * int(found.sum()))
    if (found := is_copy & (splits == splits[original])).any():
        message = f"Episodes repeat within a split: {ids[found][0]} equals {ids[original[found][0]]}."
        advice = f"{_likely_cause(view.spans.steps[found])} {delete}"
        yield finding(found, "warning", message, advice, ["--delete"] * int(found.sum()))
    if (found := is_relabelled & (splits != splits[source])).any():
        message = f"Episodes that differ in their task are in two splits: {example(found, source)}."
        moves = [f"--split={shlex.quote(view.split_names[code])}" for code in splits[source[found]]]
        yield finding(found, "warning", message, f"{leak} Move the listed ones to the split of the others.", moves)
    if (found := is_relabelled & (splits == splits[source])).any():
        message = f"Episodes repeat with another task: {example(found, source)}."
        yield finding(found, "note", message, "If they were relabelled on purpose, this does no harm.", [])


def _kept(first: Ints, splits: Array) -> Ints:
    """For each episode, the one that stays of all with its `first`: the earliest in the lowest split."""
    order = np.lexsort((splits, first))
    kept: Ints = order[np.searchsorted(first[order], first)]
    return kept


def _first_with_task(view: View, first: Ints) -> Ints:
    """`first`, but for episodes that also have the same `metadata["task"]` and the same text fields."""
    repeated = np.flatnonzero(np.bincount(first)[first] > 1)
    some = replace(view, spans=view.spans[repeated])
    texts = [name for name, field in view.fields.items() if is_text(field)]
    same_texts = first_copies([some], texts) if texts else np.zeros_like(repeated)
    blocks = (replace(view, spans=block).metadata() for block in some.spans.blocks(_METADATA_AT_ONCE))
    tasks = (repr(metadata.get("task")) for block in blocks for metadata in block)
    keys = zip(first[repeated].tolist(), same_texts.tolist(), tasks, strict=True)
    seen: dict[tuple[int, int, str], int] = {}
    result = first.copy()
    result[repeated] = [seen.setdefault(key, k) for key, k in zip(keys, repeated.tolist(), strict=True)]
    return result


def _likely_cause(steps: Ints) -> str:
    """Of copies with these lengths."""
    of_short = "Copies of one step usually come from an end flag that stays set, or a row that was logged twice."
    of_long = "Look for a seed that was used twice, or a file that was added twice."
    return " ".join(cause for cause, among in ((of_short, steps == 1), (of_long, steps > 1)) if among.any())


def frozen_frames(reader: ComparingReader) -> Iterator[Finding]:
    """Report long runs of equal frames. Where repeats are normal, as in games, a run must be far longer to count.

    They are normal in video too, which cannot tell a pause in the scene from a stalled camera.
    """
    longest = longest_stills(reader) if reader.noise else longest_repeats(reader)
    usual = np.median(longest)
    steps = reader.spans.steps
    repeats_are_rare = not reader.noise and len(longest) >= 3 and usual <= 2
    dominates = (2 * longest >= steps) & ((longest >= 4 * usual) | (longest >= 30) | (longest >= 0.9 * (steps - 1)))
    frozen = (longest >= _MIN_FROZEN_STEPS) & (repeats_are_rare | dominates)
    if frozen.any():
        same = "the same, apart from the codec's noise," if reader.noise else "exactly the same"
        message = f"The picture stays {same} for up to {longest[frozen].max():,} steps in a row."
        advice = "The camera stalled or was never connected, or its buffer was not renewed."
        yield Finding("frozen_frames", "warning", reader.field.name, message, advice, reader.spans.ids[frozen].tolist())


def longest_stills(reader: ComparingReader) -> Ints:
    """As `longest_repeats`, within the noise. Rows are compared with the first of their run, so slow motion ends it."""
    longest = np.zeros(len(reader.spans), np.int64)
    spans = reader.rows.spans_of(np.arange(reader.rows.total)).tolist()
    frames = (frame for block in reader.blocks() for frame in block.values.astype(np.int16))
    first = np.zeros(reader.size, np.int16)
    run_span = -1
    run = 0
    for span, frame in zip(spans, frames, strict=True):
        if span == run_span and np.abs(frame - first).max() <= reader.noise:
            run += 1
            longest[span] = max(longest[span], run)
        else:
            first = frame
            run_span = span
            run = 0
    return longest


def longest_repeats(reader: FieldReader) -> Ints:
    """For each span, the length of the longest run of rows that equal their previous row."""
    longest = np.zeros(len(reader.spans), np.int64)
    carried = 0  # the length of the run at the end of the previous block
    for block in reader.blocks(overlap=1):
        raw = block.values.view(np.uint8)
        changed = np.append(False, (raw[1:] != raw[:-1]).any(axis=1))
        changed[block.starts[1:]] = True
        indices = np.arange(len(raw))
        runs = indices - np.maximum.accumulate(np.where(changed, indices, -carried))
        longest[block.spans] = np.maximum(longest[block.spans], block.reduce(np.maximum, runs))
        carried = int(runs[-1])
    return longest
