"""Datasets and writers, and what they share."""

from replaystore.dataset.dataset import Dataset, can_refresh, is_partition, open, view_of
from replaystore.dataset.opening import append, building, create
from replaystore.dataset.writer import Writer
from replaystore.transfer.verification import verify

__all__ = [
    "Dataset",
    "Writer",
    "append",
    "building",
    "can_refresh",
    "create",
    "is_partition",
    "open",
    "verify",
    "view_of",
]
