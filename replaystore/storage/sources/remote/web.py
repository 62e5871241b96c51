"""The read-only backend for any static web server."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any
from urllib.parse import quote, urlsplit

from replaystore._extras import require
from replaystore._interrupts import contextmanager
from replaystore.errors import StorageError
from replaystore.storage.sources.remote import backend
from replaystore.storage.sources.remote.backend import Backend, Reply

_local = threading.local()


class Web(Backend):
    access_advice = "If it needs a password, put that in ~/.netrc or in the URL; a signed URL may have expired."
    auth: Any = None  # for requests; with None, credentials come from the URL or ~/.netrc

    def __init__(self, url: str) -> None:
        self._parts = parts = urlsplit(url)._replace(fragment="")
        self.location = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().rstrip("/")
        self.identity = f"{self.location} {parts.username} {parts.query}"

    def url(self, key: str) -> str:
        path = self._parts.path.rstrip("/")
        return self._parts._replace(path=f"{path}/{quote(key)}" if key else path).geturl()

    @contextmanager
    def get(self, key: str, start: int, stop: int) -> Iterator[Reply]:
        requests = require("requests", "remote")
        try:
            with _session().get(
                self.url(key),
                headers={"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"},
                auth=self.auth,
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
            return Reply(chunks, int(length) if is_unencoded and length.isdecimal() else None, etag, ranged=False)
        content_range = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d{1,18})", headers.get("Content-Range", ""))
        if not is_unencoded or content_range is None or int(content_range[1]) != start:
            raise StorageError(
                f"{self.describe(key)} answered with other bytes than were asked for. "
                "The server, or a proxy, must not compress or change the files."
            )
        return Reply(chunks, int(content_range[2]), etag)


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


@cache
def _adapter_class() -> Any:
    """An `HTTPAdapter` that an interrupt cannot leave locked. It is defined here because requests is optional."""
    urllib3 = require("urllib3", "remote")
    usual = {"http": urllib3.HTTPConnectionPool, "https": urllib3.HTTPSConnectionPool}
    # urllib3's own queue takes its lock in Python: see `_interrupts`
    queue: Any = staticmethod(lambda max_size: SimpleQueue())
    safe = {scheme: type(pool.__name__, (pool,), {"QueueCls": queue}) for scheme, pool in usual.items()}

    def with_safe_pools(manager: Any) -> Any:
        if manager.pool_classes_by_scheme == usual:  # a SOCKS proxy has its own
            manager.pool_classes_by_scheme = safe
        return manager

    class Adapter(require("requests.adapters", "remote").HTTPAdapter):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(pool_maxsize=1)
            with_safe_pools(self.poolmanager)

        def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
            return with_safe_pools(super().proxy_manager_for(proxy, **options))

    return Adapter


def _session() -> Any:
    """This thread's session. It must not be shared with other threads, nor with a forked child."""
    if getattr(_local, "process", None) != os.getpid():
        new = require("requests", "remote").Session()
        for scheme in ("http://", "https://"):
            new.mount(scheme, _adapter_class()())
        _local.session = new
        _local.process = os.getpid()
    return _local.session
