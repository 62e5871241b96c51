"""Decides which messages are timed by their own stamps, and which by when the recorder received them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.ros.tracks import NO_STAMP, RECEIVED, STAMP, Series, Track
from replaystore.formats.log import ConversionLog
from replaystore.times import SECOND, as_duration

CHOICES = ("stamp", "received")  # of `--time`
_TOLERANCE = SECOND  # clocks that differ by less are the same, and stamps may go back by this much
_MAX_DELAY = 60 * SECOND  # of a message on its way to the recorder
_ABSENT = "has no stamps"


@dataclass
class _Stamps:
    """`flaw` says why they are of no use. The delays are from a stamp to when its message was received."""

    flaw: str | None = None
    least_delay: float = math.inf
    most_delay: float = -math.inf

    @property
    def is_on_recorder_clock(self) -> bool:
        is_near = self.least_delay <= _TOLERANCE and self.most_delay >= -_TOLERANCE
        return is_near and max(self.most_delay, -self.least_delay) <= _MAX_DELAY


def choose(tracks: Sequence[Track], wanted: str | None, log: ConversionLog) -> None:
    """Set the `clock` of each series."""
    if wanted == "received":
        return
    found = [(track, series, _examine(series)) for track in tracks for series in track.series]
    timed = [stamps for track, _, stamps in found if not track.is_latched] or [stamps for _, _, stamps in found]
    spread = max(stamps.least_delay for stamps in timed) - min(stamps.most_delay for stamps in timed)
    share_a_clock = spread <= _TOLERANCE and not any(stamps.flaw for _, _, stamps in found)
    is_any_apart = any(not stamps.flaw and not stamps.is_on_recorder_clock for stamps in timed)
    for track, series, stamps in found:
        topic = f"{track.topic!r:.80}"
        if stamps.flaw is None and (stamps.is_on_recorder_clock or share_a_clock or wanted):
            series.clock = STAMP
            if stamps.is_on_recorder_clock or wanted:
                log.found(f"{topic} is timed by its stamps")
            else:
                text = "All stamps are on one clock that is not the recorder's, as in a simulation, and time is theirs"
                log.assumed(text, "--time received takes the recorder's.", quiet=True)
        elif stamps.flaw == _ABSENT and wanted and is_any_apart:
            text = f"{topic} {_ABSENT} and is timed by the recorder's clock, but the others' stamps are on another"
            log.warn(text, "Rows may join values from different moments. --time received puts all on one clock.")
        elif stamps.flaw == _ABSENT:
            log.found(f"{topic} {_ABSENT}, and is timed by when it was received")
        elif wanted:
            raise InvalidValueError(f"{topic} {stamps.flaw}. Leave out --time stamp.")
        else:
            distance = as_duration(max(stamps.most_delay, -stamps.least_delay) / SECOND) if not stamps.flaw else ""
            flaw = stamps.flaw or f"has stamps on another clock, up to {distance} from the recorder's"
            text = f"{topic} {flaw}, so it is timed by when it was received"
            log.assumed(text, "--time received does so for every topic, without a warning.", bags=1)


def _examine(series: Series) -> _Stamps:
    result = _Stamps()
    first = int(series.times.read(0, 1)[0, STAMP])
    newest = first
    has_zero = False
    goes_back = False
    for block in series.time_blocks():
        stamps = block[:, STAMP]
        if (stamps == NO_STAMP).any():
            return _Stamps(_ABSENT)
        delays = block[:, RECEIVED] - stamps
        has_zero |= bool((stamps == 0).any())
        goes_back |= bool((np.maximum.accumulate(stamps).clip(newest) - stamps > _TOLERANCE).any())
        newest = max(newest, int(stamps.max()))
        result.least_delay = min(result.least_delay, int(delays.min()))
        result.most_delay = max(result.most_delay, int(delays.max()))
    is_steady = result.most_delay - result.least_delay <= _MAX_DELAY
    if has_zero and (newest == 0 or goes_back or not is_steady):  # a simulation's clock rightly starts at zero
        return _Stamps("has stamps that are zero")
    if goes_back:
        return _Stamps("has stamps that go backwards")
    return _Stamps("has stamps that never change") if newest == first and series.times.count > 1 else result
