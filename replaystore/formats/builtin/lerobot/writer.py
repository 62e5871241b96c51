"""Writes LeRobot datasets. Video and pictures keep their stored bytes, and nothing is coded with loss."""

import json
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from replaystore import _arguments
from replaystore._arrays import Array, Ints
from replaystore._messages import advice
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.lerobot.features import END_FLAGS, Feature, has_channels_first, plan_features
from replaystore.formats.builtin.lerobot.layouts import Layout, Version3, Version21
from replaystore.formats.builtin.lerobot.statistics import Statistics, sample_frames
from replaystore.formats.builtin.lerobot.video_writer import episode_video, lossless_video
from replaystore.formats.builtin.shared import writing
from replaystore.formats.builtin.shared.writing import ExportEpisode, ExportTarget
from replaystore.formats.containers import lazy
from replaystore.formats.containers.arrow import pa
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.segmenting import facts
from replaystore.schema import Field, is_text
from replaystore.storage.media.clips import frame_rate

_ROW_GROUP_BYTES = 32 << 20  # as decoded
_MAX_EXACT_SECONDS = 1024  # beyond, the rounding of two float32 timestamps can exceed LeRobot's tolerance


def write(data: Dataset, target: ExportTarget, log: ConversionLog) -> None:
    _Writer(data, target, Version3, log).run()


def write_version_2(data: Dataset, target: ExportTarget, log: ConversionLog) -> None:
    _Writer(data, target, Version21, log).run()


