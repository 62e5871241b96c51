"""Folders for temporary stores, which go away even if their process is killed.

A process keeps its temporary stores in one parent folder, and locks that folder. The system frees the lock when the
process and its forked children have ended. So a parent folder that can be locked is an orphan, and is removed.
"""

import glob
import os
import shutil
import tempfile
import weakref
from contextlib import suppress

import xxhash

from replaystore.storage.sources.folder import Folder, os_error, temporary_folders
from replaystore.storage.system import locks


class _ParentFolder:
    def __init__(self, temp_dir: str) -> None:
        unlocked = tempfile.mkdtemp(prefix="replaystore-new-", dir=temp_dir)
        descriptor = os.open(unlocked, os.O_RDONLY | os.O_DIRECTORY)
        self.path = os.path.join(temp_dir, _prefix() + os.urandom(8).hex())
        weakref.finalize(self, os.close, descriptor)
        weakref.finalize(self, _remove, self.path, os.getpid())
        locks.try_lock(descriptor)  # the folder is new, so nobody else holds it
        os.rename(unlocked, self.path)  # other processes must not find the folder before it is locked


_parents: weakref.WeakValueDictionary[tuple[str, int], _ParentFolder] = weakref.WeakValueDictionary()


def temporary_folder() -> Folder:
    """A new folder, removed when the returned object is dropped. This also removes the folders of killed processes."""
    temp_dir = tempfile.gettempdir()
    key = (temp_dir, os.getpid())
    try:
        _remove_orphans(temp_dir)
        parent = _parents.get(key)
        if parent is None or not os.path.isdir(parent.path):
            parent = _parents[key] = _ParentFolder(temp_dir)
        folder = Folder(tempfile.mkdtemp(prefix="store-", dir=parent.path))
    except OSError as error:
        raise os_error(error, f"make a temporary store in {temp_dir}") from error
    weakref.finalize(folder, _remove, folder.location, os.getpid(), parent)
    temporary_folders[folder.location] = folder
    return folder


def _remove(path: str, owner_pid: int, parent: _ParentFolder | None = None) -> None:
    """`parent` is an argument only so that it lives as long as the stores in it."""
    if os.getpid() == owner_pid:  # a forked child must leave its parent's store alone
        shutil.rmtree(path, ignore_errors=True)


def _prefix() -> str:
    """The start of this user's folder names on this host. Another host's lock may not show over a network."""
    return f"replaystore-temporary-{os.getuid()}-{xxhash.xxh32_hexdigest(os.fsencode(os.uname().nodename))}-"


def _remove_orphans(temp_dir: str) -> None:
    for name in glob.glob(_prefix() + "*", root_dir=temp_dir):  # finds nothing if the user may not list the folder
        with suppress(OSError):  # another process may have just removed the folder
            path = os.path.join(temp_dir, name)
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if locks.try_lock(descriptor) and os.fstat(descriptor).st_uid == os.getuid():
                    shutil.rmtree(path, ignore_errors=True)
            finally:
                os.close(descriptor)
