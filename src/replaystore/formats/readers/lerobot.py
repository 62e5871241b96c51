"""LeRobot datasets, versions 2 and 3.

A row of Parquet is an observation and its action. Video frames are found by the row's timestamp. In version 2 each
episode has files of its own; in version 3 episodes share them.
"""

import re
import string
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from replaystore._extras import require
from replaystore.errors import InvalidValueError
from replaystore.formats.containers import arrow, files, media
from replaystore.formats.notes import Notes, listed
from replaystore.formats.options import Options
from replaystore.formats.source import Rows, Source, counting, in_parts, plain, split_name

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
_COUNTERS = ("index", "episode_index", "frame_index")  # which a store's own order says as well
_VIDEO_WEIGHT = 8  # a byte of video is more work than a byte of table


@dataclass
class _Episode:
    index: int
    length: int
    table: str
    videos: dict[str, tuple[str, float]]  # feature -> its file, and when the episode starts in that
    tasks: list[str]
    split: str | None


@dataclass
class _Layout:
    folder: Path
    features: dict[str, Any]
    fps: float
    tasks: dict[int, str]


def read(folder: Path, options: Options, notes: Notes) -> Source:
    info = files.read_json(folder, "meta/info.json")
    version = str(info["codebase_version"])
    if not re.match(r"v[23]\.", version):
        raise InvalidValueError(f"{folder} has LeRobot's layout {version!r:.20}, and only v2 and v3 are read.")
    cameras = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    if cameras and not options.videos:
        notes.left_out(f"The videos of {listed(cameras)}, as asked")
        cameras = []
    entries, tasks = _version_2(folder) if version.startswith("v2") else _version_3(folder)
    episodes = [_episode(entry, info, cameras) for entry in sorted(entries, key=lambda entry: entry["episode_index"])]
    if (unlisted := info.get("total_episodes", 0) - len(episodes)) > 0:
        files.allow_missing(folder, ["meta/episodes"], options, notes, episodes=unlisted)

    needs = [[episode.table, *(name for name, _ in episode.videos.values())] for episode in episodes]
    paths = {name: files.inside(folder, name) for names in needs for name in names}
    missing = {name: None for name, path in paths.items() if not path.is_file()}
    whole = [episode for episode, names in zip(episodes, needs, strict=True) if missing.keys().isdisjoint(names)]
    files.allow_missing(folder, list(missing), options, notes, episodes=len(episodes) - len(whole))
    if more := sum(episode.table not in missing for episode in episodes) - len(whole):
        notes.left_out("Among those, episodes that lack only a video", "--no-videos keeps them.", episodes=more)

    present = [path for name, path in paths.items() if name not in missing]
    size = sum(path.stat().st_size * (1 if path.suffix == ".parquet" else _VIDEO_WEIGHT) for path in present)
    layout = _Layout(folder, info["features"], float(info["fps"]), tasks)
    details = {key: info[key] for key in ("codebase_version", "robot_type") if key in info}
    parts = [partial(_rows, layout, run) for run in in_parts(whole, size)]
    return Source(list(parts), plain({"fps": info["fps"]}), plain(details))


def _version_2(folder: Path) -> tuple[list[dict[str, Any]], dict[int, str]]:
    tasks = files.read_json(folder, "meta/tasks.jsonl", lines=True)
    return files.read_json(folder, "meta/episodes.jsonl", lines=True), {t["task_index"]: t["task"] for t in tasks}


def _version_3(folder: Path) -> tuple[list[dict[str, Any]], dict[int, str]]:
    entries = []
    for path in sorted(files.inside(folder, "meta/episodes").glob("*/*.parquet")):
        table = arrow.parquet(files.inside(folder, path.relative_to(folder)))
        entries += table.select([name for name in table.column_names if not name.startswith("stats/")]).to_pylist()
    tasks = arrow.parquet(files.inside(folder, "meta/tasks.parquet")).to_pydict()
    return entries, dict(zip(tasks["task_index"], tasks.get("task") or tasks["__index_level_0__"], strict=True))


def _episode(entry: dict[str, Any], info: dict[str, Any], cameras: list[str]) -> _Episode:
    index = int(entry["episode_index"])

    def file(template: str, prefix: str, **more: str) -> str:
        numbers = {name: entry.get(f"{prefix}/{name}", 0) for name in ("chunk_index", "file_index")}
        chunk = index // info.get("chunks_size", 1000)
        return _filled(template, episode_index=index, episode_chunk=chunk, **numbers, **more)

    videos = {
        key: (file(info["video_path"], f"videos/{key}", video_key=key), entry.get(f"videos/{key}/from_timestamp", 0))
        for key in cameras
    }
    ranges = {name: re.fullmatch(r"(\d+):(\d+)", str(span)) for name, span in (info.get("splits") or {}).items()}
    split = next((split_name(name) for name, at in ranges.items() if at and int(at[1]) <= index < int(at[2])), None)
    split = None if list(ranges) == ["train"] else split  # which LeRobot writes when nobody has split anything
    return _Episode(
        index, int(entry["length"]), file(info["data_path"], "data"), videos, entry.get("tasks") or [], split
    )


