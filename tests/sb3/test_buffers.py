"""Our buffers against Stable-Baselines3's own, fed the same calls."""

import copy
import pickle
import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import replaystore as rs

VECTOR = spaces.Box(-9, 9, (3,))
TORQUE = spaces.Box(np.float32([-2, 0]), np.float32([2, 5]))
IMAGE = spaces.Box(0, 255, (3, 36, 36), np.uint8)
MIXED = spaces.Dict(
    {"arm/joints": VECTOR, "image": IMAGE, "mode": spaces.Discrete(4), "keys": spaces.MultiDiscrete([2, 5])}
)


def draw(space, count):
    if isinstance(space, spaces.Dict):
        return {key: draw(part, count) for key, part in space.items()}
    return np.array([space.sample() for _ in range(count)])


def where(mask, new, old):
    if isinstance(new, dict):
        return {key: where(mask, new[key], old[key]) for key in new}
    return np.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def calls(observation_space, action_space, n_envs, steps, ending=0.2):
    """The arguments of `add`, with terminations and time limits."""
    rng = np.random.default_rng(0)
    scaled = spaces.Box(-1, 1, action_space.shape) if isinstance(action_space, spaces.Box) else action_space
    observation_space.seed(0)
    scaled.seed(0)
    obs = draw(observation_space, n_envs)
    for _ in range(steps):
        next_obs = draw(observation_space, n_envs)
        done = rng.random(n_envs) < ending
        infos = [{"TimeLimit.truncated": bool(ended and rng.random() < 0.5)} for ended in done]
        yield obs, next_obs, draw(scaled, n_envs), rng.normal(size=n_envs).astype(np.float32), done, infos
        obs = where(done, draw(observation_space, n_envs), next_obs)


def filled(steps=20, n_envs=2, size=1000, ending=0.2, **options):
    buffer = rs.sb3.ReplayBuffer(size, VECTOR, TORQUE, n_envs=n_envs, **options)
    for call in calls(VECTOR, TORQUE, n_envs, steps, ending):
        buffer.add(*call)
    return buffer


def columns(samples):
    values = samples._asdict()
    if samples.discounts is not None:
        values["discounts"] = samples.discounts * (1 - samples.dones)  # as the algorithms use them
    flat = {}
    for name, value in values.items():
        flat |= {f"{name}/{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
    return {name: value.numpy() for name, value in flat.items() if value is not None}


def distinct(buffer, env=None, count=1000):
    """Each transition that the buffer samples, in the order of their rewards."""
    np.random.seed(0)
    batch = columns(buffer.sample(count, env))
    _, rows = np.unique(batch["rewards"], return_index=True)
    return {name: values[rows] for name, values in batch.items()}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5, strict=True, err_msg=name)


def normalizing(observation_space):
    env = gymnasium.Env()
    env.observation_space = observation_space
    env.action_space = TORQUE
    keys = ["arm/joints"] if isinstance(observation_space, spaces.Dict) else None
    wrapped = VecNormalize(DummyVecEnv([lambda: env]), norm_obs_keys=keys, clip_obs=2, clip_reward=3)
    (wrapped.obs_rms[keys[0]] if keys else wrapped.obs_rms).update(np.arange(12.0).reshape(4, 3))
    wrapped.ret_rms.update(np.array([0.0, 2.5]))
    return wrapped


