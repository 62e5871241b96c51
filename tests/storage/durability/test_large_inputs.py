"""Array-likes that need not fit in memory are copied and verified a block at a time."""

import tracemalloc
from contextlib import contextmanager

import dask.array
import h5py
import numpy as np
import pytest
import zarr

import replaystore as rs

SHAPE = (1601, 256, 256)  # 100 MiB


@contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < np.prod(SHAPE) / 2
    finally:
        tracemalloc.stop()


def lazy_zeros(kind, folder):
    if kind == "memmap":
        return np.memmap(folder / "source", np.uint8, "w+", shape=SHAPE)
    if kind == "h5py":
        return h5py.File(folder / "source", "w").create_dataset("x", SHAPE, np.uint8, chunks=(16, 256, 256))
    if kind == "zarr":
        return zarr.create_array(folder / "source", shape=SHAPE, dtype=np.uint8, chunks=(64, 256, 256))
    return dask.array.zeros(SHAPE, dtype=np.uint8, chunks=(64, 256, 256))


@pytest.mark.parametrize("kind", ["memmap", "h5py", "zarr", "dask"])
def test_a_large_array_is_copied_in_blocks(kind, tmp_path):
    source, marked = lazy_zeros(kind, tmp_path), [0, 127, 128, 1600]
    for value, row in enumerate(marked, 1):
        source[row] = value
    writer = rs.create(tmp_path / "store", sync=False, compression="raw" if kind == "memmap" else "zstd")
    with in_little_memory():
        writer.add_episode(observations=source)
    batch = rs.Transitions(writer.dataset()).take([0, 127, 1599])
    assert batch["observations"].mean(axis=(1, 2)).tolist() == [1, 2, 0]
    assert batch["next_observations"].mean(axis=(1, 2)).tolist() == [0, 3, 4]
    if kind == "memmap":
        with in_little_memory():
            assert rs.verify(writer.path).ok


class Reusing:
    """Fills one buffer for every slice, as some video readers do. Its rows do not fill whole compressed chunks."""

    shape, dtype = (40, 700, 500), np.dtype(np.uint8)

    def __init__(self, fails_at=None):
        self.buffer, self.fails_at = np.empty(self.shape, self.dtype), fails_at

    def __getitem__(self, rows):
        if self.fails_at is not None and rows.stop > self.fails_at:
            raise OSError(5, "the camera's card is gone")
        block = self.buffer[: rows.stop - rows.start]
        block[:] = np.arange(rows.start, rows.stop)[:, None, None]
        return block


def test_a_source_that_fails_halfway_is_named_and_does_not_stop_the_writer(tmp_path):
    writer = rs.create(tmp_path / "store", sync=False)
    with pytest.raises(rs.ReplayStoreError, match=r"given 'observations'.*card is gone"):
        writer.add_episode(observations=Reusing(fails_at=30))
    assert writer.add_episode(observations=Reusing()) == 0
    assert writer.dataset()[0]["observations"][:, -1, -1].tolist() == list(range(40))
