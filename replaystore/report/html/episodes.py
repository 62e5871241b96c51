"""Choose the fields of an episode that a report shows, and share the page's room among them."""

import itertools
import json
import math
from typing import Any, NamedTuple

import numpy as np

from replaystore.report.html import panels
from replaystore.report.html.plots import Axis
from replaystore.report.reading import FieldReader, display_order, is_image_field, share_out, text_changes
from replaystore.schema import Field, is_text
from replaystore.views.overview import instruction
from replaystore.views.view import View

_MAX_PANELS, _MAX_CAMERAS, _MAX_TEXTS = 8, 4, 4  # of one episode
_MAX_FEATURES, _MAX_POINTS = 96, 4000  # of one panel
_PAGE_PANELS, _PAGE_FEATURES, _PAGE_VALUES = 48, 1200, 240_000  # of all episodes together
_PAGE_TEXT_BYTES = 600_000  # of all episodes together
_MAX_CHARACTERS = 500  # of one text


class Caption(NamedTuple):
    """A text field. Each text holds from its time until the next. None stands for all that the page has no room for."""

    name: str
    times: list[int]  # in steps from the first
    texts: list[str | None]


class ShownEpisode(NamedTuple):
    metadata: dict[str, Any]
    instruction: str | None
    first_t: int
    rows: int  # of its longest field
    time_ticks: list[tuple[float, str]]
    episode_return: float
    panels: list[panels.Panel]
    cameras: list[Field]
    captions: list[Caption]
    left_out: list[str]


def draw(view: View, share: float) -> ShownEpisode:
    """Draw the only episode of `view`, but for its cameras. It gets this share of the page's limits."""
    fields = display_order(view.fields)
    cameras = [field for field in fields if is_image_field(field)][:_MAX_CAMERAS]
    texts = [field for field in fields if is_text(field)][:_MAX_TEXTS]
    goals = {field: goal for field in fields if (goal := _desired_goal(view, field))}
    plotted = [field for field in fields if not (is_image_field(field) or is_text(field) or field in goals.values())]
    plotted = _fields_to_plot(view, plotted, int(np.clip(_PAGE_PANELS * share, 4, _MAX_PANELS)))
    drawn = [*plotted, *(goals[field] for field in plotted if field in goals)]
    rows = max(int(view.spans.counts(field.kind)[0]) for field in fields)
    features = share_out({f: min(math.prod(f.shape), _MAX_FEATURES) for f in plotted}, int(_PAGE_FEATURES * share))
    values = share_out({f: features[f] * min(rows, _MAX_POINTS) for f in plotted}, int(_PAGE_VALUES * share))
    first_t = int(view.spans.first_t[0])
    [metadata] = view.metadata()
    return ShownEpisode(
        metadata=metadata,
        instruction=instruction(metadata),
        first_t=first_t,
        rows=rows,
        time_ticks=Axis(first_t - 0.5, first_t + rows - 0.5, integers=True).ticks(6),
        episode_return=float(view.returns()[0]),
        panels=[
            panels.draw(
                FieldReader(view, field),
                FieldReader(view, goals[field]) if field in goals else None,
                features[field],
                values[field] // features[field],
            )
            for field in plotted
        ],
        cameras=cameras,
        captions=[_caption(view, field, _PAGE_TEXT_BYTES * share / len(texts)) for field in texts],
        left_out=[field.name for field in fields if field not in cameras + texts + drawn],
    )


def _fields_to_plot(view: View, fields: list[Field], room: int) -> list[Field]:
    """Choose up to `room` fields: rewards and actions, observations, then a few others that change in this episode."""

    def under(*groups: str) -> list[Field]:
        return [field for field in fields if field.name.partition("/")[0] in groups]

    main = [*under("rewards"), *under("actions")]
    observed = under("observations")
    further = (field for field in fields if field not in main + observed)
    changing = (
        field for field in further if len(np.unique(panels.series(FieldReader(view, field), 200)[1], axis=0)) > 1
    )
    chosen = [*main[: room // 2], *observed, *main[room // 2 :], *itertools.islice(changing, 3)][:room]
    return sorted((field for field in fields if field in chosen), key=lambda field: field.name != "rewards")


def _desired_goal(view: View, field: Field) -> Field | None:
    """The field to draw with this one, if it is an achieved goal of few features."""
    goal = view.fields.get("observations/desired_goal") if field.name == "observations/achieved_goal" else None
    return (
        goal
        if goal
        and not is_text(goal)
        and (goal.kind, goal.shape) == (field.kind, field.shape)
        and math.prod(goal.shape) <= panels.MAX_LINES
        else None
    )


def _caption(view: View, field: Field, max_bytes: float) -> Caption:
    """The texts of one episode, from its start until they fill `max_bytes`."""
    caption = Caption(field.name, [], [])
    for t, text in text_changes(view, field):
        shown = text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "..."
        escaped = 5 * sum(map(shown.count, "<>&'"))  # the page spells each of these in six characters
        max_bytes -= len(json.dumps([t, shown])) + escaped
        caption.times.append(t)
        caption.texts.append(shown if max_bytes >= 0 else None)
        if max_bytes < 0:
            break
    return caption
