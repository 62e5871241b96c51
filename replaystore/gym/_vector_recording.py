"""How a vector environment is recorded. Only infos and final observations take a loop over sub-environments."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from replaystore._arrays import Array, Ints
from replaystore._nesting import flatten, is_under
from replaystore.dataset import Writer
from replaystore.errors import InvalidValueError
from replaystore.gym._infos import InfoKeys, unbatch
from replaystore.gym._recording import Recording
from replaystore.recording.lane_calls import rows_of
from replaystore.recording.lane_recorder import LaneRecorder
from replaystore.recording.live import LiveEpisodes
from replaystore.recording.slots import numbers_or_text
from replaystore.storage.format.records import TERMINATED
from replaystore.views.view import encode_metadata

Mask = NDArray[np.bool_]


class VectorStep(NamedTuple):
    values: dict[str, Any]  # by path, with a row for each sub-environment
    terminated: Mask
    ended: Mask
    starting: Mask  # where the observation is the first of an episode
    resets_at_once: bool  # if so, the last observation and info of an episode that ended are in `infos`
    infos: Any


class VectorRecording(Recording):
    """Until it is live, the episodes that end in a step are committed together before the step returns."""

    def __init__(self, env: VectorEnv[Any, Any, Any], writer: Writer, infos: InfoKeys, flush_every: int | None) -> None:
        self._count = env.num_envs
        self._recorder = LaneRecorder(writer, self._count, flush_every)
        super().__init__(env, writer, infos)
        self._recorder.commits_at_once = True
        self._recorder.committer.on_commit = self._on_commit
        self._unseeded = np.array([self._encoded(index, {}) for index in range(self._count)], object)

    def _encoded(self, index: int, seeds: Mapping[str, Any]) -> bytes:
        return encode_metadata({**self._metadata, "env_index": index, **seeds})

    def _on_commit(self, ids: Ints) -> None:
        if self._recorder.commits_at_once:
            self.ids.update(ids.tolist())
        self._describe_env()

    @property
    def has_open_episodes(self) -> bool:
        return self._recorder.lanes.idle < self._count

    def reset(self, envs: Ints, observations: dict[str, Any], seeds: Sequence[Mapping[str, Any]] | None) -> None:
        """`seeds` is the metadata that the reset's seed gives each of `envs`."""
        with self._recorder.changing():
            self._recorder.make_room()
            self._begin(envs, observations, seeds)
            self._recorder.settle()

    def has_moved(self, envs: Ints, observations: dict[str, Any]) -> bool:
        """Whether an open episode of `envs` is at another observation than the one that was recorded last."""
        lanes = self._recorder.lanes
        envs = envs[lanes.steps().take(envs) >= 0]
        for path in lanes.states.keys() & observations.keys():
            recorded = lanes.arrays[path][lanes.heads[envs]]
            given = rows_of(path, observations[path], envs, self._count).astype(recorded.dtype)
            if not np.array_equal(recorded, given, equal_nan=recorded.dtype.kind == "f"):
                return True
        return False

    def _begin(self, envs: Ints, values: dict[str, Any], seeds: Sequence[Mapping[str, Any]] | None = None) -> None:
        recorder = self._recorder
        envs = envs[: int(min(len(envs), self.episodes_left))]
        if not len(envs):
            return
        metadata = self._unseeded.take(envs)
        if seeds is not None:
            metadata[:] = list(map(self._encoded, envs.tolist(), seeds))
        given = {
            path: rows_of(path, v, envs, self._count) for path, v in values.items() if is_under(path, "observations")
        }
        states = recorder.schema.states(given, (len(envs),), len(envs) == self._count)
        recorder.end(envs)
        recorder.begin(envs, states, metadata, None)
        self.episodes_left -= len(envs)

    def step(self, step: VectorStep) -> None:
        """If a sub-environment's info is refused, the steps of those before it are still recorded."""
        recorder = self._recorder
        with recorder.changing():
            envs = np.flatnonzero(recorder.lanes.steps() >= 0) if recorder.lanes.idle else recorder.all_envs
            envs = envs[: int(min(len(envs), self.steps_left))]
            infos: list[dict[str, Any]] = []
            finals: list[dict[str, Any]] = []
            refusal = self._read_infos(step, envs, infos, finals)
            recorder.make_room()
            try:
                self._add(step, envs if refusal is None else envs[: refusal[0]], infos, finals)
                if refusal is not None:
                    raise refusal[1]
                self._begin(step.starting.nonzero()[0], step.values)
            except Exception:
                recorder.settle()
                raise
            recorder.settle()

    def _read_infos(
        self, step: VectorStep, envs: Ints, infos: list[dict[str, Any]], finals: list[dict[str, Any]]
    ) -> tuple[int, InvalidValueError] | None:
        """Append the chosen infos and the final observations. Stop at an error, and return its place in `envs`."""
        was_reset = step.ended.take(envs) & step.resets_at_once
        for place in range(len(envs)) if self.infos else was_reset.nonzero()[0].tolist():
            try:
                info = unbatch(step.infos, envs.item(place))
                final = self._final_observation(info) if was_reset[place] else None
                infos.append(self.infos.fields(info if final is None else info.get("final_info") or {}))
            except InvalidValueError as error:
                return place, error
            if final is not None:
                finals.append(final)
        return None

    def _final_observation(self, info: Mapping[str, Any]) -> dict[str, Any]:
        if info.get("final_obs") is None:
            raise InvalidValueError(
                'Under SAME_STEP, an episode\'s last observation must be in info["final_obs"], but info has only '
                f"{list(info)}. Check that this is the environment's real autoreset mode."
            )
        return flatten({"observations": self.observations(info["final_obs"])})

    def _add(self, step: VectorStep, envs: Ints, infos: list[dict[str, Any]], finals: list[dict[str, Any]]) -> None:
        recorder = self._recorder
        if not len(envs):
            return
        is_all = len(envs) == self._count
        values = step.values if is_all else {p: rows_of(p, v, envs, self._count) for p, v in step.values.items()}
        values = recorder.schema.step(values | _stacked(infos), (len(envs),))
        ended = envs[step.ended.take(envs)]
        last = recorder.schema.checked(_stacked(finals), (len(finals),))
        recorder.step(None if is_all else envs, values, ended, step.terminated.take(ended) * TERMINATED, last)
        self.steps_left -= len(envs)
        self.episodes_ended += len(ended)

    def flush(self) -> None:
        with self._recorder.changing():
            self._recorder.flush()

    def live(self, split: str | None) -> LiveEpisodes:
        return self._recorder.live(split)

    def close(self, error: BaseException | None = None) -> None:
        self._recorder.close(error)


def _stacked(rows: list[dict[str, Any]]) -> dict[str, Array]:
    """The fields of several sub-environments as arrays."""
    if differing := [row for row in rows if row.keys() != rows[0].keys()]:
        raise InvalidValueError(
            f"Every step must have the same fields, but one has {', '.join(sorted(rows[0]))} and another "
            f"{', '.join(sorted(differing[0]))}."
        )
    return {path: numbers_or_text(path, [row[path] for row in rows]) for path in (rows[0] if rows else ())}
