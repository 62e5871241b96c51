"""`Dataset` and `Writer`. Other folders reach their internals only through `view_of` and `core_of`."""

from replaystore.dataset.concatenation import concat
from replaystore.dataset.core import WriterCore
from replaystore.dataset.dataset import Dataset, can_refresh, is_partition, open, train_episodes, view_of
from replaystore.dataset.opening import append, create, reopen, staged_writer
from replaystore.dataset.writer import Writer, core_of

__all__ = [
    "Dataset",
    "Writer",
    "WriterCore",
    "append",
    "can_refresh",
    "concat",
    "core_of",
    "create",
    "is_partition",
    "open",
    "reopen",
    "staged_writer",
    "train_episodes",
    "view_of",
]
