"""`Recording`: what the wrappers record of any environment, and how they record a single one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from replaystore._nesting import flatten, is_under
from replaystore._spaces import is_text
from replaystore.dataset import Writer, core_of
from replaystore.errors import InvalidValueError
from replaystore.gym import _inspection, _values
from replaystore.gym._infos import InfoFields, InfoKeys
from replaystore.gym._making import AnyEnv
from replaystore.recording import Recorder
from replaystore.recording.live import LiveEpisodes
from replaystore.recording.slots import numbers_or_text
from replaystore.schema import Field

_RESERVED_NAMES = ("self", "action", "reward", "observation", "terminated", "truncated")  # `Recorder.step`'s parameters


class _EnvRecorder(Recorder):
    def __init__(self, writer: Writer, flush_every: int | None, on_commit: Callable[[list[int]], None]) -> None:
        super().__init__(writer, flush_every=flush_every)
        self._outbox.on_commit = on_commit

    end = Recorder._finish


class Recording(ABC):
    """`episodes_left` and `steps_left` count down. At zero, further episodes or steps are not recorded.

    `ids` are those of the committed episodes, until the recording is live.
    """

    def __init__(self, env: AnyEnv, writer: Writer, infos: InfoKeys) -> None:
        self.writer = writer
        self.infos = InfoFields(infos)
        self.observation_space, self.action_space = _inspection.single_spaces(env)
        self.episodes_left = math.inf
        self.steps_left = math.inf
        self.episodes_ended = 0
        self.ids: set[int] = set()
        self._description: dict[str, Any] | None = None

        description = _inspection.describe(env)
        core = core_of(writer)
        root = core.open_store().root
        stored_env = root.attrs.get("env")
        stored_id = stored_env.get("id") if isinstance(stored_env, dict) else None
        leaves = _values.leaves(self.observation_space, "observations") | _values.leaves(self.action_space, "actions")
        if root.fields:
            _check_shapes(leaves, root.fields, stored_id, description["id"])
        self._metadata: dict[str, Any] = {}
        if not (stored_env and root.fields):
            self._description = description
        elif isinstance(stored_env, dict) and stored_id != description["id"]:
            self._metadata["env_id"] = description["id"]  # `attrs["env"]` describes another environment
        core.declare_dtypes({path: np.dtype(leaf.dtype).name for path, leaf in leaves.items() if not is_text(leaf)})
        if fps := _inspection.frame_rate(env):
            core.default_attrs.setdefault("fps", fps)

    @property
    @abstractmethod
    def has_open_episodes(self) -> bool: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def live(self, split: str | None) -> LiveEpisodes: ...

    @abstractmethod
    def close(self, error: BaseException | None = None) -> None: ...

    @property
    def finished(self) -> bool:
        return not self.steps_left or not (self.episodes_left or self.has_open_episodes)

    def observations(self, value: Any) -> Any:
        return _values.as_fields(self.observation_space, value, "observations")

    def inputs(self, action: Any, fields: Mapping[str, Any], batch: tuple[int, ...]) -> tuple[Any, dict[str, Any]]:
        """Checked copies of an action and its step fields, made before the environment can change them in place."""
        action = _values.as_action(self.action_space, action, batch, cast=False)
        copies = {path: numbers_or_text(path, value) for path, value in flatten(fields).items()}
        for path, copy in copies.items():
            if path in _RESERVED_NAMES or (self.infos and path.partition("/")[0] == "infos"):
                raise InvalidValueError(f"A step field cannot be called {path!r}. Choose another name.")
            if copy.shape[: len(batch)] != batch:
                raise InvalidValueError(
                    f"{path} must have one row for each of {batch[0]} environments, but has the shape {copy.shape}."
                )
        return _values.as_fields(self.action_space, action, "actions"), copies

    def _describe_env(self) -> None:
        """Set `attrs["env"]`, after the first commit."""
        if self._description:
            self.writer.update_attrs({"env": self._description})
            self._description = None


class SingleRecording(Recording):
    def __init__(self, env: AnyEnv, writer: Writer, infos: InfoKeys, flush_every: int | None) -> None:
        self._recorder = _EnvRecorder(writer, flush_every, self._on_commit)
        super().__init__(env, writer, infos)
        self._in_episode = False

    def _on_commit(self, ids: list[int]) -> None:
        self.ids.update(ids)
        self._describe_env()

    @property
    def has_open_episodes(self) -> bool:
        return self._in_episode

    def begin(self, observation: Any, metadata: Mapping[str, Any]) -> None:
        if self.episodes_left:
            self._recorder.reset(observation, metadata={**self._metadata, **metadata})
            self._in_episode = True
            self.episodes_left -= 1

    def step(self, action: Any, fields: dict[str, Any], outcome: tuple[Any, ...]) -> None:
        observation, reward, terminated, truncated, info = outcome
        if not self._in_episode or not self.steps_left:
            return
        fields = fields | self.infos.fields(info)
        self._recorder.step(action, reward, observation, terminated, truncated, **fields)
        self.steps_left -= 1
        if terminated or truncated:
            self._in_episode = False
            self.episodes_ended += 1

    def flush(self) -> None:
        self._recorder.flush()

    def live(self, split: str | None) -> LiveEpisodes:
        episodes = self._recorder.live(split)
        episodes.table.committer.on_commit = lambda ids: self._describe_env()
        return episodes

    def close(self, error: BaseException | None = None) -> None:
        self._recorder.end(error)


def _check_shapes(leaves: dict[str, Space[Any]], fields: dict[str, Field], stored_id: Any, own_id: str | None) -> None:
    """Refuse, before any step is taken, spaces whose values do not fit the store's fields."""
    other = f"another environment, {stored_id!r:.80}" if stored_id and stored_id != own_id else "another kind"
    for group in ("observations", "actions"):
        ours = {path: leaf.shape or () for path, leaf in leaves.items() if is_under(path, group)}
        theirs = {path: field.shape for path, field in fields.items() if is_under(path, group)}
        if ours != theirs:
            raise InvalidValueError(
                f"The store holds episodes of {other}. Its shapes are {theirs!r:.300}, but "
                f"{own_id or 'this environment'} has {ours!r:.300}. Record into a new store."
            )
