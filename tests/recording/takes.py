"""Takes whose every value follows from the step's number, and ways to leave their spools behind."""

import time
from pathlib import Path

import numpy as np
import pytest

import replaystore as rs

COMPRESSION = {
    "observations/video": rs.Video(),
    "observations/png": "png",
    "observations/jpeg": rs.Jpeg(),
    "observations/zstd": "zstd",
}
PLAIN = {"observations/zstd": "zstd"}


def observation(t, cameras=COMPRESSION):
    frames = {name.partition("/")[2]: np.full((16, 16, 3), 9 * t % 256, np.uint8) for name in cameras}
    return frames | {"joints": np.array([t, -t], np.float32)}


def record(recorder, steps, cameras=COMPRESSION, metadata=None, **last):
    """Returns what the last step returned, which is given `last`."""
    recorder.reset(observation(0, cameras), metadata=metadata)
    for t in range(1, steps + 1):
        result = recorder.step(t, t / 2, observation(t, cameras), task=f"é{t // 3}", **(last if t == steps else {}))
    return result


def check(episode, cameras=COMPRESSION):
    """Asserts that these are the first steps of `record`, and returns their number."""
    steps = len(episode["actions"])
    assert episode["actions"].tolist() == list(range(1, steps + 1))
    assert episode["rewards"].tolist() == [t / 2 for t in range(1, steps + 1)]
    assert episode["task"].tolist() == [f"é{t // 3}" for t in range(1, steps + 1)]
    for name in observation(0, cameras):
        expected = np.stack([observation(t, cameras)[name] for t in range(steps + 1)])
        np.testing.assert_allclose(
            episode["observations"][name], expected.astype(float), 0, 4 * (name in ("video", "jpeg"))
        )
    return steps


def spools(path):
    return sorted(Path(path).parent.glob(Path(path).name + ".take-*"))


def leave_unfinished(writer, steps, cameras=COMPRESSION, metadata=None):
    with pytest.raises(KeyboardInterrupt, match="is kept"), rs.Recorder(writer, background=True) as recorder:
        record(recorder, steps, cameras, metadata)
        raise KeyboardInterrupt
    return spools(writer.path)[-1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def spooled(recorder):
    """Waits until all steps so far are in the spool."""
    spooler = recorder._background._spooler
    spooler.wake()
    wait_until(lambda: not spooler.backlog)
