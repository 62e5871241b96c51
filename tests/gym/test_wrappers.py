"""The wrapper around a single environment."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

import replaystore as rs
from replaystore._spaces import from_json
from tests.gym.scripted import Scripted, assert_scripted


def play(env, steps):
    for _ in range(steps):
        env.step(1)


def test_the_wrapper_changes_nothing_and_stores_what_it_saw(writer):
    plain, env = gymnasium.make("CartPole-v1"), rs.gym.record("CartPole-v1", writer)
    seen = [plain.reset(seed=3)[0]]
    assert np.array_equal(env.reset(seed=3)[0], seen[0])
    terminated = False
    while not terminated:
        assert len(writer.dataset()) == 0
        expected, found = plain.step(1), env.step(1, values=len(seen))
        np.testing.assert_equal(found, expected)
        seen.append(expected[0])
        terminated = expected[2]
    (episode,) = writer.dataset()
    assert np.array_equal(episode["observations"], seen)
    assert episode["values"].tolist() == list(range(1, len(seen)))
    assert episode["terminated"]
    assert episode["metadata"] == {"seed": 3}


def test_a_reset_or_a_close_in_mid_episode_truncates(writer):
    env = rs.gym.record(Scripted(5), writer)
    for steps in (2, 0, 3):
        env.reset()
        play(env, steps)
    env.close()
    assert env.unwrapped.closed
    assert [(len(e["actions"]), e["terminated"], e["metadata"]) for e in writer.dataset()] == [
        (2, False, {}),
        (3, False, {}),
    ]


def test_flush_goes_on_from_the_same_observation(writer):
    env = rs.gym.record(Scripted(5), writer)
    env.reset()
    play(env, 2)
    env.flush()
    assert writer.dataset().num_steps == 2
    play(env, 3)
    pieces = [(e["observations"][:, 2].tolist(), e["resumed"], e["terminated"]) for e in writer.dataset()]
    assert pieces == [([0, 1, 2], False, False), ([2, 3, 4, 5], True, True)]


def test_closing_the_writer_stores_the_open_episode(tmp_path):
    with rs.create(tmp_path / "s") as writer:
        env = rs.gym.record(Scripted(5), writer)
        env.reset()
        play(env, 2)
    env.close()
    data = rs.open(tmp_path / "s")
    assert data.lengths.tolist() == [2]
    assert from_json(data.attrs["env"]["action_space"]) == spaces.Discrete(100)


def test_an_exception_leaves_whole_episodes(writer):
    with pytest.raises(KeyboardInterrupt), rs.gym.record(Scripted(3), writer) as env:
        for steps in (3, 3, 2):
            env.reset()
            play(env, steps)
        raise KeyboardInterrupt
    assert [assert_scripted(episode, 3) for episode in writer.dataset()] == [(0, 0), (0, 1)]
    assert env.unwrapped.closed


def test_an_environment_that_changes_its_buffers_and_the_action_in_place(writer):
    class InPlace(gymnasium.Env):
        observation_space = spaces.Dict(x=spaces.Box(0, 9, (1,)))
        action_space = spaces.Box(-9, 9, (1,))

        def reset(self, *, seed=None, options=None):
            self.state, self.info = {"x": np.zeros(1, np.float32)}, {"y": np.zeros(1)}
            return self.state, {}

        def step(self, action):
            action[:] = 0
            self.state["x"] += 1
            self.info["y"] += 2
            return self.state, 0, self.state["x"][0] == 2, False, self.info

    env = rs.gym.record(InPlace(), writer, infos="y")
    env.reset()
    env.step(np.float32([5]))
    env.step(np.float32([6]))
    (episode,) = writer.dataset()
    assert episode["observations"]["x"].ravel().tolist() == [0, 1, 2]
    assert episode["actions"].ravel().tolist() == [5, 6]
    assert episode["infos"]["y"].ravel().tolist() == [2, 4]


def test_no_step_is_recorded_across_a_gap(writer):
    env = rs.gym.record(Scripted(4), writer)
    with pytest.raises(rs.ReplayStoreError, match=r"Call reset\(\)"):
        env.step(1)
    env.reset()
    env.step(1)
    with pytest.raises(rs.ReplayStoreError, match=r"shape \(\), not \(2,\)"):
        env.step([1, 1])  # refused before the environment moves
    env.step(1)
    with pytest.raises(rs.ReplayStoreError, match="surprise"):
        env.step(1, surprise=1)  # refused after it
    with pytest.raises(rs.ReplayStoreError, match=r"Call reset\(\)"):
        env.step(1)
    env.reset()
    play(env, 4)
    with pytest.raises(rs.ReplayStoreError, match=r"Call reset\(\)"):
        env.step(1)
    assert [e["observations"][:, 2].tolist() for e in writer.dataset()] == [[0, 1, 2], [0, 1, 2, 3, 4]]


def test_the_spec_and_spaces_make_the_environment_again(writer):
    env = gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1", g=3.0, max_episode_steps=4))
    episode = rs.gym.collect(env, writer, episodes=2)[1]
    kept = writer.dataset().attrs["env"]
    assert kept["id"] == "Pendulum-v1"
    assert from_json(kept["observation_space"]) == env.observation_space
    assert from_json(kept["action_space"]) == env.action_space
    again = gymnasium.make(EnvSpec.from_json(json.dumps(kept["spec"])))
    replayed = [again.reset(seed=episode["metadata"]["seed"])[0]] + [again.step(a)[0] for a in episode["actions"]]
    assert np.array_equal(replayed, episode["observations"])
    assert rs.gym.record(env, writer).spec == env.spec


def test_a_spec_that_is_not_json_is_left_out(writer):
    env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: -reward)
    kept = rs.gym.collect(env, writer, episodes=1).attrs["env"]
    assert (kept["id"], kept["spec"]) == ("CartPole-v1", None)


def test_another_environment_does_not_take_over_the_description(writer):
    rs.gym.collect("FrozenLake-v1", writer, episodes=1)
    assert rs.gym.collect("FrozenLake8x8-v1", writer, episodes=1)[0]["metadata"]["env_id"] == "FrozenLake8x8-v1"
    with pytest.raises(rs.ReplayStoreError, match="shape"):
        rs.gym.collect("Pendulum-v1", writer, episodes=1)
    assert writer.dataset().attrs["env"]["id"] == "FrozenLake-v1"
    assert len(writer.dataset()) == 2


def test_what_cannot_be_recorded_is_refused_at_once(writer):
    with pytest.raises(TypeError, match=r"rs\.Recorder"):
        rs.gym.record(object(), writer)
    with pytest.raises(TypeError, match=r"rs\.create"):
        rs.gym.record(Scripted(), "a/path.zarr")
    with pytest.raises(TypeError, match="infos must be"):
        rs.gym.record(Scripted(), writer, infos=True)
    with pytest.raises(rs.ReplayStoreError, match="stored twice"):
        rs.gym.collect(gymnasium.Wrapper(rs.gym.record(Scripted(), writer)), writer, episodes=1)
    env = Scripted()
    env.observation_space = spaces.Dict(goals=spaces.Sequence(spaces.Discrete(9)))
    with pytest.raises(rs.ReplayStoreError, match="FilterObservation"):
        rs.gym.record(env, writer)
