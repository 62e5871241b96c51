"""Flat arrays under D4RL's names, as in HDF5 files, npz files and dicts.

Row t holds an observation, the action taken there and the reward that followed. Last observations exist only in
`next_observations`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from replaystore._nesting import flatten, is_under
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared import numbered, writing
from replaystore.formats.builtin.shared.folders import source_keys
from replaystore.formats.containers.lazy import ArrayLike, slice_rows
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.meaning import ROLES
from replaystore.formats.segmenting.names import usual_meaning, usual_successors
from replaystore.formats.source import SourceRows, with_progress

_END_FLAGS = ("terminals", "timeouts")


def read_dict(source: Mapping[str, Any], options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    yield from read_arrays({key: _as_array(key, value) for key, value in flatten(source).items()}, options, log)


def read_arrays(arrays: dict[str, ArrayLike], options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    """Yield all the arrays as one run of rows, or a run for each episode if the keys are numbered."""
    has_observations = any(is_under(target, "observations") for target in usual_meaning(arrays))
    episodes = {} if has_observations else numbered.episode_keys(arrays)
    if not episodes:
        _refuse_unreadable_episodes(arrays, options, log)
        yield _source_rows(arrays, options, log)
        return
    first_episode = next(iter(episodes.values()))
    example = listed(next(iter(keys.values())) for keys in list(episodes.values())[:2])
    if numbered.are_named_in_columns(list(arrays), options):
        text = f"The numbered keys {example} and so on are features of the same steps, as --column says"
        log.assumed(text, f"If each number is an episode, name the keys without it: {listed(first_episode)}.")
        yield _source_rows(arrays, options, log)
        return

    lengths = {arrays[key].shape[:1] for keys in episodes.values() for key in keys.values()}
    has_episode_names = all(re.match(rf"{numbered.EPISODE_WORD}\d+/", key) for key in first_episode.values())
    text = f"Each number in the keys {example} and so on is an episode"
    advice = "If they are features or agents of the same steps, name them with --column observations=KEY,KEY."
    log.assumed(text, advice, quiet=has_episode_names or len(lengths - {()}) > 2, episodes=len(episodes))
    in_episodes = {key for keys in episodes.values() for key in keys.values()}
    if others := [key for key in arrays if key not in in_episodes]:
        # The ledger gets "/actions", because "actions" stands for the numbered keys there.
        log.left_out(f"{listed(others)}, which belongs to no numbered episode", keys=[f"/{key}" for key in others])
    for number, keys in with_progress(list(episodes.items())):
        rows = _source_rows({name: arrays[key] for name, key in keys.items()}, options, log)
        rows.metadata["episode"] = number
        # Unless something may cut these rows further, state that they are one episode.
        has_successors = rows.successors or any(name.startswith("next_") for name in keys)
        if not (has_successors or options.episode_steps or source_keys(ROLES, rows, options)):
            step_keys = source_keys(("actions", "rewards", "observations"), rows, options)
            rows.ends = rows.arrays[step_keys[0]].shape[:1] if step_keys else None
        yield rows


def _refuse_unreadable_episodes(arrays: dict[str, ArrayLike], options: ReadOptions, log: ConversionLog) -> None:
    """Refuse numbered keys that may be episodes, unless the user's `columns` say that they are features."""
    if not (keys := numbered.unreadable_episode_keys(arrays)):
        return
    advice = (
        "If each number is an episode, rename the keys to the form 'episode_0/observations', 'episode_0/actions', "
        "or write the episodes with rs.create and add_episode."
    )
    if not numbered.are_named_in_columns(keys, options):
        raise InvalidValueError(
            f"The keys {listed(keys, 3)} look like numbered episodes, in a layout that is not read. {advice} "
            "Only if they are features of the same steps, name them with --column observations=KEY,KEY."
        )
    log.assumed(f"The numbered keys {listed(keys, 3)} are features of the same steps, as --column says", advice)


def _as_array(key: str, value: Any) -> ArrayLike:
    if isinstance(getattr(value, "dtype", None), np.dtype) and not hasattr(value, "iloc"):
        return cast(ArrayLike, value)
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidValueError(
            f"{key!r} must be one array with a row per step, but NumPy says: {error}. "
            "Write separate episodes with rs.create and add_episodes instead."
        ) from error


def _source_rows(arrays: dict[str, ArrayLike], options: ReadOptions, log: ConversionLog) -> SourceRows:
    meaning = usual_meaning(arrays)
    if not options.columns and meaning.keys() == {"observations", "actions"}:
        shape = arrays[meaning["observations"]].shape
        action_shape = arrays[meaning["actions"]].shape
        # Arrays of shape (episodes, steps, ...) have about the same second axis.
        if len(shape) > 2 and len(action_shape) > 1 and action_shape[1] > 1 and shape[1] - action_shape[1] in (0, 1):
            log.assumed(
                f"The first axis of observations of shape {shape} counts steps, though the actions share two axes",
                "If the axes are episodes and steps, write each episode with rs.create and add_episode.",
            )
    return SourceRows(arrays, meaning, successors=usual_successors(arrays))


def export_arrays(data: Dataset, log: ConversionLog) -> Iterator[dict[str, ArrayLike]]:
    """Yield each episode with a row per step, and with `terminals`, `timeouts` and `next_observations`."""
    writing.log_lost_labels(data, log)
    writing.log_decoded(data, data.fields, log)
    states = [path for path, field in data.fields.items() if field.kind == "state"]
    lacking = writing.lacks_last_observation(data)
    if lacking.any() and not lacking.all():
        text = "next_observations, since some episodes lack their last observation. The others lose theirs"
        log.left_out(text, episodes=int((~lacking).sum()))
    with_next = [] if lacking.any() else states
    keys = _export_keys(list(data.fields), log)
    writing.check_keys([*keys.values(), *_END_FLAGS, *(f"next_{keys[path]}" for path in with_next)])
    for episode in writing.export_episodes(data, log):
        later = {f"next_{keys[path]}": slice_rows(episode.fields[path], 1, episode.steps + 1) for path in with_next}
        yield episode.step_rows(keys) | later | episode.end_flags(*_END_FLAGS)


def _export_keys(paths: list[str], log: ConversionLog) -> dict[str, str]:
    """Each field's key. A field named like a flag or an id goes to `infos`, or readers would cut episodes by it.

    >>> _export_keys(["actions", "dones", "costs"], ConversionLog())
    {'actions': 'actions', 'dones': 'infos/dones', 'costs': 'costs'}
    """
    moved = [path for path in paths if path not in _END_FLAGS and usual_meaning([path]).keys() & ROLES]
    if moved:
        log.assumed(f"Moved {listed(moved)} to 'infos', since readers would take such a name for episode borders")
    return {path: f"infos/{path}" if path in moved else path for path in paths}
