"""One state of the files at a URL. Whatever is cached belongs to one, so bytes of two stores never meet."""

from typing import NamedTuple

from replaystore.errors import DamagedStoreError, NotFoundError
from replaystore.storage.sources.remote.backend import Backend
from replaystore.storage.sources.remote.cache import digest

_HEAD_BYTES = 512


class WebPageError(NotFoundError):
    """The server answered with a web page instead of a store's file."""


class RemoteVersion(NamedTuple):
    stamp: str
    ranged: bool  # whether the server sends parts of files
    size: int | None  # of a zip, if the server tells it

    def matches(self, other: "RemoteVersion") -> bool:
        """A server may tell the size in one answer and not in the next, as a CDN does on a cache miss."""
        return self.stamp == other.stamp and (None in (self.size, other.size) or self.size == other.size)


def current(origin: Backend, key: str) -> RemoteVersion:
    """One attempt to learn the edition from the start of a root or a zip.

    A root starts with the checksum of the rest of it, and our zips start with their root. Only for other zips must
    the server's ETag do, which mirrors of one file may not agree on.
    """
    head = b""
    try:
        with origin.get(key, 0, _HEAD_BYTES) as reply:
            for chunk in reply.chunks:
                head += chunk
                if len(head) > _HEAD_BYTES:
                    break
    except EOFError:
        raise DamagedStoreError(f"{origin.name(key)} is empty. Upload the store again.") from None
    head = head[:_HEAD_BYTES]
    if len(head) < min(reply.size or 0, _HEAD_BYTES):
        raise origin.silence(key)
    if head.lstrip().startswith(b"<"):
        raise WebPageError(
            f"There is no store at {origin.location}: it answers with a web page. "
            "Give the address of the files themselves, not of a page about them or a login."
        )
    version = "" if b'{"attributes":{"checksum":"' in head else reply.version
    return RemoteVersion(digest(origin.identity, head, version), reply.ranged, None if key else reply.size)
