"""Reading an environment's spaces, spec and autoreset mode."""

import dataclasses
import json
import math
import numbers
import re
from typing import Any

import gymnasium
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from replaystore import _spaces
from replaystore.errors import InvalidValueError
from replaystore.gym._making import AnyEnv
from replaystore.gym._values import has_text

_VECTOR_OPTIONS = ("num_envs", "vectorization_mode", "vector_kwargs")
_WRAPPER_NAME = re.compile(r"<(\w+)(?=<\w+[< ])")  # in "<TimeLimit<PendulumEnv<Pendulum-v1>>>"
_REPEATING_WRAPPERS = {"AtariPreprocessing", "MaxAndSkipObservation", "RepeatAction"}


def single_spaces(env: AnyEnv) -> tuple[Space[Any], Space[Any]]:
    """The observation space and the action space of one sub-environment."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def describe(env: AnyEnv) -> dict[str, Any]:
    """The value of `attrs["env"]`. `spec` is None if there is none, or if its arguments are not JSON."""
    observations, actions = single_spaces(env)
    spec = _spec(env)
    try:
        spec_json = spec and json.loads(json.dumps(json.loads(spec.to_json()), allow_nan=False))
    except (TypeError, ValueError):
        spec_json = None
    return {
        "id": spec and spec.id,
        "spec": spec_json,
        "observation_space": _spaces.to_json(observations),
        "action_space": _spaces.to_json(actions),
    }


def frame_rate(env: AnyEnv) -> int | float | None:
    """The steps a second, if the environment has a `dt` and no wrapper may repeat its steps.

    `render_fps` is no substitute: Pendulum takes 20 steps a second and declares 30.
    """
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv):  # `call` also reaches other processes
        layers = base.call("__str__")
        durations = base.call("dt") if all(base.call("has_wrapper_attr", "dt")) else ()
    else:
        layers = (str(env),)
        durations = (getattr(base, "dt", None),)
    wrappers = {name for text in layers for name in _WRAPPER_NAME.findall(text)}
    if not wrappers <= set(gymnasium.wrappers.__all__) - _REPEATING_WRAPPERS:
        return None
    if not all(isinstance(dt, numbers.Real) and 0 < float(dt) < math.inf for dt in durations):
        return None
    rates = {float(f"{1 / dt:.6g}") for dt in durations}
    if len(rates) != 1:
        return None
    [fps] = rates
    return int(fps) if fps.is_integer() else fps


def check_shared_memory(env: VectorEnv[Any, Any, Any]) -> None:
    base = env.unwrapped
    if isinstance(base, AsyncVectorEnv) and base.shared_memory and has_text(base.single_observation_space):
        raise InvalidValueError(
            "With shared_memory=True, AsyncVectorEnv never updates the text in its observations. Make it with "
            "shared_memory=False and autoreset_mode=AutoresetMode.DISABLED, or use a SyncVectorEnv."
        )


def seeds_separately(env: VectorEnv[Any, Any, Any]) -> bool:
    """Whether each sub-environment is a `gymnasium.Env` with its own seed. A native vector may share one generator."""
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """How `env` resets its sub-environments. Never a guess: a wrong one would store false transitions."""
    base = env.unwrapped
    declared = env.metadata.get("autoreset_mode")
    if env.metadata is base.metadata:  # the dict may be shared by a whole class, so prefer the instance's attribute
        declared = getattr(base, "autoreset_mode", declared)
    try:
        mode = AutoresetMode(declared)
    except ValueError:
        raise InvalidValueError(
            f"The autoreset mode of {env} must be NEXT_STEP, SAME_STEP or DISABLED, not {declared!r}. "
            'Set env.metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it follows.'
        ) from None
    if mode is AutoresetMode.NEXT_STEP and isinstance(base, AsyncVectorEnv) and not base.shared_memory:
        raise InvalidValueError(
            "With shared_memory=False and NEXT_STEP, AsyncVectorEnv may reset a second time after reset(), which "
            "would be stored as a step. Make it with shared_memory=True, or with another autoreset_mode."
        )
    return mode


def _spec(env: AnyEnv) -> EnvSpec | None:
    """The spec of one sub-environment, or the vector's own spec if it is a native vector environment."""
    if isinstance(env.unwrapped, SyncVectorEnv):
        return env.unwrapped.envs[0].spec
    if isinstance(env.unwrapped, AsyncVectorEnv) and env.spec:
        options = {name: value for name, value in env.spec.kwargs.items() if name not in _VECTOR_OPTIONS}
        return dataclasses.replace(env.spec, kwargs=options)
    return env.spec
