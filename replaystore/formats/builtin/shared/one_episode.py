"""Rows that a source sets apart as one episode: a numbered group, an entry along an axis, a file or a subfolder."""

import fnmatch
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import numpy as np

from replaystore._nesting import is_under
from replaystore.errors import UnknownNameError
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.json_values import plain
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.segmenting.meaning import END_FLAGS, ROLES
from replaystore.formats.segmenting.names import as_list, select
from replaystore.formats.source import SourceRows, split_name

STEP_FIELDS = ("actions", "rewards", "observations")  # the first that a source has gives its number of steps


def source_keys(targets: Sequence[str], rows: SourceRows, options: ReadOptions) -> list[str]:
    """The keys that these fields or roles are read from. The user's `columns` override the format's meaning."""
    keys = []
    for target in targets:
        meaning = {path: key for path, key in rows.meaning.items() if is_under(path, target)}
        if target in options.columns:
            meaning = select(target, options.columns[target], list(rows.arrays))
        for name in options.columns:
            if name.startswith(f"{target}/"):
                meaning |= select(name, options.columns[name], list(rows.arrays))
        keys += [key for some in meaning.values() for key in as_list(some)]
    return keys


def named_keys(keys: Iterable[str], options: ReadOptions, but: Collection[str] = ()) -> set[str]:
    """Those of `keys` that the user's `columns` leave out, or choose for a target other than those in `but`."""
    known = list(keys)
    named = {key for key in known if is_dropped(key, options)}
    for target, wanted in options.columns.items():
        with suppress(UnknownNameError):
            if target not in but:
                named.update(key for some in select(target, wanted, known).values() for key in as_list(some))
    return named


def is_dropped(key: str, options: ReadOptions) -> bool:
    """Whether the user left `key` out with an empty --column."""
    dropped = [name for name, wanted in options.columns.items() if wanted is None or wanted == ""]
    return any(is_under(key, name) or fnmatch.fnmatchcase(key, name) for name in dropped)


def step_count(rows: SourceRows, options: ReadOptions) -> int:
    shapes = (rows.arrays[key].shape for key in source_keys(STEP_FIELDS, rows, options))
    return next((shape[0] for shape in shapes if shape), 0)


def is_single(array: ArrayLike) -> bool:
    return array.shape in ((), (1,)) and (lazy.is_numeric(array) or lazy.is_text(array))


def take_single_values(
    rows: SourceRows, options: ReadOptions, log: ConversionLog, known: Collection[str] = ()
) -> list[str]:
    """Take the arrays of one value as facts about the episode, and return their keys.

    In an episode of one step such an array may as well be a field, so it is taken only if it is `known` from others.
    """
    has_steps = step_count(rows, options) > 1
    keys = [key for key, array in rows.arrays.items() if is_single(array)]
    keys = [key for key in keys if has_steps or key in known or not rows.arrays[key].shape]
    return take_values(keys, rows, options, log)


def take_values(keys: Iterable[str], rows: SourceRows, options: ReadOptions, log: ConversionLog) -> list[str]:
    """Move `keys`, which describe the whole episode, to its metadata. An end flag goes to its last row instead."""
    if not (keys := list(keys)):
        return []
    steps = step_count(rows, options)
    flags = [key for key in source_keys(END_FLAGS, rows, options) if key in keys and is_single(rows.arrays[key])]
    for key in flags:
        flag = np.zeros(steps, rows.arrays[key].dtype)
        flag[-1:] = np.asarray(rows.arrays[key])
        rows.arrays[key] = flag
    kept = {*flags, *source_keys(STEP_FIELDS, rows, options), *named_keys(rows.arrays, options)}
    if not (taken := [key for key in keys if key not in kept]):
        return flags
    for key in taken:
        array = np.asarray(rows.arrays.pop(key))
        rows.metadata[key] = plain(array.item() if is_single(array) else array)
        if rows.meaning.get("split") == key:
            rows.split = split_name(str(rows.metadata[key]))
    rows.meaning = {target: key for target, key in rows.meaning.items() if key not in taken}
    log.read(keys=taken)
    log.used(taken)
    log.found(f"{listed(taken)} has one value for an episode, and is in its metadata")
    return flags + taken


def inner_flags(rows: SourceRows, options: ReadOptions) -> bool:
    """Whether an end flag is set before the last row."""
    flags = [rows.arrays[key] for key in source_keys(END_FLAGS, rows, options) if rows.arrays[key].shape]
    before_last = [lazy.lazy_slice(flag, 0, max(flag.shape[0] - 1, 0)) for flag in flags]
    return any((block == 1).any() for flag in before_last for _, block in lazy.blocks(flag))


def keep_whole(rows: SourceRows, options: ReadOptions) -> None:
    """State that the rows are one episode, unless something may cut them further."""
    has_successors = rows.successors or any(key.startswith("next_") for key in rows.arrays)
    if has_successors or options.episode_steps or source_keys(("episode", "first"), rows, options):
        return
    if not source_keys(STEP_FIELDS, rows, options):
        return
    steps = step_count(rows, options)
    observed = source_keys(["observations"], rows, options)
    has_last_observation = any(rows.arrays[key].shape[:1] == (steps + 1,) for key in observed)
    ends_once = source_keys(("terminated", "done"), rows, options) and not inner_flags(rows, options)
    if has_last_observation or ends_once or not source_keys(ROLES, rows, options):
        rows.ends = [steps]
