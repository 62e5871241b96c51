"""Uploading a store. The root goes last, so a partial upload is never a store, and a second run sends the rest."""

import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from replaystore import _progress
from replaystore.errors import AccessDeniedError, AlreadyExistsError, InvalidValueError, NotFoundError, StorageError
from replaystore.storage.format import root as roots
from replaystore.storage.sources.remote.backend import RemoteFile, WritableBackend
from replaystore.storage.sources.remote.downloader import REQUEST_BYTES
from replaystore.storage.sources.remote.retry import map_concurrently, with_retries

CARD = "README.md"
_MARKER = "unfinished-upload-"  # plus a token for the contents, so that only the same upload can resume
_MAX_ROUNDS = 3


def refuse_occupied(target: WritableBackend, token: str) -> dict[str, RemoteFile]:
    """List the target's files. Refuse it if it holds anything but its owner's card, or part of this same upload."""
    existing = target.list_files()
    others = existing.keys() - ({CARD} if target.shows_card else set())
    if roots.KEY in existing:
        what = "a store"
    elif not others or _MARKER + token in existing:
        return existing
    elif any(key.startswith(_MARKER) for key in existing):
        what = "an unfinished upload of other episodes"
    else:
        what = f"other files, such as {min(others)!r:.80}"
    raise AlreadyExistsError(f"{target.location} already holds {what}. Choose a new path, or remove what is there.")


def publish_folder(target: WritableBackend, folder: Path, token: str, card: str | None) -> None:
    """Upload the store in `folder`. `token` is a hash of its contents."""
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    name, count = Counter(key.partition("/")[0] for key in files).most_common(1)[0]
    if count > target.max_files_in_folder:
        raise InvalidValueError(
            f"{name} has {count:,} files, and {target.location} allows {target.max_files_in_folder:,} in a folder. "
            "Save parts of the dataset to several paths."
        )
    root = {roots.KEY: files.pop(roots.KEY)}
    marker = _MARKER + token
    existing = refuse_occupied(target, token)
    with tempfile.TemporaryDirectory() as scratch:
        if card is not None and CARD not in existing:
            files[CARD] = Path(scratch, CARD)
            files[CARD].write_text(card, "utf-8")
        if marker not in existing:
            Path(scratch, marker).write_text("Run the same `replaystore copy` again to finish this upload.\n")
            target.send({marker: Path(scratch, marker)}, lambda size: None)
        existing = _upload_verified(target, files, existing, target.list_files)
    if any(key.startswith(_MARKER) and key != marker for key in existing):
        raise AlreadyExistsError(f"Someone else is uploading to {target.location} too. Choose a new path.")
    _upload_verified(target, root, {}, target.list_files)
    with suppress(AccessDeniedError, NotFoundError):  # a user may lack the right to delete; the store is complete
        target.remove(marker)


def refuse_existing_file(target: WritableBackend) -> None:
    """Refuse to publish a zip where a file already exists."""
    if target.list_own_file():
        raise AlreadyExistsError(f"{target.location} already exists. Choose a new path, or remove what is there.")


def publish_file(target: WritableBackend, path: Path) -> None:
    refuse_existing_file(target)
    _upload_verified(target, {"": path}, {}, target.list_own_file)


def _upload_verified(
    target: WritableBackend,
    files: Mapping[str, Path],
    existing: dict[str, RemoteFile],
    listing: Callable[[], dict[str, RemoteFile]],
) -> dict[str, RemoteFile]:
    """Upload the files that the server lacks until all are verified, and return its last listing."""

    def find_mismatches(keys: list[str]) -> list[str]:
        with _progress.task("Verifying", len(keys)) as advance:

            def check(key: str) -> bool:
                same = key in existing and _server_has(target, key, existing[key], files[key])
                advance(1)
                return same

            return [key for key, same in zip(keys, map_concurrently(check, keys, 4), strict=True) if not same]

    remaining = find_mismatches(list(files))
    for _ in range(_MAX_ROUNDS):
        with _progress.task("Uploading", sum(files[key].stat().st_size for key in remaining)) as advance:
            target.send({key: files[key] for key in remaining}, advance)
        existing = listing()
        remaining = find_mismatches(remaining)
        if not remaining:
            return existing
    for key in {roots.KEY, ""} & set(remaining):  # a damaged root or zip must not pass for a store
        target.remove(key)
    raise StorageError(f"{target.describe(remaining[0])} arrived changed {_MAX_ROUNDS} times. Nothing was published.")


def _server_has(target: WritableBackend, key: str, remote_file: RemoteFile, path: Path) -> bool:
    """Compare by the server's digest if we can compute that kind, and otherwise by reading the file back."""
    if remote_file.size != path.stat().st_size:
        return False
    if target.digest_matches(remote_file, path):
        return True
    with path.open("rb") as file:
        return all(
            with_retries(partial(_read_range, target, key, at)) == file.read(REQUEST_BYTES)
            for at in range(0, remote_file.size, REQUEST_BYTES)
        )


def _read_range(target: WritableBackend, key: str, start: int) -> bytes:
    with target.get(key, start, start + REQUEST_BYTES) as reply:
        return b"".join(reply.chunks)
