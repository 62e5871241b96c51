"""Environments with words and pixels."""

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import replaystore as rs
from replaystore._spaces import from_json
from replaystore.cli import main
from tests.storage.media import stored, videos


class Missions(gymnasium.Space):
    """Like MiniGrid's MissionSpace, which is no Text."""

    def __init__(self):
        super().__init__(dtype=str)

    def __eq__(self, other):
        return isinstance(other, Missions)

    def contains(self, x):
        return isinstance(x, str)


class Echo(gymnasium.Env):
    """For three steps, it hears what was said."""

    dt = 1 / 12

    def __init__(self, missions=False):
        heard = Missions() if missions else spaces.Text(5, charset="abc")
        self.observation_space = spaces.Dict(heard=heard, image=spaces.Box(0, 255, (16, 16, 3), np.uint8))
        self.action_space = spaces.Text(5, charset="abc")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return {"heard": "cab", "image": videos.frames(1, 16, 16)[0]}, {}

    def step(self, action):
        assert type(action) is str
        self.t += 1
        observation = {"heard": action, "image": videos.frames(1, 16, 16, self.t)[0]}
        return observation, 0.0, self.t == 3, False, {"phase": "end"} if self.t == 3 else {}


def assert_echoes(data, episodes):
    assert len(data) == episodes
    assert data.attrs["fps"] == 12
    assert len({text for episode in data for text in episode["actions"]}) > 3
    for episode in data:
        assert episode["observations"]["heard"].tolist() == ["cab", *episode["actions"]]
        assert episode["infos"]["phase"].tolist() == ["", "", "end"]
    assert {stored.rate_of(file) for file in stored.files(data, "observations/image")} == {12}


@pytest.mark.parametrize("missions", [False, True])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_words_and_pixels_are_collected(mode, missions):
    env = Echo(missions) if mode is None else SyncVectorEnv([lambda: Echo(missions)] * 2, autoreset_mode=mode)
    with rs.create(None, compression="video") as writer:
        rs.gym.collect(env, writer, episodes=3, seed=0, infos={"phase": ""})
        rs.gym.collect(env, writer, episodes=1, seed=1, infos={"phase": ""})
        data = writer.dataset()
    assert_echoes(data, 4)
    assert from_json(data.attrs["env"]["action_space"]) == Echo().action_space
    assert "cab" in from_json(data.attrs["env"]["observation_space"])["heard"]


class Custom(gymnasium.Wrapper):
    """It might repeat steps."""


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("env_id", "wrap", "fps"),
    [
        ("Pendulum-v1", gymnasium.wrappers.ClipAction, 20),  # its render_fps is 30
        ("Pendulum-v1", gymnasium.wrappers.MaxAndSkipObservation, None),
        ("Pendulum-v1", Custom, None),
        ("FrozenLake-v1", gymnasium.wrappers.RecordEpisodeStatistics, None),
    ],
)
def test_fps_is_the_rate_of_steps_or_is_left_out(env_id, wrap, fps, vector):
    def make():
        return wrap(gymnasium.make(env_id))

    with rs.create(None) as writer:
        data = rs.gym.collect(SyncVectorEnv([make] * 2) if vector else make(), writer, steps=2, seed=0)
    assert data.attrs.get("fps") == fps


def test_a_policy_may_give_text_fields_and_a_given_fps_stands():
    with rs.create(None, attrs={"fps": 3}) as writer:
        env = SyncVectorEnv([Echo] * 2)
        data = rs.gym.collect(env, writer, episodes=2, policy=lambda _: (["a", "b"], {"why": ["x", "y"]}))
        with pytest.raises(rs.ReplayStoreError, match="one string for each of 2"):
            rs.gym.collect(env, writer, episodes=2, policy=lambda _: "ab")
    assert [(episode["actions"][0], episode["why"][0]) for episode in data] == [("a", "x"), ("b", "y")]
    assert data.attrs["fps"] == 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_text_in_other_processes_does_not_go_through_shared_memory(tmp_path, monkeypatch):
    env = AsyncVectorEnv([Echo] * 2)
    with rs.create(None) as writer, pytest.raises(rs.ReplayStoreError, match="shared_memory=False"):
        rs.gym.record(env, writer)
    env.close()
    monkeypatch.setitem(gymnasium.registry, "Echo-v0", gymnasium.envs.registration.EnvSpec("Echo-v0", Echo))
    flags = ["--episodes=4", "--envs=2", "--parallel", "--seed=0", "--info=phase=", "--compression=video:crf=18"]
    result = CliRunner().invoke(main, ["record", "Echo-v0", str(tmp_path / "new"), *flags])
    assert result.exit_code == 0, result.stderr
    assert_echoes(rs.open(tmp_path / "new"), 4)
