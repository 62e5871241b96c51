"""An episode in the Rerun viewer."""

import json
import math
from typing import Any

import numpy as np

from replaystore import _progress
from replaystore._arrays import Array
from replaystore._extras import require
from replaystore.dataset import Dataset, view_of
from replaystore.errors import StorageError
from replaystore.report.images import is_picture, plane, to_pixels
from replaystore.report.reading import feature_names, in_order
from replaystore.schema import Field
from replaystore.views.overview import frames_per_second
from replaystore.views.view import View

_MOST_SERIES = 64  # a wider field is shown as a tensor
_MOST_PLOTS = 8  # in the first layout; the other fields are a click away


def play(data: Dataset, episode_id: int, save: str | None = None) -> None:
    """Open the viewer on an episode or, with `save`, write the recording there. Each field is an entity of its name."""
    view = view_of(data.select([episode_id]))
    rr = require("rerun", "view")
    with rr.RecordingStream("replaystore") as recording:
        try:
            if save is None:
                recording.spawn(hide_welcome_screen=True)
            else:
                recording.save(save)
        except RuntimeError as error:
            advice = "Choose another path." if save else "Write the recording with --save, and open it elsewhere."
            raise StorageError(f"Rerun could not start: {error} {advice}") from error
        recording.send_recording_name(f"Episode {episode_id}")
        recording.send_blueprint(_layout(rr, view))
        recording.log("metadata", rr.TextDocument(_described(view), media_type="text/plain"), static=True)
        with _progress.task("Sending fields", len(view.fields)) as advance:
            for field in view.fields.values():
                _send(rr, recording, view, field)
                advance(1)
        recording.flush()
        recording.disconnect()


def _path(rr: Any, field: Field) -> str:
    parts = field.name.split("/")
    return str(rr.new_entity_path([f"field {part}" if part.startswith("__") else part for part in parts]))  # reserved


def _described(view: View) -> str:
    facts = {
        "id": int(view.spans.ids[0]),
        "steps": int(view.spans.steps[0]),
        "terminated": bool(view.spans.terminated[0]),
        "split": view.split_names[view.spans.splits[0]],
        "metadata": view.metadata()[0],
    }
    return json.dumps(facts, indent=2)


def _layout(rr: Any, view: View) -> Any:
    views, fields = rr.blueprint, in_order(view.fields)
    cameras = [views.Spatial2DView(origin=_path(rr, field), name=field.name) for field in fields if is_picture(field)]
    plots = [
        (views.TimeSeriesView if math.prod(field.shape) <= _MOST_SERIES else views.TensorView)(
            origin=_path(rr, field), name=field.name
        )
        for field in fields
        if not is_picture(field)
    ]
    side = views.Grid(*cameras, views.TextDocumentView(origin="metadata", name="episode"))
    columns = [side, views.Vertical(*plots[:_MOST_PLOTS])] if plots else [side]
    shares = [3 if cameras else 1, 3][: len(columns)]
    return views.Blueprint(views.Horizontal(*columns, column_shares=shares), views.TimePanel(timeline="step"))


def _send(rr: Any, recording: Any, view: View, field: Field) -> None:
    path, size, fps = _path(rr, field), math.prod(field.shape), frames_per_second(view.attrs)
    start, t = int(view.spans.starts(field.kind)[0]), int(view.spans.first_t[0])
    series = size <= _MOST_SERIES and not is_picture(field)
    if series:
        recording.log(path, rr.SeriesLines(names=feature_names(view, field, np.arange(size))), static=True)
    for block in view.column(field.name).blocks(start, start + int(view.spans.counts(field.kind)[0])):
        steps, t = np.arange(t, t + len(block)), t + len(block)
        if series:
            times = [rr.TimeColumn("step", sequence=steps)]
            times += [rr.TimeColumn("time", duration=steps / fps)] if fps else []
            values = block.reshape(len(block), size).astype(np.float64)
            recording.send_columns(path, times, rr.Scalars.columns(scalars=values))
            continue
        for step, row in zip(steps.tolist(), plane(block) if is_picture(field) else block, strict=True):
            recording.set_time("step", sequence=step)
            if fps:
                recording.set_time("time", duration=step / fps)
            recording.log(path, _picture(rr, row) if is_picture(field) else rr.Tensor(row + np.uint8(0)))  # no bools


def _picture(rr: Any, frame: Array) -> Any:
    if frame.ndim == 2 and frame.dtype != np.uint8 and frame.dtype.kind != "b":
        return rr.DepthImage(np.ascontiguousarray(frame))
    return rr.Image(np.ascontiguousarray(frame if frame.dtype == np.uint8 else to_pixels(frame)))
