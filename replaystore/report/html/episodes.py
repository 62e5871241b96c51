"""Choose the episodes that a report shows, and draw their plots, frames and texts."""

import base64
import io
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore._extras import require
from replaystore.dataset import Dataset, view_of
from replaystore.errors import InvalidValueError
from replaystore.report.html import charts
from replaystore.report.reading import (
    FieldReader,
    display_order,
    episode_facts,
    instruction,
    is_image_field,
    text_changes,
    to_frames,
    to_pixels,
)
from replaystore.schema import Field, is_encoded, is_text, row_bytes
from replaystore.views.view import View

MAX_EPISODES = 12
_MAX_PANELS, _MAX_CAMERAS, _MAX_TEXTS = 8, 4, 4  # of one episode
_PAGE_PANELS, _PAGE_POINTS, _PAGE_FRAME_BYTES = 48, 90_000, 4_500_000  # of all episodes together
_PAGE_TEXT_BYTES = 600_000  # of all episodes together
_MAX_CHARACTERS = 500  # of one text
_FULL_WIDTH, _HALF_WIDTH, _WIDTH_BESIDE_CAMERAS = 1110, 545, 810  # of a panel
_HEATMAP_ROWS = 96  # at most; one for each feature
_MAX_FRAMES, _MAX_SIDE = 400, 320  # of a clip
_MAX_PANEL_READ_BYTES, _MAX_CLIP_READ_BYTES = 64 << 20, 256 << 20


class Panel(NamedTuple):
    name: str
    remark: str
    legend: list[str]
    svg: str


class Clip(NamedTuple):
    name: str
    rows: int
    times: list[int]  # of each frame, in steps from the first
    frames: list[str]  # JPEG, as data URLs


class Caption(NamedTuple):
    """A text field. Each text holds from its time until the next. None stands for all that the page has no room for."""

    name: str
    times: list[int]  # in steps from the first
    texts: list[str | None]


class ShownEpisode(NamedTuple):
    label: str
    facts: dict[str, Any]  # see `episode_facts`
    instruction: str | None
    first_t: int
    episode_return: float
    panel_width: int
    panels: list[Panel]
    clips: list[Clip]
    captions: list[Caption]
    left_out: list[str]


