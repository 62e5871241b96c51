"""Samplers, which turn a dataset into batches.

An *item* is one row of a batch, such as a window, and a *position* counts the items that a pass has handed out.
`iteration` maps positions to item numbers and streams the batches. `batch` locates, plans, gathers and normalises.
"""

from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.derivations import deltas, pad_features, relative
from replaystore.sampling.mix import Mix
from replaystore.sampling.prioritized import Prioritized
from replaystore.sampling.sequences import Sequences
from replaystore.sampling.steps import Steps
from replaystore.sampling.transitions import Transitions
from replaystore.sampling.windows import Windows

__all__ = [
    "Goals",
    "Hindsight",
    "Mix",
    "Prioritized",
    "Sequences",
    "Steps",
    "Transitions",
    "Windows",
    "deltas",
    "pad_features",
    "relative",
]
