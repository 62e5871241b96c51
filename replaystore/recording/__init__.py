"""Recording step by step, from any simulator or robot."""

from replaystore.recording.recorder import Recorder

__all__ = ["Recorder"]
