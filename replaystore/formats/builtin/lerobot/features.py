"""Which LeRobot feature each field of an export becomes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from replaystore._nesting import is_under
from replaystore.dataset import Dataset
from replaystore.formats.builtin.lerobot.video import GREY_SHAPE
from replaystore.formats.builtin.shared import writing
from replaystore.formats.containers import lazy
from replaystore.formats.log import ConversionLog, listed
from replaystore.schema import Field, can_encode, dtype_name, is_encoded, is_image, is_text

TOLERANCE = 1e-4  # seconds by which LeRobot lets a timestamp be off
END_FLAGS = ("next.done", "next.truncated")
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_KEYS = {"observations": "observation.state", "actions": "action", "rewards": "next.reward", "success": "next.success"}
_GROUPS = {"observations": "observation", "actions": "action", "action_parts": "action"}
# Keys to which LeRobot, or `convert`, gives a meaning that a field of that name does not have.
_RESERVED = {*_COUNTERS, *END_FLAGS, "timestamp", "task", "done", "reward", "state"}
_RESERVED |= {"language_persistent", "language_events"}
_MAX_AXES = 5


@dataclass
class Feature:
    """An entry of `features` in meta/info.json. `field` is None if the writer makes its values."""

    key: str
    dtype: str
    shape: tuple[int, ...] = (1,)
    field: Field | None = None
    names: list[Any] | None = None
    info: dict[str, Any] | None = None
    is_task_index: bool = False  # of the step's task, or with a `field`, of that annotation's text

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("image", "video")

    def to_json(self) -> dict[str, Any]:
        entry = {"dtype": self.dtype, "shape": list(self.shape), "names": self.names}
        return entry | ({"info": self.info} if self.info else {})


def plan_features(data: Dataset, fps: float, has_depth_images: bool, log: ConversionLog) -> list[Feature]:
    """The features of an export. `has_depth_images` says if this version of LeRobot reads 16-bit pictures."""
    fields = dict(data.fields)
    if "task" in fields and is_text(fields["task"]):
        del fields["task"]
    if "timestamp" in fields and _counts_frames(data, fields["timestamp"], fps):
        del fields["timestamp"]
    if too_deep := [path for path, field in fields.items() if len(field.shape) > _MAX_AXES]:
        log.left_out(f"{listed(too_deep)}, since a feature has at most {_MAX_AXES} axes")
    renumbered, annotations = _task_indices(data, log)
    names = writing.feature_names(data)
    features = [
        _feature(field, names.get(path), has_depth_images, log)
        for path, field in fields.items()
        if path not in (*too_deep, *renumbered, *annotations)
    ]
    _note_missing_state(features, log)
    features += [Feature(_key(path, False), "int64", is_task_index=True) for path in renumbered if path != "task_index"]
    features += [Feature(_key(path, False), "int64", field=fields[path], is_task_index=True) for path in annotations]
    if "rewards" in fields or data.table()["terminated"].any():
        features += [Feature(key, "bool") for key in END_FLAGS]
    features.append(Feature("timestamp", "float32"))
    features += [Feature(key, "int64", is_task_index=key == "task_index") for key in _COUNTERS]
    writing.check_keys([feature.key for feature in features])
    return features


def _note_missing_state(features: list[Feature], log: ConversionLog) -> None:
    """Say so if there are vectors that could be the robot's state, but none has the name that policies look for."""
    vectors = [
        f.key for f in features if f.key.startswith("observation.") and len(f.shape) == 1 and f.dtype != "string"
    ]
    if vectors and "observation.state" not in vectors:
        how = "join them as 'observations/state' with rs.transform"
        if len(vectors) == 1:
            how = "rename it 'observations/state' with `replaystore edit --rename-field`"
        log.assumed(
            f"There is no 'observation.state', which LeRobot's policies read, only {listed(vectors)}",
            f"To have one, first {how}.",
        )


