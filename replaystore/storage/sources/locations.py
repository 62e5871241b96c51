"""Open the byte source for a path or URL (a folder, a zip or a server), and read the store's root from it."""

import os
import re
import zipfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from replaystore._interrupts import contextmanager
from replaystore._messages import advice
from replaystore.errors import InvalidTypeError, InvalidValueError, NotFoundError
from replaystore.storage.format import root
from replaystore.storage.format.root_parsing import decode, foreign_store
from replaystore.storage.sources.base import ByteSource
from replaystore.storage.sources.folder import Folder
from replaystore.storage.sources.zip import LocalFile, ZipSource

Location = str | os.PathLike[str]


def as_text(location: Any) -> str:
    """Normalise a user's location to a local path or a URL."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidTypeError(f"Expected the path of a store, not {location!r:.80}.")
    if text.lower().startswith("file:///"):
        return unquote(text[len("file://") :])
    return text.strip() if is_url(text.strip()) else os.path.expanduser(text)


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", text) is not None


def is_zip(text: str) -> bool:
    """
    >>> is_zip("a.ZIP"), is_zip("https://host/a.zip?download=1"), is_zip("https://host/a?from=b.zip")
    (True, True, False)
    """
    return (re.split("[?#]", text)[0] if is_url(text) else text).lower().endswith(".zip")


def writable_path(location: Location) -> str:
    """The location as a local path. A zip or a URL is refused."""
    text = as_text(location)
    if is_url(text) or is_zip(text):
        next_step = advice(python="use data.save(...)", command="run `replaystore copy FOLDER TARGET`")
        raise InvalidValueError(
            f"Episodes are written to a local folder, not to a zip or a URL. Write them there, then {next_step}."
        )
    return text


def open_source(location: Location, namespace: str = "") -> ByteSource:
    """`namespace` gives a URL its own part of the cache: see `open_uncached`."""
    text = as_text(location)
    if is_url(text):
        from replaystore.storage.sources.remote.source import RemoteSource  # slow to import

        if is_zip(text):
            return ZipSource(RemoteSource(text, "", namespace=namespace))
        return RemoteSource(text.removesuffix("/" + root.KEY), root.KEY, namespace=namespace)
    if os.path.isfile(text) and (is_zip(text) or zipfile.is_zipfile(text)):
        return ZipSource(LocalFile(text))
    return Folder(text)


@contextmanager
def open_uncached(location: Location) -> Iterator[ByteSource]:
    """Like `open_source`, for checking a store: a URL gives the server's current bytes, and not cached ones.

    They go into a private namespace of the cache, which is removed at the end. Shared files that differ are dropped.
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


def read_root_bytes(source: ByteSource) -> bytes:
    data = source.document(root.KEY, root.MAX_BYTES)
    if data is not None:
        return data
    if source.document(".zgroup", root.MAX_BYTES) is not None:
        raise foreign_store(source.location)
    if isinstance(source, Folder) and os.path.isdir(source.path(root.EPISODES[1:])):
        raise source.damaged(root.KEY, "is missing, so the store was copied only in part, or has lost its root")
    if isinstance(source, Folder) and not os.path.lexists(source.location):
        raise NotFoundError(f"There is no store at {source.location}: nothing is there.")
    create = advice(python="rs.create", command="`replaystore record`")
    raise NotFoundError(
        f"There is no store at {source.location}: it holds no {root.KEY}. "
        f"Make one with {create}, or import a dataset of another format with `replaystore convert`."
    )


def read_root(source: ByteSource) -> root.Root:
    return decode(read_root_bytes(source), source.location)
