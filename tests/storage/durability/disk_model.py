"""A disk that fails on demand, and knows what a power cut could leave of a folder at each moment.

It stands in for the system calls themselves, so it believes nothing that the library says about its syncs. A change is
safe once its own file or folder was synced. Until then a power cut keeps or drops it regardless of any other, and tears
a write at any multiple of 16 bytes. That is harsher than real file systems are.
"""

import errno
import fcntl
import math
import os
import random
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

ATOM = 16
real = {name: getattr(os, name) for name in ("open", "pwrite", "mkdir", "unlink", "rmdir", "rename")}


class Killed(BaseException):
    """The process is dead: nothing it does from here on reaches the disk."""


@dataclass(eq=False)
class Node:
    name: str
    is_folder: bool


@dataclass(eq=False)
class Change:
    node: Node
    what: object  # for a file, (offset, bytes); for a folder, {name: a node, or None to remove it}
    made: int
    safe: float = math.inf
    doomed: bool = False  # after a failed sync, Linux reports the next as a success without having written this


class Disk:
    """Follows `folder`, whose present contents count as safe. A moment is the number of calls made before it."""

    def __init__(self, folder, ignored_sync=lambda node, disk: False):
        self.folder, self.calls, self.changes = folder, [], []
        self.most_bytes = math.inf  # of one write
        self._ignored_sync, self._nodes, self._fault, self._mutex = ignored_sync, {}, None, threading.RLock()
        self._top = self._adopt(folder)

    def _adopt(self, path):
        node = self._register(os.stat(path), path.name, path.is_dir())
        what = {entry.name: self._adopt(entry) for entry in path.iterdir()} if path.is_dir() else (0, path.read_bytes())
        self.changes.append(Change(node, what, made=0, safe=0))
        return node

    def _register(self, status, name, is_folder):
        node = self._nodes[status.st_dev, status.st_ino] = Node(name, is_folder)
        return node

    def _node(self, status):
        return self._nodes.get((status.st_dev, status.st_ino))

    def _parent(self, path, dir_fd=None):
        folder, name = os.path.split(os.fspath(path))
        return self._node(os.stat(folder or ".", dir_fd=dir_fd)), name

    @property
    def now(self):
        return len(self.calls)

    def fail(self, how, after):
        """After that many more calls: one "error", a "full" disk from then on, or a "kill"."""
        self._fault = how, self.now + after

    def mend(self):
        """End the fault, and say whether it was reached."""
        reached, self._fault = self.now > self._fault[1], None
        return reached

    def _call(self, kind, node):
        """Count a call, and return the exception that it is to raise, if any."""
        self.calls.append((kind, node.name))
        how, moment = self._fault or (None, math.inf)
        if self.now <= moment:
            return None
        if how == "kill":
            return Killed()
        if how == "full":
            return None if kind == "remove" else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return OSError(errno.EIO, os.strerror(errno.EIO)) if self.now == moment + 1 else None

    def _naming(self, kind, parent, act):
        with self._mutex:
            if error := self._call(kind, parent):
                raise error
            result, changes = act()
            self.changes += [Change(folder, names, self.now) for folder, names in changes]
            return result

    def _open(self, path, flags, mode=0o777, *, dir_fd=None):
        parent, name = self._parent(path, dir_fd) if flags & os.O_CREAT else (None, None)
        if parent is None:
            return real["open"](path, flags, mode, dir_fd=dir_fd)
        assert flags & os.O_EXCL, "the model does not follow files that are opened to be overwritten"

        def act():
            descriptor = real["open"](path, flags, mode, dir_fd=dir_fd)
            return descriptor, [(parent, {name: self._register(os.fstat(descriptor), name, False)})]

        return self._naming("create", parent, act)

    def _mkdir(self, path, mode=0o777):
        parent, name = self._parent(path)

        def act():
            return real["mkdir"](path, mode), [(parent, {name: self._register(os.stat(path), name, True)})]

        return self._naming("create", parent, act) if parent else real["mkdir"](path, mode)

    def _remover(self, function):
        def remove(path, *, dir_fd=None):
            parent, name = self._parent(path, dir_fd)
            if parent is None or not os.access(path, os.F_OK, dir_fd=dir_fd):
                return function(path, dir_fd=dir_fd)
            return self._naming("remove", parent, lambda: (function(path, dir_fd=dir_fd), [(parent, {name: None})]))

        return remove

    def _rename(self, old, new):
        (source, old_name), (target, new_name), node = self._parent(old), self._parent(new), self._node(os.stat(old))
        if target is None:
            return real["rename"](old, new)
        gone, come = {old_name: None}, {new_name: node}
        changes = [(target, gone | come)] if source is target else [(source, gone), (target, come)]
        return self._naming("rename", target, lambda: (real["rename"](old, new), changes))

    def _pwrite(self, descriptor, data, offset):
        node = self._node(os.fstat(descriptor))
        if node is None:
            return real["pwrite"](descriptor, data, offset)
        with self._mutex:
            data, error = bytes(data), self._call("write", node)
            data = data[: min(len(data), self.most_bytes)]
            if error:  # half of it gets through, if this is where the fault begins
                begins = self.now == self._fault[1] + 1
                data = data[: max((offset + len(data) // 2) // ATOM * ATOM - offset, 0) * begins]
            if data:
                assert real["pwrite"](descriptor, data, offset) == len(data)
                self.changes.append(Change(node, (offset, data), self.now))
            if error:
                raise error
            return len(data)

    def _sync(self, descriptor, *_):
        node = self._node(os.fstat(descriptor))
        if node is None:
            return
        with self._mutex:
            error = self._call("sync", node)
            for change in self.changes:
                if change.node is node and change.safe == math.inf:
                    change.doomed |= isinstance(error, OSError) and not node.is_folder
                    if not (error or change.doomed or self._ignored_sync(node, self)):
                        change.safe = self.now
            if error:
                raise error

    @contextmanager
    def attached(self):
        calls = {"open": self._open, "mkdir": self._mkdir, "rename": self._rename, "pwrite": self._pwrite}
        calls |= {"unlink": self._remover(real["unlink"]), "rmdir": self._remover(real["rmdir"])}
        with pytest.MonkeyPatch.context() as patch:
            for name, call in (calls | {"fsync": self._sync, "fdatasync": self._sync}).items():
                patch.setattr(os, name, call, raising=False)
            if hasattr(fcntl, "F_FULLFSYNC"):
                patch.setattr(fcntl, "fcntl", self._sync)
            patch.setattr("replaystore.storage.system.disk.map_io", lambda *call: list(map(*call)))  # in a known order
            yield self
        assert self.image(self.now, lambda change: True) == read_tree(self.folder), "a change went past the model"

    def unsafe(self, moment):
        return [change for change in self.changes if change.made <= moment < change.safe]

    def image(self, moment, keeps, tear=False):
        """The folder as nested dicts after a power cut. `keeps` is asked about each unsafe change, or part of one."""
        state = {}
        for change in self.changes:
            if change.made > moment:
                break
            safe = change.safe <= moment
            if change.node.is_folder:
                if safe or keeps(change):
                    state.setdefault(change.node, {}).update(change.what)
                continue
            (offset, data), file = change.what, state.setdefault(change.node, bytearray())
            cuts = range(-offset % ATOM or ATOM, len(data), ATOM) if tear and not safe else ()
            for low, high in zip([0, *cuts], [*cuts, len(data)], strict=True):
                if safe or keeps(change):
                    file.extend(bytes(max(offset + high - len(file), 0)))
                    file[offset + low : offset + high] = data[low:high]

        def tree(node):
            if not node.is_folder:
                return bytes(state.get(node, b""))
            return {name: tree(child) for name, child in sorted(state.get(node, {}).items()) if child is not None}

        return tree(self._top)

    def torn_image(self, moment, seed):
        rng = random.Random(seed)
        share = rng.choice([0.2, 0.5, 0.9])
        return self.image(moment, lambda change: rng.random() < share, tear=True)

    def images(self, moment):
        """All unsafe changes kept, as after a kill; none; the newest alone; and a random part."""
        yield self.image(moment, lambda change: True)
        yield self.image(moment, lambda change: False)
        yield self.image(moment, lambda change: change.made == moment)
        yield self.torn_image(moment, moment)


def read_tree(path):
    return {entry.name: read_tree(entry) for entry in path.iterdir()} if path.is_dir() else path.read_bytes()


def write_tree(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
    else:
        path.mkdir()
        for name, child in tree.items():
            write_tree(path / name, child)
    return path
