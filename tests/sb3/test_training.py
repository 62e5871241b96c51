"""Stable-Baselines3 itself trains from our buffers."""

import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv
from stable_baselines3.common.vec_env import VecNormalize

import replaystore as rs


def model_of(algorithm, env, policy="MlpPolicy", kind=None, buffer=None, **options):
    defaults = {"policy_kwargs": {"net_arch": [8]}, "learning_starts": 10, "batch_size": 8, "train_freq": 8, "seed": 0}
    kind = kind or rs.sb3.ReplayBuffer
    return algorithm(policy, env, replay_buffer_class=kind, replay_buffer_kwargs=buffer, **defaults | options)


def pendulums(count=2):
    return make_vec_env("Pendulum-v1", count, env_kwargs={"max_episode_steps": 12})


def test_dqn_learns_to_flip_bits_with_hindsight():
    def solved():
        env = BitFlippingEnv(5)
        count = 0
        for seed in range(40):
            obs, _ = env.reset(seed=seed)
            terminated = truncated = False
            while not (terminated or truncated):
                obs, _, terminated, truncated, info = env.step(model.predict(obs, deterministic=True)[0])
            count += info["is_success"]
        return count

    options = {"policy_kwargs": {"net_arch": [64]}, "learning_rate": 0.01, "batch_size": 128, "gamma": 0.8}
    options |= {"train_freq": 1, "target_update_interval": 160, "exploration_final_eps": 0.3}
    env = make_vec_env(lambda: BitFlippingEnv(5), 8)
    model = model_of(DQN, env, "MultiInputPolicy", rs.sb3.HerReplayBuffer, **options)
    before = solved()
    model.learn(2400)
    assert before < 10
    assert solved() > 35


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_the_store_holds_what_the_environments_did_over_several_calls_of_learn(algorithm, tmp_path):
    truth = rs.create(None)
    env = make_vec_env(lambda: rs.gym.record(gymnasium.make("Pendulum-v1", max_episode_steps=12), truth), 2)
    model = model_of(algorithm, VecNormalize(env), buffer={"path": tmp_path / "s", "n_steps": 3, "gamma": 0.99})
    model.learn(32).learn(16, reset_num_timesteps=False).learn(32).learn(16)
    model.replay_buffer.close()
    env.close()
    ours, theirs = (
        sorted(data, key=lambda episode: episode["observations"][0, 0])
        for data in (rs.open(tmp_path / "s"), truth.dataset())
    )
    assert sorted(len(episode["rewards"]) for episode in ours) == [4] * 2 + [8] * 2 + [12] * 6
    for stored, real in zip(ours, theirs, strict=True):
        assert not stored["terminated"]
        np.testing.assert_array_equal(stored["actions"], real["actions"], strict=True)
        for name in ("observations", "rewards"):  # VecNormalize rounds last observations, and a VecEnv rewards
            np.testing.assert_allclose(stored[name], real[name], atol=1e-5)


def test_the_seed_decides_the_weights():
    first, second = (model_of(TD3, pendulums()).learn(48).policy.parameters_to_vector() for _ in range(2))
    assert np.array_equal(first, second)
    assert not np.array_equal(first, model_of(TD3, pendulums()).policy.parameters_to_vector())


@pytest.mark.parametrize(
    ("policy", "make"),
    [("CnnPolicy", lambda: FakeImageEnv(screen_height=36, screen_width=36)), ("MlpPolicy", lambda: "FrozenLake-v1")],
)
def test_dqn_trains_on_images_and_on_discrete_observations(policy, make):
    model = model_of(DQN, make(), policy).learn(24)
    assert model.replay_buffer.size() == 24
    assert np.isfinite(model.logger.name_to_value["train/loss"])


def test_a_loaded_model_goes_on_with_its_store_and_needs_none_to_act(tmp_path):
    model = model_of(SAC, pendulums(), buffer={"path": tmp_path / "s"}).learn(32)
    model.save(tmp_path / "model")
    loaded = SAC.load(tmp_path / "model", pendulums(4)).learn(32, reset_num_timesteps=False)
    assert loaded.replay_buffer.size() == 64 // 4
    SAC.load(tmp_path / "model", replay_buffer_kwargs={"path": tmp_path / "other"}).predict(np.zeros(3))
    assert not (tmp_path / "other").exists()


def test_a_saved_buffer_with_hindsight_loads_into_another_model(tmp_path):
    first, second = (
        model_of(SAC, BitFlippingEnv(4, continuous=True), "MultiInputPolicy", rs.sb3.HerReplayBuffer) for _ in range(2)
    )
    first.learn(16).save_replay_buffer(tmp_path / "buffer")
    second.load_replay_buffer(tmp_path / "buffer")
    assert second.learn(16).replay_buffer.size() == 32


SCRIPT = """
import os, signal, sys, time
import replaystore as rs
from stable_baselines3 import DQN
from stable_baselines3.common.envs import FakeImageEnv

def record(path):
    env = FakeImageEnv(screen_height=36, screen_width=36)
    env.ep_length = 10
    options = dict(replay_buffer_class=rs.sb3.ReplayBuffer, replay_buffer_kwargs={"path": path})
    return DQN("CnnPolicy", env, **options).learn(36)

if os.fork():
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    model = record("exited")
else:
    model = record("killed")
    while len(rs.open("killed")) < 3:  # finished episodes are committed in the background
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_loses_only_the_open_episode_and_an_exit_loses_nothing(tmp_path):
    run = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stdout, "Traceback" in run.stderr) == (0, f"{-signal.SIGKILL}\n", False), run.stderr
    for name, lengths in (("exited", [10, 10, 10, 6]), ("killed", [10, 10, 10])):
        assert rs.open(tmp_path / name).lengths.tolist() == lengths
        env = FakeImageEnv(screen_height=36, screen_width=36)
        model = model_of(DQN, env, "CnnPolicy", buffer={"path": tmp_path / name}, learning_starts=0).learn(8)
        assert model.replay_buffer.size() == sum(lengths) + 8
        assert rs.verify(tmp_path / name).ok
