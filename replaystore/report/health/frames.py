"""Compare a camera's frames. Video does not give equal frames back equal, so its noise is allowed for."""

import math

from replaystore.report.reading import FieldReader
from replaystore.schema import Field
from replaystore.views.spans import Spans
from replaystore.views.view import View

_VIDEO_SHRINK = 8  # a video's frames are compared as averages over this many pixels a side
_VIDEO_NOISE = 12  # levels of 255. In a still picture at the default quality, those averages differ by up to 8


class ComparingReader(FieldReader):
    """Reads rows in order to compare them. Values that differ by no more than `noise` count as equal."""

    def __init__(self, view: View, field: Field, spans: Spans) -> None:
        is_video = field.compression == "video"
        super().__init__(view, field, spans, max(field.shape[:2]) / _VIDEO_SHRINK if is_video else math.inf)
        self.noise = _VIDEO_NOISE if is_video else 0
