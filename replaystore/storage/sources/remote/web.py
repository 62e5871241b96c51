"""The read-only backend for any static web server."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

from replaystore._extras import require
from replaystore._interrupts import contextmanager
from replaystore.errors import StorageError
from replaystore.storage.sources.remote import backend, sessions
from replaystore.storage.sources.remote.backend import Backend, Reply


class Web(Backend):
    access_advice = "If it needs a password, put that in ~/.netrc or in the URL; a signed URL may have expired."

    def __init__(self, url: str) -> None:
        self._parts = parts = urlsplit(url)._replace(fragment="")
        self.location = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().rstrip("/")
        self.identity = f"{self.location} {parts.username} {parts.query}"

    def url(self, key: str) -> str:
        path = self._parts.path.rstrip("/")
        return self._parts._replace(path=f"{path}/{quote(key)}" if key else path).geturl()

    def authorization(self) -> Any:
        """The `auth` argument for requests. With None, credentials come from the URL or ~/.netrc."""
        return None

    @contextmanager
    def get(self, key: str, start: int, stop: int) -> Iterator[Reply]:
        requests = require("requests", "remote")
        try:
            with sessions.session().get(
                self.url(key),
                headers={"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"},
                auth=self.authorization(),
                timeout=(backend.CONNECT_SECONDS, backend.READ_SECONDS),
                stream=True,
            ) as response:
                yield self._reply(key, start, response)
        except requests.RequestException as error:
            if isinstance(error, requests.exceptions.SSLError) and "CERTIFICATE" in str(error):
                raise StorageError(
                    f"The certificate of {self.location} is not trusted. "
                    "If your organisation has its own authority, set REQUESTS_CA_BUNDLE to its file."
                ) from None
            if isinstance(error, ValueError | requests.TooManyRedirects):
                raise StorageError(f"{self.describe(key)} cannot be fetched: {type(error).__name__}.") from None
            raise self.connection_error(key) from None

    def response_error(self, key: str, response: Any) -> Exception:
        return self.status_error(key, response.status_code, wait=requested_wait(response.headers))

    def _reply(self, key: str, start: int, response: Any) -> Reply:
        headers, status = response.headers, response.status_code
        if status not in (200, 206):
            raise self.response_error(key, response)
        chunks = response.iter_content(1 << 20)
        etag = headers.get("ETag") or headers.get("Last-Modified", "")
        is_unencoded = headers.get("Content-Encoding", "identity") == "identity"
        if status == 200:
            length = headers.get("Content-Length", "")
            return Reply(chunks, int(length) if is_unencoded and length.isdecimal() else None, False, etag)
        content_range = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d{1,18})", headers.get("Content-Range", ""))
        if not is_unencoded or content_range is None or int(content_range[1]) != start:
            raise StorageError(
                f"{self.describe(key)} answered with other bytes than were asked for. "
                "The server, or a proxy, must not compress or change the files."
            )
        return Reply(chunks, int(content_range[2]), True, etag)


def requested_wait(headers: Any) -> float:
    """The seconds until a server will take requests again.

    >>> [requested_wait(headers) for headers in ({"Retry-After": "7"}, {"RateLimit": '"api";r=0;t=55'}, {})]
    [7.0, 55.0, 0.0]
    """
    urllib3 = require("urllib3", "remote")
    with suppress(urllib3.exceptions.InvalidHeader):
        return float(urllib3.Retry().parse_retry_after(headers.get("Retry-After", "")))
    exhausted = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(exhausted[1]) if exhausted else 0.0
