"""The npz files of Dreamer, ExORL and Crafter. An episode of T steps has T+1 rows.

Most hold one episode in each file, and a row has the action and the reward that led to its observation. DreamerV3
writes chunks instead, each of which names the next. Their episodes run across files and start at `is_first`, and a
row has the action taken there and the reward that led there.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared import folders
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import files, lazy, npz
from replaystore.formats.containers.lazy import ArrayLike
from replaystore.formats.log import ConversionLog, listed
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import SourceDataset, SourceRows, split_into_parts, with_progress

_CHUNK_NAME = re.compile(r"[0-9]{8}T[0-9]{6}\w*-(?P<id>\w+)-(?P<successor>\w+)-(?P<rows>[0-9]{1,9})")
_FLAGS = ("is_first", "is_last", "done")
_BOOKKEEPING = ("stepid", "id", "reset")  # of a chunk
_AGENT_STATE = re.compile(r"(enc|dyn|dec)/.*|deter|stoch")


class _Chunk(NamedTuple):
    path: Path
    successor: str
    rows: int | None  # early releases save a whole chunk even if only this many rows are filled


def detect(probe: Probe) -> bool:
    return {"action", "reward"} <= probe.npz_keys and not probe.npz_keys.isdisjoint({"is_first", "discount"})


def read(path: Path, options: ReadOptions, log: ConversionLog) -> SourceDataset:
    paths = folders.data_files(path, "npz") if path.is_dir() else [path]
    matches = {file: match for file in paths if (match := _CHUNK_NAME.fullmatch(file.stem))}
    if not paths or len(matches) < len(paths) or "is_first" not in npz.keys(paths[0]):
        return folders.read_files(_read_file, "npz", path, options, log)
    chunks: dict[str, _Chunk] = {}
    for file, match in sorted(matches.items(), key=lambda item: (int(item[1]["rows"]), item[1]["successor"])):
        if match["id"] in chunks:
            log.left_out("Earlier copies of a chunk, saved before it was full", quiet=True, files=1)
        chunks[match["id"]] = _Chunk(file, match["successor"], int(match["rows"]))
    chains = _chains(path, chunks)
    log.found("DreamerV3's chunks, joined as their names say", chunks=len(chunks), streams=len(chains))
    return SourceDataset(split_into_parts(_read_chains, chains, sum(file.stat().st_size for file in paths)))


def _chains(folder: Path, chunks: dict[str, _Chunk]) -> list[list[_Chunk]]:
    """The chunks of each environment, in order."""
    successors = {chunk.successor for chunk in chunks.values()}
    remaining = dict(chunks)
    chains = []
    for name in sorted(chunks.keys() - successors, key=lambda name: chunks[name].path):
        chain = [remaining.pop(name)]
        while chain[-1].successor in remaining:
            chain.append(remaining.pop(chain[-1].successor))
        chains.append(chain)
    if remaining:
        raise files.damaged_error(folder, "the names of its chunks lead in a circle")
    return chains


def _read_chains(chains: Sequence[list[_Chunk]], options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    for chain in chains:
        yield from _read_chain(chain, log)


def _read_chain(chain: list[_Chunk], log: ConversionLog) -> Iterator[SourceRows]:
    """Yield each episode. Only the chunks that it lies in are open."""
    pieces: list[dict[str, ArrayLike]] = []  # of the episode so far
    first_path = chain[0].path
    with ExitStack() as earlier:
        for path, _, filled in with_progress(chain):
            with ExitStack() as current:
                arrays = current.enter_context(npz.opened(path, log))
                count = _row_count(path, arrays, filled, log)
                if pieces and (differing := arrays.keys() ^ pieces[0].keys()):
                    raise files.damaged_error(path, f"it differs from the chunk before in {listed(sorted(differing))}")
                starts = np.flatnonzero(arrays["is_first"][:count]).tolist()
                for start, stop in zip([0, *starts], [*starts, count], strict=True):
                    if start == stop:
                        continue
                    if pieces and arrays["is_first"][start : start + 1].any():
                        yield _chunk_episode(pieces, first_path, log)
                        earlier.close()
                        pieces = []
                        first_path = path
                    pieces.append({key: lazy.lazy_slice(array, start, stop) for key, array in arrays.items()})
                earlier.push(current.pop_all())
        if pieces:
            yield _chunk_episode(pieces, first_path, log)


def _row_count(path: Path, arrays: dict[str, ArrayLike], filled: int | None, log: ConversionLog) -> int:
    saved = arrays["action"].shape[0]
    count = saved if filled is None else filled
    if count > saved or any(array.shape[:1] != (saved,) for array in arrays.values()):
        raise files.damaged_error(path, f"not all its arrays have {count:,} rows")
    log.read(rows=saved, keys=arrays)
    if count < saved:
        log.left_out("The part of a chunk that was never filled", quiet=True, rows=saved - count)
    return count


def _chunk_episode(pieces: list[dict[str, ArrayLike]], path: Path, log: ConversionLog) -> SourceRows:
    arrays = {key: lazy.join([piece[key] for piece in pieces]) for key in pieces[0]}
    flags = _take_flags(arrays, log)
    if unused := [key for key in _BOOKKEEPING if key in arrays]:
        log.left_out(f"{listed(unused)}, which only the replay buffer needs", keys=unused, quiet=True)
    rows = _source_rows({key: array for key, array in arrays.items() if key not in unused}, log)
    rows.alignment = "late-rewards"
    rows.metadata["file"] = path.name
    rows.resumed = not flags["is_first"][0]
    if rows.resumed:
        log.warn("An episode's start is in a chunk that is not there. The rest of it is stored", episodes=1)
    if "is_last" in flags and not flags["is_last"][-1]:
        log.found("Episodes that were not finished, and are stored as truncated", episodes=1)
    return rows


def _read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with npz.opened(path, log) as arrays:
        count = arrays["action"].shape[0]
        keys = list(arrays)
        flags = _take_flags(arrays, log)
        if arrays["reward"].shape[1:] not in ((), (1,)):
            raise InvalidValueError(
                f"{path} has several rewards in a row. If its axes are episodes and steps, use --format npz."
            )
        has_several = any((flag[1:] if key == "is_first" else flag[1:-1]).any() for key, flag in flags.items())
        if "is_first" in flags and ("stepid" in arrays or (has_several and options.alignment)):
            yield from _read_chain([_Chunk(path, "", None)], log)
            return
        if has_several:
            flag = "" if "is_first" in flags else " --format npz"
            raise InvalidValueError(
                f"{path} holds several episodes, but is not named as DreamerV3 names its chunks. Choose:\n"
                "A row holds the action taken there, as in DreamerV3:\n"
                f"  replaystore convert SOURCE STORE --alignment late-rewards{flag}\n"
                "A row holds the action that led there, as in DreamerV2:\n"
                f"  replaystore convert SOURCE STORE --alignment opening-row{flag}"
            )
        log.read(rows=count, keys=keys)
        if options.alignment is None and (np.any(arrays["action"][:1]) or np.any(arrays["reward"][:1])):
            text = "As in Dreamer, a row holds the action and reward that led to it, but the first row's are not zero"
            advice = "They were left out. If a row holds the action taken there, use --alignment steps."
            log.warn(text, advice, episodes=1)
        yield _source_rows(arrays, log)


def _take_flags(arrays: dict[str, ArrayLike], log: ConversionLog) -> dict[str, Any]:
    flags = {key: np.ravel(arrays.pop(key)[:]) for key in _FLAGS if key in arrays}
    log.used(flags)
    return flags


def _source_rows(arrays: dict[str, ArrayLike], log: ConversionLog) -> SourceRows:
    """The meaning of one episode's keys."""
    count = arrays["action"].shape[0]
    meaning: dict[str, Any] = {"actions": "action", "rewards": "reward"}
    if "discount" in arrays:
        discounts = np.ravel(arrays["discount"][:])
        arrays.setdefault("is_terminal", (discounts == 0) & (np.arange(count) > 0))
        if np.isin(discounts, (0, 1)).all():
            del arrays["discount"]
            log.used(["discount"])
    if "is_terminal" in arrays:
        meaning["terminated"] = "is_terminal"
    if "observation" in arrays or "semantic" in arrays:  # ExORL and Crafter, whose other keys the agent never saw
        meaning["observations"] = "observation" if "observation" in arrays else "image"
    else:
        others = (*meaning.values(), "discount")
        seen = [key for key in arrays if not (key in others or key.startswith("log") or _AGENT_STATE.fullmatch(key))]
        meaning |= {f"observations/{key}": key for key in seen}
    return SourceRows(arrays, meaning, others="infos", ends=[count], alignment="opening-row", sure=True)