def _filled(template: str, **values: Any) -> str:
    """`template.format(**values)`, without the attributes, items and vast widths that a template could ask for."""
    for _, name, style, _ in string.Formatter().parse(template):
        if name is not None and (name not in values or not re.fullmatch(r"0?\d?\d?d?", style or "")):
            raise InvalidValueError(f"The path template {template!r:.200} may only hold {listed(values)}.")
    return template.format(**values)


def _rows(layout: _Layout, episodes: Sequence[_Episode], options: Options, notes: Notes) -> Iterator[Rows]:
    pc = require("pyarrow.compute", "convert")
    for name, run in groupby(counting(episodes), lambda episode: episode.table):
        path = layout.folder / name
        table = arrow.parquet(path, ("episode_index", [episode.index for episode in episodes if episode.table == name]))
        with files.reading(path):
            for episode in run:
                first = pc.index(table["episode_index"], episode.index).as_py()
                own = table.slice(max(first, 0), episode.length)
                count = pc.sum(pc.equal(table["episode_index"], episode.index), min_count=0).as_py()
                if count != episode.length or len(own["episode_index"].unique()) > 1:
                    raise files.damaged(
                        path, f"episode {episode.index} should be {episode.length} rows on end, not {count}"
                    )
                with ExitStack() as videos:
                    yield _table_rows(path, own, episode, layout, videos, notes)


def _table_rows(path: Path, table: Any, episode: _Episode, layout: _Layout, videos: ExitStack, notes: Notes) -> Rows:
    found = arrow.arrays(table, notes)
    arrays = {key: array for key, array in found.arrays.items() if key not in _COUNTERS}
    pictured = [key for key, feature in layout.features.items() if feature["dtype"] == "image"]
    for key in pictured:
        arrays.pop(f"{key}/path", None)
        arrays[key] = media.pictures(path, arrays.pop(f"{key}/bytes"))
    for key, (name, start) in episode.videos.items():
        times = start + np.ravel(arrays["timestamp"][:]).astype(np.float64)
        arrays[key] = videos.enter_context(media.video(layout.folder / name, times, layout.fps))
    meaning = {_field(key, key in pictured or key in episode.videos): key for key in arrays}
    if any(key.startswith("action.") for key in arrays) and "actions" in meaning:
        meaning = {re.sub("^actions/", "action_parts/", field): key for field, key in meaning.items()}

    metadata: dict[str, Any] = {"episode": episode.index}
    indices = np.unique(arrays["task_index"][:]).tolist() if "task_index" in arrays else []
    tasks = {str(index): layout.tasks[index] for index in indices if index in layout.tasks}
    if len(tasks) > 1:
        metadata["tasks"] = tasks
    if tasks or episode.tasks:
        metadata["task"] = tasks.get(str(np.ravel(arrays["task_index"][:1])[0])) if tasks else episode.tasks[0]
        notes.found("The task's text is in each episode's metadata")
    names = {key: _names(feature.get("names")) for key, feature in layout.features.items()}
    return Rows(
        arrays,
        meaning,
        ends=[episode.length],
        complaints=found.complaints,
        names=names,
        metadata=metadata,
        split=episode.split,
    )


def _field(key: str, is_camera: bool) -> str:
    """
    >>> _field("observation.images.top", True), _field("wrist_image", True), _field("next.reward", False)
    ('observations/images/top', 'observations/wrist_image', 'rewards')
    """
    head, _, rest = key.partition(".")
    if key in _MEANINGS:
        return _MEANINGS[key]
    if head in ("observation", "action"):
        return f"{head}s/{rest.replace('.', '/')}".rstrip("/")
    return ("observations/" if is_camera else "") + key.replace(".", "/")


def _names(names: Any) -> list[str]:
    """
    >>> _names({"motors": ["a", "b"]}), _names([["a", "b"]]), _names(None)
    (['a', 'b'], ['a', 'b'], [])
    """
    if isinstance(names, dict | list):
        return [name for item in (names.values() if isinstance(names, dict) else names) for name in _names(item)]
    return [names] if isinstance(names, str) else []
