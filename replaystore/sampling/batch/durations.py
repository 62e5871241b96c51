"""`dt`: the seconds from a transition's state to its next state."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from replaystore._arrays import Array, Ints
from replaystore.errors import InvalidValueError, UnknownNameError
from replaystore.sampling.batch.index import ItemLocations
from replaystore.schema import Field
from replaystore.views.spans import Spans

KEY = "dt"


def is_taken(paths: list[str]) -> bool:
    """Whether one of these fields has the key of the durations."""
    return any(path.partition("/")[0] == KEY for path in paths)


def check_field(path: str, fields: Mapping[str, Field]) -> None:
    if path not in fields:
        raise UnknownNameError(f"There is no field {path!r} of times. Choose from: {', '.join(fields)}.")
    if fields[path].shape not in ((), (1,)) or fields[path].dtype.kind not in "iuf":
        raise InvalidValueError(f"time= takes a field with one number of seconds a row, not {fields[path]!r}.")


def check_spans(field: Field, spans: Spans | None) -> None:
    """A step field has the time of every observation only if no episode has its last. None stands for live data."""
    if field.kind == "step" and (spans is None or not spans.lacks_last.all()):
        raise InvalidValueError(
            f"{field.name!r} is a step field, so it has no time for an episode's last observation, which dt needs. "
            "Record a time with each observation."
        )


def rows(field: Field, locs: ItemLocations, horizon: int) -> Ints:
    """[2, batch]: the rows of each state and its next. A terminal state that was never observed takes no time."""
    ahead = np.minimum(np.minimum(locs.end, locs.last) - locs.t, horizon)
    first = (locs.state if field.kind == "state" else locs.step) + locs.t
    return np.stack([first, first + ahead])


def between(times: Array) -> NDArray[np.float32]:
    """Subtracts before it rounds, since a float32 of seconds since 1970 has steps of two minutes."""
    before, after = times.reshape(2, -1).astype(np.float64)
    durations: NDArray[np.float32] = (after - before).astype(np.float32)
    return durations
