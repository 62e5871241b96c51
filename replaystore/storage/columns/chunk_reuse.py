"""Lets a copy write the compressed chunks that it has just read, instead of compressing the same bytes again.

Chunks are recognised by their decoded bytes, so it does not matter what handled the rows in between. A chunk comes
back only if its rows are unchanged, and start at a chunk border in the new array too. So after an episode is left
out or cut, and in the later stores of a merge, a chunk of four frames comes back one time in four.
"""

import functools
import secrets
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import ParamSpec, TypeVar

import xxhash

from replaystore._arrays import Bytes

P = ParamSpec("P")
T = TypeVar("T")
_GENERATION_BYTES = 32 << 20
_ENTRY_BYTES = 200  # about what Python needs for an entry, beside the chunk


class ReadChunks:
    """The compressed chunks that were read last. Threads may share it: a race only loses an entry."""

    def __init__(self) -> None:
        self._seed = secrets.randbits(64)  # so that no store can be made to collide with another
        self._newer: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}
        self._size = 0

    def add(self, decoded: Bytes, compressed: Bytes) -> None:
        if self._size > _GENERATION_BYTES:
            self._size = 0
            self._older = self._newer
            self._newer = {}
        self._newer[xxhash.xxh3_128_digest(decoded.data, self._seed)] = compressed.tobytes()
        self._size += len(compressed) + _ENTRY_BYTES

    def find(self, decoded: Bytes) -> bytes | None:
        if not self._newer:
            return None
        key = xxhash.xxh3_128_digest(decoded.data, self._seed)
        return self._newer.get(key) or self._older.get(key)


read_chunks: ContextVar[ReadChunks | None] = ContextVar("read_chunks", default=None)


def reusing_chunks(function: Callable[P, T]) -> Callable[P, T]:
    """While `function` runs, what its thread reads from a compressed column is offered to what it appends."""

    @functools.wraps(function)
    def reusing(*args: P.args, **kwargs: P.kwargs) -> T:
        context = copy_context()
        context.run(read_chunks.set, read_chunks.get() or ReadChunks())
        return context.run(function, *args, **kwargs)

    return reusing
