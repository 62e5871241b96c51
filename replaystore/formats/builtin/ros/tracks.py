"""The values of one key in one bag, which wait on disk until the ticks are known."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from replaystore._arrays import Array, Ints
from replaystore._progress import printable
from replaystore.errors import InvalidValueError, MissingExtraError
from replaystore.formats.builtin.ros.images import PictureFile
from replaystore.formats.builtin.ros.members import Member, Value
from replaystore.formats.containers.scratch import ScratchBytes, ScratchRows
from replaystore.formats.log import listed
from replaystore.storage.format.records import NOT_A_CLIP, SWAPPED, checksum

NUMBER, RECEIVED, STAMP = range(3)  # the columns of `Series.times`
NO_STAMP = -(2**63)
MAX_SERIES = 64  # of one track. Each has open files


@contextmanager
def explaining(key: str, bag: str) -> Iterator[None]:
    """Name the key and the bag in whatever a malformed message raises."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MissingExtraError | MemoryError) or getattr(error, "errno", None):
            raise
        cause = printable(str(error)[:400] or type(error).__name__).rstrip(".")
        raise InvalidValueError(f"{key!r:.120} in {bag!r:.120} cannot be converted: {cause}.") from error


def kind_of(value: Value) -> str:
    """What must stay the same from message to message."""
    if isinstance(value.data, str):
        return "text"
    if value.names:
        by_position = sum(bool(re.search(r"\[\d+\]", name)) for name in value.names)
        return f"named {value.data.dtype}" + (f", of which {by_position} in lists" if by_position else "")
    files = f" {value.data.encoding} files" if isinstance(value.data, PictureFile) else ""
    return f"{value.data.dtype}{list(value.data.shape)}{files}"


class Series:
    """The messages of a track that have the same set of names, as those of one publisher of joint states do."""

    def __init__(self, names: tuple[str, ...], first: Array) -> None:
        self.names = names
        self.times = ScratchRows((3,), np.int64)
        self.values = ScratchRows(first.shape, first.dtype)
        self.clock = RECEIVED

    def time_blocks(self) -> Iterator[Ints]:
        return self.times.blocks(0, self.times.count)


class Track:
    """The rows of text and of picture files are those of an index into `files`."""

    def __init__(self, key: str, topic: str, is_json: bool) -> None:
        self.key = key
        self.topic = topic
        self.member = Member(key.removeprefix(topic), is_json)
        self.series: list[Series] = []
        self.files = ScratchBytes(key)
        self.first: Value | None = None
        self.lacking = 0  # messages without a value
        self._by_names: dict[frozenset[str], Series] = {}
        self._last: tuple[tuple[str, ...], Any] | None = None  # names, shape and dtype that are known to be right

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for series in self.series for name in series.names))

    @property
    def is_latched(self) -> bool:
        """Whether a value holds until the bag ends: text does, and so does what was sent only once."""
        is_text = self.first is not None and isinstance(self.first.data, str)
        return is_text or all(series.times.count == 1 for series in self.series)

    def add(self, message: Any, number: int, received: int) -> None:
        value = self.member.read(message)
        if value is None:
            self.lacking += 1
            return
        self._check_kind(value)
        row = value.data if isinstance(value.data, np.ndarray) else self._add_file(value.data)
        names = frozenset(value.names)
        if names not in self._by_names:
            if len(self.series) == MAX_SERIES:
                raise ValueError(f"its messages have over {MAX_SERIES} sets of names, such as {listed(value.names)}")
            self.series.append(Series(value.names, row))
            self._by_names[names] = self.series[-1]
        series = self._by_names[names]
        if value.names != series.names:
            places = {name: place for place, name in enumerate(value.names)}
            row = row[[places[name] for name in series.names]]
        series.values.append(row)
        series.times.append((number, received, NO_STAMP if value.stamp is None else value.stamp))

    def _check_kind(self, value: Value) -> None:
        data = value.data
        signature = (value.names, (data.shape, data.dtype) if isinstance(data, np.ndarray) else kind_of(value))
        if signature != self._last:
            self.first = self.first or value
            if kind_of(value) != kind_of(self.first):
                raise ValueError(
                    f"it changes from {kind_of(self.first)} to {kind_of(value)}, and a field has one shape. Choose a "
                    "part that every message has, such as an element [0]"
                )
            self._last = signature

    def _add_file(self, data: PictureFile | str) -> Ints:
        file = data.encode(errors="replace") if isinstance(data, str) else data.data
        mark = SWAPPED if isinstance(data, PictureFile) and data.is_swapped else NOT_A_CLIP
        return np.array([checksum([file]), self.files.append(file), len(file), mark], np.int64)
