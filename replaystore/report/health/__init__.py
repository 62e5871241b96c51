"""Health checks: what is wrong with a dataset, in which episodes, and what to do about it."""

import math
import warnings
from dataclasses import replace

import numpy as np

from replaystore import _progress
from replaystore._nesting import is_under
from replaystore.dataset import Dataset, view_of
from replaystore.report.health import actions, endings, repeats, values
from replaystore.report.health.findings import CHECKS, SEVERITIES, Finding, Health
from replaystore.report.images import is_picture
from replaystore.report.reading import within
from replaystore.schema import Field, row_bytes
from replaystore.views.view import View

__all__ = ["CHECKS", "Finding", "Health", "check"]


def check(data: Dataset, *, most_bytes: float = math.inf) -> Health:
    """Run every check that applies. Past about `most_bytes`, the largest fields are checked in random episodes only."""
    view = view_of(data)
    if not len(data):
        return Health([], dict.fromkeys(CHECKS, "there are no episodes"), {})
    views, bounds = _within(view, most_bytes), actions.bounds_of(view)
    observed = [field for name, field in view.fields.items() if is_under(name, "observations")]
    vectors = [field for field in observed if field.dtype.kind == "f" and not is_picture(field)]
    compared = vectors or [field for field in observed if is_picture(field)][:1]
    with (
        _progress.task("Checking fields", len(views) + 1) as advance,
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # of features without a finite value
    ):
        findings = [*repeats.duplicates(view, chance=not compared), *endings.time_limit(view)]
        for name, field in view.fields.items():
            findings += values.check(views[name], field)
            findings += repeats.frozen_frames(views[name], field) if is_picture(field) else []
            findings += actions.check(views[name], field, bounds[name]) if name in bounds else []
            advance(1)
        if compared:
            findings += endings.last_step_jump(views[max(compared, key=row_bytes).name], compared)
    reasons = {
        "actions_outside": not bounds and "no action space is stored",
        "actions_stuck": not any(actions.is_continuous(view.fields[name]) for name in bounds)
        and "no bounds of continuous actions are stored",
        "frozen_frames": not any(map(is_picture, view.fields.values())) and "there are no images",
        "last_step_jump": not compared and "the observations are discrete",
    }
    findings = values.joined(findings)
    findings.sort(key=lambda finding: (SEVERITIES.index(finding.severity), list(CHECKS).index(finding.check)))
    shares = {name: float(part.spans.steps.sum() / data.num_steps) for name, part in views.items()}
    return Health(
        findings,
        {name: reason for name, reason in reasons.items() if reason},
        {name: share for name, share in shares.items() if share < 1},
    )


def _within(view: View, most_bytes: float) -> dict[str, View]:
    """The episodes to read of each field. Small fields are read whole, and the large share what they leave."""

    def cost(field: Field) -> float:
        return row_bytes(field) / (4 if is_picture(field) and field.dtype.kind != "f" else 1)  # only ever compared

    views = {}
    for done, field in enumerate(sorted(view.fields.values(), key=cost)):
        spans = within(view.spans, most_bytes / (len(view.fields) - done) / cost(field))
        views[field.name] = replace(view, spans=spans)
        most_bytes = max(most_bytes - int(spans.steps.sum()) * cost(field), 0)
    return views
