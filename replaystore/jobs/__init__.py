"""New stores made by dask tasks: on the user's cluster if there is one, and otherwise on local threads."""

from replaystore.jobs.building import build
from replaystore.jobs.merging import merge
from replaystore.jobs.transforming import transform

__all__ = ["build", "merge", "transform"]
