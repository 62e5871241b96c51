"""Getting back what a signal handler raised while a kernel was returning.

Numba runs a little Python code to wrap each array that a kernel returns. If a handler raises there, the caller gets a
chain of `SystemError`s instead, which `except KeyboardInterrupt` would miss.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def original(error: BaseException) -> BaseException:
    while isinstance(error, SystemError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def unwrapping(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, raising the `original` of a `SystemError`."""

    @wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        try:
            return function(*args, **options)
        except SystemError as error:
            raise original(error) from None

    return call
