"""The interface that each kind of server implements, and the errors that its HTTP statuses become.

Messages are built from the status and the address alone. A client library's own text may hold a signed URL or a key.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from http.client import responses
from pathlib import Path
from typing import NamedTuple

from replaystore.errors import AccessDeniedError, NotFoundError, StorageError

CONNECT_SECONDS = 10.0
READ_SECONDS = 30.0  # without any byte arriving; a slow transfer may take as long as it needs


class TransientError(StorageError):
    """A failure that is worth retrying."""

    wait = 0.0  # the seconds that the server asked for
    answered = False  # whether the server sent a status, rather than nothing
    advice = "Check the address, or try again later."  # for when the attempts run out


class OfflineError(StorageError):
    """The user has turned requests to this server off."""


class Reply(NamedTuple):
    """The answer to a range request: the requested bytes if `ranged`, and otherwise the whole file."""

    chunks: Iterable[bytes]
    size: int | None  # of the whole file; a server without ranges need not tell
    etag: str  # or the modification time, or ""
    ranged: bool = True


class Backend(ABC):
    """The files under a URL. The key "" is the file at the URL itself."""

    location: str  # for messages, so it holds no credentials
    identity: str  # the cache key; it also tells apart two servers that have a bucket of the same name
    access_advice: str  # what to do about a 401 or 403
    rate_limit_advice = "Wait a few minutes, or use fewer workers."

    @abstractmethod
    def get(self, key: str, start: int, stop: int) -> AbstractContextManager[Reply]:
        """Request bytes [start, stop) once. The file may end sooner; if it ends before `start`, raise `EOFError`."""

    def describe(self, key: str) -> str:
        return f"{self.location}/{key}" if key else self.location

    def status_error(
        self, key: str, status: int, detail: str = "", wait: float = 0, advice: str | None = None
    ) -> Exception:
        """The error for an HTTP status. `detail` is the server's reason, and `advice` replaces `access_advice`."""
        answer = f"{self.describe(key)} answered {status} {responses.get(status, '')}".rstrip()
        if detail:
            answer += f" ({detail})"
        if status == 416:
            return EOFError(answer)
        if status in (404, 410):
            return NotFoundError(f"{answer}. Check the address.")
        if status in (401, 403):
            return AccessDeniedError(f"{answer}. {self.access_advice if advice is None else advice}".rstrip())
        if status in (408, 429) or (status >= 500 and status != 501):
            error = TransientError(answer)
            error.wait = wait
            error.answered = True
            error.advice = f"The rate limit was hit. {self.rate_limit_advice}" if status == 429 else "Try again later."
            return error
        return StorageError(f"{answer}.")

    def connection_error(self, key: str) -> TransientError:
        return TransientError(f"{self.describe(key)} could not be reached, or broke off")


class RemoteFile(NamedTuple):
    size: int
    digest: str  # in whatever form the server keeps one


class WritableBackend(Backend):
    """A backend that can be written to. The methods added here do their own retries."""

    max_files_in_folder = 1 << 62
    shows_card = False  # whether the server displays a README.md as the dataset's page
    has_visibility = False  # whether `prepare` can make the target private or public
    _prefix: str  # the URL's path inside its bucket or repository

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def prepare(self, private: bool | None) -> None:
        """Create whatever must exist before files can be sent."""

    @abstractmethod
    def list_files(self) -> dict[str, RemoteFile]:
        """Every file under the URL, by key."""

    @abstractmethod
    def list_own_file(self) -> dict[str, RemoteFile]:
        """A listing of just the file at the URL itself, which is empty if there is none."""

    @abstractmethod
    def digest_matches(self, remote_file: RemoteFile, path: Path) -> bool:
        """Whether the server's digest proves that it has the bytes at `path`. False may just mean an unknown digest."""

    @abstractmethod
    def send(self, files: Mapping[str, Path], advance: Callable[[float], None]) -> None:
        """Upload files by key, each atomically, and call `advance` with the number of bytes sent."""

    @abstractmethod
    def remove(self, key: str) -> None: ...
