"""Arrays whose first two axes are episodes and steps, or steps and environments."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaystore import _progress
from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared import one_episode
from replaystore.formats.builtin.shared.one_episode import STEP_FIELDS, source_keys
from replaystore.formats.containers import lazy
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import AXES, ReadOptions
from replaystore.formats.segmenting.meaning import END_FLAGS
from replaystore.formats.segmenting.names import normalize
from replaystore.formats.source import SourceRows

STEPS, EPISODES_FIRST, STEPS_FIRST = AXES
_MEANINGS = {
    STEPS: "The first axis counts steps, and the second is part of a step, as for several agents",
    EPISODES_FIRST: "The first axis counts episodes, and the second their steps",
    STEPS_FIRST: "The first axis counts steps, and the second episodes or environments",
}
_LENGTH_NAMES = ("length", "lengths", "episode_length", "episode_lengths", "ep_len", "ep_lens", "traj_lengths")
_MASK_NAMES = ("mask", "masks", "valid", "valids", "filled", "attention_mask")
_MAX_METADATA_VALUES = 256  # in an array that describes an episode
_SAMPLE_ROWS = 64
_SMOOTHER = 0.5  # values count as following an axis if they change this much less along it than along the other


def split(rows: SourceRows, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    """Yield the rows of each episode, or `rows` as they are if their first axis counts steps."""
    axes = options.axes or _infer_axes(rows, options, log)
    keys = source_keys(STEP_FIELDS, rows, options)
    if axes == STEPS or not source_keys(["observations"], rows, options):
        yield rows
        return
    if flat := [key for key in keys if len(rows.arrays[key].shape) < 2]:
        shape = rows.arrays[flat[0]].shape
        raise InvalidValueError(f"--axes {axes} needs two axes, but {flat[0]!r:.80} has the shape {shape}.")
    sizes = rows.arrays[keys[0]].shape[:2]
    count, steps = sizes if axes == EPISODES_FIRST else reversed(sizes)
    log.read(rows=count * steps, keys=rows.arrays)
    by_step, by_episode, shared = _sort_arrays(rows, axes, count, steps, options, log)
    with _progress.task("Reading", count) as advance:
        for number in range(count):
            arrays = {key: np.asarray(array[number : number + 1])[0, ...] for key, array in by_step.items()}
            values = {key: np.asarray(array[number : number + 1])[0, ...] for key, array in by_episode.items()}
            episode = dataclasses.replace(rows, arrays=arrays | values | shared)
            episode.metadata = rows.metadata | {"episode" if "episode" not in rows.metadata else "entry": number}
            episode.meaning = {target: key for target, key in rows.meaning.items() if key in episode.arrays}
            _remove_padding(episode, list(by_step), steps, options, log)
            one_episode.take_values([*values, *shared], episode, options, log)
            _allow_resets(episode, list(by_step), options, log)
            one_episode.keep_whole(episode, options)
            yield episode
            advance(1)


def _infer_axes(rows: SourceRows, options: ReadOptions, log: ConversionLog) -> str:
    """Rewards and flags have one value a step, so they show whether there are two axes. The data shows their order."""
    targets = ("rewards", *END_FLAGS)
    elsewhere = one_episode.named_keys(rows.arrays, options, but=targets)
    scalars = [rows.arrays[key].shape for key in source_keys(targets, rows, options) if key not in elsewhere]
    actions = [rows.arrays[key].shape for key in source_keys(["actions"], rows, options)]
    observed = source_keys(["observations"], rows, options)
    if not (observed and (shapes := actions + scalars[:1])) or any(len(shape) < 2 for shape in shapes):
        return STEPS
    sizes = shapes[0][:2]
    extra = {tuple(np.subtract((*rows.arrays[key].shape, -1, -1)[:2], sizes).tolist()) for key in observed}
    if sizes[1] < 2 or any(shape[:2] != sizes for shape in shapes) or not extra <= {(0, 0), (0, 1), (1, 0)}:
        return STEPS
    if not scalars and any(len(rows.arrays[key].shape) < 3 for key in observed):
        return STEPS

    def assume(axes: str, other: str, quiet: bool) -> str:
        text = f"{_MEANINGS[axes]}, in observations of shape {rows.arrays[observed[0]].shape}"
        log.assumed(text, f"If not, use --axes {other}.", quiet=quiet)
        return axes

    if not scalars and len(actions[0]) == 2:  # vectors that happen to be as long as the observations' second axis
        return assume(STEPS, EPISODES_FIRST, quiet=False)
    proven = 1 if (0, 1) in extra else 0 if (1, 0) in extra else _axis_of_successors(rows, observed[0])
    likely = _axis_of_smallest_changes(rows.arrays[observed[0]]) if proven is None else proven
    if likely is None:
        likely = _axis_of_flags(rows, options)
    if likely == 1:
        return assume(EPISODES_FIRST, STEPS_FIRST if scalars else STEPS, quiet=bool(scalars) or proven == 1)
    if not scalars and likely == 0:
        return assume(STEPS, STEPS_FIRST, quiet=False)
    if scalars and proven == 0:
        return assume(STEPS_FIRST, EPISODES_FIRST, quiet=False)
    if scalars and likely is None:
        return assume(EPISODES_FIRST, STEPS_FIRST, quiet=False)
    choices = (STEPS_FIRST, EPISODES_FIRST) if scalars else AXES
    commands = "\n".join(f"{_MEANINGS[axes]}:\n  replaystore convert SOURCE STORE --axes {axes}" for axes in choices)
    raise InvalidValueError(
        f"The arrays share their first two axes, of sizes {sizes}, and nothing says what those count. Choose:\n"
        f"{commands}\nIn Python: axes={choices[1]!r}"
    )


def _sample(array: ArrayLike) -> NDArray[Any]:
    return np.asarray(array[: min(max(lazy.block_rows(array), 2), _SAMPLE_ROWS)])


def _axis_of_successors(rows: SourceRows, key: str) -> int | None:
    """The axis along which most next observations are the observations that follow."""
    later = rows.arrays.get(rows.successors.get(key, f"next_{key}"))
    if later is None or later.shape != rows.arrays[key].shape:
        return None
    now = _sample(rows.arrays[key])
    then = np.asarray(later[: len(now)])
    features = tuple(range(2, now.ndim))
    matches = [(now[1:] == then[:-1]).all(features), (now[:, 1:] == then[:, :-1]).all(features)]
    axes = [axis for axis, match in enumerate(matches) if 2 * match.sum() > match.size]
    return axes[0] if len(axes) == 1 else None


def _axis_of_smallest_changes(observations: ArrayLike) -> int | None:
    if observations.shape[0] < 2:
        return 1
    if not lazy.is_numeric(observations):
        return None
    values = _sample(observations)[:, :_SAMPLE_ROWS].astype(np.float64)
    values[~np.isfinite(values)] = 0
    first, second = (np.abs(np.diff(values, axis=axis)).mean() for axis in (0, 1))
    return 0 if first < _SMOOTHER * second else 1 if second < _SMOOTHER * first else None


def _axis_of_flags(rows: SourceRows, options: ReadOptions) -> int | None:
    """The axis at whose end all the end flags lie."""
    axes = set()
    for key in source_keys(END_FLAGS, rows, options):
        flag = rows.arrays[key]
        for start, block in lazy.blocks(flag) if len(flag.shape) > 1 else ():
            first, second, *_ = np.nonzero(block == 1)
            axes |= {0} if (second < flag.shape[1] - 1).any() else set()
            axes |= {1} if (start + first < flag.shape[0] - 1).any() else set()
    return axes.pop() if len(axes) == 1 else None


def _sort_arrays(
    rows: SourceRows, axes: str, count: int, steps: int, options: ReadOptions, log: ConversionLog
) -> tuple[dict[str, ArrayLike], dict[str, ArrayLike], dict[str, ArrayLike]]:
    """The arrays with a value for each step and those with one for each episode, episodes first; and single values."""
    by_step: dict[str, ArrayLike] = {}
    by_episode: dict[str, ArrayLike] = {}
    shared: dict[str, ArrayLike] = {}
    needed = source_keys((*STEP_FIELDS, *END_FLAGS), rows, options)
    for key, array in rows.arrays.items():
        sizes = array.shape[:2] if axes == EPISODES_FIRST else array.shape[1::-1]
        if sizes in ((count, steps), (count, steps + 1)):
            by_step[key] = lazy.read_ahead(array) if axes == EPISODES_FIRST else lazy.spooled(array).swapaxes(0, 1)
        elif array.shape[:1] == (count,) and math.prod(array.shape[1:]) <= _MAX_METADATA_VALUES:
            by_episode[key] = lazy.read_ahead(array)
        elif array.shape in ((steps,), (steps + 1,)):
            log.found(f"{key!r:.80} has a value for each step, which all episodes share")
            by_step[key] = np.broadcast_to(array[:], (count, *array.shape))
        elif one_episode.is_single(array):
            shared[key] = np.asarray(array)
        elif key in needed:
            raise InvalidValueError(
                f"There are {count:,} episodes of {steps:,} steps, but {key!r:.80} has the shape {array.shape}."
            )
        else:
            text = f"{key!r:.80}, which has a value neither for each step nor for each episode"
            log.left_out(text, keys=[key], quiet=one_episode.is_dropped(key, options))
    return by_step, by_episode, shared


def _remove_padding(rows: SourceRows, keys: list[str], steps: int, options: ReadOptions, log: ConversionLog) -> None:
    """Cut the arrays `keys` to the episode's stated length, or before rows of zeros or NaN that follow its end."""
    arrays = {key: np.asarray(array) for key, array in rows.arrays.items()}
    stated = [key for key in arrays if normalize(key) in _LENGTH_NAMES and key not in keys and arrays[key].size == 1]
    if stated and not one_episode.is_dropped(stated[0], options):
        length = arrays[stated[0]].item()
        if length not in range(steps + 1):
            raise InvalidValueError(
                f"{stated[0]!r} is {length!r:.40} for an episode with room for {steps:,} steps. "
                f"If it is no count of steps, leave it out with --column {stated[0]}="
            )
        text = f"The padding after the steps that {stated[0]!r} counts"
        advice = f"If it is no count of steps, use --column {stated[0]}="
    else:
        main = [key for key in source_keys(STEP_FIELDS, rows, options) if key in keys and lazy.is_numeric(arrays[key])]
        values = [arrays[key][len(arrays[key]) - steps :] for key in main]
        has_value = [((some != 0) & (some == some)).any(tuple(range(1, some.ndim))) for some in values]
        if not values or (length := len(np.trim_zeros(np.any(has_value, axis=0), "b"))) == steps:
            return
        flags = [arrays[key] for key in source_keys(END_FLAGS, rows, options) if key in keys]
        masks = [arrays[key] for key in keys if normalize(key) in _MASK_NAMES]
        follows_end = any((flag[length - 1 : length] == 1).any() for flag in flags)
        is_masked = any(mask[:length].all() and not mask[length:steps].any() for mask in masks)
        if not (follows_end or is_masked or any(np.isnan(some[length:]).all() for some in values)):
            if any(some.dtype.kind == "f" and some[0].size > 1 for some in values):
                text = "Episodes end in steps whose values are all zero, like padding. They are stored"
                log.warn(text, "If they are padding, add an array 'lengths' with each episode's steps.", episodes=1)
            return
        text = "The padding of zeros or NaN after an episode's end"
        advice = ""
    if padding := steps - int(length):
        rows.arrays |= {key: arrays[key][:-padding] for key in keys}
        log.left_out(text, advice, quiet=True, rows=padding)


def _allow_resets(rows: SourceRows, keys: list[str], options: ReadOptions, log: ConversionLog) -> None:
    """A vector environment starts a new episode after each end flag. Then the extra observation fits none of them."""
    steps = one_episode.step_count(rows, options)
    longer = [key for key in keys if rows.arrays[key].shape[0] > steps]
    if longer and one_episode.inner_flags(rows, options):
        rows.arrays |= {key: rows.arrays[key][:steps] for key in longer}
        log.left_out(f"The last value of {listed(longer, 3)}, where end flags cut its steps into episodes", values=1)
