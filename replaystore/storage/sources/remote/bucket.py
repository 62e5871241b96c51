"""Files in S3, Google Cloud Storage and Azure, through obstore."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from replaystore._extras import require
from replaystore.errors import AccessDeniedError, InvalidValueError, NotFoundError, ReplayStoreError, StorageError
from replaystore.storage.sources.remote import aws, backend, fork_proxy
from replaystore.storage.sources.remote.backend import Listed, Reply, WritableBackend
from replaystore.storage.sources.remote.retry import retrying, side_by_side

SERVICES = {
    "s3": "AWS",
    "s3a": "AWS",
    "gs": "GOOGLE",
    "az": "AZURE",
    "azure": "AZURE",
    "abfs": "AZURE",
    "abfss": "AZURE",
}
PART_BYTES = 16 << 20
_MOST_PARTS = 9000
_UPLOADS = 4
_ADVICE = {
    "AWS": "Give credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in a profile of ~/.aws.",
    "GOOGLE": "Give credentials in GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
    "AZURE": "Give AZURE_STORAGE_ACCOUNT_NAME, and credentials such as AZURE_STORAGE_ACCOUNT_KEY.",
}
_PLACES = ("ENDPOINT", "BASE_URL", "ACCOUNT_NAME", "PROFILE")  # in the names of variables that choose a server
_Pairs = tuple[tuple[str, Any], ...]


class Bucket(WritableBackend):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.password is not None or parts.query or parts.fragment:
            raise InvalidValueError(
                f"A {parts.scheme}:// address names a bucket and a path, with no password, ? or #. "
                + _ADVICE[SERVICES[parts.scheme]]
            )
        self._service, self._prefix = SERVICES[parts.scheme], parts.path.strip("/")
        self._bucket = f"{parts.scheme}://{parts.netloc}"
        self._settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith(self._service + "_")))
        self.location = f"{self._bucket}/{self._prefix}".rstrip("/")
        self._server = tuple(aws.server_options(parts.netloc).items()) if self._service == "AWS" else ()
        places = [item for item in self._settings if any(place in item[0] for place in _PLACES)]
        self.identity = repr([self.location, dict(self._server).get("endpoint"), *places])
        self.access_advice = _ADVICE[self._service] + " A path that does not exist may be refused in the same way."

    @contextmanager
    def get(self, key: str, start: int, stop: int) -> Iterator[Reply]:
        yield fork_proxy.call(self._get, key, start, stop)

    def listing(self) -> dict[str, Listed]:
        return retrying(lambda: fork_proxy.call(self._list), unanswered=3)

    def itself(self) -> dict[str, Listed]:
        with suppress(NotFoundError):
            return {"": retrying(lambda: fork_proxy.call(self._head), unanswered=3)}
        return {}

    def vouches(self, listed: Listed, path: Path) -> bool:
        """Most servers give a file's MD5 as its ETag or, if it came in parts, the MD5 of theirs."""
        with path.open("rb") as file:
            size = _part_bytes(path)
            parts = [_md5(part) for part in iter(lambda: file.read(size), b"")]
        return listed.digest in (f"{_md5(b''.join(parts)).hex()}-{len(parts)}", b"".join(parts).hex())

    def send(self, files: Mapping[str, Path], advance: Callable[[float], None]) -> None:
        def put(key: str) -> None:
            told = 0

            def reached(size: int) -> None:
                nonlocal told
                advance(size - told)
                told = size

            retrying(
                lambda: fork_proxy.call(self._put, key, files[key], reached if fork_proxy.in_this_process() else None)
            )
            reached(files[key].stat().st_size)

        side_by_side(put, list(files), _UPLOADS)

    def remove(self, key: str) -> None:
        retrying(lambda: fork_proxy.call(self._delete, key))

    def _get(self, key: str, start: int, stop: int) -> Reply:
        with self._store(key, "read") as store:
            result = store.get(self._path(key), options={"range": (start, stop)})
            meta = result.meta
            return Reply([bytes(result.bytes())], meta["size"], True, meta["e_tag"] or "")

    def _list(self) -> dict[str, Listed]:
        with self._store("", "read") as store:
            found = store.list(self._prefix or None).collect()
        listing = {entry["path"].removeprefix(self._prefix).lstrip("/"): _listed(entry) for entry in found}
        listing.pop("", None)  # a web console makes a folder as an empty file of its name
        return listing

    def _head(self) -> Listed:
        with self._store("", "read") as store:
            return _listed(store.head(self._prefix))

    def _put(self, key: str, path: Path, reached: Callable[[int], None] | None) -> None:
        def pieces() -> Iterator[bytes]:
            with path.open("rb") as file:
                while piece := file.read(size):
                    yield piece
                    if reached is not None:
                        reached(file.tell())

        size = _part_bytes(path)
        parts = path.stat().st_size > size
        with self._store(key, "parts" if parts else "write") as store:
            contents = pieces() if parts else path
            store.put(self._path(key), contents, use_multipart=parts, chunk_size=size, max_concurrency=_UPLOADS)

    def _delete(self, key: str) -> None:
        with self._store(key) as store:
            store.delete(self._path(key))

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    @contextmanager
    def _store(self, key: str, purpose: str = "write") -> Iterator[Any]:
        errors = require("obstore.exceptions", "remote")
        try:
            yield _connect(self._bucket, self._settings, self._server, purpose)
        except ReplayStoreError:
            raise
        except (errors.BaseError, OSError, ValueError) as error:
            raise self._translated(key, error) from None

    def _translated(self, key: str, error: Exception) -> Exception:
        """obstore tells the status only in its text."""
        text = str(error)
        if status := re.search(r"status code: (\d{3})", text):
            code = re.search(r"<Code>(\w{1,60})</Code>", text)
            late = code is not None and code[1] == "RequestTimeout"  # which S3 sends as a 400
            return self.refusal(key, 408 if late else int(status[1]), code[1] if code else "")
        if "configured region" in text:
            return StorageError(f"{self._bucket} is in another region. Set AWS_REGION to the bucket's.")
        if re.search("credential|token", text.partition("Debug source")[0].replace(self._path(key), ""), re.IGNORECASE):
            return AccessDeniedError(f"There are no usable credentials for {self.location}. {_ADVICE[self._service]}")
        if "HTTP error" in text:
            return self.silence(key)
        return StorageError(
            f"{self.name(key)} cannot be used ({type(error).__name__}). "
            f"Check the address and the {self._service}_* variables. {_ADVICE[self._service]}"
        )


def _listed(entry: dict[str, Any]) -> Listed:
    return Listed(entry["size"], (entry["e_tag"] or "").strip('"'))


def _part_bytes(path: Path) -> int:
    return max(PART_BYTES, -(-path.stat().st_size // _MOST_PARTS))


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


@lru_cache(16)
def _connect(bucket: str, settings: _Pairs, server: _Pairs, purpose: str) -> Any:
    """obstore reads `settings` from the environment itself. It retries only parts, which we could not repeat alone."""
    client = {
        "allow_http": True,  # only an endpoint that the user gave as http:// is one
        "connect_timeout": timedelta(seconds=backend.CONNECT_SECONDS),
        "timeout": timedelta(seconds=20 * backend.READ_SECONDS),
    }
    if purpose == "read":  # a server is rightly silent during a long upload
        client["read_timeout"] = timedelta(seconds=backend.READ_SECONDS)
    credentials = aws.credential_options() if SERVICES[urlsplit(bucket).scheme] == "AWS" else {}
    return require("obstore.store", "remote").from_url(
        bucket,
        client_options=client,
        retry_config={"max_retries": 5 if purpose == "parts" else 0},
        **dict(server),
        **credentials,
    )
