"""Clips that other encoders wrote read exactly as PyAV decodes them from their start."""

import itertools

import numpy as np
import pytest

import replaystore as rs
from replaystore.dataset import view_of
from replaystore.storage.media import clips
from tests.storage.media import videos

EDGES = [0, 7, 8, 19, 31, 45]  # episodes that start on and between keyframes


@pytest.fixture(scope="module", params=list(videos.FOREIGN))
def kept(request, tmp_path_factory):
    data = videos.foreign_video(request.param, videos.frames(EDGES[-1]))
    path = tmp_path_factory.mktemp("kept") / "a.zarr"
    with rs.create(path, sync=False) as writer:
        for start, stop in itertools.pairwise(EDGES):
            writer.add_episode(observations=videos.cut(data, start, stop), actions=np.arange(start, stop))
    return rs.open(path), videos.decode_from_start(data)


def test_episodes_hold_the_sources_frames(kept):
    data, expected = kept
    assert data.fields["observations"].compression == "video"
    for episode in data:
        np.testing.assert_array_equal(episode["observations"], expected[episode["actions"]])


def test_any_order_and_any_batch_size_give_the_same_frames(kept):
    data, expected = kept
    sampler = rs.Windows(data, steps=1, seed=0)
    column = view_of(data).column("observations")
    sources = np.concatenate([[*range(a, b), b - 1] for a, b in itertools.pairwise(EDGES)])
    rng = np.random.default_rng(0)
    for size in [1] * 60 + [2, 5, 40]:
        rows = rng.integers(len(sources), size=size)
        np.testing.assert_array_equal(column.take(rows), expected[sources[rows]])
    for row in range(len(sources)):
        np.testing.assert_array_equal(column.read(row, row + 1)[0], expected[sources[row]])
    batch = sampler.sample(16)
    np.testing.assert_array_equal(batch["observations"][:, 0], expected[batch["actions"][:, 0]])


def test_each_stored_clip_is_a_playable_file(kept):
    data, expected = kept
    for episode, _, _ in view_of(data).stored_episodes():
        [rows], [actions] = list(episode.blocks["observations"]), list(episode.blocks["actions"])
        played = videos.decode_from_start(rows.file(0))
        np.testing.assert_array_equal(played[rows.index[:-1, 3]], expected[actions])


def test_saved_pieces_keep_their_frames(kept, tmp_path):
    data, expected = kept
    piece = data[-2:].partition({"a": 0.7, "b": 0.3}, along="time")["b"]
    piece.save(tmp_path / "piece.zarr")
    saved = rs.open(tmp_path / "piece.zarr")
    assert saved.fingerprint == piece.fingerprint
    for episode in saved:
        steps = len(episode["actions"])
        np.testing.assert_array_equal(episode["observations"][:steps], expected[episode["actions"]])


def test_trimmed_episodes_keep_their_frames_in_a_copy(kept, tmp_path):
    data, expected = kept
    data[-2:].save(tmp_path / "whole.zarr")
    writer = rs.append(tmp_path / "whole.zarr", sync=False)
    writer.trim(data.ids[-2:], 5, -5)
    writer.dataset().save(tmp_path / "copy.zarr")
    copy = rs.open(tmp_path / "copy.zarr")
    assert copy.fingerprint == writer.dataset().fingerprint
    for episode in copy:
        np.testing.assert_array_equal(episode["observations"][:-1], expected[episode["actions"]])


@pytest.mark.parametrize("container_format", ["matroska", "mpegts"])
def test_other_containers(container_format):
    data = videos.foreign_video("h264 with B-frames", videos.frames(30), container_format)
    np.testing.assert_array_equal(videos.cut(data, 14, 27), videos.decode_from_start(data)[14:27])


def test_a_video_that_is_too_large_for_a_clip_is_refused(monkeypatch):
    monkeypatch.setattr(clips, "_MAX_MUXED_BYTES", 100)
    with pytest.raises(rs.ReplayStoreError, match="less than 4 GiB"):
        videos.cut(videos.foreign_video("h264 in BT.709", videos.frames(3)), 0, 3)
