"""Folders for temporary stores, which go away even if their process is killed.

A process keeps its temporary stores in one parent folder, and holds a lock on that. The system frees the lock when the
process and its forked children have ended. So a parent folder that can be locked belongs to nobody.
"""

import fcntl
import os
import shutil
import tempfile
import weakref
from contextlib import suppress

import xxhash

from replaystore.storage.sources.folder import Folder, os_error, temporary_folders


class _Parent:
    def __init__(self, top: str) -> None:
        unlocked = tempfile.mkdtemp(prefix="replaystore-new-", dir=top)
        descriptor = os.open(unlocked, os.O_RDONLY | os.O_DIRECTORY)
        self.path = os.path.join(top, _prefix() + os.urandom(8).hex())
        weakref.finalize(self, os.close, descriptor)
        weakref.finalize(self, _remove, self.path, os.getpid())
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.rename(unlocked, self.path)  # only now can another process find it


_parents: weakref.WeakValueDictionary[tuple[str, int], _Parent] = weakref.WeakValueDictionary()


def temporary_folder() -> Folder:
    """A new folder, removed when its maker no longer refers to it. This also removes those of killed processes."""
    top = tempfile.gettempdir()
    key = (top, os.getpid())
    try:
        _remove_orphans(top)
        parent = _parents.get(key)
        if parent is None or not os.path.isdir(parent.path):
            parent = _parents[key] = _Parent(top)
        folder = Folder(tempfile.mkdtemp(prefix="store-", dir=parent.path))
    except OSError as error:
        raise os_error(error, f"make a temporary store in {top}") from error
    weakref.finalize(folder, _release, folder.location, os.getpid(), parent)
    temporary_folders[folder.location] = folder
    return folder


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's store alone
        shutil.rmtree(path, ignore_errors=True)


def _release(path: str, owner: int, parent: _Parent) -> None:
    """`parent` is an argument only so that it lives as long as the stores in it."""
    _remove(path, owner)


def _prefix() -> str:
    """Names this user and host. On a network file system, another host's lock on a folder may not show here."""
    return f"replaystore-temporary-{os.getuid()}-{xxhash.xxh32_hexdigest(os.fsencode(os.uname().nodename))}-"


def _remove_orphans(top: str) -> None:
    prefix = _prefix()
    with suppress(PermissionError):  # some systems let users write to the folder, but not list it
        for name in os.listdir(top):
            if name.startswith(prefix):
                _remove_if_unlocked(os.path.join(top, name))


def _remove_if_unlocked(path: str) -> None:
    with suppress(OSError):  # it is in use, or another process has just removed it
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_uid == os.getuid():
                shutil.rmtree(path, ignore_errors=True)
        finally:
            os.close(descriptor)
