"""Compressed chunks, with any build of zstandard."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import zstandard

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.errors import DamagedStoreError
from replaystore.storage.columns.zstd import codec as zstd_codec
from replaystore.storage.columns.zstd import column as zstd_column
from replaystore.storage.columns.zstd import scattering
from replaystore.storage.sources.folder import Folder
from tests.helpers import dataset_of
from tests.storage.durability import forging
from tests.storage.durability.episodes import shrink_shards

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
    assert scattered([FRAME, frame]) is None
    assert scattered([frame, FRAME]) is None


def scattered(frames, verified=None):
    """The chunks as a batch gets them, or None if they are refused."""
    stored = [np.frombuffer(frame, np.uint8) for frame in frames]
    chunks = np.array([(frame.ctypes.data, len(frame), k) for k, frame in enumerate(stored)])
    layout = SimpleNamespace(chunk_rows=1, row_bytes=len(CHUNK), chunk_bytes=len(CHUNK))
    verified = scattering.verified_table(len(frames), verified)
    out = np.zeros((len(frames), len(CHUNK)), np.uint8)
    edges = np.arange(len(frames) + 1)
    scatter = scattering.Scatter(layout, chunks, stored, verified, edges, edges[:-1], out, edges[:-1])
    return out if scatter.run(0, len(frames)) else None


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_chunk_that_was_verified_is_refused_after_the_same_damage_as_a_new_one(has_checksum):
    frame = zstandard.ZstdCompressor(write_checksum=has_checksum).compress(CHUNK)
    verified = scattering.verified_table(1, None)
    for position in range(len(frame)):
        for _ in range(2):
            assert (scattered([frame], verified) == CHUNK).all()
        assert verified[0]
        damaged = bytearray(frame)
        damaged[position] ^= 1 << position % 8
        expected = zstd_codec.decompress([damaged], len(CHUNK))
        for _ in range(2):
            found = scattered([damaged], verified)
            assert found is None if expected is None else (found == expected).all()


def test_a_frame_need_not_state_its_size():
    frame = zstandard.ZstdCompressor(write_content_size=False).compress(CHUNK)
    np.testing.assert_array_equal(zstd_codec.decompress([frame, FRAME], len(CHUNK)), [CHUNK, CHUNK])
    np.testing.assert_array_equal(scattered([frame, FRAME]), [CHUNK, CHUNK])


@pytest.fixture
def frames(monkeypatch):
    """For a store with four rows in a chunk, two chunks in a task, and four in a shard."""
    shrink_shards(monkeypatch)
    monkeypatch.setattr(zstd_column, "_TASK_BYTES", 8 * 33 * 33)
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 4, (70, 33, 33), np.uint8)
    frames[:32, 2:] = 7  # these compress well enough to be hashed
    return frames


def column_of(data):
    column = view_of(data).column("observations")
    assert isinstance(column, zstd_column.ZstdColumn)
    return column


@pytest.mark.parametrize("smallest", [(), ("_SCRATCH_BYTES", "_STREAMED_BYTES", "_MAX_VERIFIED")])
def test_rows_in_any_order_with_repeats_and_row_minus_one(frames, smallest, monkeypatch):
    for limit in smallest:
        monkeypatch.setattr(scattering, limit, 1)
    column = column_of(dataset_of([{"observations": frames}]))
    rng = np.random.default_rng(0)
    for count in (0, 1, 2, 5, 20, 200):
        rows = rng.integers(-1, len(frames), (2, count))
        column.prefetch(rows)
        np.testing.assert_array_equal(column.take(rows), np.concatenate([frames, 0 * frames[:1]])[rows])
    for row in (-2, len(frames)):
        with pytest.raises(IndexError):
            column.take(np.array([3, row]))


def test_a_batch_names_its_first_damaged_chunk(frames, tmp_path):
    column = column_of(dataset_of([{"observations": frames}], tmp_path / "store"))
    column.take(np.arange(70))  # the damage comes after the chunks were verified
    for shard in (1, 4):
        file = tmp_path / f"store/observations/c.{shard}.0.0"
        forging.flip(file, file.stat().st_size - 1)  # in the checksum of its last chunk
    np.testing.assert_array_equal(column.take(np.arange(28)), frames[:28])
    with pytest.raises(DamagedStoreError, match=r"c\.1\.0\.0.*at row 28"):
        column.take(np.arange(70)[::-1])


def test_a_refresh_reads_only_the_index_entries_that_may_have_changed(frames, tmp_path, monkeypatch):
    reads = []
    read = Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, *extent: reads.append(extent) or read(self, *extent))
    with rs.create(tmp_path / "store", sync=False) as writer:
        writer.add_episode(observations=frames[:6])
        data = rs.open(tmp_path / "store")
        column_of(data).take(np.arange(6))
        end = 6
        for stop, entries in [(8, [(1, 1)]), (11, [(2, 1)]), (19, [(2, 2), (0, 1)])]:  # the first, and how many
            writer.add_episode(observations=frames[end:stop])
            end = stop
            reads.clear()
            data = data.refresh()
            np.testing.assert_array_equal(column_of(data).take(np.arange(end)), frames[:end])
            assert [(start // 16, size // 16) for key, start, size in reads if "observations" in key] == entries
        writer.add_episode(observations=frames[end:21])
        column_of(data := data.refresh()).take(np.arange(21))
        writer.add_episode(observations=frames[21:26])
    file = tmp_path / "store/observations/c.1.0.0"
    forging.overwrite(file, 16, file.read_bytes()[:16])  # a new entry points to the chunk before it
    with pytest.raises(DamagedStoreError, match="wrong index"):
        column_of(data.refresh()).take(np.arange(26))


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
