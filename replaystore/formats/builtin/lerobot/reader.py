"""Reads LeRobot datasets.

A row of Parquet is an observation and its action. Video frames are found by the row's timestamp. In version 2 each
episode has files of its own; in version 3 episodes share them. Depth video becomes float32 in its stated unit.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaystore._nesting import is_under
from replaystore.errors import InvalidValueError, NotFoundError
from replaystore.formats.builtin.lerobot.index import IndexEntry, read_index
from replaystore.formats.builtin.lerobot.table import SharedTable
from replaystore.formats.builtin.lerobot.video import Camera, FrameCountError, grey_shape, seems_keepable
from replaystore.formats.containers import arrow, files
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.containers.pictures import Pictures
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.columns import drop_options
from replaystore.formats.source import SourceDataset, SourceRows, split_into_parts, with_progress

_MEANINGS = {
    "action": "actions",
    "actions": "actions",
    "next.reward": "rewards",
    "next.done": "done",
    "next.truncated": "truncated",
    "next.success": "success",
    "reward": "rewards",
    "done": "done",
    "state": "observations/state",
}
_COUNTERS = ("index", "episode_index", "frame_index")  # not stored, since the order of rows and episodes implies them
_VIDEO_WEIGHT = 8  # how much more work a byte of video that is decoded is than a byte of table


@dataclass
class _Layout:
    folder: Path
    features: dict[str, Any]
    fps: float
    tasks: dict[int, str]
    unwanted: list[str]  # cameras that are left out
    is_groot: bool


def read(folder: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    info = files.read_json(folder, "meta/info.json")
    version = str(info["codebase_version"])
    if not re.match(r"v[23]\.", version):
        raise InvalidValueError(f"{folder} has LeRobot's layout {version!r:.20}, and only v2 and v3 are read.")
    features = info["features"]
    log.read(keys=features)
    if is_groot := (folder / "meta/modality.json").is_file():
        log.left_out("GR00T's meta/modality.json", "Copy it into an export that keeps these columns.", quiet=True)
    unwanted = _unwanted_cameras(features, options, log)
    cameras = [key for key, feature in features.items() if feature["dtype"] == "video" and key not in unwanted]
    episodes, tasks = read_index(folder, info, cameras, log)
    if (unlisted := info.get("total_episodes", 0) - len(episodes)) > 0:
        files.allow_missing(folder, ["meta/episodes"], options, log, episodes=unlisted)

    names = dict.fromkeys(name for episode in episodes for name in _files_of(episode))
    paths = {name: files.path_inside(folder, name) for name in names}
    sizes = {name: path.stat().st_size for name, path in paths.items() if path.is_file()}
    if sizes and (absent := [key for key in cameras if all(e.clips[key].file not in sizes for e in episodes)]):
        _drop_absent_cameras(folder, episodes, absent, options, log)
        unwanted += absent
    complete = _complete_episodes(folder, episodes, sizes, options, log)

    size = sum(size * (1 if name.endswith(".parquet") else _VIDEO_WEIGHT) for name, size in sizes.items())
    kept = [options.keeps_files and seems_keepable(features[key]) for key in cameras if key not in unwanted]
    if kept and all(kept):
        size = 0  # one part: the work is mostly copying, which joining parts would do again
    layout = _Layout(folder, features, float(info["fps"]), tasks, unwanted, is_groot)
    details = {key: info[key] for key in ("codebase_version", "robot_type") if key in info}
    parts = split_into_parts(partial(_read_episodes, layout), complete, size)
    return SourceDataset(parts, plain({"fps": info["fps"]}), plain(details))


def _unwanted_cameras(features: dict[str, Any], options: ReadOptions, log: ConversionLog) -> list[str]:
    """The cameras that the user leaves out. Their files are never opened, so they may be missing or unreadable."""
    cameras = [key for key, feature in features.items() if feature["dtype"] in ("video", "image")]
    if options.videos:
        dropped = [name for name, keys in options.columns.items() if keys is None or keys == ""]
        mapped = str(list(options.columns.values()))  # a camera that is named anywhere in these is still needed
        cameras = [
            key
            for key in cameras
            if key not in mapped and any(name == key or is_under(_field_name(key, True), name) for name in dropped)
        ]
    if cameras:
        log.left_out(f"The videos of {listed(cameras)}, as asked", keys=cameras, quiet=True)
    return cameras


def _files_of(episode: IndexEntry) -> list[str]:
    return [*episode.tables, *(clip.file for clip in episode.clips.values())]


def _drop_absent_cameras(
    folder: Path, episodes: list[IndexEntry], absent: list[str], options: ReadOptions, log: ConversionLog
) -> None:
    flags = drop_options(_field_name(key, True) for key in absent)
    if not options.partial:
        raise NotFoundError(
            f"{folder} declares the camera {listed(absent)}, but has no video of it at all. "
            f"Leave it out with {flags} or with --partial."
        )
    log.left_out(f"The camera {listed(absent)}, which has no video at all", keys=absent)
    for episode in episodes:
        episode.clips = {key: clip for key, clip in episode.clips.items() if key not in absent}


def _complete_episodes(
    folder: Path, episodes: list[IndexEntry], file_sizes: dict[str, int], options: ReadOptions, log: ConversionLog
) -> list[IndexEntry]:
    missing = {name: None for episode in episodes for name in _files_of(episode) if name not in file_sizes}
    lost = [episode for episode in episodes if not missing.keys().isdisjoint(_files_of(episode))]
    rows = sum(episode.length for episode in lost)
    files.allow_missing(folder, list(missing), options, log, episodes=len(lost), rows=rows)
    if count := sum(missing.keys().isdisjoint(episode.tables) for episode in lost):
        text = "Among those, episodes that lack only a video"
        log.left_out(text, "--no-videos keeps them.", quiet=True, episodes=count)
    return [episode for episode in episodes if missing.keys().isdisjoint(_files_of(episode))]


def _read_episodes(
    layout: _Layout, episodes: Sequence[IndexEntry], options: ReadOptions, log: ConversionLog
) -> Iterator[SourceRows]:
    with closing(_EpisodeReader(layout, episodes, options)) as reader:
        for episode in with_progress(episodes):
            if rows := reader.read(episode, log):
                yield rows


class _EpisodeReader:
    """Reads some episodes, in order. It keeps the latest table and videos, which the next episode may share."""

    def __init__(self, layout: _Layout, episodes: Sequence[IndexEntry], options: ReadOptions) -> None:
        self._layout = layout
        self._options = options
        keys = episodes[0].clips if episodes else ()
        self._cameras = {key: Camera(layout.folder, key, layout.features[key], layout.fps) for key in keys}
        self._indices = defaultdict(list)
        for episode in episodes:
            self._indices[tuple(episode.tables)].append(episode.index)
        self._table_names: tuple[str, ...] = ()
        self._table: SharedTable | None = None

    def close(self) -> None:
        for camera in self._cameras.values():
            camera.close()

    def read(self, episode: IndexEntry, log: ConversionLog) -> SourceRows | None:
        """The episode's rows, unless it is left out. Use them before reading another."""
        path = self._layout.folder / episode.tables[0]
        with files.reading(path):
            table = self._table_of(episode, log)
            found = self._rows_of(episode, table, log)
            if found is None:
                return None
            frames = self._frames_of(episode, found.arrays, log)
            if frames is None:
                return None
            return _source_rows(path, table.columns, found, frames, episode, self._layout, self._options, log)

    def _table_of(self, episode: IndexEntry, log: ConversionLog) -> SharedTable:
        names = tuple(episode.tables)
        if self._table is None or names != self._table_names:
            paths = [self._layout.folder / name for name in names]
            self._table = SharedTable(paths, self._indices[names], self._layout.unwanted, log)
            self._table_names = names
        return self._table

    def _rows_of(self, episode: IndexEntry, table: SharedTable, log: ConversionLog) -> arrow.Arrays | None:
        rows = table.rows_of(episode.index)
        if len(rows) != episode.length or (np.diff(rows) != 1).any():
            where = episode.tables[0]
            problem = f"it should be {episode.length:,} consecutive rows in {where}, but has {len(rows):,} there"
            self._refuse_or_skip(episode, problem, "", log)
            return None
        if not episode.length:
            log.left_out("Episodes without a step", quiet=True, episodes=1)
            return None
        return table.slice(int(rows[0]), int(rows[-1]) + 1)

    def _frames_of(
        self, episode: IndexEntry, arrays: dict[str, ArrayLike], log: ConversionLog
    ) -> dict[str, ArrayLike] | None:
        if not self._cameras:
            return {}
        times = np.ravel(arrays["timestamp"][:]).astype(np.float64)
        try:
            return {
                key: self._cameras[key].frames(episode.index, clip, times, log) for key, clip in episode.clips.items()
            }
        except (FrameCountError, InvalidValueError) as error:
            self._refuse_or_skip(episode, str(error).rstrip("."), " --no-videos keeps its rows.", log)
            return None

    def _refuse_or_skip(self, episode: IndexEntry, problem: str, advice: str, log: ConversionLog) -> None:
        if not self._options.partial:
            raise InvalidValueError(
                f"In {self._layout.folder}, episode {episode.index} cannot be read: {problem}. "
                f"--partial leaves it out.{advice}"
            )
        log.left_out(f"The episode {episode.index}, since {problem}", advice.strip(), rows=episode.length)


