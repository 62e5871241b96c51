"""Where each version of LeRobot keeps rows, videos and the index. Only in v3 do episodes share files."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar

from replaystore.formats.builtin.lerobot.video_writer import EpisodeVideo, VideoFile
from replaystore.formats.containers.arrow import pa, pq

CHUNK_FILES = 1000
DATA_FILE_MB = 100
VIDEO_FILE_MB = 200
_INDEX_ROWS = 100  # of the episodes table, held in memory


class Layout(ABC):
    """Takes each episode's rows and videos, and then `end_episode`. `finish` completes the dataset."""

    version: ClassVar[str]
    data_path: ClassVar[str]
    video_path: ClassVar[str]
    shares_files: ClassVar[bool]

    def __init__(self, folder: Path, fps: Fraction) -> None:
        self._folder = folder
        self._fps = fps
        self._table: _TableFile | None = None
        self._table_number = -1
        self._videos: dict[str, VideoFile] = {}
        self._video_numbers: dict[str, int] = {}
        self._video_frames: dict[str, int] = {}  # where the latest episode starts in each camera's file
        self.video_info: dict[str, list[dict[str, Any]]] = {}  # for each camera, the kinds of video that it has
        self.episodes = 0
        self.steps = 0
        (folder / "meta").mkdir(parents=True)

    def add_rows(self, tables: Iterable[Any]) -> None:
        if self._table is not None and self._is_full(self._table.file_size(), DATA_FILE_MB):
            self._table.close()
            self._table = None
        for table in tables:
            if self._table is None:
                self._table_number += 1
                self._table = _TableFile(self._path(self.data_path, self._table_number), table.schema)
            self._table.write(table)

    def add_video(self, key: str, video: EpisodeVideo) -> None:
        file = self._videos.get(key)
        if file is None or self._is_full(file.size, VIDEO_FILE_MB) or not file.accepts(video):
            if file is not None:
                file.close()
            number = self._video_numbers[key] = self._video_numbers.get(key, -1) + 1
            file = self._videos[key] = VideoFile(self._path(self.video_path, number, key), self._fps, video)
        self._video_frames[key] = file.append(video)
        if file.info not in self.video_info.setdefault(key, []):
            self.video_info[key].append(file.info)

    def end_episode(self, steps: int, tasks: list[str], statistics: dict[str, Any]) -> None:
        self._list_episode({"episode_index": self.episodes, "tasks": tasks, "length": steps}, statistics)
        self.episodes += 1
        self.steps += steps

    def finish(self, info: dict[str, Any], tasks: list[str], statistics: dict[str, Any]) -> None:
        assert self._table is not None
        self._table.close()
        for file in self._videos.values():
            file.close()
        totals = {"total_episodes": self.episodes, "total_frames": self.steps, "total_tasks": len(tasks)}
        paths = {"data_path": self.data_path, "video_path": self.video_path if self._videos else None}
        info = {"codebase_version": self.version} | totals | self._finish_index(tasks) | paths | info
        info |= {"chunks_size": CHUNK_FILES, "splits": {"train": f"0:{self.episodes}"}}
        (self._folder / "meta/info.json").write_text(json.dumps(info, indent=4))
        (self._folder / "meta/stats.json").write_text(json.dumps(statistics, indent=4))

    def abandon(self) -> None:
        """Release the open files after a failure."""
        for file in self._videos.values():
            file.abandon()
        if self._table is not None:
            self._table.abandon()

    def _is_full(self, size: int, megabytes: int) -> bool:
        return not self.shares_files or size >= megabytes << 20

    def _path(self, template: str, number: int, key: str = "") -> Path:
        chunk, file = divmod(number, CHUNK_FILES)
        numbers = {"chunk_index": chunk, "file_index": file, "episode_chunk": chunk, "episode_index": number}
        return self._folder / template.format(video_key=key, **numbers)

    @abstractmethod
    def _list_episode(self, entry: dict[str, Any], statistics: dict[str, Any]) -> None:
        """Add the episode that was just written to the index."""

    @abstractmethod
    def _finish_index(self, tasks: list[str]) -> dict[str, Any]:
        """Write the tasks, and return the entries of meta/info.json that only this version has."""


class Version3(Layout):
    version = "v3.0"
    data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    shares_files = True

    def __init__(self, folder: Path, fps: Fraction) -> None:
        super().__init__(folder, fps)
        self._entries: list[dict[str, Any]] = []
        self._index: _TableFile | None = None

    def abandon(self) -> None:
        super().abandon()
        if self._index is not None:
            self._index.abandon()

    def _list_episode(self, entry: dict[str, Any], statistics: dict[str, Any]) -> None:
        entry |= _file_columns("data", self._table_number) | _file_columns("meta/episodes", 0)
        entry |= {"dataset_from_index": self.steps, "dataset_to_index": self.steps + entry["length"]}
        for key, start in self._video_frames.items():
            entry |= _file_columns(f"videos/{key}", self._video_numbers[key])
            entry[f"videos/{key}/from_timestamp"] = float(start / self._fps)
            entry[f"videos/{key}/to_timestamp"] = float((start + entry["length"]) / self._fps)
        entry |= {f"stats/{key}/{name}": value for key, values in statistics.items() for name, value in values.items()}
        if len(self._entries) >= _INDEX_ROWS:
            self._write_entries()
        self._entries.append(entry)

    def _write_entries(self) -> "_TableFile":
        table = pa.Table.from_pylist(self._entries)
        self._entries = []
        if self._index is None:
            self._index = _TableFile(self._folder / "meta/episodes/chunk-000/file-000.parquet", table.schema)
        self._index.write(table)
        return self._index

    def _finish_index(self, tasks: list[str]) -> dict[str, Any]:
        import pandas as pd

        self._write_entries().close()
        table = pd.DataFrame({"task_index": range(len(tasks))}, index=pd.Index(tasks, name="task"))
        pq.write_table(pa.Table.from_pandas(table), self._folder / "meta/tasks.parquet")
        return {"data_files_size_in_mb": DATA_FILE_MB, "video_files_size_in_mb": VIDEO_FILE_MB}


class Version21(Layout):
    version = "v2.1"
    data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    shares_files = False

    def _list_episode(self, entry: dict[str, Any], statistics: dict[str, Any]) -> None:
        self._append("episodes", [entry])
        self._append("episodes_stats", [{"episode_index": self.episodes, "stats": statistics}])

    def _finish_index(self, tasks: list[str]) -> dict[str, Any]:
        self._append("tasks", ({"task_index": index, "task": task} for index, task in enumerate(tasks)))
        return {"total_videos": self.episodes * len(self._videos), "total_chunks": -(-self.episodes // CHUNK_FILES)}

    def _append(self, name: str, entries: Iterable[dict[str, Any]]) -> None:
        with (self._folder / f"meta/{name}.jsonl").open("a") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)


def _file_columns(prefix: str, number: int) -> dict[str, int]:
    return {f"{prefix}/chunk_index": number // CHUNK_FILES, f"{prefix}/file_index": number % CHUNK_FILES}


class _TableFile:
    def __init__(self, path: Path, schema: Any) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._writer = pq.ParquetWriter(path, schema, compression="snappy")

    def write(self, table: Any) -> None:
        self._writer.write_table(table)

    def file_size(self) -> int:
        return self._path.stat().st_size

    def close(self) -> None:
        self._writer.close()

    def abandon(self) -> None:
        with suppress(OSError):
            self._writer.close()
