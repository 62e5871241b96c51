"""Choosing the backend for a URL."""

from urllib.parse import urlsplit

from replaystore.errors import InvalidValueError
from replaystore.storage.sources.remote.backend import Backend, WritableBackend
from replaystore.storage.sources.remote.bucket import SERVICES, Bucket
from replaystore.storage.sources.remote.hub import Hub
from replaystore.storage.sources.remote.web import Web


def backend_at(url: str) -> Backend:
    try:
        parts = urlsplit(url)
        if not parts.hostname or (parts.scheme.startswith("http") and parts.port == 0):
            raise ValueError("no host")
    except ValueError:  # the URL is not repeated: nobody can tell which part of it is a password
        raise InvalidValueError(
            "This URL has no valid host or bucket. In a password, write / ? # and @ as %2F %3F %23 and %40."
        ) from None
    if parts.scheme == "hf":
        return Hub(url)
    if parts.scheme in SERVICES:
        return Bucket(url)
    if parts.scheme not in ("http", "https"):
        raise InvalidValueError(f"{parts.scheme}:// is not supported. Use https://, s3://, gs://, az:// or hf://.")
    page = parts.path.strip("/").split("/")
    if parts.hostname == "huggingface.co" and page[0] == "datasets" and len(page) >= 3:
        if len(page) == 3:
            return Hub("hf://" + "/".join(page))
        if len(page) >= 5 and page[3] in ("tree", "blob"):  # the address of a page in a browser
            return Hub(f"hf://{'/'.join(page[:3])}@{'/'.join(page[4:])}")
    return Web(url)


def target_at(url: str) -> WritableBackend:
    """The backend for a URL that is to be published to."""
    target = backend_at(url)
    if not isinstance(target, WritableBackend):
        raise InvalidValueError(
            f"{target.location} is a web address, which can only be read. Save to a folder or a zip and put that on "
            "the server, or save to s3://, gs://, az:// or hf://."
        )
    return target
