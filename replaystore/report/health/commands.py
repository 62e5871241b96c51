"""The `replaystore edit` commands that carry out the advice of findings."""

import shlex

import numpy as np

from replaystore._arrays import Ints
from replaystore.report.health.findings import Finding
from replaystore.views.view import View

_MAX_CHARACTERS = 20_000  # of a list of ids. A longer one is no use in a terminal or on a page
_DELETING = ("non_finite", "outliers", "duplicates", "actions_stuck", "frozen_frames")


def command_for(finding: Finding, view: View, path: str) -> str | None:
    """None if no edit mends the finding, or if `view` is not of whole episodes of a folder, as they are stored."""
    if view.is_concat or not (view.is_live and view.has_stored_checksums and path.isprintable()):
        return None
    if finding.keep is not None:
        return _trims(finding.ids, finding.keep, path)
    ids = np.array(finding.ids, np.int64)
    if finding.check == "time_limit":
        edit = "--truncated"
    elif finding.check == "last_step_jump":  # a terminated episode would lose its ending, and needs no last observation
        ids = np.intersect1d(ids, view.spans.ids[~view.spans.terminated & (view.spans.steps > 1)])
        edit = "--trim :-1"
    elif finding.check in _DELETING and finding.severity != "note" and len(ids) < len(view.spans):
        edit = "--delete"
    elif finding.check == "frozen_frames" and _can_be_dropped(finding.field, view):
        return f"replaystore edit {quoted(path)} --drop-field={shlex.quote(finding.field or '')}"
    else:
        return None
    listed = id_ranges(ids)
    return f"replaystore edit {quoted(path)} --ids {listed} {edit}" if 0 < len(listed) <= _MAX_CHARACTERS else None


def _trims(ids: list[int], keep: list[list[int]], path: str) -> str | None:
    """An edit for each distinct range of steps, as one line for a shell."""
    groups: dict[str, list[int]] = {}
    for episode_id, (start, stop) in zip(ids, keep, strict=True):
        groups.setdefault(f"{start}:{stop}", []).append(episode_id)
    line = " && ".join(
        f"replaystore edit {_quoted(path)} --ids {id_ranges(np.array(some))} --trim {steps}"
        for steps, some in groups.items()
    )
    return line if len(line) <= _MAX_CHARACTERS else None


def _can_be_dropped(name: str | None, view: View) -> bool:
    """Whether a camera that is frozen in every episode can go, and leave some observation."""
    if name is None or not name.isprintable():
        return False
    return any(other != name and other.partition("/")[0] == "observations" for other in view.fields)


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
