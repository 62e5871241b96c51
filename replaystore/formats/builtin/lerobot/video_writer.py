"""Writes a camera's episodes into mp4 files, by moving the packets of their stored clips."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._extras import require
from replaystore.errors import ReplayStoreError
from replaystore.formats.log import ConversionLog
from replaystore.schema import Field
from replaystore.storage.format.records import FRAME, START
from replaystore.storage.media import clips
from replaystore.storage.media.encoding import encode
from replaystore.storage.media.packet_table import PacketTable
from replaystore.storage.media.rows import EncodedRows

_HEVC = b"hvc1"
_RECODE_ADVICE = "They are larger for that. To avoid it, first save a copy with the compression 'video'."


@dataclass(frozen=True)
class Piece:
    """The packets of one clip that some rows need. They may hold `lead` frames before those rows, and `tail` after."""

    rows: EncodedRows
    table: PacketTable
    packets: Ints  # their numbers in the clip
    frames: Ints  # for each of them, its frame's number within the piece
    lead: int

    @classmethod
    def of(cls, rows: EncodedRows) -> "Piece":
        """`rows` are consecutive frames of one clip."""
        wanted = rows.index[:, FRAME]
        with _blaming(rows):
            table = rows.packet_table()
            packets = np.arange(table.start_of[wanted[0]], table.packet_of[wanted].max() + 1)
        shown = table.packets["frame"][packets]
        is_decodable = shown >= shown[0]  # a frame that is shown before the keyframe depends on earlier packets
        shown = shown[is_decodable]
        return cls(rows, table, packets[is_decodable], np.argsort(np.argsort(shown)), int((shown < wanted[0]).sum()))

    @property
    def tail(self) -> int:
        return len(self.frames) - self.lead - len(self.rows)

    @property
    def delay(self) -> int:
        """By how many frames decoding must run ahead of display."""
        return int((np.arange(len(self.frames)) - self.frames).max())

    def can_follow(self, other: "Piece") -> bool:
        """Whether both can be in one track. Not so in HEVC, where a keyframe need not restart the count of frames."""
        return self.table.format == other.table.format and self.table.format.tag != _HEVC


@dataclass(frozen=True)
class EpisodeVideo:
    """An episode's pieces, which are read one at a time. `first` is the first of them."""

    first: Piece
    pieces: Iterator[Piece]
    delay: int


def episode_video(field: Field, rows: EncodedRows, fps: Fraction, may_lead: bool, log: ConversionLog) -> EpisodeVideo:
    """The stored packets if they play as exactly these rows, and otherwise the rows coded again without loss.

    `may_lead` says whether frames may precede the episode in its file.
    """
    frames = rows.index[:, FRAME]
    runs = list(rows.by_file()) if frames.min() >= 0 else []
    reason = "are not one stretch of video"
    if runs and all((np.diff(run.index[:, FRAME]) == 1).all() for run in runs):
        pieces = [Piece.of(run) for run in runs]
        if pieces[0].lead and not may_lead:
            reason = "start between keyframes, which this version cannot express"
        elif all(after.can_follow(before) and not before.tail and not after.lead for before, after in pairwise(pieces)):
            delay = max(piece.delay for piece in pieces)
            if delay and pieces[0].table.format.tag == _HEVC:
                text = f"{field.name!r} stays HEVC with B-frames, on which LeRobot's default decoder can fail"
                log.assumed(text, "Load it with video_backend='pyav'.")
            if pieces[0].lead or pieces[-1].tail:
                text = f"{field.name!r} keeps frames from outside episodes, such as trimmed ones, which decoding needs"
                advice = "To remove them, first save a copy with another compression, or other video settings."
                log.assumed(text, advice, frames=pieces[0].lead + pieces[-1].tail)
            return EpisodeVideo(pieces[0], iter(pieces), delay)
    return lossless_video(field, rows.decoded_blocks(), fps, reason, log)


def lossless_video(
    field: Field, blocks: Iterator[Array], fps: Fraction, reason: str, log: ConversionLog
) -> EpisodeVideo:
    log.assumed(f"{field.name!r} is coded again, without loss, in episodes that {reason}", _RECODE_ADVICE, episodes=1)
    recoded = map(Piece.of, encode(field, blocks, None, fps))
    first = next(recoded)
    return EpisodeVideo(first, chain([first], recoded), 0)


class VideoFile:
    """An mp4 file whose frame n is shown at n / fps. It is made for its first episode."""

    def __init__(self, path: Path, fps: Fraction, video: EpisodeVideo) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = require("av", "video").open(f"file:{path}", "w", format="mp4")
        self._stream: Any = None
        self._time_base = 1 / fps
        self._first = video.first
        self._delay = video.delay
        self._frames = 0
        self.size = 0
        self.info: dict[str, Any] = {}  # what meta/info.json says about the video

    def accepts(self, video: EpisodeVideo) -> bool:
        return video.first.can_follow(self._first) and video.delay <= self._delay

    def append(self, video: EpisodeVideo) -> int:
        """Add an episode, and return the number of its first frame in this file."""
        start = self._frames + video.first.lead
        for piece in video.pieces:
            with _blaming(piece.rows), clips.open_stream(piece.rows.file(0)) as source:
                packets = clips.stored_packets(source, piece.table)
                if self._stream is None:
                    self._add_stream(source)
                for number, (kept, frame) in enumerate(zip(piece.packets.tolist(), piece.frames.tolist(), strict=True)):
                    # Readers seek to the wrong place if frames after a keyframe are shown before it (an open GOP).
                    packets[kept].is_keyframe &= frame == number
                    self._write(packets[kept], self._frames + frame, self._frames + number - self._delay)
            self._frames += len(piece.frames)
        return start

    def _add_stream(self, source: Any) -> None:
        self._stream = self._container.add_stream_from_template(source, opaque=True)
        self._stream.time_base = self._time_base
        codec = source.codec_context
        self.info = {"video.height": codec.height, "video.width": codec.width, "video.channels": 3}
        self.info |= {"video.codec": codec.codec.canonical_name, "video.pix_fmt": codec.pix_fmt}

    def _write(self, packet: Any, pts: int, dts: int) -> None:
        self.size += packet.size
        packet.stream = self._stream
        packet.time_base = self._time_base
        packet.pts = pts
        packet.dts = dts
        packet.duration = 1
        self._container.mux_one(packet)

    def close(self) -> None:
        self._container.close()

    def abandon(self) -> None:
        """Release the file after a failure, without hiding that failure behind another."""
        with suppress(require("av", "video").FFmpegError):
            self._container.close()


@contextmanager
def _blaming(rows: EncodedRows) -> Iterator[None]:
    """Turn the reason why a clip is invalid into an error that names its episode."""
    try:
        yield
    except (ReplayStoreError, OSError):
        raise
    except (ValueError, LookupError, require("av", "video").FFmpegError) as error:
        raise rows.data.error(int(rows.numbers[0]), int(rows.index[0, START]), str(error)) from error
