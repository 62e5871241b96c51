"""Flat arrays under the usual names: D4RL and DSRL files, plain npz files, and dicts.

Row t holds an observation, the action taken there and the reward that followed. Last observations exist only in
`next_observations`.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaystore._nesting import flatten, is_under
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin import numbered
from replaystore.formats.builtin.folders import source_keys
from replaystore.formats.containers import hdf5, media, npz
from replaystore.formats.containers.lazy import Array, Lazy
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.columns import ROLES
from replaystore.formats.segmenting.names import usual_meaning, usual_successors
from replaystore.formats.source import SourceRows, counting


def d4rl(path: Path, options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    with hdf5.opened(path) as file:
        arrays = hdf5.arrays(file, notes)
        if described := [key for key in arrays if is_under(key, "metadata")]:
            notes.left_out("'metadata', which describes the policy and not the steps", keys=described, quiet=True)
        if len(file.attrs):
            notes.left_out(f"The file's attributes {listed(file.attrs)}, which describe no step", quiet=True)
        arrays = {key: array for key, array in arrays.items() if key not in described}
        is_aloha = "compress" in file.attrs or "compress_len" in arrays
        if "compress_len" in arrays and any(map(media.holds_encoded_pictures, arrays.values())):
            notes.left_out("'compress_len', which only gives the pictures' sizes", keys=["compress_len"], quiet=True)
            del arrays["compress_len"]
        if options.videos:
            encoded = [key for key, array in arrays.items() if media.holds_encoded_pictures(array)]
            arrays |= {key: _decoded(path, key, arrays[key], is_aloha, notes) for key in encoded}
        yield from _split(arrays, options, notes)


def _decoded(path: Path, key: str, encoded: Array, is_aloha: bool, notes: ConversionLog) -> Array:
    """ALOHA hands its RGB frames to OpenCV, which takes them for BGR. So red and blue are swapped in the JPEG files."""
    pictures = media.pictures(path, encoded)
    notes.found(f"{key!r:.80} was stored as JPEG or PNG, and is decoded")
    if not (is_aloha and pictures.shape[3:] == (3,)):
        return pictures
    text = "As in ALOHA, the pictures were encoded with OpenCV, and have the channel order that cv2.imdecode gives"
    notes.assumed(text, "If red and blue look swapped, reverse the last axis with rs.transform.")
    return Lazy(pictures.shape, pictures.dtype, lambda start, stop: pictures[start:stop][..., ::-1])


def plain_npz(path: Path, options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    with npz.opened(path, notes) as arrays:
        yield from _split(arrays, options, notes)


def in_memory(source: Mapping[str, Any], options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    yield from _split({key: _array(key, value) for key, value in flatten(source).items()}, options, notes)


def _split(arrays: dict[str, Array], options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    """All the arrays as one run of rows, or one for each number in their keys."""
    episodes = {} if _observation_keys(arrays) else numbered.episode_keys(arrays)
    if not episodes:
        _refuse_unreadable_episodes(arrays, options, notes)
        yield _rows(arrays, options, notes)
        return
    first = next(iter(episodes.values()))
    example = listed(next(iter(keys.values())) for keys in list(episodes.values())[:2])
    if numbered.are_asked_by_number(list(arrays), options):
        text = f"The numbered keys {example} and so on are features of the same steps, as --column says"
        notes.assumed(text, f"If each number is an episode, name the keys without it: {listed(first)}.")
        yield _rows(arrays, options, notes)
        return

    lengths = {arrays[key].shape[:1] for keys in episodes.values() for key in keys.values()}
    is_named_so = all(re.match(rf"{numbered.EPISODE_WORD}\d+/", key) for key in first.values())
    text = f"Each number in the keys {example} and so on is an episode"
    advice = "If they are features or agents of the same steps, name them with --column observations=KEY,KEY."
    notes.assumed(text, advice, quiet=is_named_so or len(lengths - {()}) > 2, episodes=len(episodes))
    in_episodes = {key for keys in episodes.values() for key in keys.values()}
    if others := [key for key in arrays if key not in in_episodes]:
        # The ledger gets "/actions", because "actions" stands for the numbered keys there.
        notes.left_out(f"{listed(others)}, which belongs to no numbered episode", keys=[f"/{key}" for key in others])
    for number, keys in counting(list(episodes.items())):
        rows = _rows({name: arrays[key] for name, key in keys.items()}, options, notes)
        rows.metadata["episode"] = number
        has_successors = rows.successors or any(name.startswith("next_") for name in keys)
        if not (has_successors or options.episode_steps or source_keys(ROLES, rows, options)):
            step_keys = source_keys(("actions", "rewards", "observations"), rows, options)
            rows.ends = rows.arrays[step_keys[0]].shape[:1] if step_keys else None
        yield rows


def _refuse_unreadable_episodes(arrays: dict[str, Array], options: ReadOptions, notes: ConversionLog) -> None:
    """Refuse numbered keys that may be episodes, unless the user's `columns` say that they are features."""
    if not (keys := numbered.unreadable_episode_keys(arrays)):
        return
    advice = (
        "If each number is an episode, rename the keys to the form 'episode_0/observations', 'episode_0/actions', "
        "or write the episodes with rs.create and add_episode."
    )
    if not numbered.are_asked_by_number(keys, options):
        raise InvalidValueError(
            f"The keys {listed(keys, 3)} look like numbered episodes, in a layout that is not read. {advice} "
            "Only if they are features of the same steps, name them with --column observations=KEY,KEY."
        )
    notes.assumed(f"The numbered keys {listed(keys, 3)} are features of the same steps, as --column says", advice)


def _observation_keys(arrays: dict[str, Array]) -> list[str]:
    return [key for target, key in usual_meaning(arrays).items() if is_under(target, "observations")]


def _array(key: str, value: Any) -> Array:
    if isinstance(getattr(value, "dtype", None), np.dtype) and not hasattr(value, "iloc"):
        array: Array = value
        return array
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidValueError(
            f"{key!r} must be one array with a row per step, but NumPy says: {error}. "
            "Write separate episodes with rs.create and add_episodes instead."
        ) from error


def _rows(arrays: dict[str, Array], options: ReadOptions, notes: ConversionLog) -> SourceRows:
    meaning = usual_meaning(arrays)
    if not options.columns and meaning.keys() == {"observations", "actions"}:
        seen = arrays[meaning["observations"]].shape
        acted = arrays[meaning["actions"]].shape
        if len(seen) > 2 and len(acted) > 1 and acted[1] > 1 and seen[1] - acted[1] in (0, 1):
            text = (
                f"The first axis of the observations, of shape {seen}, counts steps, though the actions share two axes"
            )
            notes.assumed(
                text, "If the axes are episodes and steps, write each episode with rs.create and add_episode."
            )
    return SourceRows(arrays, meaning, successors=usual_successors(arrays))
