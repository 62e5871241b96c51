"""`Recorder`'s calls on a `LaneRecorder`: for `num_envs`, and for one environment that is sampled live."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from replaystore._arguments import flag
from replaystore._arrays import Array
from replaystore._messages import counted
from replaystore._nesting import flatten
from replaystore.dataset import Writer, core_of
from replaystore.dataset.validation import how_names_differ
from replaystore.errors import InvalidTypeError, InvalidValueError
from replaystore.recording.background import (
    NO_EPISODE,
    NO_STEPS,
    NOTHING_TO_DISCARD,
    NOTHING_TO_FINISH,
    merged_metadata,
)
from replaystore.recording.lane_recorder import NO_ENVS, LaneRecorder
from replaystore.recording.lanes import ID
from replaystore.recording.slots import numbers_or_text
from replaystore.recording.step_schema import with_fields
from replaystore.storage.format.records import RESUMED, TERMINATED
from replaystore.storage.format.root import check_label
from replaystore.views.view import encode_metadata, parse_metadata

_BOOLS = frozenset({bool, np.bool_})
_LEAVES = frozenset({np.ndarray, float, int})


def flat_values(values: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """A call's values by path, without those that are None."""
    if fields:
        values = with_fields(values, fields)
    for value in values.values():
        if type(value) not in _LEAVES and (value is None or isinstance(value, Mapping)):
            return {name: leaf for name, leaf in flatten(values).items() if leaf is not None}
    return values


def checked_mask(name: str, value: Any, count: int) -> NDArray[np.bool_]:
    """A bool for each environment. A single one holds for all."""
    mask = np.asarray(value)
    if mask.shape == (count,) and mask.dtype == np.bool_:
        return mask
    if (
        mask.shape not in ((), (count,), (count, 1))
        or mask.dtype.kind not in "biuf"
        or ((mask != 0) & (mask != 1)).any()
    ):
        raise InvalidTypeError(f"{name} must be a bool for each of {count} environments, not {value!r:.80}.")
    return np.broadcast_to(mask.reshape(-1) != 0, count)


def rows_of(name: str, value: Any, envs: Any, count: int) -> Array:
    """The rows of some environments, from a value that has one for each of `count`."""
    array = value if type(value) is np.ndarray else numbers_or_text(name, value)
    if array.shape[:1] != (count,):
        raise InvalidValueError(
            f"{name} must have one row for each of {count} environments, but has the shape {array.shape}."
        )
    rows: Array = array.take(envs, axis=0)
    return rows


class LaneCalls:
    """What the two kinds share."""

    def __init__(self, writer: Writer, num_envs: int, flush_every: int | None) -> None:
        self.recorder = LaneRecorder(writer, num_envs, flush_every)
        self._core = core_of(writer)

    def _split_code(self, split: str | None) -> int | None:
        return None if split is None else self.recorder.committer.split_code(check_label("split", split))

    def describe(self) -> str:
        lanes = self.recorder.lanes
        return counted(len(lanes.heads) - lanes.idle, "open episode")


class VectorCalls(LaneCalls):
    def __init__(self, writer: Writer, num_envs: int, flush_every: int | None) -> None:
        super().__init__(writer, num_envs, flush_every)
        self._count = num_envs
        self._splits = np.full(num_envs, -1)  # as given to `reset`

    def reset(self, observations: Any, metadata: Any, split: str | None, fields: dict[str, Any]) -> None:
        recorder, count = self.recorder, self._count
        self._core.open_store()
        envs = np.flatnonzero(checked_mask("reset_mask", fields.pop("reset_mask", True), count))
        if not isinstance(metadata, list | tuple):
            encoded = [encode_metadata(metadata)] * len(envs)
        elif len(metadata) == count:
            encoded = [encode_metadata(metadata[env]) for env in envs.tolist()]
        else:
            raise InvalidValueError(f"metadata must be one dict, or one for each of {count} environments.")
        given = flat_values({"observations": observations}, fields)
        values = {name: rows_of(name, value, envs, count) for name, value in given.items()}
        with recorder.changing():
            code = self._split_code(split)
            recorder.make_room()
            states = recorder.schema.states(values, (len(envs),), len(envs) == count)
            recorder.end(envs)
            self._splits[envs] = -1 if code is None else code
            recorder.begin(envs, states, np.array(encoded, object), code)
            recorder.settle()

    def step(
        self, actions: Any, rewards: Any, observations: Any, terminated: Any, truncated: Any, fields: dict[str, Any]
    ) -> None:
        recorder, count = self.recorder, self._count
        terminated = checked_mask("terminated", terminated, count)
        ended = (terminated | checked_mask("truncated", truncated, count)).nonzero()[0]
        with recorder.changing():
            if recorder.lanes.idle:
                self._core.open_store()
                idle = np.flatnonzero(recorder.lanes.steps() < 0).tolist()
                raise InvalidValueError(
                    f"The environments {idle!s:.80} have no episode in progress. Call reset() first."
                )
            finals = self._pop_finals(fields) if fields else None
            given = flat_values({"actions": actions, "rewards": rewards, "observations": observations}, fields)
            recorder.make_room()
            values = recorder.schema.step(given, (count,))
            if not len(ended):
                recorder.step(None, values, ended, 0)
                recorder.settle()
                return
            if finals is not None:
                names = recorder.lanes.states
                if finals.keys() != names.keys():
                    raise InvalidValueError(
                        f"An episode's last state {how_names_differ(finals.keys(), names.keys())}. "
                        "Give final_observations=, and final_NAME= for other state fields."
                    )
                last = {name: rows_of("final_" + name, value, ended, count) for name, value in finals.items()}
                finals = recorder.schema.checked(last, (len(ended),))
            recorder.step_and_restart(values, ended, terminated.take(ended), finals, self._splits)
            recorder.settle()

    def _pop_finals(self, fields: dict[str, Any]) -> dict[str, Any] | None:
        """The values of `final_observations` and its like, by the path of their state field."""
        groups = {name.partition("/")[0] for name in self.recorder.lanes.states}
        return flat_values({group: fields.pop("final_" + group, None) for group in groups}, {}) or None

    def finish(self, terminated: bool, metadata: Any) -> NoReturn:
        raise InvalidValueError("finish() is for one environment. With num_envs, end episodes in step() or reset().")

    def discard(self) -> NoReturn:
        raise InvalidValueError("discard() is for one environment. With num_envs, delete episodes after they end.")

    def flush(self) -> None:
        with self.recorder.changing():
            self.recorder.flush()


