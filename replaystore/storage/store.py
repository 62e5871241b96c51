"""A store that is open for writing: creating it, and committing under the writers' lock."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from replaystore._interrupts import contextmanager
from replaystore._messages import advice
from replaystore.errors import AlreadyExistsError, InvalidValueError, ReplayStoreError, StorageError
from replaystore.storage import recovery
from replaystore.storage.commit import Commit
from replaystore.storage.format import root as roots
from replaystore.storage.format.root import Root
from replaystore.storage.format.root_file import RootFile
from replaystore.storage.sources.folder import Folder, os_error
from replaystore.storage.sources.locations import read_root_bytes
from replaystore.storage.system import disk


class Store:
    def __init__(self, folder: Folder, durable: bool, new: Root, exist_ok: bool) -> None:
        """Open the store in `folder`, or make it with the root `new` if nothing is there."""
        self.folder, self.durable = folder, durable
        self._process = os.getpid()
        self._failure: StorageError | None = None
        if not exist_ok or not os.path.isdir(folder.location):
            refuse_occupied(folder.location, allow_folder=exist_ok)
        with translating_errors(folder.location):
            _make_folders(folder.location, durable)
        with self._locked():
            if _is_empty(folder.location):
                disk.replace(folder.path(roots.KEY), RootFile.of(replace(new, synced=durable)).data, durable)
            elif not exist_ok or not {roots.KEY, roots.EPISODES[1:], ".zgroup"} & set(os.listdir(folder.location)):
                refuse_occupied(folder.location)
            self._file = RootFile.parse(read_root_bytes(folder), folder.location)

    @property
    def root(self) -> Root:
        """The newest that this writer has seen."""
        return self._file.root

    @property
    def usable(self) -> bool:
        return self._failure is None and self._process == os.getpid()

    @contextmanager
    def commit(self) -> Iterator[Commit]:
        """Yield a commit. Its changes take effect together when the block ends, or not at all if the block raises."""
        self._require_usable()
        try:
            with disk.locked(self.folder.location):  # as `_locked`, with one generator fewer
                commit = Commit(self.folder, self._reread(), self.durable)
                yield commit
                self._file = commit.finish()
        except OSError as error:
            self._fail(error)

    def reload(self) -> bool:
        """Read the newest root, and return whether its fields differ from those that this writer knew."""
        known = self.root.fields
        if read_root_bytes(self.folder) != self._file.data:
            with self._locked():
                self._reread()
        return self.root.fields != known

    def tidy(self) -> None:
        with self._locked():
            recovery.tidy(self.folder, self._reread().root, self.durable)

    def write_document(self, key: str, data: bytes) -> None:
        """Replace a file that is no part of any commit."""
        with self._locked():
            self._reread()
            path = self.folder.path(key)
            disk.make_folder(os.path.dirname(path))
            disk.replace(path, data, self.durable)

    def _reread(self) -> RootFile:
        data = read_root_bytes(self.folder)
        if data != self._file.data:
            self.folder.confirm(self.root.id)
            self._file = self._file.parse_next(data, self.folder.location)
        return self._file

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._require_usable()
        try:
            with disk.locked(self.folder.location):
                yield
        except OSError as error:
            self._fail(error)

    def _require_usable(self) -> None:
        if self._process != os.getpid():
            raise InvalidValueError("This writer belongs to the parent process. Open one here with rs.append(path).")
        if self._failure is not None:
            raise StorageError(
                f"This writer stopped at an earlier error ({self._failure}) Every committed episode is safe. "
                "Fix the cause, then continue with rs.append(path)."
            )

    def _fail(self, cause: OSError) -> NoReturn:
        """Raise an error of the system as one of ours, and refuse further work."""
        try:
            with translating_errors(self.folder.location):
                raise cause
        except StorageError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR) and not os.path.isdir(self.folder.location):
                raise self.folder.translate_error(roots.KEY, error, "write") from error  # says that the store is gone
            if error.errno is not None:  # after a failed write or sync, the system's cache may differ from the disk
                self._failure = error
            raise


@contextmanager
def translating_errors(location: str) -> Iterator[None]:
    try:
        yield
    except ReplayStoreError:
        raise
    except OSError as error:
        raise os_error(error, f"write to {location}") from error


def _is_empty(path: str) -> bool:
    return set(os.listdir(path)) <= {roots.KEY + ".new"}


def refuse_occupied(path: str, allow_folder: bool = False) -> None:
    with translating_errors(path):
        if os.path.lexists(path) and not (os.path.isdir(path) and (allow_folder or _is_empty(path))):
            is_store = os.path.exists(os.path.join(path, roots.KEY))
            remove = "remove what is there"
            otherwise = advice(python="add to the store with rs.append", command=remove) if is_store else remove
            raise AlreadyExistsError(
                f"{path} already exists, and is not an empty folder. Choose a new path, or {otherwise}."
            )


def _make_folders(path: str, durable: bool) -> None:
    """Create `path`. If durable, sync every folder above it: a power cut that loses one of them loses the store."""
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path), durable=False)
        disk.make_folder(path)
    while durable and not os.path.ismount(path):
        path = os.path.dirname(path)
        if os.access(path, os.R_OK | os.W_OK):
            disk.sync_path(path)


@contextmanager
def staged(path: str) -> Iterator[str]:
    """Yield a temporary path for a new file or folder. If the block succeeds, sync it and rename it to `path`."""
    path = os.path.realpath(path)
    refuse_occupied(path)
    parent, name = os.path.split(path)
    scratch = os.path.join(parent, f".{name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with translating_errors(path):
            _make_folders(parent, durable=True)
            disk.make_folder(scratch)
        new = os.path.join(scratch, "new")
        yield new
        refuse_occupied(path)
        with translating_errors(path):
            disk.sync_tree(scratch)
            os.rename(new, path)
            disk.sync_path(parent)
    finally:
        try:
            shutil.rmtree(scratch, ignore_errors=True)
        except BaseException:  # an interrupt: finish the removal, unless yet another one comes
            shutil.rmtree(scratch, ignore_errors=True)
            raise
