import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

import replaystore as rs
from tests.gym.scripted import Nested, Scripted, assert_scripted


def test_whole_episodes_with_their_flags(writer):
    env = Scripted(3)
    data = rs.gym.collect(env, writer, episodes=3)
    assert [assert_scripted(episode, 3) for episode in data] == [(0, 0), (0, 1), (0, 2)]
    assert not env.closed


@pytest.mark.parametrize(("steps", "lengths"), [(1, [1]), (6, [3, 3]), (7, [3, 3, 1])])
def test_exactly_so_many_steps(writer, steps, lengths):
    data = rs.gym.collect(Scripted(3), writer, steps=steps)
    assert data.lengths.tolist() == lengths
    assert not data[-1]["terminated"]


def test_pieces_do_not_count_as_episodes(writer):
    assert rs.gym.collect(Scripted(5), writer, episodes=2, flush_every=2).lengths.tolist() == [2, 2, 1] * 2


@pytest.mark.parametrize("envs", [None, "sync", "vector_entry_point"])
def test_seeds(envs):
    env = gymnasium.make_vec("CartPole-v1", 2, envs) if envs else gymnasium.make("CartPole-v1")

    def starts(data):
        return {episode["observations"][0].tobytes() for episode in data}

    writer = rs.create(None)
    runs = [rs.gym.collect(env, writer, episodes=4, seed=seed) for seed in (0, None, 1, None)]
    assert len(set().union(*map(starts, runs))) == 16
    assert rs.gym.collect(env, rs.create(None), episodes=4, seed=0).fingerprint == runs[0].fingerprint


def test_the_action_spaces_own_generator_is_left_alone(writer):
    env = Scripted()
    env.action_space.seed(0)
    before = env.action_space.np_random.bit_generator.state
    rs.gym.collect(env, writer, episodes=1, seed=5)
    assert env.action_space.np_random.bit_generator.state == before


def test_it_returns_only_its_own_episodes_while_another_process_appends(tmp_path):
    code = (
        "import sys, numpy as np, replaystore as rs\n"
        "with rs.append(sys.argv[1]) as w: w.add_episode(observations=np.ones((2, 3), 'f4'), actions=[0], rewards=[0])"
    )

    def policy(observation):
        if observation.tolist() == [0, 1, 1]:
            subprocess.run([sys.executable, "-c", code, tmp_path / "s"], check=True)
        return 0

    with rs.create(tmp_path / "s") as writer:
        data = rs.gym.collect(Scripted(3), writer, policy=policy, episodes=3)
    assert data.ids.tolist() == [0, 2, 3]
    assert [assert_scripted(episode, 3) for episode in data] == [(0, 0), (0, 1), (0, 2)]
    assert len(rs.open(tmp_path / "s")) == 4


def test_in_a_ring_it_returns_what_is_left_of_its_own():
    with rs.create(None, keep_episodes=3) as writer:
        assert rs.gym.collect(Scripted(), writer, episodes=5).ids.tolist() == [2, 3, 4]
        assert rs.gym.collect(Scripted(), writer, episodes=2).ids.tolist() == [5, 6]


def test_a_failing_policy_leaves_whole_episodes(writer):
    def policy(observation):
        return 1 // int(observation.tolist() != [0, 2, 2])

    with pytest.raises(ZeroDivisionError):
        rs.gym.collect(Scripted(3), writer, policy=policy, episodes=5)
    assert rs.gym.collect(Scripted(1), writer, episodes=1).ids.tolist() == [2]
    assert writer.dataset().lengths.tolist() == [3, 3, 1]


@pytest.mark.parametrize("fields", [None, {"log_probs": -0.5}, {"grip": [0, 0]}])
def test_a_tuple_action_is_not_taken_for_step_fields(writer, fields):
    action = ([1, 2], {"grip": [0.25, 1]})
    result = action if fields is None else (action, fields)
    data = rs.gym.collect(Nested(), writer, policy=lambda _: result, episodes=1)
    assert {name: field.dtype for name, field in data.fields.items() if name not in (fields or ())} == {
        "observations/bits": np.int8,
        "observations/last/0": np.int64,
        "observations/last/1/grip": np.float32,
        "observations/t": np.int64,
        "actions/0": np.int64,
        "actions/1/grip": np.float32,
        "rewards": np.float64,
    }
    assert data[0]["actions"]["1"]["grip"].tolist() == [[0.25, 1]] * 3
    assert {name: data[0][name].tolist() for name in fields or ()} == {n: [v] * 3 for n, v in (fields or {}).items()}