def _source_rows(
    path: Path,
    columns: list[str],
    found: arrow.Arrays,
    frames: dict[str, ArrayLike],
    episode: IndexEntry,
    layout: _Layout,
    options: ReadOptions,
    log: ConversionLog,
) -> SourceRows:
    arrays = {key: array for key, array in found.arrays.items() if key not in _COUNTERS}
    log.used(_COUNTERS)
    if "frame_index" in found.arrays and (np.diff(np.ravel(found.arrays["frame_index"][:])) != 1).any():
        log.warn("'frame_index' does not count up by 1, so rows are missing or out of order", episodes=1)
    wanted = {key: feature for key, feature in layout.features.items() if key not in layout.unwanted}
    if lacking := [key for key in wanted if key not in (*columns, *episode.clips, *_COUNTERS)]:
        log.left_out(f"{listed(lacking)}, which meta/info.json declares but the tables lack", keys=lacking)
    log.used(key for key in columns if key not in found.arrays and key in wanted)  # stored as groups
    image_keys = [key for key, feature in wanted.items() if feature["dtype"] == "image" and key not in lacking]
    for key in image_keys:
        arrays.pop(f"{key}/path", None)
        name = f"{path} (episode {episode.index})"
        arrays[key] = Pictures.of(name, arrays.pop(f"{key}/bytes"), grey_shape(wanted[key]))
    arrays |= frames
    metadata = _metadata(arrays.get("task_index"), episode, layout, log)
    if layout.is_groot and (annotations := _annotation_texts(arrays, layout)):
        metadata["annotations"] = annotations
    if "task_index" in arrays and "task" not in arrays and ("tasks" in metadata or "task" in options.changing_texts):
        arrays["task"] = np.array(
            [layout.tasks.get(index, "") for index in np.ravel(arrays["task_index"][:]).tolist()], object
        )
    meaning = {_field_name(key, key in image_keys or key in episode.clips): key for key in arrays}
    if any(key.startswith("action.") for key in arrays) and "actions" in meaning:
        meaning = {re.sub("^actions/", "action_parts/", field): key for field, key in meaning.items()}
    return SourceRows(
        arrays,
        meaning,
        ends=[episode.length],
        complaints=found.complaints,
        names={key: _feature_names(feature.get("names")) for key, feature in layout.features.items()},
        metadata=metadata,
        split=episode.split,
    )


