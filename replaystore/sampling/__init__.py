"""Samplers. Each runs the same steps: order, locate, plan, gather, normalise."""

from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.mix import Mix
from replaystore.sampling.prioritized import Prioritized
from replaystore.sampling.transitions import Transitions
from replaystore.sampling.windows import Windows

__all__ = ["Goals", "Hindsight", "Mix", "Prioritized", "Transitions", "Windows"]
