"""`Recording` keeps a recorder for each sub-environment, and commits their episodes together."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from replaystore._interrupts import contextmanager
from replaystore._nesting import flatten, is_under
from replaystore._spaces import is_text
from replaystore.dataset import Writer, core_of
from replaystore.errors import InvalidValueError
from replaystore.gym import _inspection, _values
from replaystore.gym._infos import InfoFields, InfoKeys
from replaystore.gym._making import AnyEnv
from replaystore.recording import Recorder
from replaystore.recording.outbox import FinishedEpisode, Outbox
from replaystore.recording.slots import numbers_or_text
from replaystore.schema import Field

_RESERVED_NAMES = ("self", "action", "reward", "observation", "terminated", "truncated")  # `Recorder.step`'s parameters


class _EnvOutbox(Outbox):
    """Keeps the ids of what it commits, and sets `attrs["env"]` after the first commit."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self.ids: set[int] = set()
        self.description: dict[str, Any] | None = None

    def _on_committed(self, episodes: list[FinishedEpisode]) -> None:
        self.ids.update(episode.receipt.planned_id for episode in episodes)
        if self.description:
            self.writer.update_attrs({"env": self.description})
            self.description = None


class _SubEnvRecorder(Recorder):
    """One sub-environment's recorder. All share an outbox."""

    def __init__(self, outbox: Outbox, flush_every: int | None) -> None:
        super().__init__(outbox.writer, flush_every=flush_every)
        self._outbox = outbox

    end = Recorder._finish


class Recording:
    """A recorder for each sub-environment; a single environment has one.

    `episodes_left` and `steps_left` count down. At zero, further episodes or steps are not recorded.
    """

    def __init__(self, env: AnyEnv, num_envs: int, writer: Writer, infos: InfoKeys, flush_every: int | None) -> None:
        self.writer = writer
        self.infos = InfoFields(infos)
        self.observation_space, self.action_space = _inspection.single_spaces(env)
        self.episodes_left = math.inf
        self.steps_left = math.inf
        self.episodes_ended = 0
        self._outbox = _EnvOutbox(writer)
        self.ids = self._outbox.ids
        self._recorders = [_SubEnvRecorder(self._outbox, flush_every) for _ in range(num_envs)]
        self._in_episode: set[int] = set()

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
            self._outbox.description = description
        elif isinstance(stored_env, dict) and stored_id != description["id"]:
            self._metadata["env_id"] = description["id"]  # `attrs["env"]` describes another environment
        core.declare_dtypes({path: np.dtype(leaf.dtype).name for path, leaf in leaves.items() if not is_text(leaf)})
        if fps := _inspection.frame_rate(env):
            core.default_attrs.setdefault("fps", fps)

    @property
    def finished(self) -> bool:
        return not self.steps_left or not (self.episodes_left or self._in_episode)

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

    def begin(self, index: int, observation: Any, metadata: Mapping[str, Any]) -> None:
        if self.episodes_left:
            self._recorders[index].reset(observation, metadata={**self._metadata, **metadata})
            self._in_episode.add(index)
            self.episodes_left -= 1

    def step(self, index: int, action: Any, fields: dict[str, Any], outcome: tuple[Any, ...]) -> None:
        observation, reward, terminated, truncated, info = outcome
        if index not in self._in_episode or not self.steps_left:
            return
        fields = fields | self.infos.fields(info)
        self._recorders[index].step(action, reward, observation, terminated, truncated, **fields)
        self.steps_left -= 1
        if terminated or truncated:
            self._in_episode.remove(index)
            self.episodes_ended += 1

    def flush(self) -> None:
        with self.single_commit():
            for recorder in self._recorders:
                recorder.flush()

    def close(self, error: BaseException | None = None) -> None:
        with self._holding():
            for recorder in self._recorders:
                recorder.end(error)
        self._outbox.finish(error)

    @contextmanager
    def single_commit(self) -> Iterator[None]:
        """Commit the episodes that end in the block together, with one sync. After an interrupt they stay queued."""
        try:
            with self._holding():
                yield
        except Exception:
            self._outbox.commit()
            raise
        self._outbox.commit()

    @contextmanager
    def _holding(self) -> Iterator[None]:
        was_holding = self._outbox.holding
        try:
            self._outbox.holding = True
            yield
        finally:
            self._outbox.holding = was_holding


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
