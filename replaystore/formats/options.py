"""The options of `convert` that concern reading."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from replaystore._arguments import flag, integer, one_of, positive
from replaystore._nesting import flatten
from replaystore.errors import InvalidTypeError, InvalidValueError

ALIGNMENTS = ("steps", "closing-row", "opening-row", "late-rewards")
AXES = ("steps", "episodes,steps", "steps,episodes")


@dataclass
class ReadOptions:
    """See `convert`. None means the format's own value, or else a default that the summary states."""

    columns: Mapping[str, Any] = field(default_factory=dict)
    episode_steps: int | None = None
    terminals: str | None = None
    alignment: str | None = None
    time: str | None = None
    rate: float | None = None
    max_gap: float | None = None
    missing: str = "keep"
    axes: str | None = None
    videos: bool = True
    partial: bool = False
    fill_chunks: bool = False
    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    keeps_files: bool = field(default=True, init=False)  # whether `compression` is "keep" for every field
    source_rate: float | None = field(default=None, init=False)  # the steps a second that the whole dataset states
    false_successors: frozenset[str] = field(default=frozenset(), init=False)  # `next_x` keys that are not `x` later
    changing_texts: frozenset[str] = field(default=frozenset(), init=False)  # keys whose text changes in an episode

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Mapping):
            raise InvalidTypeError(
                f"columns must be a dict such as {{'observations': 'state_*'}}, not {self.columns!r:.80}."
            )
        self.columns = flatten(self.columns)
        if self.episode_steps is not None:
            self.episode_steps = integer("episode_steps", self.episode_steps)
        if self.header is not None:
            self.header = integer("header", self.header, minimum=0)
        if not isinstance(self.time, str | None):
            raise InvalidTypeError(f"time must be the name of a column or key, not {self.time!r:.80}.")
        if self.rate is not None:
            self.rate = positive("rate", self.rate)
        if self.max_gap is not None:
            self.max_gap = positive("max_gap", self.max_gap, infinite=True)
        one_of("missing", self.missing, ("keep", "cut"))
        one_of("terminals", self.terminals, (None, "terminated", "truncated"))
        one_of("alignment", self.alignment, (None, *ALIGNMENTS))
        one_of("axes", self.axes, (None, *AXES))
        one_of("decimal", self.decimal, (None, ".", ","))
        for name in ("videos", "partial", "fill_chunks"):
            flag(name, getattr(self, name))
        if self.separator in ("tab", "\\t"):
            self.separator = "\t"
        if self.separator is not None and not (isinstance(self.separator, str) and len(self.separator) == 1):
            raise InvalidValueError(f"separator must be one character, or 'tab', not {self.separator!r:.80}.")
        try:
            codecs.lookup(self.encoding)
        except (LookupError, TypeError):
            raise InvalidValueError(f"encoding must be one such as 'cp1252', not {self.encoding!r:.80}.") from None

    @property
    def is_timed(self) -> bool:
        """Whether the store gets the field "time"."""
        return any(value is not None for value in (self.time, self.rate, self.max_gap))

    @property
    def fills_blanks(self) -> bool:
        """Whether missing values are replaced or cut out, and so do not become NaN."""
        return self.rate is not None or self.missing == "cut"

    def time_options(self) -> list[str]:
        """The names of the options about time that were given."""
        given = {"time": self.time, "rate": self.rate, "max_gap": self.max_gap, "missing": self.missing != "keep"}
        return [name for name, value in given.items() if value not in (None, False)]
