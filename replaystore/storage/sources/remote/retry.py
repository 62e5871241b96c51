"""Making requests side by side, and making them again."""

import itertools
import random
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from replaystore.storage.sources.remote.backend import TransientError
from replaystore.storage.system.threads import Pool, pause

T = TypeVar("T")
R = TypeVar("R")
CONNECTIONS = 16
ATTEMPTS = 9
FIRST_WAIT = 0.25  # seconds; it doubles, so that all waits come to about a minute
LONGEST_WAIT = 330.0  # the Hub counts requests in windows of five minutes
_single_requests = Pool("request", CONNECTIONS)  # separate, so that they do not queue behind a large download


@cache
def _pool(threads: int) -> Pool:
    return Pool("network", threads)


def side_by_side(function: Callable[[T], R], items: Sequence[T], threads: int = CONNECTIONS) -> list[R]:
    """`function` of each item. The first failure, or Ctrl-C, is raised at once, and the others are abandoned."""
    return _pool(threads).map(function, items, wait=False)


def retrying(attempt: Callable[[], R], attempts: int = ATTEMPTS, unanswered: int = ATTEMPTS) -> R:
    """Try with growing waits. A server that does not answer at all gets only `unanswered` attempts."""
    for count in itertools.count(1):
        try:
            return _single_requests.call_detached(attempt)
        except TransientError as error:
            if error.wait > LONGEST_WAIT:
                raise TransientError(f"{error}, and asks for a wait of {error.wait:.0f} s. {error.advice}") from None
            if count >= (attempts if error.answered else min(attempts, unanswered)):
                raise TransientError(f"{error}, in {count} attempts. {error.advice}") from None
            pause(error.wait + FIRST_WAIT * 2 ** (count - 1) * random.SystemRandom().uniform(0.5, 1.5))
    raise AssertionError("the count has no end")
