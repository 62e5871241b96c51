"""The npz files of Dreamer, ExORL and Crafter, with one episode in each file.

An episode has T+1 rows, each with the action and the reward that led to its observation.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.errors import InvalidValueError
from replaystore.formats.builtin.shared.probe import Probe
from replaystore.formats.containers import npz
from replaystore.formats.log import ConversionLog
from replaystore.formats.options import ReadOptions
from replaystore.formats.source import SourceRows


def detect(probe: Probe) -> bool:
    return {"action", "reward"} <= probe.npz_keys and not probe.npz_keys.isdisjoint({"is_first", "discount"})


def read_file(path: Path, options: ReadOptions, log: ConversionLog) -> Iterator[SourceRows]:
    with npz.opened(path, log) as arrays:
        count = arrays["action"].shape[0]
        log.read(rows=count, keys=arrays)
        flags = {key: np.ravel(arrays.pop(key)[:]) for key in ("is_first", "is_last", "done") if key in arrays}
        log.used(flags)
        inner_flags = [flag[1:] if key == "is_first" else flag[1:-1] for key, flag in flags.items()]
        if "stepid" in arrays or any(flag.any() for flag in inner_flags):
            raise InvalidValueError(
                f"{path} holds a stretch of several episodes, as DreamerV3's replay chunks do, and only one episode "
                "a file is read. Join the chunks of each environment in order, and convert them with "
                "--format npz --alignment late-rewards."
            )
        if options.alignment is None and (np.any(arrays["action"][:1]) or np.any(arrays["reward"][:1])):
            text = "As in Dreamer, a row holds the action and reward that led to it, but the first row's are not zero"
            advice = "They were left out. If a row holds the action taken there, use --alignment steps."
            log.warn(text, advice, episodes=1)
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
            meaning |= {f"observations/{key}": key for key in arrays if key not in others and not key.startswith("log")}
        yield SourceRows(arrays, meaning, others="infos", ends=[count], alignment="opening-row", sure=True)
