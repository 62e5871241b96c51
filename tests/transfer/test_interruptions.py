"""Ctrl-C at any point of a transfer leaves no lock held and no wrong byte behind."""

import fcntl
import os
import shutil
import signal
import sys

import numpy as np
import pytest

import replaystore as rs


def interrupted(action, at):
    """Send SIGINT at the main thread's call number `at`. Return the error, which keeps its frames, and the count."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        if event in ("call", "c_return"):
            calls += 1
            if calls == at:
                signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(count)
        action()
    except KeyboardInterrupt as error:
        return error, calls
    finally:
        sys.setprofile(None)
    return None, calls


def assert_unlocked(cache):
    for path in [*cache.glob("*"), *cache.glob("*/*")]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt inside a finaliser
def test_a_download_goes_on_after_ctrl_c(url, original, tmp_path):
    source, key = rs.open(url)._view.snapshot.source, "observations.joint=20angles/c.0.0"
    expected = (original / key).read_bytes()[:100_000]

    def read():
        assert source.read(key, 0, len(expected)).tobytes() == expected

    _, calls = interrupted(read, 0)
    errors = []
    for at in np.random.default_rng(0).integers(1, calls, 60):
        shutil.rmtree(tmp_path / "cache")
        errors.append(interrupted(read, at)[0])
        assert_unlocked(tmp_path / "cache")
        read()
    assert sum(error is not None for error in errors) > 30


def test_an_upload_goes_on_after_ctrl_c(s3, local, tmp_path):
    s3.fail(lambda request: os.kill(os.getpid(), signal.SIGINT), "camera/c", method="PUT")
    with pytest.raises(KeyboardInterrupt):
        local[:2].save(s3.address)
    assert_unlocked(tmp_path / "cache")
    assert "zarr.json" not in s3.keys(s3.prefix)
    local[:2].save(s3.address)
    assert rs.verify(s3.address).sound_episodes == 2
