"""What every kind of server does for us, and what its answers mean.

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
READ_SECONDS = 30.0  # of silence; a slow transfer may take as long as it needs


class TransientError(StorageError):
    """A failure that may be gone at the next attempt."""

    wait = 0.0  # the seconds that the server asked for
    answered = False
    advice = "Check the address, or try again later."  # for when the attempts run out


class OfflineError(StorageError):
    """The user has turned requests to this server off."""


class Reply(NamedTuple):
    """Bytes from where they were asked for or, unless `ranged`, the whole file."""

    chunks: Iterable[bytes]
    size: int | None  # of the whole file; a server without ranges need not tell
    ranged: bool = True
    version: str = ""


class Backend(ABC):
    """The files under a URL. The key "" is the file at the URL itself."""

    location: str  # for messages, so it holds no credentials
    identity: str  # differs whenever the files may differ, as they do between two servers with a bucket of one name
    access_advice: str
    rate_limit_advice = "Wait a few minutes, or use fewer workers."

    @abstractmethod
    def get(self, key: str, start: int, stop: int) -> AbstractContextManager[Reply]:
        """One attempt at bytes [start, stop), or as many as the file has. None at all is an `EOFError`."""

    def name(self, key: str) -> str:
        return f"{self.location}/{key}" if key else self.location

    def refusal(self, key: str, status: int, detail: str = "", wait: float = 0, advice: str | None = None) -> Exception:
        """`detail` is the server's reason, and `advice` takes the place of `access_advice`."""
        answer = f"{self.name(key)} answered {status} {responses.get(status, '')}".rstrip() + (
            f" ({detail})" if detail else ""
        )
        if status == 416:
            return EOFError(answer)
        if status in (404, 410):
            return NotFoundError(f"{answer}. Check the address.")
        if status in (401, 403):
            return AccessDeniedError(f"{answer}. {self.access_advice if advice is None else advice}".rstrip())
        if status in (408, 429) or (status >= 500 and status != 501):
            error = TransientError(answer)
            error.wait, error.answered = wait, True
            error.advice = f"The rate limit was hit. {self.rate_limit_advice}" if status == 429 else "Try again later."
            return error
        return StorageError(f"{answer}.")

    def silence(self, key: str) -> TransientError:
        return TransientError(f"{self.name(key)} could not be reached, or broke off")


class Listed(NamedTuple):
    size: int
    digest: str  # in whatever form the server keeps one


class WritableBackend(Backend):
    """An origin that can be written to. Its methods retry by themselves."""

    most_files_in_folder = 1 << 62
    shows_card = False
    has_visibility = False  # whether `prepare` can make the target private or public

    def prepare(self, private: bool | None) -> None:
        """Create whatever must exist before files can be sent."""

    @abstractmethod
    def listing(self) -> dict[str, Listed]:
        """Every file under the URL, by key."""

    @abstractmethod
    def itself(self) -> dict[str, Listed]:
        """A listing of just the file at the URL itself, which is empty if there is none."""

    @abstractmethod
    def vouches(self, listed: Listed, path: Path) -> bool:
        """Whether the server's own digest shows that it has this file's bytes."""

    @abstractmethod
    def send(self, files: Mapping[str, Path], advance: Callable[[float], None]) -> None:
        """Write files, each whole or not at all, reporting their bytes."""

    @abstractmethod
    def remove(self, key: str) -> None: ...
