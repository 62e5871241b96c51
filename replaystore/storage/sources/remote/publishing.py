"""Putting finished files on a server, so that half an upload is never a store and a second try sends only the rest."""

import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from replaystore import _progress
from replaystore.errors import AccessDeniedError, AlreadyExistsError, InvalidValueError, NotFoundError, StorageError
from replaystore.storage.format import root as roots
from replaystore.storage.sources.remote.backend import Listed, WritableBackend
from replaystore.storage.sources.remote.downloader import REQUEST_BYTES
from replaystore.storage.sources.remote.retry import retrying, side_by_side

CARD = "README.md"
_MARKER = "unfinished-upload-"  # and what is being uploaded, so that only the same upload goes on where it stopped
_ROUNDS = 3


def refuse_occupied(target: WritableBackend, token: str) -> dict[str, Listed]:
    """What the target holds: nothing, a card of its owner's, or the start of this same upload."""
    found = target.listing()
    others = found.keys() - ({CARD} if target.shows_card else set())
    if roots.KEY in found or (others and _MARKER + token not in found):
        what = "a store" if roots.KEY in found else f"other files, such as {min(others)!r:.80}"
        if roots.KEY not in found and any(key.startswith(_MARKER) for key in found):
            what = "an unfinished upload of other episodes"
        raise AlreadyExistsError(f"{target.location} already holds {what}. Choose a new path, or remove what is there.")
    return found


def publish_folder(target: WritableBackend, folder: Path, token: str, card: str | None) -> None:
    """Upload the store in `folder`. `token` stands for its contents."""
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    name, count = Counter(key.partition("/")[0] for key in files).most_common(1)[0]
    if count > target.most_files_in_folder:
        raise InvalidValueError(
            f"{name} has {count:,} files, and {target.location} allows {target.most_files_in_folder:,} in a folder. "
            "Save parts of the dataset to several paths."
        )
    root, marker = {roots.KEY: files.pop(roots.KEY)}, _MARKER + token
    found = refuse_occupied(target, token)
    with tempfile.TemporaryDirectory() as scratch:
        if card is not None and CARD not in found:
            files[CARD] = Path(scratch, CARD)
            files[CARD].write_text(card, "utf-8")
        if marker not in found:
            Path(scratch, marker).write_text("Run the same `replaystore copy` again to finish this upload.\n")
            target.send({marker: Path(scratch, marker)}, lambda size: None)
        found = _deliver(target, files, found, target.listing)
    if any(key.startswith(_MARKER) and key != marker for key in found):
        raise AlreadyExistsError(f"Someone else is uploading to {target.location} too. Choose a new path.")
    _deliver(target, root, {}, target.listing)
    with suppress(AccessDeniedError, NotFoundError):  # some may write but not delete; the store is whole either way
        target.remove(marker)


def refuse_taken(target: WritableBackend) -> None:
    """Refuse a target that is to be one file, if there is one."""
    if target.itself():
        raise AlreadyExistsError(f"{target.location} already exists. Choose a new path, or remove what is there.")


def publish_file(target: WritableBackend, path: Path) -> None:
    refuse_taken(target)
    _deliver(target, {"": path}, {}, target.itself)


def _deliver(
    target: WritableBackend,
    files: Mapping[str, Path],
    found: dict[str, Listed],
    listing: Callable[[], dict[str, Listed]],
) -> dict[str, Listed]:
    """Send files until the server is seen to hold each, and return its last listing."""

    def wrong(keys: list[str]) -> list[str]:
        with _progress.task("Verifying", len(keys)) as advance:

            def holds(key: str) -> bool:
                same = key in found and _holds(target, key, found[key], files[key])
                advance(1)
                return same

            return [key for key, same in zip(keys, side_by_side(holds, keys, 4), strict=True) if not same]

    remaining = wrong(list(files))
    for _ in range(_ROUNDS):
        with _progress.task("Uploading", sum(files[key].stat().st_size for key in remaining)) as advance:
            target.send({key: files[key] for key in remaining}, advance)
        found = listing()
        if not (remaining := wrong(remaining)):
            return found
    for key in {roots.KEY, ""} & set(remaining):
        target.remove(key)
    raise StorageError(f"{target.name(remaining[0])} arrived changed {_ROUNDS} times. Nothing was published.")


def _holds(target: WritableBackend, key: str, listed: Listed, path: Path) -> bool:
    """By the server's digest where it gives one that we can compute, and otherwise by reading the file back."""
    if listed.size != path.stat().st_size:
        return False
    if target.vouches(listed, path):
        return True
    with path.open("rb") as file:
        return all(
            retrying(partial(_read, target, key, at)) == file.read(REQUEST_BYTES)
            for at in range(0, listed.size, REQUEST_BYTES)
        )


def _read(target: WritableBackend, key: str, start: int) -> bytes:
    with target.get(key, start, start + REQUEST_BYTES) as reply:
        return b"".join(reply.chunks)
