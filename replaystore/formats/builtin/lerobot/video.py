"""The frames that belong to a LeRobot episode's rows, and what a depth camera's codes mean."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore.formats.containers import files, video
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.containers.pictures import unsupported_error
from replaystore.formats.log import ConversionLog

GREY_SHAPE = "replaystore.grey_shape"  # in the info of an exported camera, since its files do not tell a row's shape
_DEPTH_BITS = 12
_DEPTH_DEFAULTS = {"video.depth_min": 0.01, "video.depth_max": 10.0, "video.shift": 3.5, "video.use_log": True}
_PER_METRE = {"m": 1, "mm": 1000}


@dataclass
class Clip:
    """An episode's part of a video file, in seconds. Without a `stop`, the episode has the whole file."""

    file: str
    start: float = 0.0
    stop: float | None = None


class FrameCountError(Exception):
    """An episode's video does not fit its rows."""


def seems_keepable(feature: dict[str, Any]) -> bool:
    """Whether a store can keep a camera's video, going by what meta/info.json says."""
    info = _info(feature)
    return info.get("video.codec", "av1") in ("av1", "h264", "hevc") and not _is_depth(info)


def grey_shape(feature: dict[str, Any]) -> tuple[int, ...] | None:
    """The shape of a row, if an export says that the camera is grey: (height, width), or with a last axis of 1."""
    shape = _info(feature).get(GREY_SHAPE)
    return tuple(map(int, shape)) if shape and len(shape) > 1 and shape[2:] in ([], [1]) else None


def _info(feature: dict[str, Any]) -> dict[str, Any]:
    return (feature.get("video_info") or {}) | (feature.get("info") or {})


def _is_depth(info: dict[str, Any]) -> bool:
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


class Camera:
    """One video feature of a dataset. It keeps its latest file open until `close`, since episodes may share that."""

    def __init__(self, folder: Path, key: str, feature: dict[str, Any], fps: float) -> None:
        self._folder = folder
        self._key = key
        self._fps = fps
        self._info = _info(feature)
        self._grey_shape = grey_shape(feature)
        self._known = video.Known()
        self._videos: dict[str, video.Video] = {}  # the open one, by its file
        self._stack = ExitStack()

    def close(self) -> None:
        self._videos.clear()
        self._stack.close()

    def frames(self, episode: int, clip: Clip, times: NDArray[np.float64], log: ConversionLog) -> ArrayLike:
        """The frame for each of an episode's `times`. Use them before asking for those of another episode."""
        path = self._folder / clip.file
        if clip.file not in self._videos:
            self.close()
            self._videos[clip.file] = self._stack.enter_context(video.opened(path, self._fps, self._known))
        source = self._videos[clip.file]
        name = f"{path} (episode {episode})"
        if self._starts_late(clip, source.end, times):
            text = f"Timestamps start after 0 and run past the end of {self._key!r:.80}, which has a frame for each row"
            log.warn(f"{text}. Its frames are taken in order", episodes=1)
            times = np.arange(len(times)) / self._fps
        self._check_count(clip, source.end, times, log)
        is_depth = _is_depth(self._info)
        if is_depth and source.bits == _DEPTH_BITS:
            codes = source.decoded(clip.start + times, name, luma_only=True)
            depths = self._depths(path, log)
            return files.on_demand(name, codes.shape, np.float32, lambda start, stop: depths[codes[start:stop]])
        if is_depth:
            text = f"{self._key!r:.80} is marked as depth, but is {source.coding} and not LeRobot's 12-bit codes"
            log.warn(text, "Its pixels are stored as they are, and have no unit.")
        elif source.bits > 8:
            log.warn(f"{self._key!r:.80} has {source.bits} bits a channel, so it is stored as uint16 and not uint8")
        if source.format is not None:
            rows = source.encoded(clip.start + times, name)
            if self._grey_shape and self._grey_shape[:2] == rows.row_shape[:2]:
                log.found(f"{self._key!r:.80} was exported from grey video, so one of its channels is read")
                return replace(rows, row_shape=self._grey_shape)
            return rows
        log.found(f"{self._key!r:.80} is {source.coding}, which a store cannot keep. It is decoded, without loss")
        return source.decoded(clip.start + times, name)

    def _starts_late(self, clip: Clip, file_end: float | None, times: NDArray[np.float64]) -> bool:
        """Whether the whole file is a frame for each row, and `times` count up by 1/fps from a later start."""
        if clip.start or file_end is None or round(file_end * self._fps) != len(times) or not np.isfinite(times).all():
            return False
        numbers = np.rint((times - times[0]) * self._fps)
        return bool(times[0] * self._fps >= 0.5) and np.array_equal(numbers, np.arange(len(times)))

    def _check_count(self, clip: Clip, file_end: float | None, times: NDArray[np.float64], log: ConversionLog) -> None:
        if not (np.isfinite(times).all() and times.min() > -0.5 / self._fps):
            raise FrameCountError("some of its timestamps are missing or negative, so their frames cannot be found")
        numbers = np.rint(times * self._fps)
        needed = int(numbers.max()) + 1
        if clip.stop is not None and (span := round((clip.stop - clip.start) * self._fps)) != max(needed, len(times)):
            raise FrameCountError(
                f"its rows need {max(needed, len(times)):,} frames, but the from_timestamp and to_timestamp of "
                f"{self._key!r:.80} span {span:,}"
            )
        available = needed if file_end is None else round((file_end - clip.start) * self._fps)
        if available < needed:
            raise FrameCountError(f"{clip.file} has no frame at {clip.start + max(available, 0) / self._fps:.3f} s")
        if clip.stop is None and available > needed:
            log.left_out(f"Frames of {self._key!r:.80} after an episode's last row", frames=available - needed)
        if not np.array_equal(numbers, np.arange(len(times))):
            text = f"Timestamps do not count up from 0 by 1/fps, so frames of {self._key!r:.80} are skipped or repeated"
            log.warn(text, episodes=1)

    def _depths(self, path: Path, log: ConversionLog) -> NDArray[np.float32]:
        """The depth for each code. Codes are evenly spaced in depth, or in log(depth + shift), all in metres."""
        if lacking := [name for name in _DEPTH_DEFAULTS if name not in self._info]:
            log.assumed(f"{self._key!r:.80} does not state {', '.join(lacking)}, so LeRobot's defaults apply")
        info = _DEPTH_DEFAULTS | self._info
        low, high, shift = (float(info[f"video.{name}"]) for name in ("depth_min", "depth_max", "shift"))
        unit = self._info.get("depth_unit") or "mm"
        if unit not in _PER_METRE or not low < high < math.inf or (info["video.use_log"] and not low + shift > 0):
            raise unsupported_error(path, f"depth with the unit {unit!r:.20}, range {low} to {high} and shift {shift}")
        if info["video.use_log"]:
            metres = np.geomspace(low + shift, high + shift, 1 << _DEPTH_BITS) - shift
        else:
            metres = np.linspace(low, high, 1 << _DEPTH_BITS)
        log.found(f"{self._key!r:.80} is depth, and is decoded without loss to float32 in {unit}")
        return (metres * _PER_METRE[unit]).astype(np.float32)
