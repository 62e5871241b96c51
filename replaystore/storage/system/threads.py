"""Thread pools that an interrupt cannot leave locked: see `_interrupts`. They restart in a forked child."""

import atexit
import itertools
import os
import threading
import time
import weakref
from _thread import LockType
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from replaystore._interrupts import start_thread
from replaystore.errors import StorageError

T = TypeVar("T")
R = TypeVar("R")
_DISK_THREADS = 8
_POLL_SECONDS = 0.1  # how often a waiting task checks whether it was abandoned
_EXIT_GRACE_SECONDS = 1.0  # how long Python's exit waits for detached tasks

_current = threading.local()  # in a pool's thread, `task` is the running task
_running: set["Task[Any]"] = set()
_exiting = False


class AbandonedError(StorageError):
    """Raised inside a task whose result is no longer needed."""


class Task(Generic[R]):
    """One call that runs in a pool, and its result. The tasks of one `Pool.map` call share the last two arguments.

    Args:
        wanted: a lock that the caller holds for as long as it wants the result.
        done_queue: receives the task when it ends. Only detached tasks have one: see `Pool.map`.
    """

    _value: R

    def __init__(
        self, call: Callable[[], R], wanted: LockType | None = None, done_queue: SimpleQueue[Any] | None = None
    ) -> None:
        self._call = call
        self._wanted = wanted
        self._done_queue = done_queue
        self._is_detached = done_queue is not None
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

    def _run(self, has_pool: bool) -> None:
        _current.task = self
        with self._busy:
            _running.add(self)
            try:
                if not has_pool:
                    raise AbandonedError("This work was stopped before it began.")
                raise_if_abandoned()
                self._value = self._call()
            except BaseException as error:
                self._error = error
            del self._call
            _current.task = None
            _running.discard(self)
        self._finish()
        del self  # as in `result`

    def _finish(self) -> None:
        self._unfinished.release()
        if self._done_queue is not None:
            self._done_queue.put(self)
            self._done_queue = None  # a cycle would keep the result alive


