"""The backend for the Hugging Face Hub. It reads as from any web server, and writes through huggingface_hub."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from replaystore._extras import require
from replaystore._messages import advice, notice
from replaystore._progress import printable
from replaystore.errors import InvalidValueError, NotFoundError, StorageError
from replaystore.storage.sources.remote.backend import READ_SECONDS, OfflineError, RemoteFile, Reply, WritableBackend
from replaystore.storage.sources.remote.retry import map_concurrently, with_retries
from replaystore.storage.sources.remote.web import Web, requested_wait

R = TypeVar("R")
_ADDRESS = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?", re.IGNORECASE)
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3})")  # hf_xet tells the status only in its text
_FILES_PER_COMMIT = 50  # the Hub times out a commit that takes more than a minute
_SMALL_BYTES = 1 << 20


class Hub(Web, WritableBackend):
    access_advice = "The dataset is private, read-only or absent. Check its name; run `hf auth login` or set HF_TOKEN."
    rate_limit_advice = (
        "The Hub counts requests in windows of five minutes. Wait, or log in with `hf auth login` for a higher limit. "
        "To read with fewer requests, download the store with `replaystore copy`."
    )
    max_files_in_folder = 10_000
    shows_card = True
    has_visibility = True

    def __init__(self, url: str) -> None:
        self._hub = require("huggingface_hub", "remote")
        self._utils = require("huggingface_hub.utils", "remote")
        match = _ADDRESS.fullmatch(url.rstrip("/"))
        if match is None or {"..", "."} & set((match[3] or "").split("/")):
            raise InvalidValueError("A dataset on the Hub is hf://datasets/OWNER/NAME, then @REVISION or /PATH if any.")
        self._repository = match[1]
        self._revision = unquote(match[2] or "main")
        self._prefix = match[3] or ""
        self._repo = {"repo_id": self._repository, "repo_type": "dataset"}
        self._branch = self._repo | {"revision": self._revision}
        self._endpoint = self._hub.HfApi().endpoint
        files = f"{self._endpoint}/datasets/{self._repository}/resolve/{quote(self._revision, safe='')}"
        super().__init__(f"{files}/{quote(self._prefix)}")
        self.location = match[0]

    def auth(self, request: Any) -> Any:
        """Add the token to a request. requests drops it when the Hub redirects to another host."""
        request.headers.update(self._utils.build_hf_headers(library_name="replaystore"))
        return request

    def get(self, key: str, start: int, stop: int) -> AbstractContextManager[Reply]:
        self._refuse_offline()
        return super().get(key, start, stop)

    def _refuse_offline(self) -> None:
        if self._hub.is_offline_mode():
            raise OfflineError(
                f"HF_HUB_OFFLINE is set, so no request is made for {self.location}. Unset it to allow them."
            )

    def response_error(self, key: str, response: Any) -> Exception:
        """Includes the Hub's reason. A 403 with a reason, such as a full quota, gets no advice to log in."""
        headers, status = response.headers, response.status_code
        code = headers.get("X-Error-Code", "")
        reason = headers.get("X-Error-Message") or _error_in_body(response)
        hint = None
        if code == "GatedRepo":
            hint = "The dataset is gated. Ask for access on its page, then run `hf auth login` or set HF_TOKEN."
        elif status == 403 and reason:
            hint = ""
        detail = _without_secrets(": ".join(filter(None, [code, reason])))
        return self.status_error(key, status, detail, requested_wait(headers), hint)

    def prepare(self, private: bool | None) -> None:
        """Create the repository and the branch if they are missing. An existing one keeps its visibility."""
        if re.fullmatch(r"refs/.*|[0-9a-f]{40}", self._revision) and not self._has_revision(self._revision):
            raise NotFoundError(f"{self._repository} has no revision {self._revision}. Name a branch after the @.")
        is_new = not self._has_revision(None)
        if is_new:
            self._call(lambda api: api.create_repo(private=private, exist_ok=True, **self._repo))
        is_private = bool(self._call(lambda api: api.dataset_info(self._repository)).private)
        visibility = "private" if is_private else "public"
        if private is not None and private != is_private:
            option = advice(python=f"private={private}", command="--private")
            raise InvalidValueError(
                f"The repository {self._repository} exists and is {visibility}, so nothing was uploaded. "
                f"Change that in its settings on the Hub, choose a new name, or leave out {option}."
            )
        if is_new:  # announced only now, since an organisation may make its new repositories private
            readers = "" if is_private else " Anyone can read it. To keep a new repository private, add --private."
            notice(f"Creating a {visibility} repository on the Hub: {self._repository}.{readers}")
        if self._revision != "main" and not self._has_revision(self._revision):
            notice(f"Creating the branch {self._revision} in {self._repository}.")
            # It starts at the repository's first commit, so that it does not hold the store that is on main.
            base = self._call(lambda api: api.list_repo_commits(**self._repo))[-1].commit_id
            self._call(lambda api: api.create_branch(branch=self._revision, revision=base, exist_ok=True, **self._repo))

    def _has_revision(self, revision: str | None) -> bool:
        try:
            self._call(lambda api: api.dataset_info(self._repository, revision=revision))
        except NotFoundError:
            return False
        return True

    def list_files(self) -> dict[str, RemoteFile]:
        """Every file but the .gitattributes that the Hub itself adds."""
        found = self._list(
            lambda api: api.list_repo_tree(path_in_repo=self._prefix or None, recursive=True, **self._branch)
        )
        found.pop(".gitattributes", None)
        return found

    def list_own_file(self) -> dict[str, RemoteFile]:
        return self._list(lambda api: api.get_paths_info(paths=[self._prefix], **self._branch))

    def _list(self, query: Callable[[Any], Iterable[Any]]) -> dict[str, RemoteFile]:
        """The files that `query` finds. A missing repository or branch has none."""
        with suppress(NotFoundError):
            return {
                entry.path.removeprefix(self._prefix).lstrip("/"): RemoteFile(
                    entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id
                )
                for entry in self._call(lambda api: list(query(api)))
                if isinstance(entry, self._hub.RepoFile)
            }
        return {}

    def digest_matches(self, remote_file: RemoteFile, path: Path) -> bool:
        """The Hub gives the SHA-256 of a large file, and the git blob hash of any other."""
        hasher = hashlib.sha256() if len(remote_file.digest) == 64 else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hasher).hexdigest() == remote_file.digest

    def send(self, files: Mapping[str, Path], advance: Callable[[float], None]) -> None:
        def upload(key: str) -> Any:
            size = files[key].stat().st_size
            addition = self._hub.CommitOperationAdd(self._path(key), files[key])
            if size > _SMALL_BYTES:  # the Hub keeps these even without a commit, so a second run skips them
                self._call(lambda api: api.preupload_lfs_files(additions=[addition], **self._branch))
            advance(size)
            return addition

        keys = list(files)
        with self._utils.disable_progress_bars():
            for at in range(0, len(keys), _FILES_PER_COMMIT):
                self._commit(map_concurrently(upload, keys[at : at + _FILES_PER_COMMIT], 4), "Upload with replaystore")

    def remove(self, key: str) -> None:
        self._commit([self._hub.CommitOperationDelete(self._path(key))], "Finish the upload")

    def _commit(self, operations: list[Any], message: str) -> None:
        self._call(lambda api: api.create_commit(operations=operations, commit_message=message, **self._branch))

    def _call(self, action: Callable[[Any], R]) -> R:
        """Run `action` on an `HfApi`, with retries and translated errors."""
        self._refuse_offline()

        def attempt() -> R:
            try:
                return action(self._hub.HfApi(self._endpoint, library_name="replaystore"))
            except (OSError, RuntimeError, ValueError, self._utils.httpx.TransportError) as error:
                raise self._translate(error) from None

        return with_retries(attempt, unanswered_attempts=4)

    def _translate(self, error: BaseException) -> Exception:
        cause = error.__cause__ if type(error) is RuntimeError else error  # an LFS upload's failure comes wrapped
        if (response := getattr(cause, "response", None)) is not None:
            return self.response_error("", response)
        if status := _XET_STATUS.search(str(error)):
            return self._xet_error(int(status[1]))
        if isinstance(cause, self._utils.httpx.TransportError | ConnectionError | TimeoutError):
            return self.connection_error("")
        return StorageError(f"Could not write to {self.location}: {_without_secrets(str(error))}")

    def _xet_error(self, status: int) -> Exception:
        """hf_xet drops the Hub's reason and the time to wait. Asking for an upload token, as it does, gets them."""
        url = f"{self._endpoint}/api/datasets/{self._repository}/xet-write-token/{quote(self._revision, safe='')}"
        headers = self._utils.build_hf_headers(library_name="replaystore")
        with suppress(self._utils.httpx.TransportError):
            response = self._utils.get_session().get(url, headers=headers, timeout=READ_SECONDS)
            if response.status_code == status:
                return self.response_error("", response)
        return self.status_error("", status, "in a Xet upload")


def _error_in_body(response: Any) -> str:
    if "json" in response.headers.get("Content-Type", ""):
        with suppress(ValueError, LookupError, TypeError, RuntimeError):  # httpx may have closed a streamed reply
            return str(response.json()["error"])
    return ""


def _without_secrets(text: str) -> str:
    """The first line of a library's or a server's text, without tokens and the signatures of URLs.

    >>> _without_secrets("No hf_abcdefghijkl at https://host/a?Signature=x today.")
    'No  at https://host/a today'
    """
    return printable(re.sub(r"\?\S+|\bhf_[A-Za-z0-9]{12,}", "", text.partition("\n")[0])[:300].rstrip(". "))
