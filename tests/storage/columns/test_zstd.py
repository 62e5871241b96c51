"""Compressed chunks, with any build of zstandard."""

import os
import subprocess
import sys

import numpy as np
import pytest
import zstandard

from replaystore.storage.columns.zstd import codec as zstd_codec

CHUNK = np.arange(4096).astype(np.uint8)
FRAME = zstd_codec.compress(CHUNK)


@pytest.mark.parametrize(
    "frame",
    [b"", FRAME[:-1], FRAME[:-4], FRAME[:-1] + bytes([FRAME[-1] ^ 1]), FRAME + b"\0"]
    + [
        zstandard.ZstdCompressor(write_content_size=stated).compress(bytes(size))
        for stated in (True, False)
        for size in (4095, 4097, 1 << 22)
    ],
    ids=range(11),
)
def test_a_frame_that_is_not_exactly_one_chunk_is_refused(frame):
    assert zstd_codec.decompress([FRAME, frame], len(CHUNK)) is None


def test_a_frame_need_not_state_its_size():
    frame = zstandard.ZstdCompressor(write_content_size=False).compress(CHUNK)
    np.testing.assert_array_equal(zstd_codec.decompress([frame, FRAME], len(CHUNK)), [CHUNK, CHUNK])


def test_a_build_without_the_optional_calls():
    """The cffi backend has none of them, like a build on the system's zstd."""
    code = """
import numpy as np, zstandard, replaystore as rs
assert zstandard.backend == "cffi" and not zstandard.backend_features
frames = np.random.default_rng(0).integers(0, 256, (3, 21, 32, 32), np.uint8)
writer = rs.create(None)
for episode in frames:
    writer.add_episode(observations=episode)
data = writer.dataset()
assert data.fields["observations"].compression == "zstd"
assert (np.stack([episode["observations"] for episode in data]) == frames).all()
assert (rs.Transitions(data).take(range(60))["observations"] == np.concatenate(frames[:, :-1])).all()
"""
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"PYTHON_ZSTANDARD_IMPORT_POLICY": "cffi"}
    )
