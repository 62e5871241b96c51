"""Send an episode to the Rerun viewer."""

import json
import math
from typing import Any

import numpy as np

from replaystore import _progress
from replaystore._arrays import Array
from replaystore._extras import require
from replaystore.dataset import Dataset, view_of
from replaystore.errors import StorageError
from replaystore.report.reading import FieldReader, display_order, is_image_field, text_changes, to_frames, to_pixels
from replaystore.schema import Field, is_text
from replaystore.views.overview import instruction, stated_fps
from replaystore.views.view import View

_MAX_SERIES = 64  # a wider field is shown as a tensor
_MAX_PLOTS = 8  # in the first layout; the other fields are a click away


def play(data: Dataset, episode_id: int, save: str | None = None) -> None:
    """Open the viewer on an episode or, with `save`, write the recording there. Each field is one entity."""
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
        facts = _episode_facts(view)
        task = instruction(facts["metadata"])
        recording.send_blueprint(_layout(rr, view, has_task=task is not None))
        recording.log("metadata", _plain_text(rr, json.dumps(facts, indent=2)), static=True)
        if task is not None:
            recording.log("metadata/task", _plain_text(rr, task), static=True)
        fps = stated_fps(view)
        with _progress.task("Sending fields", len(view.fields)) as advance:
            for field in view.fields.values():
                if is_text(field):
                    _send_text(rr, recording, view, field, fps)
                else:
                    _send(rr, recording, FieldReader(view, field), fps)
                advance(1)
        recording.flush()
        recording.disconnect()


def _episode_facts(view: View) -> dict[str, Any]:
    return {
        "id": int(view.spans.ids[0]),
        "steps": int(view.spans.steps[0]),
        "terminated": bool(view.spans.terminated[0]),
        "split": view.split_names[view.spans.splits[0]],
        "metadata": view.metadata()[0],
    }


def _entity_path(rr: Any, field: Field) -> str:
    """The entity path of a field. Rerun reserves names that start with two underscores."""
    parts = field.name.split("/")
    return str(rr.new_entity_path([f"field {part}" if part.startswith("__") else part for part in parts]))


def _layout(rr: Any, view: View, has_task: bool) -> Any:
    views = rr.blueprint
    cameras, plots = [], []
    texts = [views.TextDocumentView(origin="metadata/task", name="instruction")] if has_task else []
    for field in display_order(view.fields):
        source = {"origin": _entity_path(rr, field), "name": field.name}
        if is_image_field(field):
            cameras.append(views.Spatial2DView(**source))
        elif is_text(field):
            texts.append(views.TextDocumentView(**source))
        else:
            view_class = views.TimeSeriesView if math.prod(field.shape) <= _MAX_SERIES else views.TensorView
            plots.append(view_class(**source))
    side = views.Grid(*cameras, *texts, views.TextDocumentView(origin="metadata", contents="$origin", name="episode"))
    columns = [side, views.Vertical(*plots[:_MAX_PLOTS])] if plots else [side]
    shares = [3 if cameras else 1, 3][: len(columns)]
    return views.Blueprint(views.Horizontal(*columns, column_shares=shares), views.TimePanel(timeline="step"))


def _send(rr: Any, recording: Any, reader: FieldReader, fps: float | None) -> None:
    path = _entity_path(rr, reader.field)
    is_series = reader.size <= _MAX_SERIES and not reader.is_image
    if is_series:
        recording.log(path, rr.SeriesLines(names=reader.feature_names(range(reader.size))), static=True)
    t = int(reader.spans.first_t[0])
    for block in reader.blocks():
        steps = np.arange(t, t + len(block.values))
        t += len(steps)
        if is_series:
            times = [rr.TimeColumn("step", sequence=steps)]
            times += [rr.TimeColumn("time", duration=steps / fps)] if fps else []
            recording.send_columns(path, times, rr.Scalars.columns(scalars=block.values.astype(np.float64)))
            continue
        rows = block.values.reshape(-1, *reader.field.shape)
        rows = to_frames(rows) if reader.is_image else rows + np.uint8(0)  # a Tensor takes no bools
        for step, row in zip(steps.tolist(), rows, strict=True):
            _set_time(recording, step, fps)
            recording.log(path, _image(rr, row) if reader.is_image else rr.Tensor(row))


def _send_text(rr: Any, recording: Any, view: View, field: Field, fps: float | None) -> None:
    """The viewer shows the latest text at its playhead, so only changes are sent."""
    for row, text in text_changes(view, field):
        _set_time(recording, int(view.spans.first_t[0]) + row, fps)
        recording.log(_entity_path(rr, field), _plain_text(rr, text))


def _set_time(recording: Any, step: int, fps: float | None) -> None:
    recording.set_time("step", sequence=step)
    if fps:
        recording.set_time("time", duration=step / fps)


def _plain_text(rr: Any, text: str) -> Any:
    """Text that is never read as Markdown. Metadata may hold lone surrogates, which Rerun refuses."""
    return rr.TextDocument(text.encode(errors="replace").decode(), media_type="text/plain")


def _image(rr: Any, frame: Array) -> Any:
    if frame.ndim == 2 and frame.dtype != np.uint8 and frame.dtype.kind != "b":
        return rr.DepthImage(np.ascontiguousarray(frame))
    return rr.Image(np.ascontiguousarray(frame if frame.dtype == np.uint8 else to_pixels(frame)))
