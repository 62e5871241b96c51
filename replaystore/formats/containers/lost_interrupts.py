"""Recovers a Ctrl-C that Python would print and ignore, because it arrived inside a finalizer.

h5py runs a weak reference's callback whenever one of its objects is freed, which is much of the time in a file of
small episodes. The objects are freed wherever their last reference goes, so no block of code can defer the signal.
"""

import sys
import threading
from collections.abc import Iterator
from typing import Any

from replaystore._interrupts import contextmanager

_lost: list[BaseException] = []


@contextmanager
def watched() -> Iterator[None]:
    """Record interrupts that finalizers swallow during the block. `check` raises them, as does the block's end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = sys.unraisablehook

    def record(unraisable: Any) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit):
            _lost.append(unraisable.exc_value)
        else:
            previous(unraisable)

    try:
        sys.unraisablehook = record
        yield
    finally:
        if sys.unraisablehook is record:
            sys.unraisablehook = previous
        check()


def check() -> None:
    """Raise the first recorded interrupt, if there is one and this is the main thread."""
    if _lost and threading.current_thread() is threading.main_thread():
        interrupt = _lost[0]
        _lost.clear()
        raise interrupt
