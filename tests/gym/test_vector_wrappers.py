"""Vector environments, under every autoreset mode."""

from contextlib import closing

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import replaystore as rs
from tests.gym.scripted import MODES, Nested, Scripted, assert_scripted, vector

every_mode = pytest.mark.parametrize("mode", MODES)
both_kinds = pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def policy(observations):
    return 10 * observations[:, 0] + observations[:, 2], {"seen": observations}


@every_mode
@both_kinds
def test_every_mode_gives_the_same_whole_episodes(writer, mode, kind):
    with closing(vector(mode, kind=kind)) as env:
        data = rs.gym.collect(env, writer, policy=policy, episodes=4, infos={"t": None, "deep": None, "bonus": 0.0})
    played = []
    for episode in data:
        lane = episode["metadata"]["env_index"]
        steps = range(2 + lane)
        played.append(assert_scripted(episode, len(steps)))
        assert episode["actions"].tolist() == [10 * lane + t for t in steps]
        assert np.array_equal(episode["seen"], episode["observations"][:-1])
        assert episode["infos"]["t"].tolist() == [t + 1 for t in steps]
        assert episode["infos"]["deep"]["pair"].tolist() == [[lane, t + 1] for t in steps]
        assert episode["infos"]["bonus"].tolist() == [0] * steps[-1] + [7.5]
    assert sorted(played) == [(0, 0), (0, 1), (1, 0), (1, 1)]


@every_mode
def test_a_masked_info_is_missing_and_not_zero(writer, mode):
    with pytest.raises(KeyError, match=r"no 'bonus'.*infos=\{'bonus': 0.0\}"):
        rs.gym.collect(vector(mode, (1, 3)), writer, episodes=2, infos=["bonus"])
    assert [episode["infos"]["bonus"].tolist() for episode in writer.dataset()] == [[7.5]]


@every_mode
def test_sub_environments_that_reuse_their_buffer(writer, mode):
    def make():
        buffer = np.zeros(3, np.float32)
        return gymnasium.wrappers.TransformObservation(Scripted(2), lambda new: np.positive(new, out=buffer), None)

    env = SyncVectorEnv([make], autoreset_mode=mode)
    (inner,) = env.envs
    assert [assert_scripted(episode, 2) for episode in rs.gym.collect(env, writer, episodes=2)] == [(0, 0), (0, 1)]
    assert env.envs == [inner]


def test_infos_as_a_list(writer):
    env = gymnasium.wrappers.vector.DictInfoToList(vector(AutoresetMode.SAME_STEP))
    data = rs.gym.collect(env, writer, episodes=2, infos="t")
    assert [episode["infos"]["t"].tolist() for episode in data] == [[1, 2], [1, 2, 3]]


@every_mode
@pytest.mark.parametrize(("episodes", "lengths"), [(1, [1]), (2, [1, 9]), (5, [1, 1, 1, 1, 9])])
def test_every_started_episode_is_finished(writer, mode, episodes, lengths):
    assert rs.gym.collect(vector(mode, (1, 9)), writer, episodes=episodes).lengths.tolist() == lengths


@every_mode
def test_exactly_so_many_steps(writer, mode):
    env = vector(mode, (2, 3, 5))
    for steps in range(1, 17):
        data = rs.gym.collect(env, writer, steps=steps)
        assert data.num_steps == steps
        for episode in data:
            name, number, _ = episode["observations"][0]
            length = len(episode["actions"])
            assert episode["observations"].tolist() == [[name, number, t] for t in range(length + 1)]
            assert episode["terminated"] == (length == (2, 3, 5)[int(name)] and number % 2 == 0)


@every_mode
def test_own_loop_with_a_reused_buffer_and_flushes(writer, mode):
    with rs.gym.record(vector(mode, (4, 9), copy=False), writer, flush_every=3) as env:
        env.reset(seed=5)
        for t in range(4):
            _, _, terminated, truncated, _ = env.step([1, 2])
            if t == 0:
                env.flush()
                assert writer.dataset().lengths.tolist() == [1, 1]
    assert (terminated | truncated).tolist() == [True, False]
    pieces = [(e["observations"][:, 2].tolist(), e["resumed"], e["terminated"]) for e in writer.dataset()]
    assert pieces == [([0, 1], False, False)] * 2 + [([1, 2, 3, 4], True, True), ([1, 2, 3, 4], True, False)]
    assert writer.dataset()[3]["metadata"] == {"env_index": 1, "seed": 6}


@every_mode
def test_a_partial_reset_truncates_only_its_own_episodes(writer, mode):
    env = rs.gym.record(vector(mode, (3, 3)), writer)
    env.reset()
    env.step([0, 0])
    env.reset(options={"reset_mask": np.array([False, True])})
    env.step([0, 0])
    env.step([0, 0])
    env.close()
    found = [episode["observations"][[0, -1]].tolist() for episode in writer.dataset()]
    assert found == [[[1, 0, 0], [1, 0, 1]], [[0, 0, 0], [0, 0, 3]], [[1, 1, 0], [1, 1, 2]]]


