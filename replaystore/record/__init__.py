"""Recording step by step, from any simulator or robot."""

from replaystore.record.recorder import Recorder

__all__ = ["Recorder"]
