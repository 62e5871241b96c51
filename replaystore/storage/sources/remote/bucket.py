"""The backend for S3, Google Cloud Storage and Azure, through obstore."""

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
from replaystore.storage.sources.remote.backend import RemoteFile, Reply, WritableBackend
from replaystore.storage.sources.remote.retry import map_concurrently, with_retries

_SCHEMES = {"AWS": ("s3", "s3a"), "GOOGLE": ("gs",), "AZURE": ("az", "azure", "abfs", "abfss")}
SERVICES = {scheme: service for service, schemes in _SCHEMES.items() for scheme in schemes}
PART_BYTES = 16 << 20
_MAX_PARTS = 9000
_UPLOAD_THREADS = 4
_ADVICE = {
    "AWS": "Give credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in a profile of ~/.aws.",
    "GOOGLE": "Give credentials in GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
    "AZURE": "Give AZURE_STORAGE_ACCOUNT_NAME, and credentials such as AZURE_STORAGE_ACCOUNT_KEY.",
}
_SERVER_VARIABLE = re.compile("ENDPOINT|BASE_URL|ACCOUNT_NAME|PROFILE")  # the variables that choose a server
_Pairs = tuple[tuple[str, Any], ...]


class Bucket(WritableBackend):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.password is not None or parts.query or parts.fragment:
            raise InvalidValueError(
                f"A {parts.scheme}:// address names a bucket and a path, with no password, ? or #. "
                + _ADVICE[SERVICES[parts.scheme]]
            )
        self._service = SERVICES[parts.scheme]
        self._prefix = parts.path.strip("/")
        self._bucket = f"{parts.scheme}://{parts.netloc}"
        variables = {name: os.environ[name] for name in sorted(os.environ) if name.startswith(self._service + "_")}
        self._environment = tuple(variables.items())
        self.location = f"{self._bucket}/{self._prefix}".rstrip("/")
        self._server_options = tuple(aws.server_options(parts.netloc).items()) if self._service == "AWS" else ()
        server_variables = [(name, value) for name, value in variables.items() if _SERVER_VARIABLE.search(name)]
        self.identity = repr([self.location, dict(self._server_options).get("endpoint"), *server_variables])
        self.access_advice = _ADVICE[self._service] + " A path that does not exist may be refused in the same way."

    @contextmanager
    def get(self, key: str, start: int, stop: int) -> Iterator[Reply]:
        yield fork_proxy.call(self._get, key, start, stop)

    def list_files(self) -> dict[str, RemoteFile]:
        return with_retries(lambda: fork_proxy.call(self._list), unanswered_attempts=3)

    def list_own_file(self) -> dict[str, RemoteFile]:
        with suppress(NotFoundError):
            return {"": with_retries(lambda: fork_proxy.call(self._head), unanswered_attempts=3)}
        return {}

    def digest_matches(self, remote_file: RemoteFile, path: Path) -> bool:
        """Most servers give a file's MD5 as its ETag or, for a multipart upload, the MD5 of the parts' MD5s."""
        with path.open("rb") as file:
            size = _part_bytes(path)
            parts = [_md5(part) for part in iter(lambda: file.read(size), b"")]
        return remote_file.digest in (f"{_md5(b''.join(parts)).hex()}-{len(parts)}", b"".join(parts).hex())

    def send(self, files: Mapping[str, Path], advance: Callable[[float], None]) -> None:
        def put(key: str) -> None:
            reported = 0

            def report(size: int) -> None:
                nonlocal reported
                advance(size - reported)
                reported = size

            callback = None if fork_proxy.is_needed() else report  # a closure cannot be pickled
            with_retries(lambda: fork_proxy.call(self._put, key, files[key], callback))
            report(files[key].stat().st_size)

        map_concurrently(put, list(files), _UPLOAD_THREADS)

    def remove(self, key: str) -> None:
        with_retries(lambda: fork_proxy.call(self._delete, key))

    def _get(self, key: str, start: int, stop: int) -> Reply:
        with self._client(key, "read") as store:
            result = store.get(self._path(key), options={"range": (start, stop)})
            meta = result.meta
            return Reply([bytes(result.bytes())], meta["size"], meta["e_tag"] or "")

    def _list(self) -> dict[str, RemoteFile]:
        with self._client("", "read") as store:
            found = store.list(self._prefix or None).collect()
        listing = {entry["path"].removeprefix(self._prefix).lstrip("/"): _remote_file(entry) for entry in found}
        listing.pop("", None)  # a web console makes a folder as an empty file of its name
        return listing

    def _head(self) -> RemoteFile:
        with self._client("", "read") as store:
            return _remote_file(store.head(self._prefix))

    def _put(self, key: str, path: Path, report: Callable[[int], None] | None) -> None:
        def pieces() -> Iterator[bytes]:
            with path.open("rb") as file:
                while piece := file.read(size):
                    yield piece
                    if report is not None:
                        report(file.tell())

        size = _part_bytes(path)
        multipart = path.stat().st_size > size
        with self._client(key, "multipart" if multipart else "write") as store:
            data = pieces() if multipart else path
            store.put(self._path(key), data, use_multipart=multipart, chunk_size=size, max_concurrency=_UPLOAD_THREADS)

    def _delete(self, key: str) -> None:
        with self._client(key, "write") as store:
            store.delete(self._path(key))

    @contextmanager
    def _client(self, key: str, purpose: str) -> Iterator[Any]:
        """Yield an obstore client, and translate the errors that it raises about `key`."""
        errors = require("obstore.exceptions", "remote")
        try:
            yield _connect(self._bucket, self._environment, self._server_options, purpose)
        except ReplayStoreError:
            raise
        except (errors.BaseError, OSError, ValueError) as error:
            raise self._translate(key, error) from None

    def _translate(self, key: str, error: Exception) -> Exception:
        """obstore gives the HTTP status only in the text of its errors."""
        text = str(error)
        if status := re.search(r"status code: (\d{3})", text):
            code = re.search(r"<Code>(\w{1,60})</Code>", text)
            timed_out = code is not None and code[1] == "RequestTimeout"  # which S3 sends as a 400
            return self.status_error(key, 408 if timed_out else int(status[1]), code[1] if code else "")
        if "configured region" in text:
            return StorageError(f"{self._bucket} is in another region. Set AWS_REGION to the bucket's.")
        if re.search("credential|token", text.partition("Debug source")[0].replace(self._path(key), ""), re.IGNORECASE):
            return AccessDeniedError(f"There are no usable credentials for {self.location}. {_ADVICE[self._service]}")
        if "HTTP error" in text:
            return self.connection_error(key)
        return StorageError(
            f"{self.describe(key)} cannot be used ({type(error).__name__}). "
            f"Check the address and the {self._service}_* variables. {_ADVICE[self._service]}"
        )


