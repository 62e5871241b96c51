"""Finds an episode's instruction and its frame rate, under whichever names a source gives them."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from replaystore.formats.segmenting.names import normalize

INSTRUCTION_NAMES = (  # in order of preference
    *("task", "language_instruction", "natural_language_instruction", "instruction", "task_description"),
    *("language_raw", "mission", "prompt", "lang"),
)
RATE_NAMES = ("fps", "frame_rate", "framerate", "control_freq", "control_frequency", "control_hz")
_MAX_DEPTH = 4


def is_instruction(key: str) -> bool:
    return _last_name(key) in INSTRUCTION_NAMES


def is_rate(key: str) -> bool:
    return _last_name(key) in RATE_NAMES


def instruction(values: Mapping[str, Any]) -> str | None:
    """
    >>> instruction({"seed": 3, "ep_meta": '{"lang": "open the door"}'})
    'open the door'
    """
    return next((value for value in _named(values, INSTRUCTION_NAMES) if isinstance(value, str) and value), None)


def frame_rate(values: Mapping[str, Any]) -> float | None:
    """Steps a second. Isaac Lab gives the simulator's period, and how many of those make a step.

    >>> frame_rate({"env_kwargs": {"control_freq": 20}}), frame_rate({"sim_args": {"dt": 0.01, "decimation": 5}})
    (20, 20)
    """
    rates = list(_named(values, RATE_NAMES))
    for simulator in _named(values, ("sim_args",)):
        with suppress(LookupError, TypeError, ArithmeticError):
            rates.append(round(1 / simulator["dt"] / simulator["decimation"], 6))
    rate = next((rate for rate in rates if type(rate) in (int, float) and 0 < rate < math.inf), None)
    return int(rate) if isinstance(rate, float) and rate.is_integer() else rate


def _named(values: Mapping[str, Any], names: tuple[str, ...]) -> list[Any]:
    """The values under any of `names`, at any depth, in the order of the names."""
    found = [(names.index(name), value) for name, value in _entries(values, _MAX_DEPTH) if name in names]
    return [value for _, value in sorted(found, key=lambda entry: entry[0])]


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
