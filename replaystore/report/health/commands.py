"""The `replaystore edit` commands that carry out the advice of findings."""

import shlex
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from replaystore._arrays import Ints
from replaystore.report.health.findings import Finding
from replaystore.views.view import View

_MAX_CHARACTERS = 20_000  # of a line. A longer one is no use in a terminal or on a page


def editing(finding: Finding, view: View, paths: Sequence[str]) -> str | None:
    """The edits of the finding's episodes, each in its own store. None if no edit mends the finding."""
    if not finding.edits:
        return None
    stores, ids = view.origins(np.array(finding.ids, np.int64))
    groups = defaultdict(list)
    for store, number, edit in zip(stores.tolist(), ids.tolist(), finding.edits, strict=True):
        if edit:
            groups[store, edit].append(number)
    edits = [(paths[store], f"--ids {id_ranges(np.array(some))} {edit}") for (store, edit), some in groups.items()]
    return _line(view, edits)


def dropping(name: str, view: View, paths: Sequence[str]) -> str | None:
    return _line(view, [(path, f"--drop-field={shlex.quote(name)}") for path in paths])


def _line(view: View, edits: list[tuple[str, str]]) -> str | None:
    """Edits, each a path and options, as one line for a shell. None if they cannot be made, or pasted."""
    line = " && ".join(f"replaystore edit {quoted(path)} {options}" for path, options in edits)
    return line if view.is_editable and 0 < len(line) <= _MAX_CHARACTERS and line.isprintable() else None


def quoted(path: str) -> str:
    return shlex.quote("./" + path if path.startswith("-") else path)


def id_ranges(ids: Ints) -> str:
    """
    >>> id_ranges(np.array([7, 1, 2, 3]))
    '1-3,7'
    """
    ids = np.sort(ids)
    runs = np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1) if len(ids) else []
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