def _remote_file(entry: dict[str, Any]) -> RemoteFile:
    return RemoteFile(entry["size"], (entry["e_tag"] or "").strip('"'))


def _part_bytes(path: Path) -> int:
    return max(PART_BYTES, -(-path.stat().st_size // _MAX_PARTS))


def _md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


@lru_cache(16)
def _connect(bucket: str, environment: _Pairs, server: _Pairs, purpose: str) -> Any:
    """`environment` only keys the cache: obstore reads the variables itself.

    obstore's own retries are on only for multipart uploads, where we cannot repeat a single part.
    """
    client = {
        "allow_http": True,  # used only if the user gave an http:// endpoint
        "connect_timeout": timedelta(seconds=backend.CONNECT_SECONDS),
        "timeout": timedelta(seconds=20 * backend.READ_SECONDS),
    }
    if purpose == "read":  # during a long upload, a server sends nothing
        client["read_timeout"] = timedelta(seconds=backend.READ_SECONDS)
    credentials = aws.credential_options() if SERVICES[urlsplit(bucket).scheme] == "AWS" else {}
    return require("obstore.store", "remote").from_url(
        bucket,
        client_options=client,
        retry_config={"max_retries": 5 if purpose == "multipart" else 0},
        **dict(server),
        **credentials,
    )
