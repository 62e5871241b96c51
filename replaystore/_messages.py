"""Wording that messages share, and advice that differs between Python and the command line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from replaystore._progress import printable

_in_command = False  # for the whole process, since a command's worker threads raise errors too


@contextmanager
def command_line() -> Iterator[None]:
    """Inside this block, `advice` and `notice` address the user of the command line."""
    global _in_command
    before = _in_command
    _in_command = True
    try:
        yield
    finally:
        _in_command = before


def advice(*, python: str, command: str) -> str:
    """The advice that the user can follow: a call in Python, or a flag or a command on the command line.

    >>> with command_line():
    ...     advice(python="Pass private=True.", command="Add --private.")
    'Add --private.'
    """
    return command if _in_command else python


def notice(text: str) -> None:
    """Print `text` on standard error, but only under the command line."""
    if _in_command:
        print(printable(text), file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "row"), counted(2000, "row")
    ('1 row', '2,000 rows')
    """
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
