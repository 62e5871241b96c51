"""Record Gymnasium environments: `collect` runs the loop for you, and `record` wraps an environment for your own."""

from replaystore._extras import require

require("gymnasium", "gym")

from replaystore.gym._collect import collect  # noqa: E402
from replaystore.gym._wrappers import RecordingEnv, RecordingVectorEnv, record  # noqa: E402

__all__ = ["RecordingEnv", "RecordingVectorEnv", "collect", "record"]
