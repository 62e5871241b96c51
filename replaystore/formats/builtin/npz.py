"""The npz files of OGBench, Dreamer and ExORL, Stable-Baselines and imitation."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.folders import listing
from replaystore.formats.containers import files, lazy, npz
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import SourceDataset, SourceRows, counting

_OGBENCH = {"observations", "actions", "terminals"}


def dialect(keys: Collection[str]) -> str:
    if _OGBENCH <= set(keys) <= _OGBENCH | {"valids", "qpos", "qvel", "button_states"}:
        return "ogbench"
    if {"obs", "actions", "episode_starts"} <= set(keys):
        return "stable_baselines"
    if {"obs", "acts", "indices"} <= set(keys):
        return "imitation"
    if {"action", "reward"} <= set(keys) and not {"is_first", "discount"}.isdisjoint(keys):
        return "dreamer"
    return "npz"


def read_ogbench(path: Path, options: ReadOptions, notes: ConversionLog) -> SourceDataset:
    """`NAME.npz` is the train split, and `NAME-val.npz` beside it the val split."""
    paths = listing(path, "npz", notes)
    if path.is_file() and (val := files.inside(path.parent, f"{path.stem}-val.npz")).is_file():
        notes.found(f"The val split in {val.name!r}")
        paths.append(val)
    paths.sort(key=lambda path: path.stem.endswith("-val"))
    has_val = paths[-1].stem.endswith("-val") and len(paths) > 1
    splits = [("val" if path.stem.endswith("-val") else "train") if has_val else None for path in paths]
    return SourceDataset([partial(_ogbench, path, split) for path, split in zip(paths, splits, strict=True)])


def _ogbench(path: Path, split: str | None, options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    """An episode takes T+1 rows, and `terminals` marks the last. It does not say that the task ended."""
    with npz.opened(path, notes) as arrays:
        notes.read(rows=arrays["actions"].shape[0], keys=arrays)
        is_certain = split is not None or len(arrays) > len(_OGBENCH)  # three usual names may be anybody's
        if (valids := arrays.pop("valids", None)) is not None:  # saved after compact loading, which doubles the flags
            arrays["terminals"] = lazy.Lazy(valids.shape, bool, lambda start, stop: valids[start:stop] == 0)
            notes.used(["valids"])
        if options.alignment is None:
            text = "As in OGBench, a flagged row holds the last observation, and its action leads nowhere"
            advice = "If it is a step like the others, use --alignment steps. --alignment closing-row confirms it."
            notes.assumed(text, advice, quiet=is_certain)
        meaning = {"observations": "observations", "actions": "actions", "done": "terminals"}
        yield SourceRows(arrays, meaning, alignment="closing-row", terminals="truncated", split=split)


def dreamer(path: Path, options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    """One episode of T+1 rows, each with the action and the reward that led to its observation."""
    with npz.opened(path, notes) as arrays:
        count = arrays["action"].shape[0]
        notes.read(rows=count, keys=arrays)
        flags = {key: np.ravel(arrays.pop(key)[:]) for key in ("is_first", "is_last", "done") if key in arrays}
        notes.used(flags)
        inner = [flag[1:] if key == "is_first" else flag[1:-1] for key, flag in flags.items()]
        if "stepid" in arrays or any(flag.any() for flag in inner):
            raise InvalidValueError(
                f"{path} holds a stretch of several episodes, as DreamerV3's replay chunks do, and only one episode "
                "a file is read. Join the chunks of each environment in order, and convert them with "
                "--format npz --alignment late-rewards."
            )
        if options.alignment is None and (np.any(arrays["action"][:1]) or np.any(arrays["reward"][:1])):
            text = "As in Dreamer, a row holds the action and reward that led to it, but the first row's are not zero"
            advice = "They were left out. If a row holds the action taken there, use --alignment steps."
            notes.warn(text, advice, episodes=1)
        meaning: dict[str, Any] = {"actions": "action", "rewards": "reward"}
        if "discount" in arrays:
            discounts = np.ravel(arrays["discount"][:])
            arrays.setdefault("is_terminal", (discounts == 0) & (np.arange(count) > 0))
            if np.isin(discounts, (0, 1)).all():
                del arrays["discount"]
                notes.used(["discount"])
        if "is_terminal" in arrays:
            meaning["terminated"] = "is_terminal"
        if "observation" in arrays or "semantic" in arrays:  # ExORL and Crafter, whose other keys the agent never saw
            meaning["observations"] = "observation" if "observation" in arrays else "image"
        else:
            seen = [key for key in arrays if key not in (*meaning.values(), "discount") and not key.startswith("log")]
            meaning |= {f"observations/{key}": key for key in seen}
        yield SourceRows(arrays, meaning, others="infos", ends=[count], alignment="opening-row", sure=True)


def stable_baselines(path: Path, options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    """Flat rows, with a flag on the first of each episode."""
    with npz.opened(path, notes) as arrays:
        if lazy.is_text(arrays["obs"]):
            raise InvalidValueError(
                f"The observations in {path} are the names of image files, which are not followed. "
                "Load the pictures yourself, and pass the arrays to convert as a dict."
            )
        notes.read(rows=arrays["episode_starts"].shape[0], keys=arrays)
        if arrays.pop("episode_returns", None) is not None:
            text = "'episode_returns', which has one number for each episode"
            notes.left_out(text, keys=["episode_returns"], quiet="rewards" in arrays)
        if arrays["actions"].dtype.kind in "iu":
            arrays["actions"] = lazy.squeezed(arrays["actions"])
        meaning = {"observations": "obs", "actions": "actions", "rewards": "rewards", "first": "episode_starts"}
        yield SourceRows(arrays, {target: key for target, key in meaning.items() if key in arrays})


def imitation(path: Path, options: ReadOptions, notes: ConversionLog) -> Iterator[SourceRows]:
    """`indices` cuts the actions. Each episode has an observation more, so the k-th cut in those is k rows later."""
    with npz.opened(path, notes) as arrays:
        bounds = [0, *np.asarray(arrays["indices"][:], np.int64).tolist(), arrays["acts"].shape[0]]
        if min(np.diff(bounds)) < 0 or arrays["obs"].shape[0] != bounds[-1] + len(bounds) - 1:
            raise files.damaged(path, "its 'indices' do not fit its 'obs' and 'acts'")
        finished = arrays["terminal"][:] if "terminal" in arrays else np.ones(len(bounds) - 1, bool)
        steps = {target: key for target, key in (("actions", "acts"), ("rewards", "rews")) if key in arrays}
        notes.read(rows=arrays["acts"].shape[0], keys=arrays)
        notes.used(["indices"])
        if others := [key for key in arrays if key not in ("obs", "indices", "terminal", *steps.values())]:
            notes.left_out(f"{listed(others)}, which is no part of imitation's layout", keys=others)
        for number in counting(range(len(bounds) - 1)):
            start, stop = bounds[number : number + 2]
            episode = {key: lazy.piece(arrays[key], start, stop) for key in steps.values()}
            episode["obs"] = lazy.piece(arrays["obs"], start + number, stop + number + 1)
            episode["terminal"] = (np.arange(start, stop) == stop - 1) & bool(finished[number])
            meaning = {"observations": "obs", **steps, "done": "terminal"}
            yield SourceRows(episode, meaning, ends=[stop - start], terminals="truncated")