def choose(data: Dataset, returns: Array, ids: Sequence[int] | None) -> list[tuple[str, Dataset]]:
    """Choose and label episodes: by `ids`; or else three by return, by length or, if those are all equal, by order."""
    if ids is not None:
        if len(ids) > MAX_EPISODES:
            raise InvalidValueError(f"A report shows up to {MAX_EPISODES} episodes, not {len(ids)}. Choose fewer.")
        return [("", data.select([number])) for number in dict.fromkeys(ids)]
    finite = np.flatnonzero(np.isfinite(returns))
    if len(data) <= 1:
        return [("", data)] if len(data) else []
    if len(finite) and returns[finite].min() < returns[finite].max():
        labels, order = ("Best", "Median", "Worst"), finite[np.argsort(-returns[finite], kind="stable")]
    elif np.ptp(data.lengths):
        labels, order = ("Longest", "Median", "Shortest"), np.argsort(-data.lengths, kind="stable")
    else:
        labels, order = ("First", "Middle", "Last"), np.arange(len(data))
    chosen = dict(zip(order[[0, len(order) // 2, -1]].tolist(), labels, strict=True))
    return [(label, data[position : position + 1]) for position, label in chosen.items()]


def draw(label: str, episode: Dataset, among: int) -> ShownEpisode:
    """Draw one of `among` episodes, which share the page's limits on panels, points and bytes equally."""
    view = view_of(episode)
    fields = display_order(episode.fields)
    cameras = [field for field in fields if is_image_field(field)][:_MAX_CAMERAS]
    texts = [field for field in fields if is_text(field)][:_MAX_TEXTS]
    goals = {field.name: goal for field in fields if (goal := _desired_goal(view, field))}
    plotted = [field for field in fields if not (is_image_field(field) or is_text(field) or field in goals.values())]
    plotted = _fields_to_plot(view, plotted, min(_MAX_PANELS, _PAGE_PANELS // among))
    drawn = [*plotted, *(goals[field.name] for field in plotted if field.name in goals)]
    lines = sum(min(math.prod(field.shape), len(charts.COLORS)) for field in drawn)
    points = min(_PAGE_POINTS // among // max(lines, 1), 2000)
    width = _HALF_WIDTH if episode.num_steps <= 300 and len(plotted) > 1 else _FULL_WIDTH
    if cameras:
        width = _WIDTH_BESIDE_CAMERAS
    clip_bytes = _PAGE_FRAME_BYTES / among / max(len(cameras), 1)
    facts = episode_facts(view)
    return ShownEpisode(
        label=label,
        facts=facts,
        instruction=instruction(facts["metadata"]),
        first_t=int(view.spans.first_t[0]),
        episode_return=float(view.returns()[0]),
        panel_width=width,
        panels=[_panel(view, field, goals.get(field.name), points, width) for field in plotted],
        clips=[_clip(FieldReader(view, field, max_side=_MAX_SIDE), clip_bytes) for field in cameras],
        captions=[_caption(view, field, _PAGE_TEXT_BYTES / among / len(texts)) for field in texts],
        left_out=[field.name for field in fields if field not in cameras + texts + drawn],
    )


def _fields_to_plot(view: View, fields: list[Field], room: int) -> list[Field]:
    """Choose up to `room` fields: rewards and actions, observations, then a few others that change in this episode."""

    def under(*groups: str) -> list[Field]:
        return [field for field in fields if field.name.partition("/")[0] in groups]

    main = [*under("rewards"), *under("actions")]
    observed = under("observations")
    further = (field for field in fields if field not in main + observed)
    changing = (field for field in further if len(np.unique(_series(FieldReader(view, field), 200)[1], axis=0)) > 1)
    chosen = [*main[: room // 2], *observed, *main[room // 2 :], *itertools.islice(changing, 3)][:room]
    return [field for field in fields if field in chosen]


def _desired_goal(view: View, field: Field) -> Field | None:
    """The field to draw with this one, if it is an achieved goal of few features."""
    goal = view.fields.get("observations/desired_goal") if field.name == "observations/achieved_goal" else None
    return (
        goal
        if goal and not is_text(goal) and goal.shape == field.shape and math.prod(goal.shape) <= len(charts.COLORS)
        else None
    )


def _panel(view: View, field: Field, goal: Field | None, points: int, width: int) -> Panel:
    reader = FieldReader(view, field)
    rows, size = reader.rows.total, reader.size
    first = int(view.spans.first_t[0])
    t_range = (first, first + int(view.spans.steps[0]))
    is_heatmap = size > len(charts.COLORS)
    points = min(10_000 // min(size, _HEATMAP_ROWS) * 2, 1001) if is_heatmap else points + 1
    t, table = _series(reader, points)
    remarks = [f"{len(t):,} of {rows:,} rows"] if len(t) < rows else []
    if is_heatmap:
        features = f"{size:,} features" if size <= _HEATMAP_ROWS else f"the first {_HEATMAP_ROWS} of {size:,} features"
        remarks.insert(0, f"{features}, each from its least (blue) to its greatest (red)")
        return Panel(field.name, "; ".join(remarks), [], charts.heatmap(first + t, table, t_range, width))
    svg = charts.lines(first + t, table, t_range, width, _series(FieldReader(view, goal), points)[1] if goal else None)
    legend = reader.feature_names(range(size)) if field.shape else []
    if goal:
        remarks.insert(0, "the desired goal is dashed")
    return Panel(field.name, "; ".join(remarks), legend, svg)


def _series(reader: FieldReader, points: int) -> tuple[Array, Array]:
    """Read the times and values of up to `points` rows. A scalar field keeps each interval's minimum and maximum."""
    rows = reader.rows.total
    max_rows = _MAX_PANEL_READ_BYTES // reader.column.row_bytes
    if reader.size == 1 and points < rows <= max_rows:
        values = np.concatenate([block.values for block in reader.blocks()])
        intervals = np.array_split(np.arange(rows), points // 2)
        t = np.unique([part[pick(values[part])] for part in intervals for pick in (np.argmin, np.argmax)])
        return t, values[t]
    t = _evenly_spaced(rows, min(points, max_rows))
    return t, reader.read(t).reshape(len(t), -1)[:, :_HEATMAP_ROWS]


def _evenly_spaced(total: int, count: float) -> Array:
    return np.linspace(0, total - 1, int(np.clip(count, 1, total))).round().astype(np.int64)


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


def _clip(reader: FieldReader, max_bytes: float) -> Clip:
    """Encode the frames of one episode. If they exceed `max_bytes`, keep an evenly spaced subset."""
    rows = reader.rows.total

    def read(times: Array) -> Array:
        if is_encoded(reader.field):  # the reader shrinks each frame as it decodes it
            return to_pixels(to_frames(reader.read(times)))
        return to_pixels(np.stack([_shrink(to_frames(reader.read(t))[0]) for t in times[:, None]]))

    frame_bytes = np.mean([len(_jpeg_url(frame)) for frame in read(_evenly_spaced(rows, 4))])
    count = min(_MAX_FRAMES, max_bytes / frame_bytes, _MAX_CLIP_READ_BYTES / row_bytes(reader.field))
    times = _evenly_spaced(rows, count)
    frames = [_jpeg_url(frame) for frame in read(times)]
    while (size := sum(map(len, frames))) > max_bytes and len(frames) > 1:
        kept = _evenly_spaced(len(frames), len(frames) * max_bytes / size)
        times, frames = times[kept], [frames[k] for k in kept]
    return Clip(reader.field.name, rows, times.tolist(), frames)


def _shrink(frame: Array) -> Array:
    side = max(frame.shape[:2])
    if side <= _MAX_SIDE:
        return frame
    if frame.dtype == np.uint8:
        image = require("PIL.Image", "report").fromarray(frame)
        image.thumbnail((_MAX_SIDE, _MAX_SIDE))
        return np.asarray(image)
    stride = math.ceil(side / _MAX_SIDE)  # interpolation would invent depths
    return frame[::stride, ::stride]


def _jpeg_url(pixels: Array) -> str:
    file = io.BytesIO()
    tiny = max(pixels.shape[:2]) <= 128  # it is shown enlarged, so it needs a higher quality
    image = require("PIL.Image", "report").fromarray(pixels)
    image.save(file, "JPEG", quality=92 if tiny else 75, subsampling=0 if tiny else 2, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
