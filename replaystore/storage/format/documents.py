"""JSON documents that carry their own checksum, the "seal", and the JSON that users store."""

import json
from typing import Any

import numpy as np
import xxhash

from replaystore.errors import InvalidValueError

MAX_JSON_BYTES = 1 << 20
MAX_JSON_DEPTH = 64
_OPENING = b'{"attributes":{'
SEAL_BYTES = len(_OPENING) + len(b'"checksum":"0123456789abcdef",')


def _seal_of(rest: bytes) -> bytes:
    return b'%s"checksum":"%016x",' % (_OPENING, xxhash.xxh3_64_intdigest(rest))


def seal(document: dict[str, Any]) -> bytes:
    """Encode a Zarr document whose first key is a non-empty "attributes"."""
    return sealed(to_seal(document))


def to_seal(document: dict[str, Any]) -> bytes:
    """The part of the document's text that follows the seal."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode().removeprefix(_OPENING)


def sealed(rest: bytes) -> bytes:
    return _seal_of(rest) + rest


def is_sealed(data: bytes) -> bool:
    return data[:SEAL_BYTES] == _seal_of(data[SEAL_BYTES:])


def has_broken_seal(data: bytes) -> bool:
    return data.startswith(_OPENING + b'"checksum":') and not is_sealed(data)


def parse_object(data: bytes) -> dict[str, Any] | None:
    """The JSON object in `data`, or None if it holds anything else."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def encode_user_json(what: str, value: Any, *, finite: bool) -> bytes:
    """A user's JSON object, with NumPy values as plain ones. Keys are sorted, so equal objects give equal bytes."""
    if not isinstance(value, dict):
        raise InvalidValueError(f"{what} must be a dict, not {type(value).__name__}.")
    try:
        plain = _plain(value, MAX_JSON_DEPTH + 1)  # the innermost values count as a level
        data = json.dumps(plain, separators=(",", ":"), sort_keys=True, allow_nan=not finite).encode()
    except (TypeError, ValueError) as error:
        raise InvalidValueError(f"{what} must be JSON: {error}.") from error
    if len(data) > MAX_JSON_BYTES:
        raise InvalidValueError(f"{what} may take 1 MiB as JSON, not {len(data):,} bytes. Store arrays as fields.")
    return data


def _plain(value: Any, depth: int) -> Any:
    if depth == 0:
        raise ValueError(f"it nests more than {MAX_JSON_DEPTH} deep")
    if isinstance(value, np.ndarray | np.generic):
        if value.size > MAX_JSON_BYTES:
            raise ValueError(f"it may take 1 MiB, but holds an array of shape {value.shape}")
        if value.dtype.kind != "O" and value.ndim < depth:
            return value.tolist()
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if not isinstance(value, dict):
        return value
    for key in value:
        if not isinstance(key, str):  # JSON would turn it into text silently
            raise TypeError(f"keys must be text, not {key!r}")
    return {key: _plain(item, depth - 1) for key, item in value.items()}
