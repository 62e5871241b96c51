"""Datasets and writers, and what they share."""

from replaystore.dataset.dataset import Dataset, open
from replaystore.dataset.opening import append, building, create
from replaystore.dataset.writer import Writer
from replaystore.transfer.verification import verify

__all__ = ["Dataset", "Writer", "append", "building", "create", "open", "verify"]
