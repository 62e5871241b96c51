"""Progress bars. Long operations always report progress, but it is drawn only inside `shown()`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: ContextVar["Progress | None"] = ContextVar("progress", default=None)


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a terminal shows them and does not execute them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@contextmanager
def shown() -> Iterator[None]:
    """Draw bars on standard error, if that is a terminal, for the work done inside."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    display = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def task(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`, which any thread may call."""
    display = _display.get()
    if display is None or display.disable:
        yield lambda amount: None
        return
    from rich.markup import escape

    bar = display.add_task(escape(printable(description)), total=total)
    display.start()
    try:
        yield lambda amount: display.advance(bar, amount)
    finally:
        display.remove_task(bar)
        if not display.tasks:
            display.stop()
