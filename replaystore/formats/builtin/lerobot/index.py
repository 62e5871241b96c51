"""Which episodes a LeRobot dataset lists, and in which files their rows and frames are."""

import re
import string
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.lerobot.video import Clip
from replaystore.formats.containers import arrow, files
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.source import naturally, split_name


@dataclass
class IndexEntry:
    """One episode, as the index lists it."""

    index: int
    length: int
    tables: list[str]  # Parquet files; nearly always one
    clips: dict[str, Clip]  # by camera
    tasks: list[str]
    split: str | None = None


def read_index(
    folder: Path, info: dict[str, Any], cameras: list[str], log: ConversionLog
) -> tuple[list[IndexEntry], dict[int, str]]:
    """The episodes in order, and the text of each task index."""
    shares_files = str(info["codebase_version"]).startswith("v3")
    entries, tasks = _read_version_3(folder) if shares_files else _read_version_2(folder)
    episodes = sorted((_parse_entry(entry, info, cameras, shares_files) for entry in entries), key=lambda e: e.index)
    if duplicates := [first.index for first, second in pairwise(episodes) if first.index == second.index]:
        raise files.damaged_error(folder / "meta", f"episode {duplicates[0]} is listed twice")
    _assign_splits(episodes, info.get("splits") or {}, log)
    log.read(rows=sum(episode.length for episode in episodes))
    _locate_rows(folder, episodes, shares_files, log)
    _warn_of_shared_frames(episodes, float(info["fps"]), log)
    return episodes, tasks


def _read_version_2(folder: Path) -> tuple[list[dict[str, Any]], dict[int, str]]:
    tasks = files.read_json(folder, "meta/tasks.jsonl", lines=True)
    return files.read_json(folder, "meta/episodes.jsonl", lines=True), {t["task_index"]: t["task"] for t in tasks}


def _read_version_3(folder: Path) -> tuple[list[dict[str, Any]], dict[int, str]]:
    entries = []
    for path in sorted(files.path_inside(folder, "meta/episodes").glob("*/*.parquet")):
        table = arrow.parquet(files.path_inside(folder, path.relative_to(folder)))
        entries += table.select([name for name in table.column_names if not name.startswith("stats/")]).to_pylist()
    tasks = arrow.parquet(files.path_inside(folder, "meta/tasks.parquet")).to_pydict()
    return entries, dict(zip(tasks["task_index"], tasks.get("task") or tasks["__index_level_0__"], strict=True))


def _parse_entry(entry: dict[str, Any], info: dict[str, Any], cameras: list[str], shares_files: bool) -> IndexEntry:
    entry = {key: value for key, value in entry.items() if value is not None}  # so that an error names a null's key
    index = int(entry["episode_index"])

    def file(template: str, prefix: str, **more: str) -> str:
        numbers = {name: entry[f"{prefix}/{name}"] if shares_files else 0 for name in ("chunk_index", "file_index")}
        chunk = index // info.get("chunks_size", 1000)
        return _fill_template(template, episode_index=index, episode_chunk=chunk, **numbers, **more)

    clips = {key: Clip(file(info["video_path"], f"videos/{key}", video_key=key)) for key in cameras}
    if shares_files:
        for key, clip in clips.items():
            clip.start = entry[f"videos/{key}/from_timestamp"]
            clip.stop = entry.get(f"videos/{key}/to_timestamp", clip.start + entry["length"] / info["fps"])
    return IndexEntry(index, int(entry["length"]), [file(info["data_path"], "data")], clips, entry.get("tasks", []))


def _fill_template(template: str, **values: Any) -> str:
    """`template.format(**values)`, but an untrusted template may not use attributes, items or huge widths."""
    for _, name, style, _ in string.Formatter().parse(template):
        if name is not None and (name not in values or not re.fullmatch(r"0?\d?\d?d?", style or "")):
            raise InvalidValueError(f"The path template {template!r:.200} may only hold {listed(values)}.")
    return template.format(**values)


def _assign_splits(episodes: list[IndexEntry], splits: dict[str, Any], log: ConversionLog) -> None:
    if list(splits) in ([], ["train"]):  # LeRobot's default, for a dataset that was never split
        return
    ranges = {name: re.fullmatch(r"(\d+):(\d+)", str(span)) for name, span in splits.items()}
    for episode in episodes:
        names = [name for name, span in ranges.items() if span and int(span[1]) <= episode.index < int(span[2])]
        if not names:
            log.warn("Episodes are in none of the ranges under 'splits', so they count as unsplit", episodes=1)
            continue
        episode.split = split_name(names[0])
        if len(names) > 1:
            log.warn(f"Episodes are in the splits {listed(names)}, and were put in the first", episodes=1)


def _locate_rows(folder: Path, episodes: list[IndexEntry], shares_files: bool, log: ConversionLog) -> None:
    """Find rows by the tables' `episode_index`: the index can name the wrong file after LeRobot starts a new one."""
    named = {name for episode in episodes for name in episode.tables}
    paths = files.path_inside(folder, "data").glob("*/[!.]*.parquet")
    on_disk = {path.relative_to(folder).as_posix() for path in paths}
    counts: dict[int, dict[str, int]] = defaultdict(dict)  # episode -> file -> rows
    for name in sorted(on_disk if shares_files else on_disk - named, key=naturally):
        path = files.path_inside(folder, name)
        try:
            for index, count in _rows_by_episode(path).items():
                counts[index][name] = count
        except InvalidValueError:
            if name in named:
                raise
            log.left_out(f"{name!r:.80}, which the index does not name and which cannot be read")
    if shares_files:
        for episode in episodes:
            found = counts[episode.index]
            complete = [name for name in (*episode.tables, *found) if found.get(name) == episode.length]
            tables = complete[:1] or list(found) or episode.tables
            if tables != episode.tables:
                log.found("Rows were found by 'episode_index' in another file than the index names", episodes=1)
            episode.tables = tables
            for name in tables:
                found.pop(name, None)
    if surplus := sum(count for found in counts.values() for count in found.values()):
        names = dict.fromkeys(name for found in counts.values() for name in found)
        log.read(rows=surplus)
        log.left_out(f"Rows in {listed(names, 2)} that meta/episodes does not list", rows=surplus)


def _rows_by_episode(path: Path) -> Counter[int]:
    counts: Counter[int] = Counter()
    with files.reading(path), path.open("rb") as stream:
        for batch in arrow.pq.ParquetFile(stream).iter_batches(columns=["episode_index"]):
            counts.update({row["values"]: row["counts"] for row in batch["episode_index"].value_counts().to_pylist()})
    return counts


def _warn_of_shared_frames(episodes: list[IndexEntry], fps: float, log: ConversionLog) -> None:
    clips = [clip for episode in episodes for clip in episode.clips.values()]
    spans = sorted((clip.file, clip.start, clip.stop) for clip in clips if clip.stop is not None)
    for (file, _, stop), (next_file, next_start, _) in pairwise(spans):
        if file == next_file and next_start < stop - 0.5 / fps:
            log.warn(f"Episodes overlap in {file!r:.200}, so some may have another episode's frames", episodes=1)