class SingleCalls(LaneCalls):
    def __init__(self, writer: Writer, flush_every: int | None) -> None:
        super().__init__(writer, 1, flush_every)

    def take_over(self, start: dict[str, Any], columns: Mapping[str, Array], labels: Mapping[str, Any]) -> None:
        """Continue the episode of a plain recorder. `columns` are its rows, if it has any steps."""
        recorder = self.recorder
        with recorder.changing():
            self._begin(start, labels["metadata"], labels["split"], RESUMED * labels.get("resumed", False))
            steps = min((len(rows) - (name in start) for name, rows in columns.items()), default=0)
            for t in range(steps):
                recorder.make_room()
                values = recorder.schema.step({name: rows[t + (name in start)] for name, rows in columns.items()}, ())
                recorder.step(None, values, NO_ENVS, 0)

    def reset(self, observation: Any, metadata: Any, split: str | None, fields: dict[str, Any]) -> None:
        self._core.open_store()
        with self.recorder.changing():
            self._begin(flat_values({"observations": observation}, fields), metadata, split, 0)
            self.recorder.settle()

    def _begin(self, values: Mapping[str, Any], metadata: Any, split: str | None, flags: int) -> None:
        recorder = self.recorder
        encoded = np.array([encode_metadata(metadata)], object)
        code = self._split_code(split)
        recorder.make_room()
        states = recorder.schema.states(values, (), is_all=True)
        recorder.end(recorder.all_envs)
        recorder.begin(recorder.all_envs, states, encoded, code, flags)

    def step(
        self, action: Any, reward: Any, observation: Any, terminated: Any, truncated: Any, fields: dict[str, Any]
    ) -> int | None:
        recorder, lanes = self.recorder, self.recorder.lanes
        if type(terminated) not in _BOOLS or type(truncated) not in _BOOLS:
            terminated, truncated = flag("terminated", terminated), flag("truncated", truncated)
        with recorder.changing():
            if lanes.idle:
                self._core.open_store()
                raise InvalidValueError(NO_EPISODE)
            given = flat_values({"actions": action, "rewards": reward, "observations": observation}, fields)
            recorder.make_room()
            values = recorder.schema.step(given, ())
            episode_id = lanes.open.item(ID, 0)
            end_row = lanes.log.end_row
            ended = recorder.all_envs if terminated or truncated else NO_ENVS
            recorder.step(None, values, ended, TERMINATED if terminated else 0)
            if lanes.log.end_row == end_row:
                return None
            recorder.settle()
            return episode_id

    def finish(self, terminated: bool, metadata: Any) -> int:
        recorder, lanes = self.recorder, self.recorder.lanes
        with recorder.changing():
            if lanes.steps()[0] < 1:
                raise InvalidValueError(NOTHING_TO_FINISH if lanes.idle else NO_STEPS)
            lanes.metadata[0] = encode_metadata(merged_metadata(parse_metadata(lanes.metadata[0]), metadata))
            recorder.end(recorder.all_envs, TERMINATED * terminated)
            recorder.settle()
            return lanes.open.item(ID, 0)

    def discard(self) -> None:
        with self.recorder.changing():
            if self.recorder.lanes.idle:
                raise InvalidValueError(NOTHING_TO_DISCARD)
            self.recorder.lanes.discard(self.recorder.all_envs)

    def flush(self) -> int | None:
        lanes = self.recorder.lanes
        with self.recorder.changing():
            episode_id = lanes.open.item(ID, 0) if lanes.steps()[0] > 0 else None
            self.recorder.flush()
            return episode_id
