"""Finds an episode's instruction and its frame rate, under whichever names a source gives them."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from replaystore.formats.segmenting.names import normalize

INSTRUCTION_NAMES = (  # in order of preference
    *("task", "language_instruction", "natural_language_instruction", "instruction", "task_description"),
    *("language_raw", "mission", "prompt", "lang"),
)
RATE_NAMES = ("fps", "frame_rate", "framerate", "control_freq", "control_frequency", "control_hz")
_MAX_DEPTH = 4


class Facts(NamedTuple):
    instruction: str | None
    rate: float | None  # steps a second


def is_instruction(key: str) -> bool:
    return _last_name(key) in INSTRUCTION_NAMES


def is_rate(key: str) -> bool:
    return _last_name(key) in RATE_NAMES


def instruction_key(keys: Iterable[str]) -> str | None:
    """Of `keys`, the one with the most preferred name for an instruction, and then the shortest.

    >>> instruction_key(["infos/Prompt", "lang", "note"])
    'infos/Prompt'
    """
    found = sorted(filter(is_instruction, keys), key=len)
    return min(found, key=lambda key: INSTRUCTION_NAMES.index(_last_name(key)), default=None)


def search(values: Mapping[str, Any]) -> Facts:
    """Look at any depth. For the rate, Isaac Lab gives the simulator's period, and how many of those make a step.

    >>> search({"env_kwargs": {"control_freq": 20}, "ep_meta": '{"lang": "open the door"}'})
    Facts(instruction='open the door', rate=20)
    >>> search({"sim_args": {"dt": 0.01, "decimation": 5}})
    Facts(instruction=None, rate=20)
    """
    by_name = defaultdict(list)
    for name, value in _entries(values, _MAX_DEPTH):
        by_name[name].append(value)
    texts = (value for name in INSTRUCTION_NAMES for value in by_name[name] if isinstance(value, str) and value)
    rates = [value for name in RATE_NAMES for value in by_name[name]]
    for simulator in by_name["sim_args"]:
        with suppress(LookupError, TypeError, ArithmeticError):
            rates.append(round(1 / simulator["dt"] / simulator["decimation"], 6))
    rate = next((rate for rate in rates if type(rate) in (int, float) and 0 < rate < math.inf), None)
    return Facts(next(texts, None), int(rate) if isinstance(rate, float) and rate.is_integer() else rate)


def _entries(values: Mapping[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield _last_name(key), value
        if isinstance(value, str) and value.startswith("{"):  # HDF5 attributes often hold JSON
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, Mapping) and depth:
            yield from _entries(value, depth - 1)


def _last_name(key: str) -> str:
    return normalize(key.rpartition("/")[2])