def test_a_native_vector_that_ignores_the_reset_mask_gets_a_warning(writer, monkeypatch, recwarn):
    native = gymnasium.make_vec("CartPole-v1", 2)
    with rs.gym.record(native, writer) as env:
        env.reset(seed=0)
        observations, *_ = env.step(np.array([0, 1]))
        with monkeypatch.context() as patch:
            patch.setattr(native, "reset", lambda **_: (observations * np.float32([[0], [1]]), {}))
            env.reset(options={"reset_mask": np.array([True, False])})
        assert not recwarn
        with pytest.warns(UserWarning, match="outside reset_mask"):
            env.reset(options={"reset_mask": np.array([True, False])})


@both_kinds
def test_a_reset_just_after_an_episode_ends_is_not_followed_by_a_dummy_step(writer, kind):
    with closing(vector(AutoresetMode.NEXT_STEP, (2, 2), kind)) as env:
        for _ in range(2):
            rs.gym.collect(env, writer, episodes=2)
    assert [assert_scripted(episode, 2) for episode in writer.dataset()] == [(0, 0), (1, 0), (0, 1), (1, 1)]


def test_the_vector_that_resets_twice_is_refused(writer):
    with closing(vector(AutoresetMode.NEXT_STEP, (1,), AsyncVectorEnv, shared_memory=False)) as env:
        for _ in range(2):
            env.reset()
            observations, *_ = env.step([0])
        assert observations.tolist() == [[0, 2, 0]], "Gymnasium no longer resets twice: lift the refusal"
        with pytest.raises(rs.ReplayStoreError, match="shared_memory=True"):
            rs.gym.record(env, writer)


def test_a_step_without_the_reset_that_is_due_is_refused(writer):
    env = rs.gym.record(vector(AutoresetMode.DISABLED, (1, 3)), writer)
    env.reset()
    env.step([0, 0])
    with pytest.raises(rs.ReplayStoreError, match=r"\[0\] have ended"):
        env.step([0, 0])


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "not None"),
        ({"autoreset_mode": "Sometimes"}, "not 'Sometimes'"),
        ({"autoreset_mode": AutoresetMode.SAME_STEP}, "final_obs"),
    ],
)
def test_an_unknown_or_false_mode_is_an_error(writer, metadata, message):
    env = gymnasium.vector.VectorWrapper(vector(AutoresetMode.NEXT_STEP))
    env.metadata = metadata
    with pytest.raises(rs.ReplayStoreError, match=message):
        rs.gym.collect(env, writer, episodes=2)


@every_mode
def test_dict_and_tuple_spaces(writer, mode):
    data = rs.gym.collect(SyncVectorEnv([Nested] * 2, autoreset_mode=mode), writer, episodes=5, seed=0)
    assert len(data) == 5
    for episode in data:
        assert episode["observations"]["t"].tolist() == [0, 1, 2, 3]
        assert np.array_equal(episode["observations"]["last"]["0"][1:], episode["actions"]["0"])
        assert np.array_equal(episode["observations"]["last"]["1"]["grip"][1:], episode["actions"]["1"]["grip"])


@pytest.mark.parametrize(
    ("result", "message"),
    [(1, r"shape \(2,\), one row for each of 2"), (([1, 1], {"values": 0.5}), "values must have one row for each")],
)
def test_a_policy_that_is_not_batched_is_refused(writer, result, message):
    with pytest.raises(rs.ReplayStoreError, match=message):
        rs.gym.collect(SyncVectorEnv([Scripted] * 2), writer, policy=lambda _: result, episodes=1)


@every_mode
@pytest.mark.parametrize("kind", ["sync", "async", "vector_entry_point"])
def test_every_stored_cartpole_step_obeys_the_physics(writer, mode, kind):
    options = {} if kind == "vector_entry_point" else {"autoreset_mode": mode}
    with closing(
        gymnasium.make_vec("CartPole-v1", 3, kind, options | ({"context": "fork"} if kind == "async" else {}))
    ) as env:
        data = rs.gym.collect(env, writer, episodes=8, seed=0)
    assert len(data) == 8
    assert data.attrs["env"]["spec"]["id"] == "CartPole-v1"
    single = gymnasium.make("CartPole-v1").unwrapped
    for episode in data:
        start, _ = single.reset(seed=episode["metadata"].get("seed", 0))
        assert np.array_equal(start, episode["observations"][0]) == ("seed" in episode["metadata"])
        single.state = episode["observations"][0].astype(float)
        steps = [single.step(action) for action in episode["actions"]]
        np.testing.assert_allclose([step[0] for step in steps], episode["observations"][1:], atol=1e-4)
        assert [step[2] for step in steps] == [False] * (len(steps) - 1) + [True]
    seeded = sum("seed" in episode["metadata"] for episode in data)
    assert seeded == (0 if kind == "vector_entry_point" else 8 if mode is AutoresetMode.DISABLED else 3)


def test_native_atari_gives_the_same_episodes_in_both_its_modes():
    def record(env):
        return rs.gym.collect(env, rs.create(None), policy=lambda _: [2, 3], episodes=4, seed=0)

    options = {"max_num_frames_per_episode": 60, "noop_max": 0, "num_threads": 1}
    envs = [ale_py.AtariVectorEnv("breakout", 2, autoreset_mode=mode, **options) for mode in ("NextStep", "SameStep")]
    next_step, same_step = map(record, envs)
    assert next_step.fingerprint == same_step.fingerprint
    frames = next_step[0]["observations"]
    assert np.array_equal(frames[1:, :-1], frames[:-1, 1:])  # each stack of frames continues the one before
    assert not np.array_equal(frames[0], frames[-1])
