"""Comparing the arguments in a saved state with those of a live sampler, when either may not know its fields yet."""

import re
from typing import Any

_NAMING_FIELDS = ("fields=", "summed=", "time=", "positions=", "goals=", "resize=")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|.""")  # a quoted string, or one character


def same_arguments(saved: Any, own: str | list[str]) -> bool:
    """Those that name fields count only if both sides have fields. A `Mix` has a text for each of its samplers."""
    if isinstance(own, list):
        return len(saved) == len(own) and all(map(same_arguments, saved, own))
    both = _split(saved), _split(own)
    if not any("fields=[]" in parts for parts in both):
        return bool(saved == own)
    theirs, ours = ([part for part in parts if not part.startswith(_NAMING_FIELDS)] for parts in both)
    return theirs == ours


def _split(call: str) -> list[str]:
    """The name and then each argument, of a text such as "Windows(steps=2, pad=(0, 1))"."""
    name, _, arguments = call.removesuffix(")").partition("(")
    parts = [name, ""]
    depth = 0
    for token in _TOKEN.findall(arguments):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]
