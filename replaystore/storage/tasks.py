"""Running independent tasks with dask: on the user's cluster if there is one, and otherwise on local threads.

A task must be picklable, and safe to run twice: a cluster repeats the work of a worker that it has lost.
"""

import itertools
import sys
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from replaystore.errors import InvalidTypeError, StorageError
from replaystore.storage.system.threads import Pool, core_count

T = TypeVar("T")
_AHEAD = 4  # tasks submitted at a time, per thread


def run_tasks(tasks: Iterable[Callable[[], T]], *, urgent: bool = False) -> Generator[T, None, None]:
    """The result of each task, in order. Tasks go to dask a few per thread at a time, so memory stays bounded."""
    client = _client()
    yield from _run_locally(iter(tasks)) if client is None else _run_on_cluster(client, iter(tasks), urgent)


def run_task(task: Callable[[], T]) -> T:
    """Run one task, ahead of any that are queued."""
    [result] = run_tasks([task], urgent=True)
    return result


def thread_count() -> int:
    """How many tasks can run at once."""
    client = _client()
    return core_count() if client is None else max(int(sum(client.nthreads().values())), 1)


def _client() -> Any:
    if "distributed" not in sys.modules:  # so that a single task does not wait for dask to be imported
        return None
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "submit") else None


def _run_locally(tasks: Iterator[Callable[[], T]]) -> Iterator[T]:
    while wave := list(itertools.islice(tasks, _AHEAD * core_count())):
        if len(wave) == 1:
            yield wave[0]()  # in this thread, so that its progress shows and Ctrl-C reaches it
        else:
            yield from _run_wave(wave)


def _run_wave(wave: list[Callable[[], T]]) -> tuple[T, ...]:
    from dask.base import compute, get_scheduler
    from dask.delayed import delayed

    if get_scheduler():  # the user's choice, which may be to run everything in this thread
        return tuple(compute(*(delayed(_call)(_Opaque(task)) for task in wave)))
    return _run_on_threads(wave)


def _run_on_threads(wave: list[Callable[[], T]]) -> tuple[T, ...]:
    """dask's scheduler takes locks in Python, so it runs in a thread of its own, where no interrupt lands."""
    from dask.base import compute
    from dask.delayed import delayed

    is_wanted = True

    def call(task: Callable[[], T]) -> T | None:
        return task() if is_wanted else None

    def schedule() -> tuple[T, ...]:
        calls = [delayed(_call)(_Opaque(partial(call, task))) for task in wave]
        pool = ThreadPoolExecutor(core_count())  # dask's own pool would hang in a forked child
        try:
            return tuple(compute(*calls, scheduler="threads", pool=pool))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    scheduler = Pool("dask", 1)
    try:
        return scheduler.submit(schedule).result()
    finally:
        is_wanted = False
        del scheduler  # ends its thread, even if a traceback keeps this frame


def _run_on_cluster(client: Any, tasks: Iterator[Callable[[], T]], urgent: bool) -> Iterator[T]:
    from distributed import KilledWorker

    pending: deque[Any] = deque()
    try:
        while True:
            for task in itertools.islice(tasks, max(_AHEAD * thread_count() - len(pending), 0)):
                pending.append(_submit(client, task, urgent))
            if not pending:
                return
            yield pending.popleft().result()
    except KilledWorker as error:
        raise StorageError(
            "Every worker that tried one of the tasks died, most often from lack of memory. See the workers' logs."
        ) from error
    except CancelledError as error:
        raise StorageError(f"The cluster dropped the work, or is gone: {error}") from error
    finally:
        for future in pending:
            future.release()


def _submit(client: Any, task: Callable[[], Any], urgent: bool) -> Any:
    try:
        return client.submit(_call, _Opaque(task), key=f"replaystore-{uuid.uuid4().hex}", priority=int(urgent))
    except TypeError as error:
        raise InvalidTypeError(
            f"The work cannot be sent to the cluster ({error.__cause__ or error}). "
            "Let your function open files, locks and connections itself, rather than refer to open ones."
        ) from error


class _Opaque:
    """Keeps dask from looking inside a task for graphs of its own."""

    def __init__(self, task: Callable[[], Any]) -> None:
        self.task = task


def _call(wrapped: _Opaque) -> Any:
    return wrapped.task()
