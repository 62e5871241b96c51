"""Undoing the real-time priority that a library gives itself."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress


def keeping_priority(call: Callable[[], object]) -> None:
    """Make the call, and then give this thread, and the threads that it started, the scheduling that this one had.

    On Linux, as root, the AV1 encoder moves its caller and its own threads to the highest real-time priority, where
    they would starve everything else, such as a robot's control loop.
    """
    if sys.platform != "linux":
        call()
        return
    before = _scheduling(0)
    others = _threads() - {threading.get_native_id()}
    try:
        call()
    finally:
        if (taken := _scheduling(0)) != before:
            for thread in _threads() - others:
                with suppress(ProcessLookupError):  # it has ended
                    if _scheduling(thread) == taken:
                        os.sched_setscheduler(thread, *before)


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def _scheduling(thread: int) -> tuple[int, os.sched_param]:
    return os.sched_getscheduler(thread), os.sched_getparam(thread)
