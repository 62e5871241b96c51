"""Opening a store in order to check it, so that a URL gives the server's current bytes and not cached ones."""

from collections.abc import Iterator

from replaystore._interrupts import contextmanager
from replaystore.storage.sources.base import ByteSource
from replaystore.storage.sources.locations import Location, as_text, is_url, open_source


@contextmanager
def open_uncached(location: Location) -> Iterator[ByteSource]:
    """Like `open_source`, but a URL is downloaded into a private namespace of the cache, which is removed at the end.

    Files in the shared cache that turn out to differ from the server's are dropped.
    """
    if not is_url(as_text(location)):
        yield open_source(location)
        return
    from replaystore.storage.sources.remote.cache import Cache, new_namespace  # slow to import

    namespace = new_namespace()
    try:
        yield open_source(location, namespace)
    finally:
        Cache().discard(namespace)
