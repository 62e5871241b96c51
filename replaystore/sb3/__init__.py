"""Replay buffers for Stable-Baselines3's off-policy algorithms, which keep their steps in a store."""

# Saved models name these classes by their module, so they are defined in the public one.
# ruff: noqa: E402

from replaystore._extras import require

require("stable_baselines3", "sb3")

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from replaystore import _arguments as check
from replaystore._arrays import Array
from replaystore._nesting import flatten, nest
from replaystore.dataset import Dataset
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.gym._infos import InfoFields, InfoKeys
from replaystore.sampling import Hindsight, Transitions
from replaystore.sb3._recording import Recording
from replaystore.sb3._values import StepValues
from replaystore.storage.sources.locations import Location, writable_path

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

_FLUSH_EVERY = 10_000
_ARRAY_ATTRIBUTES = {"observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos", "full"}
_HINDSIGHT_OPTIONS = {"n_sampled_goal", "goal_selection_strategy", "copy_info_dict"}


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` for SAC, TD3 and DQN, which also takes Dict observations.

    The store is opened on first use, so loading a model only to act with it touches no files. It holds the actions that
    the environment received, and batches hold them scaled to [-1, 1], as Stable-Baselines3 expects.

    `save_replay_buffer` cuts the open episodes into pieces. Its file holds a temporary store's episodes, but only
    refers to a store that has a path. Loading then gives that store as it is now, with a warning if it has changed.

    Args:
        path: a store to go on with, or to create. Without one, the store is temporary.
        n_steps, gamma: for n-step returns. Give both here: the model does not pass on its own.
        handle_timeout_termination: if false, an episode that reached its time limit is stored as terminated.
        infos: keys of each step's `info` to store, as in `rs.gym.record`.
        flush_every: a longer episode is stored in pieces of this many steps, which bounds what a kill loses. By
            default it is 10,000, or one environment's share of `buffer_size` if that is less.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: Location | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        infos: InfoKeys = (),
        flush_every: int | None = None,
        **unknown: Any,
    ) -> None:
        # The base's constructor is not called, since it would allocate the arrays that the store replaces.
        if unknown:
            advice = " For hindsight, use rs.sb3.HerReplayBuffer." * bool(unknown.keys() & _HINDSIGHT_OPTIONS)
            raise InvalidTypeError(f"{type(self).__name__} has no option {min(unknown)!r}.{advice}")
        if optimize_memory_usage:
            raise InvalidValueError("A store already holds each observation once. Leave out optimize_memory_usage.")
        self._n_steps = check.integer("n_steps", n_steps)
        self._gamma = None if gamma is None else check.real("gamma", gamma, 0, 1)
        if self._n_steps > 1 and gamma is None:
            raise InvalidValueError(
                "n_steps needs the model's gamma, which Stable-Baselines3 does not pass to a buffer. "
                'Add "gamma" to replay_buffer_kwargs.'
            )
        self._capacity = check.integer("buffer_size", buffer_size)
        self.n_envs = check.integer("n_envs", n_envs)
        self.buffer_size = max(buffer_size // n_envs, 1)
        self.observation_space = observation_space
        self.action_space = action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.device = get_device(device)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = check.flag("handle_timeout_termination", handle_timeout_termination)
        default = min(_FLUSH_EVERY, self.buffer_size)
        self._flush_every = default if flush_every is None else check.integer("flush_every", flush_every)
        self._path = None if path is None else os.path.abspath(writable_path(path))
        self._values = StepValues(observation_space, action_space, InfoFields(infos))
        self._recording: Recording | None = None
        self._samplers: dict[tuple[int, bool], Transitions] = {}  # by the arguments of `_sampler`
        self._normalizing: VecNormalize | None = None  # during a call of `sample`

    def _opened(self) -> Recording:
        if self._recording is None:
            self._samplers = {}
            self._recording = Recording(self, self._path, self._values, self._capacity, self.n_envs, self._flush_every)
        return self._recording

    def _sampler(self, n_step: int, normalizes: bool = False) -> Transitions:
        recording = self._opened()
        if (n_step, normalizes) not in self._samplers:
            self._samplers[n_step, normalizes] = Transitions(
                recording.live,
                n_step=n_step,
                gamma=1.0 if self._gamma is None else self._gamma,
                fields=["observations", "actions", "rewards"],
                reward_transform=self._normalized_rewards if normalizes else None,
                hindsight=self._hindsight(),
                seed=int(np.random.randint(1 << 31)),  # the model's `seed` has seeded this generator
            )
        return self._samplers[n_step, normalizes]

    def _hindsight(self) -> Hindsight | None:
        return None

    def _normalized_rewards(self, rewards: Array) -> Array:
        return self._normalize_reward(rewards, self._normalizing)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        """Add a step of each environment. Where `obs` is not the last `next_obs`, that episode is truncated."""
        if len(infos) != self.n_envs:
            raise InvalidValueError(f"This buffer is for {self.n_envs} environments, but the step has {len(infos)}.")
        done = np.asarray(done, bool).reshape(self.n_envs)
        terminated = done.copy()
        if self.handle_timeout_termination:
            for env in done.nonzero()[0].tolist():
                terminated[env] = not infos[env].get("TimeLimit.truncated", False)
        values = self._values
        self._opened().add(
            values.observations(obs, self.n_envs),
            values.unscaled_actions(action, self.n_envs),
            np.asarray(reward).reshape(self.n_envs),
            values.observations(next_obs, self.n_envs),
            terminated,
            done,
            values.infos(infos),
        )

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A uniform batch, normalised with the statistics that `env` has now. `discounts` is None without `gamma`."""
        normalizes = env is not None
        has_full_returns = self._n_steps > 1 and len(self._sampler(self._n_steps, normalizes))
        sampler = self._sampler(self._n_steps if has_full_returns else 1, normalizes)
        self._normalizing = env
        try:
            batch = sampler.sample(batch_size)
        finally:
            self._normalizing = None
        actions = self._values.scaled_actions(batch["actions"]).reshape(batch_size, self.action_dim)
        samples = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return samples(
            observations=self._observation_tensors(batch["observations"], env),
            actions=self._tensor(actions),
            next_observations=self._observation_tensors(batch["next_observations"], env),
            dones=self._tensor(batch["terminations"].astype(np.float32)[:, None]),
            rewards=self._tensor(batch["rewards"][:, None]),
            discounts=None if self._gamma is None else self._tensor(batch["discounts"][:, None]),
        )

    def _tensor(self, array: Array) -> torch.Tensor:
        if self.device.type == "cpu":
            return torch.from_numpy(array)  # several times as quick as `as_tensor`
        return super().to_torch(array, copy=False)

    def _observation_tensors(self, stored: Any, env: VecNormalize | None) -> Any:
        shape: Any = self.obs_shape
        if not isinstance(shape, dict):
            array: Any = self._normalize_obs(stored.reshape(-1, *shape), env)
            return self._tensor(array)
        shaped = {key: rows.reshape(-1, *shape[key]) for key, rows in flatten(stored).items()}
        arrays: Any = self._normalize_obs(shaped, env)
        return {key: self._tensor(arrays[key]) for key in shape}

    def size(self) -> int:
        """The steps held for each environment. Whole episodes are evicted, so it may stay below `buffer_size`."""
        return min(len(self._sampler(1)) // self.n_envs, self.buffer_size)

    def dataset(self) -> Dataset:
        """The finished episodes. There are no arrays such as `buffer.observations`."""
        return self._opened().live.dataset()

    def reset(self) -> None:
        """Delete every episode from the store."""
        self._opened().clear()
        self._samplers = {}

    def close(self) -> None:
        """Store the open episodes as truncated, as happens at exit. The buffer can still be used."""
        if self._recording is not None:
            self._recording.close()
            if self._path is not None:
                self._recording = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recording": self._opened().saved(), "_samplers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _recording=None)
        Recording.check_saved(self._path, state["_recording"])
        self._opened().restore(state["_recording"])

    def __getattr__(self, name: str) -> Any:
        reason = ": its steps are in a store. Use size(), sample() or dataset()" * (name in _ARRAY_ATTRIBUTES)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{reason}.")


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """A `ReplayBuffer` with hindsight. Rewards for new goals come from the first environment's `compute_reward`.

    The goals of an open episode are drawn from its steps so far. Other arguments are those of `ReplayBuffer`.

    Args:
        n_sampled_goal: each row is relabelled with probability n / (n + 1).
        goal_selection_strategy: "future", "final" or "episode".
        copy_info_dict: store all of each step's `info`, for `compute_reward`. If its keys vary, use `infos` instead.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        usual = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, *usual, **options)
        if not {"observations/achieved_goal", "observations/desired_goal"} <= self._values.fields.keys():
            raise InvalidValueError(
                f"Hindsight needs Dict observations with achieved_goal and desired_goal, not {observation_space}."
            )
        if check.flag("copy_info_dict", copy_info_dict):
            if options.get("infos"):
                raise InvalidValueError("copy_info_dict stores every key of info, and infos only some. Use only one.")
            self._values = StepValues(observation_space, action_space, None)
        name = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        self._strategy = check.one_of("goal_selection_strategy", name, ("future", "final", "episode"))
        self._n_sampled_goal = check.real("n_sampled_goal", n_sampled_goal, 0)
        self.env = env

    def _hindsight(self) -> Hindsight:
        return Hindsight(self._compute_rewards, strategy=self._strategy, k=self._n_sampled_goal)

    def _compute_rewards(self, achieved: Array, goals: Array, info: Mapping[str, Any]) -> Any:
        if self.env is None:
            raise InvalidValueError("Hindsight needs an environment for compute_reward. Call set_env(env) first.")
        columns = flatten(info)
        infos = [nest({key: rows[i] for key, rows in columns.items()}) if columns else {} for i in range(len(goals))]
        shape = len(goals), *self.obs_shape["achieved_goal"]
        arguments = achieved.reshape(shape), goals.reshape(shape), np.array(infos, object)
        return self.env.env_method("compute_reward", *arguments, indices=[0])[0]

    def truncate_last_trajectory(self) -> None:
        """Store the open episodes as truncated."""
        self._opened().end_episodes()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"env": None}
