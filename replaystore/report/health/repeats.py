"""Episodes that repeat each other, and frames that repeat the one before."""

from collections.abc import Iterator

import numpy as np

from replaystore._arrays import Ints
from replaystore.jobs.duplicates import first_copies
from replaystore.report.health.findings import Finding
from replaystore.report.reading import blocks
from replaystore.schema import Field
from replaystore.views.spans import RowIndex
from replaystore.views.view import View

_FROZEN_STEPS = 8


def duplicates(view: View, chance: bool) -> Iterator[Finding]:
    """Of each set of equal episodes one is not listed, the first in train if any, so the listed ones can be deleted.

    With `chance`, as in a small grid world, episodes may be equal without being copies.
    """
    names = [name for name in view.fields if name.partition("/")[0] in ("observations", "actions", "rewards")]
    first, ids, splits = first_copies([view], names), view.spans.ids, view.spans.splits
    order = np.lexsort((splits, first))
    original = order[np.searchsorted(first[order], first)]
    copies, leaked = original != np.arange(len(ids)), splits != splits[original]
    split_names = view.split_names
    luck = " With discrete observations, short episodes may be equal by chance." if chance else ""
    if leaked.any():
        copy = int(leaked.argmax())
        yield Finding(
            "duplicates",
            "note" if chance else "error",
            None,
            f"Episodes are in two splits at once: {ids[copy]} in {split_names[splits[copy]]} equals "
            f"{ids[original[copy]]} in {split_names[splits[original[copy]]]}.",
            f"Validation on them measures memory. Delete the listed copies; one of each stays.{luck}",
            ids[leaked].tolist(),
        )
    if (copies := copies & ~leaked).any():
        copy = int(copies.argmax())
        yield Finding(
            "duplicates",
            "note" if chance else "warning",
            None,
            f"Episodes repeat within a split: {ids[copy]} equals {ids[original[copy]]}.",
            f"Look for a seed that was used twice. Delete the listed copies; one of each stays.{luck}",
            ids[copies].tolist(),
        )


def frozen_frames(view: View, field: Field) -> Iterator[Finding]:
    """Games and slow scenes repeat frames of their own accord. In those, a stall must be far longer to count."""
    longest = longest_repeats(view, field)
    usual, steps = np.median(longest), view.spans.steps
    repeats_are_rare = len(longest) >= 3 and usual <= 2
    most_of_it = (2 * longest >= steps) & ((longest >= 4 * usual) | (longest >= 30) | (longest >= 0.9 * (steps - 1)))
    frozen = (longest >= _FROZEN_STEPS) & (repeats_are_rare | most_of_it)
    if frozen.any():
        yield Finding(
            "frozen_frames",
            "warning",
            field.name,
            f"The picture stays exactly the same for up to {longest[frozen].max():,} steps in a row.",
            "The camera stalled, or its buffer was not renewed. Delete these episodes; "
            "or, if this camera was never connected, drop the field with rs.transform.",
            view.spans.ids[frozen].tolist(),
        )


def longest_repeats(view: View, field: Field) -> Ints:
    """For each span, the most rows in a row that equal the one before."""
    longest, carried = np.zeros(len(view.spans), np.int64), 0
    for block in blocks(view.column(field.name), RowIndex(view.spans, field.kind), overlap=1):
        raw = block.values.view(np.uint8)
        changed = np.append(False, (raw[1:] != raw[:-1]).any(axis=1))
        changed[block.starts[1:]] = True
        places = np.arange(len(raw))
        runs = places - np.maximum.accumulate(np.where(changed, places, -carried))
        longest[block.spans] = np.maximum(longest[block.spans], block.reduce(np.maximum, runs))
        carried = int(runs[-1])
    return longest
