"""Health checks: what is wrong with a dataset, in which episodes, and what to do about it."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from replaystore import _progress
from replaystore._nesting import is_under
from replaystore.dataset import Dataset, view_of
from replaystore.report.health import actions, clocks, endings, idle, repeats, stale, values
from replaystore.report.health.advice import advised
from replaystore.report.health.findings import CHECKS, SEVERITIES, Finding, Health
from replaystore.report.health.frames import ComparingReader
from replaystore.report.reading import FieldReader, is_image_field, sample_spans
from replaystore.schema import Field, is_encoded, is_text, row_bytes
from replaystore.views.spans import Spans
from replaystore.views.view import View

__all__ = ["CHECKS", "Finding", "Health", "check"]

_MAX_DECODED_BYTES = 4 << 30  # of all encoded cameras together
_MIN_FRAME_COST = 128 << 10  # a smaller frame takes about as long to decode as one of this many bytes


def check(data: Dataset, *, max_bytes: float = math.inf, paths: Sequence[str] | None = None) -> Health:
    """Run every check that applies. To read only about `max_bytes`, large fields are checked in random episodes.

    So are large fields of video or encoded pictures, whatever `max_bytes` is. Text counts only for duplicates.
    `paths` are what commands call the stores, if not by their full paths.
    """
    view = view_of(data)
    if not len(data):
        return Health([], dict.fromkeys(CHECKS, "there are no episodes"), {})
    checked = _spans_within_budget(view, max_bytes)
    bounds = actions.action_bounds(view)
    observed = [field for name, field in view.fields.items() if is_under(name, "observations")]
    vectors = [field for field in observed if field.dtype.kind == "f" and not is_image_field(field)]
    continuous = vectors or [field for field in observed if is_image_field(field)][:1]
    clock = clocks.time_field(view)
    with (
        _progress.task("Checking fields", len(checked) + 1) as advance,
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # for features without a finite value
    ):
        findings = [*repeats.duplicates(view, discrete=not continuous), *endings.time_limit(view)]
        for name, field in view.fields.items():
            if is_text(field):
                continue
            reader = FieldReader(view, field, checked[name])
            findings += values.check(reader)
            if reader.is_image:
                findings += repeats.frozen_frames(ComparingReader(view, field, checked[name]))
            if field in vectors and field != clock:
                findings += stale.check(view, reader)
            if name in bounds:
                findings += actions.check(replace(view, spans=checked[name]), field, *bounds[name])
            advance(1)
        if continuous:
            spans = checked[max(continuous, key=row_bytes).name]
            findings += endings.last_step_jump(view, spans, continuous)
        if vectors:
            findings += idle.check(replace(view, spans=checked[max(vectors, key=row_bytes).name]), clock)
        of_time = None if clock is None else clocks.check(view, clock)
        findings += of_time or []
    not_checked = {}
    if not bounds:
        not_checked["actions_outside"] = "no action space is stored"
    if not any(view.fields[name].dtype.kind == "f" for name in bounds):
        not_checked["actions_stuck"] = "no bounds of continuous actions are stored"
    if not any(map(is_image_field, view.fields.values())):
        not_checked["frozen_frames"] = "there are no images"
    if not continuous:
        not_checked["last_step_jump"] = "the observations are discrete"
    if of_time is None:
        not_checked |= dict.fromkeys(clocks.CHECKS, "no field holds times")
    if not vectors:
        not_checked |= dict.fromkeys(("stale", "idle"), "no observation is a floating-point vector")
    findings = values.merge_constant_notes(findings)
    findings = [advised(f, view, checked.get(f.field or "", view.spans), paths or view.locations) for f in findings]
    findings.sort(key=lambda finding: (SEVERITIES.index(finding.severity), list(CHECKS).index(finding.check)))
    shares = {name: float(spans.steps.sum() / data.num_steps) for name, spans in checked.items()}
    return Health(findings, not_checked, {name: share for name, share in shares.items() if share < 1})


def _spans_within_budget(view: View, max_bytes: float) -> dict[str, Spans]:
    """Choose the episodes to read for each field. Small fields are read fully; large ones share what is left."""

    def cost(field: Field) -> float:
        """Integer images are cheap to check, since their frames are only compared for equality."""
        return row_bytes(field) / (4 if is_image_field(field) and field.dtype.kind != "f" else 1)

    fields = [field for field in view.fields.values() if not is_text(field)]
    cameras = sum(map(is_encoded, fields))
    chosen = {}
    for done, field in enumerate(sorted(fields, key=cost)):
        max_rows = max_bytes / (len(fields) - done) / cost(field)
        if is_encoded(field):
            max_rows = min(max_rows, _MAX_DECODED_BYTES / cameras / max(row_bytes(field), _MIN_FRAME_COST))
        spans = sample_spans(view.spans, max_rows)
        chosen[field.name] = spans
        max_bytes = max(max_bytes - int(spans.steps.sum()) * cost(field), 0)
    return chosen