@pytest.mark.parametrize(
    ("kind", "observations", "actions", "n_envs", "options", "normalized"),
    [
        (buffers.ReplayBuffer, VECTOR, TORQUE, 1, {}, False),
        (buffers.ReplayBuffer, VECTOR, TORQUE, 3, {"handle_timeout_termination": False}, True),
        (buffers.ReplayBuffer, spaces.Discrete(2), spaces.Discrete(3), 3, {}, False),
        (buffers.ReplayBuffer, IMAGE, spaces.Box(-3, 1, (2, 2), np.float64), 2, {}, False),
        (buffers.DictReplayBuffer, MIXED, spaces.Discrete(3), 2, {}, True),
        (buffers.NStepReplayBuffer, VECTOR, TORQUE, 3, {"n_steps": 3, "gamma": 0.9}, True),
        (buffers.NStepReplayBuffer, VECTOR, TORQUE, 1, {"n_steps": 1, "gamma": 0.9}, False),
    ],
)
def test_transitions_are_those_of_stable_baselines(kind, observations, actions, n_envs, options, normalized):
    ours, theirs = (make(100, observations, actions, n_envs=n_envs, **options) for make in (rs.sb3.ReplayBuffer, kind))
    for call in calls(observations, actions, n_envs, 15):
        ours.add(*call)
        theirs.add(*copy.deepcopy(call))  # it reshapes the entries of a dict in place
        assert ours.size() == theirs.size()
    if options.get("n_steps", 1) > 1:
        ours.close()  # until then, the newest steps wait for the rest of their returns
    env = normalizing(observations) if normalized else None
    expected = distinct(theirs, env, 400)
    assert len(expected["rewards"]) == 15 * n_envs
    assert_same(distinct(ours, env, 400), expected)


def test_returns_are_of_one_step_until_there_are_longer_ones():
    buffer = filled(steps=2, ending=0, n_steps=3, gamma=0.5)
    assert set(buffer.sample(20).discounts.ravel().tolist()) == {0.5}
    buffer = filled(steps=3, ending=0, n_steps=3, gamma=0.5)
    assert set(buffer.sample(20).discounts.ravel().tolist()) == {0.125}


def test_only_an_environment_that_restarts_is_truncated():
    buffer = rs.sb3.ReplayBuffer(100, spaces.Box(-9, 9, (2,)), spaces.Discrete(2), n_envs=2)
    for now in ([0, 0], [1, 1], [2, 7]):
        obs = np.stack([now, [np.nan] * 2], axis=1)
        buffer.add(obs, obs + 1, [0, 0], [0, 0], [False, False], [{}, {}])
    buffer.close()
    episodes = sorted((e["observations"][:, 0].tolist(), e["terminated"]) for e in buffer.dataset())
    assert episodes == [([0, 1, 2], False), ([0, 1, 2, 3], False), ([7, 8], False)]


@pytest.mark.parametrize("ending", [0.2, 0])
def test_old_steps_are_evicted_even_if_no_episode_ends(ending):
    buffer = filled(steps=100, size=40, ending=ending)
    rewards = np.array([call[3] for call in calls(VECTOR, TORQUE, 2, 100, ending)])
    assert set(rewards[-5:].ravel()) <= set(distinct(buffer)["rewards"].ravel()) <= set(rewards[-50:].ravel())
    assert 10 <= buffer.size() <= buffer.buffer_size == 20


@pytest.fixture(params=["temporary", "path"])
def path(request, tmp_path):
    return tmp_path / "s" if request.param == "path" else None


def test_reset_empties_the_buffer(path):
    buffer = filled(path=path)
    buffer.reset()
    buffer.reset()
    assert buffer.size() == len(buffer.dataset()) == 0
    with pytest.raises(ValueError, match="no transition"):
        buffer.sample(1)
    for call in calls(VECTOR, TORQUE, 2, 3):
        buffer.add(*call)
    assert_same(distinct(buffer), distinct(filled(steps=3)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 20])
def test_a_pickle_gives_the_same_steps_and_takes_more(path, steps):
    buffer = pickle.loads(pickle.dumps(filled(steps, path=path)))
    assert buffer.size() == steps
    for call in list(calls(VECTOR, TORQUE, 2, 25))[steps:]:
        buffer.add(*call)
    assert_same(distinct(buffer), distinct(filled(25)))


def test_a_pickle_says_if_its_store_has_changed_or_gone(tmp_path):
    buffer = filled(path=tmp_path / "s")
    saved = pickle.dumps(buffer)
    buffer.add(*next(calls(VECTOR, TORQUE, 2, 1)))
    with pytest.warns(UserWarning, match="has changed since"):
        assert pickle.loads(saved).size() == 21
    shutil.rmtree(tmp_path / "s")
    with pytest.raises(FileNotFoundError, match="no longer there"):
        pickle.loads(saved)
    assert filled(3, path=tmp_path / "s").size() == 3  # the earlier buffers leave the new store alone
    with pytest.raises(FileNotFoundError, match="no longer there"):
        pickle.loads(saved)


