"""The loop that plays a policy in an environment."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode

from replaystore import _progress
from replaystore._arguments import integer
from replaystore.dataset import Dataset, Writer
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.gym import _inspection, _making
from replaystore.gym._infos import InfoKeys
from replaystore.gym._values import as_action
from replaystore.gym._wrappers import RecordingEnv, RecordingVectorEnv, record

Policy = Callable[[Any], Any]

_SEED_LIMIT = 2**31 - 2**20  # some simulators take an int32, and add a sub-environment's number to it


def collect(
    env: "_making.AnyEnv | str",
    writer: Writer,
    *,
    policy: Policy | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    infos: InfoKeys = (),
    flush_every: int | None = None,
) -> Dataset:
    """Reset an environment, play `policy` in it, and return the episodes that this wrote.

    Args:
        env: A single or vector environment, which stays open, or the id of one to make and close.
        writer: Where the episodes go. Episodes that a ring buffer has already evicted are not returned.
        policy: Maps an observation (a batch of them, in a vector environment) to `actions`, or to
            `(actions, step_fields)`. Without one, actions are drawn from the action space. Actions are cast to the
            space's dtype before the environment gets them, so what is stored is what was applied.
        episodes: Start exactly this many episodes, and finish each, so that short episodes are not favoured.
        steps: Or store exactly this many steps over all sub-environments, and truncate what is unfinished.
        seed: Fixes the resets and the random actions. Without one they differ from call to call. Each episode's reset
            has a seed of its own, in `metadata["seed"]`, unless a vector environment resets by itself.
            A policy's own randomness is yours to seed.
        infos: As for `record`.
        flush_every: As for `record`.
    """
    if (episodes is None) == (steps is None):
        raise InvalidValueError(f"Give either episodes= or steps=, but found episodes={episodes} and steps={steps}.")
    total = integer("episodes", episodes) if steps is None else integer("steps", steps)
    seed = None if seed is None else integer("seed", seed, 0, 2**128)
    if policy is not None and not callable(policy):
        raise InvalidTypeError(f"policy must be a function from observations to actions, not {policy!r:.80}.")
    with _making.open_env(env) if isinstance(env, str) else nullcontext(env) as opened:
        wrapped = record(opened, writer, infos=infos, flush_every=flush_every)
        recording = wrapped._recording
        if steps is None:
            recording.episodes_left = total
        else:
            recording.steps_left = total
        rng = np.random.default_rng(seed)
        policy = _random_policy(wrapped.action_space, rng) if policy is None else _with_error_note(policy, wrapped)
        if isinstance(wrapped, RecordingVectorEnv):
            play = _play_vector(wrapped, policy, rng)
        else:
            play = _play(wrapped, policy, rng)
        try:
            with _progress.task("Recording", total) as advance:
                shown = 0.0
                for _ in play:
                    done = recording.episodes_ended if steps is None else total - recording.steps_left
                    if done > shown:
                        advance(done - shown)
                        shown = done
                    if recording.finished:
                        break
        except BaseException as error:
            recording.close(error)
            raise
        recording.close()
    data = writer.dataset()
    return data[np.isin(data.ids, list(recording.ids))]


def _play(env: RecordingEnv, policy: Policy, rng: np.random.Generator) -> Iterator[None]:
    """Take a step at each iteration, without end. Every episode has its own seed, so each can be replayed alone."""
    while True:
        observation, _ = env.reset(seed=int(rng.integers(_SEED_LIMIT)))
        terminated = truncated = False
        while not (terminated or truncated):
            action, fields = _split_policy_result(policy(observation), env.action_space, ())
            observation, _, terminated, truncated, _ = env._step(action, fields)
            yield


def _play_vector(env: RecordingVectorEnv, policy: Policy, rng: np.random.Generator) -> Iterator[None]:
    """Take a step in every sub-environment at each iteration, without end."""
    separately = _inspection.seeds_separately(env)
    observations, _ = env.reset(seed=rng.integers(_SEED_LIMIT, size=env.num_envs if separately else None).tolist())
    while True:
        actions, fields = _split_policy_result(policy(observations), env.single_action_space, (env.num_envs,))
        observations, *_ = env._step(actions, fields)
        yield
        if env._mode is AutoresetMode.DISABLED and env._ended.any():
            seeds = rng.integers(_SEED_LIMIT, size=env.num_envs).tolist() if separately else None
            observations, _ = env.reset(seed=seeds, options={"reset_mask": env._ended.copy()})


def _with_error_note(policy: Policy, env: RecordingEnv | RecordingVectorEnv) -> Policy:
    """Wrap `policy` so that its errors say what it was given. Most come from mixing up one observation and a batch."""
    given = f"a batch of {env.num_envs} observations" if isinstance(env, RecordingVectorEnv) else "one observation"

    def act(observation: Any) -> Any:
        try:
            return policy(observation)
        except Exception as error:
            error.add_note(f"The policy was given {given}. It gets batches from a vector environment, and only there.")
            raise

    return act


def _random_policy(space: Space[Any], rng: np.random.Generator) -> Policy:
    sampler = copy.deepcopy(space)  # the environment's own generator is left as it is
    sampler.seed(int(rng.integers(_SEED_LIMIT)))
    return lambda observation: sampler.sample()


def _split_policy_result(result: Any, space: Space[Any], batch: tuple[int, ...]) -> tuple[Any, Mapping[str, Any]]:
    """The actions and step fields in a policy's result. A pair that is a valid Tuple action counts as an action."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and (result[1] is None or isinstance(result[1], Mapping))
    if is_pair and isinstance(space, spaces.Tuple):
        with suppress(InvalidValueError):
            as_action(space, result, batch, cast=False)
            is_pair = False
    action, fields = result if is_pair else (result, None)
    return as_action(space, action, batch, cast=True), fields or {}
