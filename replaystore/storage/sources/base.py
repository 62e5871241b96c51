"""Where a store's bytes come from. Columns and snapshots read folders, zips and URLs only through this class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from replaystore._arrays import Bytes
from replaystore.storage.format.damage import DamagedFileError, damaged_file
from replaystore.storage.format.root import Root


class Extent(NamedTuple):
    """`size` bytes of the file `key`, a path under the store's root with "/" between its parts."""

    key: str
    start: int
    size: int


class ByteSource(ABC):
    """Reads files by key. A file that is missing, or too short for what is asked, raises `self.damaged(...)`.

    A source is safe to use from several threads and after `fork`, and pickles as its address.
    """

    location: str  # for messages, so it holds no credentials
    live = False  # whether a writer may be adding commits
    remote = False  # whether reads are expensive, so that nothing should be read before it is needed
    max_views = 32768  # how many views a snapshot may keep; Linux allows a process about 65,000 maps

    @abstractmethod
    def document(self, key: str, limit: int) -> bytes | None:
        """The contents of a small file, or None if it does not exist. Over `limit` bytes, it counts as damaged."""

    @abstractmethod
    def read_into(self, key: str, start: int, out: Bytes) -> None:
        """Fill `out` from byte `start` on, keeping nothing in this process's memory."""

    @abstractmethod
    def views(self, extents: Sequence[Extent]) -> list[Bytes]:
        """Each extent, mapped into memory. A view stays valid for as long as it is referenced."""

    @abstractmethod
    def require(self, key: str, size: int) -> None:
        """Check that the file has at least `size` bytes."""

    def confirm(self, store_id: str) -> object:
        """Raise `StaleSnapshotError` if another store has taken this one's place.

        A live source returns the revision of its root file: a value that changes whenever that file does.
        """
        return None

    def confirmed_root(self, store_id: str) -> tuple[bytes, object]:
        """The bytes of the root, and what `confirm` returns for that same file. Only a live source has this."""
        raise NotImplementedError

    def is_current(self, view: Bytes, key: str, size: int) -> bool:
        """Whether the file is still the one that `view` is of, and has `size` bytes. Only a live source can tell."""
        return False

    def longer_view(self, view: Bytes, extent: Extent) -> Bytes | None:
        """A view of `extent`, if `view` of its first bytes can be extended where it is."""
        return None

    def also_confirming(self, check: Callable[[object], None]) -> "ByteSource":
        """This source, with a `confirm` that also calls `check` on the revision. Only a live source needs it."""
        return self

    def paging(self, root: Root, array: str) -> tuple[int | None, int]:
        """About how many bytes a view of this array should cover (None: a shard), and how many views to keep."""
        return None, max(self.max_views // len(root.layouts), 1)

    def prefetch(self, extents: Sequence[Extent]) -> None:  # noqa: B027
        """If the source is remote, fetch these extents in parallel. They are about to be read one by one."""

    def to_release(self, views: Iterable[Bytes]) -> Collection[int]:
        """Given a column's views, oldest first, return the positions of the views that it should drop."""
        return ()

    def read(self, key: str, start: int, size: int) -> Bytes:
        out = np.empty(size, np.uint8)
        self.read_into(key, start, out)
        return out

    def read_bytes(self, key: str, start: int, size: int) -> bytes:
        """As `read`, and quicker for a few bytes."""
        return self.read(key, start, size).tobytes()

    def damaged(self, key: str, fault: str) -> DamagedFileError:
        return damaged_file(self.location, key, fault)
