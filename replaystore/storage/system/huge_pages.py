"""Moving mapped files to huge pages of the page cache, in which a random row costs no walk of the page tables.

NumPy's large arrays get huge pages by themselves. A file gets them only on request, and only from a recent Linux.
"""

import ctypes
import errno
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from replaystore._arrays import Bytes
from replaystore._interrupts import start_thread
from replaystore.storage.system.memory import PAGE, address_of, libc

HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_MAX_SHARE_OF_RAM = 0.25  # `mincore` calls every page of another user's file cached, so more might be read from disk


def request_huge_pages(views: Sequence[Bytes]) -> None:
    """Start to move those parts of mapped files that are cached. It changes no byte, and failing costs only speed."""
    views = [view for view in views if len(view) >= 2 * HUGE_PAGE]
    ram = os.sysconf("SC_PHYS_PAGES") * PAGE
    if sys.platform == "linux" and views and sum(map(len, views)) <= _MAX_SHARE_OF_RAM * ram:
        with suppress(RuntimeError):  # the system has no more threads, or Python is exiting
            start_thread(partial(collapse, views), "replaystore-huge-pages")


def collapse(views: Sequence[Bytes]) -> None:
    """Each huge page takes about a millisecond, during which this process cannot map memory. So they go one by one."""
    for view in views:
        start = address_of(view)
        for address in range(start + -start % HUGE_PAGE, start + len(view) - HUGE_PAGE + 1, HUGE_PAGE):
            has_failed = _is_cached(address) and libc.madvise(address, HUGE_PAGE, _MADV_COLLAPSE)
            if has_failed and ctypes.get_errno() != errno.EAGAIN:  # which only says that the page was busy
                return


def _is_cached(address: int) -> bool:
    flags = ctypes.create_string_buffer(HUGE_PAGE // PAGE)
    return not libc.mincore(address, HUGE_PAGE, flags) and 0 not in flags.raw
