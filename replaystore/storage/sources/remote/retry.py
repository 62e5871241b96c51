"""Running requests concurrently, and retrying those that fail."""

import random
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeVar

from replaystore.storage.sources.remote.backend import TransientError
from replaystore.storage.system.threads import Pool, pause

T = TypeVar("T")
R = TypeVar("R")
CONNECTIONS = 16
ATTEMPTS = 9
FIRST_WAIT = 0.25  # seconds; it doubles, so that all waits come to about a minute
MAX_WAIT = 330.0  # the Hub counts requests in windows of five minutes
_single_requests = Pool("request", CONNECTIONS)  # separate, so that they do not queue behind a large download
_pool = cache(partial(Pool, "network"))  # one for each number of threads


def map_concurrently(function: Callable[[T], R], items: Sequence[T], threads: int = CONNECTIONS) -> list[R]:
    """Apply `function` to each item. The first error, or Ctrl-C, is raised at once, and the rest is abandoned."""
    return _pool(threads).map(function, items, wait=False)


def with_retries(attempt: Callable[[], R], attempts: int = ATTEMPTS, unanswered_attempts: int = ATTEMPTS) -> R:
    """Retry a `TransientError` with exponential backoff. A server that never answers gets `unanswered_attempts`."""
    count = 0
    while True:
        count += 1
        try:
            return _single_requests.call_detached(attempt)
        except TransientError as error:
            if error.wait > MAX_WAIT:
                raise TransientError(f"{error}, and asks for a wait of {error.wait:.0f} s. {error.advice}") from None
            if count >= (attempts if error.answered else min(attempts, unanswered_attempts)):
                raise TransientError(f"{error}, in {count} attempts. {error.advice}") from None
            pause(error.wait + FIRST_WAIT * 2 ** (count - 1) * random.SystemRandom().uniform(0.5, 1.5))
