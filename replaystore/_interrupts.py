"""Staying correct when a signal handler raises, or calls back in.

Python runs a handler (Ctrl-C, SIGTERM, a checkpoint timer) in the main thread: when a Python function starts, when a C
function returns, and after each loop iteration. It can do so twice in a row, so cleanup code is interrupted too.

The rule: **what the main thread holds is released by C code, never by a Python function that has yet to start.**
Nothing is masked, so every wait stays interruptible and the hot paths pay nothing. In practice:

- Locks: only `with lock:` on a `threading.Lock` or `RLock`. If a handler may call back in, use an `RLock` and call
  `refuse_reentry` before taking it. Do not use `Condition`, `Event`, `Semaphore`, `queue.Queue`, `concurrent.futures`
  or `Thread.start` in the caller's thread: they take locks in Python. `queue.SimpleQueue` is safe.
- Threads: `storage.system.threads.Pool`, or `start_thread`. No handler runs in those, so they may use anything.
- Other resources: this module's `contextmanager`. Make the release the first call in `finally`, and a C function.
  Put a second release in a nested `finally`.
- State: compute first, then change it in plain assignments with no call between them.
- Another library's code that cannot keep the rule, such as h5py: `with deferred():` around a short piece of work.
"""

import _thread
import contextlib
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar, cast

from replaystore.errors import InvalidValueError

P = ParamSpec("P")
T = TypeVar("T")
_SIGNALS = tuple(map(int, signal.valid_signals()))


def contextmanager(function: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    """As `contextlib.contextmanager`, but the generator is always closed by the time the `with` statement is left.

    With contextlib's, an interrupt inside `__enter__` or `__exit__` leaves the generator suspended for as long as the
    traceback lives, and a notebook keeps the last traceback.
    """

    @wraps(function)
    def block(*args: P.args, **options: P.kwargs) -> AbstractContextManager[T]:
        return cast(AbstractContextManager[T], _Block(function(*args, **options)))

    return block


_weak_manager = contextlib.contextmanager(weakref.proxy)  # drives a generator without keeping it alive


class _Exit:
    """Gives the `with` statement an `__exit__` that holds the only strong reference to the generator.

    The statement keeps `__exit__` on the interpreter's stack, where no traceback refers to it. However the statement
    ends, the interpreter drops it, and that closes the generator.
    """

    def __get__(self, block: "_Block | None", owner: type) -> Callable[..., Any]:
        if block is None:  # `ExitStack` looks the method up on the class
            return lambda block, *error: block.manager.__exit__(*error)
        end = partial(block.manager.__exit__)
        vars(end)["generator"] = vars(block).pop("generator")
        return end


class _Block:
    def __init__(self, generator: Iterator[Any]) -> None:
        self.generator = generator
        self.manager: AbstractContextManager[Any] = _weak_manager(generator)

    def __enter__(self) -> Any:
        return self.manager.__enter__()

    __exit__ = _Exit()


def is_held_by_this_thread(lock: _thread.RLock) -> bool:
    """Whether this thread holds the lock. At the start of a public method, that means a handler has called back in."""
    return lock._is_owned()  # type: ignore[attr-defined, no-any-return]


def refuse_reentry(lock: _thread.RLock, what: str) -> None:
    """Raise if this thread is already inside `with lock:`. `what` names the object, such as "This sampler"."""
    if is_held_by_this_thread(lock):
        raise reentry_error(what)


def reentry_error(what: str) -> InvalidValueError:
    return InvalidValueError(
        f"{what} was called in the middle of another call to it, probably by a signal handler. "
        "In the handler, only raise an exception or set a flag, and make this call afterwards."
    )


def start_thread(function: Callable[[], object], name: str) -> None:
    """Run `function` in a new daemon thread. Raises RuntimeError if no thread can be started."""
    _thread.start_new_thread(_start_named, (function, name))


def _start_named(function: Callable[[], object], name: str) -> None:
    """`Thread.start` waits on an `Event`, so a bare thread calls it. Debuggers see only `Thread` objects."""
    try:
        threading.Thread(target=function, name=name, daemon=True).start()
    except RuntimeError:  # no further thread can be started, so this bare thread does the work
        function()


@contextmanager
def deferred() -> Iterator[None]:
    """Run the Python handlers of signals that arrive inside the block when it ends.

    This replaces the handlers and puts them back, which takes tens of microseconds and resets `signal.siginterrupt`.
    Keep it out of hot paths, and never wait or `yield` inside it.
    """
    if threading.get_ident() != threading.main_thread().ident:
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    arrived: dict[int, FrameType | None] = {}
    is_deferring = True

    def postpone(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            arrived[number] = frame
        else:  # an interrupt cut short the loop that puts the handlers back
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, postpone)
        yield
    finally:
        is_deferring = False
        with ExitStack() as calls:  # each handler runs, even if an earlier one raises
            for number, frame in reversed(arrived.items()):
                calls.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                if signal.getsignal(number) is postpone:
                    signal.signal(number, handler)
