"""Under SAME_STEP, Gymnasium resets before it copies an episode's last observation, so a reused buffer loses it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv


class _CopiesLast(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return (
            copy.deepcopy(observation) if terminated or truncated else observation,
            reward,
            terminated,
            truncated,
            info,
        )


@contextmanager
def last_observations_copied(env: VectorEnv[Any, Any, Any], mode: AutoresetMode) -> Iterator[None]:
    """Have that copy made in time for the steps taken inside, if the sub-environments are in this process."""
    base = env.unwrapped
    if mode is not AutoresetMode.SAME_STEP or not isinstance(base, SyncVectorEnv):
        yield
        return
    own, base.envs = base.envs, [_CopiesLast(each) for each in base.envs]
    try:
        yield
    finally:
        base.envs = own