class Pool:
    """Up to `threads` threads, started when needed. Dropping the pool ends them, and skips tasks that have not begun.

    A task must not wait for another task of the same pool.
    """

    def __init__(self, name: str, threads: int) -> None:
        self._name = f"replaystore-{name}"
        self._threads = threads
        self._pid = 0

    def submit(self, function: Callable[..., R], *args: Any) -> Task[R]:
        task = Task(partial(function, *args))
        self._put(task)
        return task

    def map(self, function: Callable[[T], R], items: Sequence[T], *, wait: bool = True) -> list[R]:
        """Apply `function` to each item. After an error or an interrupt, calls that have not begun are skipped.

        With `wait`, the error is that of the earliest item, and it is raised once no call is running. Only a second
        interrupt cuts that wait short. Without `wait`, the first error to happen is raised at once, and running calls
        are detached: they end at their next `raise_if_abandoned`, and Python's exit waits for them only briefly.
        """
        if len(items) <= 1:
            return [function(item) for item in items]
        return self._run_all([partial(function, item) for item in items], wait)

    def share(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """As `map`, but the caller works too, and each of the pool's threads is woken once to help it.

        This suits short calls. A thread that sleeps between them wakes late, and often on a core that is busy.
        """
        if len(items) <= 1:
            return [function(item) for item in items]
        calls: deque[tuple[int, Callable[[], R]]] = deque(enumerate(partial(function, item) for item in items))
        results: dict[int, R] = {}
        errors: dict[int, Exception] = {}
        work = partial(_work_off, calls, results, errors)
        wanted = threading.Lock()
        helpers = [Task(work, wanted) for _ in range(min(self._threads, len(items) - 1))]
        try:
            with wanted:
                for task in helpers:
                    self._put(task)
                work()
                _wait_for_running(helpers)
            if errors:
                raise errors[min(errors)]
            return [results[k] for k in range(len(items))]
        finally:
            calls.clear()
            _wait_for_running(helpers)
            errors.clear()  # their tracebacks refer to this dict, and a cycle would keep the caller's arrays alive

    def call_detached(self, function: Callable[[], R]) -> R:
        """Call a function that may block for long, such as a request, without making a pool task impossible to stop.

        From a task, the call moves to this pool's threads, and the task waits with `raise_if_abandoned`.
        """
        task = getattr(_current, "task", None)
        if task is None or task._is_detached:
            return function()
        return self._run_all([function], wait=False)[0]

    def _run_all(self, calls: list[Callable[[], R]], wait: bool) -> list[R]:
        wanted = threading.Lock()
        done_queue: SimpleQueue[Task[R]] | None = None if wait else SimpleQueue()
        tasks = [Task(call, wanted, done_queue) for call in calls]
        try:
            with wanted:
                for task in tasks:
                    self._put(task)
                if done_queue is not None:
                    for _ in tasks:
                        _next_done(done_queue).result()  # raises the first error to happen
                return [task.result() for task in tasks]
        finally:
            if wait:
                _wait_for_running(tasks)

    def _put(self, task: Task[Any]) -> None:
        if self._pid != os.getpid():
            self._reset_workers()
        workers = self._workers
        if workers.started < self._threads and not _exiting:
            try:
                start_thread(partial(workers.work, self._threads), self._name)
                workers.started += 1
            except RuntimeError:  # the system has no more threads, or Python is exiting
                pass
        if workers.started and not _exiting:
            workers.queue.put(task)
        else:
            _run_in_caller(task)

    def _reset_workers(self) -> None:
        workers = _Workers(self)
        pid = os.getpid()
        if self._pid != pid:  # another thread may have been first
            self._workers = workers
            self._pid = pid


class _Workers:
    """What a pool's threads share, in one process."""

    def __init__(self, pool: Pool) -> None:
        self.queue: SimpleQueue[Any] = SimpleQueue()
        self.pool_ref = weakref.ref(pool, self.queue.put)  # arrives in the queue when the pool is dropped
        self.thread_numbers = itertools.count()
        self.started = 0  # too low if an interrupt came just after a start, so surplus threads end themselves

    def work(self, max_threads: int) -> None:
        """The loop of one pool thread. It ends when the pool is dropped."""
        if next(self.thread_numbers) >= max_threads:
            return
        while (task := self.queue.get()) is not self.pool_ref:
            task._run(has_pool=self.pool_ref() is not None)
            del task
        self.queue.put(self.pool_ref)  # for the next thread


def _work_off(calls: deque[tuple[int, Callable[[], R]]], results: dict[int, R], errors: dict[int, Exception]) -> None:
    """Make the numbered calls that no other thread has taken. An error cancels those that have not begun."""
    while True:
        try:
            number, call = calls.popleft()
        except IndexError:
            return
        try:
            results[number] = call()
        except Exception as error:
            calls.clear()
            errors[number] = error


def _wait_for_running(tasks: Sequence[Task[R]]) -> None:
    for task in tasks:
        with task._busy:
            pass


def _run_in_caller(task: Task[Any]) -> None:
    """Run a task without a pool thread. A last episode may still have to be written while Python exits."""
    if task._is_detached:
        raise_if_abandoned()  # a task that Python's exit waits for must not start a blocking call
    try:
        task._value = task._call()
    except Exception as error:
        task._error = error
    task._finish()


def _next_done(done_queue: SimpleQueue[Task[R]]) -> Task[R]:
    while True:
        with suppress(Empty):
            return done_queue.get(timeout=_POLL_SECONDS)
        raise_if_abandoned()


def raise_if_abandoned() -> None:
    """In a pool's task, raise `AbandonedError` if its `Pool.map` has given up or Python is exiting."""
    task: Task[Any] | None = getattr(_current, "task", None)
    if task is not None and (_exiting or (task._wanted is not None and not task._wanted.locked())):
        raise AbandonedError("This work was stopped: its caller gave up, or Python is exiting.")


def pause(seconds: float) -> None:
    """Sleep, and call `raise_if_abandoned` now and then."""
    deadline = time.monotonic() + seconds
    raise_if_abandoned()
    while (remaining := deadline - time.monotonic()) > 0:
        time.sleep(min(remaining, _POLL_SECONDS))
        raise_if_abandoned()


@atexit.register
def _finish_running() -> None:
    """Wait for running tasks: Python kills daemon threads at exit, which aborts the process inside some libraries.

    Detached tasks only wait for a server, and may do so for minutes. They get a short grace period.
    """
    global _exiting
    _exiting = True
    deadline = time.monotonic() + _EXIT_GRACE_SECONDS
    while any(not task._is_detached or time.monotonic() < deadline for task in list(_running)):
        time.sleep(0.005)


def after_fork(callback: Callable[[], object]) -> None:
    """Run `callback` in every forked child. Only the thread that forked exists there."""
    os.register_at_fork(after_in_child=callback)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


after_fork(_running.clear)

on_all_cores = Pool("codec", core_count() - 1).share  # for a function that computes, and releases the GIL
map_io = Pool("disk", _DISK_THREADS).map  # for a function that mostly waits for the disk, and calls no `map_io`
