"""Wrappers that record what passes through them, and change none of it."""

from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self, overload

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from replaystore._nesting import flatten
from replaystore.dataset import Writer
from replaystore.errors import InvalidValueError
from replaystore.gym import _inspection, _making
from replaystore.gym._final_observation import last_observations_copied
from replaystore.gym._infos import Choice, unbatch
from replaystore.gym._recording import Recording
from replaystore.gym._values import row

_Step = tuple[Any, Any, Any, Any, dict[str, Any]]


class _Records:
    """What the two wrappers share."""

    env: Any
    _recording: Recording
    _ready = False  # whether the recording knows the state that the environment is in

    def flush(self) -> None:
        """Commit the steps so far as truncated episodes, and go on from the same observations in resumed ones."""
        self._recording.flush()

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

    def _claim_step(self) -> None:
        """Until this step is recorded in full, no further one can be: it would follow a gap."""
        if not self._ready:
            raise InvalidValueError(
                "Call reset() before step(): at the start, after an episode's end, and after a step that failed."
            )
        self._ready = False


class RecordingEnv(_Records, gymnasium.Wrapper[Any, Any, Any, Any]):  # type: ignore[misc]
    """What `record` makes of a `gymnasium.Env`."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], writer: Writer, *, infos: Choice = (), flush_every: int | None = None
    ) -> None:
        super().__init__(env)
        self._recording = Recording(env, 1, writer, infos, flush_every)

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The wrapped environment's: recording is no part of the task, and `gymnasium.make` could not repeat it."""
        spec: EnvSpec | None = self.env.spec
        return spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the environment. An episode in progress is stored as truncated."""
        self._ready = False
        observation, info = self.env.reset(seed=seed, options=options)
        self._recording.begin(0, self._recording.observations(observation), {} if seed is None else {"seed": int(seed)})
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
        self._claim_step()
        observation, reward, terminated, truncated, info = self.env.step(action)
        recording.step(0, *inputs, recording.observations(observation), reward, terminated, truncated, info)
        self._ready = not (terminated or truncated)
        return observation, reward, terminated, truncated, info


class RecordingVectorEnv(_Records, VectorWrapper):
    """What `record` makes of a `gymnasium.vector.VectorEnv`. Each sub-environment's episodes are stored whole."""

    def __init__(
        self, env: VectorEnv[Any, Any, Any], writer: Writer, *, infos: Choice = (), flush_every: int | None = None
    ) -> None:
        super().__init__(env)
        self._mode = _inspection.autoreset_mode(env)
        self._recording = Recording(env, env.num_envs, writer, infos, flush_every)
        self._over = np.zeros(env.num_envs, bool)  # sub-environments that have ended, and were not yet reset

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset all sub-environments, or those in `options["reset_mask"]`, storing their episodes as truncated."""
        mask = (options or {}).get("reset_mask")  # read first: Gymnasium removes it
        was_ready, self._ready = self._ready, False
        observations, infos = self.env.reset(seed=seed, options=options)
        batch = self._batch(observations)
        lanes = range(self.num_envs) if mask is None else np.flatnonzero(mask).tolist()
        with self._recording.together():
            for lane in lanes:
                self._recording.begin(lane, row(batch, lane), self._metadata_of(lane, seed))
                self._over[lane] = False
        self._ready = was_ready or len(lanes) == self.num_envs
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
        if self._mode is AutoresetMode.DISABLED and self._over.any():
            raise InvalidValueError(
                f"Sub-environments {np.flatnonzero(self._over).tolist()} have ended, and autoreset is disabled. "
                'Call reset(options={"reset_mask": terminated | truncated}) before step().'
            )
        self._claim_step()
        with last_observations_copied(self.env, self._mode):
            observations, rewards, terminated, truncated, infos = self.env.step(actions)
        batch = self._batch(observations)
        with recording.together():
            for lane in range(self.num_envs):
                observation = row(batch, lane)
                if self._over[lane]:  # this step only reset it, and ignored its action
                    recording.begin(lane, observation, self._metadata_of(lane))
                    self._over[lane] = False
                    continue
                ended = bool(terminated[lane] or truncated[lane])
                was_reset = ended and self._mode is AutoresetMode.SAME_STEP
                info = unbatch(infos, lane) if was_reset or recording.infos else {}
                reached, info = self._before_reset(info) if was_reset else (observation, info)
                outcome = reached, rewards[lane], terminated[lane], truncated[lane], info
                recording.step(lane, row(taken, lane), row(fields, lane), *outcome)
                if was_reset:
                    recording.begin(lane, observation, self._metadata_of(lane))
                self._over[lane] = ended and not was_reset
        self._ready = True
        return observations, rewards, terminated, truncated, infos

    def _batch(self, observations: Any) -> Any:
        batch = self._recording.observations(observations)
        for path, values in flatten({"observations": batch}).items():
            if np.shape(values)[:1] != (self.num_envs,):
                raise InvalidValueError(
                    f"{path} must have one row for each of {self.num_envs} environments, but has the shape "
                    f"{np.shape(values)}. Record an environment that steps all its sub-environments together."
                )
        return batch

    def _before_reset(self, info: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        """The last observation and info of an episode whose sub-environment was reset in the same step."""
        if info.get("final_obs") is None:
            raise InvalidValueError(
                'Under SAME_STEP, an episode\'s last observation must be in info["final_obs"], but info has only '
                f"{list(info)}. Check that this is the environment's real autoreset mode."
            )
        return self._recording.observations(info["final_obs"]), info.get("final_info") or {}

    def _metadata_of(self, lane: int, seed: Any = None) -> dict[str, Any]:
        if seed is None:
            return {"env_index": lane}
        if not _inspection.seeds_separately(self.env):
            return {"env_index": lane, "vector_seed": np.asarray(seed).tolist()}
        own = seed + lane if isinstance(seed, int) else seed[lane]
        return {"env_index": lane} if own is None else {"env_index": lane, "seed": int(own)}


@overload
def record(
    env: gymnasium.Env[Any, Any] | str, writer: Writer, *, infos: Choice = (), flush_every: int | None = None
) -> RecordingEnv: ...
@overload
def record(
    env: VectorEnv[Any, Any, Any], writer: Writer, *, infos: Choice = (), flush_every: int | None = None
) -> RecordingVectorEnv: ...
def record(
    env: Any, writer: Writer, *, infos: Choice = (), flush_every: int | None = None
) -> RecordingEnv | RecordingVectorEnv:
    """Wrap an environment, single or vector, so that every episode played in it is committed when it ends.

    Args:
        env: The environment, or its id.
        writer: Where the episodes go. The environment's id, spec and spaces go into its `attrs["env"]`.
        infos: Keys of each step's `info` to store, as step fields under `infos`. A dict gives each key a default, for
            steps that do not report it.
        flush_every: Commit an episode in pieces of this many steps.

    A reset or a close in mid-episode stores what there is as truncated. Exceptions are treated as by `Recorder`.
    """
    env = inner = _making.make(env) if isinstance(env, str) else _making.checked(env)
    while isinstance(inner, gymnasium.Wrapper | VectorWrapper):
        if isinstance(inner, _Records) and inner._recording.writer is writer:
            raise InvalidValueError(
                "This environment already records into this writer, so every episode would be stored twice. "
                "Pass the environment itself, without rs.gym.record."
            )
        inner = inner.env
    if isinstance(env, VectorEnv):
        return RecordingVectorEnv(env, writer, infos=infos, flush_every=flush_every)
    return RecordingEnv(env, writer, infos=infos, flush_every=flush_every)
