"""Wrappers that record what passes through them, and change none of it."""

import copy
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self, overload

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from replaystore._caller import warn
from replaystore._nesting import flatten
from replaystore.dataset import Writer
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.gym import _inspection, _making
from replaystore.gym._infos import InfoKeys
from replaystore.gym._recording import Recording, SingleRecording
from replaystore.gym._vector_recording import VectorRecording, VectorStep
from replaystore.recording.lane_calls import checked_mask, flat_values
from replaystore.recording.live import LiveEpisodes
from replaystore.recording.step_schema import with_fields

_Step = tuple[Any, Any, Any, Any, dict[str, Any]]


class _RecordingMixin:
    """What the two wrappers share."""

    env: Any
    _recording: Recording
    _ready = False  # whether the recording knows the state that the environment is in

    def flush(self) -> None:
        """Commit the steps so far as truncated episodes. The steps that follow form resumed episodes."""
        self._recording.flush()

    def live(self, split: str | None = None) -> LiveEpisodes:
        """The store's episodes and the open ones, for a sampler that sees each step at once. See `Recorder.live`."""
        return self._recording.live(split)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(error)

    def _close(self, error: BaseException | None, **options: Any) -> None:
        self._ready = False
        try:
            self._recording.close(error)
        finally:
            self.env.close(**options)

    def _begin_step(self) -> None:
        """Refuse further steps until this step is fully recorded, since they would follow a gap in the episode."""
        if not self._ready:
            raise InvalidValueError(
                "Call reset() before step(): at the start, after an episode's end, and after a step that failed."
            )
        self._ready = False


class RecordingEnv(_RecordingMixin, gymnasium.Wrapper[Any, Any, Any, Any]):  # type: ignore[misc]
    """A `gymnasium.Env` that records its episodes. Get one from `record`."""

    _recording: SingleRecording

    def __init__(
        self, env: gymnasium.Env[Any, Any], writer: Writer, *, infos: InfoKeys = (), flush_every: int | None = None
    ) -> None:
        super().__init__(env)
        self._recording = SingleRecording(env, writer, infos, flush_every)

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The inner environment's spec: recording is not part of the task, and `gymnasium.make` cannot repeat it."""
        spec: EnvSpec | None = self.env.spec
        return spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the environment. An episode in progress is stored as truncated."""
        self._ready = False
        observation, info = self.env.reset(seed=seed, options=options)
        self._recording.begin(self._recording.observations(observation), {} if seed is None else {"seed": int(seed)})
        self._ready = True
        return observation, info

    def step(self, action: Any, **fields: Any) -> _Step:
        """Step the environment. `fields`, such as `log_probs=`, are stored with the step."""
        return self._step(action, fields)

    def close(self) -> None:
        """Store an episode in progress as truncated, and close the environment. The writer stays open."""
        self._close(None)

    def _step(self, action: Any, fields: Mapping[str, Any]) -> _Step:
        recording = self._recording
        inputs = recording.inputs(action, fields, ())
        self._begin_step()
        observation, reward, terminated, truncated, info = self.env.step(action)
        recording.step(*inputs, (recording.observations(observation), reward, terminated, truncated, info))
        self._ready = not (terminated or truncated)
        return observation, reward, terminated, truncated, info


class _CopyFinalObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Under SAME_STEP, Gymnasium resets before it copies the last observation, so a reused buffer would lose it."""

    def step(self, action: Any) -> _Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


