"""Under SAME_STEP, Gymnasium resets before it copies an episode's last observation, so a reused buffer loses it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv


class _CopyFinalObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


@contextmanager
def copying_final_observations(env: VectorEnv[Any, Any, Any], mode: AutoresetMode) -> Iterator[None]:
    """Inside this block, sub-environments in this process copy their final observation before they are reset."""
    base = env.unwrapped
    if mode is not AutoresetMode.SAME_STEP or not isinstance(base, SyncVectorEnv):
        yield
        return
    originals = base.envs
    base.envs = [_CopyFinalObservation(each) for each in originals]
    try:
        yield
    finally:
        base.envs = originals
