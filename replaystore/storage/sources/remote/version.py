"""Identifying the version of the store at a URL. Cached bytes are keyed by it, so two stores never mix."""

from typing import NamedTuple

from replaystore.errors import DamagedStoreError, NotFoundError
from replaystore.storage.sources.remote.backend import Backend
from replaystore.storage.sources.remote.cache import digest

_HEAD_BYTES = 512


class WebPageError(NotFoundError):
    """The server answered with a web page instead of a store's file."""


class RemoteVersion(NamedTuple):
    stamp: str  # a hash of the address and of the start of the root or zip
    ranged: bool  # whether the server sends parts of files
    size: int | None  # of a zip, if the server tells it

    def matches(self, other: "RemoteVersion") -> bool:
        """A server may tell the size in one answer and not in the next, as a CDN does on a cache miss."""
        return self.stamp == other.stamp and (None in (self.size, other.size) or self.size == other.size)


def fetch_version(backend: Backend, key: str) -> RemoteVersion:
    """Identify the current version with one request for the start of `key`, which is a root or a zip.

    A root starts with the checksum of the rest of it, and our zips start with their root. Only other zips need
    the server's ETag, which can differ between servers that hold the same file.
    """
    head = b""
    try:
        with backend.get(key, 0, _HEAD_BYTES) as reply:
            for chunk in reply.chunks:
                head += chunk
                if len(head) > _HEAD_BYTES:
                    break
    except EOFError:
        raise DamagedStoreError(f"{backend.describe(key)} is empty. Upload the store again.") from None
    head = head[:_HEAD_BYTES]
    if len(head) < min(reply.size or 0, _HEAD_BYTES):
        raise backend.connection_error(key)
    if head.lstrip().startswith(b"<"):
        raise WebPageError(
            f"There is no store at {backend.location}: it answers with a web page. "
            "Give the address of the files themselves, not of a page about them or a login."
        )
    etag = "" if b'{"attributes":{"checksum":"' in head else reply.etag
    return RemoteVersion(digest(backend.identity, head, etag), reply.ranged, None if key else reply.size)
