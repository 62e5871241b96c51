"""Finding the runs among spans. A store does not record them, so the observations at their ends must tell."""

from typing import NamedTuple

import numpy as np
import xxhash

from replaystore._arrays import Ints
from replaystore._nesting import is_under
from replaystore.schema import is_encoded, is_text
from replaystore.storage.columns.base import BLOCK_BYTES
from replaystore.views.view import View


class Runs(NamedTuple):
    """Each array has a value for each span."""

    first: Ints  # the position of the span with which its run starts
    offset: Ints  # the steps of its run that come before it
    steps: Ints  # of its whole run


def find_runs(view: View) -> Runs:
    """Spans that repeat each other, as in a bootstrap, get the same values."""
    spans = view.spans
    names = np.stack([spans.rows, spans.first_t], axis=1)
    _, positions, copies = np.unique(names, axis=0, return_index=True, return_inverse=True)  # in stored order
    steps = spans.steps[positions]
    first = np.arange(len(positions))
    offset = np.zeros(len(positions), np.int64)
    for later, earlier in _links(View(view.snapshot, spans[positions])):
        first[later] = first[earlier]
        offset[later] = offset[earlier] + steps[earlier]
    totals = np.zeros(len(positions), np.int64)
    np.maximum.at(totals, first, offset + steps)
    copies = copies.reshape(-1)
    return Runs(positions[first][copies], offset[copies], totals[first][copies])


def _links(view: View) -> list[tuple[int, int]]:
    """Each resumed span with the truncated one that it continues. The spans must be in stored order.

    That is the newest one whose last observation is its first. If the span before it cannot be compared, because that
    lacks its last observation or has only video, it is taken to continue that. A later piece of an episode can
    continue only the piece before it.
    """
    spans = view.spans
    if not spans.resumed.any():
        return []
    paths = _compared_paths(view)
    starts = spans.starts("state")
    firsts = _hashes(view, paths, starts)
    lasts = _hashes(view, paths, starts + spans.steps)
    is_truncated = (~spans.terminated).tolist()
    can_compare = (~spans.lacks_last & bool(paths)).tolist()
    is_next_piece = ((np.diff(spans.rows) == 0) & (np.diff(spans.first_t) == spans.steps[:-1])).tolist()
    waiting: dict[int, list[int]] = {}  # by their last observation
    links = []
    for k, starts_resumed in enumerate((spans.resumed & (spans.first_t == 0)).tolist()):
        if k and is_next_piece[k - 1]:
            links.append((k, k - 1))
        elif k and starts_resumed:
            if matches := waiting.get(firsts[k]):
                links.append((k, matches.pop() if len(matches) > 1 else matches[0]))  # several may resume one span
            elif is_truncated[k - 1] and not can_compare[k - 1]:
                links.append((k, k - 1))
        if is_truncated[k] and can_compare[k]:
            waiting.setdefault(lasts[k], []).append(k)
    return links


def _compared_paths(view: View) -> list[str]:
    """The observations by which a writer also tells runs: all, or the floats if there are encoded pictures."""
    observed = [field for field in view.fields.values() if is_under(field.name, "observations")]
    has_pictures = any(is_encoded(field) and not is_text(field) for field in observed)
    return [field.name for field in observed if not is_encoded(field) and (field.dtype.kind == "f" or not has_pictures)]


def _hashes(view: View, paths: list[str], rows: Ints) -> list[int]:
    hashes = [0] * len(rows)
    for column in map(view.column, paths):
        size = max(BLOCK_BYTES // column.row_bytes, 1)
        for start in range(0, len(rows), size):
            for k, row in enumerate(column.take(rows[start : start + size]), start):
                hashes[k] = xxhash.xxh3_64_intdigest(row.tobytes(), hashes[k])
    return hashes