def test_a_store_goes_on_with_other_environments_and_sizes(tmp_path):
    filled(path=tmp_path / "s")  # dropped, with episodes open
    buffer = filled(0, n_envs=4, size=2000, path=tmp_path / "s")
    assert buffer.size() == 10
    assert_same(distinct(buffer), distinct(filled()))
    with pytest.raises(ValueError, match=r"buffer_size is 10.*would evict"):
        filled(size=10, path=tmp_path / "s")
    with pytest.raises(ValueError, match=r"holds .*observations of float32\[3\], but .*uint8\[3, 36, 36\]"):
        rs.sb3.ReplayBuffer(2000, IMAGE, TORQUE, path=tmp_path / "s").size()
    assert rs.open(tmp_path / "s").num_steps == 40


def test_a_recorded_dataset_is_sampled_with_scaled_actions_and_without_its_val_split(tmp_path):
    with rs.create(tmp_path / "s") as writer:
        for split, action in (("train", [2, 0]), ("val", [0, 0])):
            states = np.zeros((2, 3), np.float32)
            writer.add_episode(observations=states, actions=np.float32([action]), rewards=[0], split=split)
    with pytest.warns(UserWarning, match="not a ring buffer"):
        actions = filled(0, path=tmp_path / "s").sample(20).actions
    assert actions.tolist() == [[1, -1]] * 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_steps": 3}, "needs the model's gamma"),
        ({"optimize_memory_usage": True}, "already holds each observation once"),
        ({"n_sampled_goal": 4}, "use rs.sb3.HerReplayBuffer"),
        ({"pth": "s"}, "no option 'pth'"),
        ({"infos": ["cost"]}, "info has no 'cost'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(rs.ReplayStoreError, match=message):
        filled(**options)


def test_the_arrays_of_the_base_class_are_refused_with_advice():
    with pytest.raises(AttributeError, match=r"Use size\(\)"):
        _ = filled(0).observations


class CostlyFlips(BitFlippingEnv):
    """Its reward needs `info`."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward - action / 8, terminated, truncated, info | {"cost": {"flip": action / 8}}

    def compute_reward(self, achieved_goal, desired_goal, infos):
        costs = 0 if infos is None else np.array([info["cost"]["flip"] for info in infos])
        return super().compute_reward(achieved_goal, desired_goal, infos) - costs


@pytest.mark.parametrize(
    ("strategy", "kind", "options"),
    [
        ("future", CostlyFlips, {}),
        ("final", BitFlippingEnv, {"discrete_obs_space": True}),
        ("episode", BitFlippingEnv, {}),
    ],
)
def test_hindsight_gives_the_transitions_of_stable_baselines(strategy, kind, options):
    env = DummyVecEnv([lambda: kind(4, max_steps=3, **options)] * 2)
    arguments = {"n_envs": 2, "goal_selection_strategy": strategy, "copy_info_dict": kind is CostlyFlips}
    both = [
        make(100, env.observation_space, env.action_space, env, **arguments)
        for make in (rs.sb3.HerReplayBuffer, HerReplayBuffer)
    ]
    env.seed(0)
    obs = env.reset()
    for action in np.random.default_rng(0).integers(4, size=(6, 2)):
        new, reward, done, infos = env.step(action)
        last = {key: rows.copy() for key, rows in new.items()}
        for i in np.flatnonzero(done):
            for key in last:
                last[key][i] = infos[i]["terminal_observation"][key]
        for buffer in both:
            buffer.add(obs, last, action, reward, done, infos)
        obs = new
    found = []
    np.random.seed(0)
    for buffer in both:
        buffer.truncate_last_trajectory()
        batch = columns(buffer.sample(4000))
        found.append(np.unique(np.hstack([batch[name] for name in sorted(batch)]), axis=0, return_counts=True))
    np.testing.assert_array_equal(found[0][0], found[1][0], strict=True)
    np.testing.assert_allclose(found[0][1] / 4000, found[1][1] / 4000, atol=0.025)
