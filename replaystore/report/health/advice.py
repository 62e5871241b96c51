"""Complete a finding's advice: say what to do, and give the command that does it."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from replaystore._nesting import is_under
from replaystore.report.health import commands
from replaystore.report.health.findings import Finding
from replaystore.report.reading import FieldReader
from replaystore.views.spans import Spans
from replaystore.views.view import View

_OF_A_FIELD = ("non_finite", "outliers", "actions_stuck", "frozen_frames", "stale")  # which may be bad everywhere
_SHOWN_BY_STATS = ("non_finite", "outliers", "actions_stuck", "actions_outside")
_MIN_TELLING_SAMPLE = 5  # episodes. If all of so many have a fault, the unchecked ones are taken to have it too
_SHOWN_EPISODES = 6


def advised(finding: Finding, view: View, checked: Spans, paths: Sequence[str]) -> Finding:
    """`checked` are the episodes in which the finding was looked for. `paths` are what commands call the stores."""
    is_everywhere = len(finding.ids) == len(checked) >= min(len(view.spans), _MIN_TELLING_SAMPLE)
    if finding.check in _OF_A_FIELD and finding.severity != "note":
        remedy, edit = _remedy(finding, view, checked, paths, is_everywhere)
        finding = replace(finding, advice=f"{finding.advice} {remedy}".rstrip())
    else:
        edit = commands.editing(finding, view, paths)
    finding = replace(finding, command=edit)
    if edit or finding.severity == "note" or not all(path.isprintable() for path in paths):
        return finding
    stores = " ".join(map(commands.quoted, paths))
    if is_everywhere and finding.check in _SHOWN_BY_STATS and finding.field and finding.field.isprintable():
        look = f"replaystore stats {stores} --field={shlex.quote(finding.field)}"
        return replace(finding, advice=f"{finding.advice} This shows its values:", command=look)
    look = f"replaystore report {stores} --episodes {commands.id_ranges(np.array(finding.ids[:_SHOWN_EPISODES]))}"
    return replace(finding, advice=f"{finding.advice} To look first:", command=f"{look} -o episodes.html")


def _remedy(
    finding: Finding, view: View, checked: Spans, paths: Sequence[str], is_everywhere: bool
) -> tuple[str, str | None]:
    """For a fault in a field: what to add to the advice, and the command that drops the field or deletes episodes."""
    if is_everywhere:
        which = "episode" if len(checked) == len(view.spans) else "checked episode"
        cause = f"Every {which} has this, so the fault is in the field."
        edit = commands.dropping(finding.field or "", view, paths) if _is_expendable(finding, view, checked) else None
        return f"{cause} If you can do without it, drop it." if edit else cause, edit
    if 2 * len(finding.ids) > len(checked):
        return "Most of the checked episodes have this, so the fault is probably in the field.", None
    if not _spoils_episodes(finding):
        return "", None
    deleting = replace(finding, edits=["--delete"] * len(finding.ids))
    return "Delete these episodes.", commands.editing(deleting, view, paths)


def _spoils_episodes(finding: Finding) -> bool:
    """Good episodes may hold a gripper shut, earn a rare bonus, or have a fault in a field that is not learnt from."""
    name = finding.field or ""
    if is_under(name, "rewards"):
        return finding.check == "non_finite"
    return finding.check != "actions_stuck" and (is_under(name, "observations") or is_under(name, "actions"))


def _is_expendable(finding: Finding, view: View, checked: Spans) -> bool:
    """Whether the field is mostly frozen or not finite, and is neither actions, rewards nor the only observation."""
    name = finding.field or ""
    if finding.check not in ("non_finite", "frozen_frames") or is_under(name, "actions") or name == "rewards":
        return False
    if finding.check == "non_finite":
        reader = FieldReader(view, view.fields[name], checked)
        if np.isnan(reader.table(reader.sample(reader.rows.total))).mean() <= 0.5:
            return False
    return any(other != name and is_under(other, "observations") for other in view.fields)
