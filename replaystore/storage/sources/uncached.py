"""Opening a store to check it: what counts is what the server holds now, not what was cached earlier."""

from collections.abc import Iterator

from replaystore._interrupts import contextmanager
from replaystore.storage.format import root
from replaystore.storage.sources.base import ByteSource
from replaystore.storage.sources.locations import Location, as_text, is_url, is_zip, open_source


@contextmanager
def open_uncached(location: Location) -> Iterator[ByteSource]:
    """Like `open_source`, but every byte at a URL comes from the server, and is removed from the disk at the end."""
    text = as_text(location)
    if not is_url(text):
        yield open_source(text)
        return
    from replaystore.storage.sources.remote.source import RemoteSource, new_namespace
    from replaystore.storage.sources.zip import ZipSource

    anchor = "" if is_zip(text) else root.KEY
    remote = RemoteSource(text.removesuffix("/" + root.KEY), anchor, namespace=new_namespace())
    try:
        yield remote if anchor else ZipSource(remote, remote.size(""))
    finally:
        remote.discard_namespace()
