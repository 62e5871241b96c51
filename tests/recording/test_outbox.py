"""Finished episodes that the store refuses, and the episodes around them."""

import shutil
from contextlib import contextmanager

import gymnasium
import numpy as np
import pytest

import replaystore as rs
from replaystore.recording import outbox


def test_large_episodes_before_a_refused_one_are_stored_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("replaystore.dataset.validation.BLOCK_BYTES", 8)
    writer = rs.create(tmp_path / "store", sync=False)
    env = rs.gym.record(gymnasium.make_vec("CartPole-v1", 2, "sync", max_episode_steps=2), writer)
    actions = np.array([0, 1])
    env.reset()
    env.step(actions, cost=np.array([1.0, 0.5]))
    with rs.append(writer.path, sync=False) as other:
        observations = np.zeros((2, 4), np.float32)
        other.add_episode(observations=observations, actions=[0], rewards=[0], cost=[0])
    writer.update_attrs({"seen": True})  # now this writer knows the fields too
    with pytest.raises(rs.ReplayStoreError, match="not lost"):
        env.step(actions, cost=np.array([2.0, 0.5]))
    writer.close()
    assert rs.verify(writer.path).ok
    assert [episode["cost"].tolist() for episode in rs.open(writer.path)] == [[0], [1, 2]]
    [aside] = tmp_path.glob("store.refused-*")
    assert rs.open(aside)[0]["cost"].tolist() == [0.5, 0.5]


def about_to_be_refused(path):
    writer = rs.create(path, sync=False)
    recorder = rs.Recorder(writer)
    recorder.reset(0)
    recorder.step(0.5, None, 1)
    writer.add_episode(observations=[0, 1], actions=[0])
    return writer, recorder


def test_an_interrupt_while_setting_aside_neither_doubles_the_episode_nor_hides_it(tmp_path, monkeypatch):
    writer, recorder = about_to_be_refused(tmp_path / "store")
    real = outbox.staged_writer

    @contextmanager
    def building(path):
        with real(path) as aside:
            yield aside
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(outbox, "staged_writer", building)
        with pytest.raises(KeyboardInterrupt):
            recorder.close()
    with pytest.raises(rs.ReplayStoreError, match="not lost") as caught:
        writer.close()
    [aside] = tmp_path.glob("store.refused-*")
    assert str(aside) in str(caught.value)
    assert rs.open(aside)[0]["actions"].tolist() == [0.5]
    assert "closed" in repr(writer)


def test_a_recorder_left_over_from_an_earlier_store_does_not_widen_the_next(tmp_path):
    earlier = rs.Recorder(rs.create(tmp_path / "store"))
    earlier.reset(0.5)
    shutil.rmtree(tmp_path / "store")
    with rs.create(tmp_path / "store") as writer:
        recorder = rs.Recorder(writer)
        recorder.reset(np.uint8(0))
        recorder.step(0, 0, np.uint8(1), terminated=True)
    assert rs.open(writer.path).fields["observations"].dtype == np.uint8
