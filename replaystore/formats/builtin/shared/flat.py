"""Flat arrays under D4RL's names, as in HDF5 files, npz files and dicts.

Row t holds an observation, the action taken there and the reward that followed. Last observations exist only in
`next_observations`.
"""

import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, cast

import numpy as np

from replaystore._nesting import flatten, is_under
from replaystore.dataset import Dataset
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared import numbered, one_episode, stacked, writing
from replaystore.formats.containers.lazy import ArrayLike, slice_rows
from replaystore.formats.json_values import with_label
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.meaning import ROLES
from replaystore.formats.segmenting.names import usual_meaning, usual_successors
from replaystore.formats.source import SourceRows, with_progress

_END_FLAGS = ("terminals", "timeouts")


def read_dict(source: Mapping[str, Any], options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    yield from read_arrays({key: _as_array(key, value) for key, value in flatten(source).items()}, options, log)


def read_arrays(
    arrays: dict[str, ArrayLike],
    options: ReadOptions,
    log: ConversionLog,
    describe: Callable[[str], dict[str, Any]] = lambda group: {},
    meaning_of: Callable[[Collection[str]], dict[str, str]] = usual_meaning,
) -> Iterator[SourceRows]:
    """Yield all the arrays as one run of rows, or a run for each episode if the keys or an axis number episodes.

    `describe` gives the metadata of a group that is an episode, and `meaning_of` what keys mean by their names.
    """

    def source_rows(some: dict[str, ArrayLike]) -> SourceRows:
        return SourceRows(some, meaning_of(some), successors=usual_successors(some))

    has_observations = any(is_under(target, "observations") for target in meaning_of(arrays))
    if not (episodes := _numbered_episodes(arrays, has_observations, options, log)):
        yield from stacked.split(source_rows(arrays), options, log)
        return

    in_episodes = {key for keys in episodes.values() for key in keys.values()}
    shared = {key: array for key, array in arrays.items() if key not in in_episodes and one_episode.is_single(array)}
    if others := [key for key in arrays if key not in in_episodes and key not in shared]:
        # The ledger gets "/actions", because "actions" stands for the numbered keys there.
        log.left_out(f"{listed(others)}, which belongs to no numbered episode", keys=[f"/{key}" for key in others])
    by_step = {name for keys in episodes.values() for name, key in keys.items() if arrays[key].shape not in ((), (1,))}
    for number, keys in with_progress(list(episodes.items())):
        rows = source_rows(shared | {name: arrays[key] for name, key in keys.items()})
        group = posixpath.commonpath([posixpath.dirname(key).lstrip("/") for key in keys.values()])
        rows.metadata = with_label(describe(group) if any(map(str.isdigit, group)) else {}, "episode", number)
        if options.axes not in (None, stacked.STEPS):
            yield from stacked.split(rows, options, log)
            continue
        one_episode.take_single_values(rows, options, log, rows.arrays.keys() - by_step if by_step else ())
        one_episode.keep_whole(rows, options)
        yield rows


def _numbered_episodes(
    arrays: dict[str, ArrayLike], has_observations: bool, options: ReadOptions, log: ConversionLog
) -> dict[int, dict[str, str]]:
    """Each episode's number -> its keys without the number -> the keys. Empty if numbers are not episodes."""
    episodes = {} if has_observations else numbered.episode_keys(arrays)
    candidates = list(arrays)
    if not episodes:
        only_episode = [] if has_observations else list(filter(numbered.names_episode, arrays))
        if not (candidates := numbered.possible_episode_keys(arrays) or only_episode):
            return {}
        episodes = numbered.episode_keys_around(arrays, candidates[0])
    first_episode = next(iter(episodes.values()), {})
    example = listed([next(iter(keys.values())) for keys in episodes.values()][:2] or candidates[:2])
    has_episode_names = bool(episodes) and all(map(numbered.names_episode, first_episode.values()))
    is_named_as_episodes = has_episode_names and numbered.are_named_in_columns(list(first_episode), options)
    if numbered.are_named_in_columns(candidates, options) and not is_named_as_episodes:
        text = f"The numbered keys {example} and so on are features of the same steps, as --column says"
        advice = f"If each number is an episode, name the keys without it: {listed(first_episode)}." if episodes else ""
        log.assumed(text, advice, quiet=len(episodes) == 1)
        return {}
    if not episodes:
        raise InvalidValueError(
            f"The keys {example} look like numbered episodes, in a layout that is not read. If they are, rename them "
            "to the form 'episode_0/observations'. If they are features of the same steps, name them with "
            "--column observations=KEY,KEY."
        )
    lengths = {arrays[key].shape[:1] for keys in episodes.values() for key in keys.values()}
    text = f"Each number in the keys {example} and so on is an episode"
    advice = "If they are features or agents of the same steps, name them with --column observations=KEY,KEY."
    log.assumed(text, advice, quiet=has_episode_names or len(lengths - {(), (1,)}) > 2, episodes=len(episodes))
    return episodes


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