def test_a_policy_may_return_tensors_or_no_fields(writer):
    data = rs.gym.collect(Scripted(1), writer, policy=lambda _: (torch.tensor(4), None), episodes=1)
    assert data[0]["actions"].tolist() == [4]
    with pytest.raises(rs.ReplayStoreError, match="detach"):
        rs.gym.collect(Scripted(), writer, policy=lambda _: torch.ones((), requires_grad=True), episodes=1)


def test_the_stored_action_is_the_one_applied(writer):
    episode = rs.gym.collect("Pendulum-v1", writer, policy=lambda _: np.array([1 / 3]), episodes=1)[0]
    assert episode["actions"].dtype == np.float32
    env = gymnasium.make("Pendulum-v1")
    env.reset(seed=episode["metadata"]["seed"])
    assert [env.step(action)[1] for action in episode["actions"]] == episode["rewards"].tolist()


def test_the_users_dtypes_come_before_the_spaces():
    data = rs.gym.collect("Pendulum-v1", rs.create(None, dtypes={"observations": "float16"}), steps=3)
    assert (data.fields["observations"].dtype, data.fields["actions"].dtype) == (np.float16, np.float32)


@pytest.mark.parametrize(
    ("env_id", "infos", "shapes"),
    [
        ("Blackjack-v1", (), {"observations/0": (), "observations/1": (), "observations/2": ()}),
        ("Taxi", ["action_mask"], {"observations": (), "infos/action_mask": (6,)}),
        ("HalfCheetah-v5", ["x_velocity"], {"observations": (17,), "infos/x_velocity": ()}),
        ("ALE/Pong-v5", ["lives"], {"observations": (210, 160, 3), "infos/lives": ()}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_real_simulators_replay_exactly(writer, env_id, infos, shapes):
    data = rs.gym.collect(env_id, writer, steps=12, seed=0, infos=infos)
    assert {name: data.fields[name].shape for name in shapes} == shapes
    episode, env = data[-1], gymnasium.make(env_id)
    seen = [env.reset(seed=episode["metadata"]["seed"])[0]] + [env.step(action)[0] for action in episode["actions"]]
    stored = episode["observations"]
    assert np.array_equal(np.stack(list(stored.values()), 1) if isinstance(stored, dict) else stored, seen)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either episodes= or steps="),
        ({"episodes": 1, "steps": 1}, "either episodes= or steps="),
        ({"episodes": 0}, "episodes must be at least 1"),
        ({"steps": 1e3}, "steps must be a whole number"),
        ({"steps": 1, "seed": -1}, "seed must be at least 0"),
        ({"steps": 1, "flush_every": 0}, "flush_every must be at least 1"),
        ({"steps": 1, "policy": "random"}, "policy must be a function"),
        ({"steps": 1, "policy": lambda _: None}, "actions must be"),
        ({"steps": 1, "policy": lambda _: 0.5}, "whole numbers"),
        ({"steps": 1, "policy": lambda _: (0, {"reward": 1})}, "cannot be called 'reward'"),
        ({"steps": 1, "policy": lambda _: (0, {"rewards": 1})}, "rewards"),
        ({"steps": 1, "infos": ["at_reset"]}, "no 'at_reset'. It has: t, deep"),
        ({"steps": 1, "infos": {"t": b"none"}}, "default for the info 't'"),
    ],
)
def test_bad_arguments_are_refused_and_store_nothing(writer, arguments, message):
    with pytest.raises(rs.ReplayStoreError, match=message):
        rs.gym.collect(Scripted(), writer, **arguments)
    assert len(writer.dataset()) == 0


@pytest.mark.parametrize(
    ("env_id", "message"),
    [("cartpole-v1", "closest ids are: CartPole-v1"), ("Pendulum-v0", "Pendulum-v1"), ("absent:A-v0", "absent")],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_wrong_id_is_refused(writer, env_id, message):
    with pytest.raises(rs.ReplayStoreError, match=message):
        rs.gym.collect(env_id, writer, episodes=1)
