"""Times as whole nanoseconds, and what counts as a gap between them."""

import math
from typing import Any

import numpy as np

from replaystore._arrays import Array, Floats, Ints
from replaystore.errors import InvalidTypeError, InvalidValueError

SECOND = 10**9
UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND, "min": 60 * SECOND, "h": 3600 * SECOND, "d": 86400 * SECOND}
TIME_FIELD_ATTRIBUTE = "time_field"  # of a store: the field of seconds from which transitions get `dt`
GAP_FACTOR = 5  # a step in time that is over this many usual ones is a gap
COARSE_ADVICE = "Save times as float64 or integers, or count them from the start of the log."
_MAX_NANOSECONDS = 2**62  # so that differences fit too. It is the year 2116
_MIN_EPOCH_NANOSECONDS = 1e17  # 1973. In any other unit, that is over 3,000 years


def as_nanoseconds(what: str, times: Any, unit: str | None = None) -> tuple[Ints, int]:
    """Numbers or dates as nanoseconds, and how many of those rounding may have moved a time.

    >>> as_nanoseconds("x", [1.5]), as_nanoseconds("x", np.array(["1970-01-01T00:01"], "datetime64[m]"))
    ((array([1500000000]), 2), (array([60000000000]), 0))
    """
    if getattr(getattr(times, "dtype", None), "tz", None) is not None:  # of pandas, with a time zone
        times = times.to_numpy("datetime64[ns]")
    values = np.asarray(times)
    if values.ndim != 1 or values.dtype.kind not in "iufmM":
        raise InvalidTypeError(
            f"The times of {what} must be a list of numbers, datetime64 or timedelta64, not {values.dtype} of shape "
            f"{values.shape}."
        )
    if len(missing := np.flatnonzero(~np.isfinite(values))):
        raise InvalidValueError(f"The times of {what} have {values[missing[0]]} at index {missing[0]:,}.")
    if values.dtype.kind in "mM":
        code = values.dtype.kind
        if np.abs(values.astype(f"{code}8[s]").view(np.int64)).max(initial=0) >= _MAX_NANOSECONDS // SECOND:
            raise InvalidValueError(f"The times of {what} must lie within 146 years of 1970.")
        return values.astype(f"{code}8[ns]").view(np.int64), 0
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    scale = UNITS[unit or ("ns" if largest >= _MIN_EPOCH_NANOSECONDS else "s")]
    if largest * scale >= _MAX_NANOSECONDS:
        fix = "" if unit else " Give seconds, or say the unit as in times.astype('timedelta64[ms]')."
        raise InvalidValueError(f"The times of {what} reach {largest:g} {unit or 's'}, which is over 146 years.{fix}")
    if values.dtype.kind != "f":
        return values.astype(np.int64) * scale, 0
    fraction, whole = np.modf(values.astype(np.float64))
    slack = math.ceil(float(np.spacing(values.dtype.type(largest))) * scale) + 1
    return whole.astype(np.int64) * scale + np.rint(fraction * scale).astype(np.int64), slack


def safe_slack(slack: int, usual: float) -> int:
    """How long after a tick a time still counts as at it: as far as rounding moves it, but never near a whole step.

    >>> safe_slack(2, SECOND), safe_slack(SECOND, SECOND)
    (2, 100000000)
    """
    return min(slack, int(usual / 10)) if usual else slack


def too_coarse(what: str, slack: int) -> str:
    return f"The times of {what} are floats that cannot tell moments less than {as_duration(slack / SECOND)} apart"


def as_seconds(nanoseconds: Ints) -> Floats:
    whole, rest = np.divmod(nanoseconds, SECOND)
    return np.where(np.abs(nanoseconds) < 2**53, nanoseconds / SECOND, whole + rest / SECOND)


def usual_step(steps: Array) -> float:
    """The median of the steps that go forwards, or 0. Of two middle ones it is the shorter: the other may be a gap."""
    forwards = steps[steps > 0]
    return float(np.quantile(forwards, 0.5, method="lower")) if len(forwards) else 0.0


def gap_limit(steps: Array) -> float:
    """A longer step is a gap. It goes by the upper quartile, since rows of several streams often come in bursts."""
    forwards = steps[steps > 0]
    return GAP_FACTOR * float(np.quantile(forwards, 0.75, method="lower")) if len(forwards) else 0.0


def as_duration(seconds: float) -> str:
    """
    >>> as_duration(0.0334), as_duration(0), as_duration(100), as_duration(5400)
    ('33.4 ms', '0 s', '100 s', '90 min')
    """
    for limit, unit in ((172800, "d"), (7200, "h"), (120, "min"), (0.9995, "s"), (0.9995e-3, "ms"), (1e-9, "us")):
        if seconds >= limit:
            return f"{float(f'{seconds * SECOND / UNITS[unit]:.3g}'):,g} {unit}"
    return "0 s"
