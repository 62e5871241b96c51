"""Read-only memory maps that keep no file descriptor, unlike Python's `mmap`, and advice to the kernel about them."""

import ctypes
import mmap
import os
import resource
import weakref
from typing import Any

import numpy as np

from replaystore._arrays import Bytes

PAGE = mmap.PAGESIZE
WILL_NEED = mmap.MADV_WILLNEED
MAX_REQUEST_BYTES = 128 << 10  # Linux reads at most its read-ahead size for one request, and this is the default
_MAP_FIXED = 0x10  # on Linux and macOS alike
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Map:
    def __init__(self, descriptor: int, start: int, size: int) -> None:
        skip = start % PAGE
        address = _libc.mmap(None, skip + size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start - skip)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, skip + size).atexit = False  # threads may still be reading
        _libc.madvise(address, skip + size, mmap.MADV_RANDOM)  # otherwise each page fault reads far ahead
        self.__array_interface__ = {"data": (address + skip, True), "shape": (size,), "typestr": "|u1", "version": 3}


def map_file(descriptor: int, start: int, size: int) -> Bytes:
    """Map bytes of an open file. Touching any past the file's end kills the process, so check its size first."""
    return np.asarray(_Map(descriptor, start, size))


def reserve(start: int, size: int) -> Bytes:
    """Reserve `size` bytes of address space for `map_over`, with the page alignment of file offset `start`."""
    room = mmap.mmap(-1, start % PAGE + size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return np.frombuffer(room, np.uint8)[start % PAGE :]


def map_over(part: Bytes, descriptor: int, start: int) -> None:
    """Map an open file over a slice of a `reserve` result. Adjacent slices must meet at a page boundary."""
    skip = start % PAGE
    address, size = address_of(part) - skip, skip + len(part)
    if _libc.mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, start - skip) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _libc.madvise(address, size, mmap.MADV_RANDOM)


def address_of(array: np.ndarray[Any, Any]) -> int:
    return int(array.ctypes.data)


def will_need(address: int, size: int) -> None:
    """Start reading mapped bytes from disk, without waiting for them."""
    for start in range(address - address % PAGE, address + size, MAX_REQUEST_BYTES):
        _libc.madvise(start, min(MAX_REQUEST_BYTES, address + size - start), WILL_NEED)


def major_page_faults() -> int:
    """About how many pages this process has read from disk: its major faults, plus what read-ahead brought in."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock // 8  # in blocks of 512 bytes
