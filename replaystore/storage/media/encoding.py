"""Which fields each encoding can hold, and encoding their rows."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from replaystore._arrays import Array
from replaystore._extras import require
from replaystore.errors import InvalidValueError
from replaystore.schema import MAX_TEXT_BYTES, Field, can_encode
from replaystore.storage.format.lossy import Jpeg, Video
from replaystore.storage.media import pictures
from replaystore.storage.media.rows import EncodedRows
from replaystore.storage.media.video_encoder import VideoEncoder
from replaystore.storage.system.threads import on_all_cores

MAX_CLIP_BYTES = 512 << 20  # a clip must fit in memory, so a longer episode continues in another
MAX_CLIP_FRAMES = 1 << 21  # so that a clip's duration fits in 32 bits


def encode(
    field: Field, blocks: Iterable[Array | EncodedRows], settings: Video | Jpeg | None, fps: Fraction
) -> Iterator[EncodedRows]:
    """One episode's rows of an encoded field. Encoded blocks are kept. Without `settings`, arrays lose nothing."""
    for is_encoded, group in itertools.groupby(blocks, key=lambda block: isinstance(block, EncodedRows)):
        run: Iterable[Any] = group
        if is_encoded:
            yield from (cut for rows in run for cut in rows.without_unused_frames())
        elif field.compression == "text":
            yield _encode_text(field, run)
        elif settings is not None and not can_encode("video", field.shape, field.dtype):
            raise InvalidValueError(f"The store's options ask for lossy coding, which {field!r} cannot have.")
        elif is_video(field, settings):
            assert isinstance(settings, Video | None)
            yield from _encode_video(field, run, settings, fps)
        else:
            assert isinstance(settings, Jpeg | None)
            for block in run:
                files = on_all_cores(partial(pictures.encode, settings=settings), list(block))
                yield EncodedRows.from_files(field.compression, files, field.shape, field.dtype, field.name)


def is_video(field: Field, settings: Video | Jpeg | None) -> bool:
    """Whether new frames of this field become video, and not single pictures."""
    return isinstance(settings, Video) or (field.compression == "video" and settings is None)


def encode_repeating_last(
    field: Field, blocks: Iterable[Array | EncodedRows], settings: Video | Jpeg | None, fps: Fraction
) -> Iterator[EncodedRows]:
    """`encode` for rows whose last is a copy of the one before. Both get the same frame, so loss cannot part them."""
    has_copy = True

    def without_copy() -> Iterator[Array | EncodedRows]:
        nonlocal has_copy
        for block, is_last in _marking_last(blocks):
            if is_last and not isinstance(block, EncodedRows):
                has_copy = False
                block = block[:-1]
            if len(block):
                yield block

    for rows, is_last in _marking_last(encode(field, without_copy(), settings, fps)):
        yield rows[np.append(np.arange(len(rows)), len(rows) - 1)] if is_last and not has_copy else rows


def _marking_last(blocks: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    return ((block, after is None) for block, after in itertools.pairwise(itertools.chain(blocks, [None])))


def _encode_text(field: Field, blocks: Iterable[Array]) -> EncodedRows:
    texts = [text for block in blocks for text in block.tolist()]
    files = {text: text.encode() for text in set(texts)}
    if (size := max(map(len, files.values()), default=0)) > MAX_TEXT_BYTES:
        raise InvalidValueError(f"A text may take 1 MiB as UTF-8, but one in {field.name!r} takes {size:,} bytes.")
    return EncodedRows.from_files("text", [files[text] for text in texts], (), field.dtype, field.name)


def as_rgb(frame: Array) -> Array:
    """A copy of a grey or RGB frame, with three channels."""
    height, width = frame.shape[:2]
    return np.broadcast_to(frame.reshape(height, width, -1), (height, width, 3)).copy()


@contextmanager
def encoder_errors(field: Field) -> Iterator[None]:
    try:
        yield
    except require("av", "video").FFmpegError as error:
        height, width = field.shape[:2]
        raise InvalidValueError(
            f"FFmpeg could not encode {field.name!r}, with frames of {height} x {width}: {error.strerror}."
        ) from error


def _encode_video(
    field: Field, blocks: Iterable[Array], settings: Video | None, fps: Fraction
) -> Iterator[EncodedRows]:
    height, width = field.shape[:2]
    frames = itertools.chain.from_iterable(blocks)
    for first in frames:
        with encoder_errors(field):
            encoder = VideoEncoder(settings, height, width, fps)
            for frame in itertools.chain([first], frames):
                encoder.add(as_rgb(frame))
                if encoder.size > MAX_CLIP_BYTES or encoder.frames == MAX_CLIP_FRAMES:
                    break
            clip = encoder.finish()
        yield EncodedRows.from_clip(clip, np.arange(len(clip.times)), field.shape, field.name)
