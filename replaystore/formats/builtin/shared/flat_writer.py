"""Prepares flat arrays for HDF5 and npz exports, with D4RL's `terminals`, `timeouts` and `next_observations`."""

from collections.abc import Iterator

from replaystore.dataset import Dataset
from replaystore.formats.builtin.shared.writing import (
    check_keys,
    export_episodes,
    lacks_last_observation,
    log_lost_labels,
    slice_rows,
)
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.segmenting.meaning import ROLES
from replaystore.formats.segmenting.names import usual_meaning

_END_FLAGS = ("terminals", "timeouts")


def flat_episodes(data: Dataset, log: ConversionLog) -> Iterator[dict[str, ArrayLike]]:
    log_lost_labels(data, log)
    states = [path for path, field in data.fields.items() if field.kind == "state"]
    lacking = lacks_last_observation(data)
    if lacking.any() and not lacking.all():
        text = "next_observations, since some episodes lack their last observation. The others lose theirs"
        log.left_out(text, episodes=int((~lacking).sum()))
    with_next = [] if lacking.any() else states
    keys = _export_keys(list(data.fields), log)
    check_keys([*keys.values(), *_END_FLAGS, *(f"next_{keys[path]}" for path in with_next)])
    for episode in export_episodes(data, log):
        block = {keys[path]: slice_rows(rows, 0, episode.steps) for path, rows in episode.fields.items()}
        block |= {f"next_{keys[path]}": slice_rows(episode.fields[path], 1, episode.steps + 1) for path in with_next}
        yield block | {"terminals": episode.end_flags(terminated=True), "timeouts": episode.end_flags(terminated=False)}


def _export_keys(paths: list[str], log: ConversionLog) -> dict[str, str]:
    """Each field's key. A field named like a flag or an id goes to `infos`, or readers would cut episodes by it.

    >>> _export_keys(["actions", "dones", "costs"], ConversionLog())
    {'actions': 'actions', 'dones': 'infos/dones', 'costs': 'costs'}
    """
    moved = [path for path in paths if path not in _END_FLAGS and usual_meaning([path]).keys() & ROLES]
    if moved:
        log.assumed(f"Moved {listed(moved)} to 'infos', since readers would take such a name for episode borders")
    return {path: f"infos/{path}" if path in moved else path for path in paths}
