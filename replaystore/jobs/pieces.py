"""The episodes that `transform` writes when its function cuts one up."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaystore._nesting import flatten
from replaystore.errors import InvalidTypeError, InvalidValueError


def detached(value: Any) -> Any:
    """A copy of what a generator yields, since it may then change the same dicts and arrays for the next piece."""
    if isinstance(value, Mapping):
        return {key: detached(item) for key, item in value.items()}
    return copy.deepcopy(value) if isinstance(value, np.ndarray | list) else value


def labelled(pieces: list[Any], whole: dict[str, Any], episode_id: int) -> list[dict[str, Any]]:
    """The pieces, in order, with what they inherit of the flags, split and metadata of the `whole` episode."""
    result: list[dict[str, Any]] = []
    for k, piece in enumerate(pieces):
        if not isinstance(piece, Mapping):
            raise InvalidTypeError(f"Each piece of episode {episode_id} must be a dict, not {piece!r:.80}.")
        flags = {"terminated": whole["terminated"] and k == len(pieces) - 1, "resumed": whole["resumed"] or k > 0}
        piece = {**whole, **flags, **piece}
        metadata = {} if piece["metadata"] is None else piece["metadata"]
        if isinstance(metadata, Mapping):  # the writer refuses anything else
            piece["metadata"] = {"cut_from": episode_id, **metadata}
        if result and piece["split"] != result[0]["split"]:
            raise InvalidValueError(
                f"The pieces of episode {episode_id} are in the splits {result[0]['split']!r:.80} and "
                f"{piece['split']!r:.80}, so one would leak into the other. Give all the same split. "
                'To divide episodes in time on purpose, use partition(along="time").'
            )
        result.append(piece)
    return result


def state_count(episode: Mapping[str, Any]) -> int:
    """The rows of an episode's observations, which may be encoded."""
    rows = next(iter(flatten({"observations": episode["observations"]}).values()))
    return int(rows.shape[0]) if hasattr(rows, "shape") else len(rows)


def all_copy_the_ending(pieces: list[dict[str, Any]], states: int) -> bool:
    """Whether all pieces of an episode with that many states are terminated, although they are not all whole copies."""
    all_terminated = len(pieces) > 1 and all(piece["terminated"] for piece in pieces)
    return all_terminated and any(state_count(piece) < states for piece in pieces)
