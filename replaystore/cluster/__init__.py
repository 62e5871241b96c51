"""New stores made by dask tasks: on the user's cluster if there is one, and else on local threads."""

from replaystore.cluster.building import build
from replaystore.cluster.merging import merge
from replaystore.cluster.transforming import transform

__all__ = ["build", "merge", "transform"]