def _feature(field: Field, names: list[Any] | None, has_depth_images: bool, log: ConversionLog) -> Feature:
    path = field.name
    shape = _picture_shape(field) if field.dtype == np.uint8 or has_depth_images else None
    key = _key(path, shape is not None)
    if key in _RESERVED:
        key = f"infos.{key}"
        log.assumed(f"{path!r} is {key!r}, since its own name has another meaning in LeRobot")
    elif key != _key(path, False):
        log.assumed(f"The camera {path!r} is {key!r}")
    if shape is None:
        if is_image(field.shape, field.dtype):
            log.assumed(f"{path!r} is an array and not a camera, since LeRobot has no lossless picture of its kind")
        has_names = names is not None and field.shape == (len(names),)
        return Feature(key, dtype_name(field.dtype), field.shape or (1,), field, names if has_names else None)
    if not is_encoded(field):
        advice = "For video, which is far smaller but lossy, first save a copy with the compression 'video' for it."
        could_be_video = can_encode("video", field.shape, field.dtype)
        log.assumed(f"{path!r} is written as PNG pictures, which lose nothing", advice if could_be_video else "")
    info: dict[str, Any] = {}
    if field.dtype == np.uint16:
        info = {"is_depth_map": True, "depth_unit": "mm"}  # as LeRobot's own recorder takes integers
        advice = "If it is not, remove its 'depth_unit' from meta/info.json, and LeRobot will never rescale it."
        log.assumed(f"{path!r} is marked as depth in millimetres", advice)
    if shape[2] == 1:
        info[GREY_SHAPE] = list(shape if has_channels_first(field) else field.shape)
    if field.compression == "video" and shape[2] == 1:
        log.assumed(f"The grey video {path!r} has three equal channels")
        shape = (*shape[:2], 3)
    dtype = "video" if field.compression == "video" else "image"
    return Feature(key, dtype, shape, field, ["height", "width", "channels"], info)


def _picture_shape(field: Field) -> tuple[int, ...] | None:
    """The (height, width, channels) of a field that a PNG file can hold, or None."""
    shape = (*field.shape[1:], field.shape[0]) if has_channels_first(field) else field.shape
    is_picture = is_encoded(field) or is_image(shape, field.dtype)
    return (*shape, 1)[:3] if is_picture and can_encode("png", shape, field.dtype) else None


def has_channels_first(field: Field) -> bool:
    """Whether a row is one grey or RGB picture of shape (channels, height, width)."""
    return not is_encoded(field) and len(field.shape) == 3 and field.shape[0] in (1, 3) and field.shape[2] > 4


def _key(path: str, is_camera: bool) -> str:
    """The key of a field's feature. The reader maps it back.

    >>> _key("observations/images/top", True), _key("observations/top", True), _key("observations", True)
    ('observation.images.top', 'observation.images.top', 'observation.image')
    >>> _key("observations", False), _key("actions/arm", False), _key("infos/cost", False)
    ('observation.state', 'action.arm', 'infos.cost')
    """
    head, *rest = path.split("/")
    if is_camera and head == "observations" and len(rest) < 2:
        rest = ["image"] if rest in ([], ["image"]) else ["images", *rest]
    if not rest:
        return _KEYS.get(head, head)
    return ".".join([_GROUPS.get(head, head), *rest])


def _is_number(field: Field, kinds: str) -> bool:
    return field.shape in ((), (1,)) and field.dtype.kind in kinds


def _counts_frames(data: Dataset, field: Field, fps: float) -> bool:
    """Whether a field holds the very timestamps that the export gets."""
    return _is_number(field, "f") and all(
        np.allclose(block.ravel(), np.arange(start, start + len(block)) / fps, rtol=0, atol=TOLERANCE)
        for episode in writing.export_episodes(data, ConversionLog(), [field.name])
        for start, block in lazy.blocks(episode.fields[field.name])
    )


def _task_indices(data: Dataset, log: ConversionLog) -> tuple[list[str], list[str]]:
    """The fields that point into an earlier LeRobot dataset's list of tasks. The export numbers its tasks anew.

    First come `task_index`, and those of GR00T's `annotation` columns that equal it. Second come the other
    annotations, if the episodes' metadata has the text of each of their numbers.
    """
    numbers = [path for path, field in data.fields.items() if _is_number(field, "iu")]
    annotations = [path for path in numbers if is_under(path, "annotation")]
    renumbered, described = [], []
    if "task_index" in numbers and all("task" in metadata for metadata in data.table()["metadata"]):
        different: set[str] = set()
        unknown: set[str] = set()
        episodes = writing.export_episodes(data, ConversionLog(), ["task_index", *annotations]) if annotations else ()
        for episode in episodes:
            texts = episode.metadata.get("annotations")
            for path in annotations:
                values = np.ravel(episode.fields[path][: episode.steps])
                if not np.array_equal(values, np.ravel(episode.fields["task_index"][: episode.steps])):
                    different.add(path)
                if not (isinstance(texts, dict) and all(str(number) in texts for number in np.unique(values))):
                    unknown.add(path)
        renumbered = ["task_index", *(path for path in annotations if path not in different)]
        described = sorted(different - unknown)
    if stale := sorted(set(annotations) - {*renumbered, *described}):
        log.assumed(
            f"Tasks are numbered anew, so {listed(stale)} no longer points into the list of tasks",
            "Those of a GR00T dataset follow, with its field 'task_index' and its metadata 'task' and 'annotations'.",
        )
    return renumbered, described
