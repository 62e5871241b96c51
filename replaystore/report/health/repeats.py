"""Check for duplicate episodes and for frozen camera frames."""

from collections.abc import Iterator

import numpy as np

from replaystore._arrays import Ints
from replaystore.jobs.duplicates import first_copies
from replaystore.report.health.findings import Finding
from replaystore.report.health.frames import ComparingReader
from replaystore.report.reading import FieldReader
from replaystore.views.view import View

_MIN_FROZEN_STEPS = 8


def duplicates(view: View, discrete: bool) -> Iterator[Finding]:
    """List the copies that can be deleted. Each set of equal episodes keeps its first, in train if possible.

    With `discrete` observations, as in a small grid world, episodes may be equal without being copies.
    """
    names = [name for name in view.fields if name.partition("/")[0] in ("observations", "actions", "rewards")]
    first = first_copies([view], names)
    ids, splits = view.spans.ids, view.spans.splits
    order = np.lexsort((splits, first))
    original = order[np.searchsorted(first[order], first)]
    leaked = splits != splits[original]
    copies = (original != np.arange(len(ids))) & ~leaked
    split_names = view.split_names
    caveat = " With discrete observations, short episodes may be equal by chance." if discrete else ""
    if leaked.any():
        copy = int(leaked.argmax())
        message = (
            f"Episodes are in two splits at once: {ids[copy]} in {split_names[splits[copy]]} equals "
            f"{ids[original[copy]]} in {split_names[splits[original[copy]]]}."
        )
        advice = f"Validation on training episodes looks too good. Delete the listed copies; one of each stays.{caveat}"
        yield Finding("duplicates", "note" if discrete else "error", None, message, advice, ids[leaked].tolist())
    if copies.any():
        copy = int(copies.argmax())
        message = f"Episodes repeat within a split: {ids[copy]} equals {ids[original[copy]]}."
        advice = f"{_likely_cause(view.spans.steps[copies])} Delete the listed copies; one of each stays.{caveat}"
        yield Finding("duplicates", "note" if discrete else "warning", None, message, advice, ids[copies].tolist())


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
