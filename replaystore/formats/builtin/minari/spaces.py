"""Converts Gymnasium spaces between Minari's JSON and a store's (see `replaystore._spaces`), without Gymnasium."""

from typing import Any

import numpy as np

from replaystore._spaces import packed
from replaystore.formats.builtin.shared.text import TextRange
from replaystore.schema import Field


def from_minari(form: dict[str, Any]) -> dict[str, Any] | None:
    """The space in a store's form. Text cannot be a field, so it gives None, and a Dict or a Tuple omits it.

    A Tuple that loses a member before its last becomes a Dict, whose keys are the original positions.

    >>> from_minari({"type": "Box", "dtype": "float32", "shape": [2], "low": [0, 0], "high": [1, float("inf")]})
    {'type': 'Box', 'shape': [2], 'dtype': 'float32', 'low': 0.0, 'high': [1.0, 'inf']}
    >>> from_minari({"type": "Discrete", "dtype": "int32", "start": 0, "n": 4})["dtype"]
    'int32'
    """
    match kind := form["type"]:
        case "Dict":
            parts = {name: from_minari(part) for name, part in form["subspaces"].items()}
            return {"type": kind, "spaces": {name: part for name, part in parts.items() if part}}
        case "Tuple":
            items = [from_minari(part) for part in form["subspaces"]]
            parts = {str(position): item for position, item in enumerate(items) if item}
            if all(items[: len(parts)]):
                return {"type": kind, "spaces": items[: len(parts)]} if parts else None
            return {"type": "Dict", "spaces": parts}
        case "Discrete":
            dtype = np.dtype(form.get("dtype", "int64"))
            return {"type": kind, "dtype": dtype.name, "n": int(form["n"]), "start": int(form.get("start", 0))}
        case "MultiBinary":
            return {"type": kind, "shape": np.atleast_1d(form["n"]).astype(int).tolist()}
        case "Box" | "MultiDiscrete":
            names = ("low", "high") if kind == "Box" else ("nvec", "start")
            dtype = np.dtype(form["dtype"])
            values = {name: np.array(form.get(name, 0), dtype) for name in names}
            shape = list(values[names[0]].shape)
            return {"type": kind, "shape": shape, "dtype": dtype.name} | {k: packed(v) for k, v in values.items()}
    return None


def shapes(space: dict[str, Any] | None, path: str) -> dict[str, tuple[int, ...]]:
    """The shape of a row of each field below `path`."""
    if space is None:
        return {}
    if "spaces" not in space:
        return {path: tuple(space.get("shape", ()))}
    return {k: v for name, part in _subspaces(space).items() for k, v in shapes(part, f"{path}/{name}").items()}


def to_minari(fields: Field | dict[str, Any], space: Any, texts: dict[str, TextRange]) -> dict[str, Any]:
    """Minari's JSON for a field or a nested dict of fields: `space` where it fits, and otherwise the widest Box."""
    space = space if isinstance(space, dict) else {}
    if isinstance(fields, dict):
        parts = {name: to_minari(part, _subspaces(space).get(name), texts) for name, part in fields.items()}
        if space.get("type") != "Dict" and set(parts) == {str(index) for index in range(len(parts))}:
            return {"type": "Tuple", "subspaces": [parts[str(index)] for index in range(len(parts))]}
        return {"type": "Dict", "subspaces": parts}
    if seen := texts.get(fields.name):
        charset = "".join(sorted(seen.characters)) or " "
        return {"type": "Text", "max_length": seen.max_length, "min_length": 0, "charset": charset}

    def broadcast(value: Any) -> Any:
        return np.broadcast_to(np.array(value, object).astype(dtype), fields.shape).tolist()

    dtype = fields.dtype
    kind = space.get("type") if tuple(space.get("shape", ())) == fields.shape else None
    if kind == "Discrete" and dtype.kind in "iu":
        return {"type": kind, "dtype": "int64", "start": space["start"], "n": space["n"]}
    if kind == "MultiBinary":
        return {"type": kind, "n": fields.shape[0] if len(fields.shape) == 1 else list(fields.shape)}
    if kind == "MultiDiscrete" and dtype.kind in "iu":
        return {"type": kind, "dtype": dtype.name, "nvec": broadcast(space["nvec"]), "start": broadcast(space["start"])}
    if kind == "Box" and (dtype.kind == "f" or space["dtype"] == dtype.name):
        low, high = space["low"], space["high"]
    elif dtype.kind in "iu":
        low, high = np.iinfo(dtype.name).min, np.iinfo(dtype.name).max
    else:
        low, high = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    shape = list(fields.shape)
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": broadcast(low), "high": broadcast(high)}


def _subspaces(space: dict[str, Any]) -> dict[str, Any]:
    parts = space.get("spaces", {})
    return parts if isinstance(parts, dict) else {str(index): part for index, part in enumerate(parts)}