def _metadata(task_index: ArrayLike | None, episode: IndexEntry, layout: _Layout, log: ConversionLog) -> dict[str, Any]:
    metadata: dict[str, Any] = {"episode": episode.index}
    in_order = [] if task_index is None else list(dict.fromkeys(np.ravel(task_index[:]).tolist()))
    known = [int(index) for index in in_order if index in layout.tasks]
    if len(known) < len(in_order):
        log.warn("A 'task_index' is not in the list of tasks, so its text is unknown", episodes=1)
    if len(known) > 1:
        metadata["tasks"] = {str(index): layout.tasks[index] for index in sorted(known)}
    if known or episode.tasks:
        metadata["task"] = layout.tasks[known[0]] if known else episode.tasks[0]
        log.found("The task's text is in each episode's metadata")
    return metadata


def _annotation_texts(arrays: dict[str, ArrayLike], layout: _Layout) -> dict[str, str]:
    """The text of each number in GR00T's `annotation` columns, which point into the list of tasks."""
    columns = [array for key, array in arrays.items() if key.startswith("annotation.") and array.dtype.kind in "iu"]
    numbers = {number for array in columns for number in np.unique(array[:]).tolist()}
    return {str(number): layout.tasks[number] for number in sorted(numbers) if number in layout.tasks}


def _field_name(key: str, is_camera: bool) -> str:
    """The field that a LeRobot feature is stored as.

    >>> _field_name("observation.images.top", True), _field_name("wrist_image", True), _field_name("next.reward", False)
    ('observations/images/top', 'observations/wrist_image', 'rewards')
    """
    head, _, rest = key.partition(".")
    if key in _MEANINGS:
        return _MEANINGS[key]
    if head in ("observation", "action"):
        return f"{head}s/{rest.replace('.', '/')}".rstrip("/")
    return ("observations/" if is_camera else "") + key.replace(".", "/")


def _feature_names(names: Any) -> list[str]:
    """A feature's `names` as a flat list.

    >>> _feature_names({"motors": ["a", "b"]}), _feature_names([["a", "b"]]), _feature_names(None)
    (['a', 'b'], ['a', 'b'], [])
    """
    if isinstance(names, dict):
        names = list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _feature_names(item)]
    return [names] if isinstance(names, str) else []
