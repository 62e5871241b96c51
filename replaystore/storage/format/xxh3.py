"""XXH3-64 with seed 0, as kernels, for inputs of up to one block. A call of the library costs more than such a hash.

The algorithm and its constants are those of the xxHash specification. Every integer here is unsigned.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy import uint64 as u64
from numpy.typing import NDArray

from replaystore._arrays import Bytes, Ints
from replaystore._jit import F, kernel

_SECRET = np.frombuffer(
    bytes.fromhex(
        "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
        "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
        "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
        "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
    ),
    np.uint8,
)
_KEYS = np.lib.stride_tricks.sliding_window_view(_SECRET, 8).copy().view("<u8")[:, 0].copy()  # the word at each byte
_PRIME_1 = u64(0x9E3779B185EBCA87)
_PRIME_2 = u64(0xC2B2AE3D27D4EB4F)
_PRIME_3 = u64(0x165667B19E3779F9)
_PRIME_4 = u64(0x85EBCA77C2B2AE63)
_PRIME_5 = u64(0x27D4EB2F165667C5)
_PRIME32_1 = u64(0x9E3779B1)
_PRIME32_2 = u64(0x85EBCA77)
_PRIME32_3 = u64(0xC2B2AE3D)
_LOW = u64(0xFFFFFFFF)
_HALF = u64(32)
Word = Any  # a uint64
# A part of a kernel. It allocates nothing, so it need not count references, which would cost as much as the hash.
_inlined: Callable[[F], F] = register_jitable(_nrt=False, forceinline=True)


@kernel
def hash_pieces(data: Bytes, sizes: Ints) -> NDArray[np.uint64]:
    """The hash of each of the pieces that lie end to end in `data`. Each has 1 to 1,024 bytes."""
    hashes = np.empty(len(sizes), u64)
    start = 0
    for k in range(len(sizes)):
        size = sizes[k]
        if size <= 3:
            hashes[k] = _up_to_3(data, start, size)
        elif size <= 8:
            hashes[k] = _up_to_8(data, start, size)
        elif size <= 16:
            hashes[k] = _up_to_16(data, start, size)
        elif size <= 128:
            hashes[k] = _up_to_128(data, start, size)
        elif size <= 240:
            hashes[k] = _up_to_240(data, start, size)
        else:
            hashes[k] = _one_block(data, start, size)
        start += size
    return hashes


@_inlined
def _read(data: Bytes, at: int, count: int) -> Word:
    """`count` bytes as a little-endian number. The compiler makes one load of this."""
    word = u64(0)
    for k in range(count):
        word |= u64(data[u64(at) + u64(k)]) << u64(8 * k)
    return word


@_inlined
def _fold(a: Word, b: Word) -> Word:
    """The upper half of the 128-bit product, XOR its lower half."""
    middle = (a >> _HALF) * (b & _LOW) + ((a & _LOW) * (b & _LOW) >> _HALF)
    carry = (a & _LOW) * (b >> _HALF) + (middle & _LOW)
    return ((a >> _HALF) * (b >> _HALF) + (middle >> _HALF) + (carry >> _HALF)) ^ (a * b)


@_inlined
def _avalanche(word: Word) -> Word:
    word = (word ^ (word >> u64(37))) * u64(0x165667919E3779F9)
    return word ^ (word >> _HALF)


@_inlined
def _mix(data: Bytes, at: int, key: int) -> Word:
    return _fold(_read(data, at, 8) ^ _KEYS[u64(key)], _read(data, at + 8, 8) ^ _KEYS[u64(key + 8)])


@_inlined
def _up_to_3(data: Bytes, start: int, size: int) -> Word:
    word = u64(data[start + size - 1]) | u64(size) << u64(8)
    word |= u64(data[start]) << u64(16) | u64(data[start + size // 2]) << u64(24)
    word ^= (_KEYS[0] ^ _KEYS[4]) & _LOW
    word = (word ^ (word >> u64(33))) * _PRIME_2
    word = (word ^ (word >> u64(29))) * _PRIME_3
    return word ^ (word >> _HALF)


@_inlined
def _up_to_8(data: Bytes, start: int, size: int) -> Word:
    multiplier = u64(0x9FB21C651E98DF25)
    word = (_read(data, start, 4) << _HALF | _read(data, start + size - 4, 4)) ^ _KEYS[8] ^ _KEYS[16]
    word ^= (word << u64(49) | word >> u64(15)) ^ (word << u64(24) | word >> u64(40))
    word *= multiplier
    word = (word ^ ((word >> u64(35)) + u64(size))) * multiplier
    return word ^ (word >> u64(28))


@_inlined
def _up_to_16(data: Bytes, start: int, size: int) -> Word:
    low = _read(data, start, 8) ^ _KEYS[24] ^ _KEYS[32]
    high = _read(data, start + size - 8, 8) ^ _KEYS[40] ^ _KEYS[48]
    swapped = u64(0)
    for k in range(8):
        swapped = swapped << u64(8) | (low >> u64(8 * k)) & u64(0xFF)
    return _avalanche(u64(size) + swapped + high + _fold(low, high))


@_inlined
def _up_to_128(data: Bytes, start: int, size: int) -> Word:
    total = u64(size) * _PRIME_1
    for k in range((size + 31) // 32):
        total += _mix(data, start + 16 * k, 32 * k) + _mix(data, start + size - 16 * (k + 1), 32 * k + 16)
    return _avalanche(total)


@_inlined
def _up_to_240(data: Bytes, start: int, size: int) -> Word:
    total = u64(size) * _PRIME_1
    for k in range(8):
        total += _mix(data, start + 16 * k, 16 * k)
    total = _avalanche(total)
    for k in range(8, size // 16):
        total += _mix(data, start + 16 * k, 16 * (k - 8) + 3)
    return _avalanche(total + _mix(data, start + size - 16, 119))


@_inlined
def _one_block(data: Bytes, start: int, size: int) -> Word:
    """Stripes of 64 bytes add to eight lanes, which are kept as four pairs."""
    a = (_PRIME32_3, _PRIME_1)
    b = (_PRIME_2, _PRIME_3)
    c = (_PRIME_4, _PRIME32_2)
    d = (_PRIME_5, _PRIME32_1)
    stripes = (size - 1) // 64
    for stripe in range(stripes + 1):  # the last one ends with the input, and has a key of its own
        at = start + min(64 * stripe, size - 64)
        key = 8 * stripe if stripe < stripes else 121
        a = _accumulate(a, data, at, key)
        b = _accumulate(b, data, at + 16, key + 16)
        c = _accumulate(c, data, at + 32, key + 32)
        d = _accumulate(d, data, at + 48, key + 48)
    total = u64(size) * _PRIME_1
    for k, (even, odd) in enumerate((a, b, c, d)):
        total += _fold(even ^ _KEYS[16 * k + 11], odd ^ _KEYS[16 * k + 19])
    return _avalanche(total)


@_inlined
def _accumulate(lanes: tuple[Word, Word], data: Bytes, at: int, key: int) -> tuple[Word, Word]:
    first = _read(data, at, 8)
    second = _read(data, at + 8, 8)
    even = lanes[0] + second + _halves_multiplied(first ^ _KEYS[u64(key)])
    odd = lanes[1] + first + _halves_multiplied(second ^ _KEYS[u64(key + 8)])
    return even, odd


@_inlined
def _halves_multiplied(word: Word) -> Word:
    return (word & _LOW) * (word >> _HALF)