class RecordingVectorEnv(_RecordingMixin, VectorWrapper):
    """A `gymnasium.vector.VectorEnv` that records each sub-environment's episodes. Get one from `record`."""

    _recording: VectorRecording

    def __init__(
        self, env: VectorEnv[Any, Any, Any], writer: Writer, *, infos: InfoKeys = (), flush_every: int | None = None
    ) -> None:
        super().__init__(env)
        _inspection.check_shared_memory(env)
        self._mode = _inspection.autoreset_mode(env)
        self._recording = VectorRecording(env, writer, infos, flush_every)
        self._ended = np.zeros(env.num_envs, bool)  # sub-environments that have ended, and were not yet reset

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset all sub-environments, or those in `options["reset_mask"]`, storing their episodes as truncated."""
        mask = (options or {}).get("reset_mask")  # read first: Gymnasium removes it
        was_ready = self._ready
        self._ready = False
        observations, infos = self.env.reset(seed=seed, options=options)
        batch = self._check_batch(observations)
        envs = np.arange(self.num_envs) if mask is None else np.flatnonzero(mask)
        may_ignore_mask = self._mode is not AutoresetMode.DISABLED and not _inspection.seeds_separately(self.env)
        if mask is not None and may_ignore_mask and self._recording.has_moved(np.flatnonzero(np.equal(mask, 0)), batch):
            warn(
                "reset() changed the observations of sub-environments outside reset_mask. If this environment ignores "
                "the mask, as Gymnasium's native CartPole does, their next steps are stored as false transitions. "
                'Reset all of them, or make the environment with vectorization_mode="sync".'
            )
        seeds = None if seed is None else [self._seed_metadata(index, seed) for index in envs.tolist()]
        self._recording.reset(envs, batch, seeds)
        self._ended[envs] = False
        self._ready = was_ready or len(envs) == self.num_envs
        return observations, infos

    def step(self, actions: Any, **fields: Any) -> _Step:
        """Step the environment. `fields`, each with a row for every sub-environment, are stored with the steps."""
        return self._step(actions, fields)

    def close(self, **kwargs: Any) -> None:
        """Store the episodes in progress as truncated, and close the environment. The writer stays open."""
        self._close(None, **kwargs)

    def __del__(self) -> None:
        """Leave the caller's environment open. Before Gymnasium 1.3, a collected wrapper would close it."""

    def _step(self, actions: Any, fields: Mapping[str, Any]) -> _Step:
        recording = self._recording
        taken, fields = recording.inputs(actions, fields, (self.num_envs,))
        if self._mode is AutoresetMode.DISABLED and self._ended.any():
            raise InvalidValueError(
                f"Sub-environments {np.flatnonzero(self._ended).tolist()} have ended, and autoreset is disabled. "
                'Call reset(options={"reset_mask": terminated | truncated}) before step().'
            )
        self._begin_step()
        observations, rewards, terminated, truncated, infos = self._step_inner(actions)
        batch = self._check_batch(observations)
        is_terminated = checked_mask("terminated", terminated, self.num_envs)
        ended = (is_terminated | checked_mask("truncated", truncated, self.num_envs)) & ~self._ended
        resets_at_once = self._mode is AutoresetMode.SAME_STEP
        values = flat_values({"actions": taken, "rewards": rewards}, with_fields(batch, fields))
        # Under NEXT_STEP, this step only reset the sub-environments that had ended, and ignored their actions.
        starting = ended if resets_at_once else self._ended
        recording.step(VectorStep(values, is_terminated, ended, starting, resets_at_once, infos))
        self._ended = ended & (not resets_at_once)
        self._ready = True
        return observations, rewards, terminated, truncated, infos

    def _step_inner(self, actions: Any) -> Any:
        """Step the environment. Sub-environments in this process copy their final observation before a reset."""
        base = self.env.unwrapped
        if self._mode is not AutoresetMode.SAME_STEP or not isinstance(base, SyncVectorEnv):
            return self.env.step(actions)
        originals = base.envs
        try:
            base.envs = [_CopyFinalObservation(each) for each in originals]
            return self.env.step(actions)
        finally:
            base.envs = originals

    def _check_batch(self, observations: Any) -> dict[str, Any]:
        """The observations by path."""
        batch = flatten({"observations": self._recording.observations(observations)})
        for path, values in batch.items():
            if np.shape(values)[:1] != (self.num_envs,):
                raise InvalidValueError(
                    f"{path} must have one row for each of {self.num_envs} environments, but has the shape "
                    f"{np.shape(values)}. Record an environment that steps all its sub-environments together."
                )
        return batch

    def _seed_metadata(self, index: int, seed: Any) -> dict[str, Any]:
        if not _inspection.seeds_separately(self.env):
            return {"vector_seed": np.asarray(seed).tolist()}
        own = seed + index if isinstance(seed, int) else seed[index]
        return {} if own is None else {"seed": int(own)}


@overload
def record(
    env: gymnasium.Env[Any, Any] | str, writer: Writer, *, infos: InfoKeys = (), flush_every: int | None = None
) -> RecordingEnv: ...
@overload
def record(
    env: VectorEnv[Any, Any, Any], writer: Writer, *, infos: InfoKeys = (), flush_every: int | None = None
) -> RecordingVectorEnv: ...
def record(
    env: Any, writer: Writer, *, infos: InfoKeys = (), flush_every: int | None = None
) -> RecordingEnv | RecordingVectorEnv:
    """Wrap an environment, single or vector, so that every episode played in it is committed when it ends.

    Args:
        env: The environment, or its id.
        writer: Where the episodes go. The environment's id, spec and spaces go into its `attrs["env"]`. A new
            store without `attrs["fps"]` gets the environment's `1 / dt`, if it has one.
        infos: Keys of each step's `info` to store, as step fields under `infos`. A key may be a path, such as
            "episode/r", or name a whole dict. A dict gives each key a default, for steps that do not report it.
        flush_every: Commit an episode in pieces of this many steps.

    Each episode's metadata has the `seed` of its reset, if it had one, and in a vector its `env_index`. A natively
    vectorised environment gives `vector_seed` instead of `seed`. An environment other than that of `attrs["env"]`
    gives its `env_id`. `fps` is left out under a wrapper that repeats steps, or that is not Gymnasium's own.

    Under NEXT_STEP autoreset, the step that only resets is left out. Under SAME_STEP, the last observation and info
    come from `final_obs` and `final_info`. Under DISABLED, recording follows `reset(options={"reset_mask": ...})`.

    A reset or a close in mid-episode stores the steps so far as truncated. Exceptions are handled as in `Recorder`.
    Closing the wrapper closes the environment, and leaves the writer open. The `info` of a reset is not stored.
    """
    env = _making.make(env) if isinstance(env, str) else env
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise InvalidTypeError(
            f"env must be a gymnasium.Env, a gymnasium.vector.VectorEnv or an environment's id, not {env!r:.80}. "
            "Any other simulator can be recorded with rs.Recorder."
        )
    inner: Any = env
    while isinstance(inner, gymnasium.Wrapper | VectorWrapper):
        if isinstance(inner, _RecordingMixin) and inner._recording.writer is writer:
            raise InvalidValueError(
                "This environment already records into this writer, so every episode would be stored twice. "
                "Pass the environment itself, without rs.gym.record."
            )
        inner = inner.env
    if isinstance(env, VectorEnv):
        return RecordingVectorEnv(env, writer, infos=infos, flush_every=flush_every)
    return RecordingEnv(env, writer, infos=infos, flush_every=flush_every)
