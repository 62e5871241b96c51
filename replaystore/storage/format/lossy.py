"""`Video` and `Jpeg`: what a user passes as `compression=` to ask for lossy coding, and their text form."""

from dataclasses import asdict, dataclass
from typing import Any

from replaystore import _arguments as check
from replaystore.errors import InvalidValueError

_DEFAULT_CRF = {"h264": 23, "av1": 30}
_CRF_RANGE = {"h264": (1, 51), "av1": (1, 63)}


@dataclass(frozen=True)
class Video:
    """Store a camera as video, which is lossy. An episode is one mp4 file, or several if it is very long.

    Args:
        codec: "h264", which decodes about twice as fast, or "av1".
        crf: the constant rate factor. Lower is better and larger. The default is 23 for H.264 and 30 for AV1.
        keyframe_every: reading one frame decodes up to this many. Larger values give smaller files.
    """

    codec: str = "h264"
    crf: int | None = None
    keyframe_every: int = 2

    def __post_init__(self) -> None:
        check.one_of("codec", self.codec, tuple(_DEFAULT_CRF))
        crf = _DEFAULT_CRF[self.codec] if self.crf is None else check.integer("crf", self.crf, *_CRF_RANGE[self.codec])
        object.__setattr__(self, "crf", crf)
        object.__setattr__(self, "keyframe_every", check.integer("keyframe_every", self.keyframe_every, 1, 1000))


@dataclass(frozen=True)
class Jpeg:
    """Store each frame of a camera as a JPEG picture, which is lossy.

    Args:
        quality: from 1 to 100.
    """

    quality: int = 90

    def __post_init__(self) -> None:
        object.__setattr__(self, "quality", check.integer("quality", self.quality, 1, 100))


LOSSY: dict[str, type[Video | Jpeg]] = {"video": Video, "jpeg": Jpeg}


def to_text(settings: Video | Jpeg) -> str:
    """The form that a root holds, and that the command line takes.

    >>> to_text(Video("av1"))
    'video:codec=av1,crf=30,keyframe_every=2'
    """
    name = "video" if isinstance(settings, Video) else "jpeg"
    return f"{name}:" + ",".join(f"{key}={getattr(settings, key)}" for key in asdict(LOSSY[name]()))


def from_text(text: str) -> Video | Jpeg | None:
    """The settings that `text` spells, or None if it names no lossy encoding.

    >>> from_text("jpeg"), from_text("video:crf=18").crf, from_text("zstd")
    (Jpeg(quality=90), 18, None)
    """
    name, _, arguments = text.partition(":")
    if name not in LOSSY:
        return None
    known = asdict(LOSSY[name]())
    given: dict[str, Any] = {}
    for argument in filter(None, arguments.split(",")):
        key, _, value = (part.strip() for part in argument.partition("="))
        if key not in known:
            raise InvalidValueError(f"{name} has no setting {key!r:.40}. Choose from: {', '.join(known)}.")
        given[key] = int(value) if value.isdecimal() and len(value) < 10 else value
    return LOSSY[name](**given)
