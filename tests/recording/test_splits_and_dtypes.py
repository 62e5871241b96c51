"""Runs keep their split, and a refusal costs no other episode."""

import errno
import fcntl
import os
import re
import sys

import gymnasium
import numpy as np
import pytest

import replaystore as rs
from replaystore.storage.system import disk
from replaystore.views.splits import split_of


def assert_runs_share_the_split_of_their_first_piece(data, run_of):
    splits = {}
    for episode_id, episode in zip(data.ids.tolist(), data, strict=True):
        if not episode["resumed"]:
            splits[run_of(episode)] = split_of(episode_id, 0.5, 0)
        assert episode["split"] == splits[run_of(episode)]
    assert {episode["split"] for episode in data if episode["resumed"]} == {"train", "val"}


def test_the_pieces_of_a_recorded_run_share_a_split():
    writer = rs.create(None, val_fraction=0.5)
    recorder = rs.Recorder(writer, flush_every=2)
    for run in range(8):
        recorder.reset(0, metadata={"run": run})
        for t in range(9):
            recorder.step(0, 0, 0, truncated=t == 8)
    assert_runs_share_the_split_of_their_first_piece(writer.dataset(), lambda episode: episode["metadata"]["run"])


def test_the_pieces_of_each_sub_environment_share_a_split():
    env = gymnasium.make_vec("CartPole-v1", 3)
    data = rs.gym.collect(env, rs.create(None, val_fraction=0.5), episodes=8, flush_every=4, seed=0)
    assert_runs_share_the_split_of_their_first_piece(data, lambda episode: episode["metadata"]["env_index"])


@pytest.mark.parametrize("way", ["singly", "together", "large"])
def test_a_resumed_episode_joins_the_one_that_ended_in_its_first_observation(way, monkeypatch):
    if way == "large":
        monkeypatch.setattr("replaystore.dataset.validation.BLOCK_BYTES", 8)
    writer = rs.create(None, val_fraction=0.5)
    pieces = [
        {"observations": 100 * run + 2 * k + np.arange(3), "resumed": k > 0} for k in range(4) for run in range(5)
    ]
    if way == "together":
        writer.add_episodes(pieces)
    else:
        for piece in pieces:
            writer.add_episode(**piece)
    assert_runs_share_the_split_of_their_first_piece(writer.dataset(), lambda e: e["observations"][0] // 100)
    writer.add_episode(observations=[8, 9], resumed=True, split="test")
    unrelated = writer.add_episodes({"observations": [-k, 1000], "resumed": True} for k in range(1, 5))
    assert writer.dataset().table()["split"].tolist()[20:] == ["test", *(split_of(k, 0.5, 0) for k in unrelated)]


def test_the_limit_on_splits_keeps_the_episodes_before_it(monkeypatch):
    monkeypatch.setattr("replaystore.storage.format.root.MAX_SPLITS", 6)
    writer = rs.create(None)
    with pytest.raises(rs.ReplayStoreError, match="splits") as caught:
        writer.add_episodes({"observations": [k, k], "split": f"s{k}"} for k in range(9))
    assert [episode["split"] for episode in writer.dataset()] == ["s0", "s1", "s2", "s3"]
    assert "the 4 episodes" in caught.value.__notes__[0]


def test_fields_that_another_writer_fixed_meanwhile_keep_the_episodes_that_fit(tmp_path):
    ours, theirs = rs.create(tmp_path / "s"), rs.append(tmp_path / "s")
    theirs.add_episode(observations=[7, 7])
    with pytest.raises(rs.ReplayStoreError, match=r"0\.5"):
        ours.add_episodes({"observations": [value, value]} for value in (1.0, 2.0, 0.5, 3.0))
    assert [episode["observations"][0] for episode in ours.dataset()] == [7, 1, 2]


@pytest.mark.parametrize("share_writer", [True, False])
def test_the_first_episode_leaves_room_for_another_recorder_s_fractions(share_writer, tmp_path):
    writer = rs.create(tmp_path / "s")
    whole, fractional = rs.Recorder(writer), rs.Recorder(writer if share_writer else rs.append(writer.path))
    whole.reset(0)
    fractional.reset(0)
    fractional.step(0, 0, 1, cost=0.5)
    whole.step(0, 0, 1, True, cost=1)
    fractional.step(0, 0, 1, True, cost=0.25)
    data = writer.dataset()
    assert [episode["cost"].tolist() for episode in data] == [[1], [0.5, 0.25]]
    assert data.fields["actions"].dtype == np.int64


def test_an_episode_that_loses_the_race_for_the_dtypes_is_set_aside(tmp_path):
    writer = rs.create(tmp_path / "s")
    recorder = rs.Recorder(writer)
    recorder.reset(0, metadata={"mine": True})
    recorder.step(0, 0, 1, cost=0.5)
    rs.append(writer.path).add_episode(observations=[0, 1], actions=[0], rewards=[0], cost=[1])
    with pytest.raises(TypeError, match="not lost") as caught:
        recorder.step(0, 0, 2, True, cost=0.25)
    [kept] = rs.open(re.search(r" at (\S+)\.$", str(caught.value))[1])
    assert (kept["cost"].tolist(), kept["terminated"], kept["metadata"]) == ([0.5, 0.25], True, {"mine": True})
    recorder.reset(0)
    assert recorder.step(0, 0, 1, True, cost=2) == 1
    writer.close()
    assert "closed" in repr(writer)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.ENOTTY, errno.EINVAL, errno.EIO])
def test_fsync_stands_in_only_where_a_full_sync_is_unsupported(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    synced = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", refuse)
        patch.setattr(os, "fsync", synced.append)
        if code == errno.EIO:
            with pytest.raises(OSError, match="Input/output"):
                disk.sync_path(str(tmp_path))
        else:
            disk.sync_path(str(tmp_path))
    assert len(synced) == (code != errno.EIO)


@pytest.mark.parametrize("block_bytes", [8, 1 << 20], ids=["in blocks", "whole"])
def test_a_resumed_episode_joins_its_run_when_it_is_given_in_another_dtype(block_bytes, monkeypatch):
    monkeypatch.setattr("replaystore.dataset.validation.BLOCK_BYTES", block_bytes)
    with rs.create(None, val_fraction=0) as writer:
        writer.add_episode(observations=np.arange(3, dtype=np.float32), split="val")
        writer.add_episode(observations=np.arange(2, 5, dtype=np.float64), resumed=True)
        writer.add_episode(observations=np.arange(4, 7, dtype=np.int64), resumed=True)
        writer.add_episode(observations=np.arange(9, 12, dtype=np.float64), resumed=True)
        assert [episode["split"] for episode in writer.dataset()] == ["val", "val", "val", "train"]
