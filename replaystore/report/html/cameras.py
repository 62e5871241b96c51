"""An episode's frames for the page: its stored video if browsers play it and it fits, and in any case pictures."""

import io
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Array
from replaystore._extras import require
from replaystore.report.html.charts import data_url
from replaystore.report.reading import FieldReader, evenly_spaced, to_frames, to_pixels
from replaystore.schema import Field, is_encoded, row_bytes
from replaystore.storage.columns.encoded.column import EncodedColumn
from replaystore.storage.format import lossy
from replaystore.storage.format.records import FRAME
from replaystore.storage.media.encoding import encode
from replaystore.storage.media.packet_table import StreamFormat
from replaystore.views.view import View

_MAX_FRAMES, _MAX_SIDE = 400, 320  # of the pictures of one camera
_MAX_READ_BYTES = 256 << 20
_VIDEO_SHARE = 0.75  # of the room, at most. The rest is for pictures
_STAND_IN_WEIGHT = 0.25  # pictures that only stand in for a video get this much of the room that others get
_H264_PROFILES = (66, 77, 100)  # baseline, main and high: all are 4:2:0
_RECODING = lossy.Video(keyframe_every=12)


class Video(NamedTuple):
    url: str
    frames: list[int]  # for each row, its frame in the video


class Camera(NamedTuple):
    name: str
    rows: int
    times: list[int]  # of each picture, in steps from the first
    pictures: list[str]  # JPEG, as data URLs
    video: Video | None


def draw(wanted: Sequence[tuple[View, Field]], fps: Fraction, max_bytes: float) -> list[Camera]:
    """Draw a camera for each view of one episode, within `max_bytes` in all. Earlier ones get their video first."""
    videos = []
    room = max_bytes * _VIDEO_SHARE
    for view, field in wanted:
        videos.append(video := _video(FieldReader(view, field), fps, room))
        size = len(video.url) + len(str(video.frames)) if video else 0
        room -= size
        max_bytes -= size
    weights = [_STAND_IN_WEIGHT if video else 1 for video in videos]
    cameras = []
    for (view, field), video, weight in zip(wanted, videos, weights, strict=True):
        reader = FieldReader(view, field, max_side=_MAX_SIDE)
        share = max_bytes * weight / (len(weights) if all(videos) else sum(weights))
        cameras.append(Camera(field.name, reader.rows.total, *_pictures(reader, share), video))
    return cameras


def _video(reader: FieldReader, fps: Fraction, max_bytes: float) -> Video | None:
    """The stored packets, as a video at `fps`. None unless the episode lies in one clip that can be used.

    If they hold frames from outside the episode, it is coded anew: a page is shared, and must not keep what was cut.
    """
    [(column, _, starts)] = reader.column.by_part(reader.spans.starts(reader.field.kind))
    if not isinstance(column, EncodedColumn) or reader.rows.total > max_bytes / 8:
        return None
    rows = column.read_encoded(int(starts[0]), int(starts[0]) + reader.rows.total)
    if rows.index[:, FRAME].min() < 0 or np.ptp(rows.index[:, :FRAME], axis=0).any():
        return None
    clip = rows.remuxed(fps, max_bytes * 3 / 4)
    if clip is None or not _browsers_play(clip.packet_table().format):
        return None
    if np.ptp(clip.index[:, FRAME]) + 1 < len(clip.packet_table().packets):
        clip = next(encode(reader.field, clip.decoded_blocks(), _RECODING, fps))
        if len(clip) < len(rows) or not _browsers_play(clip.packet_table().format):
            return None
    video = Video(data_url("video/mp4", clip.file(0)), clip.index[:, FRAME].tolist())
    return video if len(video.url) + len(str(video.frames)) <= max_bytes else None


def _browsers_play(stream: StreamFormat) -> bool:
    """HEVC, and the profiles without chroma subsampling, play in too few. The config's second byte has the profile."""
    if len(stream.config) < 2:
        return False
    if stream.tag == b"avc1":
        return stream.config[1] in _H264_PROFILES
    return stream.tag == b"av01" and stream.config[1] >> 5 == 0


def _pictures(reader: FieldReader, max_bytes: float) -> tuple[list[int], list[str]]:
    """The times and the pictures of one episode. If they exceed `max_bytes`, keep an evenly spaced subset."""
    rows = reader.rows.total

    def read(times: Array) -> Array:
        if is_encoded(reader.field):  # the reader shrinks each frame as it decodes it
            return to_pixels(to_frames(reader.read(times)))
        return to_pixels(np.stack([_shrink(to_frames(reader.read(t))[0]) for t in times[:, None]]))

    picture_bytes = np.mean([len(_jpeg_url(frame)) for frame in read(evenly_spaced(rows, 4))])
    count = min(_MAX_FRAMES, max_bytes / picture_bytes, _MAX_READ_BYTES / row_bytes(reader.field))
    times = evenly_spaced(rows, count)
    pictures = [_jpeg_url(frame) for frame in read(times)]
    while (size := sum(map(len, pictures))) > max_bytes and len(pictures) > 1:
        kept = evenly_spaced(len(pictures), len(pictures) * max_bytes / size)
        times, pictures = times[kept], [pictures[k] for k in kept]
    return times.tolist(), pictures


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
    return data_url("image/jpeg", file.getvalue())