class _Writer:
    def __init__(self, data: Dataset, target: ExportTarget, layout: type[Layout], log: ConversionLog) -> None:
        self._data = data
        self._log = log
        self._fps = _frame_rate(data, target, log)
        self._features = plan_features(data, float(self._fps), layout is Version3, log)
        self._task_field = _task_field(data, log)
        self._tasks: dict[str, int] = {}
        self._layout = layout(target.path, self._fps)
        self._totals = {f.key: Statistics(f) for f in self._features if self._has_statistics(f)}
        self._own: dict[str, Statistics] = {}  # of the current episode

    def _has_statistics(self, feature: Feature) -> bool:
        if feature.dtype == "string":
            return False
        is_rgb = feature.is_camera and feature.shape[2] == 3
        if isinstance(self._layout, Version21) and "image" in feature.key and not is_rgb:
            self._log.left_out(f"The statistics of {feature.key!r}, which v2.1 refuses unless they are of RGB pictures")
            return False
        return True

    def run(self) -> None:
        data = self._data
        has_annotations = any(feature.is_task_index and feature.field for feature in self._features)
        kept_metadata = ("task", "annotations") if has_annotations else ("task",)
        writing.log_lost_labels(data, self._log, kept_metadata, ("fps", "robot_type", "column_names"))
        writing.log_lost_last_observations(data, self._log)
        try:
            for episode in writing.export_episodes(data, self._log):
                self._write_episode(episode)
            statistics = {key: total.to_json(data.num_steps) for key, total in self._totals.items()}
            self._layout.finish(self._info(), list(self._tasks), statistics)
        except BaseException:
            self._layout.abandon()
            raise

    def _write_episode(self, episode: ExportEpisode) -> None:
        layout = self._layout
        if episode.steps > _MAX_EXACT_SECONDS * self._fps:
            text = f"Timestamps are float32, which is too coarse for LeRobot after {_MAX_EXACT_SECONDS:,} seconds"
            self._log.assumed(text, "Load the dataset with a larger tolerance_s.", episodes=1)
        self._own = {f.key: Statistics(f) for f in self._features if f.key in self._totals}
        for feature in self._features:
            if feature.field and feature.is_camera:
                self._write_camera(episode, feature, feature.field)
        tasks: dict[str, None] = {}
        layout.add_rows(self._tables(episode, tasks))
        for key, own in self._own.items():
            self._totals[key].merge(own)
        statistics = {key: own.to_json(episode.steps) for key, own in self._own.items()}
        layout.end_episode(episode.steps, list(tasks), statistics)

    def _write_camera(self, episode: ExportEpisode, feature: Feature, field: Field) -> None:
        """Write the camera's video, if it has one, and add a sample of its frames to the statistics."""
        layout = self._layout
        if has_channels_first(field):
            planes = episode.fields[field.name]
            shape = (planes.shape[0], *feature.shape)
            episode.fields[field.name] = lazy.LazyArray(shape, field.dtype, lambda a, b: np.moveaxis(planes[a:b], 1, 3))
        pixels = episode.fields[field.name]
        encoded = episode.encoded.get(field.name)
        if feature.dtype == "video":
            if encoded is None:  # of a concat's store that has plain frames
                blocks = lazy.blocks(lazy.slice_rows(pixels, 0, episode.steps))
                video = lossless_video(field, (block for _, block in blocks), self._fps, "are not video", self._log)
            else:
                video = episode_video(field, encoded[: episode.steps], self._fps, layout.shares_files, self._log)
            layout.add_video(feature.key, video)
        for steps in sample_frames(episode.steps, self._data.num_steps, layout.episodes, lazy.block_rows(pixels)):
            self._count(feature.key, lazy.gather(pixels, steps) if encoded is None else np.asarray(encoded[steps]))

    def _count(self, key: str, rows: Array) -> None:
        if key in self._own:
            self._own[key].add(rows)

    def _tables(self, episode: ExportEpisode, tasks: dict[str, None]) -> Iterator[Any]:
        """The episode's rows, a row group at a time. The tasks that they have are added to `tasks`."""
        columns = [feature for feature in self._features if feature.dtype != "video"]
        row_bytes = sum(lazy.row_bytes(episode.fields[f.field.name]) if f.field else 8 for f in columns)
        size = max(1, _ROW_GROUP_BYTES // row_bytes)
        # Without this, Hugging Face's library would not decode the pictures.
        images = {feature.key: {"_type": "Image"} for feature in columns if feature.dtype == "image"}
        metadata = {"huggingface": json.dumps({"info": {"features": images}})}
        replaces_index = "task_index" in episode.fields and all(f.key != "infos.task_index" for f in columns)
        renumbered = set()
        for start in range(0, episode.steps, size):
            stop = min(start + size, episode.steps)
            texts = self._step_tasks(episode, start, stop)
            tasks |= dict.fromkeys(texts)
            task_index = self._task_numbers(texts)
            if replaces_index and not np.array_equal(np.ravel(episode.fields["task_index"][start:stop]), task_index):
                renumbered.add("task_index")
            made = self._made_columns(episode, np.arange(start, stop))
            table = {}
            for feature in columns:
                if feature.field and feature.is_camera:
                    table[feature.key] = _image_column(
                        episode.picture_files(feature.field.name, start, stop, self._log)
                    )
                    continue
                if feature.field:
                    rows = episode.fields[feature.field.name][start:stop]
                    if feature.is_task_index:
                        stored = np.ravel(rows)
                        rows = self._task_numbers(str(episode.metadata["annotations"][str(n)]) for n in stored)
                        if not np.array_equal(stored, rows):
                            renumbered.add(feature.field.name)
                else:
                    rows = task_index if feature.is_task_index else made[feature.key]
                self._count(feature.key, rows)
                table[feature.key] = _array_column(rows, feature)
            yield pa.table(table, metadata=metadata)
        for path in sorted(renumbered):
            self._log.assumed(f"{path!r} has other numbers, which follow the export's list of tasks", episodes=1)

    def _task_numbers(self, texts: Iterable[str]) -> Ints:
        """Their places in the list of tasks, to which new ones are added."""
        return np.array([self._tasks.setdefault(text, len(self._tasks)) for text in texts])

    def _made_columns(self, episode: ExportEpisode, t: Ints) -> dict[str, Array]:
        done, truncated = END_FLAGS
        is_last = t == episode.steps - 1
        return {
            "timestamp": (t / float(self._fps)).astype(np.float32),
            "frame_index": t,
            "episode_index": np.full(len(t), self._layout.episodes),
            "index": self._layout.steps + t,
            done: is_last,
            truncated: is_last & (not episode.terminated),
        }

    def _step_tasks(self, episode: ExportEpisode, start: int, stop: int) -> list[str]:
        if self._task_field:
            texts = list(episode.fields[self._task_field][start:stop])
            if start == 0 and episode.metadata.get("task", texts[0]) != texts[0]:
                self._log.left_out(f"metadata['task'], where {self._task_field!r} gives another task", episodes=1)
            return texts
        task = episode.metadata.get("task")
        if not isinstance(task, str):
            text = "LeRobot needs a task, so it is empty where an episode has no text in metadata['task']"
            self._log.assumed(text, episodes=int(start == 0))
            return [""] * (stop - start)
        by_index = episode.metadata.get("tasks")  # from `convert`, if the task changes within the episode
        if isinstance(by_index, dict) and "task_index" in episode.fields and task in by_index.values():  # else edited
            indices = episode.fields["task_index"][start:stop].reshape(stop - start, -1)[:, 0]
            return [str(by_index.get(str(index), task)) for index in indices.tolist()]
        return [task] * (stop - start)

    def _info(self) -> dict[str, Any]:
        fps = self._fps.numerator if self._fps.denominator == 1 else float(self._fps)
        for feature in self._features:
            if kinds := self._layout.video_info.get(feature.key):
                about = {"video.fps": fps, "video.is_depth_map": False, "has_audio": False}
                feature.info = kinds[0] | about | (feature.info or {})
                if len(kinds) > 1:
                    names = listed(f"{kind['video.codec']} {kind['video.pix_fmt']}" for kind in kinds)
                    self._log.assumed(f"The files of {feature.key!r} are {names}, and meta/info.json names the first")
        features = {feature.key: feature.to_json() for feature in self._features}
        return {"robot_type": _robot_type(self._data.attrs), "fps": fps, "features": features}


def _frame_rate(data: Dataset, target: ExportTarget, log: ConversionLog) -> Fraction:
    given = data.attrs.get("fps") if target.fps is None else target.fps
    if given is None:
        how = advice(python="Pass fps=30, or whatever it is.", command="Add --fps 30, or whatever it is.")
        raise InvalidValueError(f"LeRobot needs the number of steps a second, and attrs['fps'] is not set. {how}")
    fps = _arguments.real("fps", given, 0.01, 10_000)
    rate = frame_rate(fps)
    if float(rate) != fps:
        log.assumed(f"The fps {fps} is rounded to {rate}, which a video can have")
    return rate


def _robot_type(attrs: dict[str, Any]) -> str | None:
    """From the attribute of that name, or else from the LeRobot dataset that was converted."""
    source = attrs.get("source")
    details = source.get("details") if isinstance(source, dict) else None
    found = attrs.get("robot_type") or (details.get("robot_type") if isinstance(details, dict) else None)
    return None if found is None else str(found)


def _task_field(data: Dataset, log: ConversionLog) -> str | None:
    path = facts.instruction_key(path for path, field in data.fields.items() if is_text(field))
    if path not in (None, "task"):
        log.assumed(f"Each step's task is the text in {path!r}")
    return path


def _image_column(files: list[bytes]) -> Any:
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    return pa.array([{"bytes": file, "path": None} for file in files], kind)


def _array_column(rows: Array, feature: Feature) -> Any:
    """LeRobot stores the shape (1,) as a value, a vector as a list of fixed size, and the rest as nested lists."""
    values = pa.array(rows.ravel(), pa.string() if feature.dtype == "string" else None)
    if len(feature.shape) == 1:
        return values if feature.shape == (1,) else pa.FixedSizeListArray.from_arrays(values, feature.shape[0])
    for size in reversed(feature.shape):
        values = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)
    return values
