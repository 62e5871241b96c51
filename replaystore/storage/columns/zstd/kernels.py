"""The compiled copies before and after zstd's decoder. `scattering.py` explains the arguments."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import uint64 as u64

from replaystore._arrays import Bytes, Ints
from replaystore._jit import kernel
from replaystore.storage.columns.kernels import _intrinsic, _memcpy

_FLAGS = 4  # the offset of that byte in a frame
_HAS_CHECKSUM = 4  # among the flags
_CHECKSUM_BYTES = 4  # at a frame's end
_LINE = 64  # bytes in a cache line
_PRIME_1 = u64(0x9E3779B185EBCA87)
_PRIME_2 = u64(0xC2B2AE3D27D4EB4F)


@_intrinsic
def _word_at(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.IntType(64).as_pointer()), align=1)

    return types.uint64(types.int64), generate


@_intrinsic
def _stream_line(typing: Any, target: Any, source: Any) -> Any:
    """Fill one aligned cache line with a non-temporal store, which does not first read it from memory."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(at, ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()) for at in args)
        store = builder.store(builder.load(source, align=1), target, align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), generate


@_intrinsic
def _finish_streaming(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@kernel
def pack_frames(chunks: Ints, scratch: Bytes, at: int, verified: Ints, max_hashed: int, hashes: Ints) -> int:
    """Copy the stored chunks end to end into `scratch`, from `at` on, and return where they stop.

    Frames of up to `max_hashed` bytes are hashed into `hashes`, with XXH64's round. One whose hash is in `verified`
    loses its checksum, so that zstd does not compute that again.
    """
    for k in range(len(chunks)):
        source, size, number = chunks[k, 0], chunks[k, 1], chunks[k, 2]
        target = np.int64(scratch.ctypes.data) + at
        _memcpy(target, source, size)
        if 8 <= size <= max_hashed:
            value = u64(size)
            for offset in range(0, size, 8):
                value += _word_at(target + min(offset, size - 8)) * _PRIME_2
                value = (value << u64(31) | value >> u64(33)) * _PRIME_1
            hashes[k] = value
            if verified[number % len(verified)] == hashes[k] and scratch[at + _FLAGS] & _HAS_CHECKSUM:
                scratch[at + _FLAGS] ^= _HAS_CHECKSUM
                size -= _CHECKSUM_BYTES
        at += size
    return at


@kernel
def copy_rows(rows: Ints, shift: int, size: int, is_streamed: bool, chunks: Ints, verified: Ints, hashes: Ints) -> None:
    """Copy `size` bytes from each `rows[i, 0] + shift` to `rows[i, 1]`, and note that their chunks are verified."""
    for i in range(len(rows)):
        source, target = rows[i, 0] + shift, rows[i, 1]
        done = 0
        if is_streamed and size >= 16 * _LINE:
            done = -target % _LINE
            _memcpy(target, source, done)
            while done + _LINE <= size:
                _stream_line(target + done, source + done)
                done += _LINE
        _memcpy(target + done, source + done, size - done)
    _finish_streaming()
    for k in range(len(chunks)):
        if hashes[k]:
            verified[chunks[k, 2] % len(verified)] = hashes[k]
