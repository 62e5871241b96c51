"""Datasets and writers, and what they share."""

from replaystore.dataset.creating import append, building, create
from replaystore.dataset.dataset import Dataset, open
from replaystore.dataset.verifying import verify
from replaystore.dataset.writer import Writer

__all__ = ["Dataset", "Writer", "append", "building", "create", "open", "verify"]
