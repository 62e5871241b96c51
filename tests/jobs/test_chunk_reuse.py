"""Copies compress a zstd chunk again only if its rows changed or moved within their chunks."""

import numpy as np
import pytest

import replaystore as rs
from replaystore.jobs import transforming
from replaystore.storage.columns import chunk_reuse
from replaystore.storage.columns.zstd import codec
from tests.helpers import dataset_of


def store(seed, states):
    """Frames of 84 x 84, of which a chunk holds four."""
    rng = np.random.default_rng(seed)
    frames = [rng.integers(0, 4, (count, 84, 84), np.uint8) for count in states]
    return dataset_of({"observations": rows, "rewards": rng.random(len(rows) - 1)} for rows in frames)


@pytest.fixture
def compressed(monkeypatch):
    calls, compress = [], codec.compress
    monkeypatch.setattr(codec, "compress", lambda chunk: calls.append(1) or compress(chunk))
    return calls


def assert_same_frames(new, *sources):
    np.testing.assert_equal([one["observations"] for one in new], [one["observations"] for s in sources for one in s])


@pytest.mark.parametrize(("first", "chunks"), [([5, 7], 0), ([5, 6], 4)])
def test_merge_moves_the_chunks_that_stay_aligned(tmp_path, compressed, first, chunks):
    sources = store(0, first), store(1, [9, 4])
    compressed.clear()
    new = rs.merge(sources, tmp_path / "new")
    assert len(compressed) == chunks
    assert_same_frames(new, *sources)


def test_transform_and_save_move_the_chunks_that_are_unchanged(tmp_path, compressed, monkeypatch):
    monkeypatch.setattr(transforming, "thread_count", lambda: 3)
    data = store(0, [3] * 64)
    compressed.clear()
    data.save(tmp_path / "saved")
    new = rs.transform(data, lambda one: one | {"rewards": -one["rewards"]}, tmp_path / "new")
    assert not compressed
    assert_same_frames(new, data)
    assert_same_frames(rs.open(tmp_path / "saved"), data)

    def mark(episode, number):
        episode["observations"][1, 0, 0] += number == 17
        return episode

    marked = rs.transform(data, mark, tmp_path / "marked", with_id=True)
    assert len(compressed) == 1
    assert_same_frames(marked, [mark(one, k) for k, one in enumerate(data)])


def test_chunks_that_were_read_long_ago_are_compressed_again(tmp_path, compressed, monkeypatch):
    monkeypatch.setattr(chunk_reuse, "_GENERATION_BYTES", 1)
    data = store(0, [40])
    compressed.clear()
    data.save(tmp_path / "saved")
    assert len(compressed) == 8
    assert_same_frames(rs.open(tmp_path / "saved"), data)
