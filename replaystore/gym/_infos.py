"""Turning chosen entries of each step's `info` into step fields."""

from collections.abc import Iterable, Mapping
from typing import Any

from replaystore._messages import advice
from replaystore._nesting import flatten
from replaystore.errors import InvalidTypeError, UnknownNameError
from replaystore.recording.slots import numbers_or_text

InfoKeys = str | Iterable[str] | Mapping[str, Any]


class InfoFields:
    """Keys of `info`, as paths such as "episode/r". A dict gives each a default, for steps that do not report it.

    >>> InfoFields({"cost": 0.0, "contact/force": None}).fields({"contact": {"force": 2}, "other": 1})
    {'infos/cost': 0.0, 'infos/contact/force': 2}
    """

    def __init__(self, chosen: InfoKeys) -> None:
        keys = [chosen] if isinstance(chosen, str) or not isinstance(chosen, Iterable) else list(chosen)
        if not all(isinstance(key, str) and key for key in keys):
            raise InvalidTypeError(f"infos must be keys of info, or a dict of keys and defaults, not {chosen!r:.80}.")
        self._defaults = flatten(chosen) if isinstance(chosen, Mapping) else dict.fromkeys(keys)
        for key, default in self._defaults.items():
            if default is not None:
                numbers_or_text(f"The default for the info {key!r}", default)

    def __bool__(self) -> bool:
        return bool(self._defaults)

    def fields(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """The step fields for one environment's `info`."""
        fields: dict[str, Any] = {}
        for key, default in self._defaults.items():
            value = _find(info, key)
            if value is None and default is None:
                example = advice(python=f"infos={{{key!r}: 0.0}}", command=f"--info {key}=0.0")
                raise UnknownNameError(
                    f"This step's info has no {key!r}. It has: {', '.join(map(str, info)) or '(nothing)'}. "
                    f"If only some steps report it, give a default: {example}"
                )
            if isinstance(value, Mapping):
                fields |= flatten(value, f"infos/{key}/")
            else:
                fields[f"infos/{key}"] = default if value is None else value
        return fields


def unbatch(infos: Any, index: int) -> Mapping[str, Any]:
    """One sub-environment's info, out of a vector environment's. A mask `_key` says which of them reported `key`.

    >>> unbatch({"cost": [0, 5], "_cost": [False, True], "lives": [3, 2]}, 0)
    {'lives': 3}
    """
    if not isinstance(infos, Mapping):  # one dict for each sub-environment, as DictInfoToList makes
        return infos[index] or {}
    info: dict[str, Any] = {}
    for key, values in infos.items():
        mask = infos.get(f"_{key}")
        if (str(key).startswith("_") and key[1:] in infos) or (mask is not None and not mask[index]):
            continue
        if isinstance(values, Mapping):
            info[key] = unbatch(values, index)
        elif isinstance(values, tuple):  # a batch of a Tuple space
            info[key] = tuple(unbatch(dict(enumerate(values)), index).values())
        elif isinstance(values, list) or getattr(values, "ndim", 0) > 0:
            info[key] = values[index] if index < len(values) else None
        else:
            info[key] = values
    return info


def _find(info: Any, path: str) -> Any:
    """The entry at `path`, or None. A key may itself hold a slash, as "reward/alive" often does."""
    if not isinstance(info, Mapping):
        return None
    if path in info:
        return info[path]
    group, slash, rest = path.partition("/")
    return _find(info.get(group), rest) if slash else None
