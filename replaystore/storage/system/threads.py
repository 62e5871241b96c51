"""Thread pools that an interrupt cannot leave locked: see `_interrupts`. They start again in a forked child."""

import atexit
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from replaystore._interrupts import start_thread
from replaystore.errors import StorageError

T = TypeVar("T")
R = TypeVar("R")
_WAITERS = 8

_current = threading.local()  # in a pool's thread, `job` is the job of the task that it runs
_running: set["Task[Any]"] = set()
_exiting = False


class AbandonedError(StorageError):
    """Ends a task whose result nobody wants any more."""


class _Job:
    """Tasks that are given up together. `wanted` is held until then, so that `pause` can wait on it."""

    def __init__(self) -> None:
        self.abandoned = False
        self.wanted = threading.Lock()
        self.finished: SimpleQueue[Task[Any]] | None = None


class Task(Generic[R]):
    """A call that a pool makes."""

    _value: R

    def __init__(self, call: Callable[[], R], job: _Job | None) -> None:
        self._call = call
        self._job = job
        self._error: BaseException | None = None
        self._busy = threading.Lock()  # held while the call runs
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def result(self) -> R:
        """Wait for the call, and return its result or raise its error."""
        with self._unfinished:
            pass
        try:
            if self._error is not None:
                raise self._error
            return self._value
        finally:
            del self  # the error's traceback has this frame, and a cycle would keep the caller's arrays alive

    def _wait_if_running(self) -> None:
        with self._busy:
            pass

    def _run(self, is_wanted: bool) -> None:
        job = _current.job = self._job
        _current.in_pool = True
        with self._busy:
            _running.add(self)
            try:
                if _exiting or not is_wanted or (job is not None and job.abandoned):
                    raise AbandonedError("The work was stopped before this part of it began.")
                self._value = self._call()
            except BaseException as error:
                self._error = error
            del self._call
            self._job = _current.job = None
            _running.discard(self)
        self._unfinished.release()
        if job is not None and job.finished is not None:
            job.finished.put(self)
        del self, job  # as in `result`


class Pool:
    """Up to `threads` threads, started when needed. Dropping the pool ends them, and skips tasks that have not begun.

    A task must not wait for another task of the same pool.
    """

    def __init__(self, name: str, threads: int) -> None:
        self._name = f"replaystore-{name}"
        self._threads = threads
        self._process = 0

    def submit(self, function: Callable[..., R], *args: Any) -> Task[R]:
        task = Task(partial(function, *args), None)
        self._put(task)
        return task

    def map(self, function: Callable[[T], R], items: Sequence[T], *, wait: bool = True) -> list[R]:
        """`function` of each item. After an error or an interrupt, calls that have not begun are skipped.

        With `wait`, the error is that of the earliest item, and it is raised once no call is running. Only a second
        interrupt cuts that wait short. Without `wait`, the first error to happen is raised at once, and running calls
        end at their next `pause`.
        """
        if len(items) <= 1:
            return [function(item) for item in items]
        job = _Job()
        job.finished = None if wait else SimpleQueue()
        tasks = [Task(partial(function, item), job) for item in items]
        try:
            with job.wanted:
                for task in tasks:
                    self._put(task)
                if job.finished is not None:
                    for _ in tasks:
                        job.finished.get().result()
                return [task.result() for task in tasks]
        finally:
            job.abandoned = True
            if wait:
                for task in tasks:
                    task._wait_if_running()

    def _put(self, task: Task[Any]) -> None:
        if self._process != os.getpid():
            self._start_afresh()
        crew = self._crew
        if crew.started < self._threads and not _exiting:
            try:
                start_thread(partial(_work, crew.queue, crew.owner, crew.seats, self._threads), self._name)
                crew.started += 1
            except RuntimeError:  # the system has no more threads, or Python is exiting
                pass
        if crew.started and not _exiting:
            crew.queue.put(task)
        else:
            _run_here(task)

    def _start_afresh(self) -> None:
        crew = _Crew(self)
        process = os.getpid()
        if self._process != process:  # another thread may have been first
            self._crew = crew
            self._process = process


class _Crew:
    """What a pool's threads share, in one process."""

    def __init__(self, pool: Pool) -> None:
        self.queue: SimpleQueue[Any] = SimpleQueue()
        self.owner = weakref.ref(pool, self.queue.put)  # arrives in the queue when the pool is dropped
        self.seats = itertools.count()
        self.started = 0  # too low if an interrupt came just after a start, so the threads count `seats` themselves


def _work(queue: SimpleQueue[Any], owner: weakref.ref[Pool], seats: Iterator[int], threads: int) -> None:
    if next(seats) >= threads:
        return
    while (task := queue.get()) is not owner:
        task._run(is_wanted=owner() is not None)
        del task
    queue.put(owner)  # for the next thread


def _run_here(task: Task[Any]) -> None:
    """Without threads. A last episode may still have to be written while Python exits."""
    try:
        task._value = task._call()
    except Exception as error:
        task._error = error
    task._unfinished.release()
    if task._job is not None and task._job.finished is not None:
        task._job.finished.put(task)


def pause(seconds: float) -> None:
    """Sleep. In a call made by `Pool.map`, raise `AbandonedError` as soon as that `map` has given up.

    A pool's thread also raises it if Python is exiting.
    """
    if _exiting and getattr(_current, "in_pool", False):
        raise AbandonedError("Python is exiting.")
    job: _Job | None = getattr(_current, "job", None)
    if job is None:
        time.sleep(seconds)
    elif job.wanted.acquire(timeout=seconds):
        job.wanted.release()
        raise AbandonedError("The work that this was a part of has stopped.")


@atexit.register
def _finish_running() -> None:
    """Python kills daemon threads when it exits, and some libraries abort the process if that happens inside them."""
    global _exiting
    _exiting = True
    for task in list(_running):
        task._wait_if_running()


def after_fork(callback: Callable[[], object]) -> None:
    """Run `callback` in every forked child. Only the thread that forked exists there."""
    os.register_at_fork(after_in_child=callback)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_codec = Pool("codec", core_count())
_disk = Pool("disk", _WAITERS)
after_fork(_running.clear)


def on_all_cores(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item. It should release the GIL, and must not call this again."""
    return _codec.map(function, items)


def side_by_side(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The same, for a function that mostly waits."""
    return _disk.map(function, items)
